"""Loss objects: a formula, its options, and how its values are weighted and reduced."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

from lamella.core import ops, tree
from lamella.core.config import Configurable, Registry
from lamella.core.convert import TensorLike, as_tensor
from lamella.core.dims import same_shape, static
from lamella.core.dtypes import standardize_dtype
from lamella.core.errors import ShapeError, require
from lamella.core.naming import snake_case
from lamella.core.precision import full_precision
from lamella.core.tensor import Tensor
from lamella.optim import formulas

registry = Registry("loss")
get = registry.get
for _formula, _aliases in formulas.FORMULAS.items():
    registry.add(_formula, *_aliases)
registry.add(formulas.cosine_similarity)
registry.add(formulas.dice)

REDUCTIONS = ("sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none", None)


def fitted_to(values: Tensor, weights: TensorLike, who: object) -> Tensor:
    """Sample weights or a mask with the rank of `values`. Their leading axes are the ones that match."""
    weights = as_tensor(weights)
    if weights.ndim == values.ndim + 1 and weights.shape[-1] == 1:
        weights = weights[..., 0]
    leading = tuple(1 if size == 1 else other for size, other in zip(weights.shape, values.shape, strict=False))
    if not same_shape(weights.shape, leading):
        raise ShapeError(
            f"{who} got sample weights or a mask of shape {static(weights.shape)}, but expected the leading sizes "
            f"of its values, {static(values.shape)}.\nGive one weight for each sample, or for each time step."
        )
    return ops.broadcast_to(ops.reshape(weights, weights.shape + (1,) * (values.ndim - weights.ndim)), values.shape)


def common_mask(values: Tensor, y_pred: Any, who: object) -> Tensor | None:
    """Where the values count, if they or the predictions carry a mask."""
    masks = [mask for x in (values, y_pred) if (mask := getattr(x, "_keras_mask", None)) is not None]
    if not masks or not values.ndim:
        return None
    return ops.logical_and(*(fitted_to(values, mask, who) for mask in (masks[0], masks[-1])))


def apply_function(function: Callable[..., Any], y_true: Any, y_pred: Any, **options: Any) -> Tensor:
    """Calls a loss or metric function on targets and predictions of matching rank."""
    if (
        isinstance(y_true, Tensor)
        and isinstance(y_pred, Tensor)
        and function is not formulas.sparse_categorical_crossentropy
    ):
        y_true, y_pred = formulas.same_rank(y_true, y_pred)
    return as_tensor(function(y_true, y_pred, **options))


def as_floats(value: Any, dtype: str) -> Any:
    """A target or a prediction, or a dict or list of them, as tensors of `dtype`."""
    several = isinstance(value, dict) or any(hasattr(x, "shape") and x.shape for x in tree.flatten(value))
    return tree.map_structure(lambda x: as_tensor(x, dtype), value) if several else as_tensor(value, dtype)


def as_pair(y_true: Any, y_pred: Any, sample_weight: TensorLike, dtype: str) -> tuple[Any, Any]:
    """Targets and predictions as floats. One target a time step keeps its axis if the steps are masked or weighted."""
    y_true, masked = (
        None if y_true is None else as_floats(y_true, dtype),
        getattr(y_pred, "_keras_mask", None) is not None,
    )
    y_pred = as_floats(full_precision(y_pred), dtype)
    if isinstance(y_true, Tensor) and isinstance(y_pred, Tensor) and y_pred.shape == (*y_true.shape, 1):
        by_step = masked or (sample_weight is not None and ops.ndim(sample_weight) >= y_true.ndim)
        y_true = y_true[..., None] if by_step else y_true
    return y_true, y_pred


def own_options(instance: Any, base: type[Configurable]) -> tuple[str, dict[str, Any]]:
    """For an instance of a class made directly from `base`: that class's name in snake case, and its own fields."""
    cls: Any = next(cls for cls in type(instance).__mro__ if base in cls.__bases__)
    return snake_case(cls.__name__), {
        name: getattr(instance, name) for name in cls._parameters.keys() - base._parameters.keys()
    }


class Loss(Configurable):
    """Subclasses define `call(y_true, y_pred)`, which gives one value for each sample.

    Args:
        reduction: "sum_over_batch_size" (or "mean") divides the weighted sum by the number of unmasked
            values, "mean_with_sample_weight" by the sum of weights; also "sum" and "none".
    """

    _: KW_ONLY
    reduction: str | None = "sum_over_batch_size"
    name: Any = None
    dtype: Any = None

    def __post_init__(self) -> None:
        self.name = self.name or snake_case(type(self).__name__)
        self.dtype = self.dtype and standardize_dtype(self.dtype)
        require(self.reduction in REDUCTIONS, self, "reduction", self.reduction, f"one of {REDUCTIONS}")

    def call(self, y_true: Any, y_pred: Any) -> Any:
        raise NotImplementedError(f"{self} must define `call(y_true, y_pred)`.")

    def formula(self) -> tuple[str, dict[str, Any]] | None:
        """The name and the options of the built-in formula that it applies, if it does no more than that."""
        return None

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: TensorLike = None) -> Tensor:
        precise = isinstance(y_pred, Tensor) and y_pred.dtype == "float64"
        dtype = standardize_dtype(self.dtype or ("float64" if precise else None))
        values = as_tensor(self.call(*as_pair(y_true, y_pred, sample_weight, dtype)))
        mask, count = common_mask(values, y_pred, self), ops.size(values)
        values = ops.cast(values, dtype)
        if sample_weight is not None:
            weights = as_tensor(sample_weight, dtype)
            values = values if values.ndim else ops.broadcast_to(values, weights.shape)
            weights, count = fitted_to(values, weights, self), ops.size(values)
            values *= weights
        if mask is not None:
            values, count = ops.where(mask, values, 0), ops.sum(mask)
        if self.reduction == "mean_with_sample_weight" and sample_weight is not None:
            count = ops.sum(weights if mask is None else ops.where(mask, weights, 0))
        if self.reduction in ("none", None):
            return values
        return (
            ops.sum(values) if self.reduction == "sum" else ops.divide_no_nan(ops.sum(values), ops.cast(count, dtype))
        )


class FunctionLoss(Loss):
    """A function of `(y_true, y_pred)` as a loss."""

    fn: Callable[..., Any]

    def __post_init__(self) -> None:
        self.name = self.name or getattr(self.fn, "__name__", None)
        super().__post_init__()

    def call(self, y_true: Any, y_pred: Any) -> Tensor:
        return apply_function(self.fn, y_true, y_pred)

    def formula(self) -> tuple[str, dict[str, Any]] | None:
        return (self.fn.__name__, {}) if any(self.fn is known for known in formulas.FORMULAS) else None


class _Formula(Loss):
    """Calls the formula that is named like the class. The subclass's fields are its options."""

    def call(self, y_true: Any, y_pred: Any) -> Tensor:
        name, options = own_options(self, _Formula)
        return apply_function(getattr(formulas, name), y_true, y_pred, **options)

    def formula(self) -> tuple[str, dict[str, Any]] | None:
        unchanged = type(self).call is _Formula.call and type(self).__call__ is Loss.__call__
        return own_options(self, _Formula) if unchanged else None


@registry.add
class MeanSquaredError(_Formula):
    """`mean((y_pred - y_true) ** 2)` for each sample."""


@registry.add
class MeanAbsoluteError(_Formula):
    """`mean(|y_pred - y_true|)` for each sample."""


@registry.add
class MeanAbsolutePercentageError(_Formula):
    """`100 * mean(|y_pred - y_true| / |y_true|)` for each sample."""


@registry.add
class MeanSquaredLogarithmicError(_Formula):
    """`mean((log1p(y_pred) - log1p(y_true)) ** 2)` for each sample."""


@registry.add
class LogCosh(_Formula):
    """`mean(log(cosh(y_pred - y_true)))` for each sample."""


@registry.add
class Poisson(_Formula):
    """`mean(y_pred - y_true * log(y_pred))` for each sample."""


@registry.add
class KLDivergence(_Formula):
    """`sum(y_true * log(y_true / y_pred))` for each sample."""


@registry.add
class Huber(_Formula):
    """Half the squared error up to `delta`, and linear beyond."""

    delta: float = 1.0
    name: Any = "huber_loss"


@registry.add
class CategoricalCrossentropy(_Formula):
    """`-sum(y_true * log(y_pred))`, for one-hot or soft targets."""

    from_logits: bool = False
    label_smoothing: float = 0.0
    axis: int = -1


@registry.add
class BinaryCrossentropy(_Formula):
    """`-mean(y_true * log(y_pred) + (1 - y_true) * log(1 - y_pred))`, for labels of 0 and 1."""

    from_logits: bool = False
    label_smoothing: float = 0.0
    axis: int = -1


@registry.add
class SparseCategoricalCrossentropy(_Formula):
    """`-log(y_pred[label])`, for class numbers. Samples of `ignore_class` are masked out."""

    from_logits: bool = False
    ignore_class: int | None = None
    axis: int = -1


@registry.add
class BinaryFocalCrossentropy(_Formula):
    """`BinaryCrossentropy` times `miss ** gamma`, so that easy samples count less (Lin et al., 2017)."""

    apply_class_balancing: bool = False
    alpha: float = 0.25
    gamma: float = 2.0
    from_logits: bool = False
    label_smoothing: float = 0.0
    axis: int = -1


@registry.add
class CategoricalFocalCrossentropy(_Formula):
    """`CategoricalCrossentropy` times `alpha * (1 - y_pred) ** gamma` (Lin et al., 2017)."""

    alpha: Any = 0.25
    gamma: float = 2.0
    from_logits: bool = False
    label_smoothing: float = 0.0
    axis: int = -1


@registry.add
class Hinge(_Formula):
    """`mean(max(1 - y_true * y_pred, 0))`, for labels of -1 and 1, or of 0 and 1."""


@registry.add
class SquaredHinge(_Formula):
    """`mean(max(1 - y_true * y_pred, 0) ** 2)` for each sample."""


@registry.add
class CategoricalHinge(_Formula):
    """How far the true class is from leading the others, and 0, by 1."""


@registry.add
class CosineSimilarity(_Formula):
    """Minus the cosine of the angle between targets and predictions, so that less is better."""

    axis: int = -1


@registry.add
class Dice(_Formula):
    """`1 - 2 * sum(y_true * y_pred) / sum(y_true + y_pred)`, by default over the whole batch."""

    reduction: str | None = "sum_over_batch_size"
    name: Any = None
    axis: Any = None

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: TensorLike = None) -> Tensor:
        if getattr(y_pred, "_keras_mask", None) is not None:  # masked steps must be out before the sums
            true, pred = formulas.paired(str(self), y_true, y_pred)
            mask = fitted_to(pred, y_pred._keras_mask, self)
            y_true, y_pred = ops.where(mask, true, 0), ops.where(mask, pred, 0)
        return super().__call__(y_true, y_pred, sample_weight)
