"""Turning what users pass into tensors, and choosing the type that operands share."""

from functools import reduce
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from lamella.core import primitives as p
from lamella.core.device import Array, from_dlpack, is_array
from lamella.core.dims import Dim
from lamella.core.dtypes import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    NAMES,
    floatx,
    is_float,
    is_inexact,
    limits,
    promote,
    standardize_dtype,
)
from lamella.core.errors import DTypeError
from lamella.core.operand import Operand
from lamella.core.sparse import SparseTensor, is_scipy_sparse, scipy_entries
from lamella.core.tensor import Tensor

TensorLike: TypeAlias = Any
"""A tensor, a variable, an array, a SciPy sparse matrix, a number, or nested lists of them."""


def as_array(x: Any, dtype: str | None = None) -> Array:
    """Plain data as an array of a supported type, not copied if it is one already."""
    if type(x) is np.ndarray and dtype is None and x.dtype in NAMES:
        return x
    x = _from_pandas(x) if hasattr(x, "iloc") else x
    x = from_dlpack(x) if _needs_dlpack(x) else x
    array = x if is_array(x) else np.asarray(x)
    if array.dtype == object and all(isinstance(item, Real | np.bool_) for item in array.flat):
        array = array.astype(dtype or floatx())  # as a table of mixed columns gives
    if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
        raise DTypeError(
            f"lamella got a {type(x).__name__} with elements of dtype {array.dtype}, but expected numbers.\n"
            "Encode text as numbers (apply text layers to the data first), and fill in missing values."
        )
    if dtype is None:
        dtype = array.dtype.name
        if dtype == "float64" and not hasattr(x, "dtype"):
            dtype = floatx()
        elif dtype == "int64" and not hasattr(x, "dtype") and np.all(array == array.astype("int32")):
            dtype = "int32"
        elif dtype == "complex128" and not hasattr(x, "dtype"):
            dtype = promote(floatx(), "complex64")
    elif array.dtype.kind == "c" and standardize_dtype(dtype) not in (*COMPLEX, "bool"):
        raise DTypeError(
            f"lamella got complex data, but expected {dtype}: the imaginary part would be lost.\n"
            "Take `ops.real`, `ops.abs` or `ops.view_as_real` of it first."
        )
    return array.astype(standardize_dtype(dtype), copy=False)


def _needs_dlpack(x: Any) -> bool:
    """Whether it is an array of another library that NumPy cannot read in place."""
    own = isinstance(x, np.ndarray) or hasattr(x, "get")  # as CuPy's arrays have
    return hasattr(x, "__dlpack__") and not own and (is_array(x) or not hasattr(x, "__array__"))


def _from_pandas(table: Any) -> Array:
    """Rows by position. Columns of mixed numeric types become floats, and missing values NaN."""
    for column, dtype in table.dtypes.items() if table.ndim == 2 else [(table.name, table.dtype)]:
        if getattr(getattr(dtype, "categories", None), "dtype", dtype).kind not in "biuf":
            raise DTypeError(
                f"lamella got the column {column!r} of dtype {dtype}, but expected numbers.\nEncode or drop it."
            )
    array = table.to_numpy()
    return array if array.dtype != object else table.to_numpy("float64", na_value=np.nan)


def as_tensor(x: TensorLike, dtype: Any = None) -> Tensor:
    """`x` as a tensor. Arrays keep their type; Python numbers become `floatx()` and int32."""
    dtype = None if dtype is None else standardize_dtype(dtype)
    if isinstance(x, Tensor):
        tensor = x
    elif isinstance(x, Operand):
        tensor = x.value  # type: ignore[attr-defined]
    elif dtype and type(x) in (int, float) and (abs(x) < 1e38 if dtype in FLOATS else 0 <= x < 128):  # it surely fits
        tensor = Tensor((), dtype, np.array(x, dtype))
    elif isinstance(x, Dim):
        tensor = p.SizeOf(x, dtype or "int32")()
    elif isinstance(x, list | tuple) and _holds_tensors(x):
        tensor = p.Concatenate(0)(*(p.Reshape((1, *item.shape))(item) for item in promoted(*x)))
    elif is_scipy_sparse(x):
        tensor = SparseTensor(*scipy_entries(x), x.shape)
    else:
        tensor = Tensor.of(as_array(x, dtype).copy())
    if dtype is None or dtype == tensor.dtype:
        return tensor
    if isinstance(tensor, SparseTensor) and (is_float(dtype) or (dtype in INTEGERS and tensor.dtype in INTEGERS)):
        return tensor.with_values(p.cast(tensor.values, dtype))  # any other cast must follow the sum of repeats
    return p.cast(tensor, dtype)


def _holds_tensors(x: Any) -> bool:
    """Or arrays on a GPU, which NumPy cannot join either."""
    if isinstance(x, list | tuple):
        return any(map(_holds_tensors, x))
    return isinstance(x, Operand | Dim) or hasattr(x, "__cuda_array_interface__")


def promoted(*operands: TensorLike) -> list[Tensor]:
    """The operands as tensors of one type.

    Python numbers, and NumPy's floats, take the type of the tensors beside them when they fit it.
    """
    match operands:  # the commonest cases, made quickly
        case (Tensor() as a,):
            return [a]
        case (Tensor() as a, Tensor() as b) if a.dtype == b.dtype:
            return [a, b]
        case (Tensor() as a, float() | int() as b) if a.dtype in FLOATS:
            return [a, as_tensor(b, a.dtype)]
    operands = tuple(as_tensor(x) if isinstance(x, Operand) else x for x in operands)  # a read may change the type
    dtype = reduce(promote, [x.dtype for x in operands if isinstance(x, Operand)], "bool")
    if not is_inexact(dtype):
        if dtype not in ("bool", "int32", "int64"):  # whether a size fits this type depends on its value
            operands = tuple(int(x) if isinstance(x, Dim) else x for x in operands)
        plain = [x for x in operands if not isinstance(x, Operand)]
        for x in sorted(plain, key=lambda x: isinstance(x, int | float)):
            if not (isinstance(x, int | float) and (is_inexact(dtype) or (dtype in INTEGERS and _fits(x, dtype)))):
                dtype = promote(dtype, as_tensor(x).dtype)
    try:
        return [as_tensor(x, dtype) for x in operands]
    except DTypeError:  # complex data beside real tensors; looking for it beforehand would slow every op
        dtype = promote(dtype, "complex64")
    return [as_tensor(x, dtype) for x in operands]


def _fits(x: Any, dtype: str) -> bool:
    return isinstance(x, int) and (0 <= x < 128 or limits(dtype)[0] <= x <= limits(dtype)[1])


def floating(*operands: TensorLike) -> list[Tensor]:
    """The operands as tensors of one float type."""
    return [x if is_float(x.dtype) else p.cast(x, floatx()) for x in promoted(*operands)]


def with_mask(x: Any, mask: TensorLike) -> Any:
    """`x` carrying the mask. Other holders of `x` do not see it."""
    if not isinstance(x, Tensor) or x._keras_mask is mask:
        return x
    alias = p.Alias()(x)
    alias._keras_logits, alias._keras_mask = x._keras_logits, None if mask is None else as_tensor(mask, "bool")
    return alias
