"""Large NumPy work, cut into blocks of rows that stay in cache and are shared among threads."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from lamella.core.device import Array

BLOCK, LEAST_BLOCKS = 1 << 17, 8
"""About how many elements are worked on at a time, and from how many such blocks it pays to wake threads."""


@cache
def _helpers() -> tuple[ThreadPoolExecutor, int]:
    from lamella.core.compiler.cpu.target import host  # LLVM loads only when it is needed

    threads = host().threads
    return ThreadPoolExecutor(threads, "lamella-eager"), threads


def share(work: Callable[[Any], object], parts: Sequence[Any]) -> None:
    """Does the work on every part. Each thread has a stretch of them, so that none waits for another's fresh pages."""
    pool, threads = _helpers()

    def stretch(index: int) -> None:
        with np.errstate(all="ignore"):  # each thread has its own
            for part in parts[index * len(parts) // threads : (index + 1) * len(parts) // threads]:
                work(part)

    jobs = {}
    with suppress(RuntimeError):  # once the main thread has ended, a pool takes no more work
        for index in range(1, threads):
            jobs[index] = pool.submit(stretch, index)
    for index in range(threads):
        if index not in jobs or jobs[index].cancel():  # the pool may be busy with another caller's
            stretch(index)
        else:
            jobs[index].result()


def by_rows(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)`, if each row of its result needs only that row of the arrays, which broadcast."""
    for large in arrays:
        if large.size >= LEAST_BLOCKS * BLOCK and len(large) > 1 and all(x.ndim <= large.ndim for x in arrays):
            break
    else:
        return function(*arrays)
    if not (isinstance(large, np.ndarray) and large.flags.c_contiguous):
        return function(*arrays)

    def block(rows: slice) -> list[Array]:
        return [x[rows] if x.ndim == large.ndim and len(x) > 1 else x for x in arrays]

    def work(start: int) -> None:
        rows = slice(start, start + step)
        if isinstance(function, np.ufunc):
            function(*block(rows), out=result[rows])
        else:
            result[rows] = function(*block(rows))

    empty, step = function(*block(slice(0))), max(BLOCK * len(large) // large.size, 1)
    result = np.empty((len(large), *empty.shape[1:]), empty.dtype)
    share(work, range(0, len(large), step))
    return result


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_helpers.cache_clear)
