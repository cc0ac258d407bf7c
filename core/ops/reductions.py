"""Functions that combine or order the elements along axes."""

from collections.abc import Callable
from typing import Any

from lamella.core import primitives as p
from lamella.core.compiler.hot import compiled_when_hot
from lamella.core.convert import TensorLike, as_tensor, floating
from lamella.core.dims import assume_nonnegative, product
from lamella.core.dtypes import COMPLEX, HALVES, ITEMSIZE
from lamella.core.errors import require
from lamella.core.graph.symbolic import deferrable
from lamella.core.ops.arithmetic import exp, inexact, isfinite, log, sqrt, square, stop_gradient, where
from lamella.core.ops.shapes import Axes, as_axes, as_axis, as_size, concatenate, expand_dims, ravel, reshape
from lamella.core.precision import in_full_precision
from lamella.core.sparse import SparseTensor, summed
from lamella.core.tensor import Tensor


@compiled_when_hot(1)
def _reduce(x: Tensor, combine: p.Elementwise, axis: Axes, keepdims: bool, initial: TensorLike = None) -> Tensor:
    axes = tuple(sorted(as_axes(axis, x.ndim)))
    if initial is not None and product(x.shape[a] for a in axes) == 0:
        x = p.Broadcast(tuple(1 if a in axes else size for a, size in enumerate(x.shape)))(as_tensor(initial, x.dtype))
    if combine is p.ADD and isinstance(x, SparseTensor):
        result = summed(x, x.values, [axis for axis in range(x.ndim) if axis not in axes])
    else:
        result = p.Reduce(combine, axes)(x)
    result = result if initial is None else combine(result, as_tensor(initial, x.dtype))
    return expand_dims(result, axes) if keepdims else result


def widened(x: Tensor) -> Tensor:
    """Narrow integers and truths as int32, in which they can be added up."""
    return as_tensor(x, "int32") if ITEMSIZE[x.dtype] < 4 and x.dtype not in HALVES else x


@deferrable
def sum(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum over the given axes, or over all. With `keepdims`, they remain with size 1."""
    return _reduce(widened(as_tensor(x)), p.ADD, axis, keepdims)


@deferrable
def prod(x: TensorLike, axis: Axes = None, keepdims: bool = False, dtype: Any = None) -> Tensor:
    """The product along `axis`, by default of all elements."""
    return as_tensor(_reduce(widened(as_tensor(x, dtype)), p.MULTIPLY, axis, keepdims), dtype)


@deferrable
def max(x: TensorLike, axis: Axes = None, keepdims: bool = False, initial: TensorLike = None) -> Tensor:
    """The greatest value. `initial` counts as one more, so that an axis may be empty."""
    return _reduce(as_tensor(x), p.MAXIMUM, axis, keepdims, initial)


@deferrable
def min(x: TensorLike, axis: Axes = None, keepdims: bool = False, initial: TensorLike = None) -> Tensor:
    """The least value. `initial` counts as one more, so that an axis may be empty."""
    return _reduce(as_tensor(x), p.MINIMUM, axis, keepdims, initial)


amax, amin = max, min


@deferrable
def all(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether every element along `axis` is true."""
    return _reduce(as_tensor(x, "bool"), p.AND, axis, keepdims)


@deferrable
def any(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether some element along `axis` is true."""
    return _reduce(as_tensor(x, "bool"), p.OR, axis, keepdims)


@deferrable
@in_full_precision
@compiled_when_hot(2)
def mean(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean along `axis`, by default of all elements."""
    (x,) = inexact(x)
    return p.DIVIDE(sum(x, axis, keepdims), as_tensor(product(x.shape[a] for a in as_axes(axis, x.ndim)), x.dtype))


@deferrable
@in_full_precision
@compiled_when_hot(8)
def var(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean squared distance from the mean."""
    x = as_tensor(x)
    deviation = x - mean(x, axis, keepdims=True)
    return mean(square(abs(deviation) if x.dtype in COMPLEX else deviation), axis, keepdims)


@deferrable
@in_full_precision
def std(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The square root of `var`."""
    return sqrt(var(as_tensor(x), axis, keepdims))


@deferrable
@in_full_precision
@compiled_when_hot(12)
def logsumexp(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without overflow."""
    (x,) = floating(x)
    peak = stop_gradient(max(x, axis, keepdims=True))
    shift = where(isfinite(peak), peak, 0)
    total = log(sum(exp(x - shift), axis, keepdims))
    return p.ADD(total, reshape(shift, total.shape))


@compiled_when_hot(12)
def _position_of(x: TensorLike, extreme: Callable[..., Tensor], axis: int | None, keepdims: bool) -> Tensor:
    x = as_tensor(x)
    if axis is None:
        return reshape(_position_of(ravel(x), extreme, 0, False), (1,) * x.ndim if keepdims else ())
    axis = as_axis(axis, x.ndim)
    positions = reshape(p.Iota(x.shape[axis], "int32")(), (x.shape[axis], *[1] * (x.ndim - axis - 1)))
    return min(where((x == extreme(x, axis, keepdims=True)) | (x != x), positions, 2**31 - 1), axis, keepdims)


@deferrable
def argmax(x: TensorLike, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first greatest value, or of the first NaN."""
    return _position_of(x, max, axis, keepdims)


@deferrable
def argmin(x: TensorLike, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first least value, or of the first NaN."""
    return _position_of(x, min, axis, keepdims)


def _along(x: TensorLike, axis: int | None) -> tuple[Tensor, int]:
    x = as_tensor(x)
    return (ravel(x), 0) if axis is None else (x, as_axis(axis, x.ndim))


@deferrable
def cumsum(x: TensorLike, axis: int | None = None, dtype: str | None = None) -> Tensor:
    """Running totals along `axis`. With none, `x` is flattened."""
    x, axis = _along(x, axis)
    return p.CumulativeSum(axis)(as_tensor(x, dtype) if dtype else widened(x))


@deferrable
def argsort(x: TensorLike, axis: int | None = -1) -> Tensor:
    """The indices that sort `x`, equal values in their first order."""
    x, axis = _along(x, axis)
    return p.Argsort(axis)(x)


@deferrable
def sort(x: TensorLike, axis: int | None = -1) -> Tensor:
    """`x` in rising order along `axis`."""
    x, axis = _along(x, axis)
    return x if x.shape[axis] == 0 else p.Gather(axis)(x, p.Argsort(axis)(x))


@deferrable
def top_k(x: TensorLike, k: Any, sorted: bool = True, is_stable: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` greatest values along the last axis, and their indices. They are always sorted, equal ones by index."""
    (x, axis), k = _along(x, -1), as_size(k)
    size = x.shape[axis]
    require(assume_nonnegative(k) and assume_nonnegative(size - k), "top_k", "k", k, f"0 to {size}, the last size")
    indices = size - 1 - p.slice_axis(p.Argsort(axis)(x[..., ::-1])[..., ::-1], axis, 0, k)
    return p.Gather(axis)(x, indices), indices


@deferrable
def top_kth(x: TensorLike, k: Any, distinct: bool = False) -> Tensor:
    """The `k`-th greatest value along the last axis, which stays with size 1. NaN is the greatest. No gradient.

    With `distinct`, equal values count once, and the result is 0 where there are fewer than `k`.

    >>> [top_kth([5, 3, 5, 1], 2, distinct).item() for distinct in (False, True)]
    [5, 3]
    """
    (x, axis), k = _along(stop_gradient(x), -1), as_size(k)
    size = x.shape[axis]
    require(
        assume_nonnegative(k - 1) and assume_nonnegative(size - k), "top_kth", "k", k, f"1 to {size}, the last size"
    )
    ordered = sort(x)[..., ::-1]
    if not distinct:
        return p.slice_axis(ordered, axis, k - 1, 1)
    before, after = ordered[..., :-1], ordered[..., 1:]
    new = concatenate([p.Broadcast((*x.shape[:-1], 1))(as_tensor(True)), (before != after) & (after == after)], -1)
    return p.cast(sum(p.only(new & (cumsum(new, -1) == k), ordered), -1, keepdims=True), x.dtype)
