"""The sparse tensor: a tensor that holds its entries, and is written out in full only if something reads it so."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lamella import core
from lamella.core import primitives as p
from lamella.core import tree
from lamella.core.device import Array
from lamella.core.dims import Shape, assume_nonnegative, product, same, same_shape, static
from lamella.core.dtypes import COMPLEX
from lamella.core.errors import OverBudgetError, ShapeError, require
from lamella.core.tensor import Op, Tensor, clock

MOST_IMPLICIT = 2**28
"""The elements that a sparse tensor may be written out to, without a call of `to_dense`."""


class _Deferred(Tensor):
    """The result of a primitive, evaluated when its array is first asked for."""

    __slots__ = ("_array",)

    def __init__(self, op: Op, *inputs: Tensor) -> None:
        self.shape, self.dtype = op.infer(*inputs)
        self.op, self.inputs, self.born = op, inputs, next(clock)
        self._array = self._keras_mask = self._keras_logits = None

    @property
    def array(self) -> Array:
        if self._array is None and self.op and not self.op.symbols() and all(x.array is not None for x in self.inputs):
            self._array = self.op.run(*(x.array for x in self.inputs))
        return self._array


class SparseTensor(_Deferred):
    """Zeros of `dense_shape`, with `values[i]` added at `indices[i]`. Entries may come in any order, and repeat.

    Products, scaling, sums and `T` cost by the entries. Any other op sees the dense tensor, unless that is huge.

    >>> x = SparseTensor([[0, 2], [1, 0]], [5.0, 7.0], (2, 3))
    >>> (x @ [1.0, 0.0, 2.0]).numpy().tolist(), x.to_dense(-1).numpy().tolist()
    ([10.0, 7.0], [[-1.0, -1.0, 5.0], [7.0, -1.0, -1.0]])
    """

    __slots__ = ("indices", "values")

    def __init__(self, indices: Any, values: Any, dense_shape: Any) -> None:
        shape, indices, values = core.ops.as_shape(dense_shape), *map(core.convert.as_tensor, (indices, values))
        valid = shape and all(map(assume_nonnegative, shape))
        require(valid, "SparseTensor", "dense_shape", dense_shape, "one or more sizes of at least 0")
        if indices.shape == (0,):  # as `[]` gives
            indices = core.ops.zeros((0, len(shape)), "int32")
        indices = core.ops.as_indices(indices, "SparseTensor")
        if values.ndim != 1 or not same_shape(indices.shape, (*values.shape, len(shape))):
            raise ShapeError(
                f"SparseTensor got indices of shape {static(indices.shape)} and values of shape "
                f"{static(values.shape)}, but expected (entries, {len(shape)}) and (entries,).\n"
                "Give one row of coordinates for each value."
            )
        for axis, size in enumerate(shape):
            who = f"SparseTensor got, along axis {axis}, the index"
            core.ops.check_range(p.cast(indices[:, axis], "int64"), size, who, "Enlarge `dense_shape`.")
        self._hold(indices, values, shape)

    @classmethod
    def unchecked(cls, indices: Tensor, values: Tensor, shape: Shape) -> SparseTensor:
        """For indices that are known to fit."""
        self = cls.__new__(cls)
        self._hold(indices, values, shape)
        return self

    def _hold(self, indices: Tensor, values: Tensor, shape: Shape) -> None:
        require(values.dtype not in COMPLEX, "SparseTensor", "dtype", values.dtype, "a real one: keep the parts apart")
        self.indices, self.values = indices, p.cast(values, "uint8") if values.dtype == "bool" else values
        self.shape = shape
        flat = _Deferred(p.ScatterAdd(0, (product(shape),)), self.values, self.places(range(self.ndim)))
        super().__init__(p.Reshape(shape), flat)

    @property
    def array(self) -> Array:
        if product(size for size in self.shape if isinstance(size, int)) > MOST_IMPLICIT:
            raise OverBudgetError(
                f"An op got a SparseTensor of shape {static(self.shape)}, but expected a dense tensor, and this one is "
                "too large to make unasked.\nWork on its `values` and `indices`, or call `to_dense()`."
            )
        return super().array

    @property
    def T(self) -> SparseTensor:
        return self.unchecked(self.indices[:, ::-1], self.values, self.shape[::-1])

    @property
    def dense_shape(self) -> Shape:
        return self.shape

    def places(self, axes: Sequence[int]) -> Tensor:
        """Each entry's position among these axes, if they were flattened."""
        places = core.ops.zeros(self.values.shape, "int64")
        for axis in axes:
            places = places * self.shape[axis] + p.cast(self.indices[:, axis], "int64")
        return places

    def with_values(self, values: Any) -> SparseTensor:
        """The same entries, with other values."""
        values = core.convert.as_tensor(values)
        if not same_shape(values.shape, self.values.shape):
            raise ShapeError(f"with_values got shape {values.shape}, but expected {self.values.shape}, one an entry.")
        return self.unchecked(self.indices, values, self.shape)

    def to_dense(self, default: Any = 0) -> Tensor:
        """An ordinary tensor, with `default` wherever there is no entry."""
        dense = summed(self, self.values, range(self.ndim))
        if type(default) is int and default == 0:
            return dense
        counts = summed(self, core.ops.ones(self.values.shape, "int32"), range(self.ndim))
        return core.ops.where(counts > 0, dense, default)

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseTensor, (self.indices, self.values, self.shape)

    def __repr__(self) -> str:
        return f"SparseTensor({self.values.shape[0]} entries, shape={self.shape}, dtype={self.dtype})"


def summed(x: SparseTensor, terms: Tensor, kept: Sequence[int]) -> Tensor:
    """Adds each entry's term, which may be a vector, at its place among the `kept` axes."""
    sizes, rest = tuple(x.shape[axis] for axis in kept), terms.shape[1:]
    places = x.places(kept)[..., *[None] * len(rest)]
    return p.Reshape(sizes + rest)(p.ScatterAdd(0, (product(sizes), *rest))(terms, places))


def scaled(x: Tensor, factor: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`combine(x, factor)`, which keeps zeros. It is sparse if `x` is, and a dense `factor` broadcasts to `x`."""
    if not isinstance(x, SparseTensor) or isinstance(factor, SparseTensor) or factor.ndim > x.ndim:
        return combine(x, factor)
    axes = {axis: size for axis, size in enumerate(factor.shape, x.ndim - factor.ndim) if size != 1}
    if 0 in x.shape or not all(same(size, x.shape[axis]) for axis, size in axes.items()):
        return combine(x, factor)
    return x.with_values(combine(x.values, p.Gather(0)(core.ops.ravel(factor), x.places(list(axes)))))


def sparse_product(a: SparseTensor, b: Tensor) -> Tensor:
    """A sparse `(..., K)` times `(K,)` or `(K, M)`: each entry adds a multiple of a row of `b` to its own row."""
    if not same(a.shape[-1], b.shape[0]):
        raise ShapeError(
            f"matmul got shapes {static(a.shape)} and {static(b.shape)}, but expected the last size of the first "
            "to be the first of the second."
        )
    if a.shape[-1] == 0:
        return core.ops.zeros(a.shape[:-1] + b.shape[1:], b.dtype)
    column = (..., *[None] * (b.ndim - 1))
    return summed(a, a.values[column] * p.Gather(0)(b, a.indices[:, a.ndim - 1][column]), range(a.ndim - 1))


def on_values(function: Callable[[Any], Any], x: Any) -> Any:
    """`function(x)`, or the sparse `x` with that of its values. None stays None."""
    if not isinstance(x, SparseTensor):
        return function(x)
    values = function(x.values)
    return None if values is None else x.with_values(values)


def densified(x: Any) -> Any:
    return x.to_dense() if isinstance(x, SparseTensor) else x


def is_scipy_sparse(x: object) -> bool:
    return hasattr(x, "tocoo")


def scipy_entries(matrix: Any) -> tuple[Array, Array]:
    """The indices and the values."""
    entries = matrix.tocoo(copy=matrix.dtype == bool)
    if matrix.dtype == bool:  # as numbers, repeats would add up to more than 1
        entries.sum_duplicates()
    return np.stack(entries.coords, 1), entries.data


@dataclass
class Parts:
    """What a sparse tensor is outside compiled code: `(extent, indices, values)` as arrays.

    The extent is empty, of shape `(0, *dense_shape)`. So the dense sizes become symbols as any others do.
    """

    arrays: Sequence[Array]


def _split(x: SparseTensor) -> tuple[Any, None]:
    return (core.ops.zeros((0, *x.shape), "bool"), x.indices, x.values), None


def _joined(_: None, parts: Sequence[Any]) -> Any:
    extent, indices, values = parts
    return SparseTensor.unchecked(indices, values, extent.shape[1:]) if isinstance(values, Tensor) else Parts(parts)


tree.register(SparseTensor, _split, _joined, tree.PARTS)
tree.register(Parts, lambda x: (x.arrays, None), _joined, tree.NESTED, tree.PARTS)
