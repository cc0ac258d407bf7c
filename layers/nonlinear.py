"""Layers that apply a nonlinear function."""

from dataclasses import KW_ONLY
from typing import Any

from lamella.core import ops
from lamella.core.convert import as_tensor
from lamella.core.errors import ShapeError, require, require_nonnegative
from lamella.core.precision import in_full_precision
from lamella.core.tensor import Tensor
from lamella.layers.activations import ActivationLike, relu
from lamella.layers.constraints import ConstraintLike
from lamella.layers.initializers import InitializerLike
from lamella.layers.input_spec import InputSpec
from lamella.layers.layer import Layer
from lamella.layers.regularizers import RegularizerLike


class Activation(Layer):
    """Applies a function, or the one with this name, to its input."""

    activation: ActivationLike

    supports_masking = True

    def call(self, inputs: Tensor) -> Any:
        return self.activation(inputs)


class ReLU(Layer):
    """`x` above `threshold`, up to `max_value`; below it, `negative_slope * (x - threshold)`."""

    max_value: float | None = None
    negative_slope: float = 0.0
    threshold: float = 0.0

    supports_masking = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_nonnegative(self, "negative_slope", "threshold", *["max_value"] * (self.max_value is not None))

    def call(self, inputs: Tensor) -> Any:
        return relu(inputs, self.negative_slope, self.max_value, self.threshold)


class LeakyReLU(Layer):
    """`x` where it is positive, and `negative_slope * x` elsewhere. `alpha` is the slope's older name."""

    negative_slope: float = 0.3
    _: KW_ONLY
    alpha: float | None = None

    supports_masking = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alpha is not None:
            require(self.negative_slope == 0.3, self, "alpha", self.alpha, "it or `negative_slope`, not both")
            self.negative_slope, self.alpha = self.alpha, None
        require_nonnegative(self, "negative_slope")

    def call(self, inputs: Tensor) -> Tensor:
        return ops.leaky_relu(inputs, self.negative_slope)


class PReLU(Layer):
    """A `LeakyReLU` that learns a slope `alpha` for each element of a sample, but one along `shared_axes`."""

    alpha_initializer: InitializerLike = "zeros"
    alpha_regularizer: RegularizerLike = None
    alpha_constraint: ConstraintLike = None
    shared_axes: Any = None

    supports_masking = True

    def build(self, input_shape: Any) -> None:
        rank = len(input_shape)
        shared = () if self.shared_axes is None else ops.as_axes(self.shared_axes, rank)
        sizes = {axis: input_shape[axis] for axis in range(1, rank) if axis not in shared}
        if None in sizes.values():
            raise ShapeError(
                f"{self} got an input of shape {input_shape}, but expected known sizes.\n"
                "Put the axes that vary in `shared_axes`."
            )
        self.alpha = self._add_named("alpha", [sizes.get(axis, 1) for axis in range(1, rank)])
        self.input_spec = InputSpec(ndim=rank, axes=sizes)

    def call(self, inputs: Tensor) -> Any:
        return ops.relu(inputs) - self.alpha * ops.relu(-inputs)


class ELU(Layer):
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""

    alpha: float = 1.0

    supports_masking = True

    def call(self, inputs: Tensor) -> Tensor:
        return ops.elu(inputs, self.alpha)


@in_full_precision
def masked_softmax(x: Tensor, mask: Tensor | None, axis: Any) -> Tensor:
    """The softmax of what the mask keeps, and 0 elsewhere. The filler is finite, so that an empty row is not NaN."""
    return ops.softmax(x, axis) if mask is None else ops.where(mask, ops.softmax(ops.where(mask, x, -1e30), axis), 0)


class Softmax(Layer):
    """`exp(x)`, scaled to sum to 1 over one axis or several. Masked elements get 0.

    A `mask` that is passed broadcasts against the input. One that the input carries covers its leading axes.
    """

    axis: Any = -1

    def call(self, inputs: Tensor, mask: Any = None) -> Tensor:
        axes = ops.as_axes(self.axis, inputs.ndim)
        if mask is not None and mask is inputs._keras_mask:
            mask = ops.align_mask(mask, inputs) if min(axes) < ops.ndim(mask) else None
        elif mask is not None:
            mask = ops.broadcast_to(as_tensor(mask, "float32") > 0.5, inputs.shape)
        return masked_softmax(inputs, mask, axes if len(axes) > 1 else axes[0])

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        whole = getattr(previous_mask, "shape", None) == inputs.shape
        return as_tensor(previous_mask, "float32") > 0.5 if whole else inputs._keras_mask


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
