"""Functions that make tensors, and that turn them back into arrays."""

from typing import Any

import numpy as np

from lamella.core import primitives as p
from lamella.core.convert import TensorLike, as_tensor, floating
from lamella.core.device import Array
from lamella.core.dims import Dim, assume_nonnegative
from lamella.core.dtypes import floatx, is_inexact, standardize_dtype
from lamella.core.errors import require
from lamella.core.graph.symbolic import deferrable
from lamella.core.operand import Concrete
from lamella.core.ops.shapes import as_shape, as_size, moveaxis, ravel, reshape
from lamella.core.sparse import SparseTensor, densified
from lamella.core.tensor import Tensor


@deferrable
def convert_to_tensor(
    x: TensorLike, dtype: Any = None, sparse: bool | None = None, ragged: bool | None = None
) -> Tensor:
    """`x` as a tensor. Arrays keep their type; Python numbers become `floatx()` and int32."""
    require(not ragged, "convert_to_tensor", "ragged", ragged, "False: pad and mask instead")
    tensor = as_tensor(x, dtype)
    require(not sparse or isinstance(tensor, SparseTensor), "convert_to_tensor", "sparse", sparse, "it for sparse `x`")
    return densified(tensor) if sparse is False else tensor


array = convert_to_tensor


def convert_to_numpy(x: TensorLike) -> Array:
    """The value as a NumPy array, on the host."""
    return (x if isinstance(x, Concrete) else as_tensor(x)).numpy()


def is_tensor(x: object) -> bool:
    """Whether `x` is a `Tensor`."""
    return isinstance(x, Tensor)


def full(shape: Any, fill_value: TensorLike, dtype: Any = None) -> Tensor:
    """A tensor of `shape` that holds `fill_value`. The type is `floatx()` by default."""
    sizes = as_shape(shape)
    require(all(isinstance(size, Dim) or size >= 0 for size in sizes), "full", "shape", sizes, "no negative size")
    return p.Broadcast(sizes)(as_tensor(fill_value, standardize_dtype(dtype)))


def zeros(shape: Any, dtype: Any = None) -> Tensor:
    """`full(shape, 0, dtype)`."""
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: Any = None) -> Tensor:
    """`full(shape, 1, dtype)`."""
    return full(shape, 1, dtype)


@deferrable
def full_like(x: TensorLike, fill_value: TensorLike, dtype: Any = None) -> Tensor:
    """`full`, with the shape of `x` and by default its type."""
    x = as_tensor(x)
    return full(x.shape, fill_value, dtype or x.dtype)


def zeros_like(x: TensorLike, dtype: Any = None) -> Tensor:
    """`full_like(x, 0, dtype)`."""
    return full_like(x, 0, dtype)


def ones_like(x: TensorLike, dtype: Any = None) -> Tensor:
    """`full_like(x, 1, dtype)`."""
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


@deferrable
def linspace(
    start: TensorLike,
    stop: TensorLike,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    """`num` evenly spaced values from `start` to `stop`, along a new axis. With `retstep`, their spacing too."""
    num, natural = as_size(num), floating(start, stop)[0].dtype
    require(assume_nonnegative(num), "linspace", "num", num, "at least 0")
    first, last = as_tensor(start, "float64"), as_tensor(stop, "float64")  # so that whole values come out whole
    gaps, dtype = as_tensor(num - bool(endpoint), "float64"), standardize_dtype(dtype or natural)
    step = (last - first) / p.MAXIMUM(gaps, as_tensor(1, "float64"))
    counts = reshape(p.Iota(num, "float64")(), (num, *[1] * step.ndim))
    values = moveaxis(p.WHERE((counts == gaps) & (gaps > 0), last, first + counts * step), 0, axis)
    values = p.cast(values if is_inexact(dtype) else p.FLOOR(values), dtype)
    return (values, p.cast(p.WHERE(gaps > 0, step, as_tensor(np.nan, "float64")), natural)) if retstep else values


@deferrable
def meshgrid(*x: TensorLike, indexing: str = "xy") -> list[Tensor]:
    """Each vector, repeated along the axes of the others. With "xy", the first two axes trade places."""
    require(indexing in ("xy", "ij"), "meshgrid", "indexing", indexing, "'xy' or 'ij'")
    vectors = [ravel(as_tensor(vector)) for vector in x]
    axes = [1, 0, *range(2, len(x))] if indexing == "xy" and len(x) > 1 else range(len(x))
    grid = p.Broadcast(tuple(vectors[axis].shape[0] for axis in axes))
    return [grid(reshape(v, v.shape + (1,) * (len(x) - 1 - axis))) for v, axis in zip(vectors, axes, strict=True)]
