"""Layers without weights that apply a nonlinear function."""

from typing import Any

from lamella.core import ops
from lamella.core.errors import require
from lamella.core.tensor import Tensor
from lamella.layers.activations import ActivationLike
from lamella.layers.layer import Layer


class Activation(Layer):
    """Applies a function, or the one with this name, to its input."""

    activation: ActivationLike

    supports_masking = True

    def call(self, inputs: Tensor) -> Any:
        return self.activation(inputs)


class Maxout(Layer):
    """Keeps the greatest of each group of neighbouring channels: `y[j] = max(x[j*k : (j+1)*k])`.

    After a `Dense` it makes the units of Goodfellow et al., 2013. Ties share the gradient. The mask
    passes through, unless `axis` is one that it covers.

    Args:
        num_units: The number of groups, which is the output's size along `axis`.
        axis: Any but the batch axis. Its size must be fixed.
        group_size: k, in place of `num_units`.

    >>> Maxout(2)([[1.0, 5.0, 2.0, 8.0, 3.0, 4.0]]).numpy()
    array([[5., 8.]], dtype=float32)
    """

    num_units: int | None = None
    axis: int = -1
    group_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        ops.check_maxout(self, self.num_units, self.group_size)
        require(self.axis != 0, self, "axis", self.axis, "any but the batch axis")

    def call(self, inputs: Tensor) -> Tensor:
        return ops.maxout(inputs, self.num_units, self.axis, self.group_size)

    def compute_mask(self, inputs: Tensor, previous_mask: Any) -> Any:
        return None if previous_mask is None or self.axis % inputs.ndim < previous_mask.ndim else previous_mask
