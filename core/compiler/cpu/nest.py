"""What every kernel's loop nest is made of: blocks along an axis, folds, and the epilogue."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any, cast

from lamella.core.compiler.cpu.target import Target
from lamella.core.compiler.cpu.vectors import Accumulator, Cell, Value, Vectors
from lamella.core.compiler.kernel import Axes, Kernel, reduced, stride
from lamella.core.compiler.stages import CHUNK
from lamella.core.dims import Size, resolve, substitute, symbol, symbols
from lamella.core.primitives import identity_of
from lamella.core.scalar import Scalar, depth, walk

Point = dict[str, Size]

LONG_CHAIN = 12
"""A processor cannot look far enough ahead to overlap formulas of this many steps by itself."""


class Nest:
    """Emits one kernel into `code`. With several `chunks`, it emits the share of the chunk `CHUNK`."""

    def __init__(self, code: Vectors, kernel: Kernel, target: Target, sizes: Mapping[str, int], chunks: int) -> None:
        self.code, self.kernel, self.target, self.sizes, self.chunks = code, kernel, target, sizes, chunks
        self.divided: str | None = None
        self.passed: dict[int, Accumulator] = {}
        self.failed = "%failed"

    def fits(self) -> bool:
        return True

    def emit(self) -> None:
        raise NotImplementedError

    def likely(self, size: Size) -> int:
        return resolve(size, self.sizes)

    @cached_property
    def waits(self) -> bool:
        """Whether the epilogue would wait on its own steps, unless it worked on several registers at once."""
        return depth(self.kernel.results) >= LONG_CHAIN and not self.kernel.scatters

    def divide(self, block_sizes: Mapping[str, int]) -> None:
        """Picks the axis that chunks share: the first with blocks enough for an even split, else the longest."""
        counts = {axis: self.likely(self.kernel.axes[axis]) // size for axis, size in block_sizes.items()}
        if self.chunks > 1:
            outermost = next(iter(self.kernel.axes))
            even = block_sizes.get(outermost) == 1 and self.kernel.axes[outermost] == self.chunks
            self.divided = outermost if even else max(counts, key=lambda axis: min(counts[axis], 8 * self.chunks))

    def blocks(
        self, axis: str, steps: Sequence[int], start: Size = 0, stop: Size | None = None, extent: int = 0
    ) -> Iterator[tuple[Size, int]]:
        """Covers an axis with blocks, and emits the caller's code for each (start, length).

        It loops with each of `steps` in turn. What is left is one block if its length is a constant,
        and otherwise is taken one by one. Of the divided axis, the last chunk takes all the shorter blocks.
        """
        code, shared = self.code, axis == self.divided and stop is None
        stop = extent or (self.kernel.axes | self.kernel.reduced)[axis] if stop is None else stop
        for level, step in enumerate(dict.fromkeys([*steps, 1])):
            left = stop - start
            if isinstance(left, int) and 0 < left < min(steps):
                step = left
            count = left // step if isinstance(left, int) or step == 1 else code.integer("udiv", left, step)
            low, high, guard = start, start + count * step, nullcontext()
            if count == 0:
                continue
            if shared and level == 0 and step == steps[0]:
                low, high = (start + self.share(count, CHUNK + after) * step for after in (0, 1))
            elif shared:
                guard = code.when(code.compare("eq", CHUNK, self.chunks - 1))  # type: ignore[assignment]
            with guard, code.loop(low, high, step) as position:
                yield position, step
            start += count * step

    def slabs(self, extent: Size, step: int) -> Iterator[tuple[Size, Size]]:
        """The start and the length of each part of a fold. An empty fold has one, so that it still stores."""
        with self.code.loop(0, self.code.larger(extent, 1), step) as start:
            count = self.code.smaller(step, extent - start)
            self.sizes = {**self.sizes, str(count): step}
            yield start, count

    def share(self, count: Size, chunk: Size) -> Size:
        """How many of `count` things go to the chunks before this one."""
        return self.code.integer("udiv", count * chunk, self.chunks)

    def own_range(self, size: Size, unit: int) -> tuple[Size, Size]:
        """This chunk's part of an axis that is divided at multiples of `unit`."""
        blocks = self.code.integer("udiv", size + unit - 1, unit)
        start, stop = (self.code.smaller(self.share(blocks, CHUNK + n) * unit, size) for n in (0, 1))
        return start, stop

    @contextmanager
    def loops(self, axes: Axes, cells: Sequence[Cell] = ()) -> Iterator[Point]:
        """Plain nested loops. Along reduced axes, they leave out terms that are 0 for all of `cells`."""
        with ExitStack() as stack:
            point: Point = {}
            for axis, extent in axes.items():
                whole = self.bounds(axis, extent, cells)
                bounds = (self.share(extent, CHUNK), self.share(extent, CHUNK + 1)) if axis == self.divided else whole
                point[axis] = stack.enter_context(self.code.loop(*bounds))
            yield point

    def bounds(self, axis: str, extent: Size, cells: Sequence[Cell]) -> tuple[Size, Size]:
        code, start, stop = self.code, cast(Size, 0), extent
        for position, limit in self.kernel.support.items() if cells else ():
            rest = position.data - symbol(axis)
            if stride(position, axis) == 1 and symbols(rest).isdisjoint([*self.kernel.reduced, *cells[0].steps]):
                first, last = (substitute(rest, cell.point) for cell in (cells[0], cells[-1]))
                if isinstance(span := last - first, int) and span >= 0:
                    start, stop = code.larger(start, -last), code.smaller(stop, limit - first)
        return start, stop

    def identity(self) -> Value:
        assert self.kernel.body
        dtype = self.kernel.body.dtype
        return self.code.constant(identity_of(self.kernel.combine, dtype), dtype)

    def combine(self, a: Value, b: Value) -> Value:
        left, right = Scalar("left", (), a.dtype), Scalar("right", (), a.dtype)
        assert self.kernel.combine.scalar
        return self.code.value(self.kernel.combine.scalar(left, right), Cell({}, known={left: a, right: b}))

    def accumulate(self, total: Value, cell: Cell) -> Value:
        """`total` with the body's value at the cell folded in."""
        assert self.kernel.body
        if factors := self.kernel.factors:
            return self.code.apply("fma", total.dtype, *(self.code.value(x, cell) for x in factors), total)
        return self.combine(total, self.code.value(self.kernel.body, cell))

    def start(self, cells: list[Cell]) -> list[Accumulator]:
        """An accumulator for each cell, holding what the fold starts from."""
        totals = [Accumulator(self.code, self.identity(), cell.lanes) for cell in cells]
        if self.kernel.resume != 0:
            with self.code.when(self.code.compare("ne", self.kernel.resume, 0)):
                for total, cell in zip(totals, cells, strict=True):
                    total.set(self.code.value(self.kernel.writes[0].cast(total.like.dtype), cell.at({})))
        return totals

    def fold(self, cells: list[Cell], unroll: int) -> list[Value]:
        """The reduction at each cell. Innermost axes of at most `unroll` points in all get no loop."""
        looped, inner = dict(self.kernel.reduced), {}
        for axis, extent in reversed(self.kernel.reduced.items()):
            if not isinstance(extent, int) or not 0 < extent <= unroll:
                break
            inner[axis], unroll = range(extent), unroll // extent
            del looped[axis]
        totals = self.start(cells)
        with self.loops(looped, cells) as point:
            for values in itertools.product(*inner.values()):
                for total, cell in zip(totals, cells, strict=True):
                    total.set(self.accumulate(total.get(), cell.at(point | dict(zip(inner, values, strict=True)))))
        return [total.get() for total in totals]

    def finish(self, cells: list[Cell], totals: Sequence[Value] = ()) -> None:
        """The stores and checks at each cell."""
        code = self.code
        for cell, total in zip(cells, totals, strict=False):
            cell.known[reduced(total.dtype)] = total
        if len(cells) > 1 and self.waits:
            for x, cell in itertools.product(walk(self.kernel.results), cells):
                code.value(x, cell)
        for cell in cells:
            for x in self.kernel.overwritten:
                code.value(x, cell)
            for ok in self.kernel.checks:
                passed = self.passed[cell.lanes if cell.lanes in self.passed else 1]
                holds = code.value(ok, cell)
                passed.set(code.apply("and", "int32", passed.get(), self._as_mask(holds, passed.like.lanes)))
            for target, value in self.kernel.stores.items():  # each at once, which frees its register
                code.store(target, cell, code.value(value, cell))

    def _as_mask(self, holds: Value, lanes: int) -> Value:
        holds = holds if holds.lanes in (1, lanes) else self._all(holds)
        return self.code.apply("select", "int32", holds, Value("-1", "int32"), Value("0", "int32"))

    def _all(self, holds: Value) -> Value:
        bits = self.code.pure(f"bitcast {holds} to i{holds.lanes}")
        return Value(self.code.pure(f"icmp eq i{holds.lanes} {bits}, -1"), "bool")

    @contextmanager
    def checking(self, lanes: int) -> Iterator[None]:
        """Gathers the checks of the block in registers, then sets the flag `failed` if any did not hold."""
        code = self.code
        if self.kernel.checks:
            self.passed = {width: Accumulator(code, Value("-1", "int32"), width) for width in (1, lanes)}
        yield
        for passed in self.passed.values():
            holds = self._all(code.apply("lt", "bool", passed.get(), Value("0", "int32")))
            with code.unless(holds.name):
                code.do(f"store atomic i64 1, ptr {self.failed} monotonic, align 8")


def first_that_fits(kinds: Sequence[type[Nest]], *arguments: Any) -> Nest:
    return next(nest for kind in kinds if (nest := kind(*arguments)).fits())
