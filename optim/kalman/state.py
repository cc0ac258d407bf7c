"""Everything that the filter remembers about one set of weights."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from lamella.core import ops
from lamella.core.dtypes import ITEMSIZE
from lamella.core.errors import OverBudgetError
from lamella.core.random import SeedGenerator
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable
from lamella.optim.kalman.covariance import Blocks, LowRank, state_variable

STRUCTURES = "auto", "full", "per_variable", "low_rank"

MOST_ROWS = 128
"""Observations in one update, whose cost grows with the cube of their number."""

MOST_FULL = 2048
"""The weights up to which "auto" keeps all of P."""

BLOCK_COPIES = 4
"""Of a dense P, while it is updated."""

LOW_RANK_BYTES = 96
"""For each weight, and each column of the factor or row of the Jacobian. A short last batch has memory of its own."""


def _first_variance(weight: Variable) -> float:
    """A kernel's is that of He's initializer. An embedding's rows are not inputs that add up."""
    fan_in = 1 if "embedding" in weight.name else math.prod(weight.shape[:-1])
    return min(1, 2 / max(fan_in, 1))


def _covariance(options: Any, sizes: list[int]) -> tuple[Blocks | LowRank, int]:
    """The structure that was asked for, and the rows that an update can then take within the budget."""
    count, budget, structure = sum(sizes), options.memory_budget, options.covariance
    blocks = sizes if structure == "per_variable" else [count]
    need = BLOCK_COPIES * ITEMSIZE[options.dtype] * sum(size * size for size in blocks)
    if structure == "auto":
        structure = "full" if count <= MOST_FULL and need <= budget else "low_rank"
    if structure != "low_rank" and need <= budget:
        return Blocks(blocks, options.dtype), MOST_ROWS
    if structure == "low_rank":
        room, need = int(budget // (LOW_RANK_BYTES * count)), 2 * LOW_RANK_BYTES * count
        rows = min(max(room - options.rank, 1), MOST_ROWS)
        if room >= 2:
            return LowRank(count, min(options.rank, room - rows, count)), rows
    other = "another optimizer, such as 'adam'" if structure == "low_rank" else "covariance='low_rank'"
    raise OverBudgetError(
        f"{options} needs {need:,} bytes for the {structure} covariance of {count:,} weights, but has a "
        f"memory_budget of {budget:,.0f}.\nRaise the budget, train fewer weights, or use {other}."
    )


class State:
    """`options` is the optimizer.

    Attributes:
        rows: The most observations that one update takes.
        scales: For each weight, the square root of its first variance: the unit in which P is held.
        spread: For each unit of the regression outputs, the variance of its targets.
        noise: For each such unit, `r` or `s`.
        samples: How many there have been.
        cursor: The next regularized weight to observe.
    """

    def __init__(self, options: Any, weights: Sequence[Variable]) -> None:
        self.weights, self.sizes = list(weights), [math.prod(weight.shape) for weight in weights]
        self.covariance, self.rows = _covariance(options, self.sizes)
        self.scales = {
            weight: state_variable(
                np.full(weight.shape, math.sqrt(options.initial_covariance or _first_variance(weight))), "scale"
            )
            for weight in weights
        }
        self.samples, self.cursor, self.skipped = (
            state_variable(np.zeros((), "int64"), name) for name in ("samples", "cursor", "skipped")
        )
        self.seed = SeedGenerator()
        self.spread, self.noise = (state_variable(np.zeros(0), name) for name in ("spread", "noise"))

    @property
    def variables(self) -> list[Variable]:
        counters = self.samples, self.cursor, self.skipped, self.seed.state
        return [*counters, *self.scales.values(), *self.covariance.variables, self.spread, self.noise]

    def keep_noise_for(self, units: int) -> None:
        if self.noise.shape != (units,):
            self.spread, self.noise = (state_variable(np.zeros(units), name) for name in ("spread", "noise"))

    def flat(self, parts: Sequence[Any], lead: int = 0) -> Tensor:
        """One tensor for each weight, each with `lead` more axes, joined along one axis."""
        return ops.concatenate(
            [ops.reshape(x, (*x.shape[:lead], n)) for x, n in zip(parts, self.sizes, strict=True)], lead
        )

    @property
    def scale(self) -> Tensor:
        return self.flat(list(self.scales.values()))

    def rescaled(self, jacobian: Tensor) -> Tensor:
        """In the units and the type of P."""
        dtype = self.covariance.dtype
        return ops.multiply(ops.cast(jacobian, dtype), ops.cast(self.scale, dtype))

    def moved(self, step: Tensor) -> list[Tensor]:
        """The weights after a step in the units of P."""
        parts = zip(self.weights, ops.split(step, list(accumulate(self.sizes))[:-1]), strict=True)
        return [ops.cast(w + ops.reshape(part, w.shape) * self.scales[w], w.dtype) for w, part in parts]

    def constrained(self, values: list[Tensor]) -> list[Tensor]:
        return [w.constraint(x) if w.constraint else x for w, x in zip(self.weights, values, strict=True)]

    def assign(self, values: list[Tensor]) -> None:
        for weight, value in zip(self.weights, values, strict=True):
            weight.assign(value)
