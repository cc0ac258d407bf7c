"""Layers that regularize: by perturbing their input during training, or by a penalty on it."""

from typing import Any

from lamella.core import ops, random
from lamella.core.errors import require_fractions, require_nonnegative
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable
from lamella.layers.input_spec import InputSpec
from lamella.layers.layer import Layer
from lamella.layers.regularizers import L1L2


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
        require_fractions(self, "rate")
        self.seed_generator = random.SeedGenerator(self.seed)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if training and (isinstance(self.rate, Variable) or self.rate > 0):
            return random.dropout(inputs, self.rate, self.noise_shape, self.seed_generator)
        return inputs


class SpatialDropout1D(Dropout):
    """`Dropout` of whole channels of `(batch, steps, channels)`."""

    _always_configured = (*Dropout._always_configured, "rate")

    def __init__(self, rate: Any, seed: int | None = None, name: Any = None, dtype: Any = None, **kwargs: Any) -> None:
        super().__init__(rate, (None, 1, None), seed, name=name, dtype=dtype, **kwargs)
        self.input_spec = InputSpec(ndim=3)


class SpatialDropout2D(Dropout):
    """`Dropout` of whole channels of images."""

    _always_configured = (*Dropout._always_configured, "rate")

    def __init__(
        self, rate: Any, data_format: Any = None, seed: Any = None, name: Any = None, dtype: Any = None, **kwargs: Any
    ) -> None:
        self.data_format = ops.as_data_format(type(self).__name__, data_format)
        shared = (None, 1, 1, None) if self.data_format == "channels_last" else (None, None, 1, 1)
        super().__init__(rate, shared, seed, name=name, dtype=dtype, **kwargs)
        self.input_spec = InputSpec(ndim=4)


class _MomentDropout(Layer):
    """Its noise is scaled to keep a mean or a variance, which a `rate` of 1 cannot."""

    seed_generator = None  # type: Any
    supports_masking = True

    def __post_init__(self: Any) -> None:
        super().__post_init__()
        require_fractions(self, "rate", below_one=True)
        self.seed_generator = random.SeedGenerator(self.seed)


class AlphaDropout(_MomentDropout):
    """Dropout for SELU, which keeps a mean of 0 and a variance of 1 (Klambauer et al., 2017)."""

    rate: float
    noise_shape: Any = None
    seed: int | None = None

    def call(self, inputs: Tensor, training: bool = False) -> Any:
        if not training:
            return inputs
        rate, floor = self.rate, -1.7580993408473766  # where SELU saturates, and where dropped elements go
        dropped = random.dropout(inputs - floor, rate, self.noise_shape, self.seed_generator) * (1 - rate) + floor
        return (dropped - rate * floor) * ((1 - rate) * (1 + rate * floor**2)) ** -0.5


class GaussianDropout(_MomentDropout):
    """In training, multiplies by normal noise with the mean and the variance of `Dropout`'s factors."""

    rate: float
    seed: int | None = None

    def call(self, inputs: Tensor, training: bool = False) -> Any:
        stddev = (self.rate / (1 - self.rate)) ** 0.5
        if not training:
            return inputs
        return inputs * random.normal(inputs.shape, 1.0, stddev, self.compute_dtype, self.seed_generator)


class GaussianNoise(Layer):
    """In training, adds normal noise."""

    stddev: float
    seed: int | None = None

    supports_masking = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_nonnegative(self, "stddev")
        self.seed_generator = random.SeedGenerator(self.seed)

    def call(self, inputs: Tensor, training: bool = False) -> Any:
        if not training:
            return inputs
        return inputs + random.normal(inputs.shape, 0.0, self.stddev, self.compute_dtype, self.seed_generator)


class ActivityRegularization(Layer):
    """Returns its input, and adds `l1 * sum(|x|) + l2 * sum(x * x)`, averaged over the batch, to the loss."""

    l1: float = 0.0
    l2: float = 0.0

    supports_masking = True

    def __post_init__(self) -> None:
        super().__post_init__()
        L1L2(self.l1, self.l2)  # refuses bad factors now

    def call(self, inputs: Tensor) -> Tensor:
        self.add_loss(ops.divide_no_nan(L1L2(self.l1, self.l2)(inputs), inputs.shape[0]))
        return inputs
