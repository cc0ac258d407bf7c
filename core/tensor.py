"""The one immutable tensor, which is also a node of the graph, and the base of the primitives."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from lamella.core.device import Array, ArrayModule, array_module, to_device, to_host
from lamella.core.dims import Dim, Shape, assume_nonnegative, resolve, symbols
from lamella.core.dtypes import COMPLEX, HALVES, INDIRECT, standardize_dtype
from lamella.core.errors import NeedsValue
from lamella.core.operand import Concrete
from lamella.core.state import current

clock = itertools.count()
"""Numbers tensors as they are made, so that a tape knows which were made while it was open."""


class Spec(NamedTuple):
    shape: Shape
    dtype: str


class Tensor(Concrete):
    """An n-dimensional array that never changes.

    Eagerly it holds its `array`. In a trace it has none, and holds the `op` and the `inputs` that
    will compute it. Under a gradient tape it holds both.
    """

    __slots__ = ("_keras_logits", "_keras_mask", "array", "born", "dtype", "inputs", "op", "shape")
    __match_args__ = ("op", "inputs")

    def __init__(
        self, shape: Shape, dtype: str, array: Array = None, op: Op | None = None, inputs: Sequence[Tensor] = ()
    ) -> None:
        self.shape, self.dtype, self.array, self.op, self.inputs = shape, dtype, array, op, tuple(inputs)
        self.born = next(clock)
        self._keras_mask: Tensor | None = None
        self._keras_logits: tuple[str, Tensor] | None = None

    @classmethod
    def of(cls, array: Array) -> Tensor:
        """Wraps an array that nobody will write to."""
        return cls(array.shape, standardize_dtype(array.dtype), array)

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    def numpy(self) -> Array:
        """A copy of the values, on the host."""
        return np.array(to_host(self._known()), order="C")

    def _known(self) -> Array:
        if self.array is None:
            raise NeedsValue("A traced tensor has no value. Use `ops` on it, or set LAMELLA_EAGER=1.")
        return self.array

    def _placed(self) -> Array:
        """One made from host data stays there until it is used, but belongs to the current device."""
        return to_device(array) if isinstance(array := self._known(), np.ndarray) else array

    def __dlpack__(self, **options: Any) -> Any:
        """Shares the memory, which must not be written to. A view is copied: not every reader takes its strides."""
        array, copy = self._placed(), options.get("copy")
        plain = array.flags.c_contiguous and min(array.strides, default=0) >= 0 and getattr(array.flags, "writeable", 1)
        if copy is False and not (plain and array is self.array):
            raise BufferError("This tensor is a view or on another device, and cannot be exported with copy=False.")
        if copy or not plain:
            array, options = array.copy(), options | {"copy": None}  # CuPy refuses to copy within a GPU
        return array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._placed().__dlpack_device__()

    def __repr__(self) -> str:
        values = "traced" if self.array is None else np.array2string(self.numpy(), separator=", ")
        return f"Tensor({values}, shape={self.shape}, dtype={self.dtype})"


Grads: TypeAlias = Sequence[Tensor | Callable[[], Tensor] | None]
"""One entry per input: None for no gradient, and a function for one worth computing only if wanted."""


@dataclass(frozen=True)
class Op:
    """A primitive. Its fields are its static arguments; calling it on tensors applies it."""

    takes_complex: ClassVar[bool] = False
    """Whether it may touch complex values itself. Otherwise it is applied to their parts, or refuses them."""
    takes_halves: ClassVar[bool] = False
    """Whether it may touch 16-bit floats itself. Otherwise it works in float32, and its result is rounded."""

    def infer(self, *inputs: Any) -> Spec:
        """The result's shape and dtype. Raises if the inputs do not fit."""
        raise NotImplementedError

    def evaluate(self, xp: ArrayModule, *arrays: Any) -> Array:
        """The result, computed with NumPy or CuPy."""
        raise NotImplementedError

    def gradient(self, dy: Any, y: Tensor, *inputs: Any) -> Grads:
        """The inputs' gradients, from the result `y` and its gradient `dy`."""
        return [None] * len(inputs)

    def __call__(self, *inputs: Tensor) -> Tensor:
        known = True
        for x in inputs:
            if x.dtype in INDIRECT and (result := self._indirectly(x.dtype, inputs)) is not None:
                return result
            known = known and x.array is not None
        shape, dtype = self.infer(*inputs)
        if dtype in INDIRECT and (result := self._indirectly(dtype, inputs)) is not None:
            return result
        tracing = current.trace is not None
        if known and not (tracing and self._is_symbolic()):
            array = self.run(*[x.array for x in inputs])
        elif tracing:
            array = None
            for size in shape:
                assume_nonnegative(size)
        else:
            raise NeedsValue("A traced tensor was kept after its trace. Return it, or assign it to a Variable.")
        return Tensor(shape, dtype, array, self, inputs) if tracing or current.tapes else Tensor(shape, dtype, array)

    def _indirectly(self, dtype: str, inputs: Sequence[Tensor]) -> Tensor | None:
        if self.takes_halves if dtype in HALVES else self.takes_complex:
            return None
        from lamella.core.primitives.complex import by_parts  # these are written in primitives
        from lamella.core.primitives.elementwise import rounded

        return by_parts(self, *inputs) if dtype in COMPLEX else rounded(self, dtype, *inputs)

    @np.errstate(all="ignore")
    def run(self, *arrays: Array) -> Array:
        device = current.device
        for x in arrays:
            if device != "cpu" or type(x) is not np.ndarray:
                arrays = tuple(map(to_device, arrays))
                break
        result = self.evaluate(array_module(device), *arrays)
        return np.asarray(result) if isinstance(result, np.generic) else result

    def sized(self, sizes: Mapping[str, int]) -> Self:
        """This primitive with each run-time size replaced by its value."""

        def fix(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(fix, value))
            return resolve(value, sizes) if isinstance(value, Dim) else value

        if not self.symbols():
            return self
        return replace(self, **{name: fix(value) for name, value in vars(self).items()})

    def symbols(self) -> set[str]:
        """The run-time sizes that its fields depend on."""
        return symbols(*(x for value in vars(self).values() for x in (value if isinstance(value, tuple) else (value,))))

    def _is_symbolic(self) -> bool:
        return bool(self.symbols())
