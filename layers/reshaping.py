"""Layers that change the shape of each sample."""

from typing import Any

from lamella.core import ops
from lamella.core.dims import product
from lamella.core.errors import require
from lamella.core.tensor import Tensor
from lamella.layers.layer import Layer


class Flatten(Layer):
    """Maps `(batch, ...)` to `(batch, features)`. With "channels_first", channels are moved last beforehand."""

    data_format: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.data_format = ops.as_data_format(self, self.data_format)

    def call(self, inputs: Tensor) -> Tensor:
        if self.data_format == "channels_first" and inputs.ndim > 1:
            inputs = ops.moveaxis(inputs, 1, -1)
        return ops.reshape(inputs, (inputs.shape[0], product(inputs.shape[1:])))


class Reshape(Layer):
    """Maps `(batch, ...)` to `(batch, *target_shape)`, one size of which may be -1."""

    target_shape: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        self.target_shape = ops.as_shape(self.target_shape)
        require(self.target_shape.count(-1) <= 1, self, "target_shape", self.target_shape, "at most one -1")

    def call(self, inputs: Tensor) -> Tensor:
        # Worked out on one sample, so that a batch of no rows has a shape too.
        sample = ops.reshape(ops.zeros(inputs.shape[1:], "bool"), self.target_shape)
        return ops.reshape(inputs, (inputs.shape[0], *sample.shape))
