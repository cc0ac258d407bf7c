"""Primitives that make indices or follow them."""

import math
import operator
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

from lamella.core.device import Array, ArrayModule
from lamella.core.dims import Shape, Size, assume_nonnegative, symbol
from lamella.core.errors import ShapeError
from lamella.core.primitives.elementwise import broadcast_shapes
from lamella.core.tensor import Grads, Op, Spec, Tensor


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, ..., size - 1."""

    size: Size
    dtype: str

    def infer(self) -> Spec:
        return Spec((self.size,), self.dtype)

    def evaluate(self, xp: ArrayModule) -> Array:
        return xp.arange(self.size).astype(self.dtype)


@dataclass(frozen=True)
class SizeOf(Op):
    """A run-time size as a scalar."""

    size: Size
    dtype: str

    def infer(self) -> Spec:
        return Spec((), self.dtype)

    def evaluate(self, xp: ArrayModule) -> Array:
        return xp.asarray(self.size).astype(self.dtype)


def _along(xp: ArrayModule, shape: tuple[int, ...], indices: Array, axis: int) -> tuple[Array, ...]:
    """The NumPy key that follows `indices` along `axis`."""
    clamped = xp.minimum(xp.maximum(indices.astype("int64"), 0), shape[axis] - 1)
    return tuple(
        clamped if i == axis else xp.arange(size).reshape(size, *[1] * (len(shape) - i - 1))
        for i, size in enumerate(shape)
    )


@dataclass(frozen=True)
class Gather(Op):
    """`x` at `indices` along `axis`; the other axes of the two broadcast.

    Indices are clamped, so no memory is ever at risk. `ops` checks their range beside it.
    """

    axis: int
    takes_halves: ClassVar[bool] = True

    def infer(self, x: Tensor, indices: Tensor) -> Spec:
        if x.ndim != indices.ndim or not assume_nonnegative(x.shape[self.axis] - 1):
            raise ShapeError(
                f"take got shape {x.shape} and indices of shape {indices.shape}, "
                f"but expected equal ranks and at least one value along axis {self.axis}."
            )
        others = (*x.shape[: self.axis], 1, *x.shape[self.axis + 1 :])
        return Spec(broadcast_shapes("take_along_axis", others, indices.shape), x.dtype)

    def evaluate(self, xp: ArrayModule, x: Array, indices: Array) -> Array:
        if not x.flags.c_contiguous:  # flattening it would copy it all, for what may be a few elements
            return x[_along(xp, x.shape, indices, self.axis)]
        # Past the last axis along which the indices vary, whole rows are copied.
        split = 1 + max(axis for axis, size in enumerate(indices.shape) if size != 1 or axis == self.axis)
        outer, inner = x.shape[:split], x.shape[split:]
        key = _along(xp, outer, indices.reshape(indices.shape[:split]), self.axis)
        terms = [at * math.prod(outer[i + 1 :]) for i, at in enumerate(key) if outer[i] != 1 or i == self.axis]
        return x.reshape(math.prod(outer), *inner).take(reduce(operator.add, terms), 0)

    def gradient(self, dy: Tensor, y: Tensor, x: Tensor, indices: Tensor) -> Grads:
        return ScatterAdd(self.axis, x.shape)(dy, indices), None


@dataclass(frozen=True)
class ScatterAdd(Op):
    """Zeros of `shape`, with each update added where `Gather` would have read it."""

    axis: int
    shape: Shape

    def infer(self, updates: Tensor, indices: Tensor) -> Spec:
        return Spec(self.shape, updates.dtype)

    def evaluate(self, xp: ArrayModule, updates: Array, indices: Array) -> Array:
        narrow = updates.dtype.kind in "biu" and updates.itemsize < 4  # CuPy adds none of those atomically
        result = xp.zeros(self.shape, "int32" if narrow else updates.dtype)
        xp.add.at(result, _along(xp, result.shape, indices, self.axis), updates)
        return result.astype(updates.dtype, copy=False)

    def gradient(self, dy: Tensor, y: Tensor, updates: Tensor, indices: Tensor) -> Grads:
        return Gather(self.axis)(dy, indices), None


@dataclass(frozen=True)
class Argsort(Op):
    axis: int

    def infer(self, x: Tensor) -> Spec:
        return Spec(x.shape, "int32")

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        return xp.argsort(x, self.axis, kind="stable").astype("int32")


@dataclass(frozen=True)
class Positions(Op):
    """Each flat position, as many times as its value says. Their number sets the symbol `count`."""

    count: str

    def infer(self, times: Tensor) -> Spec:
        return Spec((symbol(self.count) if times.array is None else int(times.array.sum()),), "int32")

    def evaluate(self, xp: ArrayModule, times: Array) -> Array:
        return xp.searchsorted(xp.cumsum(times), xp.arange(int(times.sum())), "right").astype("int32")
