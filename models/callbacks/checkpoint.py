"""Saving the model during training."""

import os
from numbers import Integral
from pathlib import Path
from typing import Any

from lamella.core.errors import require, unknown
from lamella.models import resuming
from lamella.models.callbacks.base import Logs
from lamella.models.callbacks.monitor import Monitor
from lamella.models.saving.notes import noting


def check_save_freq(who: str, save_freq: Any) -> None:
    valid = save_freq == "epoch" or (isinstance(save_freq, Integral) and int(save_freq) > 0)
    require(valid, who, "save_freq", save_freq, "'epoch' or a number of batches")


class ModelCheckpoint(Monitor):
    """Calls `save` after each epoch, or after every `save_freq` batches.

    The file also holds what `fit` needs to go on exactly, once it is loaded, from that `initial_epoch`.

    Args:
        filepath: May hold fields such as `{epoch:02d}`, `{batch}` and `{val_loss:.2f}`. Its folder is created.
        save_best_only: Save only when `monitor` is at its best so far, earlier calls of `fit` included.
        save_weights_only: Call `save_weights` instead.
        initial_value_threshold: The value that the first save has to beat.
    """

    _backed_up = "best", "_batches"
    _saves = True

    def __init__(
        self,
        filepath: str | os.PathLike[str],
        monitor: str = "val_loss",
        verbose: int = 0,
        save_best_only: bool = False,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: Any = "epoch",
        initial_value_threshold: float | None = None,
    ) -> None:
        super().__init__(monitor, mode, verbose, best=initial_value_threshold)
        self.filepath, self.save_freq = os.fspath(filepath), save_freq
        self.save_best_only, self.save_weights_only = save_best_only, save_weights_only
        suffix = ".weights.h5" if save_weights_only else ".keras"
        expected = f"a name ending in {suffix!r}, given save_weights_only={save_weights_only}"
        require(self.filepath.endswith(suffix), "ModelCheckpoint", "filepath", self.filepath, expected)
        self._epoch = self._batches = 0
        check_save_freq("ModelCheckpoint", save_freq)
        if save_freq != "epoch":
            vars(self)["on_train_batch_end"] = self._count_batch  # a batch hook costs a call for each step

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin(logs)
        if not self.save_weights_only:
            self.model.to_json()  # a model that cannot be saved is refused before it trains

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._epoch = epoch

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if self.save_freq == "epoch":
            self._save(logs or {}, epoch=epoch + 1)

    def _count_batch(self, batch: int, logs: Logs | None = None) -> None:
        type(self).on_train_batch_end(self, batch, logs)  # a subclass's own
        self._batches += 1
        if self._batches % self.save_freq == 0:
            self._has_validation = False  # a batch's logs never hold it
            self._save(logs or {}, epoch=self._epoch + 1, batch=batch + 1)

    def _save(self, logs: Logs, **position: int) -> None:
        best = self.best
        if self.save_best_only:
            if (best := self.get_monitor_value(logs)) is None:
                return
            if not self._beats(best, self.best):
                return self._say(f"Not saved: {self.monitor} is {best:.6g}, and the best is {self.best}.")
        fields = position | logs
        try:
            path = Path(self.filepath.format_map(fields)).expanduser()
        except KeyError as error:
            raise ValueError(f"ModelCheckpoint's filepath: {unknown('field', error.args[0], fields)}") from None
        path.parent.mkdir(parents=True, exist_ok=True)
        before, self.best = self.best, best  # the file holds the new one
        try:
            with noting(self.model, self._training and resuming.bookmark(self._training, self)):
                (self.model.save_weights if self.save_weights_only else self.model.save)(path)
        except BaseException:
            self.best = before
            raise
        self._say(f"Saved {path}.")
