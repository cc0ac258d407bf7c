"""Convolutions in any rank. Each works with the channels last, and moves them there if they come first."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from lamella.core import primitives as p
from lamella.core.compiler.hot import compiled_when_hot
from lamella.core.convert import TensorLike, floating
from lamella.core.dims import Dim, Size, same, static
from lamella.core.errors import ShapeError, require
from lamella.core.graph.symbolic import deferrable
from lamella.core.ops.shapes import moveaxis, reshape
from lamella.core.tensor import Tensor

PerAxis: TypeAlias = int | Sequence[int]
"""One number for each spatial axis, or one for them all."""


def per_axis(who: object, name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0 else (value,) * rank
    valid = len(values) == rank and all(hasattr(n, "__index__") and n >= least for n in values)
    require(valid, who, name, value, f"an integer of at least {least}, or a tuple of {rank}")
    return tuple(map(int, values))


def as_data_format(who: object, data_format: str | None) -> str:
    formats = "channels_last", "channels_first"
    require(data_format is None or data_format in formats, who, "data_format", data_format, f"one of {formats}")
    return data_format or formats[0]


def to_channels_last(x: Tensor, data_format: str | None) -> Tensor:
    return moveaxis(x, 1, -1) if data_format == "channels_first" else x


def from_channels_last(x: Tensor, data_format: str | None) -> Tensor:
    return moveaxis(x, -1, 1) if data_format == "channels_first" else x


def is_same(who: str, padding: str) -> bool:
    require(str(padding).lower() in ("valid", "same"), who, "padding", padding, "'valid' or 'same'")
    return padding.lower() == "same"


def spatial_input(who: str, x: Tensor, data_format: str | None) -> Tensor:
    """`x` as `(batch, *space, channels)`."""
    if x.ndim < 3:
        raise ShapeError(
            f"{who} got an input of shape {static(x.shape)}, but expected axes for the batch, space and channels.\n"
            "For one channel, pass `x[..., None]`."
        )
    return to_channels_last(x, as_data_format(who, data_format))


def same_padding(size: Size, reach: Size, stride: int) -> tuple[Size, Size]:
    """What to add around an axis to fit `ceil(size / stride)` windows that extend `reach` past their start."""
    total = reach - (size - 1) % stride
    if not isinstance(total, Dim):
        return max(total, 0) // 2, (max(total, 0) + 1) // 2
    # Symbols have no `max`, but the quotient is 0 where the total is negative. Spare padding at the end is not read.
    before = 0 if reach < 2 else (total * ((total + stride) // stride) if reach < stride else total) // 2
    return before, reach - before


def _operands(who: str, inputs: TensorLike, kernel: TensorLike, data_format: str | None) -> list[Tensor]:
    x, kernel = floating(inputs, kernel)
    require(0 not in kernel.shape, who, "kernel.shape", kernel.shape, "no empty axis")
    if x.ndim != kernel.ndim:
        raise ShapeError(
            f"{who} got an input of shape {static(x.shape)} and a kernel of {kernel.shape}, but expected equal "
            "ranks.\nGive the kernel one axis for each spatial axis, and two for channels."
        )
    return [spatial_input(who, x, data_format), kernel]


def _check_channels(who: str, fits: object, x: Tensor, kernel: Tensor, layout: str) -> None:
    if not fits:
        raise ShapeError(
            f"{who} got {x.shape[-1]} channels and a kernel of shape {kernel.shape}, but expected a kernel of "
            f"(*window, {layout}).\nChange the kernel, or check `data_format`."
        )


@deferrable
@compiled_when_hot(16, operands=2)
def conv(
    inputs: TensorLike,
    kernel: TensorLike,
    strides: PerAxis = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: PerAxis = 1,
) -> Tensor:
    """Convolves `(batch, *space, channels)` with `(*window, channels / groups, filters)`, which is not mirrored."""
    x, kernel = _operands("conv", inputs, kernel, data_format)
    *window, channels, filters = kernel.shape
    steps = per_axis("conv", "strides", strides, len(window))
    gaps = per_axis("conv", "dilation_rate", dilation_rate, len(window))
    groups = int(x.shape[-1]) // channels
    fits = groups and groups * channels == x.shape[-1] and filters % groups == 0
    _check_channels("conv", fits, x, kernel, "channels / groups, a multiple of groups")
    reach = [(size - 1) * gap for size, gap in zip(window, gaps, strict=True)]
    border = zip(*map(same_padding, x.shape[1:-1], reach, steps), strict=True) if is_same("conv", padding) else ()
    grouped = moveaxis(reshape(kernel, (*window, channels, groups, filters // groups)), -2, -3)
    y = p.Convolve(steps, gaps, *border)(reshape(x, (*x.shape[:-1], groups, channels)), grouped)
    return from_channels_last(reshape(y, (*y.shape[:-2], filters)), data_format)


@deferrable
def depthwise_conv(
    inputs: TensorLike,
    kernel: TensorLike,
    strides: PerAxis = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: PerAxis = 1,
) -> Tensor:
    """Convolves each channel alone with `(*window, channels, multiplier)`, to give `channels * multiplier`."""
    x, kernel = _operands("depthwise_conv", inputs, kernel, data_format)
    *window, channels, multiplier = kernel.shape
    _check_channels("depthwise_conv", same(x.shape[-1], channels), x, kernel, "channels, multiplier")
    y = conv(x, reshape(kernel, (*window, 1, channels * multiplier)), strides, padding, None, dilation_rate)
    return from_channels_last(y, data_format)


@deferrable
def separable_conv(
    inputs: TensorLike,
    depthwise_kernel: TensorLike,
    pointwise_kernel: TensorLike,
    strides: PerAxis = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: PerAxis = 1,
) -> Tensor:
    """`depthwise_conv`, then `conv` with a kernel of `(1, ..., 1, channels * multiplier, filters)`."""
    y = depthwise_conv(inputs, depthwise_kernel, strides, padding, data_format, dilation_rate)
    return conv(y, pointwise_kernel, data_format=data_format)


def as_output_padding(who: object, value: Any, strides: tuple[int, ...]) -> tuple[int, ...]:
    extras = per_axis(who, "output_padding", value, len(strides), least=0)
    require(all(map(int.__lt__, extras, strides)), who, "output_padding", value, f"less than the strides, {strides}")
    return extras


def _transposed_axis(size: Size, span: int, stride: int, extra: int | None, same: bool) -> tuple[Size, int]:
    """The output's size, and how much is cut from its start, for a kernel that covers `span` elements."""
    if not same:
        return (size - 1) * stride + (max(span, stride) if extra is None else span + extra), 0
    last = stride if extra is None else span % 2 + extra
    return (size - 1) * stride + last, max((span - last) // 2, 0)


@deferrable
@compiled_when_hot(32, operands=2)
def conv_transpose(
    inputs: TensorLike,
    kernel: TensorLike,
    strides: PerAxis = 1,
    padding: str = "valid",
    output_padding: PerAxis | None = None,
    data_format: str | None = None,
    dilation_rate: PerAxis = 1,
) -> Tensor:
    """The gradient of `conv` for its input: `strides` enlarge space. The kernel is `(*window, filters, channels)`.

    Several sizes convolve to the same one, and `output_padding` picks among them.
    """
    who = "conv_transpose"
    x, kernel = _operands(who, inputs, kernel, data_format)
    _check_channels(who, same(x.shape[-1], kernel.shape[-1]), x, kernel, "filters, channels")
    rank = x.ndim - 2
    steps, gaps = per_axis(who, "strides", strides, rank), per_axis(who, "dilation_rate", dilation_rate, rank)
    extras = [None] * rank if output_padding is None else as_output_padding(who, output_padding, steps)
    spans = [(int(size) - 1) * gap + 1 for size, gap in zip(kernel.shape, gaps, strict=False)]
    space, cuts = zip(
        *map(_transposed_axis, x.shape[1:-1], spans, steps, extras, [is_same(who, padding)] * rank), strict=True
    )
    y = p.Convolve(steps, gaps, cuts).transposed(x[..., None, :], kernel[..., None, :, :], space)
    return from_channels_last(reshape(y, (*y.shape[:-2], y.shape[-1])), data_format)
