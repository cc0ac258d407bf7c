"""The processor that code is generated for, and the threads that it may use."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from lamella.core.dtypes import ITEMSIZE
from lamella.core.errors import require


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bits: int
    registers: int
    threads: int

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def lanes(self, dtype: str) -> int:
        """Elements in a vector. Narrow types go with the 32-bit ones beside them."""
        return self.vector_bits // (8 * max(ITEMSIZE[dtype], 4))


@cache
def _processor() -> tuple[str, str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def host() -> Target:
    """This machine, as `LAMELLA_THREADS` and `LAMELLA_VECTOR_BITS` narrow it."""
    triple, cpu, features = _processor()
    has = set(features.split(","))
    widest = 512 if "+avx512f" in has else 256 if "+avx2" in has else 128
    bits, threads = _setting("LAMELLA_VECTOR_BITS", widest), _setting("LAMELLA_THREADS", _cores())
    require(bits in (128, 256, 512), "lamella", "LAMELLA_VECTOR_BITS", bits, "128, 256 or 512")
    registers = 16 if triple.startswith("x86_64") and widest < 512 else 32
    return Target(triple, cpu, features, bits, registers, threads)


def _setting(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    require(text.isdecimal() and 0 < int(text) <= 1024, "lamella", name, text, "a whole number from 1 to 1024")
    return int(text)


def _cores() -> int:
    """The cores that this process may use, by its affinity mask and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores
