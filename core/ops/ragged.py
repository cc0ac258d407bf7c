"""Results whose size depends on data: nonzero elements, runs of given lengths, and the windows of a batch."""

from lamella.core import primitives as p
from lamella.core.convert import TensorLike, as_tensor
from lamella.core.dims import assume_same, product
from lamella.core.dtypes import INTEGERS
from lamella.core.errors import DTypeError, ShapeError, Untraceable, require_count
from lamella.core.graph.graph import Graph
from lamella.core.graph.rewrites import simplify
from lamella.core.graph.symbolic import deferrable
from lamella.core.ops.arithmetic import minimum
from lamella.core.ops.creation import arange
from lamella.core.ops.indexing import gather, pad
from lamella.core.ops.reductions import argsort, cumsum, widened
from lamella.core.ops.shapes import stack
from lamella.core.sparse import SparseTensor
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
    if isinstance(x, SparseTensor):
        if x.values.shape == (0,):
            return (arange(0),) * x.ndim
        places = x.places(range(x.ndim))
        order = argsort(places)
        places = gather(places, order, 0)
        first = places != pad(places, [(1, 0)], constant_values=-1)[:-1]
        owners = cumsum(first) - 1  # repeats add up, and may cancel
        totals = p.ScatterAdd(0, order.shape)(gather(x.values, order, 0), owners)
        rows = gather(x.indices, gather(order, _positions(first & (gather(totals, owners, 0) != 0)), 0), 0)
        return tuple(p.cast(rows[:, axis], "int32") for axis in range(x.ndim))
    flat = _positions(p.cast(x, "bool"))
    return tuple(flat // product(x.shape[axis + 1 :]) % size for axis, size in enumerate(x.shape))


@deferrable
def edge_indices(adjacency: TensorLike) -> tuple[Tensor, ...]:
    """The senders (rows) and the receivers (columns) of the nonzero elements of a square matrix, row by row.

    >>> [x.numpy().tolist() for x in edge_indices([[0, 1, 1], [0, 0, 1], [1, 0, 0]])]
    [[0, 0, 1, 2], [1, 2, 2, 0]]
    """
    x = as_tensor(adjacency)
    if x.ndim != 2 or not assume_same(*x.shape):
        raise ShapeError(f"edge_indices got shape {x.shape}, but expected a square matrix.")
    return coordinates(x)


def runs(who: str, name: str, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For runs of these lengths, end to end: the run of each element; and where each begins, then their total."""
    if lengths.dtype not in INTEGERS and lengths.shape != (0,):
        raise DTypeError(f"{who} got {name}s of dtype {lengths.dtype}, but expected integers.\nCast them to int32.")
    valid = (lengths >= 0) & (lengths <= 2**31 - 1)
    p.check(valid, lengths, lambda n: ValueError(f"{who} got the {name} {n}, but expected at least 0, within int32."))
    lengths = p.only(valid, p.cast(lengths, "int32"))
    return _positions(lengths), pad(cumsum(lengths), [(1, 0)])


@deferrable
def ragged_range(starts: TensorLike, lengths: TensorLike) -> Tensor:
    """`start, start + 1, ...` for each start, as many as its length, end to end.

    >>> ragged_range([2, 10], [3, 2]).numpy()
    array([ 2,  3,  4, 10, 11], dtype=int32)
    """
    first, counts = widened(as_tensor(starts)), as_tensor(lengths)
    if first.ndim != 1 or counts.ndim != 1 or not assume_same(first.shape[0], counts.shape[0]):
        raise ShapeError(f"ragged_range got shapes {first.shape} and {counts.shape}, but expected (N,) and (N,).")
    owners, bounds = runs("ragged_range", "length", counts)
    offsets = p.cast(arange(owners.shape[0]) - gather(bounds, owners, 0), first.dtype)
    return first if first.shape[0] == 0 else p.ADD(gather(first, owners, 0), offsets)


def _windows(who: str, sizes: TensorLike, window: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each window's sequence, its start and its end."""
    require_count(who, "window", window)
    given = as_tensor(sizes)
    if given.ndim != 1 or given.dtype not in INTEGERS:
        raise ShapeError(f"{who} got {given.dtype} sizes of shape {given.shape}, but expected one integer a sequence.")
    owners, bounds = runs(who, "size", given)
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
