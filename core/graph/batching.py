"""Vectorizing: a traced step is applied to all of its slices at once, with their axis first in every value."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lamella.core import primitives as p
from lamella.core.dims import Size
from lamella.core.graph.graph import placeholder
from lamella.core.graph.scan import Body, Results, Scan
from lamella.core.graph.trace import tracing_rules
from lamella.core.state import current
from lamella.core.tensor import Grads, Tensor


def vectorized(body: Body, count: Size) -> Results:
    """What the loop would give. Only what it carries, such as a random counter, is still computed step by step."""
    last: dict[Tensor, Tensor] = {}
    slices = body.slices
    if body.carries:
        last, stacks = replace(body, stacked=list(body.carries), checks=[]).loop(count)
        slices = slices | dict(zip(body.carries, stacks, strict=True))
    return last, _Batching(count, slices).apply(body.stacked, body.checks)


class _Batching:
    """`mapped` holds, for each node that differs between slices, all `count` of its values."""

    def __init__(self, count: Size, mapped: dict[Tensor, Tensor]) -> None:
        self.count, self.mapped = count, dict(mapped)

    def apply(self, outputs: list[Tensor], checks: list[Tensor]) -> list[Tensor]:
        varying = Body({}, self.mapped, outputs + checks, []).varying
        if current.trace:  # a check that all slices share stays as it is
            current.trace.checks += [check for check in checks if check not in varying]
        items: dict[Tensor, dict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        for node in varying:
            if isinstance(node.op, p.Item) and node not in self.mapped:
                items[node.inputs[0]][node.op.index].append(node)
        for node in varying:
            if isinstance(node.op, p.Several):
                results = self.several(node, list(items[node]))
                self.mapped |= {x: y for same, y in zip(items[node].values(), results, strict=True) for x in same}
            elif node not in self.mapped:
                self.mapped[node] = self.one(node)
        return list(map(self.full, outputs))

    def lifted(self, x: Tensor, rank: int | None = None) -> Tensor:
        """With a first axis of `count` or of 1, and `rank` more."""
        value, added = self.mapped.get(x, x), (1,) * ((rank or x.ndim) - x.ndim)
        return p.Reshape((self.count if x in self.mapped else 1, *added, *x.shape))(value)

    def full(self, x: Tensor) -> Tensor:
        return p.Broadcast((self.count, *x.shape))(self.lifted(x))

    def one(self, node: Tensor) -> Tensor:
        op: Any = node.op
        shape, full = (self.count, *node.shape), self.full
        match op, node.inputs:
            case p.Elementwise(), operands:
                return p.Broadcast(shape)(op(*(self.lifted(x, node.ndim) for x in operands)))
            case p.Broadcast(), [x]:
                return p.Broadcast(shape)(self.lifted(x, node.ndim))
            case p.Reshape(), [x]:
                return p.Reshape(shape)(full(x))
            case p.Transpose(axes), [x]:
                return p.Transpose((0, *(axis + 1 for axis in axes)))(full(x))
            case p.Slice(starts, steps) | p.Pad(starts, steps), [x]:
                return replace(op, starts=(0, *starts), steps=(1, *steps), shape=shape)(full(x))
            case p.Reduce(combine, axes), [x]:
                return p.Reduce(combine, tuple(axis + 1 for axis in axes))(full(x))
            case p.Gather(axis), [x, indices]:
                return p.Gather(axis + 1)(self.lifted(x), full(indices))
            case p.ScatterAdd(axis), operands:
                return p.ScatterAdd(axis + 1, shape)(*map(full, operands))
            case p.Concatenate(axis) | p.CumulativeSum(axis) | p.Argsort(axis), operands:
                return replace(op, axis=axis + 1)(*map(full, operands))
            case p.Contract(0), [a, b] if b not in self.mapped:
                return op(full(a), b)
            case p.Contract(0, inner), [a, b] if a not in self.mapped:
                return p.move_axis(op(a, p.move_axis(full(b), 0, inner)), a.ndim - inner, 0)
            case p.Contract(batch, inner), operands:
                return p.Contract(batch + 1, inner)(*map(full, operands))
            case p.Convolve(), [x, kernel] if kernel not in self.mapped:
                return p.Reshape(shape)(op(p.Reshape((self.count * x.shape[0], *x.shape[1:]))(full(x)), kernel))
            case p.Convolve(), [x, kernel]:  # each slice is a group of its own
                groups = self.count * x.shape[-2]
                x = p.Reshape((*x.shape[:-2], groups, x.shape[-1]))(p.move_axis(full(x), 0, x.ndim - 2))
                kernel = p.Reshape((*kernel.shape[:-3], groups, *kernel.shape[-2:]))(
                    p.move_axis(full(kernel), 0, kernel.ndim - 3)
                )
                y = p.Reshape((*node.shape[:-2], self.count, *node.shape[-2:]))(op(x, kernel))
                return p.move_axis(y, node.ndim - 2, 0)
            case p.Check(error), operands:
                p.check(full(operands[0]), full(operands[1]), error)
                return node
            case p.Marker(), [x]:
                return (p.Marker() if isinstance(op, p.Read) else op)(full(x))
        return self.one_by_one(node, [node], [])[0]

    def one_by_one(self, node: Tensor, outputs: list[Tensor], checks: list[Tensor]) -> list[Tensor]:
        """As a loop, for a primitive that has no form for many."""
        slices = {x: self.mapped[x] for x in node.inputs if x in self.mapped}
        return Body({}, slices, outputs, checks).loop(self.count)[1]

    def several(self, whole: Tensor, wanted: list[int]) -> list[Tensor]:
        match whole.op:
            case p.CustomGradient(count=count):
                values = list(map(self.full, whole.inputs))
                results = p.with_gradient(lambda dy: self.rule(whole, dy), values[:count], values[count:])
                return [results[index] for index in wanted]
            case Scan(guard=None) as scan:
                return self.scan(scan, whole.inputs, wanted)
        return self.one_by_one(whole, [p.Item(index)(whole) for index in wanted], [whole])

    def rule(self, whole: Any, dy: dict[int, Tensor]) -> Grads:
        """The user's rule was written for one slice, so it is traced and vectorized in its turn."""
        upstream = {index: placeholder(whole.inputs[index]) for index in dy}
        with tracing_rules() as inner:
            given = [dx() if callable(dx) else dx for dx in whole.op.rule(upstream)]
        self.mapped |= {upstream[index]: dy[index] for index in dy}
        results = iter(self.apply([dx for dx in given if dx is not None], inner.checks))
        return [None if dx is None else next(results) for dx in given]

    def scan(self, scan: Scan, operands: Sequence[Tensor], wanted: list[int]) -> list[Tensor]:
        """The same loop, with a body that is vectorized too. What all slices share stays single."""
        (indices, body), inputs = scan.needed(wanted), scan.body.inputs
        given, after = dict(zip(inputs, operands, strict=True)), dict(zip(indices, body.outputs, strict=True))
        carried = {inputs[i]: after[i] for i in indices if i < scan.carries}
        differing = {x: x for x in inputs if given[x] in self.mapped}
        while True:
            varying = Body({}, differing, body.outputs, []).varying
            if not (reached := {x: x for x in carried if carried[x] in varying and x not in differing}):
                break
            differing |= reached

        _, sliced, captured = scan.split(inputs)
        mapped = {x: Tensor((self.count, *x.shape), x.dtype) for x in [*carried, *sliced] if x in differing}
        step = _Batching(self.count, mapped | {x: self.mapped[given[x]] for x in captured if x in differing})
        with tracing_rules() as inner:
            step.apply(body.outputs, body.checks)
        carries = {
            mapped.get(x, x): (self.full(given[x]), step.full(y)) if x in mapped else (given[x], y)
            for x, y in carried.items()
        }
        slices = {mapped.get(x, x): p.move_axis(self.full(given[x]), 0, 1) if x in mapped else given[x] for x in sliced}
        stacked = {i: step.mapped.get(y, y) for i, y in after.items() if i >= scan.carries}
        loop = Body(carries, slices, list(stacked.values()), inner.checks)
        last, stacks = loop.loop(scan.length, reverse=scan.reverse, recompute=scan.recompute)
        results = {i: last[mapped.get(inputs[i], inputs[i])] for i in indices if i < scan.carries}
        for i, stack in zip(stacked, stacks, strict=True):
            results[i] = p.move_axis(stack, 0, 1) if after[i] in step.mapped else stack
        return [p.Broadcast((self.count, *scan.result(i).shape))(results[i]) for i in wanted]
