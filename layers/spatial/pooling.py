"""Layers that summarize each channel, over windows or over all of space."""

from collections.abc import Callable
from typing import Any, ClassVar

from lamella.core import ops
from lamella.core.tensor import Tensor
from lamella.layers.spatial.base import Sliding, Spatial


class Pooling(Sliding):
    pool_size: Any
    strides: Any = None
    padding: str = "valid"
    data_format: str | None = None

    _pool: ClassVar[Callable[..., Tensor]]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.strides = self.pool_size if self.strides is None else self.strides
        self._per_axis("pool_size", "strides")

    def call(self, inputs: Tensor) -> Tensor:
        x = self._channels_last(inputs)
        return self._in_format(type(self)._pool(x, self.pool_size, self.strides, self.padding))


class MaxPooling(Pooling):
    """The greatest element of each window. The first of equal ones gets the gradient.

    Args:
        strides: By default `pool_size`, so that windows lie side by side.
        padding: "valid" drops a window that does not fit. "same" keeps it, for `ceil(size / strides)` positions.

    >>> MaxPooling1D()([[[1.0], [5.0], [2.0], [3.0], [9.0]]]).numpy().ravel()
    array([5., 3.], dtype=float32)
    """

    pool_size = 2

    _pool = ops.max_pool


class AveragePooling(Pooling):
    """The mean of each window. With "same" padding, that of the elements that are inside the input.

    >>> AveragePooling1D(2, padding="same")([[[1.0], [5.0], [9.0]]]).numpy().ravel()
    array([3., 9.], dtype=float32)
    """

    _pool = ops.average_pool


class GlobalPooling(Spatial):
    data_format: str | None = None
    keepdims: bool = False

    _pool: ClassVar[Callable[..., Tensor]]

    def call(self, inputs: Tensor, mask: Any = None) -> Tensor:
        x, space = self._channels_last(inputs), range(1, self.rank + 1)
        y = type(self)._pool(x, None if mask is None else ops.align_mask(mask, x), space)
        return self._in_format(y) if self.keepdims else ops.squeeze(y, space)


class GlobalMaxPooling(GlobalPooling):
    """The greatest value of each channel: maps `(batch, *space, channels)` to `(batch, channels)`.

    Masked positions are left out, and a sample with no others gives 0. Ties share the gradient.
    """

    _pool = ops.masked_max


class GlobalAveragePooling(GlobalPooling):
    """The mean of each channel: maps `(batch, *space, channels)` to `(batch, channels)`.

    Masked positions are left out, and a sample with no others gives 0.
    """

    _pool = ops.masked_mean


class MaxPooling1D(MaxPooling):
    rank = 1


class MaxPooling2D(MaxPooling):
    rank = 2


class MaxPooling3D(MaxPooling):
    rank = 3


class AveragePooling1D(AveragePooling):
    rank = 1


class AveragePooling2D(AveragePooling):
    rank = 2


class AveragePooling3D(AveragePooling):
    rank = 3


class GlobalMaxPooling1D(GlobalMaxPooling):
    rank = 1


class GlobalMaxPooling2D(GlobalMaxPooling):
    rank = 2


class GlobalMaxPooling3D(GlobalMaxPooling):
    rank = 3


class GlobalAveragePooling1D(GlobalAveragePooling):
    rank = 1


class GlobalAveragePooling2D(GlobalAveragePooling):
    rank = 2


class GlobalAveragePooling3D(GlobalAveragePooling):
    rank = 3
