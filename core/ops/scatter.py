"""Functions that write into a copy of a tensor, or add up by index."""

from typing import Any

from lamella.core import primitives as p
from lamella.core.convert import TensorLike, as_tensor
from lamella.core.dims import Size, product, same_shape
from lamella.core.errors import ShapeError, require
from lamella.core.graph.symbolic import deferrable
from lamella.core.ops import reductions
from lamella.core.ops.arithmetic import where
from lamella.core.ops.creation import arange, ones
from lamella.core.ops.indexing import as_indices, block_at, check_range, checked_indices, gather, pad
from lamella.core.ops.shapes import as_size, ravel, reshape
from lamella.core.tensor import Tensor


def _column(x: Tensor, rank: int) -> Tensor:
    return reshape(x, x.shape + (1,) * (rank - x.ndim))


def _totals(rows: Tensor, places: Tensor, count: Size) -> Tensor:
    """`count` rows, each the sum of those whose place it is."""
    return p.ScatterAdd(0, (count, *rows.shape[1:]))(rows, _column(places, rows.ndim))


@deferrable
def slice_update(inputs: TensorLike, start_indices: Any, updates: TensorLike) -> Tensor:
    """`inputs` with `updates` in the block that begins at `start_indices`, which may be tensors."""
    x = as_tensor(inputs)
    block = as_tensor(updates, x.dtype)
    starts, sizes = block_at("slice_update", x, start_indices, block.shape)
    moving = {axis: start for axis, start in enumerate(starts) if isinstance(start, Tensor)}
    place = p.Pad(tuple(0 if axis in moving else start for axis, start in enumerate(starts)), (1,) * x.ndim, x.shape)
    block, inside = place(block), place(ones(sizes, "bool"))
    for axis, start in moving.items():
        sources = (arange(x.shape[axis]) - start) % x.shape[axis]
        block, inside = gather(block, sources, axis), gather(inside, sources, axis)
    return where(inside, block, x)


@deferrable
def scatter_update(
    inputs: TensorLike, indices: TensorLike, updates: TensorLike, reduction: str | None = None
) -> Tensor:
    """`inputs` with `updates` written, or with `reduction="add"` added, at `indices`.

    The last axis of `indices` holds a position along the first axes of `inputs`. The last write to one stays.

    >>> scatter_update([[0, 0], [0, 0]], [[0, 1], [1, 0]], [5, 7]).numpy().tolist()
    [[0, 5], [7, 0]]
    """
    require(reduction in (None, "add"), "scatter_update", "reduction", reduction, "None or 'add'")
    x, indices = as_tensor(inputs), as_tensor(indices)
    if not indices.ndim or not 0 < (depth := int(indices.shape[-1])) <= x.ndim:
        raise ShapeError(f"scatter_update got indices of shape {indices.shape}, but expected (..., 1 to {x.ndim}).")
    places: Any = 0
    for axis, size in enumerate(x.shape[:depth]):
        places = places * size + ravel(checked_indices(indices[..., axis], size, "scatter_update"))
    count, rest, values = product(x.shape[:depth]), x.shape[depth:], as_tensor(updates, x.dtype)
    p.broadcast_shapes("scatter_update", values.shape, indices.shape[:-1] + rest)
    rows = reshape(p.Broadcast(indices.shape[:-1] + rest)(values), (places.shape[0], *rest))
    if reduction:
        return p.ADD(x, reshape(_totals(rows, places, count), x.shape))
    ordered = reductions.sort(places)
    last = ordered != pad(ordered, (0, 1), constant_values=-1)[1:]
    writers = _totals(where(last, reductions.argsort(places) + 1, 0), ordered, count)  # counted from 1; 0 is none
    written = gather(pad(rows, [(1, 0)] + [(0, 0)] * len(rest)), writers, 0)
    return where(_column(reshape(writers > 0, x.shape[:depth]), x.ndim), reshape(written, x.shape), x)


@deferrable
def segment_sum(data: TensorLike, segment_ids: TensorLike, num_segments: Any = None, sorted: bool = False) -> Tensor:
    """For each segment, the sum of the rows with its id. Rows with a negative id are left out.

    Compiled code needs `num_segments`. `sorted` is a hint that changes no result.
    """
    x, ids = as_tensor(data), as_indices(segment_ids, "segment_sum")
    if ids.ndim != 1 or not same_shape(ids.shape, x.shape[:1]):
        raise ShapeError(f"segment_sum got ids of shape {ids.shape}, but expected one for each row of {x.shape}.")
    count = as_size(reductions.max(ids, initial=-1) + 1 if num_segments is None else num_segments)
    check_range(p.RELU(ids), count, "segment_sum got the id", "Raise `num_segments`.")
    return _totals(p.only(_column(ids >= 0, x.ndim), p.cast(x, "int32") if x.dtype == "bool" else x), ids, count)
