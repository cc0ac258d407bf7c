"""Resampling images, `(height, width, channels)` with or without a batch axis. Each op is a weighted gather."""

import itertools
import math
from collections.abc import Callable
from typing import Any

from lamella.core import ops
from lamella.core import primitives as p
from lamella.core.compiler.hot import compiled_when_hot
from lamella.core.convert import TensorLike, as_tensor, floating
from lamella.core.dims import Dim, Size, assume_nonnegative, product, same, static
from lamella.core.dtypes import is_float, limits
from lamella.core.errors import ShapeError, require
from lamella.core.graph.symbolic import deferrable
from lamella.core.precision import full_precision
from lamella.core.tensor import Tensor

KERNELS: dict[str, tuple[int, Any]] = {
    "nearest": (0, None),
    "bilinear": (1, lambda d: 1 - d),
    "bicubic": (2, lambda d: ops.where(d < 1, (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2)),
}
"""How far each interpolation reaches, and the weight of a pixel at a distance within that."""

FILLS: dict[str, Callable[[Any, Any], Any]] = {
    "constant": lambda i, n: i,
    "nearest": lambda i, n: ops.clip(i, 0, n - 1),
    "wrap": lambda i, n: i % n,
    "reflect": lambda i, n: ops.minimum(i % (2 * n), (-1 - i) % (2 * n)),
    "mirror": lambda i, n: ops.minimum(i % ops.maximum(2 * n - 2, 1), -i % ops.maximum(2 * n - 2, 1)),
}
"""The pixel that stands in for position `i`, which may lie outside an axis of `n`."""


def as_batch(
    who: object, images: TensorLike, data_format: str | None, rank: int = 2
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The images as `(batch, *space, channels)`, and a function that gives a result the layout they came in."""
    if isinstance(images, dict):
        raise ShapeError(f"{who} got a dict, but expected one tensor.\nPass the images alone.")
    x, data_format = as_tensor(images), ops.as_data_format(who, data_format)
    if x.ndim not in (rank + 1, rank + 2):
        raise ShapeError(
            f"{who} got images of shape {static(x.shape)}, but expected {rank} spatial axes and one for channels, "
            "with or without a batch axis.\nFor one channel, pass `x[..., None]`."
        )
    single = x.ndim == rank + 1

    def restore(y: Tensor) -> Tensor:
        y = ops.from_channels_last(y, data_format)
        return y[0] if single else y

    return ops.to_channels_last(x[None] if single else x, data_format), restore


def _in_type(y: Tensor, dtype: str) -> Tensor:
    """Integer pixels are rounded, and do not wrap around."""
    if y.dtype != dtype and not is_float(dtype):
        y = ops.clip(ops.round(ops.cast(y, "float64")), *((0, 1) if dtype == "bool" else limits(dtype)))
    return ops.cast(y, dtype)


def check_resizing(who: object, interpolation: str, crop: bool, pad: bool, fill_mode: str) -> None:
    require(interpolation in KERNELS, who, "interpolation", interpolation, f"one of {tuple(KERNELS)}")
    require(fill_mode == "constant", who, "fill_mode", fill_mode, "'constant'")
    require(not (crop and pad), who, "pad_to_aspect_ratio", pad, "it or crop_to_aspect_ratio, not both")


def check_warping(who: object, interpolation: str, fill_mode: str) -> None:
    require(interpolation in ("nearest", "bilinear"), who, "interpolation", interpolation, "'nearest' or 'bilinear'")
    require(fill_mode in FILLS, who, "fill_mode", fill_mode, f"one of {tuple(FILLS)}")


def centre(x: Tensor, height: Size, width: Size) -> Tensor:
    """The middle of each image of a batch."""
    return ops.slice(x, (0, (x.shape[1] - height) // 2, (x.shape[2] - width) // 2, 0), (-1, height, width, -1))


def _resample(x: Tensor, axis: int, size: Size, interpolation: str, antialias: bool) -> Tensor:
    count, (reach, kernel) = x.shape[axis], KERNELS[interpolation]
    if count == size:
        return x
    at = (ops.arange(size, dtype="float64") + 0.5) * count / size  # pixel `i` covers from `i` to `i + 1`
    if kernel is None:
        return ops.gather(x, ops.cast(at, "int32"), axis)
    stretch = max(int(count) / int(size), 1) if antialias else 1
    half = math.ceil(reach * stretch)
    taps = ops.floor(at - 0.5)[:, None] + ops.arange(1 - half, 1 + half, dtype="float64")
    distance = ops.abs(taps + 0.5 - at[:, None]) / stretch
    weights = ops.where((distance < reach) & (taps >= 0) & (taps < count), kernel(distance), 0)
    (x,) = floating(x)
    weights = ops.cast(weights / ops.sum(weights, 1, keepdims=True), x.dtype)
    pixels = ops.gather(x, ops.cast(taps, "int32"), axis)
    return ops.sum(pixels * ops.reshape(weights, (*weights.shape, *[1] * (3 - axis))), axis + 1)


@compiled_when_hot(128)
def _resized(x: Tensor, height: Size, width: Size, interpolation: str, antialias: bool) -> Tensor:
    return _in_type(
        _resample(_resample(x, 1, height, interpolation, antialias), 2, width, interpolation, antialias), x.dtype
    )


@deferrable
def resize(
    images: TensorLike,
    size: Any,
    interpolation: str = "bilinear",
    antialias: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_mode: str = "constant",
    fill_value: float = 0.0,
    data_format: str | None = None,
) -> Tensor:
    """The images at `size`, which is `(height, width)`, in their own type.

    >>> resize([[[0.0], [4.0]]], (1, 4)).numpy().ravel()
    array([0., 1., 3., 4.], dtype=float32)
    """
    check_resizing("resize", interpolation, crop_to_aspect_ratio, pad_to_aspect_ratio, fill_mode)
    valid = hasattr(size, "__len__") and len(size) == 2
    valid = valid and all(isinstance(n, Dim) or (hasattr(n, "__index__") and n > 0) for n in size)
    require(valid, "resize", "size", size, "(height, width), two positive integers")
    x, restore = as_batch("resize", images, data_format)
    height, width = ops.as_shape(size)
    if crop_to_aspect_ratio or pad_to_aspect_ratio:
        h, w = map(int, x.shape[1:3])
        fitting = (h, w * int(height) // int(width)), (w, h * int(width) // int(height))
        if crop_to_aspect_ratio:
            x = centre(x, *(max(min(pair), 1) for pair in fitting))
        else:
            margins = [(max(wanted - given, 0) // 2,) * 2 for given, wanted in fitting]
            x = ops.pad(x, [(0, 0), *margins, (0, 0)], constant_values=fill_value)
    return restore(_resized(x, height, width, interpolation, antialias))


def sample(x: Tensor, rows: Tensor, columns: Tensor, interpolation: str, fill_mode: str, fill_value: float) -> Tensor:
    """A batch of images at fractional positions. `rows` and `columns` broadcast to `(batch, height, width)`."""

    def taps(at: Tensor, size: Size) -> Any:
        nearest = interpolation == "nearest"
        low = ops.sign(at) * ops.floor(ops.abs(at) + 0.5) if nearest else ops.floor(at)
        for step, weight in enumerate([1] if nearest else [1 - (at - low), at - low]):
            i = FILLS[fill_mode](ops.cast(low, "int32") + step, as_tensor(size))
            yield i, (i >= 0) & (i < size), weight

    batch, height, width, channels = x.shape
    flat, total = ops.reshape(x, (batch, 1, height * width, channels)), None
    for (i, in_rows, a), (j, in_columns, b) in itertools.product(taps(rows, height), taps(columns, width)):
        pixels = p.Gather(2)(flat, (i * width + j)[..., None])
        if fill_mode == "constant":
            pixels = ops.where((in_rows & in_columns)[..., None], pixels, fill_value)
        term = pixels if interpolation == "nearest" else pixels * (a * b)[..., None]
        total = term if total is None else total + term
    return _in_type(as_tensor(total), x.dtype)


@deferrable
def affine_transform(
    images: TensorLike,
    transform: TensorLike,
    interpolation: str = "bilinear",
    fill_mode: str = "constant",
    fill_value: float = 0,
    data_format: str | None = None,
) -> Tensor:
    """Reads the output's `(x, y)` at `(a0 x + a1 y + a2, b0 x + b1 y + b2) / (c0 x + c1 y + 1)` in the input.

    `transform` is `[a0, a1, a2, b0, b1, b2, c0, c1]`, or one such row for each image.
    """
    check_warping("affine_transform", interpolation, fill_mode)
    batch, restore = as_batch("affine_transform", images, data_format)
    (t,) = floating(full_precision(transform))
    fits = t.ndim in (1, 2) and same(t.shape[-1], 8)
    if not (fits and (t.ndim == 1 or t.shape[0] == 1 or same(t.shape[0], batch.shape[0]))):
        raise ShapeError(
            f"affine_transform got a transform of shape {static(t.shape)}, but expected (8,) or (batch, 8).\n"
            "Pass [a0, a1, a2, b0, b1, b2, 0, 0] for each image."
        )
    t = t[None] if t.ndim == 1 else t
    a0, a1, a2, b0, b1, b2, c0, c1 = (t[:, i, None, None] for i in range(8))
    y, x = ops.arange(batch.shape[1], dtype=t.dtype)[:, None], ops.arange(batch.shape[2], dtype=t.dtype)
    k = c0 * x + c1 * y + 1
    rows, columns = (b0 * x + b1 * y + b2) / k, (a0 * x + a1 * y + a2) / k
    return restore(sample(batch, rows, columns, interpolation, fill_mode, fill_value))


@deferrable
def extract_patches(
    images: TensorLike,
    size: Any,
    strides: Any = None,
    dilation_rate: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
) -> Tensor:
    """Each window of `size`, flattened into the channels. `strides` defaults to `size`. Three sizes cut volumes.

    >>> extract_patches(ops.ones((2, 8, 8, 3)), 4).shape
    (2, 2, 2, 48)
    """
    who, rank = "extract_patches", 3 if isinstance(size, tuple | list) and len(size) == 3 else 2
    x, restore = as_batch(who, images, data_format, rank)
    given = {"size": size, "strides": size if strides is None else strides, "dilation_rate": dilation_rate}
    windows = zip(*(ops.per_axis(who, name, value, rank) for name, value in given.items()), strict=True)
    for axis, (count, stride, dilation) in zip(range(1, 2 * rank, 2), windows, strict=True):
        length, reach = x.shape[axis], (count - 1) * dilation
        if ops.is_same(who, padding):
            x = ops.pad(x, [ops.same_padding(length, reach, stride) if a == axis else (0, 0) for a in range(x.ndim)])
        elif not assume_nonnegative((length := length - reach) - 1):
            raise ShapeError(
                f"{who} got an axis of {x.shape[axis]}, but expected at least {reach + 1}, the extent of a patch.\n"
                "Use smaller patches, or padding='same'."
            )
        starts = ops.arange((length + stride - 1) // stride) * stride
        x = ops.gather(x, starts[:, None] + ops.arange(count) * dilation, axis)
    x = ops.transpose(x, (0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1))
    return restore(ops.reshape(x, (*x.shape[: rank + 1], product(x.shape[rank + 1 :]))))
