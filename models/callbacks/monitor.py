"""Following one number in the logs, and stopping when it no longer improves."""

import math
import re
import warnings
from typing import Any

import numpy as np

from lamella.core.errors import require
from lamella.models.callbacks.base import Callback, Logs

DIRECTIONS = {
    "min": r"loss$|error|entropy|divergence|hinge|huber|poisson|log_?cosh|^false|(^|_)(r?mse|mae|mape|msle|kld)$",
    "max": r"accuracy|precision|recall|sensitivity|specificity|score|iou$|similarity$|^true|(^|_)(acc|auc)(_\d+)?$",
}
"""Patterns for the names of metrics, of their classes and of their functions."""


class Monitor(Callback):
    """Remembers the best value of `monitor`. A NaN is never the best."""

    def __init__(self, monitor: str, mode: str, verbose: int, min_delta: float = 0, best: float | None = None) -> None:
        require(isinstance(monitor, str), type(self).__name__, "monitor", monitor, "a name in the logs")
        require(mode in ("auto", "min", "max"), type(self).__name__, "mode", mode, "'auto', 'min' or 'max'")
        self.monitor, self.mode, self.verbose, self.min_delta, self.best = monitor, mode, verbose, abs(min_delta), best

    def get_monitor_value(self, logs: Logs | None) -> float | None:
        """None after an epoch that skipped validation, or that was cut short."""
        logs, who = logs or {}, type(self).__name__
        if self.monitor in logs:
            require(np.size(logs[self.monitor]) == 1, who, "monitor", self.monitor, "a metric that is one number")
            return float(np.asarray(logs[self.monitor]).item())
        unvalidated = self._is_unvalidated(logs)
        if self.model.stop_training or (unvalidated and self._has_validation):
            return None
        fix = "Pass `validation_data` or `validation_split` to `fit`, or choose" if unvalidated else "Choose"
        raise ValueError(
            f"{who} got monitor={self.monitor!r}, but expected a name in the logs: {', '.join(logs)}.\n"
            f"{fix} one of those."
        )

    def _is_unvalidated(self, logs: Logs) -> bool:
        return self.monitor.startswith("val_") and not any(name.startswith("val_") for name in logs)

    def _catch_up(self, epoch: int, logs: Logs) -> None:
        if self.monitor in logs or self._is_unvalidated(logs):
            return self.on_epoch_end(epoch, logs)
        warnings.warn(
            f"{type(self).__name__} misses epoch {epoch + 1}, since {self.monitor!r} was logged after the checkpoint "
            "was written. Put `ModelCheckpoint` last in `callbacks`.",
            stacklevel=2,
        )

    def _direction(self) -> str:
        name = self.monitor.removeprefix("val_")
        metrics = {metric.name: metric for metric in self.model.metrics}
        metrics |= {key: use.metric for x in self.model.metrics for key, use in getattr(x, "uses", {}).items()}
        metric = metrics.get(name)
        source = getattr(getattr(metric, "fn", None), "__name__", type(metric).__name__)
        for clue in source, name:
            found = [mode for mode, pattern in DIRECTIONS.items() if re.search(pattern, clue.lower())]
            if len(found) == 1:
                return found[0]
        raise ValueError(
            f"{type(self).__name__} got monitor={self.monitor!r}, but cannot tell whether it should rise or fall.\n"
            "Pass mode='max' or mode='min'."
        )

    def _beats(self, value: float, other: float | None) -> bool:
        sign = 1 if (self._direction() if self.mode == "auto" else self.mode) == "max" else -1
        return not math.isnan(value) if other is None else sign * (value - other) > self.min_delta

    def _say(self, message: str) -> None:
        if self.verbose:
            print(message, flush=True)


class EarlyStopping(Monitor):
    """Ends `fit` once `monitor` has gone `patience` epochs without improving by more than `min_delta`.

    Args:
        baseline: An improvement resets the count only if it also beats this.
        restore_best_weights: Go back to the best epoch's weights at the end, whether or not it came early.
        start_from_epoch: How many epochs to leave unjudged.
    """

    _backed_up = "best", "best_epoch", "best_weights", "wait", "stopped_epoch"

    def __init__(
        self,
        monitor: str = "val_loss",
        min_delta: float = 0,
        patience: int = 0,
        verbose: int = 0,
        mode: str = "auto",
        baseline: float | None = None,
        restore_best_weights: bool = False,
        start_from_epoch: int = 0,
    ) -> None:
        super().__init__(monitor, mode, verbose, min_delta)
        require(patience >= 0, "EarlyStopping", "patience", patience, "a number of epochs")
        self.patience, self.baseline = patience, baseline
        self.restore_best_weights, self.start_from_epoch = restore_best_weights, start_from_epoch
        EarlyStopping.on_train_begin(self)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self.wait = self.stopped_epoch = self.best_epoch = 0
        self.best = None
        self.best_weights: Any = None

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if (value := self.get_monitor_value(logs)) is None or epoch < self.start_from_epoch:
            return
        self.wait += 1
        if self._beats(value, self.best):
            self.best, self.best_epoch = value, epoch
            if self.restore_best_weights:
                self.best_weights = self.model.get_weights()
            if self._beats(value, self.baseline):
                self.wait = 0
        elif self.wait >= self.patience and epoch > 0:
            self.stopped_epoch = epoch
            vars(self.model)["stop_training"] = True  # setting the attribute would make the compiled steps stale

    def _get_backed_up(self) -> dict[str, Any]:
        """The best weights are left out when they are the ones that the file holds anyway."""
        current = self.best_weights and all(map(np.array_equal, self.best_weights, self.model.weights))
        return super()._get_backed_up() | ({"best_weights": "current"} if current else {})

    def _set_backed_up(self, state: dict[str, Any]) -> None:
        super()._set_backed_up(state)
        if self.best_weights == "current":
            self.best_weights = self.model.get_weights()
        if self.wait < self.patience:  # it has been raised since
            self.stopped_epoch = 0
        elif self.stopped_epoch:
            vars(self.model)["stop_training"] = True

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self.stopped_epoch:
            self._say(f"Stopped early, after epoch {self.stopped_epoch + 1}.")
        if self.best_weights is not None:
            self._say(f"Going back to the weights of epoch {self.best_epoch + 1}.")
            self.model.set_weights(self.best_weights)
