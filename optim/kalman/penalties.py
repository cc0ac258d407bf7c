"""Regularizers as observations that weights are 0. Each update takes the next few, in a cycle."""

from typing import Any, NamedTuple

import numpy as np

from lamella.core import ops
from lamella.core.ops.indexing import gather
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable
from lamella.optim.kalman.state import State

MOST_ROWS = 32


def _factors(who: object, weight: Variable) -> tuple[float, float]:
    penalty: Any = weight.regularizer
    if penalty is not None and getattr(type(penalty).__call__, "__module__", None) != "lamella.layers.regularizers":
        raise ValueError(
            f"{who} cannot observe the regularizer {penalty!r} of {weight.path!r}. Expected one of: L1, L2, L1L2.\n"
            "Use one of these, or another optimizer."
        )
    return getattr(penalty, "l1", 0.0), getattr(penalty, "l2", 0.0)


class Penalty(NamedTuple):
    """Residuals `-gains * weights[places]`, whose cost is on average that of all the regularizers."""

    state: State
    places: Tensor
    gains: Tensor

    def jacobian(self) -> Tensor:
        return ops.where(ops.one_hot(self.places, sum(self.state.sizes), dtype="bool"), self.gains[:, None], 0)

    def residuals(self) -> Tensor:
        return ops.multiply(-self.gains, gather(self.state.flat(self.state.weights), self.places, 0))


def next_penalty(who: object, state: State, strength: Tensor) -> Penalty | None:
    """`strength` is the factor from the loss to the cost that the filter lowers."""
    factors = np.repeat([_factors(who, weight) for weight in state.weights], state.sizes, 0).astype("float64")
    regularized = np.flatnonzero(factors.any(1))
    if not (total := len(regularized)):
        return None
    count = min(MOST_ROWS, total, state.rows)
    turns = (state.cursor + ops.arange(count)) % total
    state.cursor.assign((state.cursor + count) % total)
    places, l1, l2 = (gather(ops.array(table), turns, 0) for table in (regularized, *factors[regularized].T))
    size = ops.maximum(abs(gather(state.flat(state.weights), places, 0)), 1e-4)
    return Penalty(state, places, ops.sqrt((2 * l2 + l1 / size) * strength * (total / count)))
