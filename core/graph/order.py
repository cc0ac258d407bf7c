"""What each operation of a graph waits for."""

from typing import Any

from lamella.core.graph.graph import Graph, is_constant
from lamella.core.primitives import Positions
from lamella.core.tensor import Tensor
from lamella.core.tree import topological


def prerequisites(graph: Graph) -> dict[Tensor, list[Tensor]]:
    """For each operation, its operands and the operations that set its sizes. Those come before it."""
    counters = {node.op.count: node for node in graph.operations if isinstance(node.op, Positions)}

    def needs(node: Any) -> list[Tensor]:
        sized = [counters[name] for name in sorted(node.op.symbols() & counters.keys())]
        return [x for x in (*node.inputs, *sized) if x.op and not is_constant(x)]

    return {node: needs(node) for node in topological(graph.operations, needs)}
