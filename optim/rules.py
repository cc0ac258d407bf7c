"""The gradient-descent optimizers, with Keras's defaults and numbers."""

from collections.abc import Sequence
from typing import Any

from lamella.core import ops
from lamella.core.errors import require, require_fractions
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable
from lamella.optim.optimizer import Optimizer, Slots, registry


@registry.add
class SGD(Optimizer):
    """`velocity = momentum * velocity - rate * gradient`, which is added to the weight."""

    learning_rate: Any = 0.01
    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fractions(self, "momentum")

    def slot_groups(self) -> list[tuple[str, ...]]:
        return [("momentum",)] if self.momentum else []

    def update(self, gradient: Tensor, slots: Slots, rate: Tensor, step: Tensor) -> tuple[Tensor, Slots]:
        if not slots:
            return gradient * rate, slots
        velocity = slots["momentum"] * self.momentum - gradient * rate
        return gradient * rate - velocity * self.momentum if self.nesterov else -velocity, {"momentum": velocity}


@registry.add
class RMSprop(Optimizer):
    """Divides the gradient by the root of its running mean square or, if `centered`, of its variance."""

    learning_rate: Any = 0.001
    rho: float = 0.9
    momentum: float = 0.0
    epsilon: float = 1e-7
    centered: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fractions(self, "rho", "momentum")

    def slot_groups(self) -> list[tuple[str, ...]]:
        return [("velocity",), *[("momentum",)] * bool(self.momentum), *[("average_gradient",)] * self.centered]

    def update(self, gradient: Tensor, slots: Slots, rate: Tensor, step: Tensor) -> tuple[Tensor, Slots]:
        spread = power = self.rho * slots["velocity"] + (1 - self.rho) * (gradient * gradient)
        new = {"velocity": power}
        if self.centered:
            mean = new["average_gradient"] = self.rho * slots["average_gradient"] + (1 - self.rho) * gradient
            spread = ops.relu(power - mean * mean)  # rounding could make it negative
        change = rate * gradient / ops.sqrt(spread + self.epsilon)
        if self.momentum:
            change = new["momentum"] = self.momentum * slots["momentum"] + change
        return change, new


class _Moments(Optimizer):
    """Keeps the gradient's running mean, and a running measure of its size."""

    learning_rate: Any = 0.001
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, beta in ("beta_1", self.beta_1), ("beta_2", self.beta_2):
            require(0 <= beta < 1, self, name, beta, "a number from 0 up to, and not including, 1")


def _moved(average: Any, value: Any, beta: float) -> Any:
    return average + (value - average) * (1 - beta)


@registry.add
class Adam(_Moments):
    """Steps by the gradient's running mean over the root of its running mean square (Kingma and Ba, 2015)."""

    amsgrad: bool = False

    def slot_groups(self) -> list[tuple[str, ...]]:
        return [("momentum", "velocity"), *[("velocity_hat",)] * self.amsgrad]

    def update(self, gradient: Tensor, slots: Slots, rate: Tensor, step: Tensor) -> tuple[Tensor, Slots]:
        mean = _moved(slots["momentum"], gradient, self.beta_1)
        power = _moved(slots["velocity"], gradient * gradient, self.beta_2)
        new = {"momentum": mean, "velocity": power}
        if self.amsgrad:
            power = new["velocity_hat"] = ops.maximum(slots["velocity_hat"], power)
        debiased = rate * ops.sqrt(1 - self.beta_2**step) / (1 - self.beta_1**step)
        # Epsilon joins the uncorrected power, as in Keras, so tuned values carry over.
        return mean * debiased / (ops.sqrt(power) + self.epsilon), new


@registry.add
class AdamW(Adam):
    """Adam with weight decay (Loshchilov and Hutter, 2019)."""

    learning_rate: Any = 0.001
    weight_decay: float | None = 0.004
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7
    amsgrad: bool = False


@registry.add
class Adamax(_Moments):
    """Steps by the gradient's running mean over the fading maximum of its size (Kingma and Ba, 2015)."""

    def slot_groups(self) -> list[tuple[str, ...]]:
        return [("momentum", "norm")]

    def update(self, gradient: Tensor, slots: Slots, rate: Tensor, step: Tensor) -> tuple[Tensor, Slots]:
        mean = _moved(slots["momentum"], gradient, self.beta_1)
        peak = ops.maximum(self.beta_2 * slots["norm"], ops.abs(gradient))
        return rate * mean / ((1 - self.beta_1**step) * (peak + self.epsilon)), {"momentum": mean, "norm": peak}


@registry.add
class Nadam(_Moments):
    """Adam with Nesterov's momentum, which rises from half of `beta_1` (Dozat, 2016)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._product = self._create(1.0, (), None, False, "momentum_product")
        self._starts[self._product] = 1.0

    def slot_groups(self) -> list[tuple[str, ...]]:
        return [("momentum", "velocity")]

    def variables_for(self, weights: Sequence[Variable]) -> list[Variable]:
        return super().variables_for(weights) + [self._product] * bool(weights)

    def _momentum(self, step: Tensor) -> Any:
        return self.beta_1 * (1 - 0.5 * 0.96**step)

    def _advance(self, step: Tensor) -> dict[Variable, Any]:
        return {self._product: self._product * self._momentum(ops.cast(step, self._product.dtype))}

    def update(self, gradient: Tensor, slots: Slots, rate: Tensor, step: Tensor) -> tuple[Tensor, Slots]:
        mean = _moved(slots["momentum"], gradient, self.beta_1)
        power = _moved(slots["velocity"], gradient * gradient, self.beta_2)
        now, then, product = self._momentum(step), self._momentum(step + 1), ops.cast(self._product, step.dtype)
        ahead = mean * (then / (1 - product * then)) + gradient * ((1 - now) / (1 - product))
        change = rate * ahead / (ops.sqrt(power / (1 - self.beta_2**step)) + self.epsilon)
        return change, {"momentum": mean, "velocity": power}


@registry.add
class Adagrad(Optimizer):
    """Divides the gradient by the root of the sum of its squares so far (Duchi et al., 2011)."""

    learning_rate: Any = 0.001
    initial_accumulator_value: float = 0.1
    epsilon: float = 1e-7

    def __post_init__(self) -> None:
        super().__post_init__()
        start = self.initial_accumulator_value
        require(start >= 0, self, "initial_accumulator_value", start, "a number of at least 0")

    def slot_groups(self) -> list[tuple[str, ...]]:
        return [("accumulator",)]

    def slot_start(self, name: str) -> float:
        return self.initial_accumulator_value

    def update(self, gradient: Tensor, slots: Slots, rate: Tensor, step: Tensor) -> tuple[Tensor, Slots]:
        total = slots["accumulator"] + gradient * gradient
        return rate * gradient / ops.sqrt(total + self.epsilon), {"accumulator": total}


@registry.add
class Adadelta(Optimizer):
    """Scales the gradient by the running size of the steps over that of the gradients (Zeiler, 2012)."""

    learning_rate: Any = 0.001
    rho: float = 0.95
    epsilon: float = 1e-7

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fractions(self, "rho")

    def slot_groups(self) -> list[tuple[str, ...]]:
        return [("accumulated_grad", "accumulated_delta_var")]

    def update(self, gradient: Tensor, slots: Slots, rate: Tensor, step: Tensor) -> tuple[Tensor, Slots]:
        power = self.rho * slots["accumulated_grad"] + (1 - self.rho) * (gradient * gradient)
        delta = gradient * ops.sqrt((slots["accumulated_delta_var"] + self.epsilon) / (power + self.epsilon))
        moves = self.rho * slots["accumulated_delta_var"] + (1 - self.rho) * (delta * delta)
        return rate * delta, {"accumulated_grad": power, "accumulated_delta_var": moves}


@registry.add
class Lion(Optimizer):
    """Steps by the sign of a blend of the gradient and its running mean (Chen et al., 2023)."""

    learning_rate: Any = 0.001
    beta_1: float = 0.9
    beta_2: float = 0.99

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fractions(self, "beta_1", "beta_2")

    def slot_groups(self) -> list[tuple[str, ...]]:
        return [("momentum",)]

    def update(self, gradient: Tensor, slots: Slots, rate: Tensor, step: Tensor) -> tuple[Tensor, Slots]:
        blend, mean = (slots["momentum"] * beta + gradient * (1 - beta) for beta in (self.beta_1, self.beta_2))
        return rate * ops.sign(blend), {"momentum": mean}
