"""Geometry: integrals over the unit simplex, and the order of boxes around the origin."""

from typing import Any

from lamella.core import primitives as p
from lamella.core.convert import TensorLike, as_tensor, floating
from lamella.core.dims import same_shape
from lamella.core.errors import NonFiniteError, ShapeError
from lamella.core.graph.symbolic import deferrable
from lamella.core.ops import reductions
from lamella.core.ops.arithmetic import cast, divide_no_nan, exp, isfinite, log, maximum, sqrt, where
from lamella.core.ops.creation import arange
from lamella.core.ops.indexing import gather
from lamella.core.ops.shapes import reshape
from lamella.core.tensor import Tensor


@deferrable
def simplex_integral(c: TensorLike) -> Tensor:
    """The integral of a polynomial over `x >= 0, sum(x) <= 1`. `c[a1, ..., ad]` multiplies `x1**a1 * ... * xd**ad`.

    >>> float(simplex_integral([1.0, 2.0]))
    2.0
    """
    (c,) = floating(c)
    # Factorials are kept as logarithms: 35! overflows float32, and 171! float64.
    log_factorials = reductions.cumsum(log(maximum(arange(sum(c.shape) + 1, dtype="float64"), 1)))
    powers = [reshape(arange(size), (size, *[1] * (c.ndim - axis - 1))) for axis, size in enumerate(c.shape)]
    above: Any = sum(gather(log_factorials, power, 0) for power in powers)
    below = gather(log_factorials, sum(powers, as_tensor(c.ndim)), 0)
    return cast(reductions.sum(c * exp(above - below)), c.dtype)


def _direction(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The unit vector, or zeros. Scaling first makes it the same to the bit for all points on one ray."""
    longest = maximum(abs(x), abs(y))
    x, y = divide_no_nan(x, longest), divide_no_nan(y, longest)
    length = sqrt(x * x + y * y)
    return divide_no_nan(x, length), divide_no_nan(y, length)


@deferrable
def reorder_indices_by_phi(anchor: TensorLike, bboxes: TensorLike) -> Tensor:
    """The order in which a ray from the origin, turning from `anchor = (x, y)` towards -y, meets the boxes' centres.

    `bboxes` is `(N, 4)`: ymin, xmin, ymax, xmax. Boxes on one ray keep their order.

    >>> reorder_indices_by_phi([1, 0], [[0, 0, 2, 2], [-2, 0, 0, 2], [-1, 1, 1, 3]]).numpy()
    array([2, 1, 0], dtype=int32)
    """
    who, start, boxes = "reorder_indices_by_phi", as_tensor(anchor, "float64"), as_tensor(bboxes, "float64")
    boxes = reshape(boxes, (0, 4)) if boxes.shape == (0,) else boxes
    if not (same_shape(start.shape, (2,)) and same_shape(boxes.shape[1:], (4,))):
        raise ShapeError(f"{who} got shapes {start.shape} and {boxes.shape}, but expected (2,) and (N, 4).")
    for given in start, boxes:
        p.check(isfinite(given), given, lambda x: NonFiniteError(f"{who} got {x}, but expected finite coordinates."))
    x, y = (boxes[:, 1] + boxes[:, 3]) / 2, (boxes[:, 0] + boxes[:, 2]) / 2
    (ax, ay), (mx, my) = _direction(start[0], start[1]), _direction(x, y)
    cosine = ax * mx + ay * my
    return reductions.argsort(where(start[0] * y > start[1] * x, 1 + cosine, -1 - cosine))
