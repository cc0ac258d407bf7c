"""The progress line: redrawn in a terminal or a notebook, and written once in a log."""

import shutil
import sys
import time
from collections.abc import Iterable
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
    """`steps` is None if it is unknown."""

    def __init__(self, steps: int | None, verbose: int) -> None:
        self.steps, self.verbose = steps, verbose
        self.bar_width, self.interval, self.unit_name = BAR_WIDTH, REDRAW_SECONDS, "step"
        self.done = self.first = self.width = 0  # a resumed epoch's first steps took none of the time
        self.started = self.drawn = time.perf_counter()

    def update(self, done: int, logs: Logs) -> None:
        self.done, now = done, time.perf_counter()
        if self.verbose == 1 and now - self.drawn >= self.interval:
            self.drawn, spent = now, now - self.started
            left = self._pace() * max(self.steps - done, 0) if self.steps and done else spent
            line = self._line(left, logs)
            # A line that wraps could not be overwritten.
            self._write(line[: shutil.get_terminal_size().columns - 1] if sys.stdout.isatty() else line, end="")

    def finish(self, logs: Logs) -> None:
        if self.verbose:
            self.steps = self.steps or self.done
            self._write(self._line(time.perf_counter() - self.started, logs), end="\n")

    def _pace(self) -> float:
        return (time.perf_counter() - self.started) / max(self.done - self.first, 1)

    def _line(self, seconds: float, logs: Logs) -> str:
        filled = min(self.bar_width * self.done // (self.steps or 1), self.bar_width)
        bar = f" [{'=' * filled:<{self.bar_width}}]" if self.verbose == 1 and self.steps else ""
        pace = f"{_duration(self._pace())}/{self.unit_name}"
        total = "Unknown" if self.steps is None else str(self.steps)
        parts = [f"{self.done:>{len(total)}}/{total}{bar}", f"{seconds:.0f}s", pace]
        return " - ".join(parts + [f"{name}: {_number(value)}" for name, value in logs.items()])

    def _write(self, line: str, end: str) -> None:
        print("\r" * bool(self.width) + line.ljust(self.width), end=end, flush=True)
        self.width = len(line)


class Progbar:
    """The progress line, for a loop of your own. `target` is the number of steps, or None.

    Values are averaged over the steps, except `stateful_metrics`; or else only `stateless_metrics` are.
    """

    def __init__(
        self,
        target: int | None,
        width: int = 20,
        verbose: int = 1,
        interval: float = 0.05,
        stateful_metrics: Iterable[str] | None = None,
        stateless_metrics: Iterable[str] | None = None,
        unit_name: str = "step",
    ) -> None:
        one_list = stateful_metrics is None or stateless_metrics is None
        require(one_list, "Progbar", "stateless_metrics", stateless_metrics, "None beside `stateful_metrics`")
        self.target, self._line = target, Progress(target, verbosity("Progbar", verbose))
        self._line.bar_width, self._line.interval, self._line.unit_name = width, interval, unit_name
        self._listed, self._averages_listed = (
            set(stateful_metrics or stateless_metrics or ()),
            stateless_metrics is not None,
        )
        self._sums: dict[str, tuple[float, int]] = {}

    def update(
        self, current: int, values: Iterable[tuple[str, Any]] | None = None, finalize: bool | None = None
    ) -> None:
        """Moves to step `current`. The line ends at the target, or as `finalize` says."""
        steps = max(current - self._line.done, 1)
        for name, value in values or ():
            averaged = (name in self._listed) == self._averages_listed
            total, count = self._sums.get(name, (0.0, 0)) if averaged else (0.0, 0)
            self._sums[name] = total + float(np.mean(np.asarray(value))) * steps, count + steps
        logs = {name: total / count for name, (total, count) in self._sums.items()}
        self._line.steps = self.target
        self._line.update(current, logs)
        if finalize or (finalize is None and self.target is not None and current >= self.target):
            self._line.finish(logs)

    def add(self, n: int, values: Iterable[tuple[str, Any]] | None = None) -> None:
        self.update(self._line.done + n, values)
