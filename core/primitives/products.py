"""Sums of products: the general matrix product, and convolution."""

import math
import operator
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from itertools import chain
from itertools import product as grid
from typing import Any

import numpy as np

from lamella.core.device import Array, ArrayModule
from lamella.core.dims import Shape, assume_nonnegative, same, same_shape
from lamella.core.errors import ShapeError
from lamella.core.parallel import LEAST_BLOCKS, share
from lamella.core.primitives.movement import Broadcast, Concatenate, Pad, Reshape, Slice, Transpose
from lamella.core.tensor import Grads, Op, Spec, Tensor

PATCH_ELEMENTS, LEAST_PATCHES, MOST_PATCH_ELEMENTS = 1 << 18, 16, 1 << 22
"""An eager convolution copies out as many windows at a time as stay in cache and, unless they are huge, a matrix."""
_limiting = threading.Lock()


def _blocks(shape: tuple[Any, ...], most: int) -> Iterator[tuple[Any, ...]]:
    """Keys that cut an array into contiguous parts of at most `most` elements."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    step = most // max(math.prod(shape[axis + 1 :]), 1)
    return grid(*map(range, shape[:axis]), (slice(start, start + step) for start in range(0, shape[axis], step)))


class Product(Op):
    """`y[index] = sum over k of a[...] * b[...]`, where both indices are affine in `index` and `k`."""

    def summed(self, a: Tensor, b: Tensor) -> Shape:
        """The extents of `k`."""
        raise NotImplementedError

    def sources(self, index: Shape, k: Shape, a: Tensor, b: Tensor) -> tuple[Shape, Shape]:
        raise NotImplementedError


@dataclass(frozen=True)
class Contract(Product):
    """`(*batch, *m, *k)` times `(*batch, *k, *n)` gives `(*batch, *m, *n)`. The fields count axes."""

    batch: int
    inner: int

    def summed(self, a: Tensor, b: Tensor) -> Shape:
        return a.shape[a.ndim - self.inner :]

    def infer(self, a: Tensor, b: Tensor) -> Spec:
        shared = (*a.shape[: self.batch], *self.summed(a, b))
        if not same_shape(shared, b.shape[: len(shared)]):
            raise ShapeError(
                f"matmul got shapes {a.shape} and {b.shape}, but expected the second to begin with {shared}.\n"
                "Transpose or reshape one of them."
            )
        return Spec(a.shape[: a.ndim - self.inner] + b.shape[len(shared) :], a.dtype)

    def evaluate(self, xp: ArrayModule, a: Array, b: Array) -> Array:
        split = a.ndim - self.inner
        batch, m, k, n = (
            a.shape[: self.batch],
            a.shape[self.batch : split],
            a.shape[split:],
            b.shape[self.batch + self.inner :],
        )
        a = a.reshape(*batch, math.prod(m), math.prod(k))
        return xp.matmul(a, b.reshape(*batch, math.prod(k), math.prod(n))).reshape(batch + m + n)

    def gradient(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Grads:
        m, n = a.ndim - self.batch - self.inner, b.ndim - self.batch - self.inner
        return (
            lambda: Contract(self.batch, n)(dy, self._swap(b, self.inner)),
            lambda: Contract(self.batch, m)(self._swap(a, m), dy),
        )

    def _swap(self, x: Tensor, count: int) -> Tensor:
        """Moves the `count` axes that follow the batch to the end."""
        split = self.batch + count
        return Transpose((*range(self.batch), *range(split, x.ndim), *range(self.batch, split)))(x)

    def sources(self, index: Shape, k: Shape, a: Tensor, b: Tensor) -> tuple[Shape, Shape]:
        split = a.ndim - self.inner
        return index[:split] + k, index[: self.batch] + k + index[split:]


@dataclass(frozen=True)
class Convolve(Product):
    """`(rows, *space, groups, in)` by `(*window, groups, in, out)` gives `(rows, *space, groups, out)`.

    Space may be extended by zeros, `before` and `after` it, of which the input's gradient then computes nothing.
    """

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape = ()
    after: Shape = ()

    def _border(self, x: Shape) -> Pad:
        before, after = ((0, *(side or [0] * len(self.strides)), 0, 0) for side in (self.before, self.after))
        return Pad(before, (1,) * len(x), tuple(a + size + b for a, size, b in zip(before, x, after, strict=True)))

    def padded(self, x: Tensor) -> Tensor:
        return self._border(x.shape)(x) if self.before else x

    def summed(self, x: Tensor, kernel: Tensor) -> Shape:
        return (*kernel.shape[:-3], kernel.shape[-2])

    def _reach(self, window: Shape) -> Shape:
        """How far a window extends past its first element."""
        return tuple((size - 1) * dilation for size, dilation in zip(window, self.dilations, strict=True))

    def _space(self, x: Shape, kernel: Shape) -> Shape:
        slack = [size - 1 - reach for size, reach in zip(x[1:-2], self._reach(kernel[:-3]), strict=True)]
        if not all(map(assume_nonnegative, slack)) or not same(x[-1], kernel[-2]):
            raise ShapeError(
                f"conv got an input of size {x[1:-2]} with {x[-1]} channels a group, but expected at least one "
                f"window of {kernel[:-3]} with {kernel[-2]}.\nPad the input, or change the kernel."
            )
        return tuple(size // stride + 1 for size, stride in zip(slack, self.strides, strict=True))

    def infer(self, x: Tensor, kernel: Tensor) -> Spec:
        space = self._space(self._border(x.shape).shape, kernel.shape)
        return Spec((x.shape[0], *space, x.shape[-2], kernel.shape[-1]), x.dtype)

    def evaluate(self, xp: ArrayModule, x: Array, kernel: Array) -> Array:
        x = self._border(x.shape).evaluate(xp, x) if self.before else x
        space = self._space(x.shape, kernel.shape)
        *window, groups, channels, filters = kernel.shape
        apart = (*map(operator.mul, x.strides[1:-2] * 2, self.strides + self.dilations), *x.strides[-2:])
        shape, taps = (len(x), *space), math.prod(window)
        patches = xp.lib.stride_tricks.as_strided(x, (*shape, *window, groups, channels), (x.strides[0], *apart))
        y, flat = xp.empty((*shape, groups, filters), x.dtype), kernel.reshape(taps, groups, channels, filters)

        def work(block: tuple[Any, ...]) -> None:
            count = math.prod(y[block].shape[:-2])
            seen, part = patches[block].reshape(count, *flat.shape[:3]), y[block].reshape(count, groups, filters)
            if groups == 1:
                xp.matmul(seen.reshape(count, taps * channels), flat.reshape(taps * channels, filters), out=part[:, 0])
            else:
                part[...] = xp.einsum("ntgi,tgio->ngo", seen, flat, optimize=channels > 1)

        each = max(taps * groups * channels, 1)
        blocks = list(_blocks(shape, max(PATCH_ELEMENTS // each, min(LEAST_PATCHES, MOST_PATCH_ELEMENTS // each), 1)))
        if xp is np and len(blocks) >= LEAST_BLOCKS:
            with _one_blas_thread():  # the threads share the copying too
                share(work, blocks)
        else:
            for block in blocks:
                work(block)
        return y

    def gradient(self, dy: Tensor, y: Tensor, x: Tensor, kernel: Tensor) -> Grads:
        return (
            lambda: self.transposed(dy, kernel, x.shape[1:-2]),
            lambda: self._kernel_gradient(dy, self.padded(x), kernel),
        )

    def transposed(self, y: Tensor, kernel: Tensor, space: Shape) -> Tensor:
        """Maps the shape of a result to that of an input, with this `space`.

        The positions within a stride meet different taps, so they are computed as channels, then interleaved.
        """
        rank, (groups, channels, _), strides = len(self.strides), kernel.shape[-3:], self.strides
        phases, gaps = self._by_phase(kernel)
        before, after, offsets = [], [], []
        for axis, (cut, stride) in enumerate(zip(self.before or (0,) * rank, strides, strict=True)):
            before.append((phases.shape[axis] - 1) * gaps[axis] - cut // stride)
            missing = (cut % stride + space[axis] + stride - 1) // stride + cut // stride - y.shape[axis + 1]
            after.append(missing if assume_nonnegative(missing) else 0)
            offsets.append(cut % stride)
        whole = Convolve((1,) * rank, gaps, tuple(before), tuple(after))
        # With a stride of 2, a window of odd span gives its second phase a first tap of zeros.
        idle = [n == 2 and reach % 2 == 0 for n, reach in zip(strides, self._reach(kernel.shape[:-3]), strict=True)]
        x = whole._each_phase(y, phases, strides, idle) if any(idle) and max(strides) == 2 else whole(y, phases)
        rows, *blocks, _, _ = x.shape
        x = Reshape((rows, *blocks, groups, *strides, channels))(x)
        x = Transpose((0, *chain(*((axis + 1, axis + rank + 2) for axis in range(rank))), rank + 1, 2 * rank + 2))(x)
        x = Reshape((rows, *map(operator.mul, blocks, strides), groups, channels))(x)
        return Slice((0, *offsets, 0, 0), (1,) * x.ndim, (rows, *space, groups, channels))(x)

    def _each_phase(self, y: Tensor, phases: Tensor, strides: tuple[int, ...], idle: list[bool]) -> Tensor:
        """The same as `self(y, phases)`, with one convolution for each phase, which leaves out its `idle` tap."""
        padded, width, parts = self.padded(y), phases.shape[-1] // math.prod(strides), list[Tensor]()
        plain = Convolve(self.strides, self.dilations)
        zeros = Broadcast((*self.infer(y, phases).shape[:-1], width))(Tensor.of(np.zeros((), y.dtype)))
        for number, phase in enumerate(grid(*map(range, strides))):
            taps = tuple(slice(int(n and is_idle), None) for n, is_idle in zip(phase, idle, strict=True))
            kernel = phases[*taps, ..., number * width : (number + 1) * width]
            parts.append(zeros if 0 in kernel.shape else plain(padded[:, *taps], kernel))
        return Concatenate(y.ndim - 1)(*parts)

    def _by_phase(self, kernel: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        """The mirrored kernel as `(*taps, groups, out, phases * in)`, and the dilations that it still needs."""
        rank, (groups, channels, filters), strides = len(self.strides), kernel.shape[-3:], self.strides
        steps = [gap if stride > 1 else 1 for stride, gap in zip(strides, self.dilations, strict=True)]
        taps = [(kernel.shape[axis] - 1) * steps[axis] // strides[axis] + 1 for axis in range(rank)]
        x = Pad((0,) * kernel.ndim, (*steps, 1, 1, 1), (*map(operator.mul, taps, strides), *kernel.shape[-3:]))(kernel)
        x = Reshape((*chain(*zip(taps, strides, strict=True)), groups, channels, filters))(x)
        x = x[(slice(None, None, -1), slice(None)) * rank]
        x = Transpose((*range(0, 2 * rank + 3, 2), *range(1, 2 * rank + 2, 2)))(x)
        gaps = tuple(map(operator.floordiv, self.dilations, steps))
        return Reshape((*taps, groups, filters, math.prod(strides) * channels))(x), gaps

    def _kernel_gradient(self, dy: Tensor, x: Tensor, kernel: Tensor) -> Tensor:
        """The same convolution with `dy` as its kernel: rows and channels trade places."""
        rank = len(self.strides)
        rows_last = Transpose((rank + 2, *range(1, rank + 2), 0))
        rows_inside = Transpose((*range(1, rank + 2), 0, rank + 2))
        swapped = Convolve(self.dilations, self.strides)
        needed = (
            a + b + 1 for a, b in zip(self._reach(kernel.shape[:-3]), swapped._reach(dy.shape[1:-2]), strict=True)
        )
        used = Slice((0,) * x.ndim, (1,) * x.ndim, (x.shape[0], *needed, *x.shape[-2:]))(x)
        return rows_inside(swapped(rows_last(used), rows_inside(dy)))

    def sources(self, index: Shape, k: Shape, x: Tensor, kernel: Tensor) -> tuple[Shape, Shape]:
        (row, *space, group, out), (*tap, channel) = index, k
        at = (i * s + t * d for i, s, t, d in zip(space, self.strides, tap, self.dilations, strict=True))
        return (row, *at, group, channel), (*tap, group, channel, out)


@cache
def _libraries() -> Any:
    return import_module("threadpoolctl").ThreadpoolController()


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's. Only one thread sets it at a time, or the wrong one could be put back."""
    with ExitStack() as stack:
        if _limiting.acquire(blocking=False):
            stack.callback(_limiting.release)
            stack.enter_context(_libraries().limit(limits=1))
        yield


class Eigenvectors(Op):
    """Of a symmetric matrix, as columns, by rising eigenvalue. They have no gradient."""

    def infer(self, matrix: Tensor) -> Spec:
        return matrix.spec

    def evaluate(self, xp: ArrayModule, matrix: Array) -> Array:
        with _one_blas_thread():  # BLAS's threads would go on spinning, in the way of compiled code
            return xp.linalg.eigh(xp.nan_to_num(matrix))[1]
