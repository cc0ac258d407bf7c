"""What a model adds to a layer for training: `compile`, the steps, and the calls that loop over them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import islice
from numbers import Integral, Real
from typing import Any

from lamella.core import ops, tree
from lamella.core.compiler.function import Function
from lamella.core.compiler.watch import Watch
from lamella.core.convert import as_tensor
from lamella.core.device import to_host
from lamella.core.dtypes import is_float
from lamella.core.errors import ShapeError, require
from lamella.core.graph.autodiff import GradientTape
from lamella.core.graph.symbolic import Call, describe, infer
from lamella.core.ops.indexing import gather
from lamella.core.sparse import densified
from lamella.core.state import Edits
from lamella.core.tensor import Tensor
from lamella.layers.calling import Statistics, as_tensors
from lamella.layers.layer import Layer
from lamella.models import loop
from lamella.models.callbacks import Callback, CallbackList, History, Logs
from lamella.models.data import Data, is_plain, unpack_x_y_sample_weight
from lamella.models.lesson import ModelLesson, by_sample
from lamella.models.metrics import Metric
from lamella.models.objectives import CompiledLoss, CompiledMetrics, flat_results
from lamella.models.outputs import Outputs
from lamella.models.progress import verbosity
from lamella.models.sources import Rows, Source, check_stream, is_one_batch, is_stream, source_of
from lamella.optim import optimizer as optimizers
from lamella.optim.optimizer import check_finite


class Trainer(Layer):
    """Override `compute_loss`, `train_step`, `test_step` or `predict_step`: each is compiled as the default is."""

    optimizer = history = loss = None  # type: Any
    stop_training = stop_evaluating = stop_predicting = run_eagerly = False
    _log_order: Sequence[str] = ()
    _compiled_loss: CompiledLoss | None = None
    _compiled_metrics: CompiledMetrics | None = None
    _untracked = (*Layer._untracked, "_compiled_metrics")

    @property
    def output_names(self) -> list[str] | None:
        """The names by which dicts refer to the outputs, if the model knows them beforehand."""
        return None

    def _declared_inputs(self) -> list[Any]:
        return []

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        run_eagerly: bool = False,
        steps_per_execution: int = 1,
        jit_compile: bool | str = "auto",
        auto_scale_loss: bool = True,
    ) -> None:
        """Sets the optimizer, the loss and the metrics, each by name or as an object.

        With several outputs, give a list in their order or a dict by their names. The last three
        arguments are tuning hints in Keras, and change nothing here.
        """
        found = optimizers.get(optimizer)
        require(
            found is None or isinstance(found, optimizers.Optimizer),
            self,
            "optimizer",
            optimizer,
            "a name or an `Optimizer`",
        )
        losses = CompiledLoss(self, loss, loss_weights)
        if found:
            found.check_losses(tree.flatten(losses.losses))
        self._compiled_metrics = (
            CompiledMetrics(losses, metrics, weighted_metrics) if metrics or weighted_metrics else None
        )
        self._compiled_loss = losses
        self.optimizer, self.loss, self.run_eagerly, self._log_order = found, loss, run_eagerly, ()
        given = {"loss": loss, "loss_weights": loss_weights, "metrics": metrics, "weighted_metrics": weighted_metrics}
        vars(self)["_compile_arguments"] = given  # not tracked: the metrics have their place already

    @property
    def compiled(self) -> bool:
        return self._compiled_loss is not None

    def _compiled(self, action: str) -> CompiledLoss:
        if self._compiled_loss is None:
            raise RuntimeError(
                f"{self} has no loss or optimizer yet.\nCall `compile(optimizer, loss)` before `{action}`."
            )
        return self._compiled_loss

    # Metrics

    def _tracked_metrics(self) -> list[Metric]:
        own = list(dict.fromkeys(metric for layer in self._flatten_layers() for metric in layer._parts(Metric)))
        if not (loss := self._compiled_loss):
            return own
        return [loss.total, *own, *loss.trackers.values(), *filter(None, [self._compiled_metrics])]

    @property
    def metrics(self) -> list[Metric]:
        """The loss, the metrics in the layers' attributes, each output's loss, then those from `compile` as one."""
        return self._tracked_metrics()

    @property
    def metrics_names(self) -> list[str]:
        """The names of the numbers that `evaluate` lists."""
        return [name for x in self.metrics for name in (x.uses if isinstance(x, CompiledMetrics) else [x.name])]

    def reset_metrics(self) -> None:
        for metric in dict.fromkeys(self.metrics + self._tracked_metrics()):
            metric.reset_state()

    def _metric_results(self) -> dict[str, Any]:
        return flat_results({metric.name: metric.result() for metric in self.metrics})

    def get_metrics_result(self) -> Logs:
        return loop.as_logs({name: as_tensor(value).array[None] for name, value in self._metric_results().items()})

    def _listed(self, logs: Logs, return_dict: bool) -> Any:
        if return_dict or len(logs) == 1:
            return logs if return_dict else next(iter(logs.values()))
        if logs.keys() != set(self._log_order):
            vars(self)["_log_order"] = [name for name in dict.fromkeys([*self.metrics_names, *logs]) if name in logs]
        return [logs[name] for name in self._log_order]

    # One step

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, training: bool = True
    ) -> Any:
        """The losses from `compile`, plus those that the layers added."""
        terms = self._compiled("compute_loss").terms(y, y_pred, sample_weight)
        terms += [ops.sum(loss) for loss in self.losses]
        if not terms:
            raise ValueError(f"{self} has no loss.\nPass `loss=` to `compile`, or call `add_loss` in a layer.")
        return sum(terms[1:], terms[0])

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> dict[str, Any]:
        """Updates the metrics from `compile`, and gives the results of all."""
        if self._compiled_metrics:
            self._compiled_metrics.update_state(y, y_pred, sample_weight)
        return self._metric_results()

    def _forward(self, data: Any, training: bool) -> tuple[Tensor, tuple[Any, ...]]:
        x, y, sample_weight = unpack_x_y_sample_weight(data)
        y_pred = self(x, training=training)
        extra = {"training": training} if "training" in self.compute_loss.__code__.co_varnames else {}
        loss = as_tensor(self.compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=sample_weight, **extra))
        self._compiled("fit").total.update_state(loss, tree.flatten(x)[0].shape[0])
        return loss, (x, y, y_pred, sample_weight)

    def train_step(self, data: Any) -> dict[str, Any]:
        """Updates the weights and the metrics from one batch, and gives the logs."""
        with GradientTape() as tape:
            loss, results = self._forward(data, training=True)
        check_finite(loss, "The loss")
        weights = self.trainable_weights
        if weights:
            require(self.optimizer, self, "optimizer", None, "one from `compile`")
            self.optimizer.minimize(ModelLesson(self, weights, tape, loss, *results))
        else:
            warnings.warn(f"{self} has no trainable weights.", stacklevel=1)
        return self.compute_metrics(*results)

    def test_step(self, data: Any) -> dict[str, Any]:
        return self.compute_metrics(*self._forward(data, training=False)[1])

    def predict_step(self, data: Any) -> Any:
        return self(unpack_x_y_sample_weight(data)[0], training=False)

    # The steps as compiled functions

    def _as_batch(self, data: Data) -> Any:
        precise = any(x.dtype == "float64" for x in [*self._declared_inputs(), *self._flatten_layers()])
        return as_tensors(data, self.dtype if is_float(self.dtype) and not precise else None).packed()

    def _train(self, rows: Tensor, data: Data) -> Any:
        return self.train_step(self._as_batch(tree.map_structure(lambda x: gather(x, rows, 0), data)))

    def _test(self, data: Data) -> Any:
        return self.test_step(self._as_batch(data))

    def _predict(self, x: Any) -> Any:
        y = self.predict_step((x,) if isinstance(x, tuple) else self._as_batch(Data(x)))
        return tree.map_structure(densified, y)

    def _predict_with_std(self, x: Any) -> Any:
        losses, y = self._compiled("predict(return_std=True)").losses, self._predict(x)
        require(self.optimizer, self, "optimizer", None, "one that keeps an uncertainty, such as 'ekf'")
        if not self.optimizer._slots.keys() <= set(self.weights):
            raise ValueError(f"{self.optimizer} was trained on other weights than those of {self}.\nCall `fit` first.")
        each = Outputs.of(y, self.output_names).match("loss", losses)
        (x,) = self._as_batch(Data([x]))
        deviations = self.optimizer.deviations(by_sample(self, Statistics(), training=False), x, tree.flatten(y), each)
        return y, tree.pack_sequence_as(y, deviations)

    def _train_once(self, data: Data) -> Any:
        self.reset_metrics()
        return self.train_step(self._as_batch(data))

    def _test_once(self, data: Data) -> Any:
        self.reset_metrics()
        return self._test(data)

    def _function(self, name: str) -> Function:
        functions: dict[tuple[str, bool], Function] = vars(self).setdefault("_functions", {})
        if (function := functions.get((name, self.run_eagerly))) is None:
            varying = {0} | {axis for x in self._declared_inputs() for axis, size in enumerate(x.shape) if size is None}
            function = functions[name, self.run_eagerly] = Function(
                getattr(self, f"_{name}"), 1, varying, self.run_eagerly
            )
            function.name = f"the {name.removesuffix('_once')} step of {self}"
        return function

    def _recheck(self) -> None:
        for function in vars(self).get("_functions", {}).values():
            function.recheck(thoroughly=True)

    def __getstate__(self) -> dict[str, Any]:
        # The wiring goes first, from its inputs on, so that pickling a deep model needs no deep recursion.
        return {"_wiring": None} | {k: x for k, x in vars(self).items() if k not in ("_functions", "_last_output")}

    # Many steps

    def _callbacks(
        self, callbacks: Callback | Sequence[Callback] | None, *own: Callback, **params: Any
    ) -> CallbackList:
        return CallbackList([*tree.flatten(callbacks), *own], self, **params)

    def _stateful(self) -> Layer | None:
        return next((layer for layer in self._flatten_layers() if getattr(layer, "stateful", False)), None)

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
        self._compiled("test_on_batch")
        data = Data.of("test_on_batch", x, y, sample_weight)
        return self._listed(loop.one_step("test_on_batch", self._function("test_once"), data), return_dict)

    def predict_on_batch(self, x: Any) -> Any:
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
