"""Element types, named by strings as in Keras, and how they combine."""

from typing import Any

import numpy as np

from lamella.core.errors import DTypeError
from lamella.core.extras import optional

FLOATS = ("float32", "float64")
HALVES = ("float16", "bfloat16")
"""Floats that are only stored and moved. Arithmetic on them is done in float32, and its result rounded."""
COMPLEX = {"complex64": "float32", "complex128": "float64"}
"""With the type of their parts."""
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_IN_NUMPY = (*FLOATS, "float16", *COMPLEX, *INTEGERS, "bool")
ITEMSIZE = {name: np.dtype(name).itemsize for name in _IN_NUMPY} | {"bfloat16": 2}
INDIRECT = frozenset([*COMPLEX, *HALVES])
"""The types that most primitives reach only through others."""

NAMES: dict[Any, str] = {
    **{key: name for name in _IN_NUMPY for key in (name, np.dtype(name), np.dtype(name).type)},
    **{bool: "bool", int: "int32", float: "float32", complex: "complex64", "int": "int32", "float": "float32"},
}
_floatx = "float32"


def floatx() -> str:
    """The default float type."""
    return _floatx


def set_floatx(value: str) -> None:
    """Sets the default float type, for the layers and tensors made from now on."""
    global _floatx
    if value not in FLOATS:
        raise DTypeError(f"set_floatx got {value!r}, but expected one of {FLOATS}.")
    _floatx = value


def epsilon() -> float:
    """The small number that keeps logarithms and divisions away from zero."""
    return 1e-7


def standardize_dtype(dtype: Any) -> str:
    """The name of a type given as a string, a NumPy type or a Python type; None is `floatx()`."""
    if dtype is None:
        return _floatx
    if dtype not in NAMES and getattr(dtype, "__name__", str(dtype)) == "bfloat16":
        kind = optional("ml_dtypes", "bfloat16").bfloat16  # importing it also teaches NumPy the name
        NAMES.update(dict.fromkeys(("bfloat16", kind, np.dtype(kind)), "bfloat16"))
    if dtype not in NAMES:
        raise DTypeError(
            f"lamella got the dtype {dtype!s}, but expected one of {', '.join(ITEMSIZE)}.\n"
            "Convert the data to numbers of one of these types."
        )
    return NAMES[dtype]


def is_float(dtype: str) -> bool:
    return dtype in FLOATS or dtype in HALVES


def is_inexact(dtype: str) -> bool:
    """Whether it is a float or a complex type: one that has gradients."""
    return dtype in FLOATS or dtype in INDIRECT


def working(dtype: str) -> str:
    """The type in which arithmetic on this one is done."""
    return "float32" if dtype in HALVES else dtype


def promote(a: str, b: str) -> str:
    """The type of a result. Unlike in NumPy, an integer never widens a float."""
    if a == b:
        return a
    if is_inexact(a) != is_inexact(b):
        return a if is_inexact(a) else b
    return NAMES[np.promote_types(working(a), working(b))]


def limits(dtype: str) -> tuple[float, float]:
    """The least and the greatest value of a type."""
    if is_float(dtype):
        return -np.inf, np.inf
    return (False, True) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
