"""Resuming a `fit` that was interrupted, so that it ends exactly as an unbroken one would."""

import math
import os
import warnings
from pathlib import Path
from typing import Any

from lamella.core.errors import DamagedFileError, require
from lamella.core.ranks import from_first, is_first, on_first
from lamella.models import resuming
from lamella.models.callbacks.base import Callback
from lamella.models.callbacks.checkpoint import check_save_freq
from lamella.models.model import Model
from lamella.models.saving.notes import noting, take_notes

_LATEST, _PREVIOUS = ".weights.h5", ".previous.weights.h5"


class BackupAndRestore(Callback):
    """Saves the state of training as it goes. The same `fit`, run again, goes on from there.

    Args:
        backup_dir: It is created, and never removed. Fits that differ have files of their own in it.
        save_freq: "epoch", or the number of batches between backups.
        double_checkpoint: Also keep the backup before the latest, and use it if the latest is damaged.
        delete_checkpoint: Delete this fit's files once it has finished.
    """

    _saves = True
    _found: Path | None

    def __init__(
        self,
        backup_dir: str | os.PathLike[str],
        save_freq: Any = "epoch",
        double_checkpoint: bool = False,
        delete_checkpoint: bool = True,
    ) -> None:
        named = backup_dir and isinstance(backup_dir, str | os.PathLike)
        require(named, "BackupAndRestore", "backup_dir", backup_dir, "a folder")
        check_save_freq("BackupAndRestore", save_freq)
        self.backup_dir, self.save_freq = backup_dir, save_freq
        self.double_checkpoint, self.delete_checkpoint = double_checkpoint, delete_checkpoint

    def _shapes(self) -> str:
        return resuming.checksum([(x.shape, x.dtype, x.trainable) for x in self.model.weights])

    def _path(self, ending: str) -> Path:
        return self._folder / f"{self._name}{ending}"

    def _find_name(self) -> str:
        """That of the latest such fit to have begun no further on than the model is now, or else "".

        A name is `backup-{the fit}-{steps before it}-{shapes before it}-{shapes once built}`.
        """
        optimizers = resuming.optimizers_of(self.model)
        fit = resuming.checksum([self._training.identity, [x.first_rate for x in optimizers]])
        steps, shapes = sum(int(x._iterations) for x in optimizers), self._shapes()
        self._new_name = f"backup-{fit}-{steps:012}-{shapes}"
        names = {path.name.partition(".")[0] for path in self._folder.glob(f"backup-*-*-*-*{_LATEST}")}
        parts = {name: name.split("-")[1:] for name in names}
        own = [name for name, x in parts.items() if x[0] == fit and x[1] <= f"{steps:012}" and shapes in x[2:]]
        if names and not own:
            warnings.warn(
                f"{self._folder} holds only backups of other fits, with another model, optimizer or data, so this "
                "one trains from the start. They are left as they are.",
                stacklevel=6,
            )
        return max(own, default="")

    def _read(self, path: Path) -> tuple[Path, Any]:
        from lamella.models.saving.weights import hdf5, read_notes

        with path.open("rb") as file, hdf5(file, path) as root:
            if not (mark := read_notes(root)):
                raise DamagedFileError(f"{path} is not a backup.")
        return path, mark

    @on_first("reading a backup")
    def _read_newest(self) -> tuple[Path, Any]:
        latest, previous = self._path(_LATEST), self._path(_PREVIOUS)
        try:
            return self._read(latest if latest.exists() else previous)
        except DamagedFileError as error:
            if not (latest.exists() and previous.exists()):
                error.add_note("To train from the start, remove this backup.")
                raise
            found = self._read(previous)
            warnings.warn(f"{latest} is damaged, so fit resumes from the backup before it.", stacklevel=7)
            latest.unlink()  # or the next backup would put it in the good one's place
            return found

    def _find_backup(self, initial_epoch: int, epochs: int) -> Any:
        count = sum(isinstance(x, BackupAndRestore) for x in self._training.callbacks.callbacks)
        require(count == 1, "fit", "a number of BackupAndRestore callbacks", count, "one")
        self._folder = Path(self.backup_dir).expanduser().absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._name = from_first("looking for a backup", self._find_name())
        self._found, mark = self._read_newest() if self._name else (None, None)
        if not mark or (place := tuple(mark["place"])) <= (initial_epoch, 0):
            self._name, self._found = "", None
            return None
        if place > (epochs, 0):
            raise ValueError(
                f"BackupAndRestore got {self._found}, which is from epoch {place[0] + bool(place[1])}, but expected "
                f"one within epochs={epochs}.\nRaise `epochs`, or remove the backup to train from the start."
            )
        resuming.replay(self._training, mark, anyway=True)
        return mark

    def _load_backup(self) -> None:
        if self._found:
            Model.load_weights(self.model, self._found)  # a subclass's own may do something else
            take_notes(self.model)

    def _steps_to_backup(self) -> float:
        return math.inf if self.save_freq == "epoch" else self.save_freq - self._training.taken % self.save_freq

    def _write_backup(self) -> None:
        if self.save_freq != (self._steps_to_backup() if self._training.place[1] else "epoch"):
            return
        self._name = self._name or f"{self._new_name}-{self._shapes()}"
        latest = self._path(_LATEST)
        if self.double_checkpoint and is_first() and latest.exists():
            latest.replace(self._path(_PREVIOUS))
        with noting(self.model, resuming.bookmark(self._training)):
            Model.save_weights(self.model, latest)

    @on_first("removing a backup")
    def _drop_backup(self) -> None:
        for ending in (_PREVIOUS, _LATEST) if self.delete_checkpoint and self._name else ():
            self._path(ending).unlink(missing_ok=True)
