"""The calls that loop over a model's steps: `fit`, `evaluate` and `predict`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import islice
from numbers import Integral, Real
from typing import Any

from lamella.core import ranks, tree
from lamella.core.compiler.watch import Watch
from lamella.core.convert import as_tensor
from lamella.core.device import to_host
from lamella.core.errors import ShapeError, require
from lamella.core.graph.symbolic import Call, describe, infer
from lamella.core.state import Edits
from lamella.models import loop
from lamella.models.callbacks import Callback, CallbackList, History
from lamella.models.data import Data, is_plain, unpack_x_y_sample_weight
from lamella.models.progress import verbosity
from lamella.models.sources import Rows, Source, check_stream, is_one_batch, is_stream, source_of
from lamella.models.steps import Steps


class Trainer(Steps):
    """Checks the arguments, makes sources of the data, and hands those to `loop`."""

    history = None  # type: Any
    stop_training = stop_evaluating = stop_predicting = False

    def _callbacks(
        self, callbacks: Callback | Sequence[Callback] | None, *own: Callback, **params: Any
    ) -> CallbackList:
        wanted = [x for x in tree.flatten(callbacks) if ranks.is_first() or not getattr(x, "_only_writes", False)]
        return CallbackList([*wanted, *own], self, **params)

    def _in_whole_batches(self, source: Source) -> Source:
        """A stateful layer would refuse a short last batch, but only after the others had changed its state."""
        if isinstance(source, Rows) and (source.steps or 0) * source.size > source.rows and (layer := self._stateful()):
            raise ShapeError(
                f"{source.who} got {source.rows} rows in batches of {source.size}, but expected only whole batches, "
                f"since {layer} is stateful.\n"
                "Pass the `batch_size` that it was built for, and a number of rows that it divides."
            )
        return source

    def _weigher(self, class_weight: Mapping[int, float], rows: int | None = None) -> Callable[[Data], Data]:
        """What weights data by class. It finds the output's shape once, from the first `rows` that it sees."""
        outputs: list[Any] = []

        def weigh(data: Data) -> Data:
            if not outputs:
                outputs.append(self._first_output(tree.map_structure(lambda x: as_tensor(x[:rows]), data.x)))
            output = outputs[0]
            return data.class_weighted(class_weight, output.shape[-1] if output.ndim > 1 else None, output.ndim)

        return weigh

    def _first_output(self, x: Any) -> Any:
        """As a symbolic tensor. It is traced again only if the model or the shape of a row has changed."""
        last, shapes = vars(self).setdefault("_last_output", {}), tuple(part.shape[1:] for part in tree.flatten(x))
        if last.get("shapes") != shapes or last["watch"].changed():
            output = tree.flatten(infer(Call(self, (tree.map_structure(describe, x),), {})))[0]
            Edits.traces += 1
            last.update(shapes=shapes, output=output, watch=Watch(self))
        return last["output"]

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Sequence[Callback] | None = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool | None = None,
        class_weight: Mapping[int, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | Collection[int] = 1,
    ) -> History:
        """Trains on arrays, or on lists or dicts of them, with one sample on each row; or on an iterable of batches.

        Args:
            x: Arrays, tables, memory maps or HDF5 data sets. Or a `PyDataset`, a generator or another
                iterable, whose items are `x`, `(x, y)` or `(x, y, sample_weight)`.
            batch_size: 32 by default. An iterable sets its own.
            validation_split: The share of rows, from the end and before shuffling, that is held out.
            validation_data: `(x, y)`, `(x, y, sample_weight)` or an iterable of batches.
            shuffle: By default true, unless a stateful layer carries each row's state into the next batch.
            class_weight: A factor on the loss for each class number.
            validation_freq: Validate after every so many epochs, or after those listed, counted from 1.
        """
        self._compiled("fit")
        _check_schedule(epochs, initial_epoch, shuffle, validation_split, validation_freq)
        source, validation = source_of("fit", x, y, sample_weight, batch_size, steps_per_epoch), None
        who, size = "fit's validation", validation_batch_size or batch_size
        if validation_data is not None:
            parts = (validation_data,) if is_stream(validation_data) else validation_data
            valid = isinstance(parts, tuple | list) and 1 <= len(parts) <= 3
            require(valid, "fit", "validation_data", type(parts), "(x, y), (x, y, sample_weight) or batches of them")
            size = validation_batch_size if is_stream(parts[0]) else size
            validation = source_of(who, *unpack_x_y_sample_weight(tuple(parts)), size, validation_steps)
        elif validation_split:
            fix = f"0 with a {type(x).__name__}, which cannot be split: pass `validation_data`"
            require(isinstance(source, Rows), "fit", "validation_split", validation_split, fix)
            assert isinstance(source, Rows)
            kept, held_out = source.data.split(validation_split)
            validation = Rows(who, source.data, size, validation_steps, held_out)
            source = Rows("fit", source.data, batch_size, steps_per_epoch, kept)
        mode, history = verbosity("fit", verbose), History()

        def validates(epoch: int) -> bool:
            return epoch in validation_freq if isinstance(validation_freq, Collection) else epoch % validation_freq == 0

        check_stream(self._in_whole_batches(source), shuffle, epochs - initial_epoch)
        if validation:
            twice = islice(filter(validates, range(initial_epoch + 1, epochs + 1)), 2)
            check_stream(self._in_whole_batches(validation), False, len(list(twice)))
        if class_weight is not None:
            source.weigh = self._weigher(class_weight, source.size if isinstance(source, Rows) else None)
        shuffle = not self._stateful() if shuffle is None else shuffle
        hooks = self._callbacks(callbacks, history, verbose=verbose, epochs=epochs, steps=source.steps)
        training = loop.Training(self, source, shuffle, validation, validates, hooks, mode, history)
        training.run(range(initial_epoch, epochs))
        return history

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Sequence[Callback] | None = None,
        return_dict: bool = False,
    ) -> Any:
        """The loss and the metrics over the data: a dict, a list in the order of `metrics_names`, or the loss alone."""
        self._compiled("evaluate")
        source = self._in_whole_batches(source_of("evaluate", x, y, sample_weight, batch_size, steps))
        hooks = self._callbacks(callbacks, verbose=verbose, epochs=1, steps=source.steps)
        return self._listed(loop.evaluate(self, source, hooks, verbosity("evaluate", verbose)), return_dict)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Sequence[Callback] | None = None,
        *,
        return_std: bool = False,
    ) -> Any:
        """The outputs for all rows, as NumPy arrays. Several threads may call this at once.

        Args:
            return_std: After training by the Kalman filter, gives `(outputs, their standard deviations)`.
        """
        function = self._function("predict_with_std" if return_std else "predict")
        mode = verbosity("predict", verbose)
        if callbacks is None and steps is None and is_one_batch(x, batch_size):
            return loop.predict_once(function, x, mode)
        source = self._in_whole_batches(source_of("predict", x, None, None, batch_size, steps))
        hooks = self._callbacks(callbacks, verbose=verbose, epochs=1, steps=source.steps)
        return loop.predict(self, function, source, hooks, mode)

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | None = None,
        return_dict: bool = False,
    ) -> Any:
        """Takes one step, and gives this batch's loss and metrics as `evaluate` does."""
        self._compiled("train_on_batch")
        data = Data.of("train_on_batch", x, y, sample_weight)
        data = data if class_weight is None else self._weigher(class_weight)(data)
        return self._listed(loop.one_step("train_on_batch", self._function("train_once"), data), return_dict)

    def test_on_batch(self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False) -> Any:
        """Like `evaluate`, for one batch."""
        self._compiled("test_on_batch")
        data = Data.of("test_on_batch", x, y, sample_weight)
        return self._listed(loop.one_step("test_on_batch", self._function("test_once"), data), return_dict)

    def predict_on_batch(self, x: Any) -> Any:
        """Like `predict`, for one batch."""
        x = x if is_plain(x) else Data.of("predict_on_batch", x).x
        structure, stacks = self._function("predict").flat_steps(1, (x,))
        return structure.unflatten([to_host(stack)[0, ...] for stack in stacks])


def _check_schedule(epochs: Any, initial_epoch: Any, shuffle: Any, split: Any, frequency: Any) -> None:
    for name, value in ("epochs", epochs), ("initial_epoch", initial_epoch):
        require(isinstance(value, Integral) and int(value) >= 0, "fit", name, value, "a whole number")
    require(shuffle in (True, False, None), "fit", "shuffle", shuffle, "True or False")
    require(split is None or isinstance(split, Real), "fit", "validation_split", split, "a number from 0 to 1")
    listed = frequency if isinstance(frequency, Collection) else [frequency]
    valid = all(isinstance(epoch, Integral) and int(epoch) > 0 for epoch in listed)
    require(valid, "fit", "validation_freq", frequency, "a positive integer, or a list of them")
