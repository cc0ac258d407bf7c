"""Callbacks that change the learning rate between epochs, and log it as `learning_rate`."""

import inspect
from collections.abc import Callable

import numpy as np

from lamella.core.errors import require
from lamella.core.variable import Variable
from lamella.models.callbacks.base import Callback, Logs
from lamella.models.callbacks.monitor import Monitor


def _rate(callback: Callback) -> float:
    optimizer = callback.model.optimizer
    if not isinstance(rate := getattr(optimizer, "learning_rate", None), Variable):
        raise TypeError(
            f"{type(callback).__name__} got the optimizer {optimizer}, but expected one whose learning rate can be "
            "set.\nGive the optimizer a number as its `learning_rate`, not a schedule, or drop this callback."
        )
    return float(rate)


class LearningRateScheduler(Callback):
    """Sets the rate to `schedule(epoch, rate)`, or to `schedule(epoch)`, before each epoch. Epochs count from 0."""

    def __init__(self, schedule: Callable[..., float], verbose: int = 0) -> None:
        require(callable(schedule), "LearningRateScheduler", "schedule", schedule, "a function of the epoch")
        self.schedule, self.verbose = schedule, verbose

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        arguments = [epoch, _rate(self)]
        try:
            inspect.signature(self.schedule).bind(*arguments)
        except TypeError:
            arguments.pop()
        rate = self.schedule(*arguments)
        require(hasattr(rate, "__float__"), "LearningRateScheduler", f"schedule({epoch})", rate, "a number")
        self.model.optimizer.learning_rate = float(rate)
        if self.verbose:
            print(f"The learning rate for epoch {epoch + 1} is {float(rate):.6g}.", flush=True)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if logs is not None:
            logs["learning_rate"] = _rate(self)


class ReduceLROnPlateau(Monitor):
    """Multiplies the rate by `factor`, down to `min_lr`, after `patience` epochs in which `monitor` did not improve.

    Args:
        cooldown: Epochs after a reduction before the count starts again.
    """

    _backed_up = "best", "wait", "cooldown_counter"

    def __init__(
        self,
        monitor: str = "val_loss",
        factor: float = 0.1,
        patience: int = 10,
        verbose: int = 0,
        mode: str = "auto",
        min_delta: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0.0,
    ) -> None:
        super().__init__(monitor, mode, verbose, min_delta)
        require(0 <= factor < 1, "ReduceLROnPlateau", "factor", factor, "a number from 0 to under 1")
        self.factor, self.patience, self.cooldown, self.min_lr = factor, patience, cooldown, min_lr
        self.wait = self.cooldown_counter = 0

    def on_train_begin(self, logs: Logs | None = None) -> None:
        _rate(self)
        self.best, self.wait, self.cooldown_counter = None, 0, 0

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        logs = {} if logs is None else logs
        rate = logs["learning_rate"] = _rate(self)
        if (value := self.get_monitor_value(logs)) is None:
            return
        self.cooldown_counter = max(self.cooldown_counter - 1, 0)
        if self._beats(value, self.best):
            self.best, self.wait = value, 0
        elif not self.cooldown_counter:
            self.wait += 1
            if self.wait >= self.patience and rate > np.float32(self.min_lr):
                self.model.optimizer.learning_rate = rate = max(rate * self.factor, self.min_lr)
                self.wait, self.cooldown_counter = 0, self.cooldown
                self._say(f"Lowered the learning rate to {rate:.6g}, after epoch {epoch + 1}.")
