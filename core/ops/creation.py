"""Functions that make tensors, and that turn them back into arrays."""

from typing import Any

import numpy as np

from lamella.core import primitives as p
from lamella.core.convert import TensorLike, as_tensor
from lamella.core.device import Array
from lamella.core.dims import Dim
from lamella.core.dtypes import floatx, standardize_dtype
from lamella.core.errors import require
from lamella.core.graph.symbolic import deferrable
from lamella.core.operand import Concrete
from lamella.core.ops.shapes import as_shape, as_size
from lamella.core.tensor import Tensor


@deferrable
def convert_to_tensor(x: TensorLike, dtype: Any = None) -> Tensor:
    """`x` as a tensor. Arrays keep their type; Python numbers become `floatx()` and int32."""
    return as_tensor(x, dtype)


array = convert_to_tensor


def convert_to_numpy(x: TensorLike) -> Array:
    return (x if isinstance(x, Concrete) else as_tensor(x)).numpy()


def is_tensor(x: object) -> bool:
    return isinstance(x, Tensor)


def full(shape: Any, fill_value: TensorLike, dtype: Any = None) -> Tensor:
    sizes = as_shape(shape)
    require(all(isinstance(size, Dim) or size >= 0 for size in sizes), "full", "shape", sizes, "no negative size")
    return p.Broadcast(sizes)(as_tensor(fill_value, standardize_dtype(dtype)))


def zeros(shape: Any, dtype: Any = None) -> Tensor:
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: Any = None) -> Tensor:
    return full(shape, 1, dtype)


@deferrable
def full_like(x: TensorLike, fill_value: TensorLike, dtype: Any = None) -> Tensor:
    x = as_tensor(x)
    return full(x.shape, fill_value, dtype or x.dtype)


def zeros_like(x: TensorLike, dtype: Any = None) -> Tensor:
    return full_like(x, 0, dtype)


def ones_like(x: TensorLike, dtype: Any = None) -> Tensor:
    return full_like(x, 1, dtype)


def arange(start: Any, stop: Any = None, step: Any = None, dtype: Any = None) -> Tensor:
    """Evenly spaced values from `start` up to, and not including, `stop`."""
    start, stop = (0, start) if stop is None else (start, stop)
    if isinstance(stop, Dim) and start == 0 and step in (None, 1):
        return p.Iota(stop, standardize_dtype(dtype or "int32"))()
    bounds = (
        int(x) if isinstance(x, Dim) else np.asarray(x).item() for x in (start, stop, 1 if step is None else step)
    )
    values = np.arange(*bounds)
    return as_tensor(values, dtype or (floatx() if values.dtype.kind == "f" else "int32"))


def eye(N: Any, M: Any = None, k: int = 0, dtype: Any = None) -> Tensor:
    """Ones on the `k`-th diagonal of an `N` by `M` matrix."""
    rows, columns = arange(as_size(N)), arange(as_size(N if M is None else M))
    return p.cast(rows[:, None] + k == columns, standardize_dtype(dtype))
