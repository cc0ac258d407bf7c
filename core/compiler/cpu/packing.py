"""Weights that many small products read are laid out once, beforehand, in the order of their use."""

from collections.abc import Mapping
from dataclasses import replace

from lamella.core.compiler.cpu.contraction import NEAR_BYTES, register_tile
from lamella.core.compiler.cpu.loops import SIDE_BY_SIDE
from lamella.core.compiler.cpu.target import Target
from lamella.core.compiler.kernel import (
    ROW,
    Buffer,
    Kernel,
    Loop,
    Place,
    Statement,
    buffers,
    lined_strides,
    moved,
    stride,
)
from lamella.core.dims import product, resolve, symbol, symbols
from lamella.core.dtypes import ITEMSIZE

REUSES = 64
"""Outside a loop, a copy pays once each element is used this often."""


def with_weights_packed(statement: Statement, target: Target, sizes: Mapping[str, int]) -> list[Statement]:
    """For products inside loops, and for those that slide over positions, since their tiles have few rows."""
    copies: list[Statement] = []
    written = set(buffers(statement.writes))

    def packed(kernel: Kernel, least_rows: int = 1) -> Kernel:
        *copy, kernel = _split(kernel, written, target, sizes, least_rows) or [kernel]
        copies.extend(copy)
        return kernel

    if isinstance(statement, Loop):
        statement = statement.with_kernels(packed)
    elif ROW in statement.axes and len(statement.axes) > 2:
        statement = packed(statement, REUSES)
    return [*copies, statement]


def _split(
    kernel: Kernel, written: set[Buffer], target: Target, sizes: Mapping[str, int], least_rows: int
) -> tuple[Kernel, Kernel] | None:
    """A kernel that copies the weight into panels of columns, and the product that reads those."""
    if not kernel.factors or not kernel.axes:
        return None
    *others, columns = kernel.axes
    left, weight = sorted(kernel.factors, key=lambda x: stride(x, columns) != 0)
    loops, width = kernel.axes | kernel.reduced, kernel.axes[columns]
    if stride(left, columns) != 0 or weight.data.buffer in written or not isinstance(width, int):
        return None
    if ROW in symbols(weight.data.offset) or not symbols(weight.data.offset) <= {*loops, *sizes}:
        return None
    rows = resolve(product(loops[axis] for axis in others if stride(weight, axis) == 0), sizes)
    panel = register_tile(width, weight.dtype, target)[0] if rows > 1 else SIDE_BY_SIDE * target.lanes(weight.dtype)
    small = resolve(product(kernel.reduced.values()), sizes) * width * ITEMSIZE[weight.dtype] <= NEAR_BYTES
    panel = width if width % panel or small else panel
    if rows < least_rows or (rows == 1 and panel == width and stride(weight, columns) == 1):
        return None

    split = {columns: symbol("panel") * panel + symbol(columns)} if panel < width else {}
    outer = {axis: loops[axis] for axis in others} | ({"panel": width // panel} if split else {})
    weight = moved(weight, split)
    axes = {axis: size for axis, size in (outer | kernel.reduced).items() if stride(weight, axis) != 0} | {
        columns: panel
    }
    size, *strides = lined_strides((1, *axes.values()), weight.dtype)
    copy = Place(Buffer(weight.dtype, size), tuple(strides)).at(tuple(map(symbol, axes)))
    kernel = kernel.changed(lambda x: moved(x, split), axes=outer | {columns: panel})
    return Kernel(axes, {copy: weight}, born=kernel.born), replace(kernel, body=left * copy)
