"""Products in which one factor turns out to be mostly zeros, as gradients behind a maximum are.

Each line of that factor is compacted to a list of its nonzero terms, and only those are multiplied.
They are added in the same order as in the dense product, so the result is the same to the bit.
"""

from dataclasses import replace
from itertools import product

from lamella.core.compiler.cpu.contraction import Contraction
from lamella.core.compiler.cpu.loops import Loops, vector_cells
from lamella.core.compiler.cpu.nest import Point
from lamella.core.compiler.cpu.vectors import Accumulator, Cell, Value
from lamella.core.compiler.kernel import Buffer, load, moved, reduced, stride
from lamella.core.compiler.stages import CACHE_BYTES
from lamella.core.dims import Size, symbol

DENSITY = 0.2
"""Above this share of nonzeros, the dense product is faster."""

SAMPLES = 512
BLOCK = 32
"""Lines whose results are gathered before the epilogue, which may have to transpose them."""


class SparseContraction(Contraction):
    def fits(self) -> bool:
        """Only for a large matrix product, and a factor that was made by masking."""
        kernel = self.kernel
        if (
            not super().fits()
            or self.by_lane
            or len(kernel.axes) != 2
            or len(kernel.reduced) != 1
            or kernel.resume != 0
        ):
            return False
        self.sparse, self.dense = sorted((self.left, self.right), key=lambda x: x.data.buffer.density)
        self.lines, self.across = sorted(kernel.axes, key=lambda axis: stride(self.sparse, axis) == 0)
        ((self.terms, self.depth),) = kernel.reduced.items()
        large = min(self.extent(self.across) // 2, self.extent(self.lines), self.likely(self.depth)) >= 64
        return large and self.sparse.data.buffer.density <= 0.25

    def emit(self) -> None:
        code = self.code
        sparse = code.compare("slt", self.sampled_nonzeros(), int(DENSITY * SAMPLES))
        with code.when(sparse):
            self.emit_sparse()
        with code.unless(sparse):
            super().emit()

    def sampled_nonzeros(self) -> Size:
        """Every chunk takes the same sample, so all divide the work in the same way."""
        code, lines, count = self.code, self.kernel.axes[self.lines], self.counter(0)
        with code.when(code.compare("sgt", lines * self.depth, 0)), code.loop(0, SAMPLES) as n:
            point: Point = {
                self.lines: code.integer("urem", n * 61, lines),
                self.terms: code.integer("urem", n * 37 + code.integer("udiv", n, 16), self.depth),
            }
            nonzero = code.value(self.sparse.cast("bool").cast("int64"), Cell(point))
            count.set(code.apply("add", "int64", count.get(), nonzero))
        return self.number(count.get())

    def counter(self, start: int) -> Accumulator:
        return Accumulator(self.code, Value(str(start), "int64"), 1)

    def number(self, value: Value) -> Size:
        return symbol(self.code.apply("cast", "int64", value).name[1:] if value.dtype != "int64" else value.name[1:])

    def emit_sparse(self) -> None:
        code, dtype, lanes = self.code, self.dense.dtype, self.target.lanes(self.dense.dtype)
        whole = self.extent(self.across) // lanes
        # Wide enough to hide the latency of the sums, narrow enough to stay in cache, and leaving little over.
        vectors = min(range(7 if lanes > 8 else 12, 4, -1), key=lambda count: whole % count)
        band = max(CACHE_BYTES // 2 // self.likely(self.depth) // BLOCK, 4) * BLOCK  # bounds the lists
        self.lanes, width = lanes, vectors * lanes
        sizes = self.depth * width, BLOCK * width, band * self.depth + 1
        self.panel, self.results, self.values, self.places, self.starts = code.scratch(
            *((dtype, size) for size in sizes), ("int32", sizes[-1]), ("int64", band + 1)
        )
        wide = self.columns == self.across and whole >= 4 * vectors * self.chunks
        self.divided = self.across if wide and self.chunks > 1 else None
        lines = self.kernel.axes[self.lines]
        first, last = self.own_range(lines, 16) if self.chunks > 1 and not self.divided else (0, lines)

        with code.loop(first, last, band) as top:
            bottom, fresh = code.smaller(top + band, last), self.counter(1)
            for left, length in self.blocks(self.across, [width, lanes]):
                # Zero times infinity is NaN: once a panel is not finite, the lists must hold every term.
                flag = code.stack("i64")
                code.do(f"store i64 0, ptr {flag}")
                self.pack(self.dense, self.panel, {self.across: left}, length, not_finite=flag)
                not_finite = Value(code.new(f"load i64, ptr {flag}"), "int64")
                with code.when(code.compare("ne", self.number(fresh.get()) + self.number(not_finite), 0)):
                    self.compact(top, bottom, not_finite)
                    fresh.set(Value("0", "int64"))
                with code.loop(top, bottom, BLOCK) as start:
                    count = code.smaller(BLOCK, bottom - start)
                    with code.loop(0, count) as line:
                        self.prefetch_results(start, line, left, length)
                        self.multiply(start - top + line, line, length)
                    self.epilogue(start, count, left, length)

    def prefetch_results(self, top: Size, line: Size, left: Size, length: int) -> None:
        """A transposed block lands in many rows, too far apart for the processor to foresee."""
        for target in self.kernel.writes if self.columns == self.lines else ():
            for row, column in product(range(0, length, BLOCK), range(0, BLOCK, self.code.line(target.dtype))):
                self.code.prefetch(target, {self.lines: top + column, self.across: left + line + row})

    def put(self, buffer: Buffer, offset: Size, value: Value) -> None:
        self.code.store(load(buffer, offset), Cell({}), value)

    def compact(self, top: Size, bottom: Size, keep_all: Value) -> None:
        """Writes every term, and moves on only past those to keep, so that nothing branches."""
        code, end = self.code, self.counter(0)
        self.put(self.starts, 0, end.get())
        with code.loop(top, bottom) as line:
            with code.loop(0, self.depth) as term:
                cell, at = Cell({self.lines: line, self.terms: term}), end.get()
                self.put(self.values, self.number(at), code.value(self.sparse, cell))
                self.put(self.places, self.number(at), code.apply("cast", "int32", Value(code.size(term), "int64")))
                kept = code.apply("or", "int64", code.value(self.sparse.cast("bool").cast("int64"), cell), keep_all)
                end.set(code.apply("add", "int64", at, kept))
            self.put(self.starts, line - top + 1, end.get())

    def multiply(self, listed: Size, line: Size, length: int) -> None:
        code, cells = self.code, vector_cells({}, "column", 0, length, self.lanes)
        totals = self.start(cells)
        with code.loop(*(self.number(code.load(self.starts, listed + n)) for n in (0, 1))) as at:
            factor, term = code.load(self.values, at), self.number(code.load(self.places, at))
            for total, cell in zip(totals, cells, strict=True):
                other = code.value(load(self.panel, term * length + symbol("column")), cell.at({}))
                total.set(code.apply("fma", factor.dtype, factor, other, total.get()))
        for total, cell in zip(totals, cells, strict=True):
            code.store(load(self.results, line * length + symbol("column")), cell, total.get())

    def epilogue(self, top: Size, count: Size, left: Size, length: int) -> None:
        block = {self.lines: top + symbol(self.lines), self.across: left + symbol(self.across)}
        result = load(self.results, symbol(self.lines) * length + symbol(self.across))
        axes = self.kernel.axes | {self.lines: count, self.across: length}
        kernel = replace(self.kernel, body=None, reduced={}, axes=axes)
        kernel = kernel.changed(lambda x: result if x is reduced(result.dtype) else moved(x, block))
        Loops(self.code, kernel, self.target, {**self.sizes, str(count): BLOCK}, 1).emit()
