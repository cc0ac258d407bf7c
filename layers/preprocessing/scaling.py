"""Layers that shift and scale numbers."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from lamella.core import ops
from lamella.core.compiler.hot import compiled_when_hot
from lamella.core.dims import static
from lamella.core.dtypes import epsilon
from lamella.core.errors import ShapeError, require
from lamella.core.tensor import Tensor
from lamella.layers.layer import Layer
from lamella.layers.preprocessing.adapting import batches, finite, is_whole, require_data


class Rescaling(Layer):
    """`x * scale + offset`, as floats. Each is a number, or one for each channel."""

    scale: Any
    offset: Any = 0.0

    supports_masking = True

    _precise = True

    def call(self, inputs: Tensor) -> Any:
        x, scale, offset = (ops.convert_to_tensor(value, self.dtype) for value in (inputs, self.scale, self.offset))
        return x * scale + offset


@compiled_when_hot(8, operands=3)
def _scaled(x: Tensor, mean: Tensor, variance: Tensor, invert: bool) -> Any:
    deviation = ops.maximum(ops.sqrt(variance), epsilon())
    return mean + x * deviation if invert else (x - mean) / deviation


class Normalization(Layer):
    """`(x - mean) / sqrt(variance)`, or its inverse. The statistics are given, or learned by `adapt`.

    Args:
        axis: The axes whose positions each have their own statistics. None shares one mean and one variance.

    >>> layer = Normalization()
    >>> layer.adapt([[1.0], [5.0]])
    >>> layer([[7.0]]).item()
    2.0
    """

    axis: Any = -1
    mean: Any = None
    variance: Any = None
    invert: bool = False

    supports_masking = True
    _start: Any = (0.0, 1.0)

    _precise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.axis = () if self.axis is None else tuple(np.ravel(self.axis).tolist())
        self._given = self.mean is not None
        require(self._given == (self.variance is not None), self, "variance", self.variance, "it and mean, or neither")
        valid = not self._given or np.all(np.asarray(self.variance) >= 0)
        require(valid, self, "variance", self.variance, "no negative number")

    def _kept(self, shape: Any) -> dict[int, Any]:
        """The size of each axis that has its own statistics."""
        inside = all(-len(shape) <= axis < len(shape) for axis in self.axis)
        kept = {axis: shape[axis] for axis in sorted(axis % len(shape) for axis in self.axis)} if inside else {0: None}
        if None in kept.values() or (self.built and tuple(kept.values()) != self._sizes):
            raise ShapeError(
                f"{self} got an input of shape {shape}, but expected {self._sizes if self.built else 'known sizes'} "
                f"along axis={self.axis}.\nFor one feature, pass `x[:, None]`, or set axis=None."
            )
        return kept

    def build(self, input_shape: Any) -> None:
        self._sizes: tuple[int, ...] = tuple(self._kept(input_shape).values())
        given = (self.mean, self.variance) if self._given else self._start
        try:
            mean, variance = (np.broadcast_to(np.asarray(x, self.dtype), self._sizes) for x in given)
        except ValueError:
            raise ShapeError(
                f"{self} has a mean and a variance of shapes {tuple(map(np.shape, given))}, but expected "
                f"{self._sizes}, the input's sizes along axis={self.axis}.\nGive one value for each feature."
            ) from None
        if not self._given:
            self.adapt_mean = self.add_weight(self._sizes, "zeros", trainable=False, name="mean").assign(mean)
            self.adapt_variance = self.add_weight(self._sizes, "ones", trainable=False, name="variance").assign(
                variance
            )
            self.count = self.add_weight((), dtype="int64", trainable=False, name="count")  # only for Keras's files
            self.mean, self.variance = self.adapt_mean, self.adapt_variance

    def adapt(self, data: Any) -> None:
        """Learns the statistics in one pass over an array, or over an iterable of batches."""
        require(not self._given, f"adapt of {self}", "mean", self.mean, "a layer made without mean and variance")
        whole, count = is_whole(data), 0
        mean: Any = 0.0
        squares: Any = 0.0
        for batch in batches(self, data):
            batch = batch if isinstance(batch, np.ndarray) or hasattr(batch, "chunks") else np.asarray(batch)
            if batch.ndim == 0 or (batch.ndim == 1 and self.axis and not whole):  # one sample
                batch = batch[None]
            shape = (None, *batch.shape[1:])
            self.build(shape)
            kept = list(self._kept(shape))
            rows = 1 + 2**16 // max(math.prod(batch.shape[1:]), 1)  # it may exceed memory, and a part stays in cache
            for start in range(0, len(batch) if batch.size else 0, rows):
                part = np.moveaxis(np.asarray(batch[start : start + rows]), kept, range(len(kept)))
                x = np.array(part, "float64", order="C").reshape(*self._sizes, -1)  # NumPy is quick on the last axis
                added, middle = x.shape[-1], finite(self, x, "float64").mean(-1)
                x -= middle[..., None]
                gap = middle - mean
                count += added
                mean = mean + gap * added / count
                squares = squares + np.einsum("...n,...n", x, x) + gap * gap * added * (count - added) / count
        require_data(self, count)
        self.adapt_mean.assign(mean)
        self.adapt_variance.assign(squares / count)

    def call(self, inputs: Tensor) -> Any:
        x = ops.cast(inputs, self.dtype)
        sizes = [int(n) if {axis, axis - x.ndim} & {*self.axis} else n for axis, n in enumerate(x.shape)]
        kept = self._kept(static(sizes))
        shape = [kept.get(axis, 1) for axis in range(x.ndim)]
        mean, variance = (
            ops.reshape(ops.broadcast_to(ops.array(value, self.dtype), self._sizes), shape)
            for value in (self.mean, self.variance)
        )
        return _scaled(x, mean, variance, self.invert)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if self.built and not self._given:
            learned = self.adapt_mean.numpy(), self.adapt_variance.numpy()
            config |= dict.fromkeys({"mean", "variance"} & config.keys())
            if np.any(learned[0] != 0) or np.any(learned[1] != 1):
                config["adapted"] = [x.tolist() for x in learned]
        elif self._start is not Normalization._start:
            config["adapted"] = self._start
        return config

    @classmethod
    def _construct(cls, config: Mapping[str, Any]) -> Self:
        layer = super()._construct({name: value for name, value in config.items() if name != "adapted"})
        if "adapted" in config:
            layer._start = config["adapted"]
        return layer
