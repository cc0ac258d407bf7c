"""Code that runs at the boundaries of training, its epochs and its batches."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from lamella.core.errors import ArgumentError, require, unknown

Logs: TypeAlias = dict[str, Any]
Hook: TypeAlias = Callable[..., Any] | None


class Callback:
    """Override the hooks that are needed. `self.model` and `self.params` are set before the first.

    With no batch hook, many steps run in each call to compiled code.
    """

    model: Any = None
    params: Any = None
    _has_validation = False
    _backed_up: tuple[str, ...] = ()
    """The attributes that a checkpoint or a backup holds."""
    _training: Any = None
    _saves = False
    """Whether it asks `fit` for bookmarks."""

    def set_model(self, model: Any) -> None:
        self.model = model

    def set_params(self, params: dict[str, Any]) -> None:
        self.params = params

    def on_train_begin(self, logs: Logs | None = None) -> None: ...
    def on_train_end(self, logs: Logs | None = None) -> None: ...
    def on_test_begin(self, logs: Logs | None = None) -> None: ...
    def on_test_end(self, logs: Logs | None = None) -> None: ...
    def on_predict_begin(self, logs: Logs | None = None) -> None: ...
    def on_predict_end(self, logs: Logs | None = None) -> None: ...
    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None: ...
    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None: ...
    def on_batch_begin(self, batch: int, logs: Logs | None = None) -> None: ...
    def on_batch_end(self, batch: int, logs: Logs | None = None) -> None: ...
    def on_test_batch_begin(self, batch: int, logs: Logs | None = None) -> None: ...
    def on_test_batch_end(self, batch: int, logs: Logs | None = None) -> None: ...
    def on_predict_batch_begin(self, batch: int, logs: Logs | None = None) -> None: ...
    def on_predict_batch_end(self, batch: int, logs: Logs | None = None) -> None: ...

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self.on_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self.on_batch_end(batch, logs)

    def _get_backed_up(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._backed_up}

    def _set_backed_up(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _catch_up(self, epoch: int, logs: Logs) -> None:
        """For a checkpoint that was written before this callback had heard of the epoch's end."""
        self.on_epoch_end(epoch, logs)

    def _attach(self, training: Any) -> None:
        """Gets the `fit` before any hook, and None after the last, or after an error."""
        if self._saves:
            self._training = training

    # For backups. These come before or after the hooks of all callbacks, so the order of the list does not matter.

    def _find_backup(self, initial_epoch: int, epochs: int) -> Any:
        """Its bookmark, with the data brought there; or None."""

    def _steps_to_backup(self) -> float:
        return math.inf

    def _load_backup(self) -> None: ...
    def _write_backup(self) -> None: ...
    def _drop_backup(self) -> None: ...


class History(Callback):
    """What `fit` returns: `history` maps each name to its value after every epoch, and `epoch` lists those."""

    _backed_up = "history", "epoch", "_logged"

    def __init__(self) -> None:
        self.history: dict[str, list[Any]] = {}
        self.epoch: list[int] = []
        self._logged: dict[str, list[int]] = {}  # each name's own epochs: validation may skip some

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self.epoch.append(epoch)
        for name, value in (logs or {}).items():
            self.history.setdefault(name, []).append(value)
            self._logged.setdefault(name, []).append(epoch)

    def plot(self, to_file: str | os.PathLike[str] | None = None, metrics: Sequence[str] | None = None) -> Any:
        """Draws a panel for each metric, with its training and validation values. Returns Matplotlib's axes.

        Args:
            to_file: A PNG, SVG or PDF file. Without one, a notebook shows the figure, and so does `pyplot.show()`.
            metrics: The names to draw, without `val_`. By default, all.
        """
        from lamella.models.curves import plot_history

        return plot_history(self, to_file, metrics)


class TerminateOnNaN(Callback):
    """Makes `fit` stop quietly at a step that is not finite, instead of raising. That step changes nothing."""


class LambdaCallback(Callback):
    """A callback made of functions, each under the name of its hook and with that hook's arguments."""

    def __init__(
        self,
        on_epoch_begin: Hook = None,
        on_epoch_end: Hook = None,
        on_train_begin: Hook = None,
        on_train_end: Hook = None,
        on_train_batch_begin: Hook = None,
        on_train_batch_end: Hook = None,
        **others: Hook,
    ) -> None:
        given = {name: hook for name, hook in locals().items() if name.startswith("on_")} | others
        known = [name for name in vars(Callback) if name.startswith("on_")]
        for name, hook in given.items():
            if name not in known:
                raise ArgumentError(f"LambdaCallback: {unknown('hook', name, known)}")
            if hook is not None:
                require(callable(hook), "LambdaCallback", name, hook, "a function")
                setattr(self, name, hook)


class CallbackList:
    """Calls one hook of several callbacks."""

    def __init__(self, callbacks: Iterable[Any], model: Any, **params: Any) -> None:
        self.callbacks = list(callbacks)
        for callback in self.callbacks:
            if not isinstance(callback, Callback):
                raise TypeError(f"Got {callback!r} in callbacks, but expected an instance of a subclass of `Callback`.")
            callback.set_model(model)
            callback.set_params(params)

    def call(self, hook: str, *args: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(*args)

    def expect_validation(self, expected: bool) -> None:
        """Lets a callback tell an epoch that skips validation from a `fit` that has none."""
        for callback in self.callbacks:
            callback._has_validation = expected

    def watch_batches(self, phase: str) -> bool:
        """Whether any needs a call around each batch of "train", "test" or "predict"."""
        kinds = [f"{phase}_batch", *["batch"] * (phase == "train")]
        hooks = [f"on_{kind}_{moment}" for kind in kinds for moment in ("begin", "end")]
        return any(
            getattr(getattr(x, hook), "__func__", None) is not getattr(Callback, hook)
            for x in self.callbacks
            for hook in hooks
        )

    @property
    def has_user_code(self) -> bool:
        return any(
            isinstance(x, LambdaCallback) or not type(x).__module__.startswith("lamella.") for x in self.callbacks
        )
