"""Resuming a `fit` that was interrupted, so that it ends exactly as an unbroken one would."""

import json
import os
import random
import warnings
import zlib
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from lamella.core import tree
from lamella.core.device import to_host
from lamella.core.errors import DamagedFileError, require
from lamella.core.holder import assign_all
from lamella.core.operand import Concrete
from lamella.core.random import _global
from lamella.core.variable import Variable, transaction
from lamella.models.callbacks.base import Callback
from lamella.models.loop import Training
from lamella.models.saving.durable import HEADER_BYTES, replacing, seal, verify
from lamella.models.sources import Rows
from lamella.optim.optimizer import Optimizer

_MAGIC, _ARRAY = b"backup\n", {"lamella array": None}


def _write(path: Path, state: dict[str, Any]) -> None:
    """One line of JSON, then the arrays that it mentions, in its order and in NumPy's format."""
    arrays: list[Any] = []

    def set_aside(value: Any) -> Any:
        arrays.append(value.storage() if isinstance(value, Variable) else value)
        return _ARRAY

    with replacing(path) as file:
        file.write(bytes(HEADER_BYTES) + _MAGIC + json.dumps(state, default=set_aside).encode() + b"\n")
        for value in arrays:
            array = np.asarray(value.numpy() if isinstance(value, Concrete) else to_host(value))
            require(array.dtype != object, "BackupAndRestore", "a value in the logs", value, "numbers or text")
            np.save(file, array, allow_pickle=False)
        seal(file)


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        if not (verify(file, path) and file.seek(HEADER_BYTES) and file.read(len(_MAGIC)) == _MAGIC):
            raise DamagedFileError(f"{path} is damaged, or is not a backup.\nRemove it to train from the start.")
        return json.loads(file.readline(), object_hook=lambda x: np.load(file)[()] if x == _ARRAY else x)


def _variables(model: Any) -> list[Variable]:
    states = tree.flatten([getattr(layer, "states", None) for layer in model._flatten_layers()])
    return [*model.variables, *(x for x in states if isinstance(x, Variable))]  # a stateful RNN's span epochs


def _generators(training: Training) -> list[Any]:
    shuffler = training.generator.bit_generator
    return [random.getstate(), np.random.get_state(legacy=False), _global.state.numpy(), shuffler.state]


def _set_generators(training: Training, states: list[Any]) -> None:
    (version, words, spare), numpy_state, own, training.generator.bit_generator.state = states
    random.setstate((version, tuple(words), spare))
    np.random.set_state(numpy_state)
    _global.state.assign(own)


def _last_row(training: Training) -> int:
    """A checksum of the latest sample, which differs if the data or its order does."""
    row = training.block._replace(rows=training.block.rows[-1:]).taken()
    return zlib.crc32(b"".join(to_host(x).tobytes() for x in tree.flatten(row)))


class BackupAndRestore(Callback):
    """Saves the state of training after each epoch. The same `fit`, run again, goes on from there.

    Args:
        backup_dir: The folder for the one file, `training.backup`. It is created, and never removed.
        save_freq: Only "epoch".
        double_checkpoint: Refused if true, since an interrupted save cannot damage the backup.
        delete_checkpoint: Delete the file once `fit` has finished.
    """

    def __init__(
        self,
        backup_dir: str | os.PathLike[str],
        save_freq: Any = "epoch",
        double_checkpoint: bool = False,
        delete_checkpoint: bool = True,
    ) -> None:
        who = "BackupAndRestore"
        require(backup_dir and isinstance(backup_dir, str | os.PathLike), who, "backup_dir", backup_dir, "a folder")
        require(save_freq == "epoch", who, "save_freq", save_freq, "'epoch'. For shorter ones, pass `steps_per_epoch`")
        require(not double_checkpoint, who, "double_checkpoint", double_checkpoint, "False: each save is atomic")
        self.backup_dir, self.save_freq = backup_dir, save_freq
        self.double_checkpoint, self.delete_checkpoint = double_checkpoint, delete_checkpoint

    def _expect(self, what: str, found: Any, expected: Any) -> None:
        if found != expected:
            raise ValueError(
                f"BackupAndRestore got {what} {found} from {self._path}, but expected {expected}.\n"
                "Run the `fit` that wrote it. To train from the start, remove it or choose another `backup_dir`."
            )

    def _outline(self) -> dict[str, list[Any]]:
        return {
            "variable": [f"{x.dtype}{list(x.shape)}" for x in _variables(self.model)],
            "optimizer": [type(x).__name__ for x in self._optimizers],
            "callback": [type(x).__name__ for x in self._callbacks],
        }

    def _read_backup(self, training: Training, epochs: range) -> range:
        """Reads and checks the backup, and brings the data to where it was. The model stays as it is."""
        model, callbacks = self.model, training.callbacks.callbacks
        count = sum(isinstance(x, BackupAndRestore) for x in callbacks)
        require(count == 1, "fit", "a number of BackupAndRestore callbacks", count, "one")
        if not model.built:
            raise ValueError(f"BackupAndRestore got {model} unbuilt.\nGive it an `Input`, or call it on some data.")
        self._path = Path(self.backup_dir).expanduser().absolute() / "training.backup"
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._optimizers = list(dict.fromkeys(x for layer in model._flatten_layers() for x in layer._parts(Optimizer)))
        self._callbacks = sorted((x for x in callbacks if x._backed_up), key=lambda x: type(x).__name__)
        self._start: Any = epochs.start, _generators(training)
        self._saved: Any = _read(self._path) if self._path.exists() else None
        if not (saved := self._saved):
            return epochs
        for what, expected in self._outline().items():
            for index, pair in enumerate(zip_longest(saved["outline"][what], expected)):
                self._expect(f"{what} number {index} as", *pair)
        self._expect("an epoch count of", saved["epochs"], min(saved["epochs"], epochs.stop))
        try:
            with transaction():
                _set_generators(training, saved["start"][1])
                self._match_optimizers()  # before the data, since building one may draw a seed
                training.skip(range(saved["start"][0], saved["epochs"]))
            if isinstance(training.source, Rows):
                self._expect("data with the checksum", saved["row"], _last_row(training))
            elif saved["row"] != _last_row(training):
                message = f"The batches differ from those before {self._path}, so the run resumes, but not exactly."
                warnings.warn(f"{message} Seed them, or call `utils.set_random_seed` first.", stacklevel=4)
        finally:
            _set_generators(training, self._start[1])
        self._start = saved["start"]
        return range(saved["epochs"], epochs.stop)

    def _match_optimizers(self) -> None:
        weights, self._variables = self.model.weights, _variables(self.model)
        for optimizer, (indices, values) in zip(self._optimizers, self._saved["optimizers"], strict=True):
            owners, shapes = [weights[index] for index in indices], [x.shape for x in values]
            optimizer.build(owners)
            optimizer.expect(shapes)
            variables = optimizer.variables_for(owners)
            self._expect("an optimizer's state of shapes", shapes, [x.shape for x in variables])
            self._variables += variables

    def _apply_backup(self, training: Training) -> None:
        saved, self._saved = self._saved, None
        if saved:
            values = saved["variables"] + [x for _, values in saved["optimizers"] for x in values]
            assign_all("BackupAndRestore", self._variables, values)
            _set_generators(training, saved["generators"])
            for callback, state in zip(self._callbacks, saved["callbacks"], strict=True):
                callback._set_backed_up(state)
            training.logs = saved["logs"]

    def _write_backup(self, training: Training, epochs: int) -> None:
        places = {weight: index for index, weight in enumerate(self.model.weights)}
        outside = [weight for x in self._optimizers for weight in x._slots if weight not in places]
        require(not outside, "BackupAndRestore", "trained variables", outside, "only those in the model's attributes")
        state = {
            "outline": self._outline(),
            "start": self._start,
            "epochs": epochs,
            "logs": training.logs,
            "row": _last_row(training),
            "generators": _generators(training),
            "variables": _variables(self.model),
            "optimizers": [([places[weight] for weight in x._slots], x.variables) for x in self._optimizers],
            "callbacks": [{name: getattr(x, name) for name in x._backed_up} for x in self._callbacks],
        }
        _write(self._path, state)

    def _drop_backup(self) -> None:
        if self.delete_checkpoint:
            self._path.unlink(missing_ok=True)
