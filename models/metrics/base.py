"""What all metrics share: state, sample weights and masks."""

from dataclasses import KW_ONLY
from typing import Any

from lamella.core import ops
from lamella.core import primitives as p
from lamella.core.config import Registry
from lamella.core.convert import TensorLike, as_tensor
from lamella.core.dims import product, same
from lamella.core.dtypes import standardize_dtype
from lamella.core.errors import ShapeError
from lamella.core.holder import Holder
from lamella.core.naming import auto_name, snake_case
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable
from lamella.layers import initializers
from lamella.optim import formulas
from lamella.optim.losses import common_mask, fitted_to

registry = Registry("metric")
get = registry.get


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


class Tally(Metric):
    """A metric made from several weighted sums, kept in float64."""

    def __post_init__(self) -> None:
        self.name = self.name or auto_name(type(self).__name__)
        super().__post_init__()

    def _weights(self, values: Tensor, sample_weight: TensorLike, y_pred: Any) -> Tensor:
        """One for each of the values, and 0 where the predictions are masked."""
        weights = fitted_to(values, as_tensor(1 if sample_weight is None else sample_weight, "float64"), self)
        mask = common_mask(values, y_pred, self)
        return weights if mask is None else ops.where(mask, weights, 0)

    def _columns(self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike) -> list[Tensor]:
        """Targets, predictions and weights, each shaped `(..., columns)`. Where the weight is 0, so are the others."""
        pair = formulas.paired(str(self), y_true, y_pred)
        weights = self._weights(pair[1], sample_weight, y_pred)
        parts = [*(ops.where(weights == 0, 0, y) for y in pair), weights]
        has_columns = weights.ndim > 1 and weights.ndim >= ops.ndim(y_pred)  # pairing may drop a last axis of 1
        return parts if has_columns else [part[..., None] for part in parts]

    def _add(self, name: str, amount: Tensor) -> None:
        """Adds to the variable of this name. The first batch makes it, and so fixes the size of its last axis."""
        if name not in vars(self):
            setattr(self, name, self.add_variable(amount.shape, dtype="float64", name=name))
        total = getattr(self, name)
        if amount.ndim and not same(amount.shape[-1], total.shape[-1]):
            raise ShapeError(
                f"{self} got {amount.shape[-1]} columns, but expected {total.shape[-1]}.\n"
                "Make a metric for each output."
            )
        total.assign_add(amount)


def column_sums(values: Any) -> Tensor:
    return ops.sum(values, range(values.ndim - 1))


def histogram(cells: Any, weights: Tensor, shape: tuple[Any, ...]) -> Tensor:
    """The total weight in each cell, by its flat index, at one addition for each value."""
    counts = p.ScatterAdd(0, (product(shape),))(ops.ravel(weights), ops.ravel(ops.cast(cells, "int32")))
    return ops.reshape(counts, shape)
