"""Sizes known only at run time: polynomials over named symbols.

The same arithmetic serves for shapes, strides and the offsets that kernels load from.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, NoReturn, TypeAlias, overload

from lamella.core.errors import NeedsSize
from lamella.core.state import current

Terms: TypeAlias = dict[tuple[str, ...], int]


class Quotient(str):
    """A floor division that does not come out even. It is one factor, named by its formula."""

    parts: tuple[Size, Size]


class Dim:
    """A size that is not a constant. Arithmetic that gives a constant gives a plain int.

    Asking for its value raises `NeedsSize`, and the function is traced again with that size fixed.
    """

    __slots__ = ("terms",)

    def __init__(self, terms: Terms) -> None:
        self.terms = terms

    def __add__(self, other: Size) -> Size:
        if not _is_size(other):
            return self._refuse(other)
        total = dict(self.terms)
        for factors, count in terms(other).items():
            total[factors] = total.get(factors, 0) + count
        return _from_terms(total)

    def __mul__(self, other: Size) -> Size:
        if not _is_size(other):
            return self._refuse(other)
        total: Terms = {}
        for left, a in self.terms.items():
            for right, b in terms(other).items():
                factors = tuple(sorted(left + right))
                total[factors] = total.get(factors, 0) + a * b
        return _from_terms(total)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        if not _is_size(other):
            return self._refuse(other)
        if (exact := divide_exactly(self, other)) is not None:
            return exact
        if isinstance(other, Dim):
            assume_nonnegative(other - 1)
        quotient = Quotient(f"(({self})//({other}))")
        quotient.parts = self, other
        return symbol(quotient)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Dim) and self.terms == other.terms:
            return True
        if isinstance(other, Real | Dim):
            _refuse_users(self, other)
        return False

    def __hash__(self) -> int:
        _refuse_users(self)
        return hash(frozenset(self.terms.items()))

    def __repr__(self) -> str:
        return " + ".join(
            "*".join(factors if count == 1 and factors else (str(count), *factors))
            for factors, count in sorted(self.terms.items(), reverse=True)
        )

    def _refuse(self, other: Any = None) -> Size:
        if hasattr(other, "shape"):
            return NotImplemented  # type: ignore[no-any-return]  # a tensor takes it from here
        self._need_value()

    def _need_value(self, *_: object) -> NoReturn:
        raise NeedsSize(symbols(self))

    __index__ = __int__ = __float__ = __bool__ = _need_value
    __lt__ = __le__ = __gt__ = __ge__ = _need_value
    __truediv__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __pow__ = __rpow__ = _refuse


Size: TypeAlias = int | Dim
Shape: TypeAlias = tuple[Size, ...]


def symbol(name: str) -> Dim:
    return Dim({(name,): 1})


BATCH = symbol("batch")
"""The number of rows in a batch: the size along which the compiler tiles."""


def _refuse_users(*sizes: Any) -> None:
    """The engine compares formulas. A user who compares sizes, or looks one up, means their values."""
    # `weakref` is here because it drops the compiler's old expressions whenever the collector runs.
    if current.trace and not sys._getframe(2).f_globals.get("__name__", "").startswith(("lamella.", "weakref")):
        raise NeedsSize(symbols(*sizes))


def _is_size(value: object) -> bool:
    return isinstance(value, int | Dim)


def _from_terms(parts: Terms) -> Size:
    if 0 in parts.values():
        parts = {factors: count for factors, count in parts.items() if count}
    return Dim(parts) if any(parts) else parts.get((), 0)


def terms(size: Size) -> Terms:
    return size.terms if isinstance(size, Dim) else {(): size}


def symbols(*sizes: Any) -> set[str]:
    """The names that the sizes depend on."""
    names: set[str] = set()
    for size in sizes:
        for factors in size.terms if isinstance(size, Dim) else ():
            for factor in factors:
                names |= symbols(*factor.parts) if isinstance(factor, Quotient) else {factor}
    return names


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """The size with the given symbols replaced."""
    if not isinstance(size, Dim):
        return size
    total: Terms = {}
    for factors, count in size.terms.items():
        term: Size = 1
        for factor in factors:
            if isinstance(factor, Quotient):
                value = substitute(factor.parts[0], values) // substitute(factor.parts[1], values)
            else:
                value = values[factor] if factor in values else symbol(factor)
            term = value if isinstance(term, int) and term == 1 else term * value
        for names, times in terms(term).items():
            total[names] = total.get(names, 0) + times * count
    return _from_terms(total)


def resolve(size: Size, values: Mapping[str, int]) -> int:
    """The value of a size, given every symbol's."""
    return int(substitute(size, values))


def coefficient(size: Size, name: str) -> Size:
    """How much `size`, which is linear in the symbol, grows when the symbol grows by one."""
    return _from_terms(
        {tuple(f for f in factors if f != name): n for factors, n in terms(size).items() if name in factors}
    )


def divide_exactly(dividend: Size, divisor: Size) -> Size | None:
    """The quotient if there is no remainder whatever the symbols' values, else None."""

    def leading(size: Size) -> tuple[tuple[str, ...], int]:
        return max(terms(size).items(), key=lambda term: (len(term[0]), term[0]))

    if divisor == 0:
        return None
    divisor_factors, divisor_count = leading(divisor)
    quotient: Size = 0
    while dividend != 0:
        factors, count = leading(dividend)
        left = list(factors)
        for factor in divisor_factors:
            if factor not in left:
                return None
            left.remove(factor)
        if count % divisor_count:
            return None
        term = _from_terms({tuple(left): count // divisor_count})
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


@overload
def ceiling(size: int, step: int) -> int: ...
@overload
def ceiling(size: Size, step: int) -> Size: ...
def ceiling(size: Size, step: int) -> Size:
    """How many blocks of `step` cover a size."""
    return (size + step - 1) // step


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total *= size
    return total


def dot(left: Iterable[Size], right: Iterable[Size]) -> Size:
    total: Size = 0
    for a, b in zip(left, right, strict=True):
        total += a * b
    return total


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are equal. Raises `NeedsSize` if that depends on a symbol."""
    if a != b and isinstance(a - b, Dim):
        raise NeedsSize(symbols(a, b))
    return a == b


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def assume_nonnegative(size: Size) -> bool:
    """Whether `size >= 0`. A symbolic size is taken to be, and that is checked before each run."""
    if isinstance(size, Dim):
        quotients = any(isinstance(factor, Quotient) for factors in size.terms for factor in factors)
        if current.trace and (quotients or min(size.terms.values()) < 0):
            current.trace.assumptions.add(size)
        return True
    return size >= 0


def assume_same(a: Size, b: Size) -> bool:
    """Whether two sizes are equal. Symbols are taken to be, and checked before each run, so neither gets fixed."""
    return assume_nonnegative(a - b) and assume_nonnegative(b - a)


def static(shape: Iterable[Size | None]) -> tuple[Any, ...]:
    """The shape as Keras writes it, with None for each run-time size."""
    return tuple(None if isinstance(size, Dim) else size for size in shape)
