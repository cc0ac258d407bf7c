"""The walk over a graph, and what its rules share: run-time sizes, checks and loops."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

from lamella.core.device import to_host
from lamella.core.dims import Dim, Quotient, Shape, Size, symbols
from lamella.core.graph.graph import Graph, is_constant
from lamella.core.ledger import Ledger
from lamella.core.primitives import Several
from lamella.core.tensor import Spec, Tensor
from lamella.models.exporting.values import Body, Value, cast, constant, ints, node


class NoForm(Exception):
    """A rule cannot write what its argument names."""


class Translation:
    """Turns tensors into values, by the rule for each primitive's class.

    Attributes:
        sizes: Each symbol's value. Like every size, it is an int64 vector of one element.
        passed: A vector of one 0, which can be computed only if the checks so far hold.
        assumptions: Sizes that must be at least 0, and are not checked yet.
    """

    def __init__(self, rules: Mapping[type, Callable[..., Any]], ledger: Ledger, assumptions: Sequence[Size]) -> None:
        self.rules, self.ledger, self.assumptions = rules, ledger, list(assumptions)
        self.sizes: dict[str, Value] = {}
        self.passed, self.depth = ints([0]), 0

    def graph(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        values: dict[Tensor, Any] = dict(zip(graph.inputs, inputs, strict=True))
        for y in graph.nodes:
            if is_constant(y):
                values[y] = constant(to_host(y.array))
            elif isinstance(y.op, Several):
                values[y] = self._apply(y, graph.wanted[y], [values[x] for x in y.inputs])
            else:
                values[y] = cast(self._apply(y, y, [values[x] for x in y.inputs]), y.dtype).shaped(y.shape)
        return [values[y] for y in graph.outputs]

    def _apply(self, y: Tensor, result: Any, operands: list[Value]) -> Any:
        try:
            for kind in type(y.op).__mro__:
                if kind in self.rules:
                    return self.rules[kind](self, y.op, result, *operands)
            raise NoForm(type(y.op).__name__)
        except NoForm as error:
            raise NotImplementedError(
                f"{self.ledger.owner(y.born)} uses {error}, which has no ONNX form.\n"
                "Export a model without that step, or write it with other `ops`."
            ) from None

    # Sizes

    def define(self, name: str, value: Value) -> None:
        """Gives a symbol its value, and checks the assumptions that waited for it."""
        self.sizes[name] = value
        for size in self.assumptions:
            if name in symbols(size) and symbols(size) <= self.sizes.keys():
                holds = node("LessOrEqual", ints([0]), self.size(size))
                self.check(holds, f"The model was exported for sizes with {size} >= 0")

    def size(self, size: Size) -> Value:
        if not isinstance(size, Dim):
            return ints([size])
        terms = [
            [*map(self._factor, factors), *[ints([count])] * (count != 1 or not factors)]
            for factors, count in size.terms.items()
        ]
        return reduce(operator.add, (reduce(operator.mul, term) for term in terms))

    def _factor(self, name: str) -> Value:
        if isinstance(name, Quotient):
            a, b = map(self.size, name.parts)
            return (a - node("Mod", a, b)) / b  # `Div` rounds towards zero
        if name not in self.sizes:
            raise NoForm("the gradient of a `while_loop`")
        return self.sizes[name]

    def vector(self, sizes: Sequence[Size]) -> Value:
        return node("Concat", *map(self.size, sizes), axis=0) if symbols(*sizes) else ints(sizes)

    def scalar(self, size: Size) -> Value:
        return node("Squeeze", self.size(size)) if isinstance(size, Dim) else ints(size)

    def range(self, size: Size) -> Value:
        return node("Range", ints(0), self.scalar(size), 1).shaped((size,))

    def full(self, shape: Shape, fill: Any, dtype: str) -> Value:
        return node("Expand", constant(fill, dtype), self.vector(shape)).shaped(shape)

    def reshape(self, x: Value, shape: Shape) -> Value:
        """Runtimes fuse and reorder more if reshapes that cancel are left out, and if their shapes are constants."""
        x = x.inputs[0] if x.kind == "Reshape" and x.shape != shape else x
        if x.shape == shape:
            return x
        if x.kind == "constant" and not symbols(*shape):
            return constant(x.data.reshape(shape))
        inferred = sum(isinstance(size, Dim) for size in shape) == 1 and 0 not in shape
        sizes = [-1 if inferred and isinstance(size, Dim) else size for size in shape]
        return node("Reshape", x, self.vector(sizes), allowzero=1).shaped(shape)

    def pad(self, x: Value, before: Shape, shape: Shape) -> Value:
        """Zeros of `shape`, with `x` after the first `before` on each axis."""
        after = [size - start - own for size, start, own in zip(shape, before, x.shape, strict=True)]
        return x if x.shape == shape else node("Pad", x, self.vector([*before, *after])).shaped(shape)

    # Checks

    def check(self, holds: Value, message: str) -> None:
        """ONNX has no assertion, but every runtime refuses to reshape one element to several."""
        failures = node("ReduceSum", cast(node("Not", holds), "int64"), keepdims=0)
        self.passed = node("Reshape", self.passed, failures + ints([1])).shaped((1,))
        self.passed.label = message

    def if_passed(self, y: Value) -> Value:
        """The same value, made to wait for the checks, so that no runtime drops them as unused."""
        if self.passed.kind == "constant":
            return y
        return node("Reshape", y, node("Shape", y, dtype="int64") + self.passed, allowzero=1).shaped(y.shape)

    # Loops

    def loop(
        self, length: Size, going: Value, carries: Sequence[Value], step: Callable[..., list[Value]]
    ) -> list[Value]:
        """The last carries, then the stacks, which have zeros for any steps that were not taken.

        `step(index, going, *carries)` gives whether to go on, the next carries, and then the values to stack.
        """
        first = [going, self.passed, *carries]
        self.depth += 1
        specs = [Spec((), "int64"), Spec((), "bool"), Spec((1,), "int64"), *(Spec(x.shape, x.dtype) for x in carries)]
        index, on, passed, *held = inputs = [Value("input", t, shape=shape, depth=self.depth) for shape, t in specs]
        self.passed = passed
        goes_on, *results = step(index, on, *held)
        body = Body(inputs, [goes_on, self.passed, *results], self.depth)
        self.depth -= 1
        whole = node("Loop", self.scalar(length), *first, body=body)
        after, *values = whole.results("int64", *(y.dtype for y in results))
        self.passed = first[1] if self.passed is passed else after.shaped((1,))
        for position, (y, each) in enumerate(zip(values, results, strict=True)):
            if position < len(carries):
                y.shaped(each.shape)
            else:  # after no steps at all, a runtime can only guess at the sizes
                taken = node("Shape", y, dtype="int64", end=1)
                y = node("Reshape", y, node("Concat", taken, self.vector(each.shape), axis=0), allowzero=1)
                if going.kind != "constant" or goes_on is not on:
                    y = node("Pad", y, node("Concat", ints([0]), self.size(length) - taken, axis=0), 0, ints([0]))
                values[position] = y.shaped((length, *each.shape))
        return values
