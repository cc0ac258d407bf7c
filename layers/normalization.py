"""Layers that bring their input to a standard scale, most of them with a learned gain and offset."""

from collections.abc import Sequence
from typing import Any

from lamella.core import ops
from lamella.core.dims import same_shape, static
from lamella.core.errors import ShapeError, require, require_fractions, require_nonnegative
from lamella.core.precision import in_full_precision
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable
from lamella.layers.calling import scope
from lamella.layers.constraints import ConstraintLike
from lamella.layers.initializers import InitializerLike
from lamella.layers.layer import Layer
from lamella.layers.regularizers import RegularizerLike


def _moments(x: Tensor, mask: Tensor | None, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance, with `axes` kept."""
    mean = ops.masked_mean(x, mask, axes)
    # This holds about any centre. A constant one saves the gradient a pass over `x`.
    centre = ops.stop_gradient(mean)
    return mean, ops.masked_mean(ops.square(x - centre), mask, axes) - ops.square(mean - centre)


@in_full_precision
def unit_length(x: Tensor, axis: Any, least: float) -> Tensor:
    """`x` over its Euclidean length, which is taken to be at least `least`."""
    return ops.multiply(x, ops.rsqrt(ops.maximum(ops.sum(ops.square(x), axis, keepdims=True), least * least)))


class _Settings:
    """What the base classes read. Each layer declares them as fields itself, in Keras's order."""

    axis: Any
    epsilon: float
    center: bool
    scale: Any


class AlongAxes(Layer, _Settings):
    """A layer with weights that span `axis`."""

    supports_masking = _precise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_nonnegative(self, "epsilon")

    def _axes(self, rank: int) -> list[int]:
        return sorted(ops.as_axes(self.axis, rank))

    def build(self, input_shape: Any) -> None:
        self._sizes = tuple(input_shape[axis] for axis in self._axes(len(input_shape)))
        if not all(hasattr(size, "__index__") for size in self._sizes):
            raise ShapeError(
                f"{self} got an input of shape {input_shape}, but expected one tensor with a known size along "
                f"axis={self.axis}.\nGive that size in `Input`, or choose another axis."
            )

    def _checked_axes(self, x: Tensor) -> list[int]:
        axes = self._axes(x.ndim)
        if not same_shape(tuple(x.shape[axis] for axis in axes), self._sizes):
            raise ShapeError(
                f"{self} got an input of shape {static(x.shape)}, but expected {self._sizes} along axis={self.axis}, "
                "as it was built for.\nPass that size, or create a second layer for this input."
            )
        return axes

    def _aligned(self, weight: Variable, x: Tensor) -> Tensor:
        return ops.expand_dims(weight, [axis for axis in range(x.ndim) if axis not in self._axes(x.ndim)])


class Normalizing(AlongAxes):
    """`(x - mean) / sqrt(variance + epsilon) * gamma + beta`."""

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self.gamma = self._add_named("gamma", self._sizes) if self.scale else None
        self.beta = self._add_named("beta", self._sizes) if self.center else None

    def _normalized(self, x: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        factor = ops.rsqrt(variance + self.epsilon)
        y: Tensor = (x - mean) * (factor if self.gamma is None else factor * self._aligned(self.gamma, x))
        return y if self.beta is None else y + self._aligned(self.beta, x)


class BatchNormalization(Normalizing):
    """Normalizes each channel over the batch and every other axis. From Ioffe and Szegedy, 2015.

    In training it uses the statistics of the batch, without masked positions, and moves its averages
    towards them. Otherwise, and always while `trainable` is off, it uses the averages.

    Args:
        axis: The channels' axis: 1 after a "channels_first" convolution.
        momentum: The share of the averages that each step keeps.
        center: Whether to add `beta`.
        scale: Whether to multiply by `gamma`.
        synchronized: Changes nothing: the statistics always cover the whole batch.

    >>> BatchNormalization(epsilon=0)([[10.0], [12.0]], training=True).numpy().ravel()
    array([-1.,  1.], dtype=float32)
    """

    axis: int = -1
    momentum: float = 0.99
    epsilon: float = 1e-3
    center: bool = True
    scale: bool = True
    beta_initializer: InitializerLike = "zeros"
    gamma_initializer: InitializerLike = "ones"
    moving_mean_initializer: InitializerLike = "zeros"
    moving_variance_initializer: InitializerLike = "ones"
    beta_regularizer: RegularizerLike = None
    gamma_regularizer: RegularizerLike = None
    beta_constraint: ConstraintLike = None
    gamma_constraint: ConstraintLike = None
    synchronized: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(hasattr(self.axis, "__index__"), self, "axis", self.axis, "an integer")
        require_fractions(self, "momentum")

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self.moving_mean, self.moving_variance = (
            self.add_weight(self._sizes, getattr(self, f"{name}_initializer"), trainable=False, name=name)
            for name in ("moving_mean", "moving_variance")
        )

    def call(self, inputs: Tensor, training: bool = False, mask: Any = None) -> Tensor:
        (channels,), averages = self._checked_axes(inputs), (self.moving_mean, self.moving_variance)
        learns, statistics = training and self.trainable, scope.statistics
        if not learns or (statistics and statistics.replaying):
            kept = statistics.recall(self) if learns and statistics else None
            return self._normalized(inputs, *(kept or (self._aligned(average, inputs) for average in averages)))
        others = [axis for axis in range(inputs.ndim) if axis != channels]
        mask = None if mask is None else ops.align_mask(mask, inputs)
        moments = _moments(inputs, mask, others)
        if statistics:
            statistics.keep(self, moments)
        seen = ops.greater(ops.size(inputs), 0) if mask is None else ops.any(mask, others)
        for average, moment in zip(averages, moments, strict=True):
            moved = average * self.momentum + ops.ravel(moment) * (1 - self.momentum)
            average.assign(ops.where(seen, moved, average))
        return self._normalized(inputs, *moments)


class LayerNormalization(Normalizing):
    """Normalizes each sample over `axis`, in training and outside it. From Ba et al., 2016.

    Args:
        axis: One axis or several. `gamma` and `beta` have their sizes.
        center: Whether to add `beta`.
        scale: Whether to multiply by `gamma`.

    >>> LayerNormalization(epsilon=0)([[10.0, 12.0]]).numpy()
    array([[-1.,  1.]], dtype=float32)
    """

    axis: Any = -1
    epsilon: float = 1e-3
    center: bool = True
    scale: bool = True
    beta_initializer: InitializerLike = "zeros"
    gamma_initializer: InitializerLike = "ones"
    beta_regularizer: RegularizerLike = None
    gamma_regularizer: RegularizerLike = None
    beta_constraint: ConstraintLike = None
    gamma_constraint: ConstraintLike = None

    def __post_init__(self) -> None:
        super().__post_init__()
        axes = self.axis if isinstance(self.axis, tuple | list) else [self.axis]
        require(axes and all(hasattr(a, "__index__") for a in axes), self, "axis", self.axis, "one or more integers")

    def call(self, inputs: Tensor) -> Tensor:
        return self._normalized(inputs, *_moments(inputs, None, self._checked_axes(inputs)))


class GroupNormalization(LayerNormalization):
    """Normalizes each sample over each group of neighbouring channels, at all positions. From Wu and He, 2018.

    Args:
        groups: A divisor of the number of channels, or -1 for a group for each.
        axis: The channels' axis.
    """

    groups: int = 32

    _follows = (("groups", "input_dim"),)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(hasattr(self.axis, "__index__") and self.axis != 0, self, "axis", self.axis, "one, not the batch axis")
        valid = hasattr(self.groups, "__index__") and (self.groups > 0 or self.groups == -1)
        require(valid, self, "groups", self.groups, "a positive integer, or -1")

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        (channels,) = self._sizes
        require(channels % self.groups == 0, self, "groups", self.groups, f"a divisor of its {channels} channels")

    def call(self, inputs: Tensor) -> Tensor:
        (axis,), (channels,) = self._checked_axes(inputs), self._sizes
        groups = channels if self.groups == -1 else self.groups

        def resized(x: Tensor, *sizes: int) -> tuple[Any, ...]:
            return (*x.shape[:axis], *sizes, *x.shape[x.ndim - (inputs.ndim - axis - 1) :])

        grouped = ops.reshape(inputs, resized(inputs, groups, channels // groups))
        moments = _moments(grouped, None, [other for other in range(1, grouped.ndim) if other != axis])
        spread = (ops.broadcast_to(x, resized(x, groups, channels // groups)) for x in moments)
        return self._normalized(inputs, *(ops.reshape(x, resized(x, channels)) for x in spread))


class RMSNormalization(AlongAxes):
    """`x / sqrt(mean(x * x) + epsilon) * scale` over `axis`. From Zhang and Sennrich, 2019."""

    axis: Any = -1
    epsilon: float = 1e-6

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self.scale = self.add_weight(self._sizes, "ones", name="scale")

    def call(self, x: Tensor) -> Any:
        power = ops.mean(ops.square(x), self._checked_axes(x), keepdims=True)
        return x * ops.rsqrt(power + self.epsilon) * self._aligned(self.scale, x)


class UnitNormalization(Layer):
    """Scales each sample to a Euclidean length of 1 over one axis or several. Zeros stay zeros."""

    axis: Any = -1

    supports_masking = _precise = True

    def call(self, inputs: Tensor) -> Tensor:
        return unit_length(ops.cast(inputs, self.dtype), self.axis, 1e-12)
