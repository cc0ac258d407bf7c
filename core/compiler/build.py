"""Compiling a job for the current device, once for all who ask for the same one."""

import os
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import replace

from lamella.core.compiler.cpu.executable import Executable as CpuExecutable
from lamella.core.compiler.cpu.target import host
from lamella.core.compiler.cuda.executable import Executable as CudaExecutable
from lamella.core.compiler.fusion import is_native
from lamella.core.compiler.job import Executable, Job, Sizes, debug, debugging
from lamella.core.compiler.segments import Segmented
from lamella.core.graph.graph import is_constant
from lamella.core.graph.rewrites import simplify
from lamella.core.graph.trimming import trimmed
from lamella.core.state import current

KEPT, KEPT_CONSTANT_BYTES = 32, 1 << 20
"""How many executables outlive their users, and the most data that each may hold."""

_built: OrderedDict[Hashable, Executable] = OrderedDict()
_lock = threading.RLock()


def build(job: Job, sizes: Sizes, cause: str) -> Executable:
    """The executable is right for all sizes, and tuned for the magnitude of these."""
    target = host()
    magnitudes = tuple(size.bit_length() // 2 for _, size in sizes)
    key = repr(job), magnitudes, current.device, target, debugging(3), current.ledger
    with _lock:
        if key not in _built:
            start, fired = time.perf_counter(), Counter[str]()
            job = replace(job, graph=trimmed(simplify(job.graph, fired)))
            debug(2, lambda: f"graph, after the rules {dict(fired)}:\n{job.graph}")

            def compiled(part: Job, sizes: Sizes) -> Executable:
                if not all(map(is_native, part.graph.operations)):
                    return Segmented(part, sizes, compiled)
                return CpuExecutable(part, sizes, target) if current.device == "cpu" else CudaExecutable(part, sizes)

            _built[key] = compiled(job, sizes)
            debug(1, lambda: f"compiled {cause} in {time.perf_counter() - start:.3f} s")
        if current.ledger or sum(x.array.nbytes for x in job.graph.nodes if is_constant(x)) > KEPT_CONSTANT_BYTES:
            return _built.pop(key)
        _built.move_to_end(key)
        while len(_built) > KEPT:
            _built.popitem(last=False)
        return _built[key]


if hasattr(os, "register_at_fork"):  # so that no child starts in the middle of another thread's compile
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
