"""The loop primitive, whose body is a graph. Branches and `while` are loops that may skip steps."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

from lamella.core import primitives as p
from lamella.core.device import Array, ArrayModule
from lamella.core.dims import Size, product, resolve, symbols
from lamella.core.graph.graph import Graph
from lamella.core.tensor import Grads, Spec, Tensor
from lamella.core.tree import topological

LIGHT = 64
"""Values of at most this many elements, such as counters and random keys, cost nothing to stack."""


@dataclass(frozen=True, eq=False)
class Scan(p.Several):
    """Runs `body` once for each index along axis 0 of its sliced operands.

    Its operands, and the body's inputs, are the carries, the slices, then the tensors that it closes
    over. Its results are the last carries, then a stack over the steps of each other one of `values`.

    Attributes:
        guard: The position of a boolean input. A step for which it is false is skipped: the carries
            stay as they are, and the stacks get zeros.
        recompute: Whether the gradient repeats each step, where it would otherwise read stacks.
    """

    body: Graph
    carries: int
    slices: int
    length: Size
    _: KW_ONLY
    reverse: bool = False
    guard: int | None = None
    recompute: bool = False
    sizes: Mapping[str, int] = field(default_factory=dict, repr=False)

    __eq__, __hash__ = object.__eq__, object.__hash__

    @cached_property
    def values(self) -> list[Tensor]:
        """Each result, as one step sees it. Only those that are read are ever stacked."""
        return self.body.outputs + self.body.inputs[: self.carries] + self.body.operations

    def result(self, index: int, *inputs: Tensor) -> Spec:
        shape, dtype = self.values[index].spec
        return Spec(shape if index < self.carries else (self.length, *shape), dtype)

    def symbols(self) -> set[str]:
        return symbols(self.length).union(*(node.op.symbols() for node in self.body.operations if node.op))

    def sized(self, sizes: Mapping[str, int]) -> Scan:
        return replace(self, sizes=sizes)

    def split(self, items: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        end = self.carries + self.slices
        return list(items[: self.carries]), list(items[self.carries : end]), list(items[end:])

    def needed(self, wanted: Iterable[int]) -> tuple[list[int], Graph]:
        """The results that must be computed for these, carries first, and a body that gives them."""
        indices = sorted({*wanted, *(i for i in range(self.carries) if i == self.guard)})
        while True:
            body = Graph(self.body.inputs, [self.values[i] for i in indices], self.body.checks)
            read = {*body.outputs, *(x for node in body.operations for x in node.inputs)}
            if not (more := {i for i in range(self.carries) if body.inputs[i] in read} - set(indices)):
                return indices, body
            indices = sorted({*indices, *more})

    def evaluate(self, xp: ArrayModule, *arrays: Array) -> dict[int, Array]:
        (indices, body), (carry, sliced, captured) = self.needed(self.wanted), self.split(arrays)
        specs = {i: self.result(i) for i in indices if i >= self.carries}
        stacks = {i: xp.zeros([resolve(n, self.sizes) for n in shape], dtype) for i, (shape, dtype) in specs.items()}
        for step in range(resolve(self.length, self.sizes))[:: -1 if self.reverse else 1]:
            inputs = [*carry, *(x[step, ...] for x in sliced), *captured]
            if self.guard is None or inputs[self.guard]:
                for index, value in zip(indices, body.evaluate(inputs, dict(self.sizes)), strict=True):
                    if index in stacks:
                        stacks[index][step] = value
                    else:
                        carry[index] = value
            elif self.guard < self.carries:
                break
        return dict(enumerate(carry)) | stacks

    def gradient(self, dy: dict[int, Tensor], y: Tensor, *inputs: Tensor) -> Grads:
        from lamella.core.graph.unwinding import unwind  # it builds another loop

        return unwind(self, dy, y)


@dataclass
class Body:
    """A traced step. The dicts map its placeholders to their operands, and `outputs` begin with the next carries.

    Attributes:
        pinned: Nodes that stay in the step even if they depend on no placeholder, as those of a branch must.
    """

    carries: dict[Tensor, Tensor]
    slices: dict[Tensor, Tensor]
    outputs: list[Tensor]
    checks: list[Tensor]
    guard: Tensor | None = None
    pinned: Sequence[Tensor] = ()

    def varying(self) -> list[Tensor]:
        """The placeholders, then the nodes that the step must compute, each after its operands."""
        found, pinned = dict.fromkeys([*self.carries, *self.slices]), set(self.pinned)
        start = min((x.born for x in [*found, *pinned]), default=math.inf)

        def operands(x: Tensor) -> Sequence[Tensor]:
            return () if x in self.carries or x in self.slices or x.born < start else x.inputs

        for node in topological(self.outputs + self.checks, operands):
            if node in pinned or isinstance(node.op, p.Check) or any(x in found for x in operands(node)):
                found[node] = None
        return list(found)

    def loop(self, length: Size, **options: bool) -> list[Tensor]:
        """The last carries, then the other outputs stacked. What is the same at each step is computed outside."""
        varying = self.varying()
        if self.guard is None and (light := self._light(varying)):
            return self._light_part_first(varying, light, length, options)
        return self._scan(varying, length, options)

    def _scan(self, varying: list[Tensor], length: Size, options: dict[str, Any]) -> list[Tensor]:
        given = self.carries | self.slices
        used = self.outputs + [x for node in varying[len(given) :] for x in node.inputs]
        inside = set(varying)
        given |= {x: x for x in [*used, self.guard] if x is not None and x not in inside}
        guard = None if self.guard is None else next(i for i, x in enumerate(given) if x is self.guard)
        graph = Graph(list(given), self.outputs, self.checks)
        whole = Scan(graph, len(self.carries), len(self.slices), length, guard=guard, **options)(*given.values())
        return [p.Item(index)(whole) for index in range(len(self.outputs))]

    def _light(self, varying: list[Tensor]) -> set[Tensor]:
        """The small values that depend on no others, if they would keep a loop over a batch from being tiled."""
        after = dict(zip(self.carries, self.outputs, strict=False))
        heavy = {x for x in varying if isinstance(x.op, p.Several) or symbols(*x.shape) or product(x.shape) > LIGHT}
        while more := {x for x in varying if x not in heavy and heavy & set([after[x]] if x in after else x.inputs)}:
            heavy |= more
        light = set(varying) - heavy
        computes = any(x not in self.slices and not isinstance(x.op, p.View | p.Marker) for x in light)
        return light if computes and any("batch" in symbols(*x.shape) for x in heavy) else set()

    def _light_part_first(
        self, varying: list[Tensor], light: set[Tensor], length: Size, options: dict[str, Any]
    ) -> list[Tensor]:
        """Two loops, of which the second takes the light values as slices."""
        after, stacked = dict(zip(self.carries, self.outputs, strict=False)), self.outputs[len(self.carries) :]
        early, late = ({x: v for x, v in self.carries.items() if (x in light) == side} for side in (True, False))
        used = [*early, *map(after.__getitem__, late), *stacked]
        used += [x for node in varying if node not in light for x in node.inputs]
        handed = [x for x in dict.fromkeys(used) if x in light and x not in self.slices]

        def run(carries: dict[Tensor, Tensor], more: dict[Tensor, Tensor], outputs: list[Tensor]) -> list[Tensor]:
            checks = [x for x in self.checks if (x in light) == (carries is early)]
            part = Body(carries, self.slices | more, [after[x] for x in carries] + outputs, checks, None, self.pinned)
            results = part._scan(part.varying(), length, options)
            last.update(zip(carries, results, strict=False))
            return results[len(carries) :]

        last: dict[Tensor, Tensor] = {}
        stacks = run(late, dict(zip(handed, run(early, {}, handed), strict=True)), stacked)
        return [last[x] for x in self.carries] + stacks
