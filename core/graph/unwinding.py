"""The gradient of a loop: a loop in the other direction, over what the first one stacked."""

from collections.abc import Callable
from typing import TypeAlias

from lamella.core import primitives as p
from lamella.core.graph.backward import backward, filled
from lamella.core.graph.graph import placeholder
from lamella.core.graph.scan import Body, Scan
from lamella.core.graph.trace import tracing_rules
from lamella.core.tensor import Grads, Tensor
from lamella.core.tree import topological

Later: TypeAlias = Callable[[], Tensor]

_COSTLY = {p.EXP, p.EXPM1, p.LOG, p.LOG1P, p.TANH, p.SIGMOID, p.ERF, p.SIN, p.COS, p.POWER, p.THREEFRY}


def unwind(scan: Scan, dy: dict[int, Tensor], whole: Tensor) -> Grads:
    """The gradients of the operands of `whole`, from those of its results."""
    carried, sliced, captured = scan.split(scan.body.inputs)
    upstream, leaves = {i: placeholder(scan.values[i]) for i in sorted(dy)}, set(scan.body.inputs)
    while True:  # only carries that the result depends on get a gradient: zero times infinity would be NaN
        with tracing_rules() as inner:
            seeds = [(scan.values[i], gradient) for i, gradient in upstream.items()]
            found = backward(seeds, leaves.__contains__, lambda x: x not in leaves)
        if not (reached := {i: placeholder(x) for i, x in enumerate(carried) if x in found and i not in upstream}):
            break
        upstream |= reached

    plan = _Plan(scan, whole, {upstream[i]: dy[i] for i in dy if i >= scan.carries})
    later = {x: plan.stacked(found[x]) for x in sliced if x in found}
    later |= {x: plan.summed(found[x]) for x in captured if x in found}
    for i, x in enumerate(carried):
        if i in upstream:
            later[x] = plan.carried(upstream[i], dy.get(i, filled(0, x)), found.get(x, filled(0, x)))
    plan.run(inner.checks)
    return [later.get(x) for x in scan.body.inputs]


class _Plan:
    """Gathers what the backward loop carries and stacks. Each method promises a tensor, for after `run`."""

    def __init__(self, scan: Scan, whole: Tensor, upstream: dict[Tensor, Tensor]) -> None:
        self.scan, self.whole = scan, whole
        self.forward = {x: index for index, x in enumerate(scan.values) if index >= len(scan.body.outputs)}
        self.slices = upstream | dict(zip(scan.split(scan.body.inputs)[1], scan.split(whole.inputs)[1], strict=True))
        self.carries: dict[Tensor, tuple[Tensor, Tensor]] = {}
        self.stacks: dict[Tensor, None] = {}
        self.last: dict[Tensor, Tensor] = {}
        self.results: dict[Tensor, Tensor] = {}

    def carried(self, before: Tensor, first: Tensor, after: Tensor) -> Later:
        self.carries[before] = first, after
        return lambda: self.last[before]

    def stacked(self, x: Tensor) -> Later:
        if x in self.slices:
            return lambda: self.slices[x]
        if x in self.forward:
            return lambda: p.Item(self.forward[x])(self.whole)
        if isinstance(x.op, p.Transpose):
            inner, axes = self.stacked(x.inputs[0]), (0, *(axis + 1 for axis in x.op.axes))
            return lambda: p.Transpose(axes)(inner())
        self.stacks[x] = None
        return lambda: self.results[x]

    def summed(self, x: Tensor) -> Later:
        """The sum of `x` over all steps. That of a product or a scatter is one long one, after the loop."""
        op, scan = x.op, self.scan
        adds = op is p.ADD and all(part.shape == x.shape for part in x.inputs)
        if op and (adds or isinstance(op, p.Reshape | p.Transpose | p.Pad)):
            parts = [self.summed(part) for part in x.inputs]
            return lambda: op(*(part() for part in parts))
        if isinstance(op, p.Contract) and not scan.recompute and scan.guard is None:
            a, b = map(self.stacked, x.inputs)
            split, product = x.inputs[0].ndim - op.inner, p.Contract(op.batch, op.inner + 1)
            return lambda: product(p.move_axis(a(), 0, split), p.move_axis(b(), 0, op.batch))
        if isinstance(op, p.ScatterAdd):
            parts, scatter = list(map(self.stacked, x.inputs)), p.ScatterAdd(op.axis + 1, (1, *op.shape))
            return lambda: p.Reshape(x.shape)(scatter(*(part() for part in parts)))
        total = placeholder(x)
        return self.carried(total, filled(0, x), total + x)

    def run(self, checks: list[Tensor]) -> None:
        scan = self.scan
        guard = None if scan.guard is None else scan.body.inputs[scan.guard]
        body = Body(self.carries, self.slices, list(self.stacks), checks, guard, scan.body.operations)
        saved = [*scan.body.inputs[: scan.carries], *self._worth_saving(body.outputs + checks)]
        body.slices = self.slices | {x: self.stacked(x)() for x in saved}
        self.last, stacks = body.loop(scan.length, reverse=not scan.reverse, recompute=scan.recompute)
        self.results = dict(zip(self.stacks, stacks, strict=True))

    def _worth_saving(self, outputs: list[Tensor]) -> list[Tensor]:
        """Of the forward values that the backward step reads, those that do not follow cheaply from the others."""
        operations, inputs = self.scan.body.operations, set(self.scan.body.inputs)
        savable = {x for x in operations if not isinstance(x.op, p.Broadcast | p.Several)}
        if self.scan.recompute:
            savable = {x for x in savable if isinstance(x.op, p.Saved)}

        def operands(x: Tensor) -> tuple[Tensor, ...]:
            return () if x in inputs or x in savable else x.inputs

        read, saved, dear = set(topological(outputs, operands)), list[Tensor](), set[Tensor]()
        for node in operations:
            cheap = isinstance(node.op, p.Elementwise | p.View | p.Marker | p.Pad | p.Concatenate | p.Iota | p.SizeOf)
            if not cheap or node.op in _COSTLY or dear & set(node.inputs):
                (saved.append if node in savable and node in read else dear.add)(node)
        return saved
