"""The extended Kalman filter as an optimizer."""

import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral, Real
from typing import Any

from lamella.core import ops
from lamella.core.convert import TensorLike, as_tensor
from lamella.core.dims import product, same_shape
from lamella.core.dtypes import FLOATS, standardize_dtype
from lamella.core.errors import ArgumentError, ShapeError, require
from lamella.core.state import Edits
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable
from lamella.optim.kalman.observations import formula_of, observed
from lamella.optim.kalman.state import STRUCTURES, State
from lamella.optim.kalman.uncertainty import deviations
from lamella.optim.kalman.update import Update, correct
from lamella.optim.lesson import Lesson
from lamella.optim.losses import Loss
from lamella.optim.optimizer import Optimizer, registry


class ExtendedKalmanFilter(Optimizer):
    """Treats the weights as a hidden state with covariance P, and each target as a noisy observation of it.

    With `H` the Jacobian of the outputs and `R` their noise: `K = P Hᵀ (H P Hᵀ + R)⁻¹`, `w += K (y - output)`
    and `P -= K H P`. A step that the model does not confirm is tried again, shorter. It needs no learning rate.

    Args:
        initial_covariance: `p` starts P as `p * I`, and leaves the weights alone. By default P starts from the
            shapes of the weights, and a linear regression output is first brought to the scale of its targets.
        observation_noise: The variance of regression targets about the model. By default it is estimated.
        process_noise: The share of the first P that is added every 32 samples, to follow data that drifts.
        fading: How much old samples, seen through a worse model, are forgotten. With 0, none are.
        covariance: "full", "per_variable" for one block of P for each weight tensor, or "low_rank".
            "auto" is "full" up to 2,048 weights, and "low_rank" beyond.
        rank: The directions that "low_rank" keeps.
        memory_budget: In bytes. "low_rank" takes fewer rows at a time, and then a lower rank, to stay within it.
        dtype: That of the "full" and "per_variable" P. "low_rank" uses float64.
    """

    def __init__(
        self,
        initial_covariance: float | None = None,
        observation_noise: float | None = None,
        process_noise: float = 0.0,
        fading: float = 1.0,
        covariance: str = "auto",
        rank: int = 32,
        memory_budget: int = 2**30,
        dtype: Any = "float32",
        *,
        name: str | None = None,
        **others: Any,
    ) -> None:
        for key in others:
            raise ArgumentError(f"EKF has no argument {key!r}: it takes no learning rate, clipping or decay.")
        super().__init__(learning_rate=None, name=name)
        self.initial_covariance, self.observation_noise = initial_covariance, observation_noise
        self.process_noise, self.fading, self.memory_budget = process_noise, fading, memory_budget
        self.covariance, self.rank, self.dtype = covariance, rank, standardize_dtype(dtype)
        for key in "initial_covariance", "observation_noise", "memory_budget":
            value = getattr(self, key)
            valid = (isinstance(value, Real) and 0 < float(value) < math.inf) or (
                value is None and key != "memory_budget"
            )
            require(valid, self, key, value, "a positive number")
        for key, value in ("process_noise", process_noise), ("fading", fading):
            require(isinstance(value, Real) and 0 <= value < math.inf, self, key, value, "a number of at least 0")
        require(covariance in STRUCTURES, self, "covariance", covariance, f"one of {STRUCTURES}")
        require(isinstance(rank, Integral) and rank > 0, self, "rank", rank, "a positive integer")
        require(self.dtype in FLOATS, self, "dtype", dtype, f"one of {FLOATS}")
        self._state: State | None = None

    def _as_rate(self, value: Any) -> None:
        require(value is None, self, "learning_rate", value, "none: the filter works out its own steps")

    def get_config(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in super().get_config() if name != "trainable"}

    # State

    def build(self, variables: Iterable[Variable]) -> None:
        """Starts afresh, unless these are the variables that it has been training."""
        self._state_for(list(variables))

    def _state_for(self, weights: list[Variable]) -> Any:
        if weights and set(weights) != set(self._slots):
            self._state = State(self, weights)
            self._slots = {weight: {} for weight in weights}
            Edits.count += 1  # even while tracing: other compiled steps hold the old state
        return self._state

    def variables_for(self, weights: Sequence[Variable]) -> list[Variable]:
        return [self.iterations, *(self._state.variables if self._state and weights else ())]

    def expect(self, shapes: Sequence[tuple[int, ...]]) -> None:
        if len(shapes) == 1:  # saved before any training
            self._state, self._slots = None, {}
        elif self._state and len(shapes) == len(self.variables) and len(shapes[-1]) == 1:
            self._state.keep_noise_for(shapes[-1][0])

    def _trained(self, action: str) -> State:
        if self._state is None:
            raise ValueError(f"{self} has no {action} yet.\nTrain the model with it, or load its saved weights, first.")
        return self._state

    @property
    def skipped(self) -> int:
        """The updates that were dropped because no try lowered the cost. That is normal at an exact fit."""
        return int(self._state.skipped) if self._state else 0

    def covariance_matrix(self) -> Tensor:
        """P, dense, over the flattened weights in their order."""
        state = self._trained("covariance")
        scale = ops.cast(state.scale, state.covariance.dtype)
        return ops.multiply(state.covariance.times(ops.eye(len(scale), dtype=scale.dtype)), scale[:, None] * scale)

    # Updating

    def check_losses(self, losses: Iterable[Loss]) -> None:
        for loss in losses:
            formula_of(self, loss)

    def minimize(self, lesson: Lesson) -> None:
        outputs = [observed(self, term) for term in sorted(lesson.terms(), key=lambda term: term.output)]
        if self._slots and self._slots.keys().isdisjoint([*lesson.weights, *lesson.frozen()]):
            raise ValueError(f"{self} holds the covariance of another model's weights.\nGive each model its own.")
        require(outputs, self, "loss", None, "one given to `compile`")
        Update(self, self._state_for(lesson.weights), lesson, outputs).run()
        self.iterations.assign_add(1)

    def apply(self, grads: Sequence[TensorLike], trainable_variables: Sequence[Variable] | None = None) -> None:
        raise ValueError(
            f"{self} got gradients, but needs the Jacobian of each output.\n"
            "Use the default `train_step`, or `apply_jacobians` with `lamella.jacobian`."
        )

    def apply_jacobians(
        self, jacobians: Sequence[TensorLike], variables: Sequence[Variable], error: TensorLike
    ) -> None:
        """The bare update: `K = P Hᵀ S⁻¹`, `w += K error`, `P += Q - K S Kᵀ`, with no fading and no check of the step.

        `S = R + H P Hᵀ`, where R is `observation_noise`, or 1, times I. Q is `process_noise` times I.

        Args:
            jacobians: Of the outputs, for each variable, shaped `(*error.shape, *variable.shape)`.
            error: The targets minus the outputs.
        """
        error, given = as_tensor(error, "float64"), dict(zip(variables, map(as_tensor, jacobians), strict=False))
        shapes, wanted = [x.shape for x in given.values()], [error.shape + weight.shape for weight in variables]
        if (
            not given
            or len(jacobians) != len(shapes)
            or len(shapes) != len(wanted)
            or not all(map(same_shape, shapes, wanted))
        ):
            raise ShapeError(f"{self} got Jacobians of shapes {shapes}, but expected {wanted}, one for each variable.")
        state, root, e = self._state_for(list(variables)), (self.observation_noise or 1) ** -0.5, ops.ravel(error)
        h = state.rescaled(
            state.flat([ops.reshape(given[weight], (len(e), *weight.shape)) for weight in state.weights], 1)
        )
        drift = self.process_noise / ops.square(state.scale) if self.process_noise else None
        correct(state, h * root, e * root, None, 1.0, drift)
        self.iterations.assign_add(1)

    def deviations(
        self, predict: Callable[[Any], list[Tensor]], x: Any, y: list[Tensor], losses: Sequence[Loss | None]
    ) -> list[Tensor]:
        state = self._trained("uncertainty")
        names = [loss and formula_of(self, loss)[0] for loss in losses]
        require(set(names) == {"mean_squared_error"}, "return_std", "loss", names, "the squared error on every output")
        return deviations(self, state, predict, x, sum(int(product(part.shape[1:])) for part in y))


EKF = registry.add(ExtendedKalmanFilter, "ekf")
