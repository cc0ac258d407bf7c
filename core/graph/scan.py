"""The loop primitive, whose body is a graph. Branches and `while` are loops that may skip steps."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

from lamella.core import primitives as p
from lamella.core.device import Array, ArrayModule
from lamella.core.dims import Size, product, resolve, symbols
from lamella.core.graph.graph import Graph
from lamella.core.state import current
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
                if not self.step or (outputs := self.step(inputs, self.sizes)) is None:
                    outputs = body.evaluate(inputs, dict(self.sizes))
                for index, value in zip(indices, outputs, strict=True):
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


Results: TypeAlias = tuple[dict[Tensor, Tensor], list[Tensor]]
"""Each carry's last value, under its placeholder, and the stacks."""


@dataclass
class Body:
    """A traced step.

    Attributes:
        carries: For each placeholder, its first value and its next.
        slices: For each placeholder, the tensor that it goes through.
        pinned: Nodes that stay in the step even if they depend on no placeholder, as those of a branch must.
    """

    carries: dict[Tensor, tuple[Tensor, Tensor]]
    slices: dict[Tensor, Tensor]
    stacked: list[Tensor]
    checks: list[Tensor]
    guard: Tensor | None = None
    pinned: Sequence[Tensor] = ()

    @property
    def outputs(self) -> list[Tensor]:
        return [after for _, after in self.carries.values()] + self.stacked

    @cached_property
    def varying(self) -> dict[Tensor, Sequence[Tensor]]:
        """The placeholders, then the nodes that the step must compute, each with what it reads."""
        found: dict[Tensor, Sequence[Tensor]] = dict.fromkeys([*self.carries, *self.slices], ())
        pinned = {*self.pinned, *self.checks}
        start = min((x.born for x in [*found, *pinned]), default=math.inf)
        for node in topological(self.outputs + self.checks, lambda x: () if x in found or x.born < start else x.inputs):
            if node not in found and (node in pinned or any(x in found for x in node.inputs)):
                found[node] = node.inputs
        return found

    def loop(self, length: Size, **options: Any) -> Results:
        """What is the same at each step is computed outside, and counters and the like in an earlier loop."""
        if self.guard is not None or not (light := self._light()):
            return self._scan(length, options)
        early, late = self._part(light), self._part(self.varying.keys() - light)
        read = [*early.carries, *late.outputs, *self.stacked]
        read += [x for node, operands in self.varying.items() if node not in light for x in operands]
        handed = [x for x in dict.fromkeys(read) if x in light and x not in self.slices]
        last, stacks = replace(early, stacked=handed)._scan(length, options)
        slices = self.slices | dict(zip(handed, stacks, strict=True))
        others, stacks = replace(late, slices=slices, stacked=self.stacked)._scan(length, options)
        return last | others, stacks

    def _part(self, nodes: set[Tensor]) -> Body:
        carries = {x: pair for x, pair in self.carries.items() if x in nodes}
        return replace(self, carries=carries, stacked=[], checks=[x for x in self.checks if x in nodes])

    def _light(self) -> set[Tensor]:
        """The small values that depend on no others, if they would keep a loop over a batch from being tiled."""
        needs = self.varying | {x: [after] for x, (_, after) in self.carries.items()}
        heavy = {x for x in needs if isinstance(x.op, p.Several) or symbols(*x.shape) or product(x.shape) > LIGHT}
        readers = defaultdict(list)
        for node, operands in needs.items():
            for x in operands:
                readers[x].append(node)
        heavy = set(topological(heavy, readers.__getitem__))
        light = needs.keys() - heavy
        computes = any(x not in self.slices and not isinstance(x.op, p.View | p.Marker) for x in light)
        return light if computes and any("batch" in symbols(*x.shape) for x in heavy) else set()

    def _scan(self, length: Size, options: dict[str, Any]) -> Results:
        given = {x: first for x, (first, _) in self.carries.items()} | self.slices
        read = [*self.outputs, *(x for operands in self.varying.values() for x in operands), self.guard]
        given |= {x: x for x in read if x is not None and x not in self.varying}
        guard = None if self.guard is None else next(i for i, x in enumerate(given) if x is self.guard)
        graph = Graph(list(given), self.outputs, self.checks)
        whole = Scan(graph, len(self.carries), len(self.slices), length, guard=guard, **options)(*given.values())
        if current.trace and (self.checks or guard is not None):  # it runs where it stands, read or not
            current.trace.checks.append(whole)
        results = [p.Item(index)(whole) for index in range(len(self.outputs))]
        return dict(zip(self.carries, results, strict=False)), results[len(self.carries) :]
