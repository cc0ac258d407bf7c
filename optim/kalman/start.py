"""The first update brings a regression output to the scale of its targets, so that those need no standardizing."""

from lamella.core import ops
from lamella.core import primitives as p
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable
from lamella.optim.kalman.observations import ENOUGH_SAMPLES, Regression, or_one
from lamella.optim.kalman.state import State


def _bare(x: Tensor) -> Tensor:
    """What `x` is a view of, as far as its last axis stays the same."""
    match x:
        case Tensor(p.Alias() | p.Reshape(), [source]) if source.shape[-1:] == x.shape[-1:]:
            return _bare(source)
        case Tensor(p.Transpose(axes), [source]) if axes[-1] == x.ndim - 1:
            return _bare(source)
    return x


def _linear_end(y: Tensor) -> tuple[Variable | None, Variable | None]:
    """The kernel and the bias, if `y` was computed as a product with the one, plus the other."""
    bias = None
    match _bare(y):
        case Tensor(p.ADD, [product, Tensor(p.Read(variable))]) if variable.shape == y.shape[-1:]:
            y, bias = product, variable
    match _bare(y):
        case Tensor(p.Product(), [_, kernel]) if isinstance(read := _bare(kernel).op, p.Read) and kernel.ndim > 1:
            return read.variable, bias
    return None, None


def target_variance(output: Regression, before: Tensor, seen: Tensor) -> Tensor:
    """For each unit. Fed a few samples at a time, it is their mean square, until there have been enough."""
    y, weights, count = output.by_unit(output.targets), output.weights, len(output.targets)
    centre = output.mean(y, weights) if count >= ENOUGH_SAMPLES else 0
    variance = output.mean(ops.square(y - centre), weights)
    variance = (seen * before + count * ops.where(variance > (1e-7 * centre) ** 2, variance, 0)) / (seen + count)
    return ops.where(seen < ENOUGH_SAMPLES, variance, before)


def fit_to_targets(state: State, output: Regression, before: Tensor, variance: Tensor) -> None:
    """Scales the last layer's first variances. A first batch also shrinks it to the targets' spread and centres it."""
    (kernel, bias), first = _linear_end(output.term.y_pred), state.samples == 0
    before, variance = or_one(before), or_one(variance)
    for weight in kernel, bias:
        if weight is not None and weight in state.scales:
            state.scales[weight].assign(state.scales[weight] * ops.sqrt(variance / before))
    if len(output.targets) < ENOUGH_SAMPLES:
        return
    product = output.by_unit(output.term.y_pred) - (0 if bias is None else bias)
    centre, shrink = output.mean(product, output.weights), ops.ones_like(variance)
    if kernel is not None and kernel in state.scales:
        shrink = ops.minimum(ops.sqrt(variance / output.mean(ops.square(product - centre), output.weights)), 1)
        kernel.assign(kernel * ops.cast(ops.where(first, shrink, 1), kernel.dtype))
    if bias is not None and bias in state.scales:
        centred = output.mean(output.targets, output.weights) - shrink * centre
        bias.assign(ops.where(first & ops.any(output.by_unit(output.weights), 0), centred, bias))
