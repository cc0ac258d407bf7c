"""The loop nest for elementwise kernels and reductions: pick an axis to vectorize, and cover the rest."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from lamella.core.compiler.cpu.nest import Nest, Point
from lamella.core.compiler.cpu.vectors import WIDEST_GAP, Accumulator, Cell, Value
from lamella.core.compiler.kernel import buffers, loads, moved, stride
from lamella.core.device import PAGE
from lamella.core.dims import Size, product, symbol
from lamella.core.dtypes import ITEMSIZE, is_float
from lamella.core.scalar import Scalar, walk

LIGHT = 12
"""Expressions of at most this many operations are worth unrolling."""

SIDE_BY_SIDE = 8
"""A long fold waits on its accumulator, so this many vectors of a light one run together."""

STREAMS = 8
"""A processor reads ahead in about this many pages at once."""


def vector_cells(point: Point, axis: str, start: Size, length: int, lanes: int) -> list[Cell]:
    """The vectors that cover a block along one axis."""
    return [Cell(point | {axis: start + at}, {axis: range(min(lanes, length - at))}) for at in range(0, length, lanes)]


class Loops(Nest):
    def emit(self) -> None:
        kernel = self.kernel = self.kernel.with_precise_sum(self.sizes)
        axis, extent = next(iter(kernel.reduced.items()), ("", 0))
        bare = len(kernel.reduced) == 1 and [x.kind for x in kernel.results] == ["reduced"]
        if not (bare and kernel.axes and any(self.is_wide(x, axis) for x in kernel.reads)):
            self.emit_whole()
            return
        # A fold down the columns of a wide matrix takes a few rows at a time, each of which is then a stream.
        for start, count in self.slabs(extent, STREAMS):
            slab = kernel.changed(partial(moved, values={axis: symbol(axis) + start}))
            self.kernel = replace(slab, reduced={axis: count}, resume=kernel.resume + start)
            self.emit_whole()

    def is_wide(self, x: Scalar, axis: str) -> bool:
        return stride(x, list(self.kernel.axes)[-1]) == 1 and self.likely(stride(x, axis)) * ITEMSIZE[x.dtype] >= PAGE

    def emit_whole(self) -> None:
        kernel = self.kernel
        self.body = walk([kernel.body]) if kernel.body else []
        self.epilogue = walk([*kernel.results, *kernel.stores])
        floats = [x.dtype for x in self.body + self.epilogue if is_float(x.dtype)]
        self.lanes = self.target.lanes(min(floats, default="float32"))
        candidates = [*reversed(kernel.independent), *reversed(kernel.reduced)]
        axis = min(candidates, key=self.cost, default=None)
        short = list(kernel.axes.values())[-1] if len(kernel.axes) > 1 else None
        with self.checking(self.lanes):
            if axis is None:
                self.along_reduced(None)
            elif axis in kernel.reduced and kernel.independent and len(self.epilogue) > LIGHT:
                self.along_both(axis, kernel.independent[-1])
            elif axis in kernel.reduced:
                self.along_reduced(axis)
            elif isinstance(short, int) and short < self.lanes and not (kernel.body or kernel.scatters):
                self.along_two(short)
            elif crossing := self.crossing(axis):
                self.transposing(axis, *crossing)
            else:
                self.along_parallel(axis)

    def cost(self, axis: str) -> float:
        """Roughly the instructions for each point of the kernel, with vectors along `axis`."""

        def instructions(scalars: list[Scalar]) -> int:
            gaps = [abs(self.likely(stride(x, axis))) for x in scalars if x.kind == "load"]
            return len(scalars) + sum(0 if gap <= 1 else gap if gap <= WIDEST_GAP else 2 * self.lanes for gap in gaps)

        extent = max(self.likely((self.kernel.axes | self.kernel.reduced)[axis]), 1)
        vectors = math.ceil(extent / self.lanes) / extent
        folding = instructions(self.body) * self.likely(product(self.kernel.reduced.values())) * vectors
        if axis in self.kernel.reduced:
            return folding + self.lanes + len(self.epilogue)
        return folding + instructions(self.epilogue) * vectors

    def others(self, blocked: dict[str, int]) -> Iterator[Point]:
        """Loops over the parallel axes but those that the caller covers, in blocks of the given sizes."""
        self.divide({axis: blocked.get(axis, 1) for axis in self.kernel.independent})
        with self.loops({axis: size for axis, size in self.kernel.axes.items() if axis not in blocked}) as point:
            yield point

    def compute(self, cells: list[Cell]) -> None:
        self.finish(cells, self.fold(cells, 8 if len(self.body) <= LIGHT else 1) if self.kernel.body else ())

    def along_parallel(self, axis: str) -> None:
        long = self.likely(product(self.kernel.reduced.values())) > 8 or self.kernel.resume != 0
        most = SIDE_BY_SIDE if len(self.body) <= 3 else SIDE_BY_SIDE // 2
        vectors = most if long and len(self.body + self.epilogue) <= 2 * LIGHT else 1
        vectors = max(min(vectors, self.likely(self.kernel.axes[axis]) // self.lanes), 1)
        lanes = self.lanes * self.interleaved(axis)
        for point in self.others({axis: vectors * lanes}):
            for start, length in self.overlapping(axis, vectors) or self.blocks(axis, [vectors * lanes, lanes]):
                self.compute(vector_cells(point, axis, start, length, lanes))

    def interleaved(self, axis: str) -> int:
        """How many registers to work on at once."""
        size, points = self.kernel.axes[axis], self.likely(product(self.kernel.axes.values()))
        if self.kernel.reduced or not self.waits or points < 512 or not isinstance(size, int):
            return 1
        return next((count for count in (4, 3, 2) if size % (count * self.lanes) == 0), 1)

    def overlapping(self, axis: str, vectors: int) -> Iterator[tuple[Size, int]] | None:
        """Whole vectors, of which the last reaches back. None unless doing a point twice is harmless."""
        kernel, lanes, size = self.kernel, self.lanes, self.kernel.axes[axis]
        in_place = kernel.resume != 0 or set(buffers(kernel.reads)) & set(buffers(kernel.writes))
        if in_place or vectors > 1 or not (isinstance(size, int) and size > lanes and size % lanes):
            return None
        starts = self.blocks(axis, [lanes], extent=size + -size % lanes)
        return ((self.code.smaller(start, size - lanes), lanes) for start, _ in starts)

    def along_two(self, width: int) -> None:
        """For a last axis shorter than a vector: vectors run on from one row into the next."""
        *_, axis, short = self.kernel.axes
        rows = self.lanes // math.gcd(self.lanes, width)
        for point in self.others({axis: rows, short: 2 * width}):
            for start, length in self.blocks(axis, [rows]):
                lanes = list(itertools.product(range(length), range(width)))
                steps = [
                    list(zip(*lanes[at : at + self.lanes], strict=True)) for at in range(0, len(lanes), self.lanes)
                ]
                self.finish(
                    [Cell(point | {axis: start, short: 0}, {axis: down, short: across}) for down, across in steps]
                )

    def crossing(self, axis: str) -> tuple[str, list[Scalar]] | None:
        """Another axis, and the loads that are contiguous along it but far apart along `axis`."""
        if self.kernel.body or self.kernel.scatters or len(self.epilogue) > LIGHT:
            return None
        far = [x for x in loads(self.kernel.results) if not x.args and abs(self.likely(stride(x, axis))) >= self.lanes]
        for other, extent in self.kernel.axes.items():
            if self.likely(extent) >= self.lanes and (found := [x for x in far if stride(x, other) == 1]):
                return other, found
        return None

    def transposing(self, axis: str, other: str, crossed: list[Scalar]) -> None:
        """Works in square blocks, loading `crossed` along `other` and transposing it in registers."""
        lanes = self.lanes
        for point in self.others({other: lanes, axis: lanes}):
            for top, height in self.blocks(other, [lanes]):
                for left, width in self.blocks(axis, [lanes]):
                    cells = [
                        Cell(point | {other: top + row, axis: left}, {axis: range(width)}) for row in range(height)
                    ]
                    for x in crossed if height == width == lanes else ():
                        columns = [
                            Cell(point | {other: top, axis: left + n}, {other: range(lanes)}) for n in range(lanes)
                        ]
                        rows = self.code.transposed([self.code.value(x, column) for column in columns])
                        for cell, row in zip(cells, rows, strict=True):
                            cell.known[x] = row
                    self.finish(cells)

    def along_reduced(self, axis: str | None) -> None:
        for point in self.others({}):
            if axis is None:
                self.compute([Cell(point)])
            else:
                self.finish([Cell(point)], [self.fold_across(point, axis)])

    def along_both(self, axis: str, parallel: str) -> None:
        """For a long epilogue, which then takes a vector of totals at a time."""
        code = self.code
        for point in self.others({parallel: self.lanes}):
            for start, length in self.blocks(parallel, [self.lanes]):
                totals = Accumulator(code, self.identity(), length)
                with code.loop(0, length) as lane:
                    total = self.fold_across(point | {parallel: start + lane}, axis)
                    totals.set(code.with_lane(totals.get(), lane, total))
                self.finish(vector_cells(point, parallel, start, length, self.lanes), [totals.get()])

    def fold_across(self, point: Point, axis: str) -> Value:
        """The reduction at one point, in vectors whose lanes are combined at the end."""
        code, lanes = self.code, self.lanes
        long = self.likely(product(self.kernel.reduced.values())) >= 8 * lanes and len(self.body) <= LIGHT
        count = max(min(self.likely(self.kernel.reduced[axis]) // lanes, 4), 1) if long else 1
        (single,), totals = self.start([Cell(point)]), [Accumulator(code, self.identity(), lanes) for _ in range(count)]
        with self.loops({name: size for name, size in self.kernel.reduced.items() if name != axis}) as outer:
            for start, length in self.blocks(axis, [count * lanes, lanes]):
                for total, cell in zip(totals, vector_cells(point | outer, axis, start, length, lanes), strict=False):
                    if cell.lanes == lanes:
                        total.set(self.accumulate(total.get(), cell))
                    else:
                        tail = self.accumulate(code.spread(self.identity(), cell.lanes), cell)
                        single.set(self.combine(single.get(), self.across(tail)))
        vectors = [total.get() for total in totals]
        while len(vectors) > 1:
            vectors = [*vectors[2:], self.combine(*vectors[:2])]
        return self.combine(single.get(), self.across(vectors[0]))

    def across(self, vector: Value) -> Value:
        """The lanes of a vector, combined."""
        if vector.lanes == 1:
            return vector
        half = 1 << (vector.lanes - 1).bit_length() - 1
        low, high = (self.code.shuffle(vector, None, picks) for picks in (range(half), range(half, vector.lanes)))
        return (
            self.across(self.combine(low, high))
            if low.lanes == high.lanes
            else self.combine(self.across(low), self.across(high))
        )
