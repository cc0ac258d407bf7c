"""Primitives that move elements and compute nothing."""

from dataclasses import dataclass
from itertools import accumulate
from typing import ClassVar

from lamella.core.device import Array, ArrayModule
from lamella.core.dims import Shape, Size, product, same, same_shape
from lamella.core.errors import ShapeError
from lamella.core.primitives.elementwise import broadcast_shapes
from lamella.core.tensor import Grads, Op, Spec, Tensor


class View(Op):
    """A result that a kernel reads from the operand itself, at other indices."""

    takes_halves: ClassVar[bool] = True

    def source(self, index: Shape, x: Tensor) -> Shape:
        """The index in `x` of the result's element at `index`."""
        raise NotImplementedError


def broadcast_index(index: Shape, shape: Shape) -> Shape:
    """Where an operand of `shape` is read for the element at `index` of a broadcast result."""
    return tuple(0 if size == 1 else i for i, size in zip(index[len(index) - len(shape) :], shape, strict=True))


@dataclass(frozen=True)
class Broadcast(View):
    shape: Shape

    def infer(self, x: Tensor) -> Spec:
        if not same_shape(broadcast_shapes("broadcast_to", self.shape, x.shape), self.shape):
            raise ShapeError(f"broadcast_to got a tensor of shape {x.shape}, which cannot grow to {self.shape}.")
        return Spec(self.shape, x.dtype)

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        return xp.broadcast_to(x, self.shape)

    def gradient(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy,)

    def source(self, index: Shape, x: Tensor) -> Shape:
        return broadcast_index(index, x.shape)


@dataclass(frozen=True)
class Transpose(View):
    axes: tuple[int, ...]

    def infer(self, x: Tensor) -> Spec:
        if sorted(self.axes) != list(range(x.ndim)):
            raise ShapeError(f"transpose got axes={self.axes}, but expected each axis of {x.shape} once.")
        return Spec(tuple(x.shape[axis] for axis in self.axes), x.dtype)

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        return x.transpose(self.axes)

    def gradient(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (Transpose(tuple(map(self.axes.index, range(x.ndim))))(dy),)

    def source(self, index: Shape, x: Tensor) -> Shape:
        return tuple(index[self.axes.index(axis)] for axis in range(x.ndim))


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    axes = [axis for axis in range(x.ndim) if axis != source]
    return Transpose((*axes[:destination], source, *axes[destination:]))(x)


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def infer(self, x: Tensor) -> Spec:
        if not same(product(self.shape), product(x.shape)):
            raise ShapeError(
                f"reshape got a tensor of shape {x.shape}, which has {product(x.shape)} elements, "
                f"but the new shape {self.shape} has {product(self.shape)}.\nUse -1 for one size to have it worked out."
            )
        return Spec(self.shape, x.dtype)

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        return x.reshape(self.shape)

    def gradient(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (Reshape(x.shape)(dy),)

    def groups(self, x: Tensor) -> list[list[int]] | None:
        """For each axis of `x`, the axes that it is split into. None if any axes merge."""
        axes = [axis for axis, size in enumerate(self.shape) if size != 1]
        groups: list[list[int]] = []
        for size in x.shape:
            groups.append([])
            while product(self.shape[axis] for axis in groups[-1]) != size:
                if not axes:
                    return None
                groups[-1].append(axes.pop(0))
        return groups

    def source(self, index: Shape, x: Tensor) -> Shape:
        result: list[Size] = []
        for group in self.groups(x) or ():
            result.append(0)
            for axis in group:
                result[-1] = result[-1] * self.shape[axis] + index[axis]
        return tuple(result)


@dataclass(frozen=True)
class Slice(View):
    """Along each axis, `shape` elements from `starts`, `steps` apart. The caller keeps them in range."""

    starts: Shape
    steps: tuple[int, ...]
    shape: Shape

    def infer(self, x: Tensor) -> Spec:
        return Spec(self.shape, x.dtype)

    def key(self) -> tuple[slice, ...]:
        key = []
        for start, step, size in zip(self.starts, self.steps, self.shape, strict=True):
            stop = start + step * size
            key.append(slice(start, None if stop < 0 else stop, step) if size else slice(0))
        return tuple(key)

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        return x[self.key()]

    def gradient(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (Pad(self.starts, self.steps, x.shape, is_gradient=True)(dy),)

    def source(self, index: Shape, x: Tensor) -> Shape:
        return tuple(start + step * i for start, step, i in zip(self.starts, self.steps, index, strict=True))


def slice_axis(x: Tensor, axis: int, start: Size, size: Size) -> Tensor:
    starts = tuple(start if other == axis else 0 for other in range(x.ndim))
    return Slice(starts, (1,) * x.ndim, (*x.shape[:axis], size, *x.shape[axis + 1 :]))(x)


@dataclass(frozen=True)
class Pad(Op):
    """Zeros of `shape` with the operand set into them: the inverse of `Slice`."""

    starts: Shape
    steps: tuple[int, ...]
    shape: Shape
    is_gradient: bool = False
    takes_halves: ClassVar[bool] = True

    def infer(self, x: Tensor) -> Spec:
        return Spec(self.shape, x.dtype)

    def interior(self, shape: Shape) -> Slice:
        return Slice(self.starts, self.steps, shape)

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        result = xp.zeros(self.shape, x.dtype)
        result[self.interior(x.shape).key()] = x
        return result

    def gradient(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (self.interior(x.shape)(dy),)


@dataclass(frozen=True)
class Concatenate(Op):
    axis: int
    takes_halves: ClassVar[bool] = True

    def infer(self, *parts: Tensor) -> Spec:
        before, after = parts[0].shape[: self.axis], parts[0].shape[self.axis + 1 :]
        for part in parts:
            if part.ndim != parts[0].ndim or not same_shape(part.shape, (*before, part.shape[self.axis], *after)):
                raise ShapeError(
                    f"concatenate got shapes {parts[0].shape} and {part.shape}, "
                    f"but expected them to differ only along axis {self.axis}."
                )
        return Spec((*before, self.starts(*parts)[-1], *after), parts[0].dtype)

    def starts(self, *parts: Tensor) -> list[Size]:
        """Where each part begins, and then where the last one ends."""
        return list(accumulate((part.shape[self.axis] for part in parts), initial=0))

    def evaluate(self, xp: ArrayModule, *parts: Array) -> Array:
        return xp.concatenate(parts, self.axis)

    def gradient(self, dy: Tensor, y: Tensor, *parts: Tensor) -> Grads:
        starts = self.starts(*parts)
        return [slice_axis(dy, self.axis, starts[i], part.shape[self.axis]) for i, part in enumerate(parts)]
