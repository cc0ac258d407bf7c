"""The one loop over batches, and `fit`, `evaluate` and `predict` on top of it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from lamella.core import tree
from lamella.core.compiler.function import Function
from lamella.core.device import Array, to_host
from lamella.core.errors import DTypeError, NonFiniteError, NonFiniteInputError, OutOfRangeError, ShapeError, require
from lamella.core.random import new_seed
from lamella.core.variable import transaction
from lamella.models.callbacks import CallbackList, History, Logs, TerminateOnNaN
from lamella.models.data import Data
from lamella.models.objectives import flat_results
from lamella.models.progress import Progress

if TYPE_CHECKING:
    from lamella.models.trainer import Trainer

CALL_SECONDS = 0.03
"""Compiled code runs for about this long at a time, so that progress shows and Ctrl-C is heard."""


class Batches:
    """A pass over `rows` rows that ends after `limit` steps. As in Keras, a limit alone sets the batch size."""

    def __init__(self, who: str, rows: int, size: int | None, limit: int | None = None) -> None:
        for name, value in ("batch_size", size), ("steps", limit):
            require(
                value is None or (hasattr(value, "__index__") and value > 0), who, name, value, "a positive integer"
            )
        self.who, self.rows, self.seconds_per_step = who, rows, math.inf
        self.size = min(int(size or (math.ceil(rows / limit) if limit else 32)), rows)
        whole = math.ceil(rows / self.size) if rows else 1
        self.steps = min(int(limit or whole), whole)

    def run(
        self, phase: str, callbacks: CallbackList, step: Callable[[int, slice], Any], stopped: Callable[[], bool]
    ) -> Iterator[tuple[int, Any]]:
        """Calls `step(count, rows)` on whole batches, then on a short one. Yields the steps done, and each result."""
        done, one_by_one = 0, callbacks.watch_batches(phase)
        while done < self.steps and not stopped():
            whole = min(self.steps, self.rows // max(self.size, 1)) - done
            count = 1 if one_by_one else max(min(whole, int(CALL_SECONDS / self.seconds_per_step)), 1)
            if one_by_one:
                callbacks.call(f"on_{phase}_batch_begin", done, {})
            start = time.perf_counter()
            result = step(count, slice(done * self.size, (done + count) * self.size))
            self.seconds_per_step = (time.perf_counter() - start + 1e-6) / count
            if one_by_one:
                logs = {"outputs": last_step(result)} if phase == "predict" else as_logs(result)
                callbacks.call(f"on_{phase}_batch_end", done, logs)
            done += count
            yield done, result


def last_step(stacks: Any) -> Any:
    return tree.map_structure(lambda stack: to_host(stack[-1, ...]), stacks)


def as_logs(stacks: Any) -> Logs:
    if not isinstance(stacks, dict):
        raise TypeError("A training or test step must return a dict from names to numbers, such as {'loss': loss}.")
    return {
        name: value.item() if value.ndim == 0 else value
        for name, value in sorted(flat_results(last_step(stacks)).items())
    }


def _require_rows(who: str, data: Data) -> None:
    if not data.rows:
        raise ValueError(f"{who} got 0 rows, but expected at least one.\nCheck the code that selects the data.")


def run_checked(who: str, steps: Callable[..., Any], count: int, data: Data, rows: Array | None = None) -> Any:
    """Takes steps on the data, or on its `rows`. If one is not finite because the data is not, says so."""
    try:
        return steps(count, data) if rows is None else steps(count, rows, data)
    except (NonFiniteError, OutOfRangeError) as error:
        data.check_finite(who, None if rows is None else rows.reshape(count, -1)[getattr(error, "steps_done", 0)])
        raise


def one_step(who: str, function: Function, data: Data) -> Logs:
    _require_rows(who, data)
    logs = as_logs(run_checked(who, function.steps, 1, data))
    if not _all_finite(logs):
        data.check_finite(who)
    return logs


def _all_finite(logs: Logs) -> bool:
    return all(math.isfinite(x) if isinstance(x, float) else np.isfinite(x).all() for x in logs.values())


def evaluate(model: Trainer, data: Data, batches: Batches, callbacks: CallbackList, verbose: int) -> Logs:
    _require_rows(batches.who, data)
    model.reset_metrics()
    vars(model)["stop_evaluating"] = False
    callbacks.call("on_test_begin", {})
    progress, function, logs = Progress(batches.steps, verbose), model._function("test"), {}
    function.recheck(thoroughly=False)

    def step(count: int, rows: slice) -> Any:
        return function.steps(count, data.take(rows))

    for done, result in batches.run("test", callbacks, step, lambda: model.stop_evaluating):
        progress.update(done, logs := as_logs(result))
    if not _all_finite(logs):
        data.check_finite(batches.who)
    progress.finish(logs)
    callbacks.call("on_test_end", logs)
    return logs


def predict(model: Trainer, function: Function, x: Any, batches: Batches, callbacks: CallbackList, verbose: int) -> Any:
    vars(model)["stop_predicting"] = False
    callbacks.call("on_predict_begin", {})
    progress, parts = Progress(batches.steps, verbose), []
    function.recheck(thoroughly=False)

    def step(count: int, rows: slice) -> Any:
        return function.steps(count, tree.map_structure(lambda array: array[rows], x))

    def join(*stacks: Array) -> Array:
        rows = [to_host(s).reshape(math.prod(s.shape[:2]), *s.shape[2:]) for s in stacks]
        return rows[0] if len(rows) == 1 else np.concatenate(rows)

    for done, result in batches.run("predict", callbacks, step, lambda: model.stop_predicting):
        parts.append(result)
        progress.update(done, {})
    progress.finish({})
    callbacks.call("on_predict_end", {})
    return tree.map_structure(join, *parts)


def _is_about_data(error: BaseException | None) -> bool:
    return isinstance(error, NonFiniteInputError | OutOfRangeError | ShapeError | DTypeError)


@dataclass
class Training:
    """One call of `fit`."""

    model: Trainer
    data: Data
    batches: Batches
    shuffle: bool
    validation: tuple[Data, Batches] | None
    validates: Callable[[int], bool]
    callbacks: CallbackList
    verbose: int

    def run(self, epochs: range, history: History) -> None:
        model, callbacks = self.model, self.callbacks
        _require_rows("fit", self.data)
        if self.validation:
            _require_rows("fit's validation", self.validation[0])
        self.generator, self.unseen = np.random.default_rng(new_seed()), np.empty(0, "int32")
        self.quiet = any(isinstance(callback, TerminateOnNaN) for callback in callbacks.callbacks)
        vars(model).update(stop_training=False, history=history)
        callbacks.call("on_train_begin", {})
        logs: Logs = {}
        for epoch in epochs:
            if self.verbose:
                print(f"Epoch {epoch + 1}/{epochs.stop}", flush=True)
            model.reset_metrics()
            callbacks.call("on_epoch_begin", epoch, {})
            if epoch == epochs.start or callbacks.has_user_code:
                model._recheck()
            # Eager code cannot be rehearsed, since it may keep state in Python. Its first epoch is undone instead.
            with transaction(_is_about_data) if epoch == epochs.start and not self.rehearse() else nullcontext():
                logs = self.epoch(epoch)
            callbacks.call("on_epoch_end", epoch, logs)
            if model.stop_training:
                break
        callbacks.call("on_train_end", logs)

    def rehearse(self) -> bool:
        """Tries the rows likeliest to be refused without learning, so that bad data is found before any training.

        False if a step is not compiled.
        """
        rows = self.data.extreme_rows(self.batches.size)
        try:
            if not run_checked(
                "fit", self.model._function("train").rehearse, len(rows) // self.batches.size, self.data, rows
            ):
                return False
        except NonFiniteError as error:  # with finite data, the real steps decide
            if _is_about_data(error) and not self.quiet:
                raise
        if self.validation:
            data, batches = self.validation
            rows = data.extreme_rows(batches.size)
            if not (results := self.model._function("test").rehearse(len(rows) // batches.size, data.take(rows))):
                return False
            if not all(np.isfinite(to_host(stack)).all() for stack in tree.flatten(results)):
                data.check_finite(batches.who, rows)
        return True

    def next_rows(self) -> Array:
        """An epoch's rows. With `steps_per_epoch`, each epoch goes on from where the last one stopped."""
        if not len(self.unseen):
            self.unseen = np.arange(self.data.rows, dtype="int32" if self.data.rows < 2**31 else "int64")
            if self.shuffle:
                self.generator.shuffle(self.unseen)
        rows, self.unseen = np.split(self.unseen, [self.batches.steps * self.batches.size])
        return rows

    def epoch(self, epoch: int) -> Logs:
        model, order, function = self.model, self.next_rows(), self.model._function("train")
        batches = self.batches if len(order) == self.batches.rows else Batches("fit", len(order), self.batches.size)
        progress, logs = Progress(batches.steps, self.verbose), {}

        def step(count: int, rows: slice) -> Any:
            return run_checked("fit", function.steps, count, self.data, order[rows])

        try:
            for done, result in batches.run("train", self.callbacks, step, lambda: model.stop_training):
                progress.update(done, logs := as_logs(result))
        except NonFiniteError as error:
            number = progress.done + getattr(error.__context__ or error, "steps_done", 0) + 1
            error.args = (f"Step {number} of epoch {epoch + 1} was not taken, and changed no weight. {error}",)
            if not self.quiet:
                raise
            model.stop_training, logs = True, logs | {"loss": math.nan}
        if self.validation and self.validates(epoch + 1) and not math.isnan(np.mean(logs.get("loss", 0))):
            logs |= {
                f"val_{name}": value for name, value in evaluate(model, *self.validation, self.callbacks, 0).items()
            }
        progress.finish(logs)
        return logs
