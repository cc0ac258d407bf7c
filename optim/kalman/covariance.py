"""The ways to hold the covariance P. Each is in units of the first variances, so it starts as the identity.

`h` is the Jacobian, with a row for each observation, and `g` is `P @ h.T`.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from lamella.core import ops
from lamella.core import primitives as p
from lamella.core.ops.indexing import gather
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable

LARGEST = 1000
"""Fading stops while any variance has grown this much, as that of a weight which no sample moves does."""

JITTER = 1e-6
"""The share added to each float32 variance. Without it, rounding makes P indefinite."""


def inverse_factor(matrix: Tensor) -> Tensor:
    """The inverse of the lower Cholesky factor, by elimination. It holds NaN unless the matrix is positive definite."""
    size = matrix.shape[0]

    def eliminate(both: Tensor, pivot: Tensor) -> tuple[Tensor, Tensor]:
        row = gather(both, pivot, 0)
        row *= ops.rsqrt(gather(row, pivot, 0))
        return both - row[:size, None] * row, row[size:]

    start = ops.concatenate([matrix, ops.eye(size, dtype=matrix.dtype)], 1)
    factor: Tensor = ops.scan(eliminate, start, ops.arange(size))[1]
    return factor


class Measurement(NamedTuple):
    """What an update learned. `whitener` inverts the factor of `h @ g + alpha * I`.

    Attributes:
        accepted: If false, P stays as it is.
        growth: The factor on P, and `drift` what is then added to its diagonal, or None.
    """

    h: Tensor
    g: Tensor
    whitener: Tensor
    alpha: Tensor
    accepted: Tensor
    growth: Any
    drift: Any


def state_variable(values: Any, name: str) -> Variable:
    return Variable(values, dtype=values.dtype, trainable=False, name=name)


class Blocks:
    """P as dense blocks along its diagonal: one for all the weights, or one for each tensor."""

    def __init__(self, sizes: Sequence[int], dtype: str) -> None:
        self.dtype, self.cuts = dtype, list(accumulate(sizes))[:-1]
        self.variables = [state_variable(np.eye(size, dtype=dtype), "covariance") for size in sizes]

    def times(self, h: Tensor) -> Tensor:
        parts = zip(self.variables, ops.split(h, self.cuts, 1), strict=True)
        return ops.concatenate([block @ part.T for block, part in parts])

    def update(self, seen: Measurement) -> None:
        variances = [p.Gather(1)(block.value, ops.arange(block.shape[0])[:, None]) for block in self.variables]
        fades = seen.accepted & (ops.max(ops.concatenate(variances)) < LARGEST)
        growth = ops.cast(ops.where(fades, seen.growth, 1), self.dtype)
        gain = ops.where(seen.accepted, ops.cast(seen.whitener, self.dtype) @ seen.g.T, 0)
        drift = ops.broadcast_to(ops.cast(0 if seen.drift is None else seen.drift, self.dtype), gain.shape[1:])
        for block, part, added in zip(
            self.variables, ops.split(gain, self.cuts, 1), ops.split(drift, self.cuts), strict=True
        ):
            new, places = growth * (block - part.T @ part), ops.arange(block.shape[0])
            added = added + JITTER * ops.minimum(new, LARGEST) if self.dtype == "float32" else added
            block.assign(ops.where(ops.where(seen.accepted, places, -1)[:, None] == places, new + added, new))


class LowRank:
    """The inverse of P as `diag(diagonal) + factor @ factor.T`, after Chang et al., 2023."""

    dtype = "float64"

    def __init__(self, size: int, rank: int) -> None:
        self.diagonal = state_variable(np.ones((size, 1)), "precision")
        self.factor = state_variable(np.zeros((size, rank)), "factor")
        self.variables = [self.diagonal, self.factor]

    def _whitener(self, a: Any, b: Any) -> Tensor:
        return inverse_factor(ops.eye(a.shape[1], dtype=self.dtype) + a.T @ b)

    def times(self, h: Tensor) -> Tensor:
        """By Woodbury's identity."""
        scaled = self.factor * (1 / self.diagonal)
        whitener = self._whitener(scaled, self.factor)
        product: Tensor = h.T * (1 / self.diagonal) - scaled @ (h @ scaled @ whitener.T @ whitener).T
        return product

    def update(self, seen: Measurement) -> None:
        """The strongest directions stay in the factor, and the diagonal takes the squares of the others."""
        both = ops.concatenate([self.factor, seen.h.T * ops.rsqrt(seen.alpha)], 1)
        factor = both @ p.Eigenvectors()(both.T @ both)[:, -self.factor.shape[1] :]
        dropped = ops.sum(both * both, 1, keepdims=True) - ops.sum(factor * factor, 1, keepdims=True)
        growth = ops.where(ops.min(self.diagonal) > 1 / LARGEST, seen.growth, 1)
        factor, diagonal = factor * ops.rsqrt(growth), (self.diagonal + ops.relu(dropped)) / growth
        if seen.drift is not None:  # the inverse of P + drift, in the same form
            drift = ops.reshape(seen.drift, (-1, 1))
            kept = 1 / (1 + drift * diagonal)
            factor, diagonal = factor @ self._whitener(factor * (drift * kept), factor).T * kept, diagonal * kept
        self.factor.assign(ops.where(seen.accepted, factor, self.factor))
        self.diagonal.assign(ops.where(seen.accepted, diagonal, self.diagonal))
