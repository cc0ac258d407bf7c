"""Fusion: which values get a buffer. Every other one is computed inside the kernel that uses it."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

from lamella.core import primitives as p
from lamella.core.dims import product
from lamella.core.graph.graph import Graph, is_constant
from lamella.core.graph.scan import Scan
from lamella.core.tensor import Tensor

MAX_DEPTH = 48
"""Longer chains are cut, which bounds recursion and the size of a kernel."""

REPEATS = 4
"""How many cheap operations in a row may be computed again by each kernel that needs them."""

_CHEAP = p.ADD, p.SUBTRACT, p.MULTIPLY, p.NEGATIVE, p.RELU, p.EQUAL, p.LESS, p.LESS_EQUAL, p.WHERE


def is_native(node: Tensor) -> bool:
    """Whether the node can be lowered. The others are evaluated between compiled parts."""
    match node.op:
        case p.Elementwise(native=dtypes):
            return node.inputs[-1].dtype in dtypes
        case Scan(body=body):
            return all(map(is_native, body.operations))
    return not isinstance(node.op, p.Argsort | p.CumulativeSum | p.Positions | p.Eigenvectors | p.AllReduce)


def stored_values(graph: Graph, sinks: Mapping[int, Hashable]) -> set[Tensor]:
    """The operations that need a buffer. Outputs with equal `sinks`, by position, will share a kernel.

    A value is stored if it is costly, or would otherwise be computed more than once. That is judged
    by its sites: a site is a kernel, and the views through which that kernel reads the value.
    """
    sites: dict[Tensor, set[tuple[Hashable, ...]]] = defaultdict(set)
    depth: dict[Tensor, int] = defaultdict(int)
    repeated: dict[Tensor, int] = defaultdict(int)
    reread: set[Tensor] = set()
    stored: set[Tensor] = set()
    for position, output in enumerate(graph.outputs):
        sites[output].add((sinks.get(position, position),))

    for node in reversed(graph.nodes):
        op = node.op
        if is_constant(node):
            continue
        if isinstance(op, p.View):
            keep = False
        elif isinstance(op, p.Elementwise | p.Gather):
            keep = node in reread or (len(sites[node]) > 1 and not (_is_cheap(node) and repeated[node] < REPEATS))
        else:
            keep = not isinstance(op, p.Iota | p.SizeOf)
        if keep or depth[node] >= MAX_DEPTH:
            stored.add(node)
            sites[node], depth[node], repeated[node] = {(id(node),)}, 0, 0
        for position, x in enumerate(node.inputs[:1] if isinstance(op, p.Check) else node.inputs):
            sites[x] |= {(*site, op) for site in sites[node]} if isinstance(op, p.View) else sites[node]
            depth[x] = max(depth[x], depth[node] + 1)
            repeated[x] = max(repeated[x], repeated[node] + (len(sites[node]) > 1 and not isinstance(op, p.View)))
            if _rereads(node, position) or (isinstance(op, p.View) and node in reread):
                reread.add(x)
    return stored


def _is_cheap(node: Tensor) -> bool:
    """Whether computing it again reads no more memory than loading it would."""
    return node.op in _CHEAP and sum(product(x.shape) == product(node.shape) for x in node.inputs) <= 1


def _rereads(node: Tensor, position: int) -> bool:
    """Whether the node reads elements of an operand several times, or needs it laid out in memory."""
    x = node.inputs[position]
    match node.op:
        case p.Reshape() as op:
            return op.groups(x) is None
        case p.Gather() if position == 0:
            return True
        case p.Elementwise() | p.Broadcast() | p.Gather():
            return product(x.shape) != product(node.shape)
    return isinstance(node.op, p.Product | Scan)
