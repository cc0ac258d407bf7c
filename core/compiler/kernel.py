"""The loop IR: buffers, the one form of kernel, and loops over kernels."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from lamella.core.device import CACHE_LINE
from lamella.core.dims import (
    BATCH,
    Shape,
    Size,
    ceiling,
    coefficient,
    divide_exactly,
    dot,
    product,
    resolve,
    substitute,
    symbol,
)
from lamella.core.dtypes import ITEMSIZE, is_float
from lamella.core.primitives import ADD, LONG_SUM, Elementwise
from lamella.core.scalar import Scalar, stored, transform, walk

ROW = "r"
"""The name of the loop axis that runs over the batch."""

Axes: TypeAlias = dict[str, Size]
Support: TypeAlias = dict[Scalar, Size]


@dataclass(eq=False)
class Buffer:
    """Flat memory. An `external` one is an input or an output; the others are scratch.

    Attributes:
        density: A guess at the share of nonzeros. It steers speed, never results.
        steps: For a loop's stack, the number of blocks in it, each of which holds all the rows.
    """

    dtype: str
    size: Size
    external: bool = False
    density: float = 1.0
    steps: Size = 1

    def __post_init__(self) -> None:
        self.dtype = stored(self.dtype)

    @property
    def bytes(self) -> Size:
        return self.size * ITEMSIZE[self.dtype]

    @property
    def row(self) -> Size | None:
        """The distance between rows of the batch, if the size is in proportion to it."""
        return None if self.size == 0 else divide_exactly(self.size, BATCH * self.steps)


class Address(NamedTuple):
    buffer: Buffer
    offset: Size


def load(buffer: Buffer, offset: Size) -> Scalar:
    return Scalar("load", (), buffer.dtype, Address(buffer, offset))


def in_buffer(x: Scalar, buffer: Buffer) -> Scalar:
    """The same load from another buffer."""
    return Scalar("load", x.args, x.dtype, Address(buffer, x.data.offset))


def size_of(size: Size) -> Scalar:
    return Scalar("size", (), "int64", size)


def reduced(dtype: str) -> Scalar:
    return Scalar("reduced", (), dtype)


def loads(roots: Iterable[Scalar]) -> list[Scalar]:
    return [x for x in walk(roots) if x.kind == "load"]


def offset_of(x: Scalar) -> Size:
    """The integer formula inside a load or a size; 0 for anything else."""
    size: Size = x.data.offset if x.kind == "load" else x.data if x.kind == "size" else 0
    return size


def stride(x: Scalar, axis: str) -> Size:
    return coefficient(offset_of(x), axis)


def moved(x: Scalar, values: Mapping[str, Size]) -> Scalar:
    """A load or a size with symbols replaced; anything else unchanged."""
    if x.kind == "load":
        return Scalar("load", x.args, x.dtype, Address(x.data.buffer, substitute(x.data.offset, values)))
    return size_of(substitute(x.data, values)) if x.kind == "size" else x


class Place(NamedTuple):
    """Where a tensor lies in a buffer."""

    buffer: Buffer
    strides: Shape
    offset: Size = 0

    def at(self, index: Shape) -> Scalar:
        return load(self.buffer, self.offset + dot(index, self.strides))

    def block(self, position: Size) -> Place:
        """Where one item along the first axis lies."""
        return Place(self.buffer, self.strides[1:], self.offset + position * self.strides[0])


def whole_lines(size: Any) -> Any:
    """A size, run-time or not, rounded up to a multiple of the bytes in a cache line."""
    return (size + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE


def dense_strides(shape: Shape) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def lined_strides(shape: Shape, dtype: str) -> Shape:
    """Like `dense_strides`, but long rows take an odd number of cache lines: they are aligned, and use every set."""
    line, last = CACHE_LINE // ITEMSIZE[dtype], shape[-1]
    ragged = isinstance(last, int) and last > line and last % (line // 2)
    return dense_strides((*shape[:-1], (ceiling(int(last), line) | 1) * line if ragged else last))


@dataclass(eq=False)
class Kernel:
    """At each point of `axes`: folds `body` over the `reduced` axes, then stores and checks.

    Attributes:
        stores: From the element to write to its value. All values are read before any is written.
        checks: Conditions that must hold at every point.
        resume: Unless this is 0, the fold starts from what its one store already holds.
        support: Sizes, each with a limit. The body is 0 unless each is at least 0 and below its limit.
        born: That of the tensor which it computes, by which a profile knows whose it is.
    """

    axes: Axes
    stores: dict[Scalar, Scalar] = field(default_factory=dict)
    checks: list[Scalar] = field(default_factory=list)
    reduced: Axes = field(default_factory=dict)
    body: Scalar | None = None
    combine: Elementwise = ADD
    resume: Size = 0
    support: Support = field(default_factory=dict)
    born: int = 0

    @property
    def results(self) -> list[Scalar]:
        """What is evaluated after the fold."""
        return [*self.stores.values(), *self.checks, *(index for target in self.stores for index in target.args)]

    @property
    def sources(self) -> list[Scalar]:
        return [self.body, *self.results] if self.body else self.results

    @cached_property
    def reads(self) -> list[Scalar]:
        return loads(self.sources)

    @property
    def writes(self) -> list[Scalar]:
        return list(self.stores)

    @cached_property
    def overwritten(self) -> list[Scalar]:
        """What it reads, after the fold, from buffers that it writes."""
        written = buffers(self.stores)
        return [x for x in loads(self.results) if x.data.buffer in written]

    @property
    def scatters(self) -> bool:
        return any(target.args for target in self.stores)

    @property
    def independent(self) -> list[str]:
        """The axes along which points may run in any order. Along the others, a scatter may collide."""
        return [axis for axis in self.axes if all(stride(x, axis) != 0 for x in self.stores if x.args)]

    @property
    def factors(self) -> tuple[Scalar, ...] | None:
        """The two operands, if this is a contraction: a sum of products of plain loads."""
        body = self.body
        if body and self.combine is ADD and body.kind == "mul" and is_float(body.dtype):
            return body.args if all(x.kind == "load" and not x.args for x in body.args) else None
        return None

    @property
    def identity(self) -> Hashable:
        """Equal for kernels that do the same."""
        tables = (tuple(table.items()) for table in (self.axes, self.reduced, self.stores, self.support))
        return *tables, tuple(self.checks), self.body, self.combine, self.resume

    def __str__(self) -> str:
        fold = f" {'product' if self.factors else self.combine} over {list(self.reduced.values())}" if self.body else ""
        counts = f"{len(walk(self.sources))} operations, {len(self.stores)} stores, {len(self.checks)} checks"
        return f"{list(self.axes.values())}{fold}: {counts}"

    def changed(self, change: Callable[[Scalar], Scalar], **fields: Any) -> Kernel:
        """A copy with every subexpression passed through `change`."""
        new = transform([*self.sources, *self.stores], change)
        stores = {new[target]: new[value] for target, value in self.stores.items()}
        body = self.body and new[self.body]
        fields.setdefault("support", {change(position): limit for position, limit in self.support.items()})
        return replace(self, stores=stores, checks=[new[ok] for ok in self.checks], body=body, **fields)

    def into(self, target: Scalar, **fields: Any) -> Kernel:
        """The fold alone, which stores its result as it is."""
        return replace(self, stores={target: reduced(target.dtype)}, checks=[], **fields)

    def with_result(self, value: Scalar) -> Kernel:
        """Its epilogue takes `value` in place of the fold's result."""
        return self.changed(lambda x: value if x.kind == "reduced" else x)

    def with_precise_sum(self, sizes: Mapping[str, int]) -> Kernel:
        """With a long float32 sum kept in float64."""
        long = resolve(product(self.reduced.values()), sizes) > LONG_SUM
        if not (long and self.body and self.combine is ADD and self.body.dtype == "float32"):
            return self
        widened = self.with_result(reduced("float64").cast("float32"))
        return replace(widened, body=self.body.cast("float64"))

    def with_axes_merged(self) -> Kernel:
        """The same work in fewer loops: two axes that always move together become one."""
        formulas = [x for x in walk([*self.sources, *self.stores, *self.support]) if x.kind in ("load", "size")]
        dropped: dict[str, Size] = {}

        def merge(axes: Axes) -> Axes:
            result: Axes = {}
            for inner, extent in axes.items():
                outer = next(reversed(result), None)
                if outer and all(stride(x, outer) == stride(x, inner) * extent for x in formulas):
                    dropped[outer], extent = 0, extent * result.pop(outer)
                result[inner] = extent
            return result

        axes, folded = self.axes if self.scatters else merge(self.axes), merge(self.reduced)
        return self.changed(lambda x: moved(x, dropped), axes=axes, reduced=folded) if dropped else self


@dataclass(eq=False)
class Loop:
    """Runs `body` in order, with the symbol `counter` going from 0 to `length - 1`.

    Attributes:
        guard: A load. A step for which it is false is skipped and, if it `stops` the loop, so are the rest.
    """

    counter: str
    length: Size
    body: list[Statement]
    guard: Scalar | None = None
    stops: bool = False

    @property
    def reads(self) -> list[Scalar]:
        return [x for statement in self.body for x in statement.reads] + [*filter(None, [self.guard])]

    def with_kernels(self, change: Callable[[Kernel], Kernel]) -> Loop:
        return replace(self, body=[x.with_kernels(change) if isinstance(x, Loop) else change(x) for x in self.body])

    @property
    def writes(self) -> list[Scalar]:
        return [x for statement in self.body for x in statement.writes]


Statement: TypeAlias = Kernel | Loop


def kernels_in(statements: Iterable[Statement]) -> Iterator[Kernel]:
    for statement in statements:
        yield from kernels_in(statement.body) if isinstance(statement, Loop) else [statement]


def accesses(statements: Iterable[Statement]) -> list[Scalar]:
    return [x for statement in statements for x in statement.reads + statement.writes]


def buffers(elements: Iterable[Scalar]) -> list[Buffer]:
    return list(dict.fromkeys(x.data.buffer for x in elements))


def loop_axes(shape: Shape, prefix: str = "i", rows: bool = True) -> tuple[Axes, Shape]:
    """Loops that cover `shape`, and the index that they give. With `rows`, the batch gets the axis `ROW`."""
    axes: Axes = {}
    index: list[Size] = []
    for size in shape:
        position: Size = 0
        if rows and ROW not in axes and size != 0 and (per_row := divide_exactly(size, BATCH)) is not None:
            axes[ROW], position, size = BATCH, symbol(ROW) * per_row, per_row
        if size != 1:
            name = f"{prefix}{len(axes)}"
            axes[name], position = size, position + symbol(name)
        index.append(position)
    return axes, tuple(index)


@dataclass
class Lowered:
    """A whole graph as statements. `commit` updates inputs in place, and runs only if every check passed."""

    inputs: list[Buffer]
    outputs: list[Buffer]
    compute: list[Statement]
    commit: list[Statement]
