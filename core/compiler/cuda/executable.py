"""A graph compiled for the GPU. A step is recorded once for each set of sizes, then replayed."""

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from itertools import groupby
from typing import Any

import numpy as np

from lamella.core.compiler.cuda import cublas
from lamella.core.compiler.cuda.module import FAILED, STEP, Call, Launch, Module, Rounds
from lamella.core.compiler.cuda.schedules import THREADS
from lamella.core.compiler.job import Job, Sizes, debug
from lamella.core.compiler.kernel import Buffer
from lamella.core.compiler.lowering import lower
from lamella.core.compiler.memory import lifetimes, pack
from lamella.core.device import Array, array_module, free_gpu_bytes
from lamella.core.dims import product, resolve
from lamella.core.errors import OverBudgetError

OPTIONS = "--std=c++17", "--fmad=false"
"""No contraction into FMAs: an expression repeated in two kernels must give the same bits."""

KEPT_RECORDINGS = 16


class Executable:
    def __init__(self, job: Job, sizes: Sizes) -> None:
        self.job, self.cupy = job, array_module("gpu")
        self.lowered, self.constants = lower(job.graph, job.updated)
        self.module = Module(self.lowered, dict(sizes), {*self.lowered.inputs[: job.streamed], *self.lowered.outputs})
        spans, workspace = lifetimes(self.module.steps), cublas.WORKSPACE * self.module.calls_cublas
        self.plan = lru_cache(64)(lambda sizes: (*pack(spans, dict(sizes), workspace), job.result_specs(sizes)))
        self._compiled = cache(self._compile)
        self.code(dict(sizes))

    def _compile(self, index_type: str) -> Any:
        text = self.module.text(index_type)
        debug(3, lambda: text)
        code = self.cupy.RawModule(code=text, options=OPTIONS)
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
    """The memory and the recordings of one call at a time, on CuPy's current GPU."""

    def __init__(self, executable: Executable) -> None:
        self.executable, self.cupy = executable, executable.cupy
        self._move_in()

    def _move_in(self) -> None:
        executable = self.executable
        self.constants = {buffer: self.cupy.asarray(array) for buffer, array in executable.constants.items()}
        self.words = self.cupy.zeros(len(executable.module.slots) + STEP + 2, "int64")
        self.arena = self.cupy.empty(0, "uint8")
        self.function = cache(lambda code, name: code.get_function(name))  # a graph does not keep its code loaded
        self.recordings: dict[Sizes, tuple[list[Any], Array]] = {}

    def __call__(
        self, arguments: list[Array], state: Sequence[Array], sizes: Sizes, steps: int, commit: bool
    ) -> tuple[int, list[Array]]:
        lowered, slots = self.executable.lowered, self.executable.module.slots
        self._follow_current_gpu(state)
        outputs = self._allocate(sizes, steps)
        if sizes not in self.recordings:
            if len(self.recordings) == KEPT_RECORDINGS:
                del self.recordings[next(iter(self.recordings))]
            self.recordings[sizes] = self._record(sizes)
        parts, words = self.recordings[sizes]
        arrays = zip(lowered.inputs + lowered.outputs, [*arguments, *state, *outputs], strict=True)
        words[: STEP + 1] = 0, commit, 0
        for buffer, array in (*arrays, *self.constants.items()):
            words[slots.get(buffer, -1)] = array.data.ptr  # the last word takes the unused
        self.words.set(words)
        for _ in range(steps):
            self._replay(parts)
        return int(self.words[STEP]), outputs

    def _follow_current_gpu(self, state: Sequence[Array]) -> None:
        gpu = self.cupy.cuda.runtime.getDevice()
        if others := {array.data.device_id for array in state if array.size} - {gpu}:
            raise RuntimeError(
                f"A compiled step was called on GPU {gpu}, but its weights are on GPU {min(others)}.\n"
                "Make and use a model with the same CuPy device current. Each thread has its own."
            )
        if self.words.data.device_id != gpu:
            self._move_in()

    def _allocate(self, sizes: Sizes, steps: int) -> list[Array]:
        """Makes room for scratch and gives room for the results, before anything runs."""
        _, end, specs = self.executable.plan(sizes)
        try:
            if len(self.arena) < end:
                self.recordings.clear()  # they hold the old addresses
                self.arena = self.cupy.empty(0, "uint8")  # so that its memory can be used again
                self.arena = self.cupy.empty(end, "uint8")
            return [self.cupy.empty((steps, *shape), dtype) for shape, dtype in specs]
        except MemoryError as error:
            need = end + steps * sum(resolve(x.bytes, dict(sizes)) for x in self.executable.lowered.outputs)
            raise OverBudgetError(
                f"A compiled step needs {need:,} bytes on the GPU beside its weights and data, but only "
                f"{free_gpu_bytes() + len(self.arena):,} are free. The step was not taken.\nUse a smaller batch."
            ) from error

    def _record(self, sizes: Sizes) -> tuple[list[Any], Array]:
        """The parts of one step, and the frame's words with the addresses of scratch filled in."""
        module, offsets = self.executable.module, self.executable.plan(sizes)[0]
        words = np.zeros(len(self.words), "int64")
        words[[module.slots[buffer] for buffer in offsets]] = [self.arena.data.ptr + at for at in offsets.values()]
        return self._parts(module.launches(dict(sizes)), self.executable.code(dict(sizes)), offsets), words

    def _parts(self, launches: Iterable[Any], code: Any, offsets: dict[Buffer, int]) -> list[Any]:
        """CUDA graphs and, for each loop that the host must end, its parts and its flag."""
        return [
            (self._parts(loop.body, code, offsets), self.arena[offsets[loop.flag]])
            if loop
            else self._capture(list(run), code, offsets)
            for loop, run in groupby(launches, lambda x: x if isinstance(x, Rounds) else None)
        ]

    def _replay(self, parts: list[Any]) -> None:
        for part in parts:
            if isinstance(part, tuple):
                self._replay(part[0])
                while part[1] and not self.words[FAILED]:
                    self._replay(part[0])
            else:
                part.launch()

    def _capture(self, launches: list[Launch | Call], code: Any, offsets: dict[Buffer, int]) -> Any:
        cuda, arena, gpu = self.cupy.cuda, self.arena.data.ptr, self.arena.data.device_id
        functions = {x.name: self.function(code, x.name) for x in launches if isinstance(x, Launch)}
        products, current = {x.gemm: x for x in launches if isinstance(x, Call)}, cuda.get_current_stream()
        with cublas.recording, cuda.Stream(non_blocking=True) as stream:
            for call in products.values():  # on first use cuBLAS sets things up, which a recording may not allow
                call.gemm.call(cublas.handle_for(gpu, current.ptr, arena), call.sizes, arena, offsets)
            handle = cublas.handle_for(gpu, stream.ptr, arena) if products else 0
            stream.begin_capture()
            try:
                for x in launches:
                    if isinstance(x, Launch):
                        functions[x.name]((x.blocks,), (THREADS,), (self.words, *map(np.int64, x.arguments)))
                    else:
                        x.gemm.call(handle, x.sizes, arena, offsets)
            finally:
                graph = stream.end_capture()
        return graph
