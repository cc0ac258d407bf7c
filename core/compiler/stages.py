"""Stages: what threads may run side by side, and which stretches go through the batch tile by tile.

A kernel with the axis `ROW` can run on any range of rows. Kernels that touch only their own rows
of each other's buffers share a tiled stage, and a buffer used nowhere else shrinks to one tile. A
sum over rows becomes one partial sum for each chunk of rows, and a later kernel that adds them up.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from lamella.core.compiler.kernel import (
    ROW,
    Buffer,
    Kernel,
    Loop,
    Lowered,
    Statement,
    accesses,
    buffers,
    in_buffer,
    kernels_in,
    moved,
    stride,
)
from lamella.core.compiler.partials import PART, by_chunks, by_terms
from lamella.core.compiler.rows import keeps_to_rows, mixes_rows, sums_in, with_partial_sums
from lamella.core.device import PAGE
from lamella.core.dims import product, resolve, symbol
from lamella.core.dtypes import ITEMSIZE
from lamella.core.scalar import Scalar, walk

CHUNK, TILE, FIRST, COUNT, DONE = map(symbol, ("chunk", "tile", "first", "count", "done"))
"""The chunk being run, and a whole tile's rows. This tile's first row, its rows, and the chunk's rows before it."""

CACHE_BYTES = 256 * 1024
"""What a thread can count on keeping in its own cache."""

SMALL = 2_000
"""Cycles below which a kernel is not worth dividing."""

GRAIN = 10_000
"""The least cycles worth handing to another thread."""


@dataclass(eq=False)
class Stage:
    """Chunks that may run at once.

    In a plain stage, each chunk takes a share of every `divided` kernel and the first also runs the
    other statements. In a tiled one, each runs all statements on its rows, `tile` at a time,
    and with fewer than `least_rows` it would spend too long fetching weights.
    """

    statements: list[Statement] = field(default_factory=list)
    divided: list[Kernel] = field(default_factory=list)
    chunks: int = 1
    tile: str | None = None
    least_rows: int = 1
    private: set[Buffer] = field(default_factory=set)

    @property
    def kernels(self) -> list[Kernel]:
        return list(kernels_in(self.statements + self.divided))


@dataclass(eq=False)
class Repeat:
    """A loop whose body needs several stages."""

    loop: Loop
    body: list[Step]


PLAIN, TILED, REPEATED = KINDS = range(3)
"""Slots for stages come in rounds of one of each kind."""

Step: TypeAlias = Stage | Repeat
Conflict: TypeAlias = tuple[Statement, list[tuple[Statement, Buffer]]]


def stages_in(steps: Iterable[Step]) -> Iterator[Stage]:
    for step in steps:
        yield from stages_in(step.body) if isinstance(step, Repeat) else [step]


def schedule(lowered: Lowered, sizes: Mapping[str, int], threads: int) -> tuple[list[Step], list[Step]]:
    """The steps that compute and those that commit. Right for any sizes, and fastest near `sizes`."""
    scheduler = _Scheduler(sizes, threads, lowered)
    compute, commit = scheduler.steps(lowered.compute), scheduler.steps(lowered.commit)
    stages = list(stages_in(compute + commit))
    users = Counter(buffer for stage in stages for buffer in buffers(accesses(stage.statements + stage.divided)))
    for index, stage in enumerate(stages):
        if stage.tile:
            stage.tile = f"tile{index}"
            _tile(stage, users)
    return compute, commit


class _Scheduler:
    def __init__(self, sizes: Mapping[str, int], threads: int, lowered: Lowered) -> None:
        self.sizes, self.threads = sizes, threads
        self.updated = set(buffers(x for statement in lowered.commit for x in statement.writes))
        self.looped = set(kernels_in(x for x in lowered.compute if isinstance(x, Loop)))
        self.partial: set[Statement] = set()
        # One division of the rows for all stages, so that each thread finds its rows in its cache.
        tiled = sum(self.cycles(x) for x in lowered.compute if self.by_rows(x) or self.sums_rows(x))
        self.row_chunks = min(self.chunks_for(tiled), max(sizes.get("batch", 1), 1))

    def chunks_for(self, cycles: int) -> int:
        return max(min(self.threads, cycles // GRAIN), 1)

    def cycles(self, statement: Statement) -> int:
        """A rough cost: 16 operations a cycle or, if a weight is used too seldom, 6 of its elements."""
        if isinstance(statement, Loop):
            return self.repeats(statement) * sum(map(self.cycles, statement.body))
        points = resolve(product(statement.axes.values()), self.sizes)
        folded = resolve(product(statement.reduced.values()), self.sizes)
        body = 1 if statement.factors else len(walk([statement.body])) if statement.body else 0
        fetched = max((self.shared(statement, x) for x in statement.factors or ()), default=0)
        return max(points * (folded * body + len(walk(statement.results))) // 16, fetched // 6)

    def repeats(self, loop: Loop) -> int:
        return min(resolve(loop.length, self.sizes), 1 << 16)  # a `while` has no end in sight

    def fetches(self, statement: Statement) -> int:
        """The elements of weights, and of their gradients, that every tile goes through whatever its rows."""
        if isinstance(statement, Loop):
            return self.repeats(statement) * sum(map(self.fetches, statement.body))
        mixing = 8 if len(statement.axes | statement.reduced) > 5 else 1  # a convolution also mixes its taps
        return mixing * sum(self.shared(statement, x) for x in [*(statement.factors or ()), *statement.writes])

    def shared(self, kernel: Kernel, x: Scalar) -> int:
        """How many elements a load reaches, if they are the same for all rows; else 0."""
        extents = (n for axis, n in (kernel.axes | kernel.reduced).items() if stride(x, axis) != 0)
        return resolve(product(extents), self.sizes) if stride(x, ROW) == 0 else 0

    def by_rows(self, statement: Statement) -> bool:
        """Whether the statement can run on a tile of rows, and is better off that way."""
        if statement in self.partial:
            return True
        if isinstance(statement, Loop):
            sums = sums_in(statement, self.sizes)
            others = (kernel for kernel in kernels_in([statement]) if kernel not in sums)
            return not mixes_rows(statement, sums) and all(map(self.by_rows, others))
        # Every tile would read all of a large weight. Dividing its columns reads it once.
        large = any(self.shared(statement, x) * ITEMSIZE[x.dtype] > CACHE_BYTES for x in statement.factors or ())
        return ROW in statement.independent and not large and not self.stays(statement)

    def sums_rows(self, statement: Statement) -> bool:
        """Whether it reduces over rows to a result small enough to keep one for each chunk."""
        if isinstance(statement, Loop) or not statement.body or ROW not in statement.reduced:
            return False
        # Either the partial results travel between threads, or the operands do.
        result = resolve(product(statement.axes.values()), self.sizes) * ITEMSIZE[statement.body.dtype]
        return result <= min(CACHE_BYTES, sum(resolve(x.bytes, self.sizes) for x in buffers(statement.reads)))

    def stays(self, kernel: Kernel) -> Scalar | None:
        """A weight that changes at each step, and would cost more to pass between threads than its few rows do."""
        if kernel in self.looped or list(kernel.axes)[:-1] not in ([ROW], [PART, ROW]) or len(kernel.reduced) != 1:
            return None
        least = (3 * self.threads * self.sizes["batch"]) ** 2
        found = (x for x in kernel.factors or () if x.data.buffer in self.updated and self.shared(kernel, x) >= least)
        return next(found, None) if self.chunks_for(self.cycles(kernel)) > 1 else None

    def split_kernel(self, kernel: Kernel) -> Sequence[Statement]:
        if self.sums_rows(kernel):
            first, last = by_chunks(kernel, CHUNK, self.row_chunks, DONE)
            self.partial.add(first)
            return first, last
        if weight := self.stays(kernel):
            # Its gradients and its update go by blocks of its memory. If this does too, none leaves its cache.
            _, (_, width), (axis, depth) = (kernel.axes | kernel.reduced).items()
            if stride(weight, axis) == width and isinstance(depth, int):
                return by_terms(kernel, self.chunks_for(self.cycles(kernel)))
        return [kernel]

    def split(self, statement: Statement) -> Sequence[Statement]:
        """With each sum that is better off in parts made so."""
        if isinstance(statement, Kernel):
            return self.split_kernel(statement)
        if not self.by_rows(statement):
            return [statement]
        sums = sums_in(statement, self.sizes)
        before, loop, after = with_partial_sums(statement, sums, CHUNK, self.row_chunks, gap=PAGE)
        self.partial.add(loop)
        return [*before, loop, *after]

    def slots(self, statements: list[Statement], small: set[Statement]) -> dict[Statement, int]:
        """The earliest stage that each can join. Heavy work waits, if that keeps it in fewer stages."""
        conflicts, cycles = list(_conflicts(statements)), {x: self.cycles(x) for x in statements}
        kinds = {
            x: TILED if self.by_rows(x) else PLAIN if x in small or isinstance(x, Kernel) else REPEATED
            for x in statements
        }
        total = sum(cycles.values())
        heavy = {x for x in statements if kinds[x] == TILED and 50 * cycles[x] > total}

        def earliest(wait: int) -> dict[Statement, int]:
            slot_of: dict[Statement, int] = {}
            for statement, earlier in conflicts:
                kind, slot = kinds[statement], wait * (statement in heavy)
                for other, buffer in earlier:
                    pair = statement, other
                    together = (
                        keeps_to_rows(pair, buffer) if kind == TILED else kind == REPEATED or small.issuperset(pair)
                    )
                    slot = max(slot, slot_of[other] + (not together))
                slot_of[statement] = slot + (kind - slot) % len(KINDS)
            return slot_of

        # A masked loss, for one, needs a count over the batch. Taken first, it does not cut backward from forward.
        first = earliest(0)
        waits = sorted({first[x] for x in heavy})[1:2]
        best = min([first, *map(earliest, waits)], key=lambda slot_of: len({slot_of[x] for x in heavy}))
        return best | _fills_when_needed(conflicts, best)

    def steps(self, statements: list[Statement]) -> list[Step]:
        statements = [part for statement in statements for part in self.split(statement)]
        small = {x for x in statements if self.cycles(x) < SMALL or (isinstance(x, Kernel) and not x.independent)}
        slots: dict[int, list[Statement]] = defaultdict(list)
        for statement, slot in self.slots(statements, small).items():
            slots[slot].append(statement)

        steps: list[Step] = []
        for slot, members in sorted(slots.items()):
            if slot % len(KINDS) == PLAIN:
                divided = [x for x in members if isinstance(x, Kernel) and x not in small]
                cycles = sum(map(self.cycles, divided))
                chunks = self.chunks_for(cycles)
                steps.append(Stage([x for x in members if x in small], divided, chunks))
            elif slot % len(KINDS) == TILED:
                # A fetch takes an eighth of a cycle, and may add a twentieth to the work.
                work, fetches = (sum(map(measure, members)) for measure in (self.cycles, self.fetches))
                least = 20 * fetches * self.sizes["batch"] // (8 * work + 1) + 1
                steps.append(Stage(members, chunks=self.row_chunks, tile="tile", least_rows=least))
            else:
                steps += [Repeat(x, self.steps(x.body)) for x in members if isinstance(x, Loop)]
        return steps


def _conflicts(statements: list[Statement]) -> Iterator[Conflict]:
    """Each statement with the earlier ones that it must follow, and the buffer that says so."""
    readers: dict[Buffer, list[Statement]] = defaultdict(list)
    writers: dict[Buffer, list[Statement]] = defaultdict(list)
    for statement in statements:
        read, written = buffers(statement.reads), buffers(statement.writes)
        before = [(other, buffer) for buffer in read + written for other in writers[buffer]]
        yield statement, before + [(other, buffer) for buffer in written for other in readers[buffer]]
        for buffer in read:
            readers[buffer].append(statement)
        for buffer in written:
            writers[buffer].append(statement)


def _fills_when_needed(conflicts: list[Conflict], slot_of: Mapping[Statement, int]) -> dict[Statement, int]:
    """A tiled kernel that reads nothing, as one that clears a border, joins the first stage that needs it."""
    needs: dict[Statement, list[int]] = defaultdict(list)
    for statement, earlier in conflicts:
        for fill, buffer in earlier:
            if slot_of[fill] % len(KINDS) == TILED and not fill.reads:
                joins = slot_of[statement] % len(KINDS) == TILED and keeps_to_rows((fill, statement), buffer)
                before = slot_of[statement] - 1 - (slot_of[statement] - 1 - TILED) % len(KINDS)
                needs[fill].append(slot_of[statement] if joins else before)
    return {fill: min(slots) for fill, slots in needs.items()}


def _tile(stage: Stage, users: Counter[Buffer]) -> None:
    """Rewrites a stage's kernels for one tile, whose rows count from 0."""
    assert stage.tile
    touching: dict[Buffer, list[Kernel]] = defaultdict(list)
    for kernel in kernels_in(stage.statements):
        for buffer in buffers(accesses([kernel])):
            touching[buffer].append(kernel)
    # A computed index into a stack counts in whole batches, so such a stack keeps its size.
    indexed = {x.data.buffer for x in accesses(stage.statements) if x.args and x.data.buffer.steps != 1}
    private = {
        buffer: Buffer(buffer.dtype, symbol(stage.tile) * buffer.row * buffer.steps)
        for buffer, kernels in touching.items()
        if users[buffer] == 1 and not (buffer.external or buffer in indexed)
        if buffer.row is not None and keeps_to_rows(kernels, buffer)
    }

    def relative(x: Scalar) -> Scalar:
        if x.kind == "load" and x.data.buffer in private:
            return in_buffer(moved(x, {"batch": TILE}) if x.data.buffer.steps != 1 else x, private[x.data.buffer])
        return moved(x, {ROW: symbol(ROW) + FIRST})

    def tiled(kernel: Kernel) -> Kernel:
        name = "axes" if ROW in kernel.axes else "reduced"
        return kernel.changed(relative, **{name: getattr(kernel, name) | {ROW: COUNT}})

    stage.statements = [x.with_kernels(tiled) if isinstance(x, Loop) else tiled(x) for x in stage.statements]
    stage.private = set(private.values())
