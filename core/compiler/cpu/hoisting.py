"""Products that do not depend on a loop's state are taken for all steps at once, if each step has few rows.

With few rows, a step would wait for its weights to be fetched. With many, they are worth fetching.
"""

from collections.abc import Mapping
from dataclasses import replace

from lamella.core.compiler.cpu.contraction import NEAR_BYTES
from lamella.core.compiler.kernel import (
    ROW,
    Buffer,
    Kernel,
    Loop,
    Place,
    Statement,
    buffers,
    dense_strides,
    moved,
    stride,
)
from lamella.core.dims import product, resolve, symbol
from lamella.core.dtypes import ITEMSIZE

FEW_ROWS = 4
MOST_GROWTH = 8
"""The results are kept for all steps, so they may be only this many times the size of what the loop goes through."""


def with_products_hoisted(statement: Statement, sizes: Mapping[str, int]) -> list[Statement]:
    if not isinstance(statement, Loop) or statement.guard:
        return [statement]
    ahead, body = list[Statement](), list[Statement]()
    for part in statement.body:
        if isinstance(part, Kernel) and _gains(part, statement, sizes):
            early, part = _split(part, statement)
            ahead.append(early)
        body.append(part)
    return [*ahead, replace(statement, body=body)]


def _gains(kernel: Kernel, loop: Loop, sizes: Mapping[str, int]) -> bool:
    if not kernel.factors or kernel.support or set(buffers(kernel.factors)) & set(buffers(loop.writes)):
        return False
    weight, step = sorted(kernel.factors, key=lambda x: stride(x, loop.counter) != 0)
    rows, columns = (
        resolve(product(size for axis, size in kernel.axes.items() if stride(x, axis) == 0), sizes)
        for x in (weight, step)
    )
    terms = resolve(product(kernel.reduced.values()), sizes)
    large = terms * columns * ITEMSIZE[weight.dtype] > NEAR_BYTES
    moves = stride(weight, loop.counter) == 0 != stride(step, loop.counter)
    return moves and large and rows <= FEW_ROWS and columns <= MOST_GROWTH * terms


def _split(kernel: Kernel, loop: Loop) -> tuple[Kernel, Kernel]:
    """The product for all steps, and what is left for each: its epilogue."""
    assert kernel.body
    axes = {axis: size for axis, size in kernel.axes.items() if axis == ROW} | {"steps": loop.length} | kernel.axes
    shape = tuple(axes.values())
    stack = Place(Buffer(kernel.body.dtype, product(shape)), dense_strides(shape)).at(tuple(map(symbol, axes)))
    early = kernel.into(stack, axes=axes).changed(lambda x: moved(x, {loop.counter: symbol("steps")}))
    return early, replace(kernel, reduced={}, body=None).with_result(moved(stack, {"steps": symbol(loop.counter)}))
