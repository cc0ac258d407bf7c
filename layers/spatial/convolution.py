"""Convolution layers. Each family is written once, for any rank."""

from dataclasses import KW_ONLY
from typing import Any

from lamella.core import ops
from lamella.core.dims import same, static
from lamella.core.errors import ShapeError, require, require_count
from lamella.core.tensor import Tensor
from lamella.layers.activations import ActivationLike
from lamella.layers.constraints import ConstraintLike
from lamella.layers.initializers import InitializerLike
from lamella.layers.regularizers import RegularizerLike
from lamella.layers.spatial.base import Sliding


class _Settings:
    """What the base class reads. Each family declares them as fields itself, in Keras's order."""

    use_bias: bool
    activation: Any


class Convolution(Sliding, _Settings):
    """A sliding layer with weights, which fix the number of its input's channels."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._per_axis("kernel_size", "strides", "dilation_rate")
        for field in "filters", "groups", "depth_multiplier":
            require_count(self, field, getattr(self, field, 1))

    def _fix_channels(self, input_shape: Any) -> int:
        self._check_rank(input_shape)
        self._channels = input_shape[-1 if self.data_format == "channels_last" else 1]
        if not hasattr(self._channels, "__index__"):
            raise ShapeError(
                f"{self} got an input of shape {input_shape}, but expected one tensor with a known number of "
                "channels.\nGive that size in `Input`, or check `data_format`."
            )
        return int(self._channels)

    def _add_bias(self, channels: int) -> None:
        self.bias = self._add_named("bias", (channels,)) if self.use_bias else None

    def _convolve(self, x: Tensor) -> Tensor:
        """With the channels last."""
        raise NotImplementedError

    def call(self, inputs: Tensor) -> Any:
        x = self._channels_last(inputs)
        if not same(x.shape[-1], self._channels):
            raise ShapeError(
                f"{self} got an input of shape {static(inputs.shape)}, but expected the {self._channels} channels it "
                f"was built for.\nPass {self._channels} channels, or create a second layer for this input."
            )
        y = self._convolve(x)
        return self.activation(self._in_format(y if self.bias is None else y + self.bias))


class Conv(Convolution):
    """`activation(conv(x, kernel) + bias)`: maps `(batch, *space, channels)` to `(batch, *space, filters)`.

    Args:
        padding: "valid" adds none. "same" adds zeros, to give `ceil(size / strides)` positions. In one
            dimension, "causal" adds them all at the start, so that no output depends on a later input.
        dilation_rate: The distance between the inputs that neighbouring elements of the kernel meet.
        groups: Splits the channels and the filters into this many independent convolutions.

    >>> Conv2D(8, 3, strides=2, padding="same")(ops.ones((4, 28, 28, 1))).shape
    (4, 14, 14, 8)
    """

    filters: int
    kernel_size: Any
    strides: Any = 1
    padding: str = "valid"
    data_format: str | None = None
    dilation_rate: Any = 1
    groups: int = 1
    activation: ActivationLike = None
    use_bias: bool = True
    kernel_initializer: InitializerLike = "glorot_uniform"
    bias_initializer: InitializerLike = "zeros"
    kernel_regularizer: RegularizerLike = None
    bias_regularizer: RegularizerLike = None
    _: KW_ONLY
    kernel_constraint: ConstraintLike = None
    bias_constraint: ConstraintLike = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.filters % self.groups == 0, self, "groups", self.groups, f"a divisor of filters={self.filters}")

    def build(self, input_shape: Any) -> None:
        channels = self._fix_channels(input_shape)
        require(channels % self.groups == 0, self, "groups", self.groups, f"a divisor of its {channels} channels")
        self.kernel = self._add_named("kernel", (*self.kernel_size, channels // self.groups, self.filters))
        self._add_bias(self.filters)

    def _convolve(self, x: Tensor) -> Tensor:
        causal = self.padding == "causal"
        x = ops.pad(x, [(0, 0), ((self.kernel_size[0] - 1) * self.dilation_rate[0], 0), (0, 0)]) if causal else x
        return ops.conv(x, self.kernel, self.strides, "valid" if causal else self.padding, None, self.dilation_rate)


class ConvTranspose(Convolution):
    """`activation(conv_transpose(x, kernel) + bias)`: the reverse of a convolution's change of shape.

    Args:
        padding: With "same", each spatial size is multiplied by its stride.
        output_padding: Picks among the sizes that convolve to the input's. Less than `strides`.

    >>> Conv2DTranspose(1, 3, strides=2, padding="same")(ops.ones((4, 14, 14, 8))).shape
    (4, 28, 28, 1)
    """

    filters: int
    kernel_size: Any
    strides: Any = 1
    padding: str = "valid"
    output_padding: Any = None
    data_format: str | None = None
    dilation_rate: Any = 1
    activation: ActivationLike = None
    use_bias: bool = True
    kernel_initializer: InitializerLike = "glorot_uniform"
    bias_initializer: InitializerLike = "zeros"
    kernel_regularizer: RegularizerLike = None
    bias_regularizer: RegularizerLike = None
    _: KW_ONLY
    kernel_constraint: ConstraintLike = None
    bias_constraint: ConstraintLike = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output_padding is not None:
            self.output_padding = ops.as_output_padding(self, self.output_padding, self.strides)

    def build(self, input_shape: Any) -> None:
        self.kernel = self._add_named("kernel", (*self.kernel_size, self.filters, self._fix_channels(input_shape)))
        self._add_bias(self.filters)

    def _convolve(self, x: Tensor) -> Tensor:
        return ops.conv_transpose(
            x, self.kernel, self.strides, self.padding, self.output_padding, None, self.dilation_rate
        )


class DepthwiseConv(Convolution):
    """Convolves each channel alone, with `depth_multiplier` filters of its own.

    >>> DepthwiseConv2D(3, depth_multiplier=2)(ops.ones((4, 10, 10, 3))).shape
    (4, 8, 8, 6)
    """

    kernel_size: Any
    strides: Any = 1
    padding: str = "valid"
    depth_multiplier: int = 1
    data_format: str | None = None
    dilation_rate: Any = 1
    activation: ActivationLike = None
    use_bias: bool = True
    depthwise_initializer: InitializerLike = "glorot_uniform"
    bias_initializer: InitializerLike = "zeros"
    depthwise_regularizer: RegularizerLike = None
    bias_regularizer: RegularizerLike = None
    _: KW_ONLY
    depthwise_constraint: ConstraintLike = None
    bias_constraint: ConstraintLike = None

    def build(self, input_shape: Any) -> None:
        channels = self._fix_channels(input_shape)
        self.kernel = self._add_named("depthwise", (*self.kernel_size, channels, self.depth_multiplier), name="kernel")
        self._add_bias(channels * self.depth_multiplier)

    def _convolve(self, x: Tensor) -> Tensor:
        return ops.depthwise_conv(x, self.kernel, self.strides, self.padding, None, self.dilation_rate)


class SeparableConv(Convolution):
    """A depthwise convolution, then one of size 1 that mixes its channels into `filters`.

    >>> SeparableConv2D(16, 3)(ops.ones((4, 10, 10, 3))).shape
    (4, 8, 8, 16)
    """

    filters: int
    kernel_size: Any
    strides: Any = 1
    padding: str = "valid"
    data_format: str | None = None
    dilation_rate: Any = 1
    depth_multiplier: int = 1
    activation: ActivationLike = None
    use_bias: bool = True
    depthwise_initializer: InitializerLike = "glorot_uniform"
    pointwise_initializer: InitializerLike = "glorot_uniform"
    bias_initializer: InitializerLike = "zeros"
    depthwise_regularizer: RegularizerLike = None
    pointwise_regularizer: RegularizerLike = None
    bias_regularizer: RegularizerLike = None
    _: KW_ONLY
    depthwise_constraint: ConstraintLike = None
    pointwise_constraint: ConstraintLike = None
    bias_constraint: ConstraintLike = None

    def build(self, input_shape: Any) -> None:
        channels = self._fix_channels(input_shape)
        depthwise = *self.kernel_size, channels, self.depth_multiplier
        pointwise = *[1] * self.rank, channels * self.depth_multiplier, self.filters
        self.depthwise_kernel = self._add_named("depthwise", depthwise, name="depthwise_kernel")
        self.pointwise_kernel = self._add_named("pointwise", pointwise, name="pointwise_kernel")
        self._add_bias(self.filters)

    def _convolve(self, x: Tensor) -> Tensor:
        kernels = self.depthwise_kernel, self.pointwise_kernel
        return ops.separable_conv(x, *kernels, self.strides, self.padding, None, self.dilation_rate)


class Conv1D(Conv):
    rank = 1
    _paddings = "valid", "same", "causal"


class Conv2D(Conv):
    rank = 2


class Conv3D(Conv):
    rank = 3


class Conv1DTranspose(ConvTranspose):
    rank = 1


class Conv2DTranspose(ConvTranspose):
    rank = 2


class Conv3DTranspose(ConvTranspose):
    rank = 3


class DepthwiseConv1D(DepthwiseConv):
    rank = 1


class DepthwiseConv2D(DepthwiseConv):
    rank = 2


class SeparableConv1D(SeparableConv):
    rank = 1


class SeparableConv2D(SeparableConv):
    rank = 2
