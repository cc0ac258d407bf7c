"""How the points of a kernel are spread over a GPU's threads. Every block has `THREADS` of them."""

from collections.abc import Mapping
from typing import NamedTuple

from lamella.core.compiler.cuda.expressions import Expressions, formula, unravel
from lamella.core.compiler.kernel import Axes, Kernel, loads, stride
from lamella.core.dims import Size, ceiling, product, resolve
from lamella.core.primitives import identity_of
from lamella.core.scalar import Scalar, constant

THREADS = 256
ENOUGH_BLOCKS = 128
"""About what it takes to give every multiprocessor some work."""


class Schedule(NamedTuple):
    body: str
    blocks: Size


def schedule(kernel: Kernel, code: Expressions, sizes: Mapping[str, int], alone: bool = False) -> Schedule:
    """The code for the block numbered `block`. With `alone`, one block of threads takes every number in turn."""
    if not kernel.body:
        points = product(kernel.axes.values())
        body = f"""const Index point = block * {THREADS} + threadIdx.x;
            if (point < {formula(points)}) {{ {unravel("point", kernel.axes)} {code.epilogue(kernel, "")} }}"""
        return Schedule(body, ceiling(points, THREADS))
    if not alone and (tiled := _contraction(kernel, code, sizes)):
        return tiled
    return _reduction(kernel.with_precise_sum(sizes), code, sizes, THREADS * (1 if alone else 4 * ENOUGH_BLOCKS))


def is_contiguous_along(x: Scalar, axes: Axes) -> bool:
    return any(stride(x, axis) == 1 for axis in axes)


def _reduction(kernel: Kernel, code: Expressions, sizes: Mapping[str, int], threads: int) -> Schedule:
    """Several lanes share each point's fold, and combine their parts in a fixed tree."""
    assert kernel.body and kernel.combine.scalar
    dtype, points, depth = kernel.body.dtype, product(kernel.axes.values()), product(kernel.reduced.values())
    lanes = 1
    while lanes < min(THREADS, resolve(depth, sizes) / 4) and lanes * resolve(points, sizes) < threads:
        lanes *= 2
    group = THREADS // lanes
    # Neighbouring threads read neighbouring elements.
    along = any(is_contiguous_along(x, kernel.reduced) for x in loads([kernel.body]))
    lane, own, apart = (f"t % {lanes}", f"t / {lanes}", 1) if along else (f"t / {group}", f"t % {group}", group)
    left, right = Scalar("left", (), dtype), Scalar("right", (), dtype)
    combined = code.value(kernel.combine.scalar(left, right), {left: "a", right: "b"})
    body = f"""{dtype}* parts = ({dtype}*)shared;
        auto combine = [&]({dtype} a, {dtype} b) {{ return {combined}; }};
        const int t = threadIdx.x, lane = {lane};
        const Index point = block * {group} + {own};
        {unravel("point", kernel.axes)}
        {dtype} total = {code.value(constant(identity_of(kernel.combine, dtype), dtype))};
        if (point < {formula(points)})
            _Pragma("unroll 8") for (Index term = lane; term < {formula(depth)}; term += {lanes}) {{
                {unravel("term", kernel.reduced)}
                total = combine(total, {code.value(kernel.body)});
            }}
        for (int half = {lanes // 2}; half; half /= 2) {{
            parts[t] = total;
            __syncthreads();
            if (lane < half) total = combine(total, parts[t + half * {apart}]);
            __syncthreads();
        }}
        if (lane == 0 && point < {formula(points)}) {{ {code.epilogue(kernel, "total")} }}"""
    return Schedule(body, ceiling(points, group))


def as_matrices(kernel: Kernel) -> tuple[Scalar, Scalar, Axes, Axes, Axes] | None:
    """A contraction's two factors, then the axes that both follow, those of the first and those of the second."""
    if not kernel.factors or not kernel.axes:
        return None
    a, b = sorted(kernel.factors, key=lambda x: stride(x, list(kernel.axes)[-1]) != 0)
    rows = {axis: size for axis, size in kernel.axes.items() if stride(b, axis) == 0}
    columns = {axis: size for axis, size in kernel.axes.items() if stride(a, axis) == 0 and axis not in rows}
    return a, b, {axis: size for axis, size in kernel.axes.items() if axis not in rows | columns}, rows, columns


def _contraction(kernel: Kernel, code: Expressions, sizes: Mapping[str, int]) -> Schedule | None:
    """A square tile of the result for each block, from slabs of both factors in shared memory."""
    if not (found := as_matrices(kernel)):
        return None
    a, b, batch, rows, columns = found
    m, n, k, count = (product(axes.values()) for axes in (rows, columns, kernel.reduced, batch))

    def blocks(side: int) -> Size:
        return count * ceiling(m, side) * ceiling(n, side)

    # A small result of a long sum has too few tiles, and is better off as a reduction.
    if min(resolve(m, sizes), resolve(n, sizes)) < 8 or resolve(k, sizes) > 256 * resolve(blocks(16), sizes):
        return None
    each = next((each for each in (4, 2) if resolve(blocks(16 * each), sizes) >= ENOUGH_BLOCKS), 1)
    side, slab, dtype = 16 * each, 64 // each, a.dtype
    share = side * slab // THREADS

    def fetch(name: str, x: Scalar, axes: Axes, first: str) -> tuple[str, str]:
        """Code that loads the thread's share of a slab into registers, and code that moves it to shared memory."""
        line, depth = (
            (f"e / {slab}", f"e % {slab}") if is_contiguous_along(x, kernel.reduced) else (f"e % {side}", f"e / {side}")
        )
        loop = f"for (int i = 0, e = threadIdx.x; i < {share}; i++, e += {THREADS})"
        load = f"""{loop} {{
            const Index line = {first} + {line}, term = start + {depth};
            {unravel("line", axes)} {unravel("term", kernel.reduced)}
            const bool inside = line < {formula(product(axes.values()))} && term < {formula(k)};
            next_{name}[i] = inside ? {code.element(x, [])} : 0;
        }}"""
        return load, f"{loop} slab_{name}[{depth}][{line}] = next_{name}[i];"

    (load_a, keep_a), (load_b, keep_b) = fetch("a", a, rows, "top"), fetch("b", b, columns, "left")
    down, across = formula(ceiling(m, side)), formula(ceiling(n, side))
    cells = f'_Pragma("unroll") for (int y = 0; y < {each}; y++) _Pragma("unroll") for (int x = 0; x < {each}; x++)'
    body = f"""__shared__ {dtype} slab_a[{slab}][{side + 1}], slab_b[{slab}][{side + 1}];
        const Index left = block % {across} * {side}, top = block / {across} % {down} * {side};
        const Index which = block / {across} / {down};
        {unravel("which", batch)}
        const int row = threadIdx.x / 16, column = threadIdx.x % 16;
        {dtype} totals[{each}][{each}] = {{}}, next_a[{share}], next_b[{share}];
        auto fetch = [&](Index start) {{ {load_a} {load_b} }};
        fetch(0);
        for (Index start = 0; start < {formula(k)}; start += {slab}) {{
            {keep_a} {keep_b}
            __syncthreads();
            fetch(start + {slab});
            _Pragma("unroll") for (int term = 0; term < {slab}; term++)
                {cells} totals[y][x] = fma(slab_a[term][row + 16 * y], slab_b[term][column + 16 * x], totals[y][x]);
            __syncthreads();
        }}
        {cells} {{
            const Index line = top + row + 16 * y, place = left + column + 16 * x;
            if (line < {formula(m)} && place < {formula(n)}) {{
                {unravel("line", rows)} {unravel("place", columns)} {code.epilogue(kernel, "totals[y][x]")}
            }}
        }}"""
    return Schedule(body, blocks(side))
