"""The progress line: redrawn in a terminal or a notebook, and written once in a log."""

import shutil
import sys
import time
from typing import Any

import numpy as np

from lamella.core.errors import require
from lamella.models.callbacks import Logs

BAR_WIDTH = 20
REDRAW_SECONDS = 0.1


def verbosity(who: str, verbose: Any) -> int:
    """0 for silence, 1 for a moving bar, 2 for one line at the end."""
    require(verbose in ("auto", 0, 1, 2), who, "verbose", verbose, "'auto', 0, 1 or 2")
    can_redraw = verbose != 0 and sys.stdout is not None and (sys.stdout.isatty() or "ipykernel" in sys.modules)
    return int(verbose) if verbose in (0, 2) else 1 if can_redraw else 2


def _duration(seconds: float) -> str:
    return (
        f"{seconds:.0f}s" if seconds >= 1 else f"{seconds * 1e3:.0f}ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f}us"
    )


def _number(value: Any) -> str:
    value = float(np.mean(value))
    return f"{value:.4f}" if abs(value) > 1e-3 else f"{value:.4e}"


class Progress:
    def __init__(self, steps: int, verbose: int) -> None:
        self.steps, self.verbose = steps, verbose
        self.done, self.width = 0, 0
        self.started = self.drawn = time.perf_counter()

    def update(self, done: int, logs: Logs) -> None:
        self.done, now = done, time.perf_counter()
        if self.verbose == 1 and now - self.drawn >= REDRAW_SECONDS:
            self.drawn = now
            line = self._line((now - self.started) / done * (self.steps - done), logs)
            # A line that wraps could not be overwritten.
            self._write(line[: shutil.get_terminal_size().columns - 1] if sys.stdout.isatty() else line, end="")

    def finish(self, logs: Logs) -> None:
        if self.verbose:
            self._write(self._line(time.perf_counter() - self.started, logs), end="\n")

    def _line(self, seconds: float, logs: Logs) -> str:
        filled = BAR_WIDTH * self.done // max(self.steps, 1)
        bar = f" [{'=' * filled:<{BAR_WIDTH}}]" if self.verbose == 1 else ""
        pace = f"{_duration((time.perf_counter() - self.started) / max(self.done, 1))}/step"
        parts = [f"{self.done:>{len(str(self.steps))}}/{self.steps}{bar}", f"{seconds:.0f}s", pace]
        return " - ".join(parts + [f"{name}: {_number(value)}" for name, value in logs.items()])

    def _write(self, line: str, end: str) -> None:
        print("\r" * bool(self.width) + line.ljust(self.width), end=end, flush=True)
        self.width = len(line)
