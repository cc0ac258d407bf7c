"""The base of the optimizers: everything but the update rule."""

import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY
from functools import partial
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from lamella.core import ops
from lamella.core import primitives as p
from lamella.core.config import Registry, serialize
from lamella.core.convert import TensorLike, as_tensor
from lamella.core.dims import same_shape
from lamella.core.errors import NonFiniteError, ShapeError, require, require_fractions
from lamella.core.holder import Holder, assign_all
from lamella.core.naming import auto_name
from lamella.core.precision import full_precision
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable
from lamella.optim.lesson import Lesson
from lamella.optim.losses import Loss
from lamella.optim.schedules import LearningRateSchedule

registry = Registry("optimizer")
get = registry.get

Slots: TypeAlias = dict[str, Any]
"""An optimizer's memory of one weight, by name."""


def check_finite(value: Tensor, what: str) -> None:
    """Makes the step fail, changing nothing, if the value holds a NaN or an infinity."""
    p.check(ops.isfinite(value), value, partial(_non_finite, what))


def _non_finite(what: str, value: float) -> Exception:
    return NonFiniteError(
        f"{what} is {value}, but expected a finite number.\n"
        "Lower the learning rate, scale the inputs, or keep `log`, `sqrt` and divisions away from 0."
    )


class Optimizer(Holder):
    """Subclasses name their slots, and give the update as a pure function of tensors.

    Args:
        learning_rate: A number, which can be assigned later, or a schedule: any function of the batches seen.
            Reading it gives the rate of the next step.
        weight_decay: Each step first shrinks each weight by this times the learning rate.
        clipnorm: The greatest norm of each gradient.
        clipvalue: The greatest size of each element of a gradient.
        global_clipnorm: The greatest norm of all gradients together.
        use_ema: Keeps a moving average of each weight, which starts from it in each `fit` and replaces it at the end.
        ema_momentum: The share of the average that each batch keeps.
        ema_overwrite_frequency: The averages also replace the weights after every so many steps.
        loss_scale_factor: `scale_loss` multiplies by it, and gradients are divided by it.
        gradient_accumulation_steps: A step is taken once in so many batches, with the mean of their gradients.
    """

    _: KW_ONLY
    learning_rate: Any
    weight_decay: float | None = None
    clipnorm: float | None = None
    clipvalue: float | None = None
    global_clipnorm: float | None = None
    use_ema: bool = False
    ema_momentum: float = 0.99
    ema_overwrite_frequency: int | None = None
    loss_scale_factor: float | None = None
    gradient_accumulation_steps: int | None = None
    name: Any = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "learning_rate" in vars(cls) and not inspect.isdatadescriptor(vars(cls)["learning_rate"]):
            delattr(cls, "learning_rate")  # the default has been noted, and would hide the property
        if "update_step" in vars(cls):
            raise TypeError(
                f"{cls.__name__} defines `update_step`, which lamella never calls.\nDefine `update` instead."
            )

    def __post_init__(self) -> None:
        self.name = self.name or auto_name(type(self).__name__)
        limits = {
            name: value
            for name in ("clipnorm", "clipvalue", "global_clipnorm")
            if (value := getattr(self, name)) is not None
        }
        require(
            len(limits) <= 1 and min(limits.values(), default=1) > 0, self, "clipping", limits, "one positive limit"
        )
        require_fractions(self, "ema_momentum")
        valid = self.loss_scale_factor is None or 0 < self.loss_scale_factor < float("inf")
        require(valid, self, "loss_scale_factor", self.loss_scale_factor, "None or a positive number")
        for name, least in ("ema_overwrite_frequency", 1), ("gradient_accumulation_steps", 2):
            value = getattr(self, name)
            valid = not value or (isinstance(value, Integral) and int(value) >= least)
            require(valid, self, name, value, f"None or an integer of at least {least}")
        self._iterations = self._create(0, (), "int64", False, "iteration")
        self.first_rate = float(self._learning_rate) if isinstance(self._learning_rate, Variable) else None
        self._slots: dict[Variable, dict[str, Variable]] = {}
        self._starts: dict[Variable, float] = {}
        self._undecayed: tuple[set[Variable], list[str]] = set(), []

    @property
    def iterations(self) -> Any:
        """The steps taken. Batches whose gradients only accumulate do not count."""
        every = self.gradient_accumulation_steps
        return self._iterations // every if every else self._iterations

    def _read_rate(self) -> Any:
        rate = self._learning_rate
        if not callable(rate):
            return rate
        return as_tensor(rate(self._iterations.value) if inspect.signature(rate).parameters else rate())

    def _write_rate(self, value: Any) -> None:
        self._learning_rate: Any = self._as_rate(value)

    def _as_rate(self, value: Any) -> Any:
        if callable(value):
            return value
        valid = hasattr(value, "__float__") and 0 <= float(value) < float("inf")
        require(valid, self, "learning_rate", value, "a number of at least 0, or a schedule")
        if isinstance(rate := vars(self).get("_learning_rate"), LearningRateSchedule):
            raise TypeError(
                f"{self} got learning_rate={value}, but its rate follows the schedule {rate}.\n"
                "To set the rate, by hand or from a callback, create the optimizer with a number."
            )
        return (
            rate.assign(value)
            if isinstance(rate, Variable)
            else Variable(float(value), trainable=False, name="learning_rate")
        )

    # For subclasses

    def slot_groups(self) -> list[tuple[str, ...]]:
        """The names of the slots. Files hold one group after another, each weight by weight."""
        return []

    def slot_start(self, name: str) -> float:
        """What fills a new slot."""
        return 0.0

    def update(self, gradient: Tensor, slots: Slots, rate: Tensor, step: Tensor) -> tuple[Tensor, Slots]:
        """What to subtract from the weight, and the new slots. `step` counts from 1."""
        raise NotImplementedError(f"{self} must define `update`.")

    def _advance(self, step: Tensor) -> dict[Variable, Any]:
        """New values of the state that all weights share. They are assigned before `update` is called."""
        return {}

    # For those that need more than a gradient

    def check_losses(self, losses: Iterable[Loss]) -> None:
        """Called by `compile`. Raises for a loss that it cannot minimize."""

    def minimize(self, lesson: Lesson) -> None:
        """Called by `train_step`, to learn from a batch."""
        self.apply(lesson.gradients(), lesson.weights)

    def deviations(
        self, predict: Callable[[Any], list[Tensor]], x: Any, y: list[Tensor], losses: Sequence[Loss | None]
    ) -> list[Tensor]:
        """For `return_std`: the standard deviation of each output `y`. `predict` takes a batch of one row."""
        raise ValueError(f"{self} keeps no uncertainty, which `return_std` needs.\nTrain with the optimizer 'ekf'.")

    def expect(self, shapes: Sequence[tuple[int, ...]]) -> None:
        """Called with the shapes of a saved state, for variables whose sizes the weights do not tell."""

    # State

    @property
    def built(self) -> bool:
        return bool(self._slots)

    def build(self, variables: Iterable[Variable]) -> None:
        """Creates the slots of any of the variables that have none yet."""
        for variable in variables:
            if variable not in self._slots:
                self._slots[variable] = {name: self._slot(variable, name) for group in self._groups() for name in group}

    def _groups(self) -> list[tuple[str, ...]]:
        wanted = {"average": self.use_ema, "gradient_accumulator": self.gradient_accumulation_steps}
        return [*((name,) for name, used in wanted.items() if used), *self.slot_groups()]

    def _slot(self, weight: Variable, name: str) -> Variable:
        start = self.slot_start(name) if any(name in group for group in self.slot_groups()) else 0.0

        def first(shape: Any, dtype: str) -> Tensor:  # a weight that is unfrozen late must not be averaged with 0
            return weight.value if self.use_ema and name == "average" else ops.full(shape, start, dtype)

        slot = self._create(first, weight.shape, weight.dtype, False, f"{weight.path.replace('/', '_')}_{name}")
        self._starts[slot] = start
        return slot

    @property
    def variables(self) -> list[Variable]:
        """The step count, the learning rate unless it is a schedule, then the slots."""
        return self.variables_for(list(self._slots))

    def variables_for(self, weights: Sequence[Variable]) -> list[Variable]:
        rate = [self._learning_rate] if isinstance(self._learning_rate, Variable) else []
        slots = [self._slots[weight][name] for group in self._groups() for weight in weights for name in group]
        return [self._iterations, *rate, *slots]

    def set_weights(self, weights: Sequence[TensorLike]) -> None:
        self.expect([np.shape(value) for value in weights])
        assign_all(self, self.variables, weights)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if "learning_rate" in config and callable(self._learning_rate):
            config["learning_rate"] = serialize(self._learning_rate)
        return {name: float(value) if isinstance(value, Variable) else value for name, value in config.items()}

    def exclude_from_weight_decay(self, var_list: Iterable[Variable] = (), var_names: Iterable[str] = ()) -> None:
        """Spares these variables, and those whose names match one of these regular expressions."""
        self._undecayed = set(var_list or ()), list(var_names or ())

    # Updating

    def scale_loss(self, loss: TensorLike) -> Any:
        """The loss whose gradients `apply` expects."""
        return loss if self.loss_scale_factor is None else as_tensor(full_precision(loss)) * self.loss_scale_factor

    def apply_gradients(self, grads_and_vars: Iterable[tuple[TensorLike, Variable]]) -> Variable:
        pairs = list(grads_and_vars)
        self.apply([gradient for gradient, _ in pairs], [variable for _, variable in pairs])
        return self._iterations

    def apply(self, grads: Sequence[TensorLike], trainable_variables: Sequence[Variable] | None = None) -> None:
        """Takes one step. Variables whose gradient is None stay as they are; if any is not finite, all do."""
        variables = list(self._slots if trainable_variables is None else trainable_variables)
        gradients = self._checked(grads, variables)
        if callable(self._learning_rate):
            check_finite(self.learning_rate, "The scheduled learning rate")
        self.build(variables)
        due = None
        if every := self.gradient_accumulation_steps:
            due = (self._iterations + 1) % every == 0
            for variable in dict.fromkeys(variables):
                held = self._slots[variable]["gradient_accumulator"]
                total = held + gradients.get(variable, 0)
                held.assign(ops.where(due, 0, total))
                if variable in gradients:
                    gradients[variable] = total / every
        self._step(self._clipped(gradients), due)
        if self.use_ema:
            self._average(variables)
        self._iterations.assign_add(1)

    def _step(self, gradients: dict[Variable, Tensor], due: Tensor | None) -> None:
        def assign(variable: Variable, value: Tensor) -> None:
            variable.assign(value if due is None else ops.where(due, value, variable))

        rate, step = as_tensor(self.learning_rate), self.iterations + 1
        scalars = {dtype: (ops.cast(rate, dtype), ops.cast(step, dtype)) for dtype in {v.dtype for v in gradients}}
        names = [name for group in self.slot_groups() for name in group]
        for variable, value in self._advance(step).items():
            assign(variable, value)
        for variable, gradient in gradients.items():
            weight, slots = variable.value, self._slots[variable]
            if self._decays(variable):
                weight -= weight * self.weight_decay * scalars[variable.dtype][0]
            change, new = self.update(gradient, {name: slots[name].value for name in names}, *scalars[variable.dtype])
            for name in names:
                assign(slots[name], new[name])
            assign(variable, variable.constraint(weight - change) if variable.constraint else weight - change)

    def _average(self, variables: Iterable[Variable]) -> None:
        steps, every = self.iterations, self.ema_overwrite_frequency
        for variable in dict.fromkeys(variables):
            average = self._slots[variable]["average"]
            moved = self.ema_momentum * average + (1 - self.ema_momentum) * variable
            average.assign(ops.where(steps == 0, variable, moved))
            if every:
                variable.assign(ops.where((steps + 1) % every == 0, average, variable))

    def restart_averages(self) -> None:
        """`fit` begins with it. Old averages would bring back the weights from before a `set_weights` or a load."""
        for variable, slots in self._slots.items() if self.use_ema else ():
            slots["average"].assign(variable)

    def finalize_variable_values(self, var_list: Iterable[Variable]) -> None:
        """With `use_ema`, replaces the variables by their averages. `fit` ends with it."""
        for variable in var_list if self.use_ema else ():
            if variable in self._slots:
                variable.assign(ops.where(self._iterations > 0, self._slots[variable]["average"], variable))

    def _checked(self, grads: Sequence[TensorLike], variables: Sequence[Variable]) -> dict[Variable, Tensor]:
        if len(grads) != len(variables):
            raise ShapeError(
                f"{self} got {len(grads)} gradients, but expected one for each of {len(variables)} variables."
            )
        gradients: dict[Variable, Tensor] = {}
        for given, variable in zip(grads, variables, strict=True):
            if given is not None:
                gradient = as_tensor(given, variable.dtype)
                gradient = gradient / self.loss_scale_factor if self.loss_scale_factor else gradient
                if not same_shape(gradient.shape, variable.shape):
                    raise ShapeError(f"{self} got a gradient of shape {gradient.shape} for {variable}.")
                check_finite(gradient, f"The gradient of {variable.path!r}")
                gradients[variable] = gradients[variable] + gradient if variable in gradients else gradient
        if variables and not gradients:
            raise ValueError(
                f"{self} got no gradient for any variable, but expected the loss to depend on them.\n"
                "Compute the loss with `ops`, inside the tape, and without `argmax` or a cast to integers."
            )
        return gradients

    def _decays(self, variable: Variable) -> bool:
        spared, patterns = self._undecayed
        return (
            bool(self.weight_decay)
            and variable not in spared
            and not any(re.search(x, variable.name) for x in patterns)
        )

    def _clipped(self, gradients: dict[Variable, Tensor]) -> dict[Variable, Tensor]:
        def shrink(limit: float, parts: Iterable[Tensor]) -> Any:
            return limit / ops.maximum(ops.sqrt(sum(ops.sum(part * part) for part in parts)), limit)

        if self.clipnorm:
            return {variable: g * shrink(self.clipnorm, [g]) for variable, g in gradients.items()}
        if self.global_clipnorm:
            factor = shrink(self.global_clipnorm, gradients.values())
            return {variable: g * ops.cast(factor, g.dtype) for variable, g in gradients.items()}
        if self.clipvalue:
            return {variable: ops.clip(g, -self.clipvalue, self.clipvalue) for variable, g in gradients.items()}
        return gradients


# Set afterwards: in the class's body, it would be taken for the argument's default.
Optimizer.learning_rate = property(Optimizer._read_rate, Optimizer._write_rate)
