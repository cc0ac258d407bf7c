"""Event files for TensorBoard, under Keras's tags and folders."""

import os
import time
from collections import Counter
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from lamella.core.errors import require
from lamella.core.extras import optional
from lamella.core.naming import numbered
from lamella.models.callbacks.base import Callback, Logs
from lamella.models.plotting import boxes_of


def _part(name: str) -> Any:
    return optional(f"tensorboardX.{name}", "tensorboard")


class TensorBoard(Callback):
    """Writes the logs and the learning rate to the folders `train` and `validation` in `log_dir`.

    Args:
        histogram_freq: Epochs between histograms of the weights, or 0 for none.
        write_graph: Write how the layers connect.
        update_freq: "batch", or a number of batches, also writes the logs during an epoch.
    """

    _backed_up = ("_batches",)
    _only_writes = True  # so only rank 0 runs it

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "logs",
        histogram_freq: int = 0,
        write_graph: bool = True,
        write_images: bool = False,
        write_steps_per_second: bool = False,
        update_freq: Any = "epoch",
        profile_batch: Any = 0,
        embeddings_freq: int = 0,
        embeddings_metadata: Any = None,
    ) -> None:
        given = locals()
        for name in "write_images write_steps_per_second profile_batch embeddings_freq embeddings_metadata".split():
            require(not given[name], "TensorBoard", name, given[name], "its default, since lamella lacks this option")
        counted = isinstance(histogram_freq, Integral) and histogram_freq >= 0
        require(counted, "TensorBoard", "histogram_freq", histogram_freq, "a number of epochs, or 0")
        self.log_dir, self.histogram_freq, self.write_graph = os.fspath(log_dir), histogram_freq, write_graph
        require("://" not in self.log_dir, "TensorBoard", "log_dir", log_dir, "a local folder")
        self.update_freq = 1 if update_freq == "batch" else update_freq
        if update_freq != "epoch":
            counted = isinstance(self.update_freq, Integral) and int(self.update_freq) > 0
            require(counted, "TensorBoard", "update_freq", update_freq, "'epoch', 'batch' or a number of batches")
            vars(self)["on_train_batch_end"] = self._count_batch  # a batch hook costs a call for each step
        optional("tensorboardX", "tensorboard")
        self._writers: dict[str, Any] = {}
        self._batches, self._fitting, self._graph_due = 0, False, False

    def _attach(self, training: Any) -> None:
        self._close()  # after an error too

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._batches, self._fitting, self._graph_due = 0, True, self.write_graph
        Path(self.log_dir).expanduser().mkdir(parents=True, exist_ok=True)  # a bad folder fails before the training

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._close()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        logs, optimizer = logs or {}, self.model.optimizer
        train = {name: value for name, value in logs.items() if not name.startswith("val_")}
        rate = {"learning_rate": optimizer.learning_rate} if hasattr(optimizer, "learning_rate") else {}
        self._write("train", "epoch_{}", rate | train, epoch)
        self._write("validation", "epoch_{}", {name[4:]: logs[name] for name in logs if name not in train}, epoch)
        if self.histogram_freq and epoch % self.histogram_freq == 0:
            used: Counter[str] = Counter()  # layers in different inner models may share a name
            for weight in self.model.weights:
                path, values = numbered(weight.path, used), np.asarray(weight, "float64")
                if (values := values[np.isfinite(values)]).size:
                    self._add("train", step=epoch, summary=_part("summary").histogram(f"{path}/histogram", values, 30))
        if self._graph_due:  # only now is every model built
            self._graph_due = False
            graph, boxes = _part("proto.graph_pb2").GraphDef(), boxes_of(self.model)
            for box in boxes:
                graph.node.add(name=box.key, op=box.kind, input=[source.key for source in box.sources])
            self._add("train", graph_def=graph.SerializeToString())

    def on_test_end(self, logs: Logs | None = None) -> None:
        steps = int(getattr(self.model.optimizer, "iterations", 0))
        self._write("validation", "evaluation_{}_vs_iterations", logs or {}, steps)
        if not self._fitting:
            self._close()

    def _count_batch(self, batch: int, logs: Logs | None = None) -> None:
        type(self).on_train_batch_end(self, batch, logs)  # a subclass's own
        self._batches += 1
        if self._batches % self.update_freq == 0:
            self._write("train", "batch_{}", logs or {}, self._batches)

    def _write(self, folder: str, tag: str, logs: Logs, step: int) -> None:
        for name, value in logs.items():
            if (array := np.asarray(value)).dtype.kind in "biuf":  # another callback may have logged text
                for index in np.ndindex(array.shape):  # a metric may have a value for each class
                    full = "/".join([tag.format(name), *map(str, index)])
                    self._add(folder, step=step, summary=_part("summary").scalar(full, float(array[index])))

    def _add(self, folder: str, **event: Any) -> None:
        """Writes at once, with no thread or queue, so that a kill loses nothing."""
        if folder not in self._writers:
            (path := Path(self.log_dir, folder).expanduser()).mkdir(parents=True, exist_ok=True)
            # Without a suffix, a file made in the same second would replace this one. TensorBoard reads by name order.
            self._writers[folder] = _part("event_file_writer").EventsWriter(str(path / "events"), f".{time.time_ns()}")
        self._writers[folder].write_event(_part("proto.event_pb2").Event(wall_time=time.time(), **event))
        self._writers[folder].flush()

    def _close(self) -> None:
        self._fitting = False
        while self._writers:
            self._writers.popitem()[1].close()
