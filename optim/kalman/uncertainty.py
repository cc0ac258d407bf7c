"""How far off a prediction may be: `sqrt(J P Jᵀ + r)`."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

from lamella.core import ops, tree
from lamella.core import primitives as p
from lamella.core.graph.autodiff import GradientTape
from lamella.core.tensor import Tensor
from lamella.core.transforms import chunked_map, element_gradient
from lamella.optim.kalman.ends import end_of
from lamella.optim.kalman.state import State


def deviations(who: object, state: State, predict: Callable[[Any], list[Tensor]], x: Any, rows: int) -> list[Tensor]:
    """For each output. A sample has `rows` elements in all, and no more Jacobian exists at once than in training."""

    def unknown(_: object = None) -> Exception:
        return ValueError(f"{who} has not measured the noise of these outputs.\nTrain the model with `fit` first.")

    def doubt(tape: GradientTape, y: Tensor, position: Tensor) -> Tensor:
        h = state.rescaled(state.flat(element_gradient(tape, y, state.weights, position)))[None]
        return ops.relu(ops.sum(h.T * state.covariance.times(h)))

    def of_sample(sample: Any) -> list[Tensor]:
        with GradientTape() as tape:
            outputs = predict(tree.map_structure(lambda part: part[None], sample))
        *cuts, units = accumulate(end_of(y).units for y in outputs)
        if units != state.noise.shape[0]:
            raise unknown()

        def deviation(y: Tensor, noise: Tensor) -> Tensor:
            doubts = chunked_map(lambda position: doubt(tape, y, position), ops.arange(ops.size(y)), state.rows)
            return ops.cast(ops.reshape(ops.sqrt(ops.reshape(doubts, (-1, len(noise))) + noise), y.shape[1:]), y.dtype)

        return list(map(deviation, outputs, ops.split(state.noise, cuts)))

    p.check(state.noise > 0, state.noise.value, unknown)
    results: list[Tensor] = chunked_map(of_sample, x, max(state.rows // max(rows, 1), 1))
    return results
