"""Lengths of vectors and matrices."""

import math
from typing import Any

from lamella.core import dtypes
from lamella.core import primitives as p
from lamella.core.convert import TensorLike
from lamella.core.errors import require
from lamella.core.graph.symbolic import deferrable
from lamella.core.ops import reductions
from lamella.core.ops.arithmetic import divide, inexact, maximum, power, sqrt, where
from lamella.core.ops.shapes import Axes, as_axes, ravel, squeeze
from lamella.core.precision import in_full_precision
from lamella.core.tensor import Tensor


def _vector_norm(x: Tensor, order: float, axes: Axes) -> Tensor:
    if abs(order) == math.inf:
        return (reductions.max if order > 0 else reductions.min)(abs(x), axes, True)
    if order in (0, 1):
        return reductions.sum(abs(x) if order else p.cast(x != 0, x.dtype), axes, True)
    total = reductions.sum(x * x if order == 2 else abs(x) ** order, axes, True)
    safe = where(total == 0, 1, total)  # the root's slope at 0 is infinite
    return p.only(total != 0, sqrt(safe) if order == 2 else power(safe, 1 / order))


@deferrable
@in_full_precision
def norm(x: TensorLike, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The `ord`-norm of vectors along one axis, or of matrices along two. The gradient at 0 is 0."""
    (x,) = inexact(x)
    x = abs(x) if x.dtype in dtypes.COMPLEX else x
    axes = as_axes(axis, x.ndim)
    if ord is None or (ord == "fro" and len(axes) == 2):
        result = _vector_norm(x, 2, axes)
    elif len(axes) == 1 and not isinstance(ord, str):
        result = _vector_norm(x, ord, axes)
    else:
        valid = len(axes) == 2 and ord in (1, -1, math.inf, -math.inf)
        require(valid, "norm", "ord", ord, f"a number for one axis, or 'fro', ±1 or ±inf for two; it has {len(axes)}")
        summed, compared = axes if abs(ord) == 1 else axes[::-1]
        result = _vector_norm(_vector_norm(x, 1, summed), ord * math.inf, compared)
    return result if keepdims else squeeze(result, axes)


@deferrable
@in_full_precision
def normalize(x: TensorLike, axis: Axes = -1, order: int = 2, epsilon: float | None = None) -> Tensor:
    """`x` over its norm along `axis`, or over `epsilon` where that is greater."""
    require(isinstance(order, int) and order >= 1, "normalize", "order", order, "a positive integer")
    (x,) = inexact(x)
    x = x if x.ndim else ravel(x)
    length = norm(x, None if order == 2 else order, axis, keepdims=True)
    return divide(x, maximum(length, dtypes.epsilon() if epsilon is None else epsilon))
