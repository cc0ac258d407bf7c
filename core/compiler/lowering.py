"""Lowering: a kernel for each stored value, with the values that are not stored written into it."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from lamella.core import primitives as p
from lamella.core.compiler.fusion import stored_values
from lamella.core.compiler.kernel import (
    ROW,
    Axes,
    Buffer,
    Kernel,
    Loop,
    Lowered,
    Place,
    Statement,
    Support,
    dense_strides,
    kernels_in,
    load,
    loop_axes,
    moved,
    reduced,
    size_of,
    stride,
)
from lamella.core.compiler.merging import drop_unread, in_place, merge
from lamella.core.device import Array
from lamella.core.dims import BATCH, Shape, Size, divide_exactly, dot, product, resolve, symbol, symbols
from lamella.core.graph.graph import Graph, is_constant
from lamella.core.graph.rewrites import simplify
from lamella.core.graph.scan import Scan
from lamella.core.scalar import Scalar, constant, select, transform
from lamella.core.tensor import Spec, Tensor
from lamella.core.tree import topological

Reader: TypeAlias = Callable[[Shape], Scalar]
"""Gives a tensor's element at an index."""


def lower(
    graph: Graph, updated: Sequence[int], sizes: Mapping[str, int] | None = None
) -> tuple[Lowered, dict[Buffer, Array]]:
    """The statements of a graph, and the constants that they read.

    The last outputs of the graph are new values for the inputs at the positions `updated`.
    Given the likely `sizes`, it may use scatters that overwrite, which must then run in order.
    """
    count = len(graph.outputs) - len(updated)
    inputs = [_external(x.spec) for x in graph.inputs]
    outputs = [_external(x.spec) for x in graph.outputs[:count]]
    lowering = _Lowering(itertools.count(), {}, _thin_scatters(graph, sizes) if sizes is not None else set())
    targets = {position: place.at for position, place in enumerate(outputs)}
    updates = {count + position: inputs[index].at for position, index in enumerate(updated)}
    compute, commit = lowering.graph(graph, [place.at for place in inputs], targets, updates)
    drop_unread(compute, commit)
    return Lowered([x.buffer for x in inputs], [x.buffer for x in outputs], compute, commit), lowering.constants


def _thin_scatters(graph: Graph, sizes: Mapping[str, int]) -> set[Tensor]:
    """Those that reach few rows of a table, as an embedding's gradient does, and are read element by element."""
    factors = [x for node in graph.operations if isinstance(node.op, p.Product | Scan) for x in node.inputs]
    viewed = set(topological(factors, lambda x: x.inputs if isinstance(x.op, p.View) else ()))

    def is_thin(node: Tensor, axis: int, updates: Tensor, indices: Tensor) -> bool:
        whole_rows = axis == node.ndim - 2 and indices.shape == (*updates.shape[:-1], 1) != updates.shape
        one_table = whole_rows and product(node.shape) == node.shape[axis] * updates.shape[-1]
        return one_table and 2 * resolve(product(indices.shape), sizes) < resolve(node.shape[axis], sizes)

    scatters = (node for node in graph.operations if node not in viewed)
    return {x for x in scatters if isinstance(x.op, p.ScatterAdd) and is_thin(x, x.op.axis, *x.inputs)}


def _external(spec: Spec) -> Place:
    return Place(Buffer(spec.dtype, product(spec.shape), external=True), dense_strides(spec.shape))


def _scratch(spec: Spec) -> Place:
    """New memory, with the batch outermost wherever its axis is, so that a tile of rows is one block."""
    shape = spec.shape
    order = sorted(range(len(shape)), key=lambda axis: divide_exactly(shape[axis], BATCH) is None)
    strides = dense_strides(tuple(shape[axis] for axis in order))
    return Place(Buffer(spec.dtype, product(shape)), tuple(strides[order.index(axis)] for axis in range(len(shape))))


def _stack(spec: Spec) -> Place:
    """New memory with one block for each step, so that a loop goes through it in order."""
    length, step = spec.shape[0], _scratch(Spec(spec.shape[1:], spec.dtype))
    if length == 0 or "batch" in symbols(length, step.buffer.row):
        return _scratch(spec)
    return Place(Buffer(spec.dtype, product(spec.shape), steps=length), (step.buffer.size, *step.strides))


def _zeros(spec: Spec, place: Place) -> Kernel:
    axes, index = loop_axes(spec.shape)
    return Kernel(axes, {place.at(index): constant(0, spec.dtype)})


def _running_sums(body: Graph, carried: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """The outputs that only add a reduction to their own carry, with that reduction."""
    uses = Counter(body.outputs + [x for node in body.operations for x in node.inputs])
    found: dict[int, Tensor] = {}
    for position, before in carried.items():
        match after := body.outputs[position]:
            case Tensor(p.ADD, [total, Tensor(p.Product() | p.Reduce(p.ADD)) as term]) if total is before:
                if uses[before] == uses[after] == 1 and term.shape == before.shape:
                    found[position] = term
    terms = Counter(found.values())
    return {position: term for position, term in found.items() if uses[term] == terms[term]}


@lru_cache(256)  # expressions share their parts
def _density(x: Scalar) -> float:
    """The likely share of nonzeros: a mask keeps half, and a test for equality a quarter."""
    match x.kind, x.args:
        case "select", [condition, a, b]:
            return _density(condition) * _density(a) + (1 - _density(condition)) * _density(b)
        case "mul", [a, b]:
            return _density(a) * _density(b)
        case "div" | "neg" | "cast", [a, *_]:
            return _density(a)
        case "constant", _:
            return float(x.data != 0)
    return 0.25 if x.kind == "eq" else 0.5 if x.dtype == "bool" else x.data.buffer.density if x.kind == "load" else 1


def _support(x: Tensor, index: Shape) -> Support:
    """If `x` is a view of something padded: where the index lies within what was padded, along each axis."""
    if isinstance(x.op, p.View) and not (isinstance(x.op, p.Reshape) and x.op.groups(x.inputs[0]) is None):
        return _support(x.inputs[0], x.op.source(index, x.inputs[0]))
    if not isinstance(x.op, p.Pad):
        return {}
    spans = zip(index, x.op.starts, x.op.steps, x.inputs[0].shape, x.shape, strict=True)
    return {size_of(i - start): size for i, start, step, size, whole in spans if step == 1 and size != whole}


def _at_step(stack: Reader, step: Shape) -> Reader:
    return lambda index: stack(step + index)


class _Lowering:
    """Lowers one graph. The body of each loop gets its own."""

    def __init__(self, names: Iterator[int], constants: dict[Buffer, Array], thin: set[Tensor]) -> None:
        self.names, self.constants, self.thin = names, constants, thin
        self.statements: list[Statement] = []
        self.readers: dict[Tensor, Reader] = {}
        self.results: dict[Tensor, dict[int, Place]] = {}
        self.totals: dict[Tensor, list[Place]] = defaultdict(list)
        self.homes: dict[Tensor, Place] = {}
        self.elements: dict[tuple[int, Shape], Scalar] = {}

    def graph(
        self, graph: Graph, inputs: list[Reader], targets: Mapping[int, Reader], updates: Mapping[int, Reader]
    ) -> tuple[list[Statement], list[Statement]]:
        """Statements that write outputs, by position, to `targets`, and those that then write `updates`."""
        self.readers |= dict(zip(graph.inputs, inputs, strict=True))
        stored = stored_values(graph, {position: graph.outputs[position].shape for position in updates})
        for node in graph.nodes:
            made = len(self.statements)
            if is_constant(node):
                self.readers[node] = self.constant(node)
            elif isinstance(node.op, Scan):
                self.results[node] = self.scan(node.op, node.inputs, graph.wanted[node])
            elif node in self.thin:
                self.readers[node] = self.thin_scatter(node, *node.inputs)
            elif node in stored:
                self.store(node)
            for kernel in kernels_in(self.statements[made:]):
                kernel.born = kernel.born or node.born
        for position, target in targets.items():
            index = loop_axes((x := graph.outputs[position]).shape)[1]
            if self.element(x, index) is not target(index):
                self.copy(x, target)
        staging, commit = in_place([self.copying(graph.outputs[i], target) for i, target in updates.items()])
        return merge(self.statements + staging), commit

    def constant(self, node: Tensor) -> Reader:
        if node.array.size == 1:
            return lambda index: constant(node.array.item(), node.dtype)
        place = _external(node.spec)
        self.constants[place.buffer] = np.ascontiguousarray(node.array)
        return place.at

    def reader(self, node: Tensor) -> Reader:
        return lambda index: self.element(node, index)

    def element(self, node: Tensor, index: Shape) -> Scalar:
        key = id(node), index
        if key not in self.elements:
            self.elements[key] = self.readers[node](index) if node in self.readers else self.compute(node, index)
        return self.elements[key]

    def compute(self, node: Tensor, index: Shape) -> Scalar:
        """The expression for one element of a value that has no buffer."""
        match node.op, node.inputs:
            case p.Elementwise(scalar=scalar), operands if scalar:
                return scalar(*(self.element(x, p.broadcast_index(index, x.shape)) for x in operands))
            case p.Reshape() as op, [x] if op.groups(x) is None:
                self.readers[node] = self.flattened(x, node.shape)
                return self.readers[node](index)
            case p.View() as op, [x]:
                return self.element(x, op.source(index, x))
            case p.Iota(), _:
                return size_of(index[0]).cast(node.dtype)
            case p.SizeOf(size), _:
                return size_of(size).cast(node.dtype)
            case p.Gather(axis), [x, indices]:
                return self.indirect(self.reader(x), x.shape, axis, indices, index)
        raise AssertionError(f"{node.op} has no lowering")

    def flattened(self, x: Tensor, shape: Shape) -> Reader:
        """Reads `x` in another shape. That needs its elements in order, so it may need a copy."""
        index = tuple(0 if size == 1 else symbol(f"f{axis}") for axis, size in enumerate(x.shape))
        first, ordered = self.element(x, index), dense_strides(x.shape)
        start = moved(first, {f"f{axis}": 0 for axis in range(x.ndim)})
        plain = first.kind == "load" and not first.args
        if plain and first.data.offset - start.data.offset == dot(index, ordered) and "batch" not in symbols(*ordered):
            return Place(start.data.buffer, dense_strides(shape), start.data.offset).at
        buffer = Buffer(x.dtype, product(x.shape))
        self.copy(x, Place(buffer, ordered).at)
        return Place(buffer, dense_strides(shape)).at

    def indirect(self, read: Reader, shape: Shape, axis: int, indices: Tensor, index: Shape) -> Scalar:
        """The element of a tensor of `shape` at `index`, but with `indices` choosing along `axis`."""
        chosen = self.element(indices, p.broadcast_index(index, indices.shape)).cast("int64")
        last = size_of(shape[axis] - 1)
        chosen = select(chosen < 0, 0, select(chosen > last, last, chosen))
        name = f"j{next(self.names)}"

        def follow(x: Scalar) -> Scalar:
            if stride(x, name) == 0:
                return x
            base, extra = moved(x, {name: 0}), chosen * size_of(stride(x, name))
            return base + extra if x.kind == "size" else Scalar("load", (sum(base.args, extra),), x.dtype, base.data)

        element = read(p.broadcast_index((*index[:axis], symbol(name), *index[axis + 1 :]), shape))
        return transform([element], follow)[element]

    def copying(self, x: Tensor, target: Reader) -> Kernel:
        axes, index = loop_axes(x.shape)
        return Kernel(axes, {target(index): self.element(x, index)}, born=x.born * bool(x.op))

    def copy(self, x: Tensor, target: Reader) -> None:
        self.statements.append(self.copying(x, target))

    def store(self, node: Tensor) -> None:
        """Gives the node a buffer, and adds the statements that fill it."""
        place, (axes, index) = self.homes.get(node) or _scratch(node.spec), loop_axes(node.shape)
        zeros = _zeros(node.spec, place)
        match node.op, node.inputs:
            case p.Reduce(combine, dropped), [x]:
                folded, k = loop_axes(tuple(x.shape[axis] for axis in dropped), "k", ROW not in axes)
                kept, along = iter(index), iter(k)
                body = self.element(x, tuple(next(along if axis in dropped else kept) for axis in range(x.ndim)))
                self.fold(node, place, folded, body, combine, {})
            case p.Product() as op, [a, b]:
                folded, k = loop_axes(op.summed(a, b), "k", ROW not in axes)
                left, right = op.sources(index, k, a, b)
                self.fold(node, place, folded, self.element(a, left) * self.element(b, right), p.ADD, _support(a, left))
            case p.Pad() as op, [x]:
                self.statements += [zeros] if x.shape != node.shape else []
                interior = op.interior(x.shape)
                self.copy(x, lambda i: place.at(interior.source(i, node)))
            case p.Concatenate(axis) as op, parts:
                for part, start in zip(parts, op.starts(*parts), strict=False):
                    self.copy(part, place._replace(offset=place.offset + start * place.strides[axis]).at)
            case p.ScatterAdd(axis), [updates, indices]:
                axes, index = loop_axes(updates.shape)
                target = self.indirect(place.at, node.shape, axis, indices, index)
                self.scatter(zeros, axes, target, self.element(updates, index))
            case p.Check(), [ok, _]:
                axes, index = loop_axes(ok.shape)
                self.statements.append(Kernel(axes, checks=[self.element(ok, index)]))
            case p.Item(position), [whole]:
                place = self.results[whole][position]
            case _:
                value = self.compute(node, index)
                place.buffer.density = _density(value)
                self.statements.append(Kernel(axes, {place.at(index): value}))
        self.readers[node] = place.at

    def fold(
        self, node: Tensor, place: Place, folded: Axes, body: Scalar, combine: p.Elementwise, support: Support
    ) -> None:
        (axes, index), result = loop_axes(node.shape), reduced(body.dtype)
        added = {total.at(index): total.at(index) + result for total in self.totals[node]}
        stores = added or {place.at(index): result}
        self.statements.append(Kernel(axes, stores, reduced=folded, body=body, combine=combine, support=support))

    def scatter(self, zeros: Kernel, axes: Axes, target: Scalar, update: Scalar) -> None:
        # An argument marks the store as one that may collide, even if its axis has a single element.
        target = Scalar("load", target.args or (size_of(0),), target.dtype, target.data)
        self.statements += [zeros, Kernel(axes, {target: target + update})]

    def thin_scatter(self, node: Tensor, updates: Tensor, indices: Tensor) -> Reader:
        """Keeps only the rows that are reached. Each row of the table notes its place among those, or 0 for zeros."""
        (*_, width), (axes, index) = node.shape, loop_axes(updates.shape)
        table, kept = Spec((*node.shape[:-1], 1), "int64"), Spec((product(indices.shape) + 1, width), node.dtype)
        places, sums = (Place(Buffer(x.dtype, product(x.shape)), dense_strides(x.shape)) for x in (table, kept))
        place = self.indirect(places.at, table.shape, node.ndim - 2, indices, (*index[:-1], 0))

        def row_at(place: Scalar, column: Size) -> Scalar:
            return Scalar("load", (place * size_of(width),), node.dtype, sums.at((0, column)).data)

        number = size_of(dot(index[:-1], dense_strides(indices.shape[:-1])) + 1)
        self.statements += [_zeros(table, places), Kernel(loop_axes(indices.shape)[0], {place: number})]
        self.scatter(_zeros(kept, sums), axes, row_at(place, index[-1]), self.element(updates, index))
        return lambda index: row_at(places.at((*index[:-1], 0)), index[-1])

    def scan(self, op: Scan, operands: Sequence[Tensor], wanted: Sequence[int]) -> dict[int, Place]:
        (indices, body), (initial, sliced, captured) = op.needed(wanted), op.split(operands)
        places = {i: (_scratch if i < op.carries else _stack)(op.result(i)) for i in [*range(op.carries), *indices]}
        for i in indices:
            if i < op.carries:
                self.copy(initial[i], places[i].at)
            elif op.guard is not None:
                self.statements.append(_zeros(op.result(i), places[i]))
        for x in sliced + captured:  # any copy that reading them needs is made here, before the loop
            self.element(x, loop_axes(x.shape)[1])

        counter = f"t{next(self.names)}"
        step = (op.length - 1 - symbol(counter) if op.reverse else symbol(counter),)
        inputs: list[Reader] = [places[i].at for i in range(op.carries)]
        inputs += [_at_step(self.reader(x), step) for x in sliced] + [self.reader(x) for x in captured]
        guard = None if op.guard is None else inputs[op.guard](())
        if guard and guard.kind != "load":
            self.statements.append(Kernel({}, {(flag := load(Buffer("bool", 1), 0)): guard}))
            guard = flag

        inner, body = _Lowering(self.names, self.constants, set()), simplify(body)
        carried = {position: body.inputs[i] for position, i in enumerate(indices) if i < op.carries}
        sums = _running_sums(body, carried)
        for position, term in sums.items():
            inner.totals[term].append(places[indices[position]])
        body = Graph(body.inputs, [sums.get(position, x) for position, x in enumerate(body.outputs)], body.checks)
        blocks = {position: places[i].block(*step) for position, i in enumerate(indices) if i >= op.carries}
        inner.homes = {body.outputs[position]: block for position, block in blocks.items()}  # made where it is kept
        targets = {position: block.at for position, block in blocks.items()}
        updates = {position: inputs[indices[position]] for position in carried if position not in sums}
        compute, advance = inner.graph(body, inputs, targets, updates)
        stops = op.guard is not None and op.guard < op.carries
        self.statements.append(Loop(counter, op.length, compute + advance, guard, stops))
        return places
