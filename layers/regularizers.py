"""Penalties on weights or outputs, added to the loss."""

import math
from typing import Any, TypeAlias

from lamella.core import ops
from lamella.core.config import Configurable, Registry
from lamella.core.convert import TensorLike, as_tensor
from lamella.core.errors import require
from lamella.core.precision import full_precision

RegularizerLike: TypeAlias = Any
"""A regularizer, its name, a function from a tensor to a scalar, or None."""

registry = Registry("regularizer")
get = registry.get


class Regularizer(Configurable):
    """Subclasses define `__call__(x)`, which gives a scalar."""

    def __call__(self, x: TensorLike) -> Any:
        raise NotImplementedError(f"{self} must define __call__(x).")


class _Penalty(Regularizer):
    """A term for each of the fields `l1` and `l2` that the subclass has."""

    def __post_init__(self) -> None:
        for name, factor in self.get_config().items():
            valid = isinstance(factor, int | float) and 0 <= factor < math.inf
            require(valid, self, name, factor, "a number of at least 0")

    def __call__(self, x: TensorLike) -> Any:
        x, measures = full_precision(as_tensor(x)), {"l1": ops.absolute, "l2": ops.square}
        terms = (
            factor * ops.sum(measure(x)) for name, measure in measures.items() if (factor := getattr(self, name, 0))
        )
        return as_tensor(sum(terms, 0.0))


@registry.add
class L1(_Penalty):
    """`l1 * sum(|x|)`."""

    l1: float = 0.01


@registry.add
class L2(_Penalty):
    """`l2 * sum(x * x)`."""

    l2: float = 0.01


@registry.add
class L1L2(_Penalty):
    """`l1 * sum(|x|) + l2 * sum(x * x)`."""

    l1: float = 0.0
    l2: float = 0.0


l1, l2, l1_l2 = L1, L2, L1L2
