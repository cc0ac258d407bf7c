"""The greatest or the mean of each window, and of the elements that a mask keeps."""

from collections.abc import Callable, Sequence
from typing import Any

from lamella.core import primitives as p
from lamella.core.compiler.hot import compiled_when_hot
from lamella.core.convert import TensorLike, as_tensor, floating
from lamella.core.dims import assume_nonnegative, product, same_shape, static
from lamella.core.dtypes import limits
from lamella.core.errors import ShapeError
from lamella.core.graph.autodiff import custom_gradient
from lamella.core.graph.symbolic import deferrable
from lamella.core.ops import reductions
from lamella.core.ops.arithmetic import divide_no_nan, isnan, where
from lamella.core.ops.convolution import PerAxis, from_channels_last, is_same, per_axis, same_padding, spatial_input
from lamella.core.ops.creation import arange, ones
from lamella.core.ops.indexing import gather, pad
from lamella.core.ops.shapes import expand_dims, reshape
from lamella.core.precision import full_precision, in_full_precision
from lamella.core.tensor import Tensor


def _windows(x: Tensor, axis: int, size: int, stride: int) -> Tensor:
    """Replaces an axis by two: the windows, and the elements of each."""
    if not assume_nonnegative(x.shape[axis] - size):
        raise ShapeError(
            f"Pooling got {x.shape[axis]} elements on spatial axis {axis - 1}, but expected at least one window of "
            f"{size}.\nUse padding='same', a smaller pool_size or a larger input."
        )
    count = (x.shape[axis] - size) // stride + 1
    if size == stride:
        return reshape(p.slice_axis(x, axis, 0, count * size), (*x.shape[:axis], count, size, *x.shape[axis + 1 :]))
    return gather(x, arange(count)[:, None] * stride + arange(size), axis)


def _pool(
    reduce: Callable[..., Tensor], x: Tensor, window: Sequence[int], steps: Sequence[int], same: bool, fill: Any
) -> Tensor:
    if same:
        widths = [(0, 0), *map(same_padding, x.shape[1:-1], [size - 1 for size in window], steps), (0, 0)]
        x = pad(x, widths, constant_values=fill) if any(pair != (0, 0) for pair in widths) else x
    # Windows that overlap are reduced one axis at a time. The last goes first, so ties resolve in reading order.
    axes = range(1, x.ndim - 1)
    for together in [list(axes)] if window == steps else [[axis] for axis in reversed(axes)]:
        for axis in reversed(together):
            x = _windows(x, axis, window[axis - 1], steps[axis - 1])
        x = reduce(x, [axis + added for added, axis in enumerate(together, 1)])
    return x


def _first_greatest(x: Tensor, axes: Sequence[int]) -> Tensor:
    """`max`, but of equal elements only the first gets the gradient."""

    def greatest(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        def rule(upstream: Tensor) -> Tensor:
            shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
            order = reshape(arange(product(shape)), shape)
            winners = where((x == expand_dims(peak, axes)) | isnan(x), order, product(shape))
            return where(order == reductions.min(winners, axes, keepdims=True), expand_dims(upstream, axes), 0)

        peak = reductions.max(x, axes)
        return peak, rule

    return custom_gradient(greatest)(x)


def _geometry(who: str, x: Tensor, pool_size: PerAxis, strides: PerAxis | None) -> list[tuple[int, ...]]:
    window = per_axis(who, "pool_size", pool_size, x.ndim - 2)
    return [window, window if strides is None else per_axis(who, "strides", strides, x.ndim - 2)]


@deferrable
@compiled_when_hot(8)
def max_pool(
    inputs: TensorLike,
    pool_size: PerAxis,
    strides: PerAxis | None = None,
    padding: str = "valid",
    data_format: str | None = None,
) -> Tensor:
    """The greatest element of each window of `(batch, *space, channels)`. NaN wins.

    Windows lie side by side unless `strides` is given. The gradient goes to the first greatest element.
    """
    x = spatial_input("max_pool", as_tensor(inputs), data_format)
    window, steps = _geometry("max_pool", x, pool_size, strides)
    y = _pool(_first_greatest, x, window, steps, is_same("max_pool", padding), limits(x.dtype)[0])
    return from_channels_last(y, data_format)


@deferrable
@compiled_when_hot(8)
def average_pool(
    inputs: TensorLike,
    pool_size: PerAxis,
    strides: PerAxis | None = None,
    padding: str = "valid",
    data_format: str | None = None,
) -> Tensor:
    """The mean of each window of `(batch, *space, channels)`. Padding does not count."""
    (given,) = floating(inputs)
    x = spatial_input("average_pool", full_precision(given), data_format)
    (window, steps), same = _geometry("average_pool", x, pool_size, strides), is_same("average_pool", padding)

    def total(x: Tensor) -> Tensor:
        return _pool(reductions.sum, x, window, steps, same, None)

    count = total(ones((1, *x.shape[1:-1], 1), x.dtype)) if same else product(window)
    return from_channels_last(as_tensor(total(x) / count, given.dtype), data_format)


def align_mask(mask: TensorLike, x: Tensor) -> Tensor:
    """A mask of the leading axes of `x`, with axes added so that it broadcasts."""
    mask = as_tensor(mask, "bool")
    if not same_shape(mask.shape, x.shape[: mask.ndim]):
        raise ShapeError(
            f"Got a mask of shape {static(mask.shape)}, but expected the leading axes of {static(x.shape)}.\n"
            "Give one flag for each position, such as (batch, time)."
        )
    return reshape(mask, (*mask.shape, *[1] * (x.ndim - mask.ndim)))


@in_full_precision
def masked_mean(x: Tensor, mask: Tensor | None, axes: Sequence[int]) -> Tensor:
    """The mean of what an aligned mask keeps, or 0 if it keeps nothing. The axes remain, with size 1."""
    if mask is None:
        return divide_no_nan(
            reductions.sum(floating(x)[0], axes, keepdims=True), product(x.shape[axis] for axis in axes)
        )
    total = reductions.sum(where(mask, floating(x)[0], 0), axes, keepdims=True)
    each = product(x.shape[axis] for axis in axes if mask.shape[axis] == 1)  # the elements under one flag
    return divide_no_nan(total, reductions.sum(p.cast(mask, total.dtype), axes, keepdims=True) * each)


def masked_max(x: Tensor, mask: Tensor | None, axes: Sequence[int]) -> Tensor:
    """The greatest of what an aligned mask keeps, or 0 if it keeps nothing. The axes remain, with size 1."""
    peak = reductions.max(x if mask is None else where(mask, x, limits(x.dtype)[0]), axes, keepdims=True)
    return peak if mask is None else where(reductions.any(mask, axes, keepdims=True), peak, 0)
