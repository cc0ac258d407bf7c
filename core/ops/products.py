"""Matrix products and convolution."""

from collections.abc import Sequence
from typing import Any

from lamella.core import primitives as p
from lamella.core.convert import TensorLike, floating, promoted
from lamella.core.dims import Size
from lamella.core.errors import ShapeError, require
from lamella.core.graph.symbolic import deferrable
from lamella.core.ops.indexing import pad
from lamella.core.ops.shapes import as_axes, moveaxis, ravel, reshape
from lamella.core.tensor import Tensor


def _factors(x1: TensorLike, x2: TensorLike) -> list[Tensor]:
    return [p.cast(x, "int32") if x.dtype == "bool" else x for x in promoted(x1, x2)]


@deferrable
def matmul(x1: TensorLike, x2: TensorLike) -> Tensor:
    """The matrix product over the last two axes. The others broadcast."""
    a, b = _factors(x1, x2)
    if not (a.ndim and b.ndim):
        raise ShapeError(f"matmul got shapes {a.shape} and {b.shape}, but expected no scalar.\nUse `*` to scale.")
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
    a, b = _factors(x1, x2)
    return tensordot(ravel(a), ravel(b), 0)


def _per_axis(name: str, value: int | Sequence[int], rank: int) -> tuple[int, ...]:
    values = (value,) * rank if isinstance(value, int) else tuple(value)
    require(len(values) == rank and min(values) > 0, "conv", name, value, f"a positive integer, or {rank} of them")
    return values


def _same_padding(size: Size, reach: Size, stride: int) -> tuple[Size, Size]:
    total = reach if stride == 1 else max((size - 1) // stride * stride + reach + 1 - size, 0)
    return total // 2, total - total // 2


@deferrable
def conv(
    inputs: TensorLike,
    kernel: TensorLike,
    strides: int | Sequence[int] = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: int | Sequence[int] = 1,
) -> Tensor:
    """Convolves `(batch, *space, channels)` with `(*window, channels / groups, filters)`, in any rank."""
    x, kernel = floating(inputs, kernel)
    require(padding in ("valid", "same"), "conv", "padding", padding, "'valid' or 'same'")
    require(
        data_format in (None, "channels_last", "channels_first"),
        "conv",
        "data_format",
        data_format,
        "'channels_last' or 'channels_first'",
    )
    if x.ndim != kernel.ndim or x.ndim < 3:
        raise ShapeError(f"conv got shapes {x.shape} and {kernel.shape}, but expected equal ranks of at least 3.")
    if data_format == "channels_first":
        return moveaxis(conv(moveaxis(x, 1, -1), kernel, strides, padding, None, dilation_rate), -1, 1)

    *window, channels, filters = kernel.shape
    steps, gaps = _per_axis("strides", strides, len(window)), _per_axis("dilation_rate", dilation_rate, len(window))
    groups = int(x.shape[-1]) // channels
    if not groups or groups * channels != x.shape[-1] or filters % groups:
        raise ShapeError(f"conv got {x.shape[-1]} channels, which a kernel of shape {kernel.shape} does not divide.")
    if padding == "same":
        reach = [(size - 1) * gap for size, gap in zip(window, gaps, strict=True)]
        x = pad(x, [(0, 0), *map(_same_padding, x.shape[1:-1], reach, steps), (0, 0)])
    grouped = moveaxis(reshape(kernel, (*window, channels, groups, filters // groups)), -2, -3)
    y = p.Convolve(steps, gaps)(reshape(x, (*x.shape[:-1], groups, channels)), grouped)
    return reshape(y, (*y.shape[:-2], filters))
