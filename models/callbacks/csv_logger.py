"""The logs of each epoch as a row of a table."""

import csv
import os
from collections import deque
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np

from lamella.core.errors import require
from lamella.models.callbacks.base import Callback, Logs


def _cell(value: Any) -> Any:
    if isinstance(value, str):  # a spreadsheet runs a cell that starts like a formula
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    array = np.asarray(value)
    return str(array.tolist()) if array.ndim else array.item()


class CSVLogger(Callback):
    """Writes a row after each epoch, with `NA` for what that epoch did not log.

    Args:
        append: Keep the file's rows, and put each value under its column there.
    """

    _backed_up = "_rows", "_columns", "_next"
    _only_writes = True  # so only rank 0 runs it

    def __init__(self, filename: str | os.PathLike[str], separator: str = ",", append: bool = False) -> None:
        require(len(separator) == 1, "CSVLogger", "separator", separator, "one character")
        self.filename, self.sep, self.append = Path(filename).expanduser(), separator, append
        self._next = 0

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self.filename.parent.mkdir(parents=True, exist_ok=True)
        with self.filename.open("a+" if self.append else "w+", encoding="utf-8", newline="") as file:
            file.seek(0)
            reader = csv.DictReader((line.removeprefix("\ufeff") for line in file), delimiter=self.sep, restval="NA")
            reader.fieldnames = [name.strip() for name in reader.fieldnames or ()]
            self._rows: list[dict[str, Any]] = [x for x in reader if {str(y).strip() for y in x.values()} - {"", "NA"}]
            self._columns, self._written = list(reader.fieldnames or ["epoch"]), False
        if "epoch" not in self._columns or any(None in row for row in self._rows):
            raise ValueError(
                f"CSVLogger got {self.filename} to append to, but expected a table with a column 'epoch' and "
                f"{self.sep!r} between columns.\nPass the file's `separator`, or choose another file."
            )

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._next = epoch

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._next = epoch + 1
        row = {"epoch": epoch} | {_cell(name): _cell(value) for name, value in sorted((logs or {}).items())}
        new = [name for name in row if name not in self._columns]
        self._columns += new
        self._rows.append(row)
        self._write_rows(afresh=bool(new) or not self._written)

    def _set_backed_up(self, state: dict[str, Any]) -> None:
        """The rows of epochs that will be repeated go. Those that other runs have appended stay."""
        found, columns = deque(self._rows), self._columns
        super()._set_backed_up(state)
        for epoch in chain((row["epoch"] for row in self._rows), count(self._next)):
            if not found or found[0]["epoch"] != str(epoch):
                break
            found.popleft()
        self._rows, self._columns = [*self._rows, *found], list(dict.fromkeys(self._columns + columns))
        self._write_rows(afresh=True)

    def _write_rows(self, afresh: bool) -> None:
        self._written = True
        with self.filename.open("w" if afresh else "a", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, self._columns, restval="NA", delimiter=self.sep)
            if afresh:
                writer.writeheader()
            writer.writerows(self._rows if afresh else self._rows[-1:])
