"""Large contractions as calls of cuBLAS, between kernels that lay out the factors and finish the result.

A recorded call keeps its addresses, so it touches only scratch. Laying out a convolution's factor gives its patches.
"""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module

import numpy as np

from lamella.core.compiler.cuda.schedules import as_matrices, is_contiguous_along
from lamella.core.compiler.kernel import Axes, Buffer, Kernel, dense_strides, load, reduced, size_of
from lamella.core.compiler.stages import Stage
from lamella.core.dims import Size, dot, product, resolve, symbol, symbols
from lamella.core.dtypes import ITEMSIZE
from lamella.core.scalar import Scalar, select

LEAST_TERMS, LEAST_SIDE = 1 << 26, 16
"""A smaller or thinner product would not repay the copies and the launches around the call."""

MOST_PATCHES = 1 << 28
"""The elements to which a factor may grow by being laid out."""

WORKSPACE = 32 << 20
"""Bytes for cuBLAS, which would otherwise allocate within the graph."""

recording = threading.Lock()
"""A GPU's handle is tied to one stream at a time."""


@dataclass(eq=False)
class Gemm(Stage):
    """`count` products of m by k and k by n matrices, each of which is dense, by rows or `flipped`."""

    shape: tuple[Size, ...] = ()
    flipped: tuple[bool, ...] = ()

    def call(self, handle: int, sizes: Mapping[str, int], arena: int, offsets: Mapping[Buffer, int]) -> None:
        (kernel,), (count, m, n, k) = self.kernels, (resolve(size, sizes) for size in self.shape)
        assert kernel.factors
        if not count * m * n * k:
            return
        dtype, start = kernel.factors[0].dtype, {**sizes, **dict.fromkeys(kernel.axes | kernel.reduced, 0)}
        a, b, c = (
            arena + offsets[x.data.buffer] + ITEMSIZE[dtype] * resolve(x.data.offset, start)
            for x in (*kernel.factors, *kernel.stores)
        )
        cublas, one, zero = import_module("nvmath.bindings.cublas"), np.ones(1, dtype), np.zeros(1, dtype)
        gemm = cublas.sgemm_strided_batched if dtype == "float32" else cublas.dgemm_strided_batched
        turn_a, turn_b = (cublas.Operation.T if flipped else cublas.Operation.N for flipped in self.flipped)
        # cuBLAS goes by columns, so it sees every matrix transposed, and is asked for b times a.
        factors = b, k if self.flipped[1] else n, k * n, a, m if self.flipped[0] else k, m * k
        gemm(handle, turn_b, turn_a, n, m, k, one.ctypes.data, *factors, zero.ctypes.data, c, n, m * n, count)


@cache
def _handle(gpu: int) -> int:
    """It keeps the default math mode, which has no TF32. CuPy's own bindings refuse a stream that is recording."""
    return int(import_module("nvmath.bindings.cublas").create())


def handle_for(gpu: int, stream: int, workspace: int) -> int:
    cublas, handle = import_module("nvmath.bindings.cublas"), _handle(gpu)
    cublas.set_stream(handle, stream)
    cublas.set_workspace(handle, workspace, WORKSPACE)  # second, since setting the stream drops it
    return handle


def _dense(axes: Axes) -> Size:
    return dot(tuple(map(symbol, axes)), dense_strides(tuple(axes.values())))


def through_cublas(kernel: Kernel, sizes: Mapping[str, int]) -> list[Stage] | None:
    """The stages that do the kernel's work, if it is a large enough product."""
    if not (found := as_matrices(kernel)):
        return None
    a, b, batch, rows, columns = found
    shape = tuple(product(axes.values()) for axes in (batch, rows, columns, kernel.reduced))
    count, m, n, k = (resolve(size, sizes) for size in shape)
    swollen = [count * side * k > max(MOST_PATCHES, resolve(x.data.buffer.size, sizes)) for x, side in [(a, m), (b, n)]]
    if count * m * n * k < LEAST_TERMS or min(m, n, k) < LEAST_SIDE or any(swollen):
        return None
    copies: list[Stage] = []

    def scratch(axes: Axes) -> Scalar:
        return load(Buffer(a.dtype, product(axes.values())), _dense(axes))

    def matrix(x: Scalar, outer: Axes, inner: Axes) -> tuple[Scalar, bool]:
        flipped = is_contiguous_along(x, outer)
        axes = batch | inner | outer if flipped else batch | outer | inner
        if not x.data.buffer.external and not symbols(x.data.offset - _dense(axes)) & axes.keys():
            return x, flipped
        copies.append(Stage([Kernel(axes, {(copy := scratch(axes)): x})]))
        return copy, flipped

    (left, flip_a), (right, flip_b) = matrix(a, rows, kernel.reduced), matrix(b, kernel.reduced, columns)
    result = scratch(batch | rows | columns)
    multiply = Kernel(kernel.axes, {result: reduced(a.dtype)}, [], kernel.reduced, left * right)
    total = select(size_of(shape[-1]) > 0, result, 0)  # an empty sum makes no call
    finish = Kernel(kernel.axes, kernel.stores, kernel.checks).with_result(total)
    return [*copies, Gemm([multiply], shape=shape, flipped=(flip_a, flip_b)), Stage([finish])]
