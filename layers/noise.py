"""Layers that perturb their input during training."""

from typing import Any

from lamella.core import random
from lamella.core.errors import require
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable
from lamella.layers.layer import Layer


class Dropout(Layer):
    """In training, zeroes each element with probability `rate` and scales the rest by `1 / (1 - rate)`.

    Args:
        noise_shape: Axes of size 1 in it share a draw; None stands for the input's size.
    """

    rate: Any
    noise_shape: Any = None
    seed: int | None = None

    supports_masking = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            hasattr(self.rate, "__float__") and 0 <= self.rate <= 1, self, "rate", self.rate, "a number from 0 to 1"
        )
        self.seed_generator = random.SeedGenerator(self.seed)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if training and (isinstance(self.rate, Variable) or self.rate > 0):
            return random.dropout(inputs, self.rate, self.noise_shape, self.seed_generator)
        return inputs
