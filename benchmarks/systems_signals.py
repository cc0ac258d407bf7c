"""The signal systems, each at its usual size and at ten times that: one compiled forward pass and gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np

import lamella
from lamella import ops
from lamella.layers.continuous_mps import ContinuousMPS

Step = Callable[[], object]


def floats(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, "float32")


def warmed(function: Callable[..., Any], *args: Any, batched: int = 0) -> Step:
    step = lamella.jit(function, batched)
    step(*args)
    return lambda: step(*args)


def mps(time: int = 200, bond_dim: int = 8) -> Step:
    layer = ContinuousMPS(bond_dim)
    layer.build((None, None))
    step = lamella.value_and_grad(lambda x, _: ops.sum(layer(x)), 1)
    return warmed(lambda x: step(x, layer.trainable_weights), floats(32, time), batched=1)


def hmm(time: int = 200, states: int = 16) -> Step:
    step = lamella.value_and_grad(lambda obs, init, trans: ops.sum(ops.hmm_log_prob(init, trans, obs)), (0, 1, 2))
    return warmed(step, floats(32, time, states), floats(states), floats(states, states), batched=1)


def wpe(time: int = 200, taps: int = 10) -> Step:
    step = lamella.value_and_grad(lambda y, g: ops.sum(abs(ops.wpe_filter(y, g, 3)) ** 2), (0, 1))
    return warmed(step, ops.view_as_complex(floats(65, 4, time, 2)), ops.view_as_complex(floats(65, taps, 4, 4, 2)))


def blur(points: int = 10_000, directions: int = 6) -> Step:
    neighbors = np.random.default_rng(0).integers(-1, points, (points, directions, 2), "int32")
    step = lamella.value_and_grad(lambda values, neighbors: ops.sum(ops.permutohedral_blur(values, neighbors) ** 2))
    return warmed(step, np.pad(floats(points, 8) / 2**directions, [(1, 1), (0, 0)]), neighbors)


CASES: dict[str, Callable[[int], Step]] = {
    "ContinuousMPS, time": lambda scale: mps(time=200 * scale),
    "ContinuousMPS, bond_dim": lambda scale: mps(bond_dim=8 * scale),
    "hmm_log_prob, time": lambda scale: hmm(time=200 * scale),
    "hmm_log_prob, states": lambda scale: hmm(states=16 * scale),
    "wpe_filter, time": lambda scale: wpe(time=200 * scale),
    "wpe_filter, taps": lambda scale: wpe(taps=10 * scale),
    "permutohedral_blur, points": lambda scale: blur(points=10_000 * scale),
    "permutohedral_blur, directions": lambda scale: blur(directions=6 * scale),
}
WORK = {"ContinuousMPS, bond_dim": 100, "hmm_log_prob, states": 100}
"""How much the arithmetic grows, where that is not tenfold."""
