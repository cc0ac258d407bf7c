"""The losses and metrics given to `compile`, matched to a model's outputs."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from lamella.core import ops, tree
from lamella.core.errors import ShapeError, unknown
from lamella.core.tensor import Tensor
from lamella.models import metrics
from lamella.models.metrics import Mean, MeanMetricWrapper, Metric
from lamella.optim import losses
from lamella.optim.losses import FunctionLoss, Loss


class Outputs(NamedTuple):
    """A model's predictions in order, and the names that dicts use for them."""

    names: list[str]
    values: list[Any]

    @classmethod
    def of(cls, y_pred: Any, names: Sequence[str] | None) -> "Outputs":
        paths = tree.with_paths(y_pred)
        if isinstance(y_pred, dict) or names is None:
            names = [
                "_".join(map(str, path)) if isinstance(y_pred, dict) else f"output_{i + 1}"
                for i, path in enumerate(paths)
            ]
        return cls(list(names), list(paths.values()))

    def match(self, what: str, given: Any, shared: bool = True) -> list[Any]:
        """One item for each output, from a dict by name or a list by position. With `shared`, one serves all."""
        if isinstance(given, dict):
            for key in given.keys() - set(self.names):
                raise ValueError(f"In {what}: {unknown('output', key, self.names)}")
            return [given.get(name) for name in self.names]
        items = (
            list(given)
            if isinstance(given, list | tuple)
            else [given] * (len(self.names) if shared or given is None else 1)
        )
        if len(items) != len(self.names):
            raise ShapeError(
                f"The model got {len(items)} in {what}, but expected one for each of its outputs, {self.names}.\n"
                "Pass a list in that order, or a dict with those keys."
            )
        return items


def _resolved(given: Any, get: Any) -> Any:
    """Looks up every name now, so that a mistake shows in `compile`."""
    if isinstance(given, dict) and "class_name" not in given:
        return {key: _resolved(item, get) for key, item in given.items()}
    return [_resolved(item, get) for item in given] if isinstance(given, list | tuple) else get(given)


def _as_loss(given: Any) -> Loss | None:
    loss = losses.get(given)
    return loss if loss is None or isinstance(loss, Loss) else FunctionLoss(loss)


def _checked_metric(given: Any) -> Any:
    if given not in ("accuracy", "acc", "crossentropy", "ce"):
        metrics.get(given)
    return given


class Objectives:
    """Which target, loss and metrics go with which output is settled when the first predictions arrive."""

    def __init__(self, loss: Any, loss_weights: Any, metrics: Any, weighted_metrics: Any) -> None:
        self.losses, self.loss_weights = _resolved(loss, _as_loss), loss_weights
        self.wanted = [_resolved(given, _checked_metric) for given in (metrics, weighted_metrics)]
        self.loss_tracker = Mean(name="loss")
        self.output_trackers: dict[str, Metric] = {}
        self.metrics: dict[str, tuple[Metric, int, bool]] | None = (
            None  # by name: with its output, and whether weighted
        )

    @property
    def named_metrics(self) -> dict[str, Metric]:
        found = {name: metric for name, (metric, _, _) in (self.metrics or {}).items()}
        return self.output_trackers | (dict(sorted(found.items())) if self.output_trackers else found)

    def loss(self, y: Any, y_pred: Any, sample_weight: Any, names: Sequence[str] | None) -> list[Tensor]:
        """The weighted terms of the loss."""
        outputs = Outputs.of(y_pred, names)
        if isinstance(self.losses, Loss) and len(outputs.names) == 1 and isinstance(y, dict) and not names:
            outputs = outputs._replace(names=list(y)[:1])
        terms = []
        for name, prediction, target, weight, loss, factor in zip(
            *outputs,
            outputs.match("y", y, shared=False) if self.losses else outputs.values,
            outputs.match("sample_weight", sample_weight),
            outputs.match("loss", self.losses),
            outputs.match("loss_weights", self.loss_weights),
            strict=True,
        ):
            if loss is None:
                continue
            if target is None:
                raise ValueError(f"The model got no target for its output {name!r}, which has a loss.\nPass it in `y`.")
            value = loss(target, prediction, weight)
            if len(outputs.names) > 1:
                if f"{name}_loss" not in self.output_trackers:
                    self.output_trackers[f"{name}_loss"] = Mean(name=f"{name}_loss")
                self.output_trackers[f"{name}_loss"].update_state(
                    ops.mean(value), prediction.shape[0] if prediction.ndim else 1
                )
            terms.append(ops.mean(value) if factor is None else ops.mean(value) * factor)
        return terms

    def update_metrics(self, y: Any, y_pred: Any, sample_weight: Any, names: Sequence[str] | None) -> None:
        if not any(self.wanted):
            return
        outputs = Outputs.of(y_pred, names)
        targets, weights = outputs.match("y", y, shared=False), outputs.match("sample_weight", sample_weight)
        if self.metrics is None:
            self.metrics = self._build_metrics(outputs, targets)
        for metric, index, weighted in self.metrics.values():
            metric.update_state(
                targets[index], outputs.values[index], sample_weight=weights[index] if weighted else None
            )

    def _build_metrics(self, outputs: Outputs, targets: list[Any]) -> dict[str, tuple[Metric, int, bool]]:
        built: dict[str, tuple[Metric, int, bool]] = {}
        several, loss_of = len(outputs.names) > 1, outputs.match("loss", self.losses)
        for weighted, wanted in enumerate(self.wanted):
            if not several and isinstance(wanted, list) and not (len(wanted) == 1 and isinstance(wanted[0], list)):
                wanted = [wanted]
            for index, group in enumerate(outputs.match("metrics", wanted or None, shared=False)):
                for given in group if isinstance(group, list) else [group] * (group is not None):
                    if targets[index] is None:
                        raise ValueError(f"The model got no target for {outputs.names[index]!r}, which has a metric.")
                    metric = _as_metric(given, targets[index], outputs.values[index], loss_of[index])
                    if any(metric is other for other, _, _ in built.values()):
                        raise ValueError(
                            f"compile got {metric} twice, which would mix its counts.\nMake one for each use."
                        )
                    prefix = f"{outputs.names[index]}_" * several
                    name = prefix + "weighted_" * (weighted and prefix + metric.name in built) + metric.name
                    repeats = sum(
                        other == name or (other.rpartition("_")[0] == name and other[-1].isdigit()) for other in built
                    )
                    built[f"{name}_{repeats}" if name in built else name] = metric, index, bool(weighted)
        return built


def _as_metric(given: Any, y_true: Tensor, y_pred: Tensor, loss: Loss | None) -> Metric:
    """ "accuracy" and "crossentropy" mean whichever kind fits the shapes and the loss."""
    if given in ("accuracy", "acc", "crossentropy", "ce"):
        binary = y_pred.ndim < 2 or y_pred.shape[-1] == 1 or "binary_crossentropy" in _formula_of(loss)
        sparse = y_true.ndim < y_pred.ndim or y_true.shape[-1] == 1
        kind, logits = (
            "binary" if binary else "sparse_categorical" if sparse else "categorical",
            getattr(loss, "from_logits", False),
        )
        if given in ("crossentropy", "ce"):
            return MeanMetricWrapper(partial(metrics.get(f"{kind}_crossentropy"), from_logits=logits), given)
        options = {"threshold": 0.0} if binary and logits else {}
        return MeanMetricWrapper(metrics.get(f"{kind}_accuracy"), given, **options)
    metric = metrics.get(given)
    return (
        metric if isinstance(metric, Metric) else MeanMetricWrapper(metric, given if isinstance(given, str) else None)
    )


def _formula_of(loss: Loss | None) -> str:
    return (
        "binary_crossentropy"
        if isinstance(loss, losses.BinaryCrossentropy)
        else getattr(getattr(loss, "fn", None), "__name__", "")
    )
