"""Element-by-element functions."""

from collections.abc import Callable
from typing import Any, overload

import numpy as np

from lamella import core
from lamella.core import primitives as p
from lamella.core.compiler.hot import compiled_when_hot
from lamella.core.convert import TensorLike, as_tensor, promoted
from lamella.core.dtypes import floatx, is_inexact
from lamella.core.errors import ArgumentError
from lamella.core.graph.symbolic import deferrable
from lamella.core.sparse import SparseTensor, on_values, scaled
from lamella.core.tensor import Tensor

_NOT_IN_NUMPY = {
    "divide_no_nan": "`x1 / x2`, or 0 where `x2` is 0",
    "erf": "The error function",
    "rsqrt": "`1 / sqrt(x)`",
}


def _lift(
    name: str, formula: Callable[..., Any], convert: Callable[..., list[Tensor]] = promoted, arity: int = 1
) -> Callable[..., Tensor]:
    """The public function `name`: it brings its operands to one type, then applies `formula`."""
    formula = compiled_when_hot(1, arity, batched=0)(formula)

    def unary(x: TensorLike) -> Any:
        return formula(*convert(x))

    def binary(x1: TensorLike, x2: TensorLike) -> Any:
        return formula(*convert(x1, x2))

    def bitwise(x: TensorLike, y: TensorLike) -> Any:  # Keras names these operands differently
        return formula(*convert(x, y))

    function: Callable[..., Tensor] = unary if arity == 1 else bitwise if name.startswith("bitwise") else binary
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{_NOT_IN_NUMPY.get(name, f'As `numpy.{name}`')}, element by element."
    return deferrable(function)


def _numbers(*operands: TensorLike) -> list[Tensor]:
    return [p.cast(x, "int32") if x.dtype == "bool" else x for x in promoted(*operands)]


def inexact(*operands: TensorLike) -> list[Tensor]:
    """The operands as tensors of one float or complex type."""
    return [x if is_inexact(x.dtype) else as_tensor(x, floatx()) for x in promoted(*operands)]


def _truths(*operands: TensorLike) -> list[Tensor]:
    return [as_tensor(x, "bool") for x in operands]


def _times(a: Tensor, b: Tensor) -> Tensor:
    return scaled(b, a, p.MULTIPLY) if isinstance(b, SparseTensor) else scaled(a, b, p.MULTIPLY)


def _or_logically(arithmetic: Callable[..., Tensor], logical: p.Elementwise) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: (logical if a.dtype == "bool" else arithmetic)(a, b)


@overload
def where(condition: TensorLike) -> tuple[Tensor, ...]: ...
@overload
def where(condition: TensorLike, x1: TensorLike, x2: TensorLike) -> Tensor: ...
@deferrable
def where(condition: TensorLike, x1: TensorLike = None, x2: TensorLike = None) -> Any:
    """`x1` where the condition holds, else `x2`. With neither, the indices where it holds, one tensor an axis."""
    if x1 is None and x2 is None:
        return core.ops.coordinates(as_tensor(condition))
    if x1 is None or x2 is None:
        raise ArgumentError("where got one of `x1` and `x2`, but expected both or neither.")
    return p.WHERE(as_tensor(condition, "bool"), *promoted(x1, x2))


@deferrable
def cast(x: TensorLike, dtype: Any) -> Tensor:
    """`x` with another element type."""
    return as_tensor(x, dtype)


@deferrable
def stop_gradient(variable: TensorLike) -> Tensor:
    """The same value, through which no gradient passes."""
    return p.Marker()(as_tensor(variable))


add = _lift("add", _or_logically(p.ADD, p.OR), arity=2)
multiply = _lift("multiply", _or_logically(_times, p.AND), arity=2)
subtract = _lift("subtract", p.SUBTRACT, arity=2)
divide = true_divide = _lift("divide", lambda a, b: scaled(a, b, p.DIVIDE), inexact, 2)
divide_no_nan = _lift("divide_no_nan", lambda a, b: p.only(b != 0, a / where(b == 0, 1, b)), inexact, 2)
floor_divide = _lift("floor_divide", p.FLOOR_DIVIDE, _numbers, 2)
mod = _lift("mod", p.MOD, _numbers, 2)
maximum = _lift("maximum", p.MAXIMUM, arity=2)
minimum = _lift("minimum", p.MINIMUM, arity=2)

negative = _lift("negative", lambda x: on_values(p.NEGATIVE, x))
absolute = abs = _lift("absolute", p.ABSOLUTE, _numbers)
sign = _lift("sign", lambda x: where(x != x, stop_gradient(x), cast(x > 0, x.dtype) - cast(x < 0, x.dtype)), _numbers)
square = _lift("square", lambda x: x * x, _numbers)
floor = _lift("floor", p.FLOOR, inexact)
ceil = _lift("ceil", lambda x: -p.FLOOR(-x), inexact)
reciprocal = _lift("reciprocal", lambda x: 1 / x, inexact)
sqrt = _lift("sqrt", p.SQRT, inexact)
rsqrt = _lift("rsqrt", lambda x: 1 / p.SQRT(x), inexact)
exp = _lift("exp", p.EXP, inexact)
expm1 = _lift("expm1", p.EXPM1, inexact)
log = _lift("log", p.LOG, inexact)
log1p = _lift("log1p", p.LOG1P, inexact)
tanh = _lift("tanh", p.TANH, inexact)
erf = _lift("erf", p.ERF, inexact)
sin = _lift("sin", p.SIN, inexact)
cos = _lift("cos", p.COS, inexact)
tan = _lift("tan", lambda x: p.SIN(x) / p.COS(x), inexact)
arcsin = _lift("arcsin", p.ARCSIN, inexact)
arccos = _lift("arccos", p.ARCCOS, inexact)
arctan = _lift("arctan", p.ARCTAN, inexact)

equal = _lift("equal", p.EQUAL, arity=2)
not_equal = _lift("not_equal", lambda a, b: p.INVERT(p.EQUAL(a, b)), arity=2)
less = _lift("less", p.LESS, arity=2)
less_equal = _lift("less_equal", p.LESS_EQUAL, arity=2)
greater = _lift("greater", lambda a, b: p.LESS(b, a), arity=2)
greater_equal = _lift("greater_equal", lambda a, b: p.LESS_EQUAL(b, a), arity=2)
isnan = _lift("isnan", lambda x: x != x)
isinf = _lift("isinf", lambda x: p.ABSOLUTE(x) == np.inf, inexact)
isfinite = _lift("isfinite", lambda x: p.ABSOLUTE(x) < np.inf, inexact)

logical_and = _lift("logical_and", p.AND, _truths, 2)
logical_or = _lift("logical_or", p.OR, _truths, 2)
logical_xor = _lift("logical_xor", p.XOR, _truths, 2)
logical_not = _lift("logical_not", p.INVERT, _truths)
bitwise_and = _lift("bitwise_and", p.AND, arity=2)
bitwise_or = _lift("bitwise_or", p.OR, arity=2)
bitwise_xor = _lift("bitwise_xor", p.XOR, arity=2)
bitwise_invert = _lift("bitwise_invert", p.INVERT)


@deferrable
def power(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 ** x2`. Squares and cubes are multiplied out."""
    base, exponent = _numbers(x1, x2)
    if isinstance(x2, int | float) and x2 in (2, 3):
        return p.MULTIPLY(base, base if x2 == 2 else base * base)
    return p.POWER(base, exponent)


@deferrable
def round(x: TensorLike, decimals: int = 0) -> Tensor:
    """Rounds to `decimals` places, halves to even."""
    tensor = as_tensor(x)
    if decimals >= 0 and not is_inexact(tensor.dtype):
        return tensor
    return cast(p.RINT(tensor * 10.0**decimals) / 10.0**decimals, tensor.dtype)


@deferrable
def clip(x: TensorLike, x_min: TensorLike, x_max: TensorLike) -> Tensor:
    """`x` held between two bounds, either of which may be None."""
    raised = as_tensor(x) if x_min is None else maximum(as_tensor(x), x_min)
    return raised if x_max is None else minimum(raised, x_max)
