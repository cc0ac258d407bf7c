"""The CUDA source of a program, and the launches that make up one step.

Addresses come through a frame in device memory, so one recorded step serves any arrays.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from lamella.core.compiler.cuda.expressions import PRELUDE, Expressions, formula
from lamella.core.compiler.cuda.schedules import THREADS, schedule
from lamella.core.compiler.kernel import Buffer, Kernel, Loop, Lowered, Statement, buffers, kernels_in, offset_of
from lamella.core.dims import Size, resolve, symbols
from lamella.core.scalar import walk

FAILED, COMMIT, STEP = 0, 1, 2
"""The frame's first words. A failed check stays noted, so later replays neither commit nor advance."""


class Function(NamedTuple):
    name: str
    blocks: Size
    slots: list[int]
    sizes: list[str]


class Module:
    def __init__(self, lowered: Lowered, sizes: Mapping[str, int], streamed: set[Buffer]) -> None:
        self.statements, self.streamed = lowered.compute + lowered.commit, streamed
        self.slots: dict[Buffer, int] = {}
        self._names: dict[str, str] = {}
        self.functions = {kernel: self._function(kernel, sizes, False) for kernel in kernels_in(lowered.compute)}
        self.functions |= {kernel: self._function(kernel, sizes, True) for kernel in kernels_in(lowered.commit)}

    def _function(self, kernel: Kernel, likely: Mapping[str, int], commits: bool) -> Function:
        kernel, used = kernel.with_axes_merged(), buffers(kernel.reads + kernel.writes)
        pointers = {buffer: f"buffer{index}" for index, buffer in enumerate(used)}
        body, blocks = schedule(kernel, Expressions(pointers), likely)
        loops = kernel.axes | kernel.reduced
        formulas = [*map(offset_of, walk([*kernel.sources, *kernel.stores])), *loops.values()]
        sizes = sorted(symbols(*formulas, *(buffer.size for buffer in used if buffer in self.streamed)) - set(loops))
        lines = ["if (frame[FAILED] || !frame[COMMIT]) return;"] * commits + [
            f"const Index {name} = {name}_value;" for name in sizes
        ]
        for buffer, name in pointers.items():
            advance = f" + frame[STEP] * {formula(buffer.size)}" if buffer in self.streamed else ""
            lines.append(f"{buffer.dtype}* __restrict__ {name} = ({buffer.dtype}*)frame[{name}_slot]{advance};")
        parameters = ["int64* frame", *(f"int64 {name}_slot" for name in pointers.values())]
        text = f"({', '.join(parameters + [f'int64 {name}_value' for name in sizes])}) {{\n" + "\n".join(
            [*lines, body, "}"]
        )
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

    def launches(self, sizes: Mapping[str, int]) -> Iterator[tuple[str, int, list[int]]]:
        """Each launch of one step: the function, its blocks, and its arguments after the frame."""
        yield from self._launches(self.statements, sizes)
        yield "advance", 1, []

    def _launches(
        self, statements: Sequence[Statement], sizes: Mapping[str, int]
    ) -> Iterator[tuple[str, int, list[int]]]:
        for statement in statements:
            if isinstance(statement, Loop):
                for counter in range(resolve(statement.length, sizes)):
                    yield from self._launches(statement.body, {**sizes, statement.counter: counter})
            elif blocks := resolve((function := self.functions[statement]).blocks, sizes):
                yield function.name, blocks, function.slots + [sizes[name] for name in function.sizes]
