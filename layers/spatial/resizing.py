"""Layers that make space larger or smaller."""

from typing import Any

from lamella.core import ops
from lamella.core.dims import assume_nonnegative, static
from lamella.core.errors import ShapeError, require
from lamella.core.ops import image
from lamella.core.tensor import Tensor
from lamella.layers.spatial.base import Spatial


def _margins(layer: Spatial, name: str, value: Any) -> tuple[tuple[int, ...], ...]:
    """`(before, after)` for each spatial axis. One number stands for both sides, or for every axis."""
    sides = list(value) if isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0 else [value] * layer.rank
    sides = [sides] if layer.rank == 1 and len(sides) == 2 else sides
    require(len(sides) == layer.rank, layer, name, value, f"an integer, or {layer.rank} integers or (before, after)")
    return tuple(ops.per_axis(layer, name, pair, 2, least=0) for pair in sides)


class ZeroPadding(Spatial):
    """Surrounds space with zeros. `padding` is one width, one for each axis, or `(before, after)` for each.

    >>> ZeroPadding2D((1, (0, 3)))(ops.ones((4, 5, 5, 2))).shape
    (4, 7, 8, 2)
    """

    padding: Any = 1
    data_format: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.padding = _margins(self, "padding", self.padding)

    def call(self, inputs: Tensor) -> Tensor:
        return self._in_format(ops.pad(self._channels_last(inputs), [(0, 0), *self.padding, (0, 0)]))


class Cropping(Spatial):
    """Cuts the edges off space. `cropping` is one width, one for each axis, or `(before, after)` for each.

    >>> Cropping1D((1, 2))(ops.ones((4, 10, 2))).shape
    (4, 7, 2)
    """

    cropping: Any = 1
    data_format: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.cropping = _margins(self, "cropping", self.cropping)

    def call(self, inputs: Tensor) -> Tensor:
        x = self._channels_last(inputs)
        kept = [size - sum(pair) for size, pair in zip(x.shape[1:-1], self.cropping, strict=True)]
        if not all(assume_nonnegative(size - 1) for size in kept):
            raise ShapeError(
                f"{self} got an input of shape {static(inputs.shape)}, but expected more than cropping={self.cropping} "
                "takes away.\nCrop less, or pass a larger input."
            )
        return self._in_format(ops.slice(x, (0, *(before for before, _ in self.cropping), 0), (-1, *kept, -1)))


class UpSampling(Spatial):
    """Repeats each position `size` times along each spatial axis. In 2D it can interpolate, as `Resizing` does.

    >>> UpSampling1D()([[[1.0], [2.0]]]).numpy().ravel()
    array([1., 1., 2., 2.], dtype=float32)
    """

    size: Any = 2
    data_format: str | None = None
    interpolation: str = "nearest"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._per_axis("size")
        self.interpolation = str(self.interpolation).lower()
        known = tuple(image.KERNELS) if self.rank == 2 else ("nearest",)
        require(self.interpolation in known, self, "interpolation", self.interpolation, f"one of {known}")

    def call(self, inputs: Tensor) -> Tensor:
        x = self._channels_last(inputs)
        pairs = list(zip(x.shape, (1, *self.size, 1), strict=True))
        if self.interpolation != "nearest":
            return self._in_format(image.resize(x, [size * count for size, count in pairs[1:3]], self.interpolation))
        repeated = ops.broadcast_to(ops.expand_dims(x, range(1, 2 * x.ndim, 2)), [n for pair in pairs for n in pair])
        return self._in_format(ops.reshape(repeated, [size * count for size, count in pairs]))


class ZeroPadding1D(ZeroPadding):
    rank = 1


class ZeroPadding2D(ZeroPadding):
    rank = 2


class ZeroPadding3D(ZeroPadding):
    rank = 3


class Cropping1D(Cropping):
    rank = 1


class Cropping2D(Cropping):
    rank = 2
    cropping = 0


class Cropping3D(Cropping):
    rank = 3


class UpSampling1D(UpSampling):
    rank = 1


class UpSampling2D(UpSampling):
    rank = 2


class UpSampling3D(UpSampling):
    rank = 3
