"""A graph compiled for the GPU. A step is recorded once for each set of sizes, then replayed."""

from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from lamella.core.compiler.cuda.module import STEP, Module
from lamella.core.compiler.cuda.schedules import THREADS
from lamella.core.compiler.job import Job, Sizes, debug
from lamella.core.compiler.lowering import lower
from lamella.core.compiler.memory import lifetimes, pack
from lamella.core.device import Array, array_module
from lamella.core.dims import product, resolve


class Executable:
    def __init__(self, job: Job, sizes: Sizes) -> None:
        self.job, self.cupy = job, array_module("gpu")
        self.lowered, constants = lower(job.graph, job.updated)
        self.constants = {buffer: self.cupy.asarray(array) for buffer, array in constants.items()}
        self.module = Module(self.lowered, dict(sizes), {*self.lowered.inputs[: job.streamed], *self.lowered.outputs})
        self.lifetimes = lifetimes(self.module.steps)
        self._compiled = cache(self._compile)
        self.code(dict(sizes))

    def _compile(self, index_type: str) -> Any:
        text = self.module.text(index_type)
        debug(3, lambda: text)
        # No contraction into FMAs: an expression repeated in two kernels must give the same bits.
        code = self.cupy.RawModule(code=text, options=("--std=c++17", "--fmad=false"))
        code.compile()
        return code

    def code(self, sizes: dict[str, int]) -> Any:
        """With 32-bit indices, which are much faster, unless something is too large for them."""
        counts = [buffer.size for buffer in self.module.slots]
        kernels = [kernel for stage in self.module.functions for kernel in stage.kernels]
        counts += [product(axes.values()) for x in kernels for axes in (x.axes, x.reduced)]
        return self._compiled("int" if all(resolve(count, sizes) < 2**30 for count in counts) else "long long")

    def frame(self) -> "Frame":
        return Frame(self)


class Frame:
    def __init__(self, executable: Executable) -> None:
        self.executable, self.cupy = executable, executable.cupy
        self.words = self.cupy.zeros(len(executable.module.slots) + STEP + 2, "int64")
        self.arena = self.cupy.empty(0, "uint8")
        self.recorded = lru_cache(16)(partial(_record, executable, self.words))

    def __call__(
        self, arguments: list[Array], state: Sequence[Array], sizes: Sizes, steps: int, commit: bool
    ) -> tuple[int, list[Array]]:
        executable, cupy = self.executable, self.cupy
        graph, offsets, end, specs = self.recorded(sizes)
        if len(self.arena) < end:
            self.arena = cupy.empty(end, "uint8")
        outputs = [cupy.empty((steps, *shape), dtype) for shape, dtype in specs]
        arrays = zip(
            executable.lowered.inputs + executable.lowered.outputs, [*arguments, *state, *outputs], strict=True
        )
        words = offsets + self.arena.data.ptr
        words[: STEP + 1] = 0, commit, 0
        for buffer, array in (*arrays, *executable.constants.items()):
            words[executable.module.slots.get(buffer, -1)] = array.data.ptr  # the last word takes the unused
        self.words.set(words)
        for _ in range(steps):
            graph.launch()
        return int(self.words[STEP]), outputs


def _record(executable: Executable, words: Array, sizes: Sizes) -> tuple[Any, Array, int, list[Any]]:
    """The CUDA graph of one step, each word's offset in the arena, the arena's size, and the results' specs."""
    values = dict(sizes)
    code, stream = executable.code(values), executable.cupy.cuda.Stream(non_blocking=True)
    launches = [(code.get_function(name), blocks, given) for name, blocks, given in executable.module.launches(values)]
    with stream:
        stream.begin_capture()
        for function, blocks, arguments in launches:
            function((blocks,), (THREADS,), (words, *map(np.int64, arguments)))
        graph = stream.end_capture()
    placed, end = pack(executable.lifetimes, values)
    offsets = np.zeros(len(words), "int64")
    offsets[[executable.module.slots[buffer] for buffer in placed]] = list(placed.values())
    return graph, offsets, end, executable.job.result_specs(sizes)
