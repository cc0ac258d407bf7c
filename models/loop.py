"""The one loop over batches, and `fit`, `evaluate` and `predict` on top of it."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from lamella.core import ranks, tree
from lamella.core.compiler.function import Function
from lamella.core.device import Array, to_host
from lamella.core.errors import DTypeError, NonFiniteError, NonFiniteInputError, OutOfRangeError, ShapeError
from lamella.core.random import new_seed
from lamella.core.state import current
from lamella.core.variable import transaction
from lamella.models import resuming
from lamella.models.callbacks import CallbackList, History, Logs, TerminateOnNaN
from lamella.models.data import Data
from lamella.models.objectives import flat_results
from lamella.models.progress import Progress
from lamella.models.sources import Block, Rows, Source

if TYPE_CHECKING:
    from lamella.models.trainer import Trainer

CALL_SECONDS = 0.03
"""Compiled code runs for about this long at a time, so that progress shows and Ctrl-C is heard."""

_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}


def stopped(model: Trainer, phase: str) -> bool:
    """Whether a callback has asked for that, on any rank."""
    flag = _STOP_FLAGS[phase]
    if current.world and ranks.highest("between steps", bool(getattr(model, flag))):
        vars(model)[flag] = True
    return bool(getattr(model, flag))


def run(
    phase: str,
    source: Source,
    step: Callable[[int, Block], Logs],
    callbacks: CallbackList,
    progress: Progress,
    model: Trainer,
    begun: Iterable[Block] | None = None,
    pause: Callable[[], float] = lambda: math.inf,
) -> None:
    """One epoch. `step(count, block)` takes as many equal batches at once as time allows, and gives their logs.

    Args:
        begun: The rest of an epoch that is under way.
        pause: Called before the first step and after each call's hooks. Gives the most steps that the next may take.
    """
    one_by_one, most = ranks.highest("starting an epoch", callbacks.watch_batches(phase)), pause()
    with closing(source.begin()) if begun is None else nullcontext(begun) as blocks:
        progress.steps = source.steps
        for block in blocks:
            if phase != "predict":
                _require_rows(block.who, len(block.rows))
            start, size = 0, max(block.size, 1)
            while start < max(len(block.rows), 1) and not stopped(model, phase):
                whole = int(min((len(block.rows) - start) // size, most))
                count = 1 if one_by_one else max(min(whole, int(CALL_SECONDS / source.seconds_per_step)), 1)
                if one_by_one:
                    callbacks.call(f"on_{phase}_batch_begin", progress.done, {})
                began = time.perf_counter()
                try:
                    logs = step(count, block._replace(rows=block.rows[start : start + count * size]))
                except ValueError as error:
                    if block.who != source.who and block.who not in str(error):
                        error.add_note(f"This was in {block.who}.")
                    raise
                source.seconds_per_step = ranks.highest("timing steps", time.perf_counter() - began + 1e-6) / count
                if one_by_one:
                    given = last_step(logs) if phase == "predict" else dict(logs)
                    callbacks.call(f"on_{phase}_batch_end", progress.done, given)
                start += count * size
                progress.update(progress.done + count, {} if phase == "predict" else logs)
                most = pause()
            if stopped(model, phase):
                break
    source.end()


def last_step(stacks: Any) -> Any:
    return tree.map_structure(lambda stack: to_host(stack[-1, ...]), stacks)


def as_logs(stacks: Any) -> Logs:
    if not isinstance(stacks, dict):
        raise TypeError("A training or test step must return a dict from names to numbers, such as {'loss': loss}.")
    return {
        name: value.item() if value.ndim == 0 else value
        for name, value in sorted(flat_results(last_step(stacks)).items())
    }


def _require_rows(who: str, rows: int) -> None:
    if not rows:
        raise ValueError(f"{who} got 0 rows, but expected at least one.\nCheck the code that selects the data.")


def run_checked(steps: Callable[..., Any], count: int, block: Block, *args: Any) -> Any:
    """Takes steps on `args`, which hold the block. If one fails because the data is not finite, says so."""
    try:
        return steps(count, *args)
    except (NonFiniteError, OutOfRangeError) as error:
        block._replace(rows=block.indices().reshape(count, -1)[getattr(error, "steps_done", 0)]).check_finite()
        raise


def checked_logs(function: Function, count: int, block: Block, data: Data) -> Logs:
    logs = as_logs(run_checked(function.steps, count, block, data))
    if not _all_finite(logs):
        block.check_finite()
    return logs


def one_step(who: str, function: Function, data: Data) -> Logs:
    _require_rows(who, rows := data.rows)
    return checked_logs(function, 1, Block(who, data, range(rows), rows), data)


def _all_finite(logs: Logs) -> bool:
    return all(math.isfinite(x) if isinstance(x, float) else np.isfinite(x).all() for x in logs.values())


def evaluate(model: Trainer, source: Source, callbacks: CallbackList, verbose: int) -> Logs:
    model.reset_metrics()
    vars(model)["stop_evaluating"] = False
    callbacks.call("on_test_begin", {})
    progress, function = Progress(source.steps, verbose), model._function("test")
    function.recheck(thoroughly=False)
    logs: Logs = {}

    def step(count: int, block: Block) -> Logs:
        nonlocal logs
        return (logs := checked_logs(function, count, block, block.taken()))

    run("test", source, step, callbacks, progress, model)
    progress.finish(logs)
    callbacks.call("on_test_end", logs)
    return logs


def predict(model: Trainer, function: Function, source: Source, callbacks: CallbackList, verbose: int) -> Any:
    vars(model)["stop_predicting"] = False
    callbacks.call("on_predict_begin", {})
    progress, parts = Progress(source.steps, verbose), list[Any]()
    function.recheck(thoroughly=False)

    def step(count: int, block: Block) -> Logs:
        parts.append(tree.map_structure(to_host, function.steps(count, block.taken().x)))
        return {"outputs": parts[-1]}

    run("predict", source, step, callbacks, progress, model)
    progress.finish({})
    callbacks.call("on_predict_end", {})
    structure = tree.take_apart(parts[0])[1]
    outputs = list(map(list, zip(*map(structure.flatten_up_to, parts), strict=True)))
    parts.clear()
    return structure.unflatten(map(_joined, outputs))


def predict_once(function: Function, x: Any, verbose: int) -> Any:
    """`predict` for one batch that no callback watches. The loop would cost more than a small model does."""
    progress = Progress(1, verbose) if verbose else None
    function.recheck(thoroughly=False)
    structure, stacks = function.flat_steps(1, (x,))
    if progress:
        progress.done = 1
        progress.finish({})
    return structure.unflatten(_joined([stack]) for stack in stacks)


def _joined(rows: list[Array]) -> Array:
    """One array from stacks of batches. It empties the list as it goes, so that the outputs are never held twice."""
    rows[:] = [to_host(s).reshape(math.prod(s.shape[:2]), *s.shape[2:]) for s in rows]
    if len(rows) == 1:
        return rows[0]
    if len(shapes := {part.shape[1:] for part in rows}) > 1:
        raise ShapeError(
            f"predict got rows of shapes {sorted(shapes)} from the model, but expected one shape, to join them.\n"
            "Pad the batches alike, or call `predict_on_batch` on each."
        )
    end = sum(map(len, rows))
    result = np.empty((end, *shapes.pop()), np.result_type(*{part.dtype for part in rows}))
    while rows:
        start = end - len(rows[-1])
        result[start:end], end = rows.pop(), start
    return result


def _is_about_data(error: BaseException | None) -> bool:
    return isinstance(error, NonFiniteInputError | OutOfRangeError | ShapeError | DTypeError)


@dataclass
class Training:
    """One call of `fit`.

    Attributes:
        place: The epochs that have ended, and the steps of the next that have been taken.
        taken: The steps of all epochs, those before a resumption included.
        origin: What the first epoch began with, from which the data can be gone through again.
    """

    model: Trainer
    source: Source
    shuffle: bool
    validation: Source | None
    validates: Callable[[int], bool]
    callbacks: CallbackList
    verbose: int
    history: History

    def run(self, epochs: range) -> None:
        model, callbacks = self.model, self.callbacks
        for source in self.source, self.validation:
            if isinstance(source, Rows):
                _require_rows(source.who, source.rows)
        self.generator = np.random.default_rng(ranks.from_first("starting a fit", new_seed()))
        self.source.resumes, self.source.shuffler = True, self.generator if self.shuffle else None
        self.quiet = any(isinstance(callback, TerminateOnNaN) for callback in callbacks.callbacks)
        vars(model).update(stop_training=False, history=self.history)
        callbacks.expect_validation(self.validation is not None)
        self.identity = resuming.identity(self) if any(x._saves for x in callbacks.callbacks) else None
        self.place, self.taken = (epochs.start, 0), 0
        self.logs: Logs = {}
        self.origin: dict[str, Any] = {}
        self.begun: Iterable[Block] | None = None
        with ExitStack() as self.open:
            self.open.callback(callbacks.call, "_attach", None)
            callbacks.call("_attach", self)
            self._run(epochs, self._find_bookmark(epochs))

    def _find_bookmark(self, epochs: range) -> Any:
        """That of a backup, or else of the checkpoint that the model was loaded from, if this `fit` goes on from it."""
        from lamella.models.saving.notes import take_notes

        loaded = take_notes(self.model)  # type: ignore[arg-type]
        for callback in self.callbacks.callbacks:
            if mark := callback._find_backup(epochs.start, epochs.stop):
                return mark
        reached = loaded and tuple(loaded["place"]) <= (epochs.stop, 0)
        return loaded if reached and resuming.continues(self, loaded, epochs.start) else None

    def _run(self, epochs: range, mark: Any) -> None:
        model, callbacks = self.model, self.callbacks
        first, step = mark["place"] if mark else self.place
        if mark and self.verbose:
            print(f"Resuming at step {step + 1} of epoch {first + 1}.", flush=True)
        callbacks.call("on_train_begin", {})
        callbacks.call("_load_backup")
        if mark and not step:
            resuming.restore(self, mark)
            if model.stop_training:
                message = f"The run that wrote this checkpoint stopped early at epoch {first}, so fit trains no more."
                warnings.warn(f"{message} To go on, raise `patience` or drop `EarlyStopping`.", stacklevel=4)
        elif not mark and epochs and model.optimizer is not None:
            model.optimizer.restart_averages()
        for epoch in () if mark and model.stop_training else range(first, epochs.stop):
            if self.verbose:
                print(f"Epoch {epoch + 1}/{epochs.stop}", flush=True)
            model.reset_metrics()
            callbacks.call("on_epoch_begin", epoch, {})
            if epoch == first and step:
                resuming.restore(self, mark)
            if epoch == first or callbacks.has_user_code:
                model._recheck()
            # Eager code may keep state in Python, and a stream cannot be seen whole, so neither can be rehearsed.
            # The first epoch is undone instead.
            with transaction(_is_about_data) if epoch == first and not self.rehearse() else nullcontext():
                self.logs = self.epoch(epoch)
            self.place = epoch + 1, 0
            callbacks.call("on_epoch_end", epoch, self.logs)
            if stopped(model, "train"):  # with no backup, so a resumed run repeats this epoch and stops too
                break
            callbacks.call("_write_backup")
        if (epochs or mark) and model.optimizer is not None:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        callbacks.call("on_train_end", self.logs)
        callbacks.call("_drop_backup")
        ranks.highest("ending a fit")  # so that any rank can read what the callbacks wrote

    def rehearse(self) -> bool:
        """Tries the rows likeliest to be refused without learning, so that bad data is found before any training.

        False if a step is not compiled, or some data is not in memory.
        """
        if not (block := self.source.suspects()):
            return False
        try:
            rehearse, count = self.model._function("train").rehearse, len(block.rows) // block.size
            if not run_checked(rehearse, count, block, block.rows, block.data):
                return False
        except NonFiniteError as error:  # with finite data, the real steps decide
            if _is_about_data(error) and not self.quiet:
                raise
        if self.validation:
            block, function = self.validation.suspects(), self.model._function("test")
            if not (block and (results := function.rehearse(len(block.rows) // block.size, block.taken()))):
                return False
            if not all(np.isfinite(to_host(stack)).all() for stack in tree.flatten(results)):
                block.check_finite()
        return True

    def epoch(self, epoch: int) -> Logs:
        model, function, progress = self.model, self.model._function("train"), Progress(None, self.verbose)
        progress.done = progress.first = self.place[1]
        logs: Logs = self.logs if progress.done else {}
        begun, self.begun = self.begun, None
        if self.identity and not self.origin:
            self.origin = {"epoch": epoch, "generators": resuming.generators(self)}

        def step(count: int, block: Block) -> Logs:
            nonlocal logs
            logs = self.logs = as_logs(run_checked(function.steps, count, block, block.indices(), block.data))
            self.block, self.place, self.taken = block, (epoch, self.place[1] + count), self.taken + count
            if self.identity and "row" not in self.origin:
                resuming.note_first_step(self, block)
            return logs

        def pause() -> float:
            if progress.done > progress.first and not stopped(model, "train"):
                self.callbacks.call("_write_backup")
            return float(min(x._steps_to_backup() for x in self.callbacks.callbacks))

        try:
            run("train", self.source, step, self.callbacks, progress, model, begun, pause)
        except NonFiniteError as error:
            number = progress.done + getattr(error.__context__ or error, "steps_done", 0) + 1
            error.args = (f"Step {number} of epoch {epoch + 1} was not taken, and changed no weight. {error}",)
            if not self.quiet:
                raise
            model.stop_training, logs = True, logs | {"loss": math.nan}
        if self.validation and self.validates(epoch + 1) and not math.isnan(np.mean(logs.get("loss", 0))):
            logs |= {
                f"val_{name}": value for name, value in evaluate(model, self.validation, self.callbacks, 0).items()
            }
        progress.finish(logs)
        return logs
