"""The loop primitive, whose body is a graph, and its gradient."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from lamella.core import primitives as p
from lamella.core.device import Array, ArrayModule
from lamella.core.dims import Size, resolve
from lamella.core.graph.backward import backward, filled
from lamella.core.graph.graph import Graph, placeholder
from lamella.core.tensor import Grads, Op, Spec, Tensor
from lamella.core.tree import topological


@dataclass(frozen=True)
class Item(Op):
    """One of the results of a primitive that has several."""

    index: int

    def infer(self, whole: Any) -> Spec:
        return Spec(*whole.op.results[self.index])

    def run(self, *arrays: Array) -> Array:
        return arrays[0][self.index]

    def gradient(self, dy: Tensor, y: Tensor, whole: Tensor) -> Any:
        return ({self.index: dy},)


@dataclass(frozen=True, eq=False)
class Scan(Op):
    """Runs `body` once for each index along axis 0 of its sliced operands.

    Operands, and the body's inputs: the carries, the slices, then the tensors it closes over.
    Results: the last carries, the body's other outputs stacked, then the carries that each step
    began with, stacked, which the gradient needs. The compiler drops those that nothing reads.
    """

    body: Graph
    carries: int
    slices: int
    length: Size
    reverse: bool
    sizes: Mapping[str, int] = field(default_factory=dict, repr=False)

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def results(self) -> list[Spec]:
        carried = self.body.inputs[: self.carries]
        stacked = self.body.outputs[self.carries :] + carried
        return [x.spec for x in carried] + [Spec((self.length, *x.shape), x.dtype) for x in stacked]

    def infer(self, *inputs: Tensor) -> Spec:
        return Spec((), "float32")  # stands for all the results, and lets gradients through

    def _is_symbolic(self) -> bool:
        return True

    def sized(self, sizes: Mapping[str, int]) -> Scan:
        return replace(self, sizes=sizes)

    def evaluate(self, xp: ArrayModule, *arrays: Array) -> list[Array]:
        carry, sliced, captured = self.split(arrays)
        stacks = [
            xp.empty([resolve(size, self.sizes) for size in shape], dtype)
            for shape, dtype in self.results[self.carries :]
        ]
        for step in range(resolve(self.length, self.sizes))[:: -1 if self.reverse else 1]:
            outputs = self.body.evaluate([*carry, *(x[step, ...] for x in sliced), *captured], self.sizes)
            for stack, value in zip(stacks, outputs[self.carries :] + carry, strict=True):
                stack[step] = value
            carry = outputs[: self.carries]
        return carry + stacks

    def split(self, items: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        end = self.carries + self.slices
        return list(items[: self.carries]), list(items[self.carries : end]), list(items[end:])

    def gradient(self, dy: dict[int, Tensor], y: Tensor, *inputs: Tensor) -> Grads:
        """A scan in the other direction, which repeats each step from the carry it began with."""
        carried, sliced, captured = self.split(self.body.inputs)
        steps = self.body.outputs + carried  # each result, as one step sees it
        upstream, leaves = {i: placeholder(steps[i]) for i in sorted(dy)}, set(self.body.inputs)
        while True:  # only carries that the result depends on get a gradient: zero times infinity would be NaN
            seeds = [(steps[i], gradient) for i, gradient in upstream.items()]
            found = backward(seeds, leaves.__contains__, lambda x: x not in leaves)
            if not (reached := {i: placeholder(x) for i, x in enumerate(carried) if x in found and i not in upstream}):
                break
            upstream |= reached
        active = [i for i in upstream if i < self.carries]

        slices = {x: Item(len(self.body.outputs) + i)(y) for i, x in enumerate(carried)}
        slices |= dict(zip(sliced, self.split(inputs)[1], strict=True))
        slices |= {upstream[i]: dy[i] for i in dy if i >= self.carries}
        stacks = _Stacks(slices)
        later = {x: stacks.stacked(found[x]) for x in sliced if x in found}
        later |= {x: stacks.summed(found[x]) for x in captured if x in found}

        first, stacked = loop(
            {upstream[i]: dy.get(i, filled(0, carried[i])) for i in active},
            slices,
            [found.get(carried[i], filled(0, carried[i])) for i in active] + stacks.wanted,
            [],
            self.length,
            not self.reverse,
        )
        slices |= dict(zip(stacks.wanted, stacked, strict=True))
        gradients = dict(zip((carried[i] for i in active), first, strict=True))
        return [later.get(x, gradients.get(x)) for x in self.body.inputs]


def loop(
    carries: dict[Tensor, Tensor],
    slices: dict[Tensor, Tensor],
    outputs: list[Tensor],
    checks: list[Tensor],
    length: Size,
    reverse: bool,
) -> tuple[list[Tensor], list[Tensor]]:
    """Applies a `Scan` to a traced body; the dicts map its placeholders to their operands.

    Whatever depends on no placeholder is computed once, outside. Gives (last carries, stacks).
    """
    varying = {*carries, *slices}
    start = min((x.born for x in varying), default=np.inf)
    order = topological(outputs + checks, lambda x: x.inputs if x.born > start else ())
    for node in order:
        if isinstance(node.op, p.Check) or any(x in varying for x in node.inputs):
            varying.add(node)
    used = outputs + [x for node in order if node in varying for x in node.inputs]
    captured = list(dict.fromkeys(x for x in used if x not in varying))
    scan = Scan(Graph([*carries, *slices, *captured], outputs, checks), len(carries), len(slices), length, reverse)
    whole = scan(*carries.values(), *slices.values(), *captured)
    results = [Item(index)(whole) for index in range(len(outputs))]
    return results[: len(carries)], results[len(carries) :]


Later: TypeAlias = Callable[[], Tensor]


class _Stacks:
    """Plans what a backward loop stacks, so that a weight's gradient is one product after the loop."""

    def __init__(self, known: dict[Tensor, Tensor]) -> None:
        self.known = known
        self.wanted: list[Tensor] = []

    def stacked(self, x: Tensor) -> Later:
        if isinstance(x.op, p.Transpose) and x not in self.known:
            inner, axes = self.stacked(x.inputs[0]), (0, *(axis + 1 for axis in x.op.axes))
            return lambda: p.Transpose(axes)(inner())
        if x not in self.known and x not in set(self.wanted):
            self.wanted.append(x)
        return lambda: self.known[x]

    def summed(self, x: Tensor) -> Later:
        """The sum of `x` over all steps."""
        op = x.op
        if isinstance(op, p.Reshape | p.Transpose | p.Pad) or op is p.ADD:
            parts = [self.summed(part) for part in x.inputs]
            return lambda: op(*(part() for part in parts))
        if isinstance(op, p.Contract):
            a, b = map(self.stacked, x.inputs)
            at, product = (x.inputs[0].ndim, op.batch + op.inner), p.Contract(op.batch, op.inner + 1)
            return lambda: product(_steps_to(a(), at[0]), _steps_to(b(), at[1]))
        axes = op.axes if isinstance(op, p.Reduce) and op.combine is p.ADD else ()
        stack = self.stacked(x.inputs[0] if axes else x)
        return lambda: p.Reduce(p.ADD, (0, *(axis + 1 for axis in axes)))(stack())


def _steps_to(stack: Tensor, axis: int) -> Tensor:
    return p.Transpose((*range(1, axis + 1), 0, *range(axis + 1, stack.ndim)))(stack)
