"""Finding, in the recorded graph, the last layer that led to an output."""

from collections import deque
from typing import NamedTuple

from lamella.core import primitives as p
from lamella.core.dims import product
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable


class End(NamedTuple):
    """If it is `linear`, the output is a product with `kernel`, plus `bias`, in some shape.

    Attributes:
        units: How many neighbouring elements of the output each have a scale and a noise of their own.
    """

    kernel: Variable | None
    bias: Variable | None
    linear: bool
    units: int


def _bare(x: Tensor) -> Tensor:
    """What `x` is, in another shape."""
    match x:
        case Tensor(p.Alias() | p.Reshape(), [source]):
            return _bare(source)
        case Tensor(p.Slice(_, steps), [source]) if source.shape == x.shape and set(steps) == {1}:
            return _bare(source)
    return x


def _variable(x: Tensor) -> Variable | None:
    """The one that `x` shows with the same last axis."""
    match x:
        case Tensor(p.Read(variable)):
            return variable  # type: ignore[no-any-return]
        case Tensor(p.Reshape(), [source]) if source.shape[-1:] == x.shape[-1:]:
            return _variable(source)
        case Tensor(p.Transpose(axes), [source]) if axes[-1] == x.ndim - 1:
            return _variable(source)
    return None


def _affine(y: Tensor) -> tuple[Variable, Variable | None] | None:
    y, bias = _bare(y), None
    if y.op is p.ADD and (bias := _variable(y.inputs[1])) is not None and bias.shape == y.shape[-1:]:
        y = _bare(y.inputs[0])
    match y:
        case Tensor(p.ScatterAdd(), [Tensor(p.MULTIPLY, [_, Tensor(p.Gather(), [factor, _])]), _]):  # a sparse product
            kernel = _variable(factor)
        case _:
            kernel = _variable(y.inputs[1]) if isinstance(y.op, p.Product) else None
    return None if kernel is None or kernel.ndim < 2 else (kernel, bias)


def end_of(y: Tensor) -> End:
    if (affine := _affine(y)) and product(y.shape[1:]) % affine[0].shape[-1] == 0:
        return End(*affine, True, affine[0].shape[-1])
    pending, seen, units = deque([y]), {y}, int(y.shape[-1]) if y.ndim > 1 else 1
    while pending:
        if affine := _affine(node := pending.popleft()):
            return End(*affine, False, units)
        pending += [x for x in node.inputs if x not in seen]
        seen.update(node.inputs)
    return End(None, None, False, units)
