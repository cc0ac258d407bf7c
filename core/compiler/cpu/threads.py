"""The thread pool.

A stage is a list of chunks, and any thread may claim any of them. The caller waits for chunks,
never for threads, so it finishes alone if the workers are busy, asleep, or gone after a fork.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from lamella.core.compiler.cpu.builder import Builder
from lamella.core.compiler.cpu.machine import MachineCode
from lamella.core.compiler.cpu.target import Target
from lamella.core.dims import Size, symbol

# The pool's shared memory, in int64 words. Those that different threads write lie in different cache lines.
TICKET, STAGE, FRAME, CHUNKS, THREADS, ACTIVE, FINISHED, OPEN = 0, 1, 2, 3, 4, 16, 32, 48
WORDS_APART = 16

IDLE_SPINS = 20_000
"""A few hundred microseconds: long enough to span the Python between two calls."""


@contextmanager
def flushing_denormals(code: Builder, target: Target) -> Iterator[Callable[[], None]]:
    """Makes results that would be denormal 0, which is far faster. Yields what undoes it, for early returns."""
    if target.is_x86:
        saved, mode = code.stack("i32"), code.stack("i32")
        code.do(code.call("void", "llvm.x86.sse.stmxcsr", ("ptr", saved)))
        bits = code.new(f"load i32, ptr {saved}")
        code.do(f"store i32 {code.new(f'or i32 {bits}, {1 << 15}')}, ptr {mode}")
        change, undo = (code.call("void", "llvm.x86.sse.ldmxcsr", ("ptr", at)) for at in (mode, saved))
    else:
        saved = code.new(code.call("i64", "llvm.aarch64.get.fpcr"))
        mode = code.new(f"or i64 {saved}, {1 << 24}")
        change, undo = (code.call("void", "llvm.aarch64.set.fpcr", ("i64", bits)) for bits in (mode, saved))
    code.do(change)
    yield lambda: code.do(undo)
    code.do(undo)


class _PoolCode(Builder):
    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target

    def word(self, index: Size) -> str:
        return self.pointer("i64", "%pool", index)

    def read(self, index: Size, kind: str = "i64") -> str:
        return self.new(f"load atomic {kind}, ptr {self.word(index)} acquire, align 8")

    def number(self, index: Size) -> Size:
        return symbol(self.read(index)[1:])

    def write(self, index: Size, value: str) -> None:
        self.do(f"store atomic {value}, ptr {self.word(index)} release, align 8")

    def pause(self) -> None:
        hint = ("llvm.x86.sse2.pause",) if self.target.is_x86 else ("llvm.aarch64.hint", ("i32", "1"))
        self.do(self.call("void", *hint))

    def claim_chunks(self, thread: Size) -> None:
        """Runs every chunk that is still open, starting with the thread's own, which its cache knows."""
        count = self.number(CHUNKS)
        first = self.integer("udiv", count * thread, self.number(THREADS))
        with self.loop(first, first + count) as turn:
            chunk = self.integer("urem", turn, count)
            flag = OPEN + WORDS_APART * chunk
            with self.when(self.compare("ne", self.number(flag), 0)):
                was_open = self.new(f"atomicrmw xchg ptr {self.word(flag)}, i64 0 acq_rel")
                with self.when(self.new(f"icmp ne i64 {was_open}, 0")):
                    # Read only now: until this chunk is finished, the caller cannot move on.
                    stage, frame = self.read(STAGE, "ptr"), self.read(FRAME, "ptr")
                    self.do(f"call void {stage}(ptr {frame}, i64 {self.size(chunk)}, i64 {self.size(thread)})")
                    self.new(f"atomicrmw add ptr {self.word(FINISHED)}, i64 1 release")


def pool_module(target: Target) -> str:
    """`run_chunks`, with which a program runs a stage, and `work`, which a worker stays in until it is idle."""
    caller, count = _PoolCode(target), symbol("count")
    for index, value in {STAGE: "ptr %stage", FRAME: "ptr %frame", CHUNKS: "i64 %count", FINISHED: "i64 0"}.items():
        caller.write(index, value)
    with caller.loop(0, count) as chunk:
        caller.write(OPEN + WORDS_APART * chunk, "i64 1")
    caller.write(TICKET, f"i64 {caller.size(caller.number(TICKET) + 1)}")
    caller.claim_chunks(0)
    with caller.forever():
        with caller.when(caller.compare("eq", caller.number(FINISHED), count)):
            caller.leave()
        caller.pause()

    worker = _PoolCode(target)
    with flushing_denormals(worker, target) as restore, worker.forever():
        seen = worker.number(TICKET)
        worker.claim_chunks(symbol("thread"))
        with worker.loop(0, IDLE_SPINS):
            worker.do(f"br i1 {worker.compare('eq', worker.number(TICKET), seen)}, label %idle, label %busy\nidle:")
            worker.pause()
        with worker.when(worker.compare("eq", worker.number(ACTIVE), 0)):
            restore()
            worker.leave()
        worker.do("br label %busy\nbusy:")
    return "\n".join(
        [
            *sorted(caller.declarations | worker.declarations),
            f"define void @run_chunks(ptr %pool, ptr %stage, ptr %frame, i64 %count) nounwind {caller.text()}",
            f"define void @work(ptr %pool, i64 %thread) nounwind {worker.text()}",
        ]
    )


class Pool:
    """Workers are daemon threads that spin in native code while there is work, and block when there is none."""

    def __init__(self, target: Target, workers: int) -> None:
        self._code, self.run_chunks, self._native_work = pool_code(target)
        self.words = (ctypes.c_int64 * (OPEN + WORDS_APART * target.threads))()
        self.words[THREADS] = target.threads
        self.address = ctypes.addressof(self.words)
        self.in_use = threading.Lock()
        self._asleep = [threading.Lock() for _ in range(workers)]
        for index, lock in enumerate(self._asleep, 1):
            threading.Thread(target=self._work, args=(index, lock), name=f"lamella-{index}", daemon=True).start()

    def _work(self, index: int, asleep: threading.Lock) -> None:
        while asleep.acquire():
            self._native_work(self.address, index)

    def wake(self) -> None:
        self.words[ACTIVE] = 1
        for asleep in self._asleep:
            if asleep.locked():
                asleep.release()

    def rest(self) -> None:
        self.words[ACTIVE] = 0


@cache
def pool_code(target: Target) -> tuple[MachineCode, int, Callable[[int, int], None]]:
    """Looked up once, while compiling: a fork during a worker's call to LLVM would leave its lock held."""
    code = MachineCode([pool_module(target)], target)
    return code, code.address("run_chunks"), code.function("work", None, ctypes.c_void_p, ctypes.c_int64)


@cache
def shared_pool(target: Target) -> Pool:
    return Pool(target, target.threads - 1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=shared_pool.cache_clear)
