"""Identities that make a graph simpler. The driver also merges equal nodes and drops dead ones."""

from collections import Counter
from collections.abc import Callable, Hashable
from itertools import pairwise
from typing import Any

from lamella.core import primitives as p
from lamella.core.device import to_host
from lamella.core.dims import product, symbols
from lamella.core.graph.graph import Graph, is_constant, is_number, placeholder
from lamella.core.graph.splitting import has_complex, rejoined, split
from lamella.core.graph.trace import Trace
from lamella.core.ledger import derived_from
from lamella.core.state import using
from lamella.core.tensor import Tensor
from lamella.core.tree import topological


def drop_marker(node: Tensor) -> Tensor | None:
    """Markers matter only to differentiation, which is done."""
    match node:
        case Tensor(p.Item(index), [Tensor(p.CustomGradient(), operands)]):
            return operands[index]
    return node.inputs[0] if isinstance(node.op, p.Marker) else None


def drop_idle_movement(node: Tensor) -> Tensor | None:
    match node:
        case Tensor(p.Reshape() | p.Broadcast() | p.Concatenate(), [x]) if x.shape == node.shape:
            return x
        case Tensor(p.Slice(_, steps) | p.Pad(_, steps), [x]) if x.shape == node.shape and set(steps) <= {1}:
            return x
        case Tensor(p.Transpose(axes), [x]) if list(axes) == sorted(axes):
            return x
    return None


def merge_views(node: Tensor) -> Tensor | None:
    """Two reshapes, broadcasts or transposes in a row are one."""
    match node:
        case Tensor(p.Reshape() as outer, [Tensor(p.Reshape(), [x])]):
            return outer(x)
        case Tensor(p.Broadcast() as outer, [Tensor(p.Broadcast(), [x])]):
            return outer(x)
        case Tensor(p.Reshape(shape), [Tensor(p.Broadcast(), [x])]) if x.shape == ():
            return p.Broadcast(shape)(x)
        case Tensor(p.Transpose(outer), [Tensor(p.Transpose(inner), [x])]):
            return p.Transpose(tuple(inner[axis] for axis in outer))(x)
    return None


def broadcast_last(node: Tensor) -> Tensor | None:
    """Arithmetic on a broadcast is done once for each distinct value."""
    if isinstance(node.op, p.Elementwise) and any(isinstance(x.op, p.Broadcast) for x in node.inputs):
        return p.Broadcast(node.shape)(
            node.op(*(x.inputs[0] if isinstance(x.op, p.Broadcast) else x for x in node.inputs))
        )
    return None


def drop_unit_factor(node: Tensor) -> Tensor | None:
    match node:
        case Tensor(p.MULTIPLY | p.DIVIDE, [x, one]) if is_number(one, 1):
            return x
        case Tensor(p.MULTIPLY, [one, x]) if is_number(one, 1):
            return x
    return None


def drop_single_reduction(node: Tensor) -> Tensor | None:
    """A reduction of one element is a reshape, and a product with one term is elementwise."""
    match node:
        case Tensor(p.Reduce(_, axes), [x]) if all(x.shape[axis] == 1 for axis in axes):
            return p.Reshape(node.shape)(x)
        case Tensor(p.Contract(batch, inner) as op, [a, b]) if product(op.summed(a, b)) == 1:
            split = a.ndim - inner
            left = p.Reshape((*node.shape[:split], *[1] * (node.ndim - split)))(a)
            return p.MULTIPLY(left, p.Reshape((*node.shape[:batch], *[1] * (split - batch), *node.shape[split:]))(b))
    return None


def join_pads(node: Tensor) -> Tensor | None:
    """A sum of padded blocks that lie end to end, as the gradient of a split is, is their concatenation."""
    pending, pads = [node], list[Any]()
    while pending and node.op is p.ADD:
        term = pending.pop()
        if term.shape != node.shape or not (term.op is p.ADD or isinstance(term.op, p.Pad)) or len(pads) > 64:
            return None
        pending += term.inputs if term.op is p.ADD else ()
        pads += [] if term.op is p.ADD else [term]
    axes = {axis for x in pads for axis, size in enumerate(x.inputs[0].shape) if size != node.shape[axis]}
    if len(axes) != 1 or any(set(x.op.steps) != {1} or symbols(*x.op.starts) for x in pads):
        return None
    (axis,), pads = axes, sorted(pads, key=lambda x: x.op.starts)
    if any(a.op.starts[axis] + a.inputs[0].shape[axis] != b.op.starts[axis] for a, b in pairwise(pads)):
        return None
    whole = p.Concatenate(axis)
    parts = [part for x in pads for part in (x.inputs[0].inputs if x.inputs[0].op == whole else x.inputs)]
    return p.Pad(pads[0].op.starts, pads[0].op.steps, node.shape)(whole(*parts))


def pad_before_convolving(node: Tensor) -> Tensor | None:
    """Kernels test no bounds: they read a copy with a border of zeros, which convolutions may share."""
    match node:
        case Tensor(p.Convolve(strides, dilations, padding) as op, [x, kernel]) if padding:
            return p.Convolve(strides, dilations)(op.padded(x), kernel)
    return None


RULES: list[Callable[[Tensor], Tensor | None]] = [
    drop_marker,
    drop_idle_movement,
    merge_views,
    broadcast_last,
    drop_unit_factor,
    drop_single_reduction,
    join_pads,
    pad_before_convolving,
]


def simplify(graph: Graph, fired: Counter[str] | None = None) -> Graph:
    """An equal graph, with fresh inputs, to which no rule applies. `fired` counts the rules used."""
    with using(trace=Trace(), device="cpu"):
        if has_complex(graph):
            return rejoined(_simplified(split(graph), fired), graph.outputs)
        return _simplified(graph, fired)


def _simplified(graph: Graph, fired: Counter[str] | None) -> Graph:
    inputs = [placeholder(x) for x in graph.inputs]
    new = dict(zip(graph.inputs + inputs, inputs + inputs, strict=True))
    known: dict[Hashable, Tensor] = {}

    def visit(root: Tensor) -> Tensor:
        for old in topological([root], lambda x: () if x in new or is_constant(x) else x.inputs):
            if old not in new:
                with derived_from(old):
                    node = constant(old) if is_constant(old) else apply(old.op, [new[x] for x in old.inputs])
                new[old] = new[node] = node
        return new[root]

    def constant(node: Tensor) -> Tensor:
        array = to_host(node.array)
        key = (node.spec, array.tobytes()) if array.size == 1 else node
        return known.setdefault(key, Tensor.of(array))

    def apply(op: Any, operands: list[Tensor]) -> Tensor:
        key = op, *map(id, operands)
        if key not in known:
            known[key] = rewritten(op(*operands))
        return known[key]

    def rewritten(node: Tensor) -> Tensor:
        if is_constant(node):
            return constant(node)
        for rule in RULES:
            if (better := rule(node)) is not None:
                if fired is not None:
                    fired[rule.__name__] += 1
                return visit(better)
        return node

    return Graph(inputs, [visit(x) for x in graph.outputs], [visit(x) for x in graph.checks])
