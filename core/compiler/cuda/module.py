"""The CUDA source of a program, and the launches that make up one step.

Addresses come through a frame in device memory, so one recorded step serves any arrays.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lamella.core.compiler.cuda.cublas import Gemm
from lamella.core.compiler.cuda.expressions import PRELUDE, Expressions, formula
from lamella.core.compiler.cuda.resident import Guarded, launch_plan, resident
from lamella.core.compiler.cuda.schedules import THREADS, schedule
from lamella.core.compiler.kernel import ROW, Buffer, Kernel, Loop, Lowered, Statement, accesses, buffers, offset_of
from lamella.core.compiler.stages import Stage, Step, stages_in
from lamella.core.dims import Size, resolve, symbols
from lamella.core.ops.branches import ENDLESS
from lamella.core.scalar import walk

FAILED, COMMIT, STEP = 0, 1, 2
"""The frame's first words. A failed check stays noted, so later replays neither commit nor advance."""

STEPS_A_ROUND = 16


class Launch(NamedTuple):
    """A function, its blocks, and its arguments after the frame."""

    name: str
    blocks: int
    arguments: list[int]


class Call(NamedTuple):
    gemm: Gemm
    sizes: Mapping[str, int]


@dataclass(eq=False)
class Rounds:
    """Some steps of a loop that has no bound. The host repeats them for as long as they leave `flag` set."""

    body: list["Launch | Call | Rounds"]
    flag: Buffer


class Function(NamedTuple):
    name: str
    blocks: Size
    slots: list[int]
    sizes: list[str]


def _free_symbols(statement: Statement) -> set[str]:
    if isinstance(statement, Loop):
        own = symbols(statement.length, offset_of(statement.guard) if statement.guard else 0)
        return own.union(*map(_free_symbols, statement.body)) - {statement.counter, ROW}
    loops = statement.axes | statement.reduced
    return symbols(*map(offset_of, walk([*statement.sources, *statement.stores])), *loops.values()) - set(loops)


class Module:
    """Each stage is one launch, of one kernel or of a whole loop."""

    def __init__(self, lowered: Lowered, sizes: Mapping[str, int], streamed: set[Buffer]) -> None:
        compute, commit = launch_plan(lowered.compute, sizes), launch_plan(lowered.commit, sizes)
        self.steps, self.streamed = compute + commit, streamed
        self.slots: dict[Buffer, int] = {}
        self._names: dict[str, str] = {}
        own = [stage for stage in stages_in(self.steps) if not isinstance(stage, Gemm)]
        self.functions = {stage: self._function(stage, sizes, stage in commit) for stage in own}
        self.calls_cublas = any(isinstance(stage, Gemm) for stage in stages_in(self.steps))

    def _function(self, stage: Stage, likely: Mapping[str, int], commits: bool) -> Function:
        flags = [stage.flag] if isinstance(stage, Guarded) and stage.flag else []
        (statement,), used = stage.statements, buffers(accesses(stage.statements) + flags)
        pointers = {buffer: f"buffer{index}" for index, buffer in enumerate(used)}
        if isinstance(statement, Kernel):
            body, blocks = schedule(statement.with_axes_merged(), Expressions(pointers), likely)
        else:
            body, blocks = resident(statement, Expressions(pointers), likely)
        sizes = sorted(_free_symbols(statement) | symbols(*(x.size for x in used if x in self.streamed)))
        lines = ["if (frame[FAILED] || !frame[COMMIT]) return;"] * commits + ["const Index block = blockIdx.x;"]
        lines += [f"__shared__ int64 shared[{THREADS}];"] * (
            "parts" in body
        )  # all reductions of a loop take turns with it
        exchanged = buffers(statement.writes) if isinstance(statement, Loop) else []
        lines += [f"const Index {name} = {name}_value;" for name in sizes]
        for buffer, name in pointers.items():
            advance = f" + frame[STEP] * {formula(buffer.size)}" if buffer in self.streamed else ""
            alone = "" if buffer in exchanged else "__restrict__"
            lines.append(f"{buffer.dtype}* {alone} {name} = ({buffer.dtype}*)frame[{name}_slot]{advance};")
        lines += [f"if (!*{pointers[flag.data.buffer]}) return;" for flag in flags]
        parameters = ["int64* frame", *(f"int64 {name}_slot" for name in pointers.values())]
        parameters += [f"int64 {name}_value" for name in sizes]
        text = "\n".join([f"({', '.join(parameters)}) {{", *lines, body, "}"])
        slots = [self.slots.setdefault(buffer, STEP + 1 + len(self.slots)) for buffer in used]
        return Function(self._names.setdefault(text, f"kernel{len(self._names)}"), blocks, slots, sizes)

    def text(self, index_type: str) -> str:
        start = 'extern "C" __global__ void'
        return "\n".join(
            [
                f"typedef {index_type} Index; enum {{ FAILED = {FAILED}, COMMIT = {COMMIT}, STEP = {STEP} }};{PRELUDE}",
                *(f"{start} __launch_bounds__({THREADS}) {name}{text}" for text, name in self._names.items()),
                f"{start} advance(int64* frame) {{ if (threadIdx.x == 0 && !frame[FAILED]) frame[STEP]++; }}",
            ]
        )

    def launches(self, sizes: Mapping[str, int]) -> Iterator[Launch | Call | Rounds]:
        """All that one step does, in order."""
        yield from self._launches(self.steps, sizes)
        yield Launch("advance", 1, [])

    def _launches(self, steps: Sequence[Step], sizes: Mapping[str, int]) -> Iterator[Launch | Call | Rounds]:
        for step in steps:
            if isinstance(step, Gemm):
                yield Call(step, sizes)
            elif isinstance(step, Stage):
                if blocks := resolve((function := self.functions[step]).blocks, sizes):
                    yield Launch(function.name, blocks, function.slots + [sizes[name] for name in function.sizes])
            elif step.loop.length == ENDLESS:  # it has no stacks, so its steps are all alike
                (flag,) = buffers(next(stages_in(step.body)).statements[0].writes)
                yield Rounds([x for _ in range(STEPS_A_ROUND) for x in self._launches(step.body, sizes)], flag)
            else:
                for counter in range(resolve(step.loop.length, sizes)):
                    yield from self._launches(step.body, {**sizes, step.loop.counter: counter})
