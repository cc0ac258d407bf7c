"""ONNX nodes as expressions. They get their names, their order and their subgraphs when the file is written."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from lamella.core.dims import Shape
from lamella.core.tree import topological

WIDER = {
    **dict.fromkeys(["bool", "int8", "int16", "uint8", "uint16"], "int32"),
    "uint32": "int64",
    "bfloat16": "float32",
}
"""Runtimes lack many operators for these types, which therefore compute in wider ones."""


def _operator(kind: str) -> Callable[[Value, Any], Value]:
    return lambda self, other: node(kind, self, other)


@dataclass(eq=False, repr=False)
class Value:
    """The result of the ONNX operator `kind`; or an "input", a "constant" or an "item" of several results.

    Attributes:
        shape: Known for each value that stands for a tensor, and otherwise where a rule needs it.
        depth: How many loops it lies in. It is computed as far out as its inputs allow.
        data: A constant's array, an item's index, or how many results an operator has.
        label: What a runtime calls the node in its messages.
    """

    kind: str
    dtype: str
    inputs: Sequence[Value] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    shape: Any = None
    depth: int = 0
    data: Any = None
    label: str = ""

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ["Add", "Sub", "Mul", "Div"])

    @property
    def needs(self) -> list[Value]:
        """Its inputs, and what its body reads from outside."""
        return [*self.inputs, *(self.attributes["body"].outside if self.kind == "Loop" else ())]

    def shaped(self, shape: Shape) -> Value:
        self.shape = tuple(shape)
        return self

    def results(self, *dtypes: str) -> list[Value]:
        self.data = len(dtypes)
        return [Value("item", dtype, [self], depth=self.depth, data=i) for i, dtype in enumerate(dtypes)]


class Body:
    """A graph: the values of one depth that its outputs need."""

    def __init__(self, inputs: Sequence[Value], outputs: Sequence[Value], depth: int) -> None:
        self.inputs, self.outputs = inputs, [pinned(y, depth) for y in outputs]
        reached = topological(self.outputs, lambda x: x.needs if x.depth == depth else ())
        self.inside = [x for x in reached if x.depth == depth]
        self.outside = [x for x in reached if x.depth < depth]


def constant(array: Any, dtype: str | None = None) -> Value:
    array = np.asarray(array, dtype)
    return Value("constant", array.dtype.name, shape=array.shape, data=array)


ints = partial(constant, dtype="int64")


def node(kind: str, *inputs: Any, dtype: str | None = None, **attributes: Any) -> Value:
    """A plain number takes the first input's type. So does the result, unless it is a comparison's."""
    values = [x if isinstance(x, Value) else constant(x, inputs[0].dtype) for x in inputs]
    dtype = dtype or ("bool" if kind in ("Less", "LessOrEqual", "Equal") else values[kind == "Where"].dtype)
    result = Value(kind, dtype, values, attributes)
    result.depth = max((x.depth for x in result.needs), default=0)
    return result


def pinned(x: Value, depth: int) -> Value:
    """The same value, of which nothing is computed further out."""
    return Value("Identity", x.dtype, [x], shape=x.shape, depth=depth)


def cast(x: Value, dtype: str) -> Value:
    return x if x.dtype == dtype else node("Cast", x, dtype=dtype, to=np.dtype(dtype))


def wide(x: Value) -> Value:
    result = cast(x, WIDER.get(x.dtype, x.dtype))
    result.shape = x.shape
    return result


def transpose(x: Value, axes: Sequence[int]) -> Value:
    if list(axes) == sorted(axes):
        return x
    if x.kind == "constant":
        return constant(x.data.transpose(axes))
    return node("Transpose", x, perm=list(axes)).shaped(tuple(x.shape[axis] for axis in axes))
