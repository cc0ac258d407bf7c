"""A graph: the tensors that lie between some inputs and some outputs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b

import numpy as np

from lamella.core.device import Array, to_host
from lamella.core.primitives import Broadcast
from lamella.core.tensor import Tensor
from lamella.core.tree import topological


def placeholder(like: Tensor) -> Tensor:
    return Tensor(like.shape, like.dtype)


def is_constant(node: Tensor) -> bool:
    """Whether the value is known already. A broadcast stays an op, since its array would be large."""
    return node.array is not None and not isinstance(node.op, Broadcast)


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

    def evaluate(self, arrays: Sequence[Array], sizes: Mapping[str, int]) -> list[Array]:
        """Runs the graph one primitive at a time, with NumPy or CuPy."""
        values = {node: node.array for node in self.nodes} | dict(zip(self.inputs, arrays, strict=True))
        uses = Counter(self.outputs + [x for node in self.operations for x in node.inputs])
        for node in self.operations:
            assert node.op
            values[node] = node.op.sized(sizes).run(*(values[x] for x in node.inputs))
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
                    repr(array.item()) if array.size == 1 else blake2b(np.ascontiguousarray(array).data).hexdigest()
                )
            else:
                source = f"{node.op} {' '.join(names[x] for x in node.inputs)}"
            lines.append(f"{names[node]}: {node.dtype}{list(node.shape)} = {source}")
        return "\n".join([*lines, f"return {' '.join(names[x] for x in self.outputs)}"])

    def __repr__(self) -> str:
        return self._text
