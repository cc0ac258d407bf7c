"""Tracing a Python step into a loop, with its effects: assignments, checks and added terms."""

from collections.abc import Callable
from typing import Any, TypeAlias

from lamella.core import primitives as p
from lamella.core import tree
from lamella.core.dims import Size
from lamella.core.dtypes import is_float
from lamella.core.errors import Untraceable
from lamella.core.graph.graph import placeholder
from lamella.core.graph.scan import Body
from lamella.core.graph.trace import Trace
from lamella.core.state import current, using
from lamella.core.tensor import Tensor, clock
from lamella.core.variable import Variable

Step: TypeAlias = Callable[[Any, Any], tuple[Any, Any]]


def slice_of(x: Tensor) -> Tensor:
    return Tensor(x.shape[1:], x.dtype)


def traced_loop(
    outer: Trace,
    step: Step,
    init: Any,
    xs: Any,
    length: Size,
    guard: Callable[[Any], Tensor] | None = None,
    **options: bool,
) -> tuple[Any, Any]:
    """The last carry and the stacked outputs. A step runs only if `guard`, of its carry, is true."""
    # A variable that the body assigns, such as a random counter, becomes one more carry.
    variables: dict[Variable, Tensor] = {}
    while True:
        since, inner = next(clock), outer.nested()
        carry, x = tree.map_structure(placeholder, init), tree.map_structure(slice_of, xs)
        inner.assigned |= variables
        with using(trace=inner):
            after, y = step(carry, x)
        changed = [
            v for v, value in inner.assigned.items() if v not in variables and outer.assigned.get(v) is not value
        ]
        if not changed:
            break
        if current.tapes and (weights := [v.path for v in changed if v.trainable and is_float(v.dtype)]):
            raise Untraceable(f"it assigns the trainable {weights} inside a loop that may be differentiated")
        variables |= {variable: Tensor(variable.shape, variable.dtype) for variable in changed}

    carries = {before: outer.read(variable) for variable, before in variables.items()}
    carries |= dict(zip(tree.flatten(carry), tree.flatten(init), strict=True))
    slices = dict(zip(tree.flatten(x), tree.flatten(xs), strict=True))
    outputs = [inner.assigned[variable] for variable in variables], after, y, list(inner.terms.values())
    body = Body(carries, slices, tree.flatten(outputs), inner.checks, guard and guard(carry))
    if body.guard is not None and body.guard not in carries:
        made = tree.topological(body.outputs + body.checks, lambda x: x.inputs if x.born > since else ())
        # Variables are read outside, where a tape collects their gradients.
        body.pinned = [x for x in made if x.born > since and x.op and x.array is None and not isinstance(x.op, p.Read)]
    assigned, last, stacks, terms = tree.pack_sequence_as(outputs, body.loop(length, **options))
    outer.assigned |= dict(zip(variables, assigned, strict=True))
    for owner, parts in zip(inner.terms, terms, strict=True):
        outer.terms.setdefault(owner, []).extend(map(p.Reduce(p.ADD, (0,)), parts))
    return last, stacks
