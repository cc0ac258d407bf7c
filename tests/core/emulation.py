"""Runs the generated CUDA code on the host, with a coroutine for each thread. It needs g++ on Linux."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from lamella.core.compiler.cuda.module import STEP, Module
from lamella.core.compiler.cuda.schedules import THREADS
from lamella.core.compiler.lowering import lower
from lamella.core.compiler.memory import lifetimes, pack

RUNTIME = f"""
#include <math.h>
#include <string.h>
#include <ucontext.h>
#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)
struct {{ int x; }} threadIdx, blockIdx;
static ucontext_t scheduler, threads[{THREADS}];
static char stacks[{THREADS}][1 << 16];
static int running;
static void (*kernel)(long long*, ...);
static long long *frame_words, *given;
static void __syncthreads() {{ swapcontext(&threads[threadIdx.x], &scheduler); }}
template <class T> void atomicAdd(T* to, T value) {{ *to += value; }}
static double __longlong_as_double(unsigned long long bits) {{ double x; memcpy(&x, &bits, 8); return x; }}
static void enter() {{ kernel(frame_words, {", ".join(f"given[{n}]" for n in range(127))}); running--; }}
// Blocks and threads go last to first: code that relies on their order then fails.
extern "C" void launch(void (*function)(long long*, ...), int blocks, int waits, long long* words, long long* values) {{
    kernel = function, frame_words = words, given = values;
    for (blockIdx.x = blocks - 1; blockIdx.x >= 0; blockIdx.x--) {{
        running = {THREADS};
        for (threadIdx.x = {THREADS} - 1; threadIdx.x >= 0; threadIdx.x--) {{
            if (!waits) {{ enter(); continue; }}
            ucontext_t* thread = &threads[threadIdx.x];
            getcontext(thread);
            thread->uc_stack = {{stacks[threadIdx.x], 0, sizeof stacks[0]}}, thread->uc_link = &scheduler;
            makecontext(thread, enter, 0);
        }}
        while (running)
            for (threadIdx.x = {THREADS} - 1; threadIdx.x >= 0; threadIdx.x--)
                swapcontext(&scheduler, &threads[threadIdx.x]);
    }}
}}
"""


class Emulated:
    """Stands in for the CPU's executable."""

    def __init__(self, job, sizes, target):
        self.job, (self.lowered, self.constants) = job, lower(job.graph, job.updated)
        self.module = Module(self.lowered, dict(sizes), {*self.lowered.inputs[: job.streamed], *self.lowered.outputs})
        self.waiting = {name for text, name in self.module._names.items() if "__syncthreads" in text}
        with tempfile.TemporaryDirectory() as folder:
            command = ["g++", "-std=c++17", "-w", "-shared", "-fPIC", "-x", "c++", "-", "-o", Path(folder, "code.so")]
            subprocess.run(command, input=RUNTIME + self.module.text("int"), text=True, check=True)
            self.code = ctypes.CDLL(str(command[-1]))

    def frame(self):
        return self.run

    def run(self, arguments, state, sizes, steps, commit):
        offsets, end = pack(lifetimes(self.module.steps), dict(sizes))
        arena, words = np.full(end, 255, "uint8"), np.zeros(len(self.module.slots) + STEP + 2, "int64")
        outputs = [np.empty((steps, *shape), dtype) for shape, dtype in self.job.result_specs(sizes)]
        arrays = dict(zip(self.lowered.inputs + self.lowered.outputs, [*arguments, *state, *outputs], strict=True))
        for buffer, array in (arrays | self.constants | {x: arena[at:] for x, at in offsets.items()}).items():
            words[self.module.slots.get(buffer, -1)] = array.ctypes.data
        words[STEP - 1] = commit
        for name, blocks, given in steps * list(self.module.launches(dict(sizes))):
            values = (ctypes.c_longlong * 127)(*given)
            self.code.launch(
                self.code[name], blocks, name in self.waiting, words.ctypes.data_as(ctypes.c_void_p), values
            )
        return int(words[STEP]), outputs
