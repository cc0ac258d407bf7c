"""Taking complex values out of a graph and its loops, so that only real ones are left to compile."""

from dataclasses import replace
from itertools import accumulate, count
from typing import Any, TypeAlias

from lamella.core import primitives as p
from lamella.core.dtypes import COMPLEX
from lamella.core.graph.graph import Graph, is_constant
from lamella.core.graph.scan import Scan
from lamella.core.primitives.complex import IMAG, JOIN, REAL
from lamella.core.tensor import Tensor

Parts: TypeAlias = dict[Tensor, list[Tensor]]
"""For each node, the one or two real tensors that stand for it."""


def has_complex(graph: Graph) -> bool:
    bodies = (x.op.body for x in graph.nodes if isinstance(x.op, Scan))
    return any(x.dtype in COMPLEX for x in graph.inputs + graph.nodes) or any(map(has_complex, bodies))


def split(graph: Graph) -> Graph:
    """Complex inputs are parted at once, and each complex output becomes two real ones."""
    parts = _rebuilt(graph, {x: _parted(x) for x in graph.inputs})
    return Graph(graph.inputs, _flat(parts, graph.outputs), _flat(parts, graph.checks))


def rejoined(graph: Graph, outputs: list[Tensor]) -> Graph:
    """With outputs like these again. A join is never folded, since no kernel could copy the constant."""
    rest = iter(graph.outputs)
    joined = [
        Tensor(*x.spec, None, JOIN, (next(rest), next(rest))) if x.dtype in COMPLEX else next(rest) for x in outputs
    ]
    return Graph(graph.inputs, joined, graph.checks)


def _parted(x: Tensor) -> list[Tensor]:
    return [REAL(x), IMAG(x)] if x.dtype in COMPLEX else [x]


def _flat(parts: Parts, nodes: Any) -> list[Tensor]:
    return [part for x in nodes for part in parts[x]]


def _rebuilt(graph: Graph, inputs: Parts) -> Parts:
    parts = dict(inputs)
    results: dict[Tensor, dict[int, list[Tensor]]] = {}
    for node in graph.nodes:
        op: Any = node.op
        if is_constant(node):
            parts[node] = _parted(node)
        elif op is JOIN:
            parts[node] = list(map(p.Broadcast(node.shape), _flat(parts, node.inputs)))
        elif op is REAL or op is IMAG:
            parts[node] = [parts[node.inputs[0]][op is IMAG]]
        elif isinstance(op, p.Marker):
            parts[node] = parts[node.inputs[0]]
        elif isinstance(op, p.CustomGradient):
            results[node] = {index: parts[x] for index, x in enumerate(node.inputs)}
        elif isinstance(op, Scan):
            parts[node], results[node] = _loop(op, [parts[x] for x in node.inputs], graph.wanted[node])
        elif isinstance(op, p.Item):
            parts[node] = results[node.inputs[0]][op.index]
        else:
            parts[node] = [op(*_flat(parts, node.inputs))]
    return parts


def _loop(
    scan: Scan, operands: list[list[Tensor]], wanted: tuple[int, ...]
) -> tuple[list[Tensor], dict[int, list[Tensor]]]:
    """The loop with two real carries, slices or stacks for each complex one, and its results by their old index."""
    given = zip(scan.body.inputs, operands, strict=True)
    indices = sorted({*range(scan.carries), *wanted})
    body = Graph(scan.body.inputs, [scan.values[i] for i in indices], scan.body.checks)
    parts = _rebuilt(body, {x: [Tensor(x.shape, part.dtype) for part in operand] for x, operand in given})
    starts = list(accumulate(map(len, operands), initial=0))
    whole = replace(
        scan,
        body=Graph(*(_flat(parts, nodes) for nodes in (body.inputs, body.outputs, body.checks))),
        carries=starts[scan.carries],
        slices=starts[scan.carries + scan.slices] - starts[scan.carries],
        guard=None if scan.guard is None else starts[scan.guard],
    )(*(part for operand in operands for part in operand))
    position = count()
    return [whole], {i: [p.Item(next(position))(whole) for _ in parts[scan.values[i]]] for i in indices}
