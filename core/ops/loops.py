"""Loops whose bodies are traced once, so that compile time does not grow with their length."""

from collections.abc import Callable
from typing import Any, TypeAlias

from lamella.core import tree
from lamella.core.convert import as_tensor
from lamella.core.dims import Size, assume_nonnegative, same, same_shape
from lamella.core.dtypes import is_float
from lamella.core.errors import ShapeError, Untraceable, require
from lamella.core.graph.graph import placeholder
from lamella.core.graph.scan import loop
from lamella.core.graph.symbolic import deferrable
from lamella.core.graph.trace import Trace
from lamella.core.ops.creation import zeros
from lamella.core.ops.shapes import as_size, stack, unstack
from lamella.core.state import current, using
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable

Step: TypeAlias = Callable[[Any, Any], tuple[Any, Any]]


@deferrable
def scan(
    f: Step, init: Any, xs: Any = None, length: Any = None, reverse: bool = False, unroll: int = 1
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` for each `x` along axis 0 of `xs`; gives the last carry and the stacked `y`.

    Everything may be nested. `unroll` is a hint, and changes nothing.

    >>> scan(lambda total, x: (total + x, total + x), 0, as_tensor([1, 2, 3]))[1].numpy()
    array([1, 3, 6], dtype=int32)
    """
    carry, xs = tree.map_structure(as_tensor, (init, xs))
    lengths: list[Any] = [x.shape[0] if x.shape else None for x in tree.flatten(xs)]
    lengths += [] if length is None else [as_size(length)]
    if not lengths or any(size is None or not same(size, lengths[0]) for size in lengths):
        raise ShapeError(f"scan got the lengths {lengths}, but expected one, from axis 0 of `xs` or from `length`.")

    require(assume_nonnegative(lengths[0]), "scan", "length", lengths[0], "at least 0")

    def step(before: Any, x: Any) -> tuple[Any, Any]:
        after, y = tree.map_structure(as_tensor, tuple(f(before, x)))
        old, new = tree.flatten(before), tree.flatten(after)
        if len(old) != len(new) or not all(
            a.dtype == b.dtype and same_shape(a.shape, b.shape) for a, b in zip(old, new, strict=True)
        ):
            raise ShapeError(
                f"scan got a carry of {[tuple(x.spec) for x in new]} from a step, but expected "
                f"{[tuple(x.spec) for x in old]}.\nGive `init` the shapes and dtypes that a step returns."
            )
        return tree.pack_sequence_as(before, new), y

    if current.trace:
        return _traced(current.trace, step, carry, xs, lengths[0], reverse)
    return _eager(step, carry, xs, lengths[0], reverse)


def _slice_of(x: Tensor) -> Tensor:
    return Tensor(x.shape[1:], x.dtype)


def _eager(step: Step, carry: Any, xs: Any, length: int, reverse: bool) -> tuple[Any, Any]:
    if length == 0:
        with using(trace=Trace()):
            _, y = step(tree.map_structure(placeholder, carry), tree.map_structure(_slice_of, xs))
        return carry, tree.map_structure(lambda x: zeros((0, *x.shape), x.dtype), y)
    ys: list[Any] = [None] * length
    slices = [unstack(x) for x in tree.flatten(xs)]
    for index in range(length)[:: -1 if reverse else 1]:
        carry, ys[index] = step(carry, tree.pack_sequence_as(xs, [x[index] for x in slices]))
    return carry, tree.map_structure(lambda *steps: stack(steps), *ys)


def _traced(outer: Trace, step: Step, init: Any, xs: Any, length: Size, reverse: bool) -> tuple[Any, Any]:
    # A variable that the body assigns, such as a random counter, becomes one more carry.
    variables: dict[Variable, Tensor] = {}
    while True:
        carry, x = tree.map_structure(placeholder, init), tree.map_structure(_slice_of, xs)
        inner = outer.nested()
        inner.assigned |= variables
        with using(trace=inner):
            after, y = step(carry, x)
        changed = [
            v for v, value in inner.assigned.items() if v not in variables and outer.assigned.get(v) is not value
        ]
        if not changed:
            break
        if current.tapes and (
            weights := [variable.path for variable in changed if variable.trainable and is_float(variable.dtype)]
        ):
            raise Untraceable(f"it assigns the trainable {weights} inside a loop that may be differentiated")
        variables |= {variable: Tensor(variable.shape, variable.dtype) for variable in changed}

    carries = {before: outer.read(variable) for variable, before in variables.items()}
    carries |= dict(zip(tree.flatten(carry), tree.flatten(init), strict=True))
    outputs = [inner.assigned[variable] for variable in variables] + tree.flatten((after, y))
    slices = dict(zip(tree.flatten(x), tree.flatten(xs), strict=True))
    last, stacks = loop(carries, slices, outputs, inner.checks, length, reverse)
    outer.assigned |= dict(zip(variables, last, strict=False))
    return tree.pack_sequence_as(init, last[len(variables) :]), tree.pack_sequence_as(y, stacks)
