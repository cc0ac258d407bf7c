"""`exp`, `log` and their kin as plain arithmetic, so that they vectorize and call no library.

Each is accurate to a few units in the last place, and treats NaN and infinities as NumPy does.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from lamella.core.scalar import Scalar, isnan, select

LN2_HIGH = 355 / 512
"""So few bits that a multiple of it is exact."""

LN2_LOW = -2.1219444005469058277e-4

TURNS = 0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE5163AB
"""1 / (2 pi), times 2**226."""


class Format(NamedTuple):
    integer: str
    fraction_bits: int
    bias: int


FORMATS = {"float32": Format("int32", 23, 127), "float64": Format("int64", 52, 1023)}


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.apply("fma", x, coefficient)
    return total


def _clamp(x: Scalar, low: float, high: float) -> Scalar:
    x = select(x < low, low, x)
    return select(x > high, high, x)


def _by_precision(x: Scalar, single: int, double: int) -> int:
    return single if x.dtype == "float32" else double


def _split_exp(x: Scalar, large: bool) -> tuple[Scalar, Scalar]:
    """`(a, r)` such that `exp(x) = a * (1 + r)`, for a power of 2. If that may be too `large`, `r` takes the rest."""
    integer, fraction_bits, bias = FORMATS[x.dtype]
    magic = 1.5 * 2**fraction_bits + bias  # a sum with it is rounded to a whole number, in its lowest bits
    rounded = x.apply("fma", 1 / math.log(2), magic)
    rounded = select(rounded > magic + bias, magic + bias, rounded) if large else rounded
    n = rounded - magic
    r = n.apply("fma", -LN2_LOW, n.apply("fma", -LN2_HIGH, x))
    order = _by_precision(x, 8, 16) if large else _by_precision(x, 7, 13)
    series = _polynomial(r, [1 / math.factorial(k) for k in range(2, order + 1)])
    return (rounded.bits_as(integer) << fraction_bits).bits_as(x.dtype), (r * r).apply("fma", series, r)


def _exp(x: Scalar) -> Scalar:
    bias = FORMATS[x.dtype].bias
    a, r = _split_exp(_clamp(x, -bias * math.log(2), (bias + 1.25) * math.log(2)), large=True)
    return r.apply("fma", a, a)


def _near_expm1(x: Scalar) -> Scalar:
    a, r = _split_exp(_clamp(x, -40, 40), large=False)
    return r.apply("fma", a, a - 1)


def _expm1(x: Scalar) -> Scalar:
    return select(x > 40, _exp(x), _near_expm1(x))


def _tanh(x: Scalar) -> Scalar:
    grown = _near_expm1(x + x)
    return grown / (grown + 2)


def _log(x: Scalar) -> Scalar:
    integer, fraction_bits, bias = FORMATS[x.dtype]
    tiny = x < 2.0 ** (1 - bias)
    bits = select(tiny, x * 2.0**fraction_bits, x).bits_as(integer)
    # Writes x as m * 2**e with m between sqrt(1/2) and sqrt(2), where the series of atanh is short.
    exponent = (bits - x.like(math.sqrt(0.5)).bits_as(integer)) >> fraction_bits
    f = (bits - (exponent << fraction_bits)).bits_as(x.dtype) - 1
    e = exponent.cast("int32").cast(x.dtype) - select(tiny, x.like(fraction_bits), 0)
    s = f / (f + 2)
    tail = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(_by_precision(x, 4, 10))])
    result = e.apply("fma", LN2_HIGH, e.apply("fma", LN2_LOW, s.apply("fma", tail - f, f)))
    return select((x > 0) & (x < math.inf), result, select(x.equals(0), -math.inf, select(x < 0, math.nan, x)))


def _log1p(x: Scalar) -> Scalar:
    """The quotient makes up for the rounding of `1 + x`."""
    u = x + 1
    return select(u.equals(1) | x.equals(math.inf), x, _log(u) * (x / (u - 1)))


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    x, y = base.cast("float64"), exponent.cast("float64")
    size = select(abs(x).equals(1) & ~isnan(y) | y.equals(0) | x.equals(1), 1, _exp(y * _log(abs(x))))
    whole, even = y.apply("floor").equals(y), (y * 0.5).apply("floor").equals(y * 0.5)
    signed = select((x.bits_as("int64") < 0) & whole & ~even, -size, size)
    return select((x < 0) & (x > -math.inf) & ~whole, math.nan, signed).cast(base.dtype)


@cache
def _erf_rate(end: int, degree: int) -> list[float]:
    """A polynomial for `log(1 - erf(x)) / x`, which is closest where `erf` is most sensitive."""
    chebyshev, t = np.polynomial.chebyshev, np.cos((np.arange(512) + 0.5) * math.pi / 512)
    x = (t + 1) * end / 2
    rate = [(math.log1p(-math.erf(n)) if n < 1 else math.log(math.erfc(n))) / n for n in x]
    weights = [n * math.erfc(n) / math.erf(n) + 1e-5 for n in x]
    series = chebyshev.chebfit(t, rate, degree, w=weights)
    series += chebyshev.chebfit(t, rate - chebyshev.chebval(t, series), degree, w=weights)  # mends its own rounding
    return list(np.polynomial.Chebyshev(series, [0, end]).convert(kind=np.polynomial.Polynomial).coef)


def _erf(x: Scalar) -> Scalar:
    end, integer = _by_precision(x, 4, 6), FORMATS[x.dtype].integer  # from `end` on it rounds to 1
    size = select(abs(x) > end, end, abs(x))
    rate = _polynomial(size, _erf_rate(end, _by_precision(x, 8, 26)))
    a, r = _split_exp(size * rate, large=False)
    sign = x.bits_as(integer) & x.like(-0.0).bits_as(integer)
    return (r.apply("fma", -a, 1 - a).bits_as(integer) | sign).bits_as(x.dtype)


def _sine(x: Scalar, ahead: float = 0.0) -> Scalar:
    """Of a float32 angle and `ahead` turns more. Its product with each 28 bits of `TURNS` is exact in float64."""
    wide = x.cast("float64")
    turns = wide.like(ahead)
    for done in range(28, 225, 28):
        part = wide * math.ldexp((TURNS >> (224 - done)) % (1 << 28), -done - 2)
        turns += part - part.apply("rint")
    turns -= turns.apply("rint")
    turns = select(abs(turns) > 0.25, select(turns < 0, turns.like(-0.5), 0.5) - turns, turns)
    angle = turns * (2 * math.pi)
    return (angle * _polynomial(angle * angle, [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)])).cast(x.dtype)


FUNCTIONS: dict[str, Callable[..., Scalar]] = {
    "exp": _exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "log": _log,
    "log1p": _log1p,
    "power": _power,
    "erf": _erf,
    "sin": _sine,
    "cos": lambda x: _sine(x, 0.25),
}


def expand(x: Scalar) -> Scalar:
    """A named function as arithmetic; anything else unchanged."""
    return FUNCTIONS[x.kind](*x.args) if x.kind in FUNCTIONS else x
