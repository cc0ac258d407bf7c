"""Complex numbers. Three primitives join and part them, and every other one is applied to the real parts.

So no gradient rule and no kernel knows of them, and the gradient for `a + ib` is `dL/da + i dL/db`.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from lamella.core.device import Array, ArrayModule
from lamella.core.dtypes import COMPLEX, FLOATS, promote
from lamella.core.errors import DTypeError
from lamella.core.primitives import elementwise as e
from lamella.core.primitives.indexing import Gather, Iota, ScatterAdd, SizeOf
from lamella.core.primitives.markers import Marker, Read
from lamella.core.primitives.movement import Broadcast, Concatenate, Pad, View
from lamella.core.primitives.products import Product
from lamella.core.primitives.reductions import CumulativeSum, Reduce
from lamella.core.tensor import Op, Spec, Tensor


class _Conversion(e.Elementwise):
    """Between a complex type and that of its parts."""

    takes_complex = True

    def infer(self, *inputs: Tensor) -> Spec:
        shape, dtype = super().infer(*inputs)
        return Spec(shape, COMPLEX.get(dtype) or promote(dtype, "complex64"))


def _zeros(like: Tensor) -> Tensor:
    return Broadcast(like.shape)(Tensor.of(np.zeros((), like.dtype)))


def _join(xp: ArrayModule, a: Array, b: Array) -> Array:
    z = xp.empty(np.broadcast_shapes(a.shape, b.shape), promote(a.dtype.name, "complex64"))
    z.real, z.imag = a, b  # `a + 1j * b` would turn an infinite part into NaN
    return z


JOIN: Op = _Conversion("join", None, lambda dy, *_: complex_parts(dy), accepts=FLOATS, native=(), function=_join)
REAL: Op = _Conversion("real", None, lambda dy, y, z: (JOIN(dy, _zeros(dy)),), native=())
IMAG: Op = _Conversion("imag", None, lambda dy, y, z: (JOIN(_zeros(dy), dy),), native=())


def complex_parts(x: Tensor) -> tuple[Tensor, Tensor]:
    """The real and the imaginary part, of a real tensor too."""
    return (REAL(x), IMAG(x)) if x.dtype in COMPLEX else (x, _zeros(x))


def _scale(a: Tensor, b: Tensor) -> Tensor:
    """A constant to divide both by, so that their squares neither overflow nor vanish."""
    size = Marker()(e.MAXIMUM(abs(a), abs(b)))
    return e.WHERE((size > 0) & (size < np.inf), size, _zeros(size) + 1)


def _magnitude(a: Tensor, b: Tensor) -> Tensor:
    scale = _scale(a, b)
    total = (a / scale) ** 2 + (b / scale) ** 2
    return e.only(total != 0, scale * e.SQRT(total + (total == 0)))  # the root's slope at 0 is infinite


def _quotient(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    scale = _scale(c, d)
    u, v = c / scale, d / scale
    size = c * u + d * v
    return JOIN((a * u + b * v) / size, (b * u - a * v) / size)


def _cast(x: Tensor, dtype: str) -> Tensor:
    if dtype in COMPLEX:
        return JOIN(*(e.cast(part, COMPLEX[dtype]) for part in complex_parts(x)))
    if dtype == "bool":
        return e.OR(*(part != 0 for part in complex_parts(x)))
    raise DTypeError(
        f"An op, a layer or a cast that needs {dtype} got {x.dtype}, whose imaginary part would be lost.\n"
        "Take `ops.real`, `ops.abs` or `ops.view_as_real` of it first."
    )


def by_parts(op: Any, *inputs: Tensor) -> Tensor:
    """What `op` gives where an operand or the result is complex, from real primitives."""
    if isinstance(op, Iota | SizeOf):
        return _cast(replace(op, dtype=COMPLEX[op.dtype])(), op.dtype)
    if isinstance(op, e.Elementwise) and op.name.startswith("cast_"):
        return _cast(inputs[0], op.name.removeprefix("cast_"))
    if isinstance(op, Read):  # optimizers square gradients, which is wrong for complex ones
        raise DTypeError(
            f"Variable {op.variable.path!r} is {op.variable.dtype}, but a traced or differentiated one must be real.\n"
            "Give it a last axis of 2, and read it with `ops.view_as_complex`."
        )
    pairs = [complex_parts(x) if x.dtype in (*COMPLEX, *FLOATS) else (x, x) for x in inputs]  # indices serve both
    match op, pairs:
        case View() | Pad() | Concatenate() | Gather() | ScatterAdd() | Reduce(e.ADD) | CumulativeSum(), _:
            return JOIN(*map(op, *pairs))
        case e.ADD | e.SUBTRACT | e.NEGATIVE | e.WHERE, _:
            return JOIN(*map(op, *pairs))
        case e.MULTIPLY | Product(), [(a, b), (c, d)]:
            return JOIN(op(a, c) - op(b, d), op(a, d) + op(b, c))
        case e.DIVIDE, [(a, b), (c, d)]:
            return _quotient(a, b, c, d)
        case e.EQUAL, _:
            return e.AND(*map(op, *pairs))
        case e.ABSOLUTE, [(a, b)]:
            return _magnitude(a, b)
        case e.EXP, [(a, b)]:
            length = e.EXP(a)
            return JOIN(length * e.COS(b), length * e.SIN(b))
    name = getattr(op, "name", None) or getattr(op, "combine", type(op).__name__)
    raise DTypeError(
        f"{name} got a complex tensor, but expected a real one.\n"
        "Take `ops.real`, `ops.abs` or `ops.view_as_real` of it first."
    )
