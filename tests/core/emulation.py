"""Runs CUDA C on the host, with a coroutine for each thread. It needs g++ on Linux."""

import ctypes
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from lamella.core.compiler.cuda.schedules import THREADS

MOST_WORDS = 512
"""CUDA allows 4 KB of arguments."""

RUNTIME = f"""
#include <setjmp.h>
#include <ucontext.h>
int threadIdx, blockIdx;
static jmp_buf scheduler, threads[{THREADS}];
static char stacks[{THREADS}][1 << 17];
static void (*kernel)(long long*), *waiting_at[{THREADS}];
static long long* arguments;
static bool started;
static void wait_at(void* place) {{
    waiting_at[threadIdx] = place;
    if (!_setjmp(threads[threadIdx])) _longjmp(scheduler, 1);
}}
void __syncthreads() {{ wait_at(__builtin_return_address(0)); }}
static void serve() {{ for (;;) {{ wait_at(0); kernel(arguments); }} }}
static void resume() {{ if (!_setjmp(scheduler)) _longjmp(threads[threadIdx], 1); }}
static void start() {{
    ucontext_t thread;
    getcontext(&thread);
    thread.uc_stack = {{stacks[threadIdx], 0, sizeof stacks[0]}};
    makecontext(&thread, serve, 0);
    if (!_setjmp(scheduler)) setcontext(&thread);
}}
// Blocks and threads go last to first: code that relies on their order then fails.
#define EACH_THREAD for (threadIdx = {THREADS} - 1; threadIdx >= 0; threadIdx--)
extern "C" int launch(void (*function)(long long*), int blocks, long long* values) {{
    if (!started) EACH_THREAD start();
    started = true, kernel = function, arguments = values;
    for (blockIdx = blocks - 1; blockIdx >= 0; blockIdx--) do {{
        EACH_THREAD resume();
        EACH_THREAD if (waiting_at[threadIdx] != waiting_at[0]) return started = false;
    }} while (waiting_at[0]);
    return true;
}}
"""

FUNCTIONS = "fabs floor rint sqrt exp expm1 log log1p tanh erf sin cos pow fma".split()
HEADER = """
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)
extern "C" struct Position { int x; } threadIdx, blockIdx;
void __syncthreads();
inline double __longlong_as_double(unsigned long long bits) { return __builtin_bit_cast(double, bits); }
#define atomicCAS __sync_val_compare_and_swap
"""
HEADER += "".join(
    f"inline void atomicAdd({type}* to, {type} value) {{ *to += value; }}\n"
    for type in ("int", "unsigned", "unsigned long long", "float", "double")
)
HEADER += "".join(
    f"template <class... T> {type} {name}({type} x, T... rest) {{ return __builtin_{name}{suffix}(x, rest...); }}\n"
    for name in FUNCTIONS
    for type, suffix in [("float", "f"), ("double", "")]
)


def _library(text, mode=ctypes.RTLD_LOCAL):
    """Calls keep the GIL, so one launch runs at a time."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "code.so")
        options = "-std=c++17 -w -shared -fPIC -pipe -U_FORTIFY_SOURCE -fcf-protection=none -nodefaultlibs".split()
        subprocess.run(["g++", *options, "-x", "c++", "-", "-o", path, "-lm", "-lc"], input=text, text=True, check=True)
        return ctypes.PyDLL(str(path), mode)


@cache
def _runtime():
    return _library(RUNTIME, ctypes.RTLD_GLOBAL)


@cache
def kernels_of(text):
    """For each kernel's name, a function of the number of blocks and the arguments, as integers."""
    runtime, found = _runtime(), re.findall(r'extern "C" __global__ .*?(\w+)\((int64\* frame[^)]*)\)', text)
    counts = {name: parameters.count(",") + 1 for name, parameters in found}
    assert max(counts.values()) <= MOST_WORDS
    entries = [
        f'extern "C" void enter_{name}(int64* a) {{ {name}((int64*){", ".join(f"a[{n}]" for n in range(count))}); }}'
        for name, count in counts.items()
    ]
    code = _library("\n".join([HEADER, text.replace('extern "C" __global__', "static"), *entries]))

    def launcher(name):
        def launch(blocks, values):
            assert len(values) == counts[name]
            in_step = runtime.launch(entry, blocks, (ctypes.c_longlong * len(values))(*values))
            assert in_step, f"The threads of {name} came to different barriers."

        entry = code[f"enter_{name}"]
        return launch

    return {name: launcher(name) for name in counts}
