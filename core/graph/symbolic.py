"""Symbolic tensors, from which functional models are wired: each remembers the call that made it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, ParamSpec, TypeVar

import numpy as np

from lamella.core import tree
from lamella.core.dims import BATCH, Dim, Size, static, symbol
from lamella.core.dtypes import standardize_dtype
from lamella.core.errors import NeedsSize, NeedsValue, ShapeError
from lamella.core.graph.trace import Trace
from lamella.core.naming import auto_name
from lamella.core.operand import Operand
from lamella.core.sparse import SparseTensor
from lamella.core.state import using
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable, transaction

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class SymbolicValueError(TypeError):
    """A symbolic tensor was used where a value is needed."""


class KerasTensor(Operand):
    """A shape and a dtype, with None for unknown sizes. Layers and `ops` on it give more of them."""

    def __init__(self, shape: Any, dtype: Any = None, name: str | None = None, *, sparse: bool = False) -> None:
        self.shape, self.dtype, self.sparse = tuple(shape), standardize_dtype(dtype), sparse
        self.name = name or auto_name("keras_tensor")
        self.origin: Call | None = None
        self._keras_mask: KerasTensor | None = None

    @property
    def value(self) -> Any:
        raise SymbolicValueError(
            f"The symbolic tensor {self.name!r} has no value: it only describes a model's wiring.\n"
            "Pass it to layers and `ops`, and put any other code in a layer's `call`."
        )

    def __array__(self, *_: Any, **__: Any) -> Any:
        return self.value

    def __bool__(self) -> bool:
        return bool(self.value)

    def __repr__(self) -> str:
        return f"<KerasTensor shape={self.shape}, dtype={self.dtype}, name={self.name}>"


@dataclass(eq=False)
class Call:
    """A layer or an op applied to symbolic tensors, to be repeated later on real ones."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: Any = field(default=None, repr=False)

    @property
    def inputs(self) -> list[KerasTensor]:
        return [x for x in tree.flatten((self.args, self.kwargs)) if isinstance(x, KerasTensor)]

    def run(self, value_of: Callable[[KerasTensor], Any], **extra: Any) -> Any:
        structure = self.args, self.kwargs
        args, kwargs = tree.map_structure(lambda x: value_of(x) if isinstance(x, KerasTensor) else x, structure)
        return self.function(*args, **(extra | kwargs))


def describe(x: Any) -> KerasTensor:
    """The symbolic tensor for a value, with its mask."""
    result = KerasTensor(static(x.shape), x.dtype, name="keras_tensor", sparse=isinstance(x, SparseTensor))
    if (mask := getattr(x, "_keras_mask", None)) is not None:
        result._keras_mask = describe(mask)
    return result


def infer(call: Call) -> Any:
    """What a call gives, as symbolic tensors. Weights are built, and no variable changes."""
    try:
        return _infer(call, {})
    except ShapeError:
        # An unknown size may have to equal another input's fixed one. Assume that of the fewest axes.
        sizes = [pair for x in call.inputs for pair in enumerate(x.shape)]
        fixed = {axis: size for axis, size in sizes if size not in (None, 1) and (axis, None) in sizes}
        for count in range(len(fixed)):
            for assumed in combinations(fixed.items(), count + 1):
                with suppress(ShapeError):
                    return _infer(call, dict(assumed))
        raise


def _infer(call: Call, assumed: dict[int, int]) -> Any:
    def stand_in(x: KerasTensor, unknown: Callable[[int], Size], make: Callable[..., Tensor]) -> Tensor:
        shape = (assumed.get(axis, unknown(axis)) if size is None else size for axis, size in enumerate(x.shape))
        if x.sparse:
            entries = unknown(-1)
            indices = make((entries, x.ndim), "int32") * 0
            return SparseTensor.unchecked(indices, make((entries,), x.dtype), tuple(shape))
        tensor = make(tuple(shape), x.dtype)
        tensor._keras_mask = None if x._keras_mask is None else stand_in(x._keras_mask, unknown, make)
        return tensor

    def described(outputs: Any) -> Any:
        return tree.map_structure(lambda x: describe(x) if isinstance(x, Tensor | Variable) else x, outputs)

    def on_values(fill: int) -> Any:
        with using(trace=None), transaction(undo=lambda _: True):
            return described(call.run(lambda x: stand_in(x, lambda _: fill, _ones)))

    try:
        with using(trace=Trace()):
            return described(call.run(lambda x: stand_in(x, _unknown_size, Tensor)))
    except (NeedsSize, NeedsValue):
        # The code wants numbers. Run it at two sizes: whatever differs between them is unknown.
        return tree.map_structure(_common_part, on_values(48), on_values(96))


def _unknown_size(axis: int) -> Dim:
    """Axis -1 is that of a sparse tensor's entries."""
    return symbol(f"axis{axis}" if axis > 0 else "entries") if axis else BATCH


def _ones(shape: tuple[int, ...], dtype: str) -> Tensor:
    return Tensor.of(np.broadcast_to(np.ones((), dtype), shape))


def _common_part(a: Any, b: Any) -> Any:
    if isinstance(a, KerasTensor):
        a.shape = tuple(size if size == other else None for size, other in zip(a.shape, b.shape, strict=True))
        _common_part(a._keras_mask, b._keras_mask)
    return a


def record(call: Call, outputs: Any) -> Any:
    """Marks `outputs` as made by `call`."""
    call.outputs = outputs
    for output in tree.flatten(outputs):
        if isinstance(output, KerasTensor):
            output.origin, output.name = call, auto_name("keras_tensor")
    return outputs


OPS: dict[str, Callable[..., Any]] = {}
"""Each function that can be a step of a functional model, by name."""


def deferrable(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Lets a function of tensors take symbolic ones: it is then recorded instead of run."""

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        try:
            return function(*args, **kwargs)
        except SymbolicValueError:
            call = Call(wrapper, args, kwargs)
            if not call.inputs:
                raise
        return record(call, infer(call))

    OPS.setdefault(function.__name__, wrapper)
    return wrapper
