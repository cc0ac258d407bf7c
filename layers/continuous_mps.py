"""A model of signals as measurements of a quantum state."""

from typing import Any

import numpy as np

from lamella.core import ops
from lamella.core.dims import same_shape, static
from lamella.core.errors import ShapeError, require, require_count
from lamella.core.tensor import Tensor
from lamella.layers.initializers import Constant
from lamella.layers.layer import Layer


class ContinuousMPS(Layer):
    """A continuous matrix product state: scores each sample `x` against its prediction, then takes it in.

        loss += (x - 2 Re ψ†Rψ)² / 2;   ψ += dt (-iH - R†R / 2 + xR) ψ;   ψ /= |ψ|

    Maps `(batch, time)` or `(batch, time, 1)` to a loss `(batch,)`, and adds its mean to the model's. Masked samples
    are skipped. The weights are `A`, of which `H = (A + A†) / 2`, and `R`, each as real pairs.

    Args:
        bond_dim: The size of ψ.
        dt: The time between samples.
        increments: Model the differences between successive samples.
        learn_initial: Learn the first ψ, which is otherwise `(1, 0, ...)`.

    >>> ContinuousMPS(4)(ops.ones((2, 10))).shape
    (2,)
    """

    bond_dim: int
    dt: float = 0.01
    increments: bool = False
    learn_initial: bool = False

    _precise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(self, "bond_dim", self.bond_dim)
        require(hasattr(self.dt, "__float__") and 0 < self.dt < np.inf, self, "dt", self.dt, "a positive number")

    def build(self, input_shape: Any) -> None:
        self.hamiltonian = self.add_weight((self.bond_dim, self.bond_dim, 2), name="hamiltonian")
        self.coupling = self.add_weight((self.bond_dim, self.bond_dim, 2), name="coupling")
        ground = np.eye(1, 2 * self.bond_dim).reshape(-1, 2)
        self.initial = self.add_weight(ground.shape, Constant(ground), trainable=self.learn_initial, name="initial")

    def call(self, signal: Tensor, mask: Any = None) -> Tensor:
        valid = ops.ones(signal.shape[:2], "bool") if mask is None else ops.cast(mask, "bool")
        if signal.ndim < 2 or signal.shape[2:] not in ((), (1,)) or not same_shape(valid.shape, signal.shape[:2]):
            masked = "" if mask is None else f" with a mask of {static(valid.shape)}"
            raise ShapeError(
                f"{self} got a signal of shape {static(signal.shape)}{masked}, but expected (batch, time) or "
                "(batch, time, 1), and any mask as (batch, time).\nGive it one channel. `Masking` needs that last axis."
            )
        samples = ops.where(valid, ops.reshape(ops.cast(signal, self.dtype), valid.shape), 0)
        a, r = ops.view_as_complex(self.hamiltonian), ops.view_as_complex(self.coupling)
        i = ops.view_as_complex(ops.array([0, 1], self.dtype))
        drift = -0.5 * (i * (a + ops.conj(a).T) + ops.conj(r).T @ r)

        def step(state: Any, inputs: Any) -> Any:
            (psi, previous, started), (sample, counts) = state, inputs
            x, scored = (sample - previous, counts & started) if self.increments else (sample, counts)
            measured = psi @ r.T
            error = x - 2 * _overlap(psi, measured)
            psi = ops.where(scored, _unit(psi + self.dt * (psi @ drift.T + x * measured)), psi)
            return (psi, ops.where(counts, sample, previous), started | counts), ops.where(scored, error**2 / 2, 0)

        column = signal.shape[0], 1
        psi = ops.broadcast_to(_unit(ops.view_as_complex(self.initial)), (signal.shape[0], self.bond_dim))
        first = psi, ops.zeros(column, self.dtype), ops.zeros(column, "bool")
        loss = ops.sum(ops.scan(step, first, (samples.T[..., None], valid.T[..., None]))[1], (0, 2))
        self.add_loss(ops.mean(loss))
        return loss


def _overlap(a: Tensor, b: Tensor) -> Tensor:
    """`Re a†b`, along the last axis."""
    return ops.sum(a.real * b.real + a.imag * b.imag, -1, keepdims=True)


def _unit(psi: Tensor) -> Tensor:
    return ops.multiply(psi, ops.rsqrt(_overlap(psi, psi)))
