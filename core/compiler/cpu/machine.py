"""From LLVM text to code that can be called, by way of the cache on disk."""

import ctypes
import hashlib
import os
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from lamella.core.compiler.cpu.target import Target

CACHE_FILES = 2000
"""Past this many files in the cache, the older half is removed."""

MOST_THREADS = 4
"""They compile about as fast as one thread writes the text."""


def _target_machine(target: Target) -> Any:
    machine = llvm.Target.from_triple(target.triple)
    return machine.create_target_machine(cpu=target.cpu, features=target.features, opt=2, jit=True)


def compile_object(text: str, target: Target) -> bytes:
    machine, context = _target_machine(target), llvm.create_context()
    module = llvm.parse_assembly(text, context)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # The text is already vectorized and unrolled. It needs only its accumulators in registers.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))
    with module:
        return _emitted(machine, module)


def _emitted(machine: Any, module: Any) -> bytes:
    """`emit_object`, outside llvmlite's one lock. LLVM needs none for a machine and a context that are not shared."""
    name = "LLVMPY_TargetMachineEmitToMemory"
    locked = getattr(ffi.lib, name)
    emit = ctypes.CFUNCTYPE(locked.restype, *locked.argtypes)((name, ffi.lib))
    with ffi.OutputString() as error:
        if not (buffer := emit(machine, module, True, error)):
            raise RuntimeError(str(error))
    code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def cache_folder() -> Path:
    if chosen := os.environ.get("LAMELLA_CACHE"):
        return Path(chosen)
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(
        os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser(usual), "lamella"
    )


def cached_object(text: str, target: Target) -> bytes:
    """A damaged or unwritable cache only costs time: each file begins with a hash of its key and its code."""
    key = hashlib.sha256(
        repr((text, target.triple, target.cpu, target.features, llvm.llvm_version_info)).encode()
    ).digest()
    path = cache_folder() / f"{key.hex()}.code"
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(key + stored[32:]).digest():
            return stored[32:]
    code = compile_object(text, target)
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".code", delete=False) as file:
            file.write(hashlib.sha256(key + code).digest() + code)
        os.replace(file.name, path)
        if len(files := list(path.parent.glob("*.code"))) > CACHE_FILES:
            for old in sorted(files, key=os.path.getmtime)[: CACHE_FILES // 2]:
                old.unlink()
    return code


class MachineCode:
    """A loaded module. Its functions are valid for as long as it lives."""

    def __init__(self, parts: Iterable[str], target: Target) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(target))
        jobs: list[tuple[str, Future[bytes] | None]] = []
        with ThreadPoolExecutor(min(target.threads, MOST_THREADS), "lamella-llvm") as background:
            for text in parts:
                jobs.append((text, None))
                with suppress(RuntimeError):  # once the main thread has ended, a pool takes no more work
                    jobs[-1] = text, background.submit(cached_object, text, target)
        for text, job in jobs:
            code = job.result() if job else cached_object(text, target)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))

    def function(self, name: str, result: Any, *parameters: Any) -> Any:
        """A callable that lets other Python threads run meanwhile."""
        return ctypes.CFUNCTYPE(result, *parameters)(self.address(name))
