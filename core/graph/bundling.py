"""Sums over the ranks that have one type, and do not wait for each other, share a message."""

from collections import defaultdict

from lamella.core import primitives as p
from lamella.core.dims import product
from lamella.core.graph.graph import Graph
from lamella.core.graph.order import prerequisites
from lamella.core.graph.rewrites import simplify
from lamella.core.tensor import Tensor


def bundled(graph: Graph) -> Graph:
    graph = simplify(graph)
    rounds: dict[Tensor, int] = {}
    messages: dict[tuple[int, str], list[Tensor]] = defaultdict(list)
    for node, needs in prerequisites(graph).items():
        rounds[node] = max((rounds[x] for x in needs), default=0) + isinstance(node.op, p.AllReduce)
        if isinstance(node.op, p.AllReduce):
            messages[rounds[node], node.dtype].append(node)

    new: dict[Tensor, Tensor] = {}
    for node in sorted(rounds, key=rounds.__getitem__):
        if not isinstance(node.op, p.AllReduce):
            new[node] = node.op(*(new.get(x, x) for x in node.inputs))  # type: ignore[misc]
        elif node not in new:
            sums = messages[rounds[node], node.dtype]
            flat = [p.Reshape((product(x.shape),))(new.get(x.inputs[0], x.inputs[0])) for x in sums]
            message = node.op((join := p.Concatenate(0))(*flat))
            for x, part, start in zip(sums, flat, join.starts(*flat), strict=False):
                new[x] = p.Reshape(x.shape)(p.slice_axis(message, 0, start, part.shape[0]))
    return Graph(graph.inputs, *([new.get(x, x) for x in nodes] for nodes in (graph.outputs, graph.checks)))
