"""The likelihood of a hidden Markov model."""

import math
from typing import Any

from lamella.core import primitives as p
from lamella.core.convert import TensorLike, as_tensor, floating
from lamella.core.dims import same_shape, static
from lamella.core.errors import ShapeError
from lamella.core.graph.symbolic import deferrable
from lamella.core.ops import reductions
from lamella.core.ops.arithmetic import exp, isfinite, log, stop_gradient, where
from lamella.core.ops.creation import ones, zeros
from lamella.core.ops.loops import recurrent
from lamella.core.ops.shapes import broadcast_to, moveaxis, squeeze
from lamella.core.tensor import Tensor

__all__ = ["hmm_log_prob"]


def _peak(x: Tensor, axis: int) -> Tensor:
    peak = stop_gradient(reductions.max(x, axis, keepdims=True))
    return p.only(isfinite(peak), peak)


def _log_total(x: Tensor, axis: int) -> Tensor:
    """`logsumexp`, with a gradient of 0, not NaN, where all is -inf."""
    peak = _peak(x, axis)
    total = reductions.sum(exp(x - peak), axis)
    return where(total == 0, -math.inf, log(where(total == 0, 1, total)) + squeeze(peak, axis))


@deferrable
def hmm_log_prob(log_init: TensorLike, log_trans: TensorLike, log_obs: TensorLike, mask: TensorLike = None) -> Tensor:
    """The log-probability of a sequence, summed over all paths of hidden states. Leading axes broadcast.

    Args:
        log_init: `(..., S)`, for the state at the first step.
        log_trans: `(..., S, S)`, from the row's state to the column's.
        log_obs: `(..., T, S)`, for each step's observation in each state.
        mask: `(..., T)`. Steps where it is false are skipped, and a sequence with no other gives 0.

    >>> float(hmm_log_prob([0.0], [[-1.0]], [[-2.0], [-3.0]]))
    -6.0
    """
    init, trans, obs = floating(log_init, log_trans, log_obs)
    valid = ones(obs.shape[-2:-1], "bool") if mask is None else as_tensor(mask, "bool")
    states = obs.shape[-1:]
    tails = init.shape[-1:] + trans.shape[-2:] + valid.shape[-1:]
    if obs.ndim < 2 or not same_shape(tails, states * 3 + obs.shape[-2:-1]):
        given = [static(x.shape) for x in (init, trans, obs, valid)[: 3 if mask is None else 4]]
        raise ShapeError(
            f"hmm_log_prob got shapes {given}, but expected (..., S), (..., S, S), (..., T, S) and for a mask "
            "(..., T).\nGive each the same S states."
        )
    batch = p.broadcast_shapes("hmm_log_prob", init.shape[:-1], trans.shape[:-2], obs.shape[:-2], valid.shape[:-1])

    def step(trans: Tensor, state: Any, x: Any) -> Any:
        (alpha, _, started), (seen, counts) = state, x
        after = where(started, _log_total(alpha[..., None] + trans, -2), alpha) + seen
        peak = _peak(after, -1)  # taken out at each step, so that a long sequence costs alpha no digits
        return (where(counts, after - peak, alpha), p.only(counts, peak), started | counts), None

    first = broadcast_to(init, batch + states), zeros((*batch, 1), obs.dtype), zeros((*valid.shape[:-1], 1), "bool")
    steps = moveaxis(obs, -2, 0), moveaxis(valid, -1, 0)[..., None]
    (_, peaks, _), (alpha, _, started) = recurrent(step, trans, first, steps)  # it keeps S values a step, not S * S
    return p.only(started[..., 0], _log_total(alpha, -1) + reductions.sum(peaks[..., 0], 0))
