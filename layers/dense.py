"""The fully connected layer."""

from dataclasses import KW_ONLY
from typing import Any

from lamella.core import ops
from lamella.core.dims import same, static
from lamella.core.errors import ShapeError, require_count
from lamella.core.tensor import Tensor
from lamella.layers.activations import ActivationLike
from lamella.layers.constraints import ConstraintLike
from lamella.layers.initializers import InitializerLike
from lamella.layers.layer import Layer
from lamella.layers.regularizers import RegularizerLike


class Dense(Layer):
    """`activation(x @ kernel + bias)`: maps `(batch, ..., features)` to `(batch, ..., units)`.

    >>> Dense(8, "relu")(ops.ones((32, 20))).shape
    (32, 8)
    """

    units: int
    activation: ActivationLike = None
    use_bias: bool = True
    kernel_initializer: InitializerLike = "glorot_uniform"
    bias_initializer: InitializerLike = "zeros"
    kernel_regularizer: RegularizerLike = None
    bias_regularizer: RegularizerLike = None
    _: KW_ONLY
    kernel_constraint: ConstraintLike = None
    bias_constraint: ConstraintLike = None

    supports_masking = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(self, "units", self.units)

    def build(self, input_shape: Any) -> None:
        features = input_shape[-1] if isinstance(input_shape, tuple | list) and len(input_shape) > 1 else None
        if not hasattr(features, "__index__"):
            raise ShapeError(
                f"{self} got an input of shape {input_shape}, but expected one tensor of (batch, ..., features) "
                "with a known number of features.\nFor one feature, pass `x[:, None]`."
            )
        self.kernel = self._add_named("kernel", (input_shape[-1], self.units))
        self.bias = self._add_named("bias", (self.units,)) if self.use_bias else None

    def call(self, inputs: Tensor) -> Any:
        features = self.kernel.shape[0]
        if inputs.ndim < 2 or not same(inputs.shape[-1], features):
            raise ShapeError(
                f"{self} got an input of shape {static(inputs.shape)}, but expected (batch, ..., {features}), the "
                f"shape it was built for.\nPass {features} features, or create a second layer for this input."
            )
        y = ops.matmul(inputs, self.kernel)
        return self.activation(y if self.bias is None else y + self.bias)
