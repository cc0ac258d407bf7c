"""Blurring values on a permutohedral lattice."""

from lamella.core import primitives as p
from lamella.core.convert import TensorLike, floating
from lamella.core.dims import same_shape, static
from lamella.core.errors import OutOfRangeError, ShapeError
from lamella.core.graph.symbolic import deferrable
from lamella.core.ops.indexing import as_indices, gather, pad
from lamella.core.ops.loops import scan
from lamella.core.ops.reductions import widened
from lamella.core.ops.shapes import transpose
from lamella.core.tensor import Tensor

__all__ = ["permutohedral_blur"]


@deferrable
def permutohedral_blur(values: TensorLike, neighbors: TensorLike) -> Tensor:
    """For each direction in turn, adds to every point half of each of its two neighbours.

    Args:
        values: `(M + 2, C)`. Point `m` is row `m + 1`; the first and the last row are zeros.
        neighbors: `(M, J, 2)`, for J directions. Each is a point, or -1 or M for none.

    >>> permutohedral_blur([[0], [2], [4], [0]], [[[-1, 1]], [[0, -1]]]).numpy().ravel()
    array([0., 4., 5., 0.], dtype=float32)
    """
    (start,), points = floating(values), as_indices(neighbors, "permutohedral_blur")
    if start.ndim != 2 or points.ndim != 3 or not same_shape(points.shape[::2], (start.shape[0] - 2, 2)):
        raise ShapeError(
            f"permutohedral_blur got shapes {static(start.shape)} and {static(points.shape)}, but expected (M + 2, C) "
            "and (M, J, 2).\nPut a row of zeros before the values, and one after them."
        )
    last = static(points.shape)[0] or "M"
    p.check(
        (points >= -1) & (points <= points.shape[0]),
        points,
        lambda point: OutOfRangeError(
            f"permutohedral_blur got the neighbour {point}, but expected -1 to {last}.\nUse -1 for a missing one."
        ),
    )

    def blur(v: Tensor, rows: Tensor) -> tuple[Tensor, None]:
        return v + pad(0.5 * (gather(v, rows[0], 0) + gather(v, rows[1], 0)), [(1, 1), (0, 0)]), None

    blurred: Tensor = scan(blur, start, transpose(widened(points) + 1, (1, 2, 0)))[0]
    return blurred
