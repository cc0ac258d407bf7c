"""Functions that read or rearrange a tensor's axes."""

import operator
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeAlias

from lamella.core import primitives as p
from lamella.core.convert import TensorLike, as_tensor, promoted
from lamella.core.dims import Dim, Shape, Size, divide_exactly, product, same, symbols
from lamella.core.errors import NeedsSize, ShapeError, require
from lamella.core.graph.symbolic import deferrable
from lamella.core.operand import Operand
from lamella.core.tensor import Tensor

Axes: TypeAlias = int | Sequence[int] | None


def _are_many(value: Any) -> bool:
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) == 1


def as_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"Got axis={axis} for a tensor with {rank} axes, but expected {-rank} to {rank - 1}.")
    return operator.index(axis) % rank


def as_axes(axes: Any, rank: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(rank))
    result = tuple(as_axis(axis, rank) for axis in (axes if _are_many(axes) else [axes]))
    if len(set(result)) < len(result):
        raise ShapeError(f"Got axes {axes}, but expected each axis once.")
    return result


def as_size(size: Any) -> Size:
    if size is None:
        raise ShapeError(
            "Got None as a size, but expected an integer.\nUse -1 in a reshape, or `ops.shape` in a layer."
        )
    return size if isinstance(size, Dim) else operator.index(size)


def as_shape(sizes: Any) -> Shape:
    return tuple(map(as_size, sizes if _are_many(sizes) else [sizes]))


def shape(x: TensorLike) -> tuple[Any, ...]:
    """The sizes of the axes. In a compiled function, one that varies is a symbol that supports arithmetic."""
    return (x if isinstance(x, Operand) else as_tensor(x)).shape


def ndim(x: TensorLike) -> int:
    """The number of axes."""
    return len(shape(x))


def size(x: TensorLike) -> Any:
    """The number of elements."""
    return None if None in shape(x) else product(shape(x))


@deferrable
def reshape(x: TensorLike, newshape: Any) -> Tensor:
    """The same elements in another shape, one size of which may be -1."""
    x, sizes = as_tensor(x), as_shape(newshape)
    negative = [size for size in sizes if isinstance(size, int) and size < 0]
    require(negative in ([], [-1]), "reshape", "newshape", sizes, "sizes of at least 0, and at most one -1")
    if negative:
        missing = divide_exactly(product(x.shape), -product(sizes))
        if missing is None and (unknown := symbols(*x.shape, *sizes)):
            raise NeedsSize(unknown)
        if missing is None:
            raise ShapeError(f"reshape got a tensor of shape {x.shape}, whose elements do not fill the shape {sizes}.")
        sizes = tuple(missing if size == -1 else size for size in sizes)
    return p.Reshape(sizes)(x)


@deferrable
def ravel(x: TensorLike) -> Tensor:
    """All the elements, as a vector."""
    x = as_tensor(x)
    return p.Reshape((product(x.shape),))(x)


@deferrable
def expand_dims(x: TensorLike, axis: int | Sequence[int]) -> Tensor:
    """Adds axes of size 1, at positions counted in the result."""
    x = as_tensor(x)
    rank = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    added, sizes = as_axes(axis, rank), iter(x.shape)
    return p.Reshape(tuple(1 if position in added else next(sizes) for position in range(rank)))(x)


@deferrable
def squeeze(x: TensorLike, axis: Axes = None) -> Tensor:
    """Drops the given axes of size 1, or all of them."""
    x = as_tensor(x)
    dropped = [position for position in as_axes(axis, x.ndim) if same(x.shape[position], 1)]
    if axis is not None and len(dropped) < len(as_axes(axis, x.ndim)):
        raise ShapeError(f"squeeze got shape {x.shape}, but expected size 1 at axis {axis}.")
    return p.Reshape(tuple(size for position, size in enumerate(x.shape) if position not in dropped))(x)


@deferrable
def transpose(x: TensorLike, axes: Sequence[int] | None = None) -> Tensor:
    """Puts the axes in the given order, or reverses them."""
    x = as_tensor(x)
    return p.Transpose(tuple(reversed(range(x.ndim))) if axes is None else as_axes(axes, x.ndim))(x)


@deferrable
def moveaxis(x: TensorLike, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """`x` with the `source` axes moved to `destination`. The others keep their order."""
    x = as_tensor(x)
    moved = dict(zip(as_axes(destination, x.ndim), as_axes(source, x.ndim), strict=True))
    rest = (axis for axis in range(x.ndim) if axis not in moved.values())
    return p.Transpose(tuple(moved[axis] if axis in moved else next(rest) for axis in range(x.ndim)))(x)


@deferrable
def swapaxes(x: TensorLike, axis1: int, axis2: int) -> Tensor:
    """`x` with two axes exchanged."""
    x = as_tensor(x)
    a, b = as_axis(axis1, x.ndim), as_axis(axis2, x.ndim)
    return p.Transpose(tuple({a: b, b: a}.get(axis, axis) for axis in range(x.ndim)))(x)


@deferrable
def broadcast_to(x: TensorLike, shape: Any) -> Tensor:
    """`x` repeated along new leading axes, and those of size 1, to fill `shape`."""
    return p.Broadcast(as_shape(shape))(as_tensor(x))


@deferrable
def tile(x: TensorLike, repeats: Any) -> Tensor:
    """`x` laid end to end, `repeats` times along each axis."""
    x, counts = as_tensor(x), as_shape(repeats)
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, (1,) * (len(counts) - x.ndim) + x.shape, strict=True))
    spaced = p.Reshape(tuple(n for _, size in pairs for n in (1, size)))(x)
    repeated = p.Broadcast(tuple(n for pair in pairs for n in pair))(spaced)
    return p.Reshape(tuple(count * size for count, size in pairs))(repeated)


@deferrable
def concatenate(xs: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Joins tensors along an axis that they have."""
    require(len(xs), "concatenate", "xs", xs, "at least one tensor")
    parts = promoted(*xs)
    return p.Concatenate(as_axis(axis, parts[0].ndim))(*parts)


@deferrable
def stack(x: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Joins tensors along a new axis."""
    return concatenate([expand_dims(part, axis) for part in promoted(*x)], axis)


@deferrable
def split(x: TensorLike, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Cuts an axis into equal sections, or at the given indices."""
    x = as_tensor(x)
    axis = as_axis(axis, x.ndim)
    if _are_many(indices_or_sections):
        return [x[(*[slice(None)] * axis, slice(*cut))] for cut in pairwise([0, *indices_or_sections, None])]
    if indices_or_sections < 1 or not same(x.shape[axis] % indices_or_sections, 0):
        raise ShapeError(f"split got shape {x.shape}, whose axis {axis} does not divide into {indices_or_sections}.")
    width = x.shape[axis] // int(indices_or_sections)
    return [p.slice_axis(x, axis, section * width, width) for section in range(indices_or_sections)]


@deferrable
def unstack(x: TensorLike, num: int | None = None, axis: int = 0) -> list[Tensor]:
    """The slices of `x` along `axis`, each without that axis."""

    def rows(block: Tensor) -> list[Tensor]:
        # By halves, since the gradient of each slice is as large as what it was cut from.
        return list(block) if len(block) <= 16 else rows(block[: len(block) // 2]) + rows(block[len(block) // 2 :])

    parts = rows(moveaxis(as_tensor(x), axis, 0))
    require(num in (None, len(parts)), "unstack", "num", num, f"the axis's size, {len(parts)}")
    return parts
