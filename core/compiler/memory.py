"""The memory plan: one arena, in which buffers that are never alive together share space."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from lamella.core.compiler.kernel import Buffer, Loop, Statement, buffers, whole_lines
from lamella.core.compiler.stages import CACHE_BYTES, Repeat, Stage, Step, stages_in
from lamella.core.device import CACHE_LINE, PAGE
from lamella.core.dims import Size, ceiling, resolve
from lamella.core.scalar import Scalar

APART = PAGE + CACHE_LINE
"""The bytes left free before each thread's own."""


@dataclass
class Plan:
    """Byte offsets into an arena of `size` bytes, for one set of run-time sizes.

    Each thread has `thread_bytes` of its own from `threads_at`: first its kernels' workspace, then
    its tile's buffers, whose offsets count from there.
    """

    offsets: dict[Buffer, int]
    tiles: dict[str, int]
    threads_at: int
    thread_bytes: int
    size: int


def lifetimes(timeline: Iterable[Step | Statement]) -> dict[Buffer, range]:
    """From the first to the last moment at which each scratch buffer is used, in order of the first."""
    spans: dict[Buffer, range] = {}
    loops: list[range] = []
    moments = count()

    def use(accesses: Iterable[Scalar], moment: int) -> None:
        for buffer in buffers(accesses):
            if not buffer.external:
                spans[buffer] = range(spans[buffer].start if buffer in spans else moment, moment + 1)

    def visit(item: Step | Statement) -> None:
        start = next(moments)
        if isinstance(item, Loop | Repeat):
            use(filter(None, [(item if isinstance(item, Loop) else item.loop).guard]), start)
            for part in item.body:
                visit(part)
            loops.append(range(start, next(moments)))
        else:
            statements = item.statements + item.divided if isinstance(item, Stage) else [item]
            use((x for statement in statements for x in statement.writes + statement.reads), start)

    for item in timeline:
        visit(item)
    for loop in loops:  # what is used outside a loop too must last through all of it
        for buffer, span in spans.items():
            if (span.start in loop) != (span.stop - 1 in loop):
                spans[buffer] = range(min(span.start, loop.start), max(span.stop, loop.stop))
    return dict(sorted(spans.items(), key=lambda item: item[1].start))


def pack(spans: Mapping[Buffer, range], sizes: Mapping[str, int], start: int = 0) -> tuple[dict[Buffer, int], int]:
    """Gives each buffer, in order of first use, the first gap that fits. Returns the offsets and their end."""
    offsets: dict[Buffer, int] = {}
    alive: list[tuple[int, int, int]] = []
    end = start
    for buffer, span in spans.items():
        alive = sorted(block for block in alive if block[2] > span.start)
        length, at = whole_lines(resolve(buffer.bytes, sizes)), start
        for begins, ends, _ in alive:
            if begins - at >= length:
                break
            at = ends
        offsets[buffer], end = at, max(end, at + length)
        alive.append((at, at + length, span.stop))
    return offsets, end


class Planner:
    """Works out lifetimes once, and then a plan for any sizes."""

    def __init__(self, steps: Sequence[Step], threads: int) -> None:
        self.threads = threads
        self.shared = lifetimes(steps)
        self.tiled: dict[str, tuple[Stage, dict[Buffer, range]]] = {}
        for stage in stages_in(steps):
            if stage.tile:
                spans, private = lifetimes(stage.statements), set(stage.private)
                self.tiled[stage.tile] = stage, {x: span for x, span in spans.items() if x in private}
                self.shared = {x: span for x, span in self.shared.items() if x not in private}

    def tiles(self, sizes: Mapping[str, int]) -> dict[str, int]:
        return {name: _tile_rows(name, stage, spans, sizes) for name, (stage, spans) in self.tiled.items()}

    def plan(self, sizes: Mapping[str, int], workspaces: Sequence[Size]) -> Plan:
        offsets, threads_at = pack(self.shared, sizes)
        tiles = self.tiles(sizes)
        sizes = {**sizes, **tiles}
        workspace = max(
            (resolve(size, sizes | {"count": max(tiles.values(), default=0)}) for size in workspaces), default=0
        )
        thread_bytes = workspace = whole_lines(workspace)
        for _, spans in self.tiled.values():
            private, end = pack(spans, sizes, workspace)
            offsets, thread_bytes = offsets | private, max(thread_bytes, end)
        threads_at, thread_bytes = threads_at + APART, thread_bytes + APART
        return Plan(offsets, tiles, threads_at, thread_bytes, threads_at + thread_bytes * self.threads)


def _tile_rows(name: str, stage: Stage, spans: Mapping[Buffer, range], sizes: Mapping[str, int]) -> int:
    """The rows in a tile: as many as stay in cache, evened out over a chunk."""
    rows = max(ceiling(sizes["batch"], stage.chunks), 1)
    # What one kernel writes for later stages may also be read by the next.
    read = set(buffers(x for statement in stage.statements for x in statement.reads)) - stage.private
    both = read & set(buffers(x for statement in stage.statements for x in statement.writes))
    passed = sum(resolve(x.bytes, sizes) for x in both if x.row is not None and x.steps == 1) // stage.chunks
    tiles = min(ceiling(pack(spans, {**sizes, name: rows})[1] + passed, CACHE_BYTES), rows // stage.least_rows)
    return ceiling(rows, max(tiles, 1))
