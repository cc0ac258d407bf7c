"""What a model does with one batch: `compile`, the steps, and those as compiled functions."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from lamella.core import ops, tree
from lamella.core.compiler.distributed import SharedFunction
from lamella.core.compiler.function import Function
from lamella.core.convert import as_tensor
from lamella.core.dtypes import is_float
from lamella.core.errors import require
from lamella.core.graph.autodiff import GradientTape
from lamella.core.ops.indexing import gather
from lamella.core.sparse import densified
from lamella.core.state import current
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable
from lamella.layers.calling import Statistics, as_tensors
from lamella.layers.layer import Layer
from lamella.models import loop
from lamella.models.callbacks import Logs
from lamella.models.data import Data, unpack_x_y_sample_weight
from lamella.models.lesson import ModelLesson, by_sample
from lamella.models.metrics import Metric
from lamella.models.objectives import CompiledLoss, CompiledMetrics, flat_results
from lamella.models.outputs import Outputs
from lamella.models.resuming import optimizers_of
from lamella.optim import optimizer as optimizers
from lamella.optim.optimizer import check_finite
from lamella.optim.scaling import scaled_for


class Steps(Layer):
    """Override `compute_loss`, `train_step`, `test_step` or `predict_step`: each is compiled as the default is."""

    optimizer = loss = None  # type: Any
    run_eagerly = False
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

    def _stateful(self) -> Layer | None:
        return next((layer for layer in self._flatten_layers() if getattr(layer, "stateful", False)), None)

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

        With several outputs, give a list in their order or a dict by their names. `steps_per_execution`
        and `jit_compile` are tuning hints in Keras, and change nothing here. With `auto_scale_loss`,
        a model that computes in float16 wraps its optimizer in a `LossScaleOptimizer`.
        """
        found = optimizers.get(optimizer)
        require(
            found is None or isinstance(found, optimizers.Optimizer),
            self,
            "optimizer",
            optimizer,
            "a name or an `Optimizer`",
        )
        found = scaled_for(self._flatten_layers(), found) if auto_scale_loss else found
        losses = CompiledLoss(self, loss, loss_weights)
        if found:
            found.check_losses(tree.flatten(losses.losses))
        self._compiled_metrics = (
            CompiledMetrics(losses, metrics, weighted_metrics) if metrics or weighted_metrics else None
        )
        self._compiled_loss = losses
        self.optimizer, self.loss, self.run_eagerly, self._log_order = found, loss, run_eagerly, ()
        given = {"loss": loss, "loss_weights": loss_weights, "metrics": metrics, "weighted_metrics": weighted_metrics}
        given |= {} if auto_scale_loss else {"auto_scale_loss": False}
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
        """Updates the metrics from one batch, and gives the logs."""
        return self.compute_metrics(*self._forward(data, training=False)[1])

    def predict_step(self, data: Any) -> Any:
        """The outputs for one batch."""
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

    def _state(self) -> list[Variable]:
        owners: list[Any] = [self, *self._tracked_metrics(), *optimizers_of(self)]
        return list(dict.fromkeys(x for owner in owners for x in owner.variables))

    def _function(self, name: str) -> Function:
        functions: dict[tuple[str, bool, bool], Function] = vars(self).setdefault("_functions", {})
        if (function := functions.get(key := (name, self.run_eagerly, bool(current.world)))) is None:
            varying = {0} | {axis for x in self._declared_inputs() for axis, size in enumerate(x.shape) if size is None}
            make = partial(SharedFunction, self._state) if current.world else Function
            function = functions[key] = make(getattr(self, f"_{name}"), 1, varying, self.run_eagerly)
            function.name = f"the {name.removesuffix('_once')} step of {self}"
        return function

    def _recheck(self) -> None:
        for function in vars(self).get("_functions", {}).values():
            function.recheck(thoroughly=True)

    def __getstate__(self) -> dict[str, Any]:
        # The wiring goes first, from its inputs on, so that pickling a deep model needs no deep recursion.
        return {"_wiring": None} | {k: x for k, x in vars(self).items() if k not in ("_functions", "_last_output")}
