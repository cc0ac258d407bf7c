"""Metrics: running summaries of how good the predictions are."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

from lamella.core import ops
from lamella.core.config import Registry
from lamella.core.convert import TensorLike, as_tensor, floating
from lamella.core.dtypes import standardize_dtype
from lamella.core.errors import require
from lamella.core.holder import Holder
from lamella.core.naming import auto_name, snake_case
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable
from lamella.layers import initializers
from lamella.optim import formulas
from lamella.optim.losses import apply_function, as_pair, common_mask, fitted_to, own_options

registry = Registry("metric")
get = registry.get


@registry.add
def binary_accuracy(y_true: TensorLike, y_pred: TensorLike, threshold: float = 0.5) -> Tensor:
    y_true, y_pred = formulas.paired("binary_accuracy", y_true, y_pred)
    return ops.cast(ops.cast(y_pred > threshold, y_true.dtype) == y_true, y_true.dtype)


@registry.add
def categorical_accuracy(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    y_true, y_pred = formulas.paired("categorical_accuracy", y_true, y_pred)
    return ops.cast(ops.argmax(y_true, -1) == ops.argmax(y_pred, -1), y_pred.dtype)


@registry.add
def sparse_categorical_accuracy(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    (y_pred,) = floating(y_pred)
    return ops.cast(
        formulas.labels("sparse_categorical_accuracy", y_true, y_pred) == ops.argmax(y_pred, -1), y_pred.dtype
    )


@registry.add
def sparse_top_k_categorical_accuracy(y_true: TensorLike, y_pred: TensorLike, k: int = 5) -> Tensor:
    """Whether fewer than `k` classes score higher than the true one."""
    (y_pred,) = floating(y_pred)
    classes = formulas.labels("sparse_top_k_categorical_accuracy", y_true, y_pred)
    true = ops.one_hot(classes, y_pred.shape[-1], dtype="bool")
    score = ops.sum(ops.where(true, y_pred, 0), -1, keepdims=True)
    return ops.cast((ops.sum(y_pred > score, -1) < k) & ops.any(true & ~ops.isnan(y_pred), -1), y_pred.dtype)


@registry.add
def top_k_categorical_accuracy(y_true: TensorLike, y_pred: TensorLike, k: int = 5) -> Tensor:
    y_true, y_pred = formulas.paired("top_k_categorical_accuracy", y_true, y_pred)
    return sparse_top_k_categorical_accuracy(ops.argmax(y_true, -1), y_pred, k)


@registry.add
def accuracy(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    y_true, y_pred = formulas.paired("accuracy", y_true, y_pred)
    return ops.cast(y_true == y_pred, y_pred.dtype)


for _formula, _aliases in formulas.FORMULAS.items():
    registry.add(_formula, *_aliases)


class Metric(Holder):
    """Subclasses create state with `add_variable`, and define `update_state` and `result`."""

    _: KW_ONLY
    name: Any = None
    dtype: Any = None

    def __post_init__(self) -> None:
        self.name, self.dtype = self.name or snake_case(type(self).__name__), standardize_dtype(self.dtype)

    def add_variable(
        self, shape: Any = (), initializer: Any = "zeros", dtype: Any = None, name: str | None = None
    ) -> Variable:
        return self._create(initializers.get(initializer), shape, dtype or self.dtype, False, name)

    add_weight = add_variable

    @property
    def variables(self) -> list[Variable]:
        return self._own_variables() + [variable for inner in self._parts(Metric) for variable in inner.variables]

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"{self} must define `update_state`.")

    def result(self) -> Any:
        raise NotImplementedError(f"{self} must define `result`.")

    def reset_state(self) -> None:
        for variable in self.variables:
            variable.assign(ops.zeros(variable.shape, variable.dtype))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.update_state(*args, **kwargs)
        return self.result()


@registry.add
class Sum(Metric):
    """The weighted sum of values. It is kept in float64, so that long runs lose nothing to rounding."""

    name: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.total = self.add_variable(dtype="float64", name="total")

    def update_state(self, values: TensorLike, sample_weight: TensorLike = None) -> None:
        self._add(as_tensor(values), sample_weight)

    def _add(self, values: Tensor, sample_weight: TensorLike, y_pred: Any = None) -> Any:
        """Adds the weighted values, each sample's averaged. Gives the sum of the weights."""
        mask, values = common_mask(values, y_pred, self), ops.cast(values, self.dtype)
        if sample_weight is None and mask is None:
            self.total.assign_add(ops.sum(ops.mean(values, range(1, values.ndim))))
            return values.shape[0] if values.ndim else 1
        weights = as_tensor(1 if sample_weight is None else sample_weight, self.dtype)
        if not values.ndim:
            values = ops.broadcast_to(values, weights.shape)
        spread = range(max(weights.ndim, 1), values.ndim) if mask is None else ()
        weights = fitted_to(values, weights, self)
        if mask is not None:
            values, weights = ops.where(mask, values, 0), ops.where(mask, weights, 0)
        self.total.assign_add(ops.sum(ops.mean(values * weights, spread)))
        return ops.sum(ops.mean(weights, spread))

    def result(self) -> Tensor:
        return ops.cast(self.total, self.dtype)


@registry.add
class Mean(Sum):
    """The weighted mean of values."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.count = self.add_variable(dtype="float64", name="count")

    def _add(self, values: Tensor, sample_weight: TensorLike, y_pred: Any = None) -> Any:
        self.count.assign_add(super()._add(values, sample_weight, y_pred))

    def result(self) -> Tensor:
        return ops.cast(ops.divide_no_nan(self.total, self.count), self.dtype)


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
class Accuracy(_MeanOf): ...


@registry.add
class CategoricalAccuracy(_MeanOf): ...


@registry.add
class SparseCategoricalAccuracy(_MeanOf): ...


@registry.add
class BinaryAccuracy(_MeanOf):
    threshold: float = 0.5


@registry.add
class TopKCategoricalAccuracy(_MeanOf):
    k: int = 5
    name: Any = None


@registry.add
class SparseTopKCategoricalAccuracy(_MeanOf):
    k: int = 5
    name: Any = None


@registry.add
class MeanSquaredError(_MeanOf): ...


@registry.add
class MeanAbsoluteError(_MeanOf): ...


@registry.add
class MeanAbsolutePercentageError(_MeanOf): ...


@registry.add
class BinaryCrossentropy(_MeanOf):
    from_logits: bool = False
    label_smoothing: float = 0.0


@registry.add
class CategoricalCrossentropy(_MeanOf):
    from_logits: bool = False
    label_smoothing: float = 0.0
    axis: int = -1


@registry.add
class SparseCategoricalCrossentropy(_MeanOf):
    from_logits: bool = False
    ignore_class: int | None = None
    axis: int = -1


@registry.add
class RootMeanSquaredError(_MeanOf):
    def _values(self, y_true: Any, y_pred: Any) -> Tensor:
        return formulas.mean_squared_error(*(y if y.ndim > 1 else y[:, None] for y in (y_true, y_pred)))

    def result(self) -> Tensor:
        return ops.sqrt(super().result())


class _Hits(Metric):
    """True positives as a share of themselves and one kind of mistake. A prediction above `thresholds` is positive."""

    thresholds: Any = None
    _: KW_ONLY
    class_id: int | None = None

    def __post_init__(self) -> None:
        self.name = self.name or auto_name(type(self).__name__)
        super().__post_init__()
        self._cuts = as_tensor(0.5 if self.thresholds is None else self.thresholds, self.dtype).numpy()
        require(
            ((self._cuts >= 0) & (self._cuts <= 1)).all(), self, "thresholds", self.thresholds, "numbers from 0 to 1"
        )
        self.true_positives = self.add_variable((self._cuts.size,), name="true_positives", dtype="float64")
        self.mistakes = self.add_variable((self._cuts.size,), name="mistakes", dtype="float64")

    def update_state(self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike = None) -> None:
        truth, scores = formulas.paired(str(self), y_true, y_pred)
        weights = fitted_to(scores, as_tensor(1 if sample_weight is None else sample_weight, self.dtype), self)
        if (mask := common_mask(scores, y_pred, self)) is not None:
            weights = ops.where(mask, weights, 0)
        chosen = (..., slice(None) if self.class_id is None else self.class_id, None)
        actual, predicted = truth[chosen] != 0, scores[chosen] > self._cuts.reshape(-1)
        for count, cases in (
            (self.true_positives, actual & predicted),
            (self.mistakes, self._mistaken(actual, predicted)),
        ):
            count.assign_add(ops.sum(ops.where(cases, weights[chosen], 0), range(cases.ndim - 1)))

    def _mistaken(self, actual: Tensor, predicted: Tensor) -> Any:
        raise NotImplementedError

    def result(self) -> Tensor:
        share = ops.cast(ops.divide_no_nan(self.true_positives, self.true_positives + self.mistakes), self.dtype)
        return ops.reshape(share, ()) if self._cuts.size == 1 else share


@registry.add
class Precision(_Hits):
    """The share of predicted positives that are true."""

    def _mistaken(self, actual: Tensor, predicted: Tensor) -> Any:
        return predicted & ~actual


@registry.add
class Recall(_Hits):
    """The share of true positives that were predicted."""

    def _mistaken(self, actual: Tensor, predicted: Tensor) -> Any:
        return actual & ~predicted
