"""Functions that pick, or make room around, parts of a tensor."""

import builtins
from collections.abc import Sequence
from typing import Any

import numpy as np

from lamella import core
from lamella.core import primitives as p
from lamella.core.convert import TensorLike, as_tensor, promoted
from lamella.core.dims import Dim, Shape, Size, assume_nonnegative, assume_same, product, same_shape
from lamella.core.dtypes import INTEGERS, ITEMSIZE, is_float
from lamella.core.errors import DTypeError, OutOfRangeError, ShapeError, require
from lamella.core.graph.symbolic import deferrable
from lamella.core.operand import Operand
from lamella.core.ops.arithmetic import floor, where
from lamella.core.ops.creation import arange, eye, ones
from lamella.core.ops.shapes import Axes, as_axes, as_axis, as_shape, as_size, expand_dims, moveaxis, ravel, reshape
from lamella.core.tensor import Tensor


def check_range(values: Tensor, count: Size, who: str, fix: str, wrap: bool = False) -> None:
    """Raises unless every value is a whole number below `count`, and at least 0 (with `wrap`, `-count`)."""
    if exact := {"float16": 2048, "bfloat16": 256}.get(values.dtype):
        merged = f"as a {values.dtype}, which merges whole numbers from {exact} on.\nPass integers."
        p.check(~(abs(values) >= exact), values, lambda value: OutOfRangeError(f"{who} {value} {merged}"))
    low = -count if wrap else 0
    valid = (values >= low) & (values < count)
    if is_float(values.dtype):
        valid &= values == floor(values)
    span = f"from {low} to {count - 1}" if isinstance(count, int) else "within the axis"
    p.check(valid, values, lambda value: OutOfRangeError(f"{who} {value}, but expected a whole number {span}.\n{fix}"))


def as_indices(indices: TensorLike, who: str) -> Tensor:
    indices = as_tensor(indices)
    if indices.dtype not in INTEGERS:
        raise DTypeError(f"{who} got indices of dtype {indices.dtype}, but expected integers.\nCast them to int32.")
    return p.cast(indices, "int32" if ITEMSIZE[indices.dtype] < 4 or indices.dtype == "int32" else "int64")


def checked_indices(indices: TensorLike, count: Size, who: str = "take") -> Tensor:
    indices = as_indices(indices, who)
    check_range(indices, count, f"{who} got the index", "Clip the indices, or make the axis longer.", wrap=True)
    return where(indices < 0, indices + count, indices)


@deferrable
def take_along_axis(x: TensorLike, indices: TensorLike, axis: int | None = None) -> Tensor:
    """For each position of `indices`, the element of `x` that it names along `axis`."""
    x = ravel(as_tensor(x)) if axis is None else as_tensor(x)
    axis = as_axis(axis or 0, x.ndim)
    return p.Gather(axis)(x, checked_indices(indices, x.shape[axis]))


@deferrable
def take(x: TensorLike, indices: TensorLike, axis: int | None = None) -> Tensor:
    """The slices of `x` along `axis` that `indices` name. Negative ones count from the end."""
    x = ravel(as_tensor(x)) if axis is None else as_tensor(x)
    axis = as_axis(axis or 0, x.ndim)
    return gather(x, checked_indices(indices, x.shape[axis]), axis)


def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take`, for indices known to be in range."""
    before, after, extra = x.shape[:axis], x.shape[axis + 1 :], max(indices.ndim - 1, 0)
    spaced = reshape(x, (*before, *[1] * extra, *x.shape[axis:]))
    aligned = reshape(indices, (*[1] * axis, *(indices.shape or (1,)), *[1] * len(after)))
    return reshape(p.Gather(axis + extra)(spaced, aligned), (*before, *indices.shape, *after))


def _position(index: Size, size: Size) -> Size:
    """An index counted from the start. A symbolic one is assumed to have the sign that it seems to."""
    negative = max(index.terms.values()) < 0 if isinstance(index, Dim) else index < 0
    assume_nonnegative(-1 - index if negative else index)
    return index + size if negative else index


def _span(key: builtins.slice, size: Size) -> tuple[Size, int, Size]:
    """The start, step and length of a slice."""
    bounds = [None if bound is None else as_size(bound) for bound in (key.start, key.stop)]
    step = 1 if key.step is None else int(key.step)
    if step < 0 and bounds == [None, None]:
        return size - 1, step, (size - step - 1) // -step
    if step > 0 and any(isinstance(x, Dim) for x in (size, *bounds)):
        start = 0 if bounds[0] is None else _position(bounds[0], size)
        stop = size if bounds[1] is None else _position(bounds[1], size)
        if all(map(assume_nonnegative, (start, stop - start, size - stop))):
            return start, step, (stop - start + step - 1) // step
    chosen = range(int(size))[key]
    return chosen.start if chosen else 0, step, len(chosen)


@deferrable
def get_item(x: TensorLike, key: Any) -> Tensor:
    """`x[key]`, with integers, slices, None, `...` and one tensor of indices."""
    x, keys = as_tensor(x), list(key) if isinstance(key, tuple) else [key]
    named = sum(k is not None and k is not ... for k in keys)
    if named > x.ndim:
        raise OutOfRangeError(f"A tensor of shape {x.shape} got {named} indices, but expected at most {x.ndim}.")
    rest = next((i for i, k in enumerate(keys) if k is ...), len(keys))
    picks = [i for i, k in enumerate(keys) if not (k is None or k is ... or isinstance(k, builtins.slice))]
    keys[rest : rest + 1] = [builtins.slice(None)] * (x.ndim - named)

    spans: list[tuple[Size, int, Size]] = []
    shape: list[Size] = []
    tensors: dict[int, Any] = {}
    for k in keys:
        if k is None:
            shape.append(1)
        elif isinstance(k, int | np.integer | Dim) and not isinstance(k, bool):
            size = x.shape[len(spans)]
            start = _position(as_size(k), size)
            if not (assume_nonnegative(start) and assume_nonnegative(size - 1 - start)):
                raise OutOfRangeError(f"Index {k} is out of range for axis {len(spans)} of shape {x.shape}.")
            spans.append((start, 1, 1))
        else:
            if not isinstance(k, builtins.slice):
                tensors[len(shape)], k = as_tensor(k), builtins.slice(None)
            spans.append(_span(k, x.shape[len(spans)]))
            shape.append(spans[-1][2])
    result = reshape(p.Slice(*zip(*spans, strict=True))(x) if spans else x, shape)
    if len(tensors) > 1 or any(indices.dtype == "bool" for indices in tensors.values()):
        raise DTypeError("Indexing takes at most one tensor, of integers.\nUse `ops.take_along_axis` or `ops.where`.")
    for axis, indices in tensors.items():
        result = take(result, indices, axis)
        if picks[-1] - picks[0] >= len(picks):  # as in NumPy, picks that are apart put the new axes first
            result = moveaxis(result, range(axis, axis + indices.ndim), range(indices.ndim))
    return result


def block_at(who: str, x: Tensor, start_indices: Any, shape: Any) -> tuple[list[Any], Shape]:
    """The starts and sizes of a block that fits in `x`. A start that is known only at run time stays a tensor."""
    given, wanted = list(start_indices) if np.iterable(start_indices) else [start_indices], as_shape(shape)
    require(len(given) == len(wanted) == x.ndim, who, "shape", shape, f"{x.ndim} starts and sizes")
    starts: list[Any] = [as_indices(at, who) if isinstance(at, Operand) else at for at in given]
    starts = [at if isinstance(at, Tensor) and at.array is None else as_size(at) for at in starts]
    sizes = tuple(n - as_size(at) if size == -1 else size for n, at, size in zip(x.shape, starts, wanted, strict=True))
    for n, at, size in zip(x.shape, starts, sizes, strict=True):
        least = 0 if isinstance(at, Tensor) else at
        if not all(map(assume_nonnegative, (least, size, n - least - size))):
            raise OutOfRangeError(
                f"{who} got the start {at} for a block of {sizes}, but expected it to fit in {x.shape}."
            )
        if isinstance(at, Tensor):
            check_range(at, n - size + 1, f"{who} got the start", "Clip it, so that the block fits.")
    return starts, sizes


@deferrable
def slice(inputs: TensorLike, start_indices: Any, shape: Any) -> Tensor:
    """The block of `shape` that begins at `start_indices`, which may be tensors. A size of -1 reaches to the end."""
    x = as_tensor(inputs)
    for axis, (start, size) in enumerate(zip(*block_at("slice", x, start_indices, shape), strict=True)):
        if isinstance(start, Tensor):
            x = gather(x, start + arange(size), axis)
        elif size != x.shape[axis]:
            x = p.slice_axis(x, axis, start, size)
    return x


@deferrable
def roll(x: TensorLike, shift: Any, axis: Axes = None) -> Tensor:
    """Moves the elements `shift` places along `axis`. Those that pass the end come in at the start."""
    y, shifts = as_tensor(x), ravel(as_indices(shift, "roll"))
    if axis is None:
        return reshape(roll(ravel(y), shifts, 0), y.shape)
    axes = np.ravel(axis)
    require(len(shifts) == len(axes) or 1 in (len(shifts), len(axes)), "roll", "shift", shift, "one, or one an axis")
    for i in range(max(len(shifts), len(axes)) if product(y.shape) != 0 else 0):
        along = as_axis(axes[i % len(axes)], y.ndim)
        y = gather(y, (arange(y.shape[along]) - shifts[i % len(shifts)]) % y.shape[along], along)
    return y


@deferrable
def flip(x: TensorLike, axis: Axes = None) -> Tensor:
    """`x` reversed along `axis`, by default along all."""
    x = as_tensor(x)
    axes = as_axes(axis, x.ndim)
    return get_item(x, tuple(builtins.slice(None, None, -1 if a in axes else 1) for a in range(x.ndim)))


def _mirrored(x: Tensor, starts: Shape, shape: Shape, edge: int) -> Tensor:
    for axis, size in enumerate(x.shape):
        if shape[axis] != size:
            period = 2 * (size - 1 + edge)
            phase = (arange(shape[axis]) - starts[axis]) % period
            x = gather(x, where(phase < size, phase, period - edge - phase), axis)
    return x


@deferrable
def pad(x: TensorLike, pad_width: Any, mode: str = "constant", constant_values: TensorLike = None) -> Tensor:
    """Surrounds `x` with a constant, or its mirror image: "symmetric" repeats the edge, and "reflect" does not.

    `pad_width` is one `(before, after)` for each axis, or one for all.
    """
    x = as_tensor(x)
    require(mode in ("constant", "reflect", "symmetric"), "pad", "mode", mode, "'constant', 'reflect' or 'symmetric'")
    require(
        mode == "constant" or constant_values is None, "pad", "constant_values", constant_values, f"None for {mode!r}"
    )
    widths: Sequence[Any] = np.broadcast_to(np.array(pad_width, dtype=object), (x.ndim, 2)).tolist()
    if not all(assume_nonnegative(as_size(width)) for pair in widths for width in pair):
        raise ShapeError(f"pad got pad_width={pad_width}, but expected no negative width.")
    shape = as_shape([before + size + after for (before, after), size in zip(widths, x.shape, strict=True)])
    if mode != "constant":
        return _mirrored(x, as_shape([before for before, _ in widths]), shape, int(mode == "symmetric"))
    place = p.Pad(as_shape([before for before, _ in widths]), (1,) * x.ndim, shape)
    if constant_values is None or product(shape) == 0:
        return place(x)
    return where(place(p.Broadcast(x.shape)(as_tensor(True))), place(x), as_tensor(constant_values, x.dtype))


@deferrable
def set_diag(x: TensorLike, diagonal: TensorLike) -> Tensor:
    """The matrices `(..., M, N)` with their main diagonals replaced by `(..., min(M, N))`.

    >>> set_diag([[1, 2, 3], [4, 5, 6]], [0, 9]).numpy()
    array([[0, 2, 3],
           [4, 9, 6]], dtype=int32)
    """
    x, diagonal = promoted(x, diagonal)
    wide = x.ndim > 1 and (x.shape[-2] == x.shape[-1] or x.shape[-2] < x.shape[-1])
    if x.ndim < 2 or not same_shape(diagonal.shape, (*x.shape[:-2], x.shape[-2 if wide else -1])):
        raise ShapeError(
            f"set_diag got shapes {x.shape} and {diagonal.shape}, but expected (..., M, N) and (..., min(M, N)).\n"
            "Give one value for each element of each diagonal."
        )
    return where(eye(x.shape[-2], x.shape[-1], 0, "bool"), diagonal[..., None] if wide else diagonal[..., None, :], x)


def _triangle(who: str, x: Tensor, k: Any) -> Tensor:
    """How far each element of the last two axes lies above the `k`-th diagonal."""
    if x.ndim < 2:
        raise ShapeError(f"{who} got shape {x.shape}, but expected at least two axes.")
    return p.SUBTRACT(*promoted(arange(x.shape[-1]), arange(x.shape[-2])[:, None] + k))


@deferrable
def tril(x: TensorLike, k: int = 0) -> Tensor:
    """The matrices with zeros above their `k`-th diagonals."""
    x = as_tensor(x)
    return where(_triangle("tril", x, k) <= 0, x, as_tensor(0, x.dtype))


@deferrable
def triu(x: TensorLike, k: int = 0) -> Tensor:
    """The matrices with zeros below their `k`-th diagonals."""
    x = as_tensor(x)
    return where(_triangle("triu", x, k) >= 0, x, as_tensor(0, x.dtype))


@deferrable
def repeat(x: TensorLike, repeats: Any, axis: int | None = None) -> Tensor:
    """Each element `repeats` times over along `axis`. Give one count, or one for each element."""
    x = ravel(as_tensor(x)) if axis is None else as_tensor(x)
    axis = as_axis(axis or 0, x.ndim)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if type(repeats) not in (int, Dim):
        counts = as_tensor(repeats)
        one = counts.shape in ((), (1,))
        valid = one or (counts.ndim == 1 and assume_same(counts.shape[0], size))
        require(valid, "repeat", "repeats.shape", counts.shape, f"one count or {size}")
        if not one or counts.array is None or counts.dtype not in INTEGERS:
            sources, _ = core.ops.runs("repeat", "count", p.Broadcast((size,))(counts))
            return x if size == 0 else gather(x, sources, axis)
        repeats = int(counts.item())
    require(assume_nonnegative(repeats), "repeat", "repeats", repeats, "at least 0")
    copies = p.Broadcast((*before, size, repeats, *after))(expand_dims(x, axis + 1))
    return p.Reshape((*before, size * repeats, *after))(copies)


@deferrable
def invert_permutation(x: TensorLike) -> Tensor:
    """The `y` with `y[x[i]] = i`, along the last axis.

    >>> invert_permutation([3, 4, 0, 2, 1]).numpy()
    array([2, 4, 3, 0, 1], dtype=int32)
    """
    who, fix, x = "invert_permutation", "Pass each position once.", as_tensor(x)
    require(x.ndim, who, "x.shape", x.shape, "at least one axis")
    if product(x.shape) == 0:
        return p.cast(x, "int32")
    x, place = as_indices(x, who), p.ScatterAdd(x.ndim - 1, x.shape)
    check_range(x, x.shape[-1], f"{who} got the index", fix)
    once = p.Gather(x.ndim - 1)(place(ones(x.shape, "int32"), x), x) == 1
    p.check(once, x, lambda index: ValueError(f"{who} got {index} more than once, but expected a permutation.\n{fix}"))
    return place(p.Broadcast(x.shape)(arange(x.shape[-1], dtype=x.dtype)), x)
