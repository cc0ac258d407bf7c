"""Results whose size depends on data: nonzero elements, and the windows that start at each frame of a batch."""

from typing import Any

from lamella.core import primitives as p
from lamella.core.convert import TensorLike, as_tensor
from lamella.core.dims import product
from lamella.core.dtypes import INTEGERS
from lamella.core.errors import ShapeError, Untraceable, require
from lamella.core.graph.graph import Graph
from lamella.core.graph.rewrites import simplify
from lamella.core.graph.symbolic import deferrable
from lamella.core.ops.arithmetic import minimum
from lamella.core.ops.creation import arange
from lamella.core.ops.indexing import gather, pad
from lamella.core.ops.reductions import cumsum
from lamella.core.ops.shapes import stack
from lamella.core.state import current
from lamella.core.tensor import Tensor


def _positions(times: Tensor) -> Tensor:
    """Tensors that are computed in the same way share the symbol for the size of the result."""
    if not (trace := current.trace) or times.array is not None:
        return p.Positions("")(times)
    if trace.in_loop:
        raise Untraceable("it makes a tensor whose size depends on data inside a loop or a branch")
    leaves = [x for x in Graph([], [times]).operations if x.op is None]
    positions = p.Positions(trace.count("found", (repr(simplify(Graph(leaves, [times]))), *leaves)))(times)
    trace.checks.append(positions)
    return positions


@deferrable
def flatnonzero(x: TensorLike) -> Tensor:
    """The positions, in the flattened `x`, of its nonzero elements. Compiled, their number is a run-time size."""
    return _positions(as_tensor(x, "bool"))


def coordinates(x: Tensor) -> tuple[Tensor, ...]:
    """For each axis, the indices of the nonzero elements."""
    flat = _positions(p.cast(x, "bool"))
    return tuple(flat // product(x.shape[axis + 1 :]) % size for axis, size in enumerate(x.shape))


def check_window(who: object, window: Any) -> None:
    require(hasattr(window, "__index__") and window > 0, who, "window", window, "a positive integer")


def _windows(who: str, sizes: TensorLike, window: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each window's sequence, its start and its end."""
    check_window(who, window)
    given = as_tensor(sizes)
    if given.ndim != 1 or given.dtype not in INTEGERS:
        raise ShapeError(f"{who} got {given.dtype} sizes of shape {given.shape}, but expected one integer a sequence.")
    p.check(given >= 0, given, lambda size: ValueError(f"{who} got the size {size}, but expected at least 0."))
    lengths = p.RELU(p.cast(given, "int32"))
    owners = _positions(lengths)
    bounds = pad(cumsum(lengths), [(1, 0)])  # the first row of each sequence, then the number of rows
    rows, first = arange(owners.shape[0]), gather(bounds, owners, 0)
    return owners, rows - first, minimum(rows + int(window), gather(bounds, owners + 1, 0)) - first


@deferrable
def batch_sizes_after_windowing(sizes: TensorLike, window: int) -> Tensor:
    """For sequences of these sizes, the frames in each row that `SegmentInput` makes: `min(window, size - t)`.

    >>> batch_sizes_after_windowing([4, 2], 3).numpy()
    array([3, 3, 2, 1, 2, 1], dtype=int32)
    """
    _, start, end = _windows("batch_sizes_after_windowing", sizes, window)
    return p.SUBTRACT(end, start)


@deferrable
def batch_indices_after_windowing(sizes: TensorLike, window: int) -> Tensor:
    """For sequences of these sizes, the `(sequence, start, end)` of each row that `SegmentInput` makes.

    >>> batch_indices_after_windowing([3, 1], 2).numpy().tolist()
    [[0, 0, 2], [0, 1, 3], [0, 2, 3], [1, 0, 1]]
    """
    return stack(_windows("batch_indices_after_windowing", sizes, window), -1)
