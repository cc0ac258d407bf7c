"""Which axes of a primitive's operands and result are one index, along which the work can be cut."""

from collections.abc import Hashable, Sequence
from typing import TypeAlias

from lamella.core import primitives as p
from lamella.core.dims import BATCH, Size, divide_exactly, product
from lamella.core.tensor import Tensor

Labels: TypeAlias = Sequence[Hashable]
"""A name for each axis, as in `einsum`, or None where it cannot be cut. One that the result lacks is reduced."""


def per_row(size: Size) -> Size | None:
    """How much of the size each row of the batch accounts for, if it is a multiple of the batch."""
    return None if size == 0 else divide_exactly(size, BATCH)


def row_axes(x: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(x.shape) if per_row(size) is not None]


def labels(node: Tensor) -> tuple[list[Labels], Labels]:
    """Those of each operand, and of the result."""
    axes = range(node.ndim)

    def aligned(x: Tensor, rank: int = node.ndim, but: int | None = None) -> Labels:
        return [None if size == 1 or axis == but else axis for axis, size in enumerate(x.shape, rank - x.ndim)]

    match node.op, node.inputs:
        case p.Elementwise() | p.Broadcast(), operands:
            return [aligned(x) for x in operands], axes
        case p.Transpose(order), _:
            return [axes], order
        case p.Reshape(), [x]:  # an axis can be cut if as many elements lie outside it before as after
            old, new = ({axis: product(y.shape[:axis]) for axis in row_axes(y)} for y in (x, node))
            before = [old[axis] if axis in old and old[axis] in new.values() else None for axis in range(x.ndim)]
            return [before], [new[axis] if axis in new and new[axis] in before else None for axis in axes]
        case p.Slice(starts, steps) | p.Pad(starts, steps), [x]:
            kept = [i if (starts[i], steps[i], x.shape[i]) == (0, 1, node.shape[i]) else None for i in axes]
            return [kept], kept
        case p.Concatenate(axis) | p.CumulativeSum(axis) | p.Argsort(axis), operands:
            return [aligned(x, but=axis) for x in operands], aligned(node, but=axis)
        case p.Reduce(_, reduced), [x]:
            return [range(x.ndim)], [axis for axis in range(x.ndim) if axis not in reduced]
        case p.Gather(axis), [x, indices]:
            return [aligned(x, but=axis), aligned(indices)], axes
        case p.ScatterAdd(axis), operands:
            return [aligned(x) for x in operands], aligned(node, but=axis)
        case p.Contract(batch, inner), [a, _]:
            split, summed = a.ndim - inner, range(-inner, 0)
            return [[*axes[:split], *summed], [*axes[:batch], *summed, *axes[split:]]], axes
        case p.Convolve(), _:
            space = [None] * (node.ndim - 3)
            return [["row", *space, "group", "in"], [*space, "group", "in", "out"]], ["row", *space, "group", "out"]
    return [[None] * x.ndim for x in node.inputs], [None] * node.ndim
