"""Trimming the ends of axes that are never read, or that hold only zeros.

Pooling drops the last row of an odd size, so the convolution before it need not compute that row, nor its
gradients multiply by it. A gradient that is trimmed as 0 has no sign, and gives no NaN with a factor
that is not finite.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lamella.core import primitives as p
from lamella.core.dims import Shape, Size, resolve, symbol, symbols, terms
from lamella.core.graph.graph import Graph, is_number
from lamella.core.graph.rewrites import simplify
from lamella.core.graph.trace import Trace
from lamella.core.ledger import derived_from
from lamella.core.state import using
from lamella.core.tensor import Tensor


@dataclass
class _Loops:
    """A primitive as loops, with the index that they give in its result and in each operand.

    Attributes:
        extents: Of the loops whose length is a constant.
        whole: Those that cannot be shortened.
    """

    extents: dict[str, int]
    result: Shape
    operands: Sequence[Shape]
    whole: Iterable[str] = ()

    def rises(self, position: Size) -> bool:
        return symbols(position) <= self.extents.keys() and min(terms(position).values()) >= 0

    def shorten(self, index: Shape, ends: Shape) -> None:
        """Leaves out the steps that lie wholly past the ends."""
        for position, end in zip(index, ends, strict=True):
            if self.rises(position) and isinstance(end, int):
                for name in symbols(position).difference(self.whole):
                    steps = (end - terms(position).get((), 0) - 1) // terms(position)[name,] + 1
                    self.extents[name] = min(self.extents[name], max(steps, 1))

    def reach(self, index: Shape, x: Tensor) -> Shape:
        last = {name: extent - 1 for name, extent in self.extents.items()}
        return tuple(
            resolve(position, last) + 1 if self.rises(position) and isinstance(size, int) else size
            for position, size in zip(index, x.shape, strict=True)
        )


class _Zeros(NamedTuple):
    """A node is 0 past `ends`, because its operands at the positions `factors` are."""

    ends: Shape
    factors: Sequence[int]


def _over(shape: Shape, prefix: str = "i") -> tuple[dict[str, int], Shape]:
    names = [f"{prefix}{axis}" for axis in range(len(shape))]
    extents = {name: size for name, size in zip(names, shape, strict=True) if isinstance(size, int)}
    return extents, tuple(map(symbol, names))


def _loops_of(node: Tensor) -> _Loops | None:
    extents, index = _over(node.shape)
    match node.op, node.inputs:
        case _, operands if any(0 in x.shape for x in (node, *operands)):
            return None
        case p.Elementwise(), operands:
            return _Loops(extents, index, [p.broadcast_index(index, x.shape) for x in operands])
        case p.Product() as op, [a, b]:
            summed, k = _over(op.summed(a, b), "k")
            return _Loops(extents | summed, index, op.sources(index, k, a, b))
        case p.Reduce(_, axes), [x]:
            extents, index = _over(x.shape)
            return _Loops(extents, tuple(i for axis, i in enumerate(index) if axis not in axes), [index])
        case p.Pad() as op, [x]:
            extents, index = _over(x.shape)
            return _Loops(extents, op.interior(x.shape).source(index, node), [index])
        case p.Reshape(), [x]:
            return _splitting(x, node) or _merging(x, node)
        case p.View() as op, [x]:
            return _Loops(extents, index, [op.source(index, x)])
    return None


def _splitting(coarse: Tensor, fine: Tensor) -> _Loops | None:
    """Of the axes that one is split into, only the first can be trimmed."""
    (extents, index), op = _over(fine.shape), p.Reshape(fine.shape)
    if (groups := op.groups(coarse)) is None:
        return None
    first = {
        f"i{axis}" for axes, size in zip(groups, coarse.shape, strict=True) if not symbols(size) for axis in axes[:1]
    }
    return _Loops(extents, index, [op.source(index, coarse)], extents.keys() - first)


def _merging(fine: Tensor, coarse: Tensor) -> _Loops | None:
    loops = _splitting(coarse, fine)
    return loops and replace(loops, result=loops.operands[0], operands=[loops.result])


def _factors(node: Tensor) -> Sequence[int]:
    """The operands where a 0 makes a 0."""
    match node.op, node.inputs:
        case p.MULTIPLY | p.Product(), _:
            return 0, 1
        case p.WHERE, [_, a, b]:
            return [1] if is_number(b, 0) else [2] if is_number(a, 0) else []
        case p.DIVIDE | p.NEGATIVE | p.Reduce(p.ADD) | p.Pad() | p.View(), _:
            return [0]
    return []


def _each(choose: Callable[[Any, Any], Size], a: Shape, b: Shape) -> Shape:
    """Run-time sizes are never trimmed: those of `a` stand."""
    return tuple(x if symbols(x, y) else choose(x, y) for x, y in zip(a, b, strict=True))


def _zeros_in(graph: Graph) -> dict[Tensor, _Zeros]:
    """Those of a slice's gradient, for as long as the arithmetic on them is linear: `g / abs(g)` must still be NaN."""
    found, gradients = dict[Tensor, _Zeros](), set[Tensor]()

    def is_short(x: Tensor) -> bool:
        return x in found and found[x].ends != x.shape

    def ends(node: Tensor, factors: Iterable[int]) -> Shape:
        if not (loops := _loops_of(node)):
            return node.shape
        for i in factors:
            loops.shorten(loops.operands[i], found[node.inputs[i]].ends)
        return loops.reach(loops.result, node)

    for node in graph.operations:
        first, count = isinstance(node.op, p.Pad) and node.op.is_gradient, sum(x in gradients for x in node.inputs)
        if not (first or count):
            continue
        gradients.add(node)
        factors = [i for i in _factors(node) if is_short(node.inputs[i])]
        if node.op in (p.ADD, p.SUBTRACT) and all(map(is_short, node.inputs)):
            found[node] = _Zeros(_each(max, ends(node, [0]), ends(node, [1])), [])
        elif first or (factors and count == 1):
            found[node] = _Zeros(ends(node, factors), factors)
    return found


def _trimmed_shapes(graph: Graph) -> dict[Tensor, list[Shape]]:
    """For the nodes that could do with less: the shape to make, then that of each operand."""
    zeros, shapes = _zeros_in(graph), dict[Tensor, list[Shape]]()
    needed = {x: x.shape for x in graph.outputs + graph.checks}
    for node in reversed(graph.operations):
        made, *reads = whole = [x.shape for x in (node, *node.inputs)]
        if (node in zeros or needed[node] != made or isinstance(node.op, p.Slice)) and (loops := _loops_of(node)):
            loops.shorten(loops.result, needed[node])
            if node in zeros and not isinstance(node.op, p.View):  # zeros that are read will come from a pad
                loops.shorten(loops.result, zeros[node].ends)
                for i in zeros[node].factors:
                    loops.shorten(loops.operands[i], zeros[node.inputs[i]].ends)
            made = _each(max, needed[node], loops.reach(loops.result, node))
            reads = list(map(loops.reach, loops.operands, node.inputs))
        if [made, *reads] != whole:
            shapes[node] = [made, *reads]
        for x, ends in zip(node.inputs, reads, strict=True):
            needed[x] = _each(max, needed.get(x, ends), ends)
    return shapes


def _cut(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else p.Slice((0,) * x.ndim, (1,) * x.ndim, shape)(x)


def trimmed(graph: Graph) -> Graph:
    """A simplified graph with less to multiply, or the same one."""
    shapes = _trimmed_shapes(graph)
    if not any(isinstance(node.op, p.Product) for node in shapes):
        return graph
    new: dict[Tensor, Tensor] = {}
    with using(trace=Trace(), device="cpu"):
        for node in graph.operations:
            made, *reads = shapes.get(node) or [x.shape for x in (node, *node.inputs)]
            op: Any = node.op
            with derived_from(node):
                op = replace(op, shape=made) if node in shapes and hasattr(op, "shape") else op
                y = op(*(_cut(new.get(x, x), shape) for x, shape in zip(node.inputs, reads, strict=True)))
                y = _cut(y, _each(min, made, y.shape))
                new[node] = y if y.shape == made else p.Pad((0,) * y.ndim, (1,) * y.ndim, made)(y)
    return simplify(Graph(graph.inputs, *([new.get(x, x) for x in roots] for roots in (graph.outputs, graph.checks))))
