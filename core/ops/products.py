"""Matrix products."""

from typing import Any

from lamella.core import primitives as p
from lamella.core.convert import TensorLike, as_tensor, promoted
from lamella.core.errors import ShapeError, require
from lamella.core.graph.symbolic import deferrable
from lamella.core.ops.shapes import as_axes, moveaxis, ravel
from lamella.core.sparse import SparseTensor, sparse_product
from lamella.core.tensor import Tensor


def _factors(x1: TensorLike, x2: TensorLike) -> list[Tensor]:
    return [p.cast(x, "int32") if x.dtype == "bool" else x for x in promoted(x1, x2)]


@deferrable
def matmul(x1: TensorLike, x2: TensorLike) -> Tensor:
    """The matrix product over the last two axes. The others broadcast. int8 widens to int32."""
    a, b = (as_tensor(x, "int32") if x.dtype == "int8" else x for x in _factors(x1, x2))
    if not (a.ndim and b.ndim):
        raise ShapeError(f"matmul got shapes {a.shape} and {b.shape}, but expected no scalar.\nUse `*` to scale.")
    if isinstance(a, SparseTensor) and b.ndim <= 2:
        return sparse_product(a, b)
    if isinstance(b, SparseTensor) and a.ndim <= 2 and b.ndim <= 2:
        return sparse_product(b.T, a.T).T  # type: ignore[no-any-return]
    if b.ndim <= 2 or a.ndim == 1:
        return dot(a, b)
    batch = p.broadcast_shapes("matmul", a.shape[:-2], b.shape[:-2])
    return p.Contract(len(batch), 1)(*(p.Broadcast(batch + x.shape[-2:])(x) for x in (a, b)))


@deferrable
def tensordot(x1: TensorLike, x2: TensorLike, axes: Any = 2) -> Tensor:
    """Sums products over the last `axes` of `x1` and the first of `x2`, or over a pair of axis lists."""
    a, b = _factors(x1, x2)
    left, right = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    left, right = as_axes(left, a.ndim), as_axes(right, b.ndim)
    require(len(left) == len(right), "tensordot", "axes", axes, "as many axes on each side")
    if left != tuple(range(a.ndim - len(left), a.ndim)) or right != tuple(range(len(right))):
        a, b = moveaxis(a, left, range(-len(left), 0)), moveaxis(b, right, range(len(right)))
    return p.Contract(0, len(left))(a, b)


@deferrable
def dot(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Sums products over the last axis of `x1` and the last but one of `x2`."""
    a, b = _factors(x1, x2)
    return tensordot(a, b, (-1, max(b.ndim - 2, 0)) if a.ndim and b.ndim else 0)


@deferrable
def outer(x1: TensorLike, x2: TensorLike) -> Tensor:
    """The matrix of `x1[i] * x2[j]`, with both flattened first."""
    a, b = _factors(x1, x2)
    return tensordot(ravel(a), ravel(b), 0)
