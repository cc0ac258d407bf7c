"""Learning rates as functions of the step count. Each is a formula that compiles into the training step."""

import math
from collections.abc import Sequence
from typing import Any

from lamella.core import ops
from lamella.core.config import Configurable, Registry
from lamella.core.convert import TensorLike, as_tensor
from lamella.core.dtypes import floatx
from lamella.core.errors import require, require_nonnegative
from lamella.core.tensor import Tensor

registry = Registry("schedule")


class LearningRateSchedule(Configurable):
    """Subclasses define `__call__(step)`, with `ops`. The step is an integer tensor that counts from 0."""

    def __call__(self, step: Any) -> Any:
        raise NotImplementedError(f"{self} must define `__call__(step)`.")


class _Formula(LearningRateSchedule):
    """Works in float64, which tells one step from the next however long the run."""

    def __post_init__(self) -> None:
        for name in self._parameters.keys() & {"decay_steps", "first_decay_steps", "t_mul"}:
            require(getattr(self, name) > 0, self, name, getattr(self, name), "a positive number")

    def __call__(self, step: TensorLike) -> Tensor:
        return ops.cast(self._rate(as_tensor(step, "float64")), floatx())

    def _rate(self, step: Tensor) -> Any:
        raise NotImplementedError


def _periods(step: Tensor, length: float, whole: bool) -> Any:
    """The half step keeps a quotient that is rounded down from starting a period late."""
    return ops.floor((step + 0.5 * (length % 1 == 0)) / length) if whole else step / length


def _cosine_fall(share: Tensor) -> Any:
    """`(1 + cos(pi * share)) / 2` from 0 to 1, in a form that is exact at the end."""
    return ops.square(ops.sin((1 - ops.clip(share, 0, 1)) * (math.pi / 2)))


@registry.add
class ExponentialDecay(_Formula):
    """`initial_learning_rate * decay_rate ** (step / decay_steps)`. `staircase` rounds the quotient down.

    >>> float(ExponentialDecay(1.0, 100, 0.5)(200))
    0.25
    """

    initial_learning_rate: float
    decay_steps: float
    decay_rate: float
    staircase: bool = False
    name: str = "ExponentialDecay"

    def _rate(self, step: Tensor) -> Any:
        return self.initial_learning_rate * self.decay_rate ** _periods(step, self.decay_steps, self.staircase)


@registry.add
class InverseTimeDecay(_Formula):
    """`initial_learning_rate / (1 + decay_rate * step / decay_steps)`. `staircase` rounds the quotient down."""

    initial_learning_rate: float
    decay_steps: float
    decay_rate: float
    staircase: bool = False
    name: str = "InverseTimeDecay"

    def _rate(self, step: Tensor) -> Any:
        return self.initial_learning_rate / (1 + self.decay_rate * _periods(step, self.decay_steps, self.staircase))


@registry.add
class PolynomialDecay(_Formula):
    """Falls to `end_learning_rate` as `(1 - step / decay_steps) ** power`.

    With `cycle`, `decay_steps` is stretched to its next multiple each time it is passed.
    """

    initial_learning_rate: float
    decay_steps: float
    end_learning_rate: float = 0.0001
    power: float = 1.0
    cycle: bool = False
    name: str = "PolynomialDecay"

    def _rate(self, step: Tensor) -> Any:
        cycles: Any = _periods(ops.relu(step - 1), self.decay_steps, True) + 1 if self.cycle else 1
        length = cycles * self.decay_steps
        left: Any = ops.relu(length - step) / length
        return self.end_learning_rate + (self.initial_learning_rate - self.end_learning_rate) * left**self.power


@registry.add
class PiecewiseConstantDecay(_Formula):
    """`values[i]` up to and including the step `boundaries[i]`, and the last value from then on."""

    boundaries: Sequence[float]
    values: Sequence[float]
    name: str = "PiecewiseConstant"

    def __post_init__(self) -> None:
        count = len(self.boundaries) + 1
        require(len(self.values) == count, self, "values", self.values, f"{count}, one more than the boundaries")
        require(list(self.boundaries) == sorted(self.boundaries), self, "boundaries", self.boundaries, "rising steps")

    def _rate(self, step: Tensor) -> Any:
        rate = ops.full_like(step, self.values[0])
        for boundary, value in zip(self.boundaries, self.values[1:], strict=True):
            rate = ops.where(step > boundary, value, rate)
        return rate


@registry.add
class CosineDecay(_Formula):
    """Falls along half a cosine over `decay_steps`, to `alpha` times its peak.

    The peak is `initial_learning_rate`, or else `warmup_target`, reached in a line over the first `warmup_steps`.
    """

    initial_learning_rate: float
    decay_steps: float
    alpha: float = 0.0
    name: str = "CosineDecay"
    warmup_target: float | None = None
    warmup_steps: float = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_nonnegative(self, "warmup_steps")
        aimed = self.warmup_target is not None or not self.warmup_steps
        require(aimed, self, "warmup_target", None, "the rate to reach after `warmup_steps`")

    def _rate(self, step: Tensor) -> Any:
        start = self.initial_learning_rate
        peak = start if self.warmup_target is None else self.warmup_target
        rate = peak * (self.alpha + (1 - self.alpha) * _cosine_fall((step - self.warmup_steps) / self.decay_steps))
        if not self.warmup_steps:
            return rate
        return ops.where(step < self.warmup_steps, start + (peak - start) * step / self.warmup_steps, rate)


@registry.add
class CosineDecayRestarts(_Formula):
    """Cosine falls, each `t_mul` times as long and `m_mul` times as high as the last (Loshchilov and Hutter, 2017)."""

    initial_learning_rate: float
    first_decay_steps: float
    t_mul: float = 2.0
    m_mul: float = 1.0
    alpha: float = 0.0
    name: str = "SGDRDecay"

    def _rate(self, step: Tensor) -> Any:
        time, growth = step / self.first_decay_steps, self.t_mul - 1
        begun: Any = ops.log1p(time * growth) / math.log(self.t_mul) if growth else time
        restarts: Any = ops.floor(begun + 1e-11)  # so that rounding never puts off a restart
        length = self.t_mul**restarts
        share = (time - ((length - 1) / growth if growth else restarts)) / length
        return self.initial_learning_rate * (self.alpha + (1 - self.alpha) * self.m_mul**restarts * _cosine_fall(share))
