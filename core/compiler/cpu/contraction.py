"""The loop nest for sums of products: matrix products, convolutions and all their gradients.

The result is computed in register tiles of a few rows by a few vectors. One factor is read as
vectors along the columns, the other as one number for each row or, in a depthwise convolution, for
each lane. Either is copied into the thread's workspace when that makes it contiguous for many tiles.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace

from lamella.core.compiler.cpu.loops import LIGHT, Loops, vector_cells
from lamella.core.compiler.cpu.nest import Nest, Point
from lamella.core.compiler.cpu.target import Target
from lamella.core.compiler.cpu.vectors import Cell, Value
from lamella.core.compiler.kernel import ROW, Buffer, Kernel, Place, buffers, dense_strides, moved, stride
from lamella.core.compiler.stages import CACHE_BYTES
from lamella.core.dims import Size, ceiling, product, symbol
from lamella.core.dtypes import ITEMSIZE
from lamella.core.scalar import Scalar, walk

FIRST_LEVEL_BYTES = 32 * 1024
NEAR_BYTES = FIRST_LEVEL_BYTES * 5 // 8
SLAB = 256
LEAST_HEIGHT = 4
CHAINS = 6
"""The registers that a long epilogue works on at once."""


def _cycles(height: int, vectors: int) -> float:
    """For one term of a register tile: two multiply-adds or two loads a cycle, and four cycles for each sum."""
    return max(height * vectors / 2, (height + vectors) / 2, 4) + vectors / 4 if height else 0


def register_tile(columns: int, dtype: str, target: Target) -> tuple[int, int]:
    """The width and the height that cover this many columns soonest."""
    lanes, usual = target.lanes(dtype), target.registers // 8
    count = max(ceiling(columns, lanes), 1)

    def height(vectors: int) -> int:
        return min((target.registers - vectors - 1) // vectors, 12)

    def cost(vectors: int) -> float:
        tall = height(vectors)
        return (
            count // vectors * _cycles(tall, vectors) + bool(count % vectors) * _cycles(tall, count % vectors)
        ) / tall

    vectors = min((min(count, n) for n in (usual, usual + 1, max(usual - 1, 2))), key=cost)
    return vectors * lanes, height(vectors)


class Contraction(Nest):
    def fits(self) -> bool:
        """Picks the rows and columns. False if there are too few for register tiles to pay."""
        kernel = self.kernel
        if not kernel.factors or len(kernel.axes) < 2:
            return False
        *others, self.columns = kernel.axes

        def reusing(factor: Scalar) -> list[str]:
            return [axis for axis in others if stride(factor, axis) == 0]

        self.left, self.right = sorted(kernel.factors, key=lambda x: (stride(x, self.columns) != 0, len(reusing(x))))
        self.reusing, self.by_lane = reusing(self.right), stride(self.left, self.columns) != 0
        if stride(self.left, self.columns) not in (0, 1) or not self.reusing or self.extent(self.columns) < 2:
            return False
        if self.by_lane and kernel.with_precise_sum(self.sizes) is not kernel:  # tiles add in float32
            return False
        self.width, self.height = register_tile(self.extent(self.columns), self.right.dtype, self.target)
        self.rows = min(reversed(self.reusing), key=self.cost)
        return True

    def cost(self, rows: str) -> float:
        """Roughly the cycles for each row and term, with tiles along this axis."""
        count, vectors = max(self.extent(rows), 1), self.width // self.target.lanes(self.right.dtype)
        tiles = ceiling(count, self.height)
        cycles = tiles * _cycles(ceiling(count, tiles), vectors) / count
        # Terms that fall on a border are left out only along the other axes, and a short axis is mostly border.
        borders = sum(stride(position, rows) != 0 for position in self.kernel.support)
        return cycles * (1 + borders / count)

    def extent(self, axis: str) -> int:
        return self.likely(self.kernel.axes[axis])

    def emit(self) -> None:
        """A long sum of terms that lie far apart is taken in slabs that stay in cache. Its first store keeps it."""

        def order(term: tuple[str, Size]) -> tuple[int, int]:
            """By distance in memory, but a short innermost loop would spend its time beginning and ending."""
            return min(self.likely(term[1]), 8), -abs(self.likely(stride(self.left, term[0])))

        terms = dict(sorted(self.kernel.reduced.items(), key=order))
        kernel = self.kernel = replace(self.kernel, reduced=terms)
        self.unfinished: str | None = None
        (axis, extent), *inner = terms.items() or [("", 1)]
        step = max(SLAB // max(self.likely(product(size for _, size in inner)), 1), 1)
        kept = [
            x for x in kernel.writes[:1] if x.dtype == self.left.dtype and x.data.buffer not in buffers(kernel.reads)
        ]
        if not (kept and self.likely(extent) >= 2 * step and self.is_scattered(self.left)):
            self.emit_slab(product(terms.values()))
            return
        for start, count in self.slabs(extent, step):
            shift = {axis: symbol(axis) + start}
            self.unfinished = self.code.compare("slt", start + step, extent)
            self.left, self.right = moved(self.left, shift), moved(self.right, shift)
            support = {moved(position, shift): limit for position, limit in kernel.support.items()}
            self.kernel = replace(kernel, reduced=terms | {axis: count}, resume=kernel.resume + start, support=support)
            self.emit_slab(product((terms | {axis: step}).values()))

    def emit_slab(self, most_terms: Size) -> None:
        kernel, dtype, width = self.kernel, self.right.dtype, self.width
        self.lanes, self.most_terms = self.target.lanes(dtype), most_terms
        self.reserved: list[tuple[str, Size]] = []
        depth = max(self.likely(most_terms), 1)

        # A band of rows stays in cache while every panel passes over it. It is never so short that packing dominates.
        self.band = max(2 * CACHE_BYTES // (depth * ITEMSIZE[dtype]) // self.height, 120) * self.height
        batch = {axis: size for axis, size in kernel.axes.items() if axis not in (*self.reusing, self.columns)}
        outer_rows = {axis: kernel.axes[axis] for axis in self.reusing if axis != self.rows}
        if self.right_stays_near():  # then the result is best written in the order of its memory
            self.band, batch, outer_rows = 8 * self.height, batch | outer_rows, {}
        # A large weight's gradient over few rows is divided as its memory is, and so as its update will be.
        by_memory = ROW in kernel.reduced and self.extent(self.rows) >= 4 * depth
        wide = 2 * self.extent(self.columns) >= self.extent(self.rows) and not by_memory
        order = {self.columns: width, self.rows: self.height} if wide else {self.rows: self.height, self.columns: width}
        self.divide(dict.fromkeys(batch | outer_rows, 1) | order)

        with self.checking(self.lanes), self.loops(batch) as point:
            for top, bottom in self.bands():
                by_row = self.band_of_left(point, top, bottom) if not outer_rows else self.left
                for left, length, before in self.panels():
                    by_column = self.panel_of_right(point, left - before, before + length)
                    self.kernel = replace(kernel, body=by_row * by_column)
                    with self.loops(outer_rows) as outer:
                        for row, height in self.row_blocks(top, bottom):
                            if by_column is not self.right and not outer:
                                self.prefetch(point, left + length, length, row - top, height, bottom - top)
                            self.tile(point | outer, row, height, left, length, before)

    def panels(self) -> Iterator[tuple[Size, int, int]]:
        """Each with its start, its length, and how many columns before it complete a vector that would be short."""
        count = self.kernel.axes[self.columns]
        overlaps = isinstance(count, int) and count > self.lanes
        for left, length in self.blocks(self.columns, [self.width] if overlaps else [self.width, self.lanes]):
            yield left, length, max(self.lanes - length, 0) if overlaps else 0

    def right_stays_near(self) -> bool:
        """Whether it needs no packing, and all its panels together stay in the first-level cache."""
        size = self.likely(self.most_terms) * self.extent(self.columns) * ITEMSIZE[self.right.dtype]
        in_place = stride(self.right, self.columns) == 1 and not self.is_scattered(self.right)
        return in_place and size <= NEAR_BYTES and self.extent(self.columns) > self.width

    def bands(self) -> Iterator[tuple[Size, Size]]:
        band, rows = self.band, self.kernel.axes[self.rows]
        start, stop = self.own_range(rows, self.height) if self.rows == self.divided else (0, rows)
        if isinstance(rows, int) and rows <= band:
            yield start, stop
        else:
            with self.code.loop(start, stop, band) as top:
                yield top, self.code.smaller(top + band, stop)

    def row_blocks(self, top: Size, bottom: Size) -> Iterator[tuple[Size, int]]:
        """Tiles of two heights that differ by one, since a very short tile stalls. They fit the likely rows."""
        code, count = self.code, bottom - top
        share = ceiling(self.extent(self.rows), self.chunks if self.rows == self.divided else 1)
        likely = max(count, 1) if isinstance(count, int) else max(share, min(self.height, LEAST_HEIGHT))
        tall = ceiling(likely, ceiling(likely, self.height))
        if isinstance(count, int):
            taller: Size = count - ceiling(count, tall) * (tall - 1)
        else:
            taller = code.larger(count - code.integer("udiv", count + tall - 1, tall) * (tall - 1), 0)
        if taller != 0:
            with code.loop(top, top + taller * tall, tall) as row:
                yield row, tall
        yield from self.blocks(self.rows, [max(tall - 1, 1)], top + taller * tall, bottom)

    def is_scattered(self, factor: Scalar) -> bool:
        """Whether the terms of one sum lie too far apart to stay in the first-level cache."""
        reach = sum(abs(self.likely(stride(factor, axis) * size)) for axis, size in self.kernel.reduced.items())
        return reach * ITEMSIZE[factor.dtype] >= 2 * FIRST_LEVEL_BYTES

    def band_of_left(self, point: Point, top: Size, bottom: Size) -> Scalar:
        """The left factor for these rows: a copy with each row's terms side by side, if that pays."""
        left, terms = self.left, self.kernel.reduced
        wide = self.extent(self.columns) >= 128 * self.chunks and not self.by_lane
        in_order = any(stride(left, axis) == 1 for axis in terms)
        if in_order or not (wide and (self.unfinished or self.is_scattered(left))):
            return left
        apart = self.most_terms + self.code.line(left.dtype)  # so that rows fall in different cache sets
        self.reserved = [(left.dtype, self.band * apart)]
        place = Place(self.code.scratch(*self.reserved)[0], (apart, *dense_strides(tuple(terms.values()))))
        count = self.code.smaller(self.band, bottom - top)
        packed = place.at(tuple(map(symbol, ("line", *terms))))
        copy = Kernel({"line": count} | terms, {packed: moved(left, point | {self.rows: top + symbol("line")})})
        Loops(self.code, copy, self.target, {**self.sizes, str(count): self.band}, 1).emit()
        return moved(packed, {"line": symbol(self.rows) - top})

    def panel_of_right(self, point: Point, left: Size, length: int) -> Scalar:
        """The right factor for these columns: a contiguous copy, if that pays."""
        right, reuse = self.right, self.likely(product(self.kernel.axes[axis] for axis in self.reusing))
        in_panels = any(stride(right, axis) == length for axis in self.kernel.reduced)
        if stride(right, self.columns) == 1 and (in_panels or not self.is_scattered(right) or reuse < 4 * self.height):
            return right
        *_, panel = self.code.scratch(*self.reserved, (right.dtype, self.most_terms * length))
        packed = self.pack(right, panel, point | {self.columns: left}, length)
        return moved(packed, {"column": symbol(self.columns) - left})

    def prefetch(self, point: Point, left: Size, length: int, done: Size, height: int, rows: Size) -> None:
        """Each tile asks for its share of the next panel, which then arrives during the arithmetic."""
        if self.kernel.reduced and stride(self.right, self.columns) == 1:
            code, (*outer, (axis, depth)) = self.code, self.kernel.reduced.items()
            if self.likely(depth) * math.gcd(self.likely(stride(self.right, axis)), CACHE_BYTES) > CACHE_BYTES:
                return  # its lines fall in so few sets of the cache that they would push each other out
            share = (code.integer("udiv", depth * n, rows) for n in (done, done + height))
            with code.loop(*share) as term, self.loops(dict(outer)) as terms:
                for column in range(0, length, code.line(self.right.dtype)):
                    code.prefetch(self.right, point | terms | {axis: term, self.columns: left + column})

    def pack(self, factor: Scalar, panel: Buffer, corner: Point, length: int, not_finite: str | None = None) -> Scalar:
        """Copies `length` elements along the last axis of `corner`, for each term. Gives the copy's element."""
        axes, (*_, last) = self.kernel.reduced | {"column": length}, corner
        packed = Place(panel, dense_strides(tuple(axes.values()))).at(tuple(map(symbol, axes)))
        source = moved(factor, corner | {last: corner[last] + symbol("column")})
        checks = [abs(source) < math.inf] if not_finite else []
        copy = Loops(self.code, Kernel(axes, {packed: source}, checks), self.target, self.sizes, 1)
        copy.failed = not_finite or self.failed
        copy.emit()
        return packed

    def tile(self, point: Point, top: Size, height: int, left: Size, width: int, before: int) -> None:
        def cells(row: Size) -> list[Cell]:
            return vector_cells(point | {self.rows: row}, self.columns, left, width, self.lanes)

        def filled(cell: Cell) -> Cell:
            """A short vector takes several registers. So it reaches back, and the surplus sums are dropped."""
            start = cell.point[self.columns] + cell.lanes - lanes
            return Cell(cell.point | {self.columns: start}, {self.columns: range(lanes)})

        code, lanes = self.code, min(before + width, self.lanes)
        block = [cell for row in range(height) for cell in cells(top + row)]
        totals = [
            total if cell.lanes == lanes else code.shuffle(total, None, range(lanes - cell.lanes, lanes))
            for cell, total in zip(block, self.fold(list(map(filled, block)), 1), strict=True)
        ]
        if self.unfinished:
            with code.when(self.unfinished):
                for cell, total in zip(block, totals, strict=True):
                    code.store(self.kernel.writes[0], cell, total)
        with code.unless(self.unfinished) if self.unfinished else nullcontext():
            if height == 1 or len(walk(self.kernel.results)) <= LIGHT:
                self.finish(block, totals)
            else:
                self.finish_by_rows(point | {self.columns: left}, top, height, width, totals)

    def finish_by_rows(self, point: Point, top: Size, height: int, width: int, totals: list[Value]) -> None:
        """A long epilogue loops over the tile on the stack. A row is one wide vector, so its parts overlap in time."""
        code, across, row = self.code, len(totals) // height, Value("", totals[0].dtype, width)
        kind = row._replace(lanes=self.lanes).type
        spilled = code.stack(f"[{len(totals)} x {kind}]")
        for index, total in enumerate(totals):
            code.do(f"store {total}, ptr {code.pointer(kind, spilled, index)}")
        most = CHAINS // across if self.waits else 1
        together = next((count for count in range(most, 1, -1) if height % count == 0), 1)
        with code.loop(0, height, together) as start:
            rows = [start + n for n in range(together)]
            names = [code.new(f"load {row.type}, ptr {code.pointer(kind, spilled, n * across)}, align 4") for n in rows]
            cells = [Cell(point | {self.rows: top + n}, {self.columns: range(width)}) for n in rows]
            self.finish(cells, [row._replace(name=name) for name in names])
