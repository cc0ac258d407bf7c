"""Loss scaling, which keeps small gradients from rounding to 0 in float16."""

import math
import warnings
from collections.abc import Iterable, Sequence
from functools import reduce
from numbers import Integral, Real
from typing import Any

from lamella.core import ops
from lamella.core.convert import TensorLike, as_tensor
from lamella.core.errors import require
from lamella.core.naming import auto_name
from lamella.core.precision import full_precision
from lamella.core.variable import Variable
from lamella.optim.losses import Loss
from lamella.optim.optimizer import Optimizer, check_finite, get, registry

LEAST_SCALE, GREATEST_SCALE = 2.0**-24, 2.0**64
"""A gradient that is not finite even at the least has not merely overflowed."""


def takes_gradients(optimizer: Any) -> bool:
    return isinstance(optimizer, Optimizer) and type(optimizer).minimize is Optimizer.minimize


@registry.add
class LossScaleOptimizer(Optimizer):
    """Multiplies the loss by a scale, and divides the gradients by it for `inner_optimizer`.

    A step in which a gradient overflows is skipped, and halves the scale.

    Args:
        dynamic_growth_steps: After so many steps in a row with no overflow, the scale doubles.
    """

    def __init__(
        self,
        inner_optimizer: Any,
        initial_scale: float = 2.0**15,
        dynamic_growth_steps: int = 2000,
        name: str | None = None,
        **others: Any,
    ) -> None:
        self.name, inner = name or auto_name(type(self).__name__), get(inner_optimizer)
        valid = takes_gradients(inner) and not isinstance(inner, LossScaleOptimizer)
        require(valid, self, "inner_optimizer", inner, "one that learns from gradients, and does not scale them yet")
        valid = isinstance(initial_scale, Real) and 0 < float(initial_scale) < math.inf
        require(valid, self, "initial_scale", initial_scale, "a positive number")
        valid = isinstance(dynamic_growth_steps, Integral) and dynamic_growth_steps > 0
        require(valid, self, "dynamic_growth_steps", dynamic_growth_steps, "a positive integer")
        for key, value in others.items():  # older files hold them, at their defaults
            idle = key in self._parameters and value == self._parameters[key].default
            require(idle, self, key, value, "it to be given to the inner optimizer")
        inner.loss_scale_factor = None
        self.initial_scale, self.dynamic_growth_steps = initial_scale, dynamic_growth_steps
        # Keras's files hold a step count and a rate for it, both always 0.
        self._unused = [self._create(0, (), dtype, False, None) for dtype in ("int64", "float32")]
        self.step_counter = self._create(0, (), "int32", False, "step_counter")
        self.dynamic_scale = self._create(initial_scale, (), "float32", False, "dynamic_scale")
        self.inner_optimizer: Optimizer = inner

    def __getattr__(self, name: str) -> Any:
        """The step count, the slots and the like are the inner optimizer's."""
        if name.startswith("__") or "inner_optimizer" not in vars(self):
            raise AttributeError(name)
        return getattr(self.inner_optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """So are settings such as `momentum`, which a callback may change."""
        inner = vars(self).get("inner_optimizer")
        if inner and name in vars(inner) and name not in vars(self) and not name.startswith("_"):
            setattr(inner, name, value)
        else:
            super().__setattr__(name, value)

    def scale_loss(self, loss: TensorLike) -> Any:
        loss = as_tensor(full_precision(loss))
        check_finite(loss, "The loss")
        vars(self)["_has_scaled"] = True
        return self.inner_optimizer.scale_loss(loss) * self.dynamic_scale

    def apply(self, grads: Sequence[TensorLike], trainable_variables: Sequence[Variable] | None = None) -> None:
        if not vars(self).get("_has_scaled"):
            warnings.warn(
                f"{self} divides gradients by its scale, but has scaled no loss.\n"
                "Take the gradients of `optimizer.scale_loss(loss)`, or compile with auto_scale_loss=False.",
                stacklevel=2,
            )
        weights = list(self._slots if trainable_variables is None else trainable_variables)
        self.build(weights)
        scale = self.dynamic_scale.value
        gradients = [None if g is None else as_tensor(full_precision(g)) / scale for g in grads]
        finite = reduce(
            ops.logical_and, (ops.all(ops.isfinite(g)) for g in gradients if g is not None), as_tensor(True)
        )
        before = {x: x.value for x in [*weights, *self.inner_optimizer.variables_for(weights)]}
        shown = ops.logical_or(finite, scale <= LEAST_SCALE)  # the inner optimizer raises for what is not finite
        self.inner_optimizer.apply([None if g is None else ops.where(shown, g, 0) for g in gradients], weights)
        for variable, value in before.items():
            if variable is not self._learning_rate:
                variable.assign(ops.where(finite, variable, value))
        count = ops.where(finite, self.step_counter + 1, 0)
        grows = count >= self.dynamic_growth_steps
        self.step_counter.assign(ops.where(grows, 0, count))
        factor = ops.where(finite, ops.where(grows & (scale < GREATEST_SCALE), 2.0, 1.0), 0.5)
        self.dynamic_scale.assign(scale * factor)

    def variables_for(self, weights: Sequence[Variable]) -> list[Variable]:
        return [*self._unused, self.step_counter, self.dynamic_scale, *self.inner_optimizer.variables_for(weights)]

    def build(self, variables: Iterable[Variable]) -> None:
        self.inner_optimizer.build(variables)

    def check_losses(self, losses: Iterable[Loss]) -> None:
        self.inner_optimizer.check_losses(losses)


def _inner(name: str) -> property:
    return property(
        lambda self: getattr(self.inner_optimizer, name), lambda self, x: setattr(self.inner_optimizer, name, x)
    )


for _name in {*Optimizer._parameters, "_undecayed"} - {"name"}:  # to be set too, and not hidden by their defaults
    setattr(LossScaleOptimizer, _name, _inner(_name))


def scaled_for(layers: Iterable[Any], optimizer: Any) -> Any:
    """The optimizer, with a loss scale if any of the layers computes in float16."""
    needed = takes_gradients(optimizer) and any(layer.compute_dtype == "float16" for layer in layers)
    wraps = needed and not isinstance(optimizer, LossScaleOptimizer)
    return LossScaleOptimizer(optimizer, name="loss_scale_optimizer") if wraps else optimizer
