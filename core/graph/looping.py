"""Tracing a Python step into a loop, with its effects: assignments, checks and added terms."""

from collections.abc import Callable
from typing import Any, TypeAlias

from lamella.core import primitives as p
from lamella.core import tree
from lamella.core.dims import Size
from lamella.core.dtypes import is_float
from lamella.core.errors import Untraceable
from lamella.core.graph.backward import filled
from lamella.core.graph.batching import vectorized
from lamella.core.graph.graph import placeholder
from lamella.core.graph.scan import Body
from lamella.core.graph.trace import Trace
from lamella.core.state import current, using
from lamella.core.tensor import Tensor, clock
from lamella.core.variable import Variable

Step: TypeAlias = Callable[[Any, Any], tuple[Any, Any]]

FIRST_ROOM = 8
"""The steps that a `while_loop` can keep for its gradient, until a run needs more. Unused room costs time too."""


def slice_of(x: Tensor) -> Tensor:
    return Tensor(x.shape[1:], x.dtype)


def traced_loop(
    outer: Trace,
    step: Step,
    init: Any,
    xs: Any,
    length: Size,
    guard: Callable[[Any], Tensor] | None = None,
    vectorize: bool = False,
    **options: bool,
) -> tuple[Any, Any]:
    """The last carry and the stacked outputs. A step runs only if `guard`, of its carry, is true."""
    first, structure = tree.take_apart(init)
    moving = set(range(len(first)))
    variables: list[Variable] = []  # one that the step assigns, such as a random counter, is one more carry
    while True:  # each trace may show what the step really carries, and in which types
        since, inner = next(clock), outer.nested()
        held = {variable: Tensor(variable.shape, variable.dtype) for variable in variables}
        before = [placeholder(x) if i in moving else x for i, x in enumerate(first)]
        carry, x = structure.unflatten(before), tree.map_structure(slice_of, xs)
        inner.assigned |= held
        with using(trace=inner):
            after, y = step(carry, x)
        after = tree.flatten(after)
        changed = [v for v, value in inner.assigned.items() if v not in held and outer.assigned.get(v) is not value]
        still = {i for i in moving if after[i] is before[i]}
        if not (changed or still or any(a.dtype != b.dtype for a, b in zip(first, after, strict=True))):
            break
        if current.tapes and (weights := [v.path for v in changed if v.trainable and is_float(v.dtype)]):
            raise Untraceable(f"it assigns the trainable {weights} inside a loop that may be differentiated")
        first = [p.cast(a, b.dtype) for a, b in zip(first, after, strict=True)]
        variables, moving = variables + changed, moving - still

    totals = {placeholder(term): (owner, term) for owner, terms in inner.terms.items() for term in terms}
    carries = {value: (outer.read(variable), inner.assigned[variable]) for variable, value in held.items()}
    carries |= {before[i]: (first[i], after[i]) for i in sorted(moving)}
    carries |= {total: (filled(0, total), total + term) for total, (_, term) in totals.items()}
    slices = dict(zip(tree.flatten(x), tree.flatten(xs), strict=True))
    body = Body(carries, slices, tree.flatten(y), inner.checks, guard and guard(carry))
    if guard:  # what may not run stays inside. Variables are read outside, where a tape collects their gradients.
        made = tree.topological(body.outputs + body.checks, lambda x: x.inputs if x.born > since else ())
        body.pinned = [x for x in made if x.born > since and x.op and x.array is None and not isinstance(x.op, p.Read)]
    outer.carried.update(held)
    last, stacks = vectorized(body, length) if vectorize else body.loop(length, **options)
    outer.assigned |= {variable: last[value] for variable, value in held.items()}
    for total, (owner, _) in totals.items():
        outer.terms.setdefault(owner, []).append(last[total])
    return structure.unflatten(last.get(x, x) for x in before), tree.pack_sequence_as(y, stacks)
