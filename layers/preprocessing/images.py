"""Layers that resize, crop and randomly alter images. Each image of a batch gets its own draw."""

import math
from dataclasses import KW_ONLY
from numbers import Real
from typing import Any, ClassVar

from lamella.core import ops, random
from lamella.core import primitives as p
from lamella.core.compiler.hot import compiled_when_hot
from lamella.core.errors import require, require_count
from lamella.core.ops import image
from lamella.core.tensor import Tensor
from lamella.layers.layer import Layer


class ImageLayer(Layer):
    """Takes one image or a batch, in either format. `_transform` sees `(batch, height, width, channels)` floats."""

    _casts: ClassVar[bool] = True

    _precise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.data_format: Any = ops.as_data_format(self, self.data_format)
        for field in {"height", "width"} & self._parameters.keys():
            require_count(self, field, getattr(self, field))
        if "seed" in self._parameters:
            self.generator = random.SeedGenerator(vars(self)["seed"])

    def call(self, inputs: Tensor, training: bool = True) -> Any:
        x, restore = image.as_batch(self, inputs, self.data_format)
        x = self._transform(ops.cast(x, self.dtype) if self._casts else x)
        return restore(_augmented(x, self) if training and hasattr(self, "generator") else self._infer(x))

    def _transform(self, x: Tensor) -> Tensor:
        """What always happens. Then comes `_augment` in training, and `_infer` otherwise."""
        return x

    _augment = _infer = _transform

    def _span(self, field: str, least: int = -1) -> tuple[float, float]:
        """A factor as `(low, high)`. One number reaches as far below zero as above, if `least` allows."""
        pair = value = getattr(self, field)
        if isinstance(value, Real):
            size = abs(float(value))
            pair = max(-size, least), value if least == 0 else size
        valid = isinstance(pair, tuple | list) and len(pair) == 2
        valid = valid and all(isinstance(n, Real) and least <= float(n) <= 1 for n in pair)
        require(valid, self, field, value, f"a number or a pair of numbers, from {least} to 1")
        return float(min(pair)), float(max(pair))

    def _draw(self, x: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
        """One uniform number for each image, as `(batch, 1, 1)`."""
        return random.uniform((x.shape[0], 1, 1), low, high, x.dtype, self.generator)


@compiled_when_hot(128)
def _augmented(x: Tensor, layer: ImageLayer) -> Tensor:
    return layer._augment(x)


class Resizing(ImageLayer):
    """`ops.image.resize` to `(height, width)`. Integer images stay integers.

    >>> Resizing(4, 6)(ops.ones((2, 9, 9, 3))).shape
    (2, 4, 6, 3)
    """

    height: int
    width: int
    interpolation: str = "bilinear"
    crop_to_aspect_ratio: bool = False
    pad_to_aspect_ratio: bool = False
    fill_mode: str = "constant"
    fill_value: float = 0.0
    antialias: bool = False
    data_format: str | None = None

    _casts = False

    def __post_init__(self) -> None:
        super().__post_init__()
        crop, pad = self.crop_to_aspect_ratio, self.pad_to_aspect_ratio
        image.check_resizing(self, self.interpolation, crop, pad, self.fill_mode)

    def _transform(self, x: Tensor) -> Tensor:
        options = self.antialias, self.crop_to_aspect_ratio, self.pad_to_aspect_ratio, self.fill_mode, self.fill_value
        return image.resize(x, (self.height, self.width), self.interpolation, *options)


def _enlarged(x: Tensor, height: int, width: int) -> Tensor:
    """Images that are too small for a crop are cut to its proportions, and enlarged to its size."""
    fits = x.shape[1] >= height and x.shape[2] >= width
    return x if fits else image.resize(x, (height, width), crop_to_aspect_ratio=True)


class CenterCrop(ImageLayer):
    """The middle `(height, width)` of each image. A smaller image is enlarged, without distortion."""

    height: int
    width: int
    data_format: str | None = None

    def _transform(self, x: Tensor) -> Tensor:
        return image.centre(_enlarged(x, self.height, self.width), self.height, self.width)


class RandomCrop(ImageLayer):
    """In training, a window of `(height, width)` anywhere in each image. Otherwise `CenterCrop`."""

    height: int
    width: int
    seed: int | None = None
    data_format: str | None = None

    def _transform(self, x: Tensor) -> Tensor:
        return _enlarged(x, self.height, self.width)

    def _infer(self, x: Tensor) -> Tensor:
        return image.centre(x, self.height, self.width)

    def _augment(self, x: Tensor) -> Tensor:
        for axis, size in (1, self.height), (2, self.width):
            start = random.randint((x.shape[0], 1, 1, 1), 0, x.shape[axis] - size + 1, seed=self.generator)
            x = p.Gather(axis)(x, start + ops.reshape(ops.arange(size), (size, *[1] * (3 - axis))))
        return x


class RandomFlip(ImageLayer):
    """In training, mirrors half of the images along each axis that `mode` names."""

    mode: str = "horizontal_and_vertical"
    seed: int | None = None
    data_format: str | None = None

    _axes: ClassVar[dict[str, tuple[int, ...]]] = {
        "horizontal": (2,),
        "vertical": (1,),
        "horizontal_and_vertical": (1, 2),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.mode in self._axes, self, "mode", self.mode, f"one of {tuple(self._axes)}")

    def _augment(self, x: Tensor) -> Tensor:
        for axis in self._axes[self.mode]:
            x = ops.where(self._draw(x)[..., None] < 0.5, ops.flip(x, axis), x)
        return x


class RandomWarp(ImageLayer):
    """Moves pixels: `_source` says where each one comes from, with positions measured from the image's middle."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.interpolation: str
        self.fill_mode: str
        self.fill_value: float
        image.check_warping(self, self.interpolation, self.fill_mode)
        for field, parameter in self._parameters.items():
            if field.endswith("factor") and getattr(self, field) is not parameter.default:
                self._span(field)

    def _source(self, images: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _augment(self, x: Tensor) -> Tensor:
        top, left = (ops.cast(size - 1, x.dtype) / 2 for size in x.shape[1:3])
        down, across = (ops.arange(size, dtype=x.dtype) for size in x.shape[1:3])
        rows, columns = self._source(x, down[:, None] - top, across - left)
        return image.sample(x, rows + top, columns + left, self.interpolation, self.fill_mode, self.fill_value)


class RandomRotation(RandomWarp):
    """In training, rotates each image anticlockwise by a fraction of a full turn, drawn from `factor`."""

    factor: Any
    fill_mode: str = "reflect"
    interpolation: str = "bilinear"
    seed: int | None = None
    fill_value: float = 0.0
    data_format: str | None = None

    def _source(self, images: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        angle = 2 * math.pi * self._draw(images, *self._span("factor"))
        sin, cos = ops.sin(angle), ops.cos(angle)
        return sin * x + cos * y, cos * x - sin * y


class RandomZoom(RandomWarp):
    """In training, shows `1 + factor` times as much of each axis. With no `width_factor`, both share one draw."""

    height_factor: Any
    width_factor: Any = None
    fill_mode: str = "reflect"
    interpolation: str = "bilinear"
    seed: int | None = None
    fill_value: float = 0.0
    data_format: str | None = None

    def _source(self, images: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        tall = self._draw(images, *self._span("height_factor"))
        wide = tall if self.width_factor is None else self._draw(images, *self._span("width_factor"))
        return y * (1 + tall), x * (1 + wide)


class RandomTranslation(RandomWarp):
    """In training, shifts each image down and to the right, by fractions of its size drawn from the factors."""

    height_factor: Any
    width_factor: Any
    fill_mode: str = "reflect"
    interpolation: str = "bilinear"
    seed: int | None = None
    fill_value: float = 0.0
    data_format: str | None = None

    def _source(self, images: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        down, right = (self._draw(images, *self._span(field)) for field in ("height_factor", "width_factor"))
        return y - down * images.shape[1], x - right * images.shape[2]


class RandomTone(ImageLayer):
    """Changes the values of pixels, and clips them to `value_range`."""

    factor: Any
    value_range: Any = (0, 255)
    seed: int | None = None
    _: KW_ONLY
    data_format: str | None = None

    _least: ClassVar[int] = -1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._span("factor", self._least)
        valid = isinstance(self.value_range, tuple | list) and len(self.value_range) == 2
        require(valid, self, "value_range", self.value_range, "(lowest, highest)")
        self.value_range = tuple(sorted(self.value_range))


class RandomBrightness(RandomTone):
    """In training, adds to each image a fraction of the width of `value_range`, drawn from `factor`."""

    def _augment(self, x: Tensor) -> Tensor:
        low, high = self.value_range
        return ops.clip(x + self._draw(x, *self._span("factor"))[..., None] * (high - low), low, high)


class RandomContrast(RandomTone):
    """In training, scales each channel about its mean, by `1 - lower` to `1 + upper`. One `factor` is both."""

    _least = 0

    def _augment(self, x: Tensor) -> Tensor:
        lower, upper = self.factor if isinstance(self.factor, tuple | list) else (self.factor, self.factor)
        mean = ops.mean(x, (1, 2), keepdims=True)
        return ops.clip((x - mean) * self._draw(x, 1 - lower, 1 + upper)[..., None] + mean, *self.value_range)
