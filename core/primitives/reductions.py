"""Primitives that combine the elements along axes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product as grid
from typing import Any

from lamella.core.device import Array, ArrayModule
from lamella.core.dims import assume_nonnegative
from lamella.core.dtypes import limits
from lamella.core.errors import ShapeError
from lamella.core.parallel import by_rows
from lamella.core.primitives.elementwise import ADD, AND, MAXIMUM, MINIMUM, MULTIPLY, OR, Elementwise, cast, only
from lamella.core.primitives.movement import Broadcast, Reshape
from lamella.core.tensor import Grads, Op, Spec, Tensor

LONG_SUM = 1 << 15
"""Adding more terms than this one by one in float32 can lose several digits."""

SHORT_FOLD = 16
"""Over this few terms, combining whole slices is faster than NumPy's reduction, which starts anew for each result."""

_REDUCERS = {ADD: "sum", MULTIPLY: "prod", MAXIMUM: "max", MINIMUM: "min", AND: "all", OR: "any"}


def identity_of(combine: Elementwise, dtype: str) -> float:
    """The value that a reduction starts from."""
    low, high = limits(dtype)
    return {ADD: 0, MULTIPLY: 1, MAXIMUM: low, MINIMUM: high, AND: True, OR: False}[combine]


@dataclass(frozen=True)
class Reduce(Op):
    """Folds `axes`, which are in order, with `combine`, and drops them."""

    combine: Elementwise
    axes: tuple[int, ...]

    def infer(self, x: Tensor) -> Spec:
        if self.combine in (MAXIMUM, MINIMUM) and not all(assume_nonnegative(x.shape[a] - 1) for a in self.axes):
            raise ShapeError(f"{_REDUCERS[self.combine]} got shape {x.shape}, but expected values along {self.axes}.")
        return Spec(tuple(size for axis, size in enumerate(x.shape) if axis not in self.axes), x.dtype)

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        return self._folded(xp, x) if 0 in self.axes else by_rows(partial(self._folded, xp), x)

    def _folded(self, xp: ArrayModule, x: Array) -> Array:
        count = math.prod(x.shape[axis] for axis in self.axes)
        if self.combine is ADD and x.dtype == "float32" and count > LONG_SUM:
            return xp.sum(x, self.axes, "float64").astype(x.dtype)
        if 1 < count <= SHORT_FOLD and x.size >= 64 * count * count:
            first, second, *rest = (x[key] for key in self._slices(x.shape))
            result = self.combine.evaluate(xp, first, second)
            for part in rest:
                getattr(xp, self.combine.name)(result, part, out=result)
            return result
        return getattr(x, _REDUCERS[self.combine])(axis=self.axes).astype(x.dtype, copy=False)

    def _slices(self, shape: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
        return grid(*(range(size) if axis in self.axes else [slice(None)] for axis, size in enumerate(shape)))

    def gradient(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        keep = Reshape(tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape)))
        count = Reduce(ADD, self.axes)
        if self.combine is ADD:
            return (Broadcast(x.shape)(keep(dy)),)
        if self.combine is MULTIPLY:  # the product of the others, without dividing by a zero
            zero = cast(x == 0, x.dtype)
            nonzero = x + zero
            others = keep(self(nonzero)) / nonzero
            return (only(keep(count(zero)) == zero, keep(dy) * others),)
        # Ties share equally. The comparison is written twice so that it is recomputed, not stored.
        ties = count(cast(x == keep(y), x.dtype))
        return (cast(keep(y) == x, x.dtype) * keep(dy / ties),)


@dataclass(frozen=True)
class CumulativeSum(Op):
    axis: int

    def infer(self, x: Tensor) -> Spec:
        return x.spec

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        return xp.cumsum(x, self.axis, dtype=x.dtype)

    def gradient(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        backwards = (*[slice(None)] * self.axis, slice(None, None, -1))
        return (self(dy[backwards])[backwards],)
