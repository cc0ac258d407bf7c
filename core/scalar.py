"""Scalar expressions: what a kernel computes for one element, for any code generator to render."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from lamella.core.dtypes import HALVES
from lamella.core.tree import topological

_interned: WeakValueDictionary[tuple[Any, ...], Scalar] = WeakValueDictionary()


def _binary(kind: str, reflected: bool = False, dtype: str | None = None) -> Callable[[Scalar, Any], Scalar]:
    def method(self: Scalar, other: Any) -> Scalar:
        args = (self.like(other), self) if reflected else (self, self.like(other))
        return Scalar(kind, args, dtype or self.dtype)

    return method


class Scalar:
    """One operation of `kind` on `args`. Equal expressions are the same object.

    The leaves keep their content in `data`: "constant", "size" (a `Dim`), "load" (a buffer and an
    offset, to which an argument may add) and "reduced" (the result of the kernel's reduction).
    """

    __slots__ = ("__weakref__", "args", "data", "dtype", "kind")
    kind: str
    args: tuple[Scalar, ...]
    dtype: str
    data: Any

    def __new__(cls, kind: str, args: tuple[Scalar, ...], dtype: str, data: Any = None) -> Scalar:
        key = kind, args, dtype, repr(data) if kind == "constant" else data  # 0.0 is not -0.0
        if (self := _interned.get(key)) is None:
            self = _interned[key] = super().__new__(cls)
            self.kind, self.args, self.dtype, self.data = kind, args, dtype, data
        return self

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)  # integers round towards zero
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __gt__ = _binary("lt", False, "bool"), _binary("lt", True, "bool")
    __le__, __ge__ = _binary("le", False, "bool"), _binary("le", True, "bool")
    equals = _binary("eq", False, "bool")

    def __neg__(self) -> Scalar:
        return self.apply("neg")

    def __abs__(self) -> Scalar:
        return self.apply("abs")

    def __invert__(self) -> Scalar:
        return self ^ np.invert(np.zeros((), self.dtype))

    def apply(self, kind: str, *others: Any) -> Scalar:
        """A named function, such as "exp" or "fma", whose arguments and result share one type."""
        return Scalar(kind, (self, *map(self.like, others)), self.dtype)

    def like(self, value: Any) -> Scalar:
        return value if isinstance(value, Scalar) else constant(value, self.dtype)

    def cast(self, dtype: str) -> Scalar:
        if dtype == self.dtype:
            return self
        return ~self.equals(0) if dtype == "bool" else Scalar("cast", (self,), dtype)

    def bits_as(self, dtype: str) -> Scalar:
        return Scalar("bitcast", (self,), dtype)


def stored(dtype: str) -> str:
    """The type as kernels know it: a 16-bit float is its bits."""
    return "uint16" if dtype in HALVES else dtype


def constant(value: Any, dtype: str) -> Scalar:
    return Scalar("constant", (), stored(dtype), np.asarray(value).astype(dtype).view(stored(dtype)).item())


def select(condition: Scalar, a: Any, b: Any) -> Scalar:
    typed = a if isinstance(a, Scalar) else b
    return Scalar("select", (condition, typed.like(a), typed.like(b)), typed.dtype)


def isnan(x: Scalar) -> Scalar:
    return ~x.equals(x)


def walk(roots: Iterable[Scalar]) -> list[Scalar]:
    """Every subexpression once, arguments first."""
    return topological(roots, lambda scalar: scalar.args)


def depth(roots: Iterable[Scalar]) -> int:
    """The longest chain of steps, each of which waits for the one before."""
    depths: dict[Scalar, int] = {}
    for x in walk(roots):
        depths[x] = max((depths[arg] + 1 for arg in x.args), default=0)
    return max(depths.values(), default=0)


def transform(roots: Iterable[Scalar], change: Callable[[Scalar], Scalar]) -> dict[Scalar, Scalar]:
    """Rebuilds expressions from the leaves up, passing each through `change`; maps old to new."""
    new: dict[Scalar, Scalar] = {}
    for old in walk(roots):
        new[old] = change(Scalar(old.kind, tuple(new[arg] for arg in old.args), old.dtype, old.data))
    return new
