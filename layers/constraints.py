"""Projections that an optimizer applies to a weight after each update."""

from typing import Any, TypeAlias

from lamella.core import ops
from lamella.core.config import Configurable, Registry
from lamella.core.convert import TensorLike
from lamella.core.dtypes import epsilon

ConstraintLike: TypeAlias = Any
"""A constraint, its name, a function from a tensor to a tensor, or None."""

registry = Registry("constraint")
get = registry.get


class Constraint(Configurable):
    """Subclasses define `__call__(w)`, which gives the nearest allowed weight."""

    def __call__(self, w: TensorLike) -> Any:
        return w


def _norms(w: TensorLike, axis: ops.Axes) -> Any:
    return ops.sqrt(ops.sum(ops.square(w), axis, keepdims=True))


@registry.add
class MaxNorm(Constraint):
    """Scales down each vector along `axis` that is longer than `max_value`."""

    max_value: float = 2
    axis: ops.Axes = 0

    def __call__(self, w: TensorLike) -> Any:
        norms = _norms(w, self.axis)
        return w * (ops.minimum(norms, self.max_value) / (epsilon() + norms))


@registry.add
class UnitNorm(Constraint):
    """Scales each vector along `axis` to a length of 1."""

    axis: ops.Axes = 0

    def __call__(self, w: TensorLike) -> Any:
        return w / (epsilon() + _norms(w, self.axis))


@registry.add
class NonNeg(Constraint):
    """Makes negative elements 0."""

    def __call__(self, w: TensorLike) -> Any:
        return ops.relu(w)


max_norm, unit_norm, non_neg = MaxNorm, UnitNorm, NonNeg
