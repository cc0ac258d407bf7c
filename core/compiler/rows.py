"""Loops in which rows do not mix, so that each part of the batch can take all its steps alone."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import starmap

from lamella.core.compiler.kernel import (
    ROW,
    Buffer,
    Kernel,
    Loop,
    Statement,
    accesses,
    buffers,
    kernels_in,
    load,
    reduced,
    stride,
    whole_lines,
)
from lamella.core.dims import Size, resolve, symbol
from lamella.core.dtypes import ITEMSIZE
from lamella.core.primitives import ADD
from lamella.core.scalar import Scalar

PARTIAL_BYTES = 256 * 1024
"""The largest sum of which each part of the batch keeps a copy."""


def keeps_to_rows(statements: Iterable[Statement], buffer: Buffer) -> bool:
    """Whether row `r` of the statements touches only row `r` of the buffer."""
    return all(stride(x, ROW) == buffer.row for x in accesses(statements) if x.data.buffer is buffer)


def sums_in(loop: Loop, sizes: Mapping[str, int]) -> list[Kernel]:
    """The kernels that only add up rows, to a small result that the loop does not read."""
    kernels = list(kernels_in([loop]))
    users = Counter(buffer for kernel in kernels for buffer in buffers(accesses([kernel])))

    def is_kept_apart(target: Scalar, value: Scalar) -> bool:
        buffer, total = target.data.buffer, reduced(target.dtype)
        return value in (total, target + total) and users[buffer] == 1 and resolve(buffer.bytes, sizes) <= PARTIAL_BYTES

    sums = [x for x in kernels if ROW in x.reduced and x.combine is ADD and not x.checks]
    return [x for x in sums if all(starmap(is_kept_apart, x.stores.items()))]


def mixes_rows(loop: Loop, sums: list[Kernel]) -> bool:
    """Whether any kernel but `sums` does more than work on its own rows."""
    others = [kernel for kernel in kernels_in([loop]) if kernel not in sums]
    written = buffers(x for kernel in others for x in kernel.writes)
    return not (all(ROW in x.independent for x in others) and all(keeps_to_rows([loop], x) for x in written))


def with_partial_sums(
    loop: Loop, sums: list[Kernel], part: Size, parts: Size, gap: int = 0
) -> tuple[list[Kernel], Loop, list[Kernel]]:
    """A loop that adds to the copy `part` of each sum, between the kernels that clear and that finish the copies.

    The copies have `gap` bytes after them.
    """
    before, after, element = list[Kernel](), list[Kernel](), symbol("i0")

    def partial(kernel: Kernel) -> Kernel:
        stores = {}
        for target, value in kernel.stores.items():
            whole, total = load(target.data.buffer, element), reduced(target.dtype)
            apart = whole_lines(size := target.data.buffer.size) + gap // ITEMSIZE[target.dtype]
            copies = Buffer(target.dtype, apart * parts)
            own, each = load(copies, part * apart + target.data.offset), load(copies, symbol("k0") * apart + element)
            stores[own], finished = own + total, total if value is total else whole + total
            before.append(Kernel({"i0": copies.size}, {load(copies, element): total.like(0)}))
            after.append(Kernel({"i0": size}, {whole: finished}, [], {"k0": parts}, each))
        return replace(kernel, stores=stores)

    return before, loop.with_kernels(lambda kernel: partial(kernel) if kernel in sums else kernel), after
