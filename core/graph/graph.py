"""A graph: the tensors that lie between some inputs and some outputs."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import blake2b
from typing import Any

import numpy as np

from lamella.core.device import Array, to_host
from lamella.core.primitives import Broadcast, Item, Positions, Several
from lamella.core.tensor import Tensor
from lamella.core.tree import topological


def placeholder(like: Tensor) -> Tensor:
    return Tensor(like.shape, like.dtype)


def is_constant(node: Tensor) -> bool:
    """Whether the value is known already. A broadcast stays an op, since its array would be large."""
    return node.array is not None and not isinstance(node.op, Broadcast)


def is_number(x: Tensor, number: int) -> bool:
    return x.shape == () and x.array is not None and x.array.item() == number


@dataclass(eq=False, repr=False)
class Graph:
    """`checks` must pass for the outputs to count. Two graphs with one `repr` compute the same."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    checks: list[Tensor] = field(default_factory=list)

    @cached_property
    def nodes(self) -> list[Tensor]:
        """All but the inputs, each after its operands."""
        inputs = set(self.inputs)
        reached = topological(self.checks + self.outputs, lambda x: () if x in inputs or is_constant(x) else x.inputs)
        return [node for node in reached if node not in inputs]

    @property
    def operations(self) -> list[Tensor]:
        return [node for node in self.nodes if not is_constant(node)]

    @cached_property
    def wanted(self) -> dict[Tensor, tuple[int, ...]]:
        """For each node with several results, those that are read."""
        wanted: dict[Tensor, tuple[int, ...]] = defaultdict(tuple)
        for node in self.operations:
            if isinstance(node.op, Item):
                wanted[node.inputs[0]] += (node.op.index,)
        return wanted

    def evaluate(self, arrays: Sequence[Array], sizes: dict[str, int], steps: Mapping[Tensor, Any] = {}) -> list[Array]:
        """Runs one primitive at a time, with NumPy or CuPy. Sizes that depend on data are added to `sizes`."""
        values = {node: node.array for node in self.nodes} | dict(zip(self.inputs, arrays, strict=True))
        uses = Counter(self.outputs + [x for node in self.operations for x in node.inputs])
        for node in self.operations:
            assert node.op
            op = (
                replace(node.op, wanted=self.wanted[node], step=steps.get(node))
                if isinstance(node.op, Several)
                else node.op
            )
            values[node] = op.sized(sizes).run(*(values[x] for x in node.inputs))
            if isinstance(op, Positions):
                sizes[op.count] = len(values[node])
            for x in node.inputs:
                uses[x] -= 1
                if not uses[x]:
                    del values[x]
        return [values[node] for node in self.outputs]

    @cached_property
    def _text(self) -> str:
        names = {node: f"%{index}" for index, node in enumerate(self.inputs + self.nodes)}
        lines = [f"{names[x]}: {x.dtype}{list(x.shape)}" for x in self.inputs]
        for node in self.nodes:
            if is_constant(node):
                array = to_host(node.array)
                source = (
                    repr(array.item()) if array.size == 1 else blake2b(np.ravel(array).view("uint8").data).hexdigest()
                )
            else:
                source = f"{node.op} {' '.join(names[x] for x in node.inputs)}"
            lines.append(f"{names[node]}: {node.dtype}{list(node.shape)} = {source}")
        return "\n".join([*lines, f"return {' '.join(names[x] for x in self.outputs)}"])

    def __repr__(self) -> str:
        return self._text
