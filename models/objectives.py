"""The losses and the metrics given to `compile`."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from lamella.core import ops
from lamella.core.config import Configurable
from lamella.core.naming import numbered
from lamella.core.precision import full_precision
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable
from lamella.models import metrics
from lamella.models.metrics import Mean, MeanMetricWrapper, Metric
from lamella.models.outputs import Outputs, resolved
from lamella.optim import formulas, losses
from lamella.optim.lesson import Term
from lamella.optim.losses import FunctionLoss, Loss

BY_SHAPE = {"accuracy": "accuracy", "acc": "accuracy", "crossentropy": "crossentropy", "ce": "crossentropy"}
"""Names of metrics that mean whichever kind fits the shapes and the loss."""


def _as_loss(given: Any) -> Loss | None:
    loss = losses.get(given)
    return loss if loss is None or isinstance(loss, Loss) else FunctionLoss(loss)


class CompiledLoss(Configurable):
    """A loss for each output. With several outputs, each one's is tracked."""

    def __init__(self, model: Any, loss: Any, weights: Any) -> None:
        self.model, self.losses, self.weights = model, resolved(loss, _as_loss), weights
        self.total = Mean(name="loss")
        self.trackers: dict[str, Metric] = {}

    def matched(self, y: Any, y_pred: Any, sample_weight: Any) -> list[Term]:
        """One for each output that has a loss."""
        if not self.losses:
            return []
        outputs = Outputs.of(y_pred, self.model.output_names)
        columns = (
            outputs.match("loss", self.losses),
            outputs.match("y", y, shared=False),
            outputs.values,
            outputs.match("sample_weight", sample_weight),
            outputs.match("loss_weights", self.weights),
        )
        terms = [Term(index, *row) for index, row in enumerate(zip(*columns, strict=True)) if row[0] is not None]
        for name in (outputs.names[term.output] for term in terms if term.y_true is None):
            raise ValueError(f"The model got no target for its output {name!r}, which has a loss.\nPass it in `y`.")
        if isinstance(y_pred, dict) and isinstance(self.losses, dict):  # the order in which `evaluate` lists them
            terms.sort(key=lambda term: list(self.losses).index(outputs.names[term.output]))
        return terms

    def terms(self, y: Any, y_pred: Any, sample_weight: Any) -> list[Tensor]:
        if not self.losses:
            return []
        names, values = Outputs.of(y_pred, self.model.output_names).names, []
        for index, loss, target, prediction, weight, factor in self.matched(y, y_pred, sample_weight):
            name, value = names[index], ops.mean(loss(target, prediction, weight))
            if len(names) > 1:
                if name not in self.trackers:
                    self.trackers[name] = Mean(name=f"{name}_loss")
                self.trackers[name].update_state(value, prediction.shape[0] if prediction.ndim else 1)
            values.append(value if factor is None else value * factor)
        return values


class _Use(NamedTuple):
    metric: Metric
    output: int
    weighted: bool


def _checked_metric(given: Any) -> Any:
    if not (isinstance(given, str) and given in BY_SHAPE):
        metrics.registry.find(given)
    return given


class CompiledMetrics(Metric):
    """All the metrics as one, whose result is a dict. Which goes with which output is settled by the first update."""

    def __init__(self, loss: CompiledLoss, plain: Any, weighted: Any) -> None:
        super().__init__(name="compile_metrics")
        self.loss, self.uses = loss, dict[str, _Use]()
        self.wanted = {False: resolved(plain, _checked_metric), True: resolved(weighted, _checked_metric)}

    @property
    def variables(self) -> list[Variable]:
        return [variable for use in self.uses.values() for variable in use.metric.variables]

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        outputs = Outputs.of(y_pred, self.loss.model.output_names)
        targets, weights = outputs.match("y", y_true, shared=False), outputs.match("sample_weight", sample_weight)
        if not self.uses:
            self.uses = _named(list(self._matched(outputs, targets)), outputs.names)
        for metric, index, weighted in self.uses.values():
            predictions = full_precision(outputs.values[index])
            metric.update_state(targets[index], predictions, sample_weight=weights[index] if weighted else None)

    def result(self) -> dict[str, Any]:
        return flat_results({name: use.metric.result() for name, use in self.uses.items()})

    def reset_state(self) -> None:
        for use in self.uses.values():
            use.metric.reset_state()

    def _matched(self, outputs: Outputs, targets: list[Any]) -> Iterator[_Use]:
        loss_of = outputs.match("loss", self.loss.losses)
        for weighted, wanted in self.wanted.items():
            if len(targets) == 1 and wanted and isinstance(wanted, list) and not isinstance(wanted[0], list):
                wanted = [wanted]
            for index, group in enumerate(outputs.match("metrics", wanted or None, shared=False)):
                for given in filter(None, group if isinstance(group, list) else [group]):
                    if targets[index] is None:
                        raise ValueError(f"The model got no target for {outputs.names[index]!r}, which has a metric.")
                    yield _Use(
                        _as_metric(given, targets[index], outputs.values[index], loss_of[index]), index, weighted
                    )


def flat_results(results: dict[str, Any]) -> dict[str, Any]:
    """With the entries of any result that is itself a dict in its place."""
    return {
        key: x
        for name, result in results.items()
        for key, x in (result if isinstance(result, dict) else {name: result}).items()
    }


def _named(uses: list[_Use], outputs: list[str]) -> dict[str, _Use]:
    """Under Keras's names, and in its order."""
    if len({use.metric for use in uses}) < len(uses):
        raise ValueError("compile got one metric object twice, which would mix its counts.\nMake one for each use.")
    named: dict[str, _Use] = {}
    taken: Counter[str] = Counter()
    for use in uses:
        prefix = f"{outputs[use.output]}_" if len(outputs) > 1 else ""
        if use.weighted and prefix + use.metric.name in named:
            prefix += "weighted_"
        named[numbered(prefix + use.metric.name, taken)] = use
    return dict(sorted(named.items())) if len(outputs) > 1 else named


def _as_metric(given: Any, y_true: Tensor, y_pred: Tensor, loss: Loss | None) -> Metric:
    name = given if isinstance(given, str) else None
    if name not in BY_SHAPE:
        metric = metrics.get(given)
        metric = metric if isinstance(metric, Metric) else MeanMetricWrapper(metric)
        metric.name = name or metric.name
        return metric
    binary_loss = isinstance(loss, losses.BinaryCrossentropy | losses.BinaryFocalCrossentropy) or any(
        getattr(loss, "fn", None) is fn for fn in (formulas.binary_crossentropy, formulas.binary_focal_crossentropy)
    )
    if binary_loss or y_pred.ndim < 2 or y_pred.shape[-1] == 1:
        kind = "binary"
    else:
        kind = "sparse_categorical" if y_true.ndim < y_pred.ndim or y_true.shape[-1] == 1 else "categorical"
    function = metrics.get(f"{kind}_{BY_SHAPE[name]}")
    if getattr(loss, "from_logits", False) and BY_SHAPE[name] == "crossentropy":
        function = partial(function, from_logits=True)
    elif getattr(loss, "from_logits", False) and kind == "binary":
        function = partial(function, threshold=0.0)
    return MeanMetricWrapper(function, name)
