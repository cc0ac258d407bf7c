"""Layers that make one tensor from a list of them."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from lamella.core import ops
from lamella.core.convert import as_tensor
from lamella.core.dims import same, static
from lamella.core.errors import ShapeError, require
from lamella.core.tensor import Tensor
from lamella.layers.calling import listed_inputs
from lamella.layers.layer import Layer
from lamella.layers.normalization import unit_length

__all__ = ["Add", "Average", "Concatenate", "Dot", "Maximum", "Minimum", "Multiply", "Subtract"]
__all__ += ["add", "average", "concatenate", "dot", "maximum", "minimum", "multiply", "subtract"]


def _lifted(x: Tensor, rank: int) -> Tensor:
    """With axes added after the batch axis."""
    return ops.expand_dims(x, range(min(x.ndim, 1), min(x.ndim, 1) + rank - x.ndim)) if x.ndim < rank else x


def _either(masks: list[Any]) -> Any:
    """Where any input has data. One without a mask has it everywhere."""
    if any(mask is None for mask in masks):
        return None
    return reduce(operator.or_, [_lifted(mask, max(map(ops.ndim, masks))) for mask in masks])


class Merge(Layer):
    """Combines tensors element by element. One of lower rank gains axes after the batch axis, and sizes of 1 broadcast.

    A position of the output is masked only if it is masked in every input.
    """

    _count: int | None = None

    def call(self, inputs: Any) -> Any:
        xs = listed_inputs(self, inputs, self._count or 1, self._count)
        rank = max(x.ndim for x in xs)
        masks = [None if x._keras_mask is None else _lifted(ops.align_mask(x._keras_mask, x), rank) for x in xs]
        return self._merge([_lifted(x, rank) for x in xs], masks)

    def _merge(self, xs: list[Tensor], masks: list[Any]) -> Any:
        raise NotImplementedError

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return previous_mask and _either([m if m is None else as_tensor(m, "bool") for m in previous_mask])


class Add(Merge):
    """The sum of a list of tensors.

    >>> Add()([ops.ones((2, 5, 3)), ops.ones((2, 3))]).shape
    (2, 5, 3)
    """

    def _merge(self, xs: list[Tensor], masks: list[Any]) -> Any:
        return reduce(ops.add, xs)


class Subtract(Merge):
    """The first of two tensors, less the second."""

    _count = 2

    def _merge(self, xs: list[Tensor], masks: list[Any]) -> Any:
        return xs[0] - xs[1]


class Average(Merge):
    """The mean of a list of tensors."""

    _precise = True

    def _merge(self, xs: list[Tensor], masks: list[Any]) -> Any:
        return reduce(ops.add, xs) / len(xs)


class Multiply(Merge):
    """The product of a list of tensors, without masked factors. It is 0 where all are masked."""

    def _merge(self, xs: list[Tensor], masks: list[Any]) -> Any:
        y = reduce(ops.multiply, [x if m is None else ops.where(m, x, 1) for x, m in zip(xs, masks, strict=True)])
        return y if (seen := _either(masks)) is None else ops.where(seen, y, 0)


def _best(choose: Callable[..., Tensor], xs: list[Tensor], masks: list[Any]) -> Tensor:
    y, seen = xs[0], masks[0]
    for x, mask in zip(xs[1:], masks[1:], strict=True):
        best = choose(y, x) if seen is None else ops.where(seen, choose(y, x), x)
        y, seen = best if mask is None else ops.where(mask, best, y), _either([seen, mask])
    return y


class Maximum(Merge):
    """The greatest of a list of tensors, among those that are not masked."""

    def _merge(self, xs: list[Tensor], masks: list[Any]) -> Any:
        return _best(ops.maximum, xs, masks)


class Minimum(Merge):
    """The least of a list of tensors, among those that are not masked."""

    def _merge(self, xs: list[Tensor], masks: list[Any]) -> Any:
        return _best(ops.minimum, xs, masks)


class Concatenate(Layer):
    """Joins a list of tensors along `axis`. Joined by features, a step is masked only if it is in every input."""

    axis: int = -1

    def call(self, inputs: Any) -> Tensor:
        return ops.concatenate(listed_inputs(self, inputs, 1), self.axis)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        if previous_mask is None:
            return None
        masks = [
            ops.broadcast_to(True if mask is None else ops.any(ops.align_mask(mask, x), -1), x.shape[:-1])
            for x, mask in zip(inputs, previous_mask, strict=True)
        ]
        axis = ops.as_axis(self.axis, inputs[0].ndim)
        return ops.concatenate(masks, axis) if axis < masks[0].ndim else _either(masks)


class Dot(Layer):
    """For each sample, sums the products of two tensors over an axis of each. The output has no mask.

    Args:
        axes: One axis for both, or a pair.
        normalize: Scales both to unit length first, which gives cosines.

    >>> Dot((1, 2))([ops.ones((8, 3, 4)), ops.ones((8, 5, 3))]).shape
    (8, 4, 5)
    """

    axes: Any
    normalize: bool = False

    def _pair(self) -> Any:
        return self.axes if isinstance(self.axes, list | tuple) else (self.axes, self.axes)

    def __post_init__(self) -> None:
        super().__post_init__()
        valid = len(self._pair()) == 2 and all(hasattr(axis, "__index__") for axis in self._pair())
        require(valid, self, "axes", self.axes, "an integer, or a pair of them")

    def call(self, inputs: Any) -> Tensor:
        a, b = listed_inputs(self, inputs, 2, 2)
        i, j = map(ops.as_axis, self._pair(), (a.ndim, b.ndim))
        if 0 in (i, j) or not same(a.shape[i], b.shape[j]):
            raise ShapeError(
                f"{self} got inputs of shapes {static(a.shape)} and {static(b.shape)}, but expected equal sizes along "
                f"axes={self.axes}.\nChoose two axes of one size, other than the batch axis."
            )
        if self.normalize:
            a, b = unit_length(a, i, 1e-7), unit_length(b, j, 1e-7)
        left, right = "cdefghij"[: a.ndim - 2], "klmnopqr"[: b.ndim - 2]
        y = ops.einsum(f"a{left}b,ab{right}->a{left}{right}", ops.moveaxis(a, i, -1), ops.moveaxis(b, j, 1))
        return y if left or right else y[:, None]

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return None


def _function(layer: type[Layer]) -> Callable[..., Any]:
    def merge(inputs: Any, **kwargs: Any) -> Any:
        return layer(**kwargs)(inputs)

    merge.__name__ = merge.__qualname__ = layer.__name__.lower()
    merge.__doc__ = f"`{layer.__name__}(**kwargs)(inputs)`."
    return merge


add, subtract, average, multiply, maximum, minimum = map(
    _function, (Add, Subtract, Average, Multiply, Maximum, Minimum)
)


def concatenate(inputs: Any, axis: int = -1, **kwargs: Any) -> Any:
    """`Concatenate(axis, **kwargs)(inputs)`."""
    return Concatenate(axis, **kwargs)(inputs)


def dot(inputs: Any, axes: Any = -1, **kwargs: Any) -> Any:
    """`Dot(axes, **kwargs)(inputs)`."""
    return Dot(axes, **kwargs)(inputs)
