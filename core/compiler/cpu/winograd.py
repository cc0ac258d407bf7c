"""Convolutions with fewer multiplications, by Winograd's minimal filters (Lavin and Gray, 2016).

Two neighbouring sums over a window of 3 need 4 products, not 6, of sums and differences of their
operands; in two dimensions, 16 and not 36. Only halves occur, so rounding errors are as small
beside the window's inputs as in the plain sum, and a result still depends on its own window alone.
But an input under a weight of 0 is rounded too, and an infinite one may give NaN.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import product as grid
from typing import NamedTuple, TypeAlias

from lamella.core.compiler.cpu.contraction import Contraction
from lamella.core.compiler.cpu.loops import Loops
from lamella.core.compiler.cpu.nest import Point, first_that_fits
from lamella.core.compiler.kernel import (
    ROW,
    Axes,
    Kernel,
    Place,
    dense_strides,
    lined_strides,
    load,
    loads,
    moved,
    size_of,
    stride,
    whole_lines,
)
from lamella.core.compiler.stages import CACHE_BYTES
from lamella.core.dims import Size, ceiling, product, symbol, symbols
from lamella.core.dtypes import ITEMSIZE
from lamella.core.scalar import Scalar, select

Matrix: TypeAlias = Sequence[Sequence[float]]
Block: TypeAlias = dict[tuple[int, ...], Scalar]

FILTERS: dict[int, tuple[Matrix, Matrix, Matrix]] = {
    2: ([[1, -1, 0], [0, 1, 0], [0, -1, 1]], [[1, 0], [1, 1], [0, 1]], [[1, 0], [1, 1], [0, 1]]),
    3: (
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, -1, 0, 1]],
        [[1, 0], [1, 1], [1, -1], [0, 1]],
        [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]],
    ),
}
"""By window, a row for each product: how it mixes the input, a pair of positions, and the taps."""

LEFT, RIGHT, RESULT = range(3)

MOST_PRODUCTS = 50
"""For one tile. With more, the mixes are slow to compile and do not fit in registers."""

GAIN = 0.95
"""It is used if it is likely to take less than this share of the plain time."""

LEAST_TILES = 24
"""Fewer in a band would not pay for fetching the weights."""


class Slide(NamedTuple):
    """Two axes along which the input moves alike. One of them is summed: for a kernel's gradient, the positions."""

    positions: str
    taps: str
    window: int

    @property
    def products(self) -> int:
        return len(_filter(self.window)[0])


@cache
def _filter(window: int) -> Sequence[Matrix]:
    """A long window is cut in two, since its own minimal filter would round far worse."""
    if window in FILTERS:
        return FILTERS[window]
    last = 2 if window == 4 else 3
    first = window - last
    return [
        [[*row, *[0] * last * moves] for row in head] + [[*[0] * first * moves, *row] for row in tail]
        for head, tail, moves in zip(_filter(first), _filter(last), (True, False, True), strict=True)
    ]


def _times(x: Scalar, factor: float) -> Scalar:
    return x if factor == 1 else x * factor


def _mixed(block: Block, matrices: Sequence[Matrix]) -> Block:
    """The block, multiplied by one matrix along each of its axes."""
    for axis, matrix in enumerate(matrices):
        mixed: Block = {}
        for index in (index for index in block if index[axis] == 0):
            for row, factors in enumerate(matrix):
                scale = max(map(abs, factors))
                terms = sorted(((factor, n) for n, factor in enumerate(factors) if factor), reverse=True)
                total, *rest = (_times(block[*index[:axis], n, *index[axis + 1 :]], abs(f / scale)) for f, n in terms)
                for (factor, _), term in zip(terms[1:], rest, strict=True):
                    total = total + term if factor > 0 else total - term
                mixed[*index[:axis], row, *index[axis + 1 :]] = _times(total, scale)
        block = mixed
    return block


class Winograd(Contraction):
    """Goes through the positions in bands: mixes both operands, takes one matrix product for each mix, and unmixes."""

    def fits(self) -> bool:
        if not super().fits() or self.by_lane:
            return False
        kernel = self.kernel
        if any(stride(x, axis) == 0 for x in (self.left, self.right) for axis in kernel.reduced):
            return False
        self.extents = kernel.axes | kernel.reduced
        slides = self.slides = list(self.find_slides())[-2:]
        axes = [axis for slide in slides for axis in slide[:2]]
        if len(set(axes)) < len(axes) or len({x.positions in kernel.axes for x in slides}) != 1:
            return False
        self.forward, self.points = slides[0].positions in kernel.axes, product(x.products for x in slides)
        self.tiles = {axis: size for axis, size in self.extents.items() if axis not in axes[1::2]}
        self.tiles |= {x.positions: (self.extents[x.positions] + 1) // 2 for x in slides}
        self.parts = [self.axes_of(self.left), self.axes_of(self.right), [x for x in kernel.axes if x in self.tiles]]

        def vectors(axes: Sequence[str]) -> int:
            *outer, last = (self.likely(self.tiles[axis]) for axis in axes)
            return self.likely(product(outer)) * ceiling(last, self.target.lanes(self.left.dtype))

        plain = self.likely(product(self.extents.values())) * math.prod(map(self.share_off_border, slides))
        fast = self.likely(product(self.tiles.values())) * 1.1
        mixing = 4 * self.target.lanes(self.left.dtype) * sum(vectors(axes) for axes in self.parts if axes)
        points = self.likely(self.points)
        return all(self.parts) and points <= MOST_PRODUCTS and points * (fast + mixing) < GAIN * plain

    def share_off_border(self, slide: Slide) -> float:
        """Of the terms along one axis. The plain nest leaves out most of the others."""
        count = self.likely(self.extents[slide.positions])
        for position, limit in self.kernel.support.items():
            start = position.data - symbol(slide.positions) - symbol(slide.taps)
            if isinstance(start, int):
                firsts = range(start, start + slide.window)
                return sum(min(count, self.likely(limit) - n) - max(-n, 0) for n in firsts) / (count * slide.window)
        return 1

    def find_slides(self) -> Iterator[Slide]:
        for kept, summed in grid(self.kernel.axes, self.kernel.reduced):
            slides = stride(self.left, kept) == stride(self.left, summed) != 0 == stride(self.right, kept)
            sizes = [self.extents[axis] for axis in (kept, summed)]
            if slides and ROW not in (kept, summed) and isinstance(sizes[0], int) and isinstance(sizes[1], int):
                (window, taps), (length, positions) = sorted(zip(map(int, sizes), (kept, summed), strict=True))
                if 1 < window < 10 and length > 3:
                    yield Slide(positions, taps, window)

    def axes_of(self, operand: Scalar) -> list[str]:
        """In the order of its memory."""
        axes = [axis for axis in self.tiles if stride(operand, axis) != 0]
        return sorted(axes, key=lambda axis: -abs(self.likely(stride(operand, axis))))

    def emit(self) -> None:
        code, dtype, weights = self.code, self.left.dtype, self.parts[RIGHT if self.forward else RESULT]
        swept = [
            axis for axis in self.parts[LEFT] if axis not in weights and (axis in self.kernel.axes) == self.forward
        ]
        self.spans: dict[str, tuple[Size, Size]] = {axis: (0, size) for axis, size in self.tiles.items()}
        if self.chunks > 1:
            self.take_share(swept if self.forward else self.parts[RESULT])
        self.room = self.tiles | self.band_sizes(swept)
        layouts = [lined_strides((1, *(self.room[axis] for axis in axes)), dtype) for axes in self.parts]
        sizes = [whole_lines(size) + code.line(dtype) for size, *_ in layouts]
        results = {axis: self.room.get(axis, size) for axis, size in self.kernel.axes.items()}
        results |= {x.positions: 2 * self.room[x.positions] for x in self.slides if self.forward}
        with code.holding(*((dtype, self.points * size) for size in sizes), (dtype, product(results.values()))) as held:
            inputs, others, self.products = (
                Place(buffer, (size, *layout[1:])).at(tuple(map(symbol, ("point", *axes))))
                for buffer, size, layout, axes in zip(held, sizes, layouts, self.parts, strict=False)
            )
            self.results = Place(held[-1], dense_strides(tuple(results.values()))).at(tuple(map(symbol, results)))
            if self.forward:
                self.mix(RIGHT, self.right, others)
            else:
                with code.when(code.compare("eq", product(self.tiles[axis] for axis in swept), 0)):
                    self.run(
                        Kernel({"point": self.points} | self.counts(RESULT), {self.products: self.products.like(0)})
                    )
            for done in self.sweep(swept):
                self.mix(LEFT, self.left, inputs)
                if not self.forward:
                    self.mix(RIGHT, self.right, others)
                with code.loop(0, self.points) as point:
                    self.fetch_ahead(swept, point)
                    self.multiply(inputs * others, point, 0 if self.forward else done)
                if self.forward:
                    self.unmix()
            if not self.forward:
                self.unmix()

    def take_share(self, axes: Sequence[str]) -> None:
        axis = max(axes, key=lambda axis: min(self.likely(self.tiles[axis]), 8 * self.chunks))
        whole = self.tiles[axis]
        start, stop = self.own_range(whole, 1 if self.forward else self.target.lanes(self.left.dtype))
        self.spans[axis] = start, self.bounded(stop - start, whole, max(self.likely(whole) // self.chunks, 1))

    def bounded(self, count: Size, most: Size, likely: int) -> Size:
        """A count that is known only at run time, as a symbol by which workspace can be sized."""
        count = self.code.smaller(count, most)
        self.sizes, self.code.limits[str(count)] = {**self.sizes, str(count): likely}, most
        return count

    def band_sizes(self, swept: Sequence[str]) -> Axes:
        """Even blocks, whole along the inner axes, of which the mixes stay in cache."""
        banded = [self.parts[LEFT], self.parts[RESULT if self.forward else RIGHT]]
        width = sum(self.likely(product(self.tiles[axis] for axis in axes if axis not in swept)) for axes in banded)
        weights = self.likely(product(size for axis, size in self.tiles.items() if axis not in swept))
        room = CACHE_BYTES // self.likely(self.points * ITEMSIZE[self.left.dtype])
        least = LEAST_TILES * (1 if self.forward else 2) * (1 if weights <= room else 4)
        tiles, sizes = max(room // 4 // width, least), {}
        for axis in reversed(swept):
            whole = max(self.likely(self.spans[axis][1]), 1)
            sizes[axis] = ceiling(whole, max(round(whole / tiles), 1))
            tiles = max(tiles // sizes[axis], 1)
        return dict(sizes)

    def sweep(self, axes: Sequence[str], done: Size = 0) -> Iterator[Size]:
        """Narrows `spans` to each band in turn. Yields a number that is 0 only for the first."""
        if not axes:
            yield done
            return
        (first, count), step = self.spans[axes[0]], self.likely(self.room[axes[0]])
        with self.code.loop(0, count, step) as start:
            even = step == 1 or (isinstance(count, int) and count % step == 0)
            self.spans[axes[0]] = first + start, step if even else self.bounded(count - start, step, step)
            yield from self.sweep(axes[1:], done + start)

    def counts(self, part: int) -> Axes:
        return {axis: self.spans[axis][1] for axis in self.parts[part]}

    def corner(self, part: int) -> Point:
        """Each axis of an operand or the result, moved to the band."""
        return {axis: self.spans[axis][0] + symbol(axis) for axis in self.parts[part]}

    def matrices(self, part: int) -> list[Matrix]:
        filters = ((x.positions in self.parts[part], _filter(x.window)) for x in self.slides)
        return [inputs if part == LEFT else pair if slides else taps for slides, (inputs, pair, taps) in filters]

    def by_point(self, mixes: Scalar) -> Block:
        points = grid(*(range(x.products) for x in self.slides))
        return {index: moved(mixes, {"point": n}) for n, index in enumerate(points)}

    def placed(self, corner: Mapping[str, Size], index: tuple[int, ...]) -> Point:
        """The point of the plain kernel for one element of a tile."""
        point = dict(corner)
        for (positions, taps, _), n in zip(self.slides, index, strict=True):
            point |= {positions: 2 * corner[positions] + n, taps: 0} if positions in corner else {taps: n}
        return point

    def mix(self, part: int, operand: Scalar, mixes: Scalar) -> None:
        matrices, corner = self.matrices(part), self.corner(part)

        def element(index: tuple[int, ...]) -> Scalar:
            x, inside = moved(operand, self.placed(corner, index)), None
            for (axis, _, _), n, matrix in zip(self.slides, index, matrices, strict=True):
                if axis in corner and self.extents[axis] % 2 == 1 and n == len(matrix[0]) - 1:  # half a tile is left
                    exists = size_of(corner[axis]) < size_of(self.tiles[axis] - 1)
                    inside = exists if inside is None else inside & exists
            if inside is None:
                return x
            back = moved(operand, self.placed(corner, (0,) * len(index))).data.offset - x.data.offset
            return select(inside, Scalar("load", (select(inside, 0, size_of(back)),), x.dtype, x.data), 0)

        block = _mixed({index: element(index) for index in grid(*(range(len(x[0])) for x in matrices))}, matrices)
        self.run(Kernel(self.counts(part), {x: block[index] for index, x in self.by_point(mixes).items()}))

    def fetch_ahead(self, swept: Sequence[str], point: Size) -> None:
        """Each product asks for its share of this band's results and of the next band's operands."""
        axis = next((axis for axis in reversed(swept) if self.room[axis] != self.tiles[axis]), swept[0])
        corner = dict.fromkeys(self.extents, 0) | {axis: start for axis, (start, _) in self.spans.items()}
        corner, window = self.placed(corner, (0,) * len(self.slides)), {x.positions: x.window for x in self.slides}
        steps = self.room[axis] * (2 if axis in window else 1)
        others = (
            dict.fromkeys(loads(self.kernel.results) + self.kernel.writes, 0) if self.forward else {self.right: steps}
        )
        for x, ahead in (others | {self.left: steps + window.get(axis, 1) - 1}).items():
            line, span = self.code.line(x.dtype), stride(x, axis) * steps
            far = not symbols(x.data.offset) <= self.extents.keys()  # it moves on with the tile or the step
            if far and isinstance(span, int) and 0 < span * ITEMSIZE[x.dtype] <= CACHE_BYTES // 4 and not x.args:
                share = ceiling(span, line * self.likely(self.points)) * line
                first = moved(x, corner).data.offset + stride(x, axis) * ahead + point * share
                with self.code.loop(first, first + share, line) as offset:
                    self.code.prefetch(load(x.data.buffer, offset), {})

    def multiply(self, body: Scalar, point: Size, resume: Size) -> None:
        terms = {axis: count for axis, count in self.counts(LEFT).items() if axis in self.kernel.reduced}
        result = Scalar("reduced", (), body.dtype)
        # A short band is multiplied whole, since one shape of tile then serves. Its spare rows are never read.
        axes = (
            {axis: self.room[axis] for axis in self.parts[RESULT]}
            if self.forward and self.chunks == 1
            else self.counts(RESULT)
        )
        kernel = Kernel(axes, {self.products: result}, reduced=terms, body=body, resume=resume)
        self.run(kernel.changed(lambda x: moved(x, {"point": point})))

    def unmix(self) -> None:
        """Gives the band's results, and then runs the kernel's epilogue on them."""
        matrices = [list(zip(*matrix, strict=True)) for matrix in self.matrices(RESULT)]
        block, local = _mixed(self.by_point(self.products), matrices), {x: symbol(x) for x in self.parts[RESULT]}
        self.run(Kernel(self.counts(RESULT), {moved(self.results, self.placed(local, i)): x for i, x in block.items()}))
        axes, corner = self.kernel.axes | self.counts(RESULT), self.corner(RESULT)
        for axis, _, _ in self.slides if self.forward else ():
            (start, count), whole = self.spans[axis], self.extents[axis]
            corner[axis], axes[axis] = 2 * start + symbol(axis), whole if count == self.tiles[axis] else 2 * count
            if whole % 2 == 1 and count != self.tiles[axis]:
                axes[axis] = self.bounded(whole - 2 * start, 2 * count, 2 * self.likely(count))
        epilogue = replace(self.kernel, axes=axes, reduced={}, body=None, support={})
        self.run(replace(epilogue.changed(lambda x: moved(x, corner)), body=self.results))

    def run(self, kernel: Kernel) -> None:
        single = {axis: 0 for axis, size in (kernel.axes | kernel.reduced).items() if size == 1}
        tables = ({axis: size for axis, size in axes.items() if size != 1} for axes in (kernel.axes, kernel.reduced))
        kernel = kernel.changed(lambda x: moved(x, single), **dict(zip(("axes", "reduced"), tables, strict=True)))
        first_that_fits((Contraction, Loops), self.code, kernel.with_axes_merged(), self.target, self.sizes, 1).emit()
