"""LSTM cells that take their input in parts: groups that have their own weights, or bands that share them."""

import math
from typing import Any

from lamella.core import ops
from lamella.core.errors import ShapeError, require
from lamella.core.tensor import Tensor
from lamella.layers.initializers import VarianceScaling
from lamella.layers.layer import Layer
from lamella.layers.recurrent.cells import lstm_update
from lamella.layers.recurrent.protocol import fitted_state, initial_state_of
from lamella.layers.sizes import check_features, features_of, require_sizes


class FactoredCell(Layer):
    """A cell whose states are `[h, c]`, and whose output is `h`. Subclasses give the formula in `step`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_sizes(self, "units")
        bias = vars(self)["forget_bias"]
        require(hasattr(bias, "__float__") and math.isfinite(bias), self, "forget_bias", bias, "a finite number")

    def build(self, input_shape: Any) -> None:
        self._features = features_of(self, input_shape, "steps")

    def call(self, inputs: Tensor, states: Any) -> tuple[Tensor, list[Tensor]]:
        check_features(self, inputs, self._features, "steps")
        h, c = fitted_state(self, states, initial_state_of(self, inputs.shape[0]), exact=True)
        h, c = self.step(ops.cast(inputs, self.compute_dtype), h, c)
        return h, [h, c]

    def step(self, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        raise NotImplementedError


class GLSTMCell(FactoredCell):
    """An LSTM whose gates come in groups: those of group `j` are `[x_j; h_j] @ kernel[j] + bias[j]`.

    `x_j` and `h_j` are the `j`-th of `groups` equal slices, so the kernel is `groups` times smaller than an LSTM's.
    The states are `h`, which is the output, and `c` of `(batch, units)`. From Kuchaiev and Ginsburg, 2017.

    Args:
        groups: A divisor of the number of features, of `units` and of `proj_units`.
        proj_units: Maps `h` to this width, with no bias. Only this mixes the groups.
        forget_bias: Added to the forget gate's score.

    >>> from lamella.layers import RNN
    >>> RNN(GLSTMCell(8, groups=2, proj_units=4))(ops.ones((2, 5, 6))).shape
    (2, 4)
    """

    units: int
    groups: int = 1
    proj_units: int | None = None
    forget_bias: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_sizes(self, "groups")
        require_sizes(self, "proj_units", optional=True)
        self.output_size = self.proj_units or self.units
        self.state_size = [self.output_size, self.units]
        for name, size in ("units", self.units), ("proj_units", self.output_size):
            require(size % self.groups == 0, self, name, size, f"a multiple of groups={self.groups}")

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        if self._features % self.groups:
            raise ShapeError(
                f"{self} got steps of {self._features} features, but expected a multiple of groups={self.groups}.\n"
                "Put a `Dense` before it, or change `groups`."
            )
        shape = self.groups, (self._features + self.output_size) // self.groups, 4 * self.units // self.groups
        # Glorot for each group: the plain one would count the groups in the fan.
        glorot_for_each = VarianceScaling(scale=self.groups, mode="fan_avg", distribution="uniform")
        self.kernel = self.add_weight(shape, glorot_for_each, name="kernel")
        self.bias = self.add_weight(shape[::2], "zeros", name="bias")
        if self.proj_units:
            self.projection = self.add_weight((self.units, self.proj_units), name="projection")

    def step(self, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        x, h, c = (_in_parts(part, self.groups) for part in (x, h, c))
        scores = ops.einsum("bgi,gio->bgo", ops.concatenate([x, h], -1), self.kernel) + self.bias
        h, c = map(_joined, lstm_update(ops.split(scores, 4, -1), c, self.forget_bias))
        return [h @ self.projection if self.proj_units else h, c]


class TimeFreqLSTMCell(FactoredCell):
    """An LSTM that runs along the bands of each step, and along time in each band (Sainath and Li, 2016).

    For each band `j` in order, the gates are `[band_j; previous h_j; new h_(j-1)] @ kernel + bias`. `F` features make
    `n = (F - feature_size) // frequency_skip + 1` bands. The output `h`, and `c`, are `(batch, n * units)`.

    Args:
        units: The size of each band's states.
        feature_size: The width of a band.
        frequency_skip: The distance between the starts of bands. Features that fall in no band are not read.
        use_peepholes: Lets the input and forget gates see the old `c`, and the output gate the new one.
        cell_clip: Keeps `c` within this distance of 0.
        forget_bias: Added to the forget gate's score.

    >>> from lamella.layers import RNN
    >>> RNN(TimeFreqLSTMCell(4, feature_size=6, frequency_skip=2))(ops.ones((2, 5, 10))).shape
    (2, 12)
    """

    units: int
    feature_size: int
    frequency_skip: int = 1
    use_peepholes: bool = False
    cell_clip: float | None = None
    forget_bias: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_sizes(self, "feature_size", "frequency_skip")
        valid = self.cell_clip is None or (hasattr(self.cell_clip, "__float__") and self.cell_clip > 0)
        require(valid, self, "cell_clip", self.cell_clip, "a positive number or None")

    @property
    def state_size(self) -> list[int]:
        if not self.built:
            raise ValueError(
                f"{self} has no `state_size` until it knows its features.\nCall `build((None, features))`."
            )
        return [self._bands * self.units] * 2

    output_size = property(lambda self: self.state_size[0])

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        if self._features < self.feature_size:
            raise ShapeError(
                f"{self} got steps of {self._features} features, but expected at least feature_size="
                f"{self.feature_size}.\nMake the bands narrower."
            )
        self._bands = (self._features - self.feature_size) // self.frequency_skip + 1
        self.kernel = self.add_weight((self.feature_size + 2 * self.units, 4 * self.units), name="kernel")
        self.bias = self.add_weight((4 * self.units,), "zeros", name="bias")
        self.peepholes = self.add_weight((3, self.units), name="peepholes") if self.use_peepholes else None

    def step(self, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        of_band, of_time, of_below = ops.split(self.kernel, [self.feature_size, -self.units])
        h, c = _in_parts(h, self._bands), _in_parts(c, self._bands)
        known = ops.conv(x[..., None], of_band[:, None], self.frequency_skip, data_format="channels_last")
        known += h @ of_time + self.bias

        def band(below: Tensor, item: tuple[Tensor, Tensor]) -> tuple[Tensor, list[Tensor]]:
            scores = ops.split(item[0] + below @ of_below, 4, -1)
            states = lstm_update(scores, item[1], self.forget_bias, self.peepholes, self.cell_clip)
            return states[0], states

        _, states = ops.scan(band, ops.zeros_like(h[:, 0]), (ops.swapaxes(known, 0, 1), ops.swapaxes(c, 0, 1)))
        return [_joined(ops.swapaxes(state, 0, 1)) for state in states]


def _in_parts(x: Tensor, count: int) -> Tensor:
    return ops.reshape(x, (x.shape[0], count, x.shape[1] // count))


def _joined(x: Tensor) -> Tensor:
    return ops.reshape(x, (x.shape[0], x.shape[1] * x.shape[2]))
