"""Metrics that are the mean of a function of each sample."""

from collections.abc import Callable
from typing import Any

from lamella.core import ops
from lamella.core.convert import TensorLike, as_tensor, floating
from lamella.core.precision import full_precision
from lamella.core.tensor import Tensor
from lamella.models.metrics.base import Mean, registry
from lamella.optim import formulas
from lamella.optim.losses import apply_function, as_pair, own_options


@registry.add
def binary_accuracy(y_true: TensorLike, y_pred: TensorLike, threshold: float = 0.5) -> Tensor:
    """1 where the label is whether the prediction is above `threshold`, and else 0."""
    y_true, y_pred = formulas.paired("binary_accuracy", y_true, y_pred)
    return ops.cast(ops.cast(y_pred > threshold, y_true.dtype) == y_true, y_true.dtype)


@registry.add
def categorical_accuracy(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """Whether the class with the highest score is that of the one-hot target."""
    y_true, y_pred = formulas.paired("categorical_accuracy", y_true, y_pred)
    return ops.cast(ops.argmax(y_true, -1) == ops.argmax(y_pred, -1), y_pred.dtype)


@registry.add
def sparse_categorical_accuracy(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """Whether the class with the highest score is the label."""
    (y_pred,) = floating(full_precision(y_pred))
    classes = formulas.labels("sparse_categorical_accuracy", y_true, y_pred)
    return ops.cast(classes == ops.argmax(y_pred, -1), y_pred.dtype)


@registry.add
def sparse_top_k_categorical_accuracy(y_true: TensorLike, y_pred: TensorLike, k: int = 5) -> Tensor:
    """Whether fewer than `k` classes score higher than the true one."""
    (y_pred,) = floating(full_precision(y_pred))
    classes = formulas.labels("sparse_top_k_categorical_accuracy", y_true, y_pred)
    true = ops.one_hot(classes, y_pred.shape[-1], dtype="bool")
    score = ops.sum(ops.where(true, y_pred, 0), -1, keepdims=True)
    return ops.cast((ops.sum(y_pred > score, -1) < k) & ops.any(true & ~ops.isnan(y_pred), -1), y_pred.dtype)


@registry.add
def top_k_categorical_accuracy(y_true: TensorLike, y_pred: TensorLike, k: int = 5) -> Tensor:
    """Whether fewer than `k` classes score higher than that of the one-hot target."""
    y_true, y_pred = formulas.paired("top_k_categorical_accuracy", y_true, y_pred)
    return sparse_top_k_categorical_accuracy(ops.argmax(y_true, -1), y_pred, k)


@registry.add
def accuracy(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    y_true, y_pred = formulas.paired("accuracy", y_true, y_pred)
    return ops.cast(y_true == y_pred, y_pred.dtype)


for _formula, _aliases in formulas.FORMULAS.items():
    registry.add(_formula, *_aliases)


class _MeanOf(Mean):
    """The mean of the function that is named like the class. The subclass's fields are its options."""

    def update_state(self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike = None) -> None:  # type: ignore[override]
        targets, predictions = as_pair(y_true, y_pred, sample_weight, self.dtype)
        values = self._values(targets, predictions)
        if not values.ndim and isinstance(predictions, Tensor) and predictions.ndim:  # a batch counts by its rows
            values = ops.broadcast_to(values, predictions.shape[:1])
            y_pred = None
        self._add(values, sample_weight, y_pred)

    def _values(self, y_true: Any, y_pred: Any) -> Tensor:
        name, options = own_options(self, _MeanOf)
        return as_tensor(registry.known[name](y_true, y_pred, **options))


@registry.add
class MeanMetricWrapper(_MeanOf):
    """The mean of `fn(y_true, y_pred, **kwargs)`."""

    def __init__(self, fn: Callable[..., Any], name: str | None = None, dtype: Any = None, **kwargs: Any) -> None:
        super().__init__(name=name or getattr(fn, "name", None) or getattr(fn, "__name__", None), dtype=dtype)
        self.fn, self.options = fn, kwargs

    def _values(self, y_true: Any, y_pred: Any) -> Tensor:
        return apply_function(self.fn, y_true, y_pred, **self.options)


@registry.add
class Accuracy(_MeanOf):
    """The share of predictions that equal their targets."""


@registry.add
class CategoricalAccuracy(_MeanOf):
    """How often the class with the highest score is that of the one-hot target."""


@registry.add
class SparseCategoricalAccuracy(_MeanOf):
    """How often the class with the highest score is the label."""


@registry.add
class BinaryAccuracy(_MeanOf):
    """How often the label is whether the prediction is above `threshold`."""

    threshold: float = 0.5


@registry.add
class TopKCategoricalAccuracy(_MeanOf):
    """How often the class of the one-hot target is among the `k` with the highest scores."""

    k: int = 5
    name: Any = None


@registry.add
class SparseTopKCategoricalAccuracy(_MeanOf):
    """How often the label is among the `k` classes with the highest scores."""

    k: int = 5
    name: Any = None


@registry.add
class MeanSquaredError(_MeanOf):
    """The mean of `(y_pred - y_true) ** 2`."""


@registry.add
class MeanAbsoluteError(_MeanOf):
    """The mean of `|y_pred - y_true|`."""


@registry.add
class MeanAbsolutePercentageError(_MeanOf):
    """The mean of `100 * |y_pred - y_true| / |y_true|`."""


@registry.add
class BinaryCrossentropy(_MeanOf):
    """The mean cross-entropy, for labels of 0 and 1."""

    from_logits: bool = False
    label_smoothing: float = 0.0


@registry.add
class CategoricalCrossentropy(_MeanOf):
    """The mean cross-entropy, for one-hot or soft targets."""

    from_logits: bool = False
    label_smoothing: float = 0.0
    axis: int = -1


@registry.add
class SparseCategoricalCrossentropy(_MeanOf):
    """The mean cross-entropy, for class numbers."""

    from_logits: bool = False
    ignore_class: int | None = None
    axis: int = -1


@registry.add
class RootMeanSquaredError(_MeanOf):
    """The root of the mean of `(y_pred - y_true) ** 2` over all the batches."""

    def _values(self, y_true: Any, y_pred: Any) -> Tensor:
        return formulas.mean_squared_error(*(y if y.ndim > 1 else y[:, None] for y in (y_true, y_pred)))

    def result(self) -> Tensor:
        return ops.sqrt(super().result())


@registry.add
class CosineSimilarity(_MeanOf):
    """The cosine of the angle between targets and predictions: minus the loss of the same name."""

    dtype: Any = None
    axis: int = -1

    def _values(self, y_true: Any, y_pred: Any) -> Tensor:
        return ops.negative(formulas.cosine_similarity(y_true, y_pred, self.axis))
