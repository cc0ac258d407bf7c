"""A graph compiled for this CPU, and the frames in which it runs."""

import ctypes
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from lamella.core.compiler.cpu.hoisting import with_products_hoisted
from lamella.core.compiler.cpu.machine import MachineCode
from lamella.core.compiler.cpu.module import Module
from lamella.core.compiler.cpu.packing import with_weights_packed
from lamella.core.compiler.cpu.target import Target
from lamella.core.compiler.cpu.teamwork import Teamwork
from lamella.core.compiler.cpu.threads import Pool, pool_code, shared_pool
from lamella.core.compiler.job import Job, Sizes, debug
from lamella.core.compiler.lowering import lower
from lamella.core.compiler.memory import Plan, Planner
from lamella.core.compiler.stages import schedule, stages_in
from lamella.core.device import Array, allocate
from lamella.core.state import current


def _address(array: Array) -> int:
    return array.__array_interface__["data"][0]  # type: ignore[no-any-return]


def _shown(text: str) -> str:
    debug(3, lambda: text)
    return text


class Executable:
    def __init__(self, job: Job, sizes: Sizes, target: Target) -> None:
        self.job, self.target = job, target
        self.lowered, self.constants = lower(job.graph, job.updated, dict(sizes))
        hoisted = [part for x in self.lowered.compute for part in with_products_hoisted(x, dict(sizes))]
        packed = [part for x in hoisted for part in with_weights_packed(x, target, dict(sizes))]
        compute, commit = schedule(replace(self.lowered, compute=packed), dict(sizes), target.threads)
        self.stages = list(stages_in(compute + commit))
        self.kernels = [kernel for stage in self.stages for kernel in stage.kernels]
        self.parallel = any(stage.chunks > 1 for stage in self.stages)
        planner = Planner(compute + commit, target.threads if self.parallel else 1)
        streamed = {*self.lowered.inputs[: job.streamed], *self.lowered.outputs}
        module = Module(target, dict(sizes) | planner.tiles(dict(sizes)), streamed)
        debug(2, lambda: f"{len(self.kernels)} kernels in stages of {[stage.chunks for stage in self.stages]} chunks")
        self.code = MachineCode(map(_shown, module.parts(compute, commit)), target)
        self.slots, self.timed = module.slots, module.timed
        self.run = self.code.function("run", ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
        if self.parallel:
            pool_code(target)
        workspaces = module.workspaces
        self.plan = lru_cache(64)(lambda sizes: planner.plan(dict(sizes), workspaces))

    def frame(self) -> "Frame":
        return Frame(self)


class Frame:
    """The scratch memory of one call at a time, and the table of addresses that the code reads."""

    recycles = False
    """Whether each call, of one step, may overwrite the results of the last."""

    def __init__(self, executable: Executable) -> None:
        self.executable, slots, lowered = executable, executable.slots, executable.lowered
        self.words = (ctypes.c_int64 * (len(slots) + 1))()  # the last word takes what the code never reads
        self.address = ctypes.addressof(self.words)
        self.argument_slots = [slots.get(x, -1) for x in lowered.inputs[: executable.job.arguments] + lowered.outputs]
        self.state_slots = [slots.get(x, -1) for x in lowered.inputs[executable.job.arguments :]]
        self.state: list[Array] = [None] * len(self.state_slots)
        self.sizes: Sizes | None = None
        self.arena = np.empty(0, np.uint8)
        self.pool: Pool | None = None
        self.teamwork = Teamwork()
        self._fill({buffer: _address(array) for buffer, array in executable.constants.items()})

    def _fill(self, values: dict) -> None:  # type: ignore[type-arg]
        for key, value in values.items():
            self.words[self.executable.slots.get(key, -1)] = value

    def _resize(self, sizes: Sizes) -> None:
        plan: Plan = self.executable.plan(sizes)
        self.sizes, self.kept = None, list[Array]()
        if len(self.arena) < plan.size:
            self.arena = allocate((plan.size,), "uint8")
        base, private = _address(self.arena), {x for stage in self.executable.stages for x in stage.private}
        self._fill({x: base + offset + plan.threads_at * (x in private) for x, offset in plan.offsets.items()})
        self._fill(
            {**dict(sizes), **plan.tiles, "workspace": base + plan.threads_at, "thread_bytes": plan.thread_bytes}
        )
        self.specs = self.executable.job.result_specs(sizes)
        self.sizes = sizes

    def __call__(
        self, arguments: list[Array], state: Sequence[Array], sizes: Sizes, steps: int, commit: bool
    ) -> tuple[int, list[Array]]:
        if sizes != self.sizes:
            self._resize(sizes)
        words, outputs = self.words, self.kept or [np.empty((steps, *shape), dtype) for shape, dtype in self.specs]
        self.kept = outputs if self.recycles else []
        for slot, array in zip(self.argument_slots, arguments + outputs, strict=True):
            words[slot] = _address(array)
        for index, array in enumerate(state):
            if array is not self.state[index]:
                self.state[index], words[self.state_slots[index]] = array, _address(array)
        words[0], words[1] = 0, commit
        passed = self._in_parallel(steps) if self.executable.parallel else self.executable.run(self.address, 0, steps)
        if self.executable.timed:
            debug(3, lambda: self._timings(steps))
            for kernel in self.executable.kernels:
                if ledger := current.ledger:
                    ledger.ticks[ledger.owner(kernel.born)] += words[self.executable.slots[kernel]]
                words[self.executable.slots[kernel]] = 0
        return passed, outputs

    def _timings(self, steps: int) -> str:
        lines = [f"clock ticks a step, over all threads, in a run of {steps}:"]
        for stage in self.executable.stages:
            lines.append(f"{'tiled' if stage.tile else 'plain'} stage of {stage.chunks}")
            for kernel in stage.kernels:
                lines.append(f"{self.words[self.executable.slots[kernel]] // steps:>12,}  {kernel}")
        return "\n".join(lines)

    def _in_parallel(self, steps: int) -> int:
        shared, done = shared_pool(self.executable.target), 0
        while done < steps:
            # If another thread has the workers, this one runs every chunk itself.
            helped = self.teamwork.together and not (current.alone or shared.in_use.locked())
            pool = shared if helped else self.alone
            stop, start = min(done + self.teamwork.steps_to_take(), steps), time.perf_counter()
            with pool.in_use:
                if pool is not self.pool:
                    self._fill({"pool": pool.address, "run_chunks": pool.run_chunks})
                    self.pool = pool
                try:
                    pool.wake()
                    if (reached := self.executable.run(self.address, done, stop)) < stop:
                        return int(reached)
                finally:
                    pool.rest()
            self.teamwork.note(stop - done, time.perf_counter() - start)
            done = stop
        return done

    @cached_property
    def alone(self) -> Pool:
        return Pool(self.executable.target, workers=0)
