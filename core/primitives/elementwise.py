"""Primitives that work element by element. Their operands broadcast and already share a type."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib import import_module
from typing import Any, ClassVar

import numpy as np

from lamella.core.device import Array, ArrayModule
from lamella.core.dims import Shape, same
from lamella.core.dtypes import FLOATS, HALVES, INTEGERS, ITEMSIZE, working
from lamella.core.errors import DTypeError, ShapeError
from lamella.core.halves import narrow, widen
from lamella.core.parallel import by_rows
from lamella.core.primitives.portable import floor_divide, mod, power
from lamella.core.scalar import Scalar, isnan, select
from lamella.core.tensor import Grads, Op, Spec, Tensor

ANY = tuple(ITEMSIZE)
NUMBERS = FLOATS + INTEGERS
BITS = (*INTEGERS, "bool")


def broadcast_shapes(who: str, *shapes: Shape) -> Shape:
    if shapes.count(shapes[0]) == len(shapes):
        return shapes[0]
    result = [*max(shapes, key=len)]
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and not same(size, result[axis]):
                raise ShapeError(
                    f"{who} got shapes {' and '.join(map(str, shapes))}, but expected them to broadcast.\n"
                    "Counted from the last axis, each pair of sizes must be equal or hold a 1."
                )
    return tuple(result)


@dataclass(frozen=True, eq=False, repr=False)
class Elementwise(Op):
    """One row of the table below.

    Attributes:
        name: The function of NumPy and CuPy that evaluates it, unless `function` is given.
        scalar: Its expression in a kernel, for the types in `native`. Others are evaluated.
        rule: The gradients, from `(dy, y, *inputs)`. Autodiff undoes the broadcasting.
    """

    name: str
    scalar: Callable[..., Scalar] | None
    rule: Callable[..., Grads] | None = None
    accepts: tuple[str, ...] = field(default=ANY, kw_only=True)
    native: tuple[str, ...] = field(default=ANY, kw_only=True)
    result: str | None = field(default=None, kw_only=True)
    function: Callable[..., Array] | None = field(default=None, kw_only=True)

    __eq__, __hash__ = object.__eq__, object.__hash__

    def infer(self, *inputs: Tensor) -> Spec:
        dtype = inputs[-1].dtype
        if dtype not in self.accepts:
            raise DTypeError(f"{self.name} got {dtype}, but expected one of {self.accepts}.\nUse `ops.cast` first.")
        return Spec(broadcast_shapes(self.name, *[x.shape for x in inputs]), self.result or dtype)

    def evaluate(self, xp: ArrayModule, *arrays: Array) -> Array:
        return by_rows(partial(self.function, xp) if self.function else getattr(xp, self.name), *arrays)

    def gradient(self, dy: Tensor, y: Tensor, *inputs: Tensor) -> Grads:
        return self.rule(dy, y, *inputs) if self.rule else [None] * len(inputs)

    def __repr__(self) -> str:
        return self.name


def _named(name: str, rule: Callable[..., Grads] | None = None, **options: Any) -> Elementwise:
    """A float function that each code generator knows by name."""
    return Elementwise(name, lambda x, *rest: x.apply(name, *rest), rule, **{"accepts": FLOATS, **options})


def _zero(x: Tensor) -> Tensor:
    return Tensor.of(np.zeros((), x.dtype))


def only(condition: Tensor, x: Tensor) -> Tensor:
    """`x` where the condition holds, else 0, even if `x` is NaN there."""
    return WHERE(condition, x, _zero(x))


def _winner_gradient(dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Grads:
    share = WHERE(a == b, dy * 0.5, dy)  # a tie splits evenly
    return only(a == y, share), only(b == y, share)


def _power_gradient(dy: Tensor, y: Tensor, base: Tensor, exponent: Tensor) -> Grads:
    return (
        lambda: only(exponent != 0, dy * exponent * base ** (exponent - 1)),
        lambda: dy * y * LOG(base + only(base == 0, _zero(base) + 1)),
    )


def _floor_divide(a: Scalar, b: Scalar) -> Scalar:
    """Rounds down, and gives 0 for a zero divisor, as NumPy does. The machine would trap."""
    unsigned = a.dtype.startswith("u")
    divisor = select(b.equals(0) if unsigned else b.equals(0) | b.equals(-1), 1, b)
    quotient = a / divisor
    if not unsigned:
        rounded_up = ~(quotient * divisor).equals(a) & ((a ^ b) < 0)
        quotient = select(b.equals(-1), -a, quotient - rounded_up.cast(a.dtype))
    return select(b.equals(0), 0, quotient)


def _mod(a: Scalar, b: Scalar) -> Scalar:
    return select(b.equals(0), 0, a - _floor_divide(a, b) * b)


def _erf(xp: ArrayModule, x: Array) -> Array:
    return import_module("scipy.special" if xp is np else "cupyx.scipy.special").erf(x)


def _threefry(key0: Any, key1: Any, x0: Any, x1: Any) -> Any:
    """The first word of Threefry-2x32 with 13 rounds (Salmon et al., 2011), on arrays or scalars."""
    keys = key0, key1, key0 ^ key1 ^ 0x1BD11BDA
    x0, x1 = x0 + key0, x1 + key1
    for done, shift in enumerate((13, 15, 26, 6, 17, 29, 16, 24, 13, 15, 26, 6), 1):
        x0 = x0 + x1
        x1 = ((x1 << shift) | (x1 >> (32 - shift))) ^ x0
        if done % 4 == 0:
            turn = done // 4
            x0, x1 = x0 + keys[turn % 3], x1 + keys[(turn + 1) % 3] + turn
    return x0 + x1


ADD = Elementwise("add", operator.add, lambda dy, y, a, b: (dy, dy), accepts=NUMBERS)
SUBTRACT = Elementwise("subtract", operator.sub, lambda dy, y, a, b: (dy, -dy), accepts=NUMBERS)
MULTIPLY = Elementwise("multiply", operator.mul, lambda dy, y, a, b: (dy * b, dy * a), accepts=NUMBERS)
DIVIDE = Elementwise("divide", operator.truediv, lambda dy, y, a, b: (dy / b, -dy * y / b), accepts=FLOATS)
NEGATIVE = Elementwise("negative", operator.neg, lambda dy, y, x: (-dy,), accepts=NUMBERS)
FLOOR_DIVIDE = Elementwise("floor_divide", _floor_divide, accepts=NUMBERS, native=INTEGERS, function=floor_divide)
MOD = Elementwise("mod", _mod, lambda dy, y, a, b: (dy, -dy * (a // b)), accepts=NUMBERS, native=INTEGERS, function=mod)
POWER = _named("power", _power_gradient, accepts=NUMBERS, native=FLOATS, function=power)
MAXIMUM = Elementwise("maximum", lambda a, b: select((a > b) | isnan(a), a, b), _winner_gradient)
MINIMUM = Elementwise("minimum", lambda a, b: select((a < b) | isnan(a), a, b), _winner_gradient)
ABSOLUTE = Elementwise(
    "absolute",
    lambda x: abs(x) if x.dtype in FLOATS else select(x < 0, -x, x),
    lambda dy, y, x: (only(x > 0, dy) - only(x < 0, dy),),
    accepts=NUMBERS,
)

FLOOR = _named("floor")
RINT = _named("rint")
SQRT = _named("sqrt", lambda dy, y, x: (dy * 0.5 / y,))
EXP = _named("exp", lambda dy, y, x: (dy * y,))
EXPM1 = _named("expm1", lambda dy, y, x: (dy * (y + 1),))
LOG = _named("log", lambda dy, y, x: (dy / x,))
LOG1P = _named("log1p", lambda dy, y, x: (dy / (1 + x),))
TANH = _named("tanh", lambda dy, y, x: (dy * (1 - y * y),))
ERF = _named("erf", lambda dy, y, x: (dy * (2 / math.sqrt(math.pi)) * EXP(-x * x),), function=_erf)
SIN: Elementwise = _named("sin", lambda dy, y, x: (dy * COS(x),), native=("float32",))
COS: Elementwise = _named("cos", lambda dy, y, x: (-dy * SIN(x),), native=("float32",))
ARCSIN = Elementwise("arcsin", None, lambda dy, y, x: (dy / SQRT((1 - x) * (1 + x)),), accepts=FLOATS, native=())
ARCCOS = Elementwise("arccos", None, lambda dy, y, x: (-dy / SQRT((1 - x) * (1 + x)),), accepts=FLOATS, native=())
ARCTAN = Elementwise("arctan", None, lambda dy, y, x: (dy / (1 + x * x),), accepts=FLOATS, native=())

# These two are primitives so that their gradients need only the result, and stay finite.
RELU = Elementwise(
    "relu",
    lambda x: select(x <= 0, 0, x),
    lambda dy, y, x: (only(y > 0, dy),),
    accepts=NUMBERS,
    function=lambda xp, x: xp.maximum(x, x.dtype.type(0)),
)
SIGMOID = Elementwise(
    "sigmoid",
    lambda x: 1 / (1 + (-x).apply("exp")),
    lambda dy, y, x: (dy * y * (1 - y),),
    accepts=FLOATS,
    function=lambda xp, x: 1 / (1 + xp.exp(-x)),
)

LESS = Elementwise("less", operator.lt, result="bool")
LESS_EQUAL = Elementwise("less_equal", operator.le, result="bool")
EQUAL = Elementwise("equal", Scalar.equals, result="bool")
WHERE: Elementwise = Elementwise("where", select, lambda dy, y, c, a, b: (None, only(c, dy), WHERE(c, _zero(dy), dy)))
AND = Elementwise("bitwise_and", operator.and_, accepts=BITS)
OR = Elementwise("bitwise_or", operator.or_, accepts=BITS)
XOR = Elementwise("bitwise_xor", operator.xor, accepts=BITS)
INVERT = Elementwise("invert", operator.invert, accepts=BITS)
THREEFRY = Elementwise("threefry", _threefry, accepts=("uint32",), function=lambda xp, *words: _threefry(*words))


class _HalfCast(Elementwise):
    """Between float32 and a 16-bit float."""

    takes_halves: ClassVar[bool] = True


@cache
def _cast_to(dtype: str, half: str | None = None) -> Elementwise:
    return (_HalfCast if half else Elementwise)(
        f"cast_{dtype}",
        partial(narrow if dtype == half else widen, dtype=half) if half else lambda x: x.cast(dtype),
        lambda dy, y, x: (cast(dy, x.dtype),),
        result=dtype,
        function=lambda xp, x: x.astype(dtype),
    )


def cast(x: Tensor, dtype: str) -> Tensor:
    if x.dtype == dtype:
        return x
    if x.dtype in HALVES:
        return cast(_cast_to("float32", x.dtype)(x), dtype)
    return _cast_to(dtype, dtype)(cast(x, "float32")) if dtype in HALVES else _cast_to(dtype)(x)


def rounded(op: Any, half: str, *inputs: Tensor) -> Tensor:
    """Applies a primitive in float32, and rounds the result. One with no operand has its type as a field."""
    y: Tensor = op(*(cast(x, working(x.dtype)) for x in inputs)) if inputs else replace(op, dtype="float32")()
    return cast(y, half) if y.dtype == "float32" else y
