"""A fold in two kernels: one that gives a partial result for each part of its terms, and one that finishes it."""

from dataclasses import replace

from lamella.core.compiler.kernel import ROW, Buffer, Kernel, Place, dense_strides, moved, reduced, whole_lines
from lamella.core.dims import BATCH, Size, product, symbol
from lamella.core.scalar import Scalar

PART = "part"
"""The axis over the blocks of a sum that threads share."""


def by_chunks(kernel: Kernel, chunk: Size, chunks: int, done: Size) -> tuple[Kernel, Kernel]:
    """For a fold over rows. The first kernel adds a tile to the rows of its `chunk` that are `done`."""
    assert kernel.body
    shape, index = tuple(kernel.axes.values()), tuple(map(symbol, kernel.axes))
    apart = whole_lines(product(shape))  # no two chunks write to one cache line
    sums = Buffer(kernel.body.dtype, apart * chunks)
    own, each = (Place(sums, dense_strides(shape), part * apart).at(index) for part in (chunk, symbol("k0")))
    return kernel.into(own, resume=done), replace(kernel, reduced={"k0": chunks}, body=each, support={})


def by_terms(kernel: Kernel, parts: int) -> tuple[Kernel, Kernel]:
    """For a product of the batch and a matrix. The second kernel also takes the few terms that are left over."""
    assert kernel.factors
    _, (columns, width), (axis, depth) = (kernel.axes | kernel.reduced).items()
    (a, b), share, result = kernel.factors, int(depth) // parts, reduced(kernel.factors[0].dtype)
    sums = Place(Buffer(result.dtype, BATCH * parts * width), (parts * width, width, 1))
    own, each = (sums.at((symbol(ROW), symbol(part), symbol(columns))) for part in (PART, axis))

    def term(position: Size) -> Scalar:
        return moved(a, {axis: position}) * moved(b, {axis: position})

    kernel, body = replace(kernel, support={}), term(symbol(PART) * share + symbol(axis))
    total = sum(map(term, range(share * parts, int(depth))), result)
    last = replace(kernel, reduced={axis: parts}, body=each).with_result(total)
    return kernel.into(own, axes={PART: parts} | kernel.axes, reduced={axis: share}, body=body), last
