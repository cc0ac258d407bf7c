"""A graph that gives the same outputs from the same inputs, while each rank works on only its share of the batch.

In it, `batch` is the number of this rank's rows. A value is held in one or more of three forms: *whole* and the same
on every rank, as a *part* that is cut along one axis, or as a *term* of a sum over the ranks. Whatever cannot be cut
is computed whole by every rank, so no graph is refused.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from lamella.core import primitives as p
from lamella.core.dims import BATCH, Dim, Shape, Size, product, resolve, substitute, symbol, symbols
from lamella.core.dtypes import COMPLEX, ITEMSIZE
from lamella.core.graph.axes import labels, per_row, row_axes
from lamella.core.graph.bundling import bundled
from lamella.core.graph.graph import Graph, is_constant
from lamella.core.graph.rewrites import simplify
from lamella.core.graph.scan import Scan
from lamella.core.graph.trace import Trace
from lamella.core.state import using
from lamella.core.tensor import Tensor

ALL_ROWS, FIRST_ROW, RANK = map(symbol, ["all_rows", "first_row", "rank"])
SMALL_ROW = 256
"""Where every rank can know them, rows of up to this many elements are summed sooner than a message is sent."""

Form: TypeAlias = int | str
"""The axis along which a part is cut, or one of these."""
WHOLE, TERM = "whole", "term"

_ADDITIVE = p.ADD, p.SUBTRACT, p.NEGATIVE
_MOVING = p.Reshape, p.Transpose, p.Slice, p.Pad, p.Concatenate


def over_all_rows(value: Any) -> Any:
    """A size, or a tuple of them, with the whole batch under its new name."""
    if isinstance(value, tuple):
        return tuple(map(over_all_rows, value))
    return substitute(value, {"batch": ALL_ROWS}) if isinstance(value, Dim) else value


def sharded(graph: Graph, ranks: int, sizes: Mapping[str, int]) -> Graph:
    """`sizes` are likely ones, which decide only what is cheaper."""
    graph = simplify(graph)
    with using(trace=Trace(), device="cpu"):
        sharding = _Sharding(ranks, defaultdict(lambda: 1, sizes))
        inputs = [sharding.enter(x, WHOLE) for x in graph.inputs]
        checks = sharding.apply(graph)
        if sharding.failures:  # the caller evaluates the step whole to find the error
            count = p.AllReduce()(sum(sharding.failures[1:], sharding.failures[0]))
            checks.append(p.Check(ValueError)(p.EQUAL(count, _zero("float32")), count))
        return bundled(Graph(inputs, [sharding.get(x, WHOLE) for x in graph.outputs], checks))


def _zero(dtype: str) -> Tensor:
    return Tensor.of(np.zeros((), dtype))


def _along(axis: int, size: Size, others: Shape) -> Shape:
    return (*others[:axis], size, *others[axis + 1 :])


def _shape(x: Tensor, form: Form) -> Shape:
    whole: Shape = over_all_rows(x.shape)
    return whole if isinstance(form, str) else _along(form, BATCH * over_all_rows(per_row(x.shape[form])), whole)


def _starts(x: Tensor, axis: int) -> Shape:
    return _along(axis, FIRST_ROW * over_all_rows(per_row(x.shape[axis])), (0,) * x.ndim)


def _added_up(x: Tensor) -> Tensor:
    return p.cast(p.AllReduce()(p.cast(x, "float32" if ITEMSIZE[x.dtype] < 4 else x.dtype)), x.dtype)


def _gathered(part: Tensor, starts: Shape, shape: Shape) -> Tensor:
    """As a sum of parts among zeros, so that it shares a message with other sums."""
    return _added_up(p.Pad(starts, (1,) * len(shape), shape)(part))


def _remade(node: Tensor, form: Form, operands: list[Tensor]) -> Tensor:
    op: Any = node.op
    if op.symbols():
        op = replace(op, **{name: over_all_rows(value) for name, value in vars(op).items()})
    return (replace(op, shape=_shape(node, form)) if hasattr(op, "shape") else op)(*operands)  # type: ignore[no-any-return]


class _Sharding:
    """Rewrites one graph or loop body.

    Attributes:
        forms: What each node has been computed as. The first is the cheapest.
        failures: Terms that count the elements which fail a check on this rank's rows.
    """

    def __init__(self, ranks: int, sizes: Mapping[str, int], in_loop: bool = False, cuts: bool = True) -> None:
        self.ranks, self.sizes, self.in_loop, self.cuts = ranks, sizes, in_loop, cuts
        self.forms: dict[Tensor, dict[Form, Tensor]] = {}
        self.results: dict[Tensor, dict[int, dict[Form, Tensor]]] = {}
        self.failures: list[Tensor] = []

    def enter(self, x: Tensor, form: Form) -> Tensor:
        self.forms[x] = {form: Tensor(_shape(x, form), x.dtype)}
        return self.forms[x][form]

    def best(self, x: Tensor) -> Form:
        return next(iter(self.forms[x]))

    def get(self, x: Tensor, form: Form) -> Tensor:
        known, best = self.forms[x], self.best(x)
        if form in known:
            return known[form]
        if form == TERM:
            return p.only(p.EQUAL(p.SizeOf(RANK, "int32")(), _zero("int32")), self.get(x, WHOLE))
        if isinstance(form, int):
            return p.Slice(_starts(x, form), (1,) * x.ndim, _shape(x, form))(self.get(x, WHOLE))
        if isinstance(best, int):
            return _gathered(known[best], _starts(x, best), _shape(x, WHOLE))
        return _added_up(known[TERM])

    def apply(self, graph: Graph) -> list[Tensor]:
        """Gives the checks that every rank makes alike."""
        for node in graph.nodes:
            if is_constant(node):
                self.forms[node] = {WHOLE: node}
            elif isinstance(node.op, Scan):
                self.loop(node, node.op, graph.wanted[node])
            elif isinstance(node.op, p.Item):
                self.forms[node] = self.results[node.inputs[0]][node.op.index]
            elif isinstance(node.op, p.Check) and not self.is_known(ok := node.inputs[0]) and self.best(ok) != TERM:
                failed = p.cast(p.INVERT(self.get(ok, self.best(ok))), "float32")
                self.failures.append(p.Reduce(p.ADD, tuple(range(ok.ndim)))(failed))
                self.forms[node] = {}
            elif isinstance(node.op, p.Check):  # its values only word the error
                self.forms[node] = {WHOLE: node.op(*[self.get(node.inputs[0], WHOLE)] * 2)}
            else:
                self.forms[node] = self.term(node) or self.part(node)
                repeatable = isinstance(node.op, p.View | p.Elementwise | p.Gather)  # it costs less than a message
                if not self.forms[node] or (repeatable and all(WHOLE in self.forms[x] for x in node.inputs)):
                    self.forms[node][WHOLE] = _remade(node, WHOLE, [self.get(x, WHOLE) for x in node.inputs])
        return [self.forms[x][WHOLE] for x in graph.checks if self.forms[x]]

    def elements(self, x: Tensor) -> int:
        return resolve(product(x.shape), {name: self.sizes[name] for name in symbols(*x.shape)})

    def is_known(self, x: Tensor) -> bool:
        """Whether it is whole, or cheap to compute whole."""
        small = WHOLE in self.forms[x] and self.elements(x) <= SMALL_ROW * self.sizes["batch"]
        return small or self.best(x) == WHOLE

    def term(self, node: Tensor) -> dict[Form, Tensor]:
        """What is linear can be done before the ranks add up. In a loop, that leaves one message for its end."""
        op, are_terms = node.op, [self.best(x) == TERM for x in node.inputs]
        if not any(are_terms) or not (self.in_loop or all(are_terms)):
            return {}
        if op in _ADDITIVE or isinstance(op, _MOVING) or (isinstance(op, p.Reduce) and op.combine is p.ADD):
            return {TERM: _remade(node, TERM, [self.get(x, TERM) for x in node.inputs])}
        if (op is p.MULTIPLY and not all(are_terms)) or (op is p.DIVIDE and not are_terms[1]):
            forms = [TERM if is_term else WHOLE for is_term in are_terms]
            return {TERM: _remade(node, TERM, list(map(self.get, node.inputs, forms)))}
        return {}

    def part(self, node: Tensor) -> dict[Form, Tensor]:
        """The work on this rank's rows, cut as an operand is already, or else as the result can be."""
        op, (inner, outer) = node.op, labels(node)
        operands = sorted(zip(node.inputs, inner, strict=True), key=lambda pair: WHOLE in self.forms[pair[0]])
        choices = [names[axis] for x, names in operands if isinstance(axis := self.best(x), int)]
        label = next((x for x in choices + [outer[axis] for axis in row_axes(node)] if x is not None), None)
        if label is None or not self.cuts or any(x.dtype in COMPLEX for x in (node, *node.inputs)):
            return {}
        form, *forms = (_position(label, names) for names in (outer, *inner))
        parts = list(map(self.get, node.inputs, forms))
        if form != WHOLE:
            return {form: _remade(node, form, parts)}
        first = node.inputs[0]
        if isinstance(op, p.Reduce) and self.is_known(first):
            return {}
        if isinstance(op, p.ScatterAdd) and self.elements(first) < self.elements(node) and not self.in_loop:
            return {}  # the rows of a large table's gradient are fewer than the table's
        own = _remade(node, TERM, parts)
        if not isinstance(op, p.Reduce) or op.combine is p.ADD:
            return {TERM: own}
        each = _gathered(p.Reshape((1, *own.shape))(own), (RANK, *[0] * own.ndim), (self.ranks, *own.shape))
        return {WHOLE: p.Reduce(op.combine, (0,))(each)}

    def loop(self, node: Tensor, scan: Scan, wanted: tuple[int, ...]) -> None:
        """Each rank takes all the steps for its own rows. If a step would need a message, it takes them for all."""
        indices, body = scan.needed(wanted)
        body = simplify(body)
        values = dict(enumerate(body.inputs[: scan.carries])) | dict(zip(indices, body.outputs, strict=True))
        sliced = range(scan.carries, scan.carries + scan.slices)

        def outside(form: Form, stacked: bool) -> Form:
            return form + stacked if isinstance(form, int) else form

        def entering(index: int) -> Form:
            axes, best = row_axes(body.inputs[index]), self.best(node.inputs[index])
            return next((axis for axis in axes if outside(axis, index in sliced) == best), axes[0] if axes else WHOLE)

        forms, cuts = [entering(i) if self.cuts else WHOLE for i in range(len(body.inputs))], self.cuts
        while True:
            step = _Sharding(self.ranks, self.sizes, True, cuts)
            inputs = list(map(step.enter, body.inputs, forms))
            checks = step.apply(body)
            given = {i: forms[i] if i < scan.carries else step.best(x) for i, x in values.items()}
            outputs = [step.get(x, given[i]) for i, x in values.items()]
            if sums := [i for i in range(scan.carries) if forms[i] == WHOLE and step.best(values[i]) == TERM]:
                forms = [TERM if i in sums else form for i, form in enumerate(forms)]
            elif any(isinstance(x.op, p.AllReduce) for x in Graph(inputs, outputs + step.failures, checks).nodes):
                forms, cuts = [WHOLE] * len(forms), False
            else:
                break

        operands = [self.get(x, outside(forms[i], i in sliced)) for i, x in enumerate(node.inputs)]
        if counts := bool(step.failures):  # in one more carry, before the others
            inputs, operands = [count := Tensor((), "float32"), *inputs], [_zero("float32"), *operands]
            outputs = [sum(step.failures, count), *outputs]
        whole = replace(
            scan,
            body=Graph(inputs, outputs, checks),
            carries=scan.carries + counts,
            length=over_all_rows(scan.length),
            guard=None if scan.guard is None else scan.guard + counts,
        )(*operands)
        self.failures += [p.Item(0)(whole)] * counts
        self.forms[node] = {WHOLE: whole}
        self.results[node] = {
            i: {outside(form, i >= scan.carries): p.Item(position)(whole)}
            for position, (i, form) in enumerate(given.items(), counts)
        }


def _position(label: Hashable, names: Any) -> Form:
    return list(names).index(label) if label in list(names) else WHOLE
