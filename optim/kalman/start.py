"""Bringing a regression output's last layer to the scale of its targets, so that those need no standardizing."""

from lamella.core import ops
from lamella.core.tensor import Tensor
from lamella.optim.kalman.observations import ENOUGH_SAMPLES, Regression, or_one
from lamella.optim.kalman.state import State

EARLY_SAMPLES, JUMP = 320, 16
"""Within this many samples, a variance this many times the first estimate shows that it was a poor one."""


def _can_centre(output: Regression) -> bool:
    return output.end.linear and len(output.targets) >= ENOUGH_SAMPLES


def target_variance(output: Regression, before: Tensor, seen: Tensor) -> Tensor:
    """For each unit; 0 until the targets have shown one. If the output cannot be centred, their mean square."""
    y, weights = output.by_unit(output.targets), output.weights
    centre = output.mean(y, weights) if _can_centre(output) else 0
    variance = output.mean(ops.square(y - centre), weights)
    telling = (variance > (1e-7 * centre) ** 2) & (variance > JUMP * before)
    return ops.where(telling & ((before == 0) | (seen < EARLY_SAMPLES)), variance, before)


def fit_to_targets(state: State, output: Regression, before: Tensor, variance: Tensor) -> None:
    """Scales the layer's first variances. Until `before` is known, it is also shrunk to the targets and centred."""
    kernel, bias, linear, _ = output.end
    # What follows a layer may squash it, so small targets are then no reason to trust its first weights.
    old, new = (or_one(x) if linear else ops.maximum(ops.mean(x), 1) for x in (before, variance))
    for weight in kernel, bias:
        if weight is not None and weight in state.scales:
            state.scales[weight].assign(state.scales[weight] * ops.sqrt(new / old))
    if not _can_centre(output):
        return
    first = (before == 0) & ops.any(output.by_unit(output.weights), 0)
    product = output.by_unit(output.term.y_pred) - (0 if bias is None else bias)
    centre, shrink = output.mean(product, output.weights), ops.ones_like(variance)
    if kernel is not None and kernel in state.scales:
        shrink = ops.minimum(ops.sqrt(new / output.mean(ops.square(product - centre), output.weights)), 1)
        kernel.assign(kernel * ops.cast(ops.where(first, shrink, 1), kernel.dtype))
    if bias is not None and bias in state.scales:
        bias.assign(ops.where(first, output.mean(output.targets, output.weights) - shrink * centre, bias))
