"""Where arrays live: NumPy on the CPU, CuPy on a GPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

from lamella.core.errors import unknown
from lamella.core.state import current, using

Array: TypeAlias = Any
"""A NumPy or CuPy array."""

ArrayModule: TypeAlias = Any
"""`numpy` or `cupy`."""

CACHE_LINE = 64
PAGE = 4096
"""A processor reads ahead within a page of so many bytes, even into what another core is writing."""

DLPACK_CUDA = 2

MOST_PINNED = 64 << 20
"""CuPy keeps each pinned buffer for later, so none is made for a copy of more bytes than this."""


@cache
def array_module(name: str) -> ArrayModule:
    if name == "cpu":
        return np
    if name != "gpu":
        raise ValueError(unknown("device", name, ["cpu", "gpu"]))
    try:
        cupy = import_module("cupy")
        cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            f"A GPU was asked for, but CuPy cannot reach one: {error}\n"
            "Install lamella with the extra [cuda12] or [cuda13], or use the device 'cpu'."
        ) from error
    return cupy


def device(name: str) -> AbstractContextManager[None]:
    """Runs the block on `"cpu"` or `"gpu"`. Weights move to the device that uses them."""
    name = name.lower().removesuffix(":0")
    array_module(name)
    return using(device=name)


def follower() -> Callable[[], None]:
    """A function that puts a new thread on this one's device, GPU and stream."""
    name, choices = current.device, []
    if name != "cpu":
        cuda = array_module(name).cuda
        choices = [cuda.Device(), cuda.get_current_stream()]

    def follow() -> None:
        current.device = name
        for choice in choices:
            choice.use()

    return follow


def backend() -> str:
    """Always "lamella", where Keras names the framework under it."""
    return "lamella"


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or hasattr(value, "__cuda_array_interface__")


def to_host(array: Array) -> Array:
    """A GPU's array as one of NumPy, and anything else as it is."""
    return array if isinstance(array, np.ndarray) or not is_array(array) else array.get()


def to_device(array: Array) -> Array:
    """The array on the current device, copied only if it is elsewhere."""
    if current.device == "cpu":
        return to_host(array)
    cupy = array_module(current.device)
    if isinstance(array, np.ndarray | np.generic) and not array.ndim:
        return cupy.asarray(array.reshape(1))[0]  # CuPy would fill in a scalar, and take -0.0 for 0
    if not isinstance(array, np.ndarray) or array.nbytes <= MOST_PINNED:
        return cupy.asarray(array)  # from the host, it goes through a pinned buffer, with no wait
    (copy := cupy.empty(array.shape, array.dtype)).set(array)
    cupy.cuda.get_current_stream().synchronize()  # if its owner pinned the array, it is still being read
    return copy


def from_dlpack(foreign: Any) -> Array:
    """Another library's array as one of NumPy or CuPy, on the same memory."""
    return array_module("gpu" if foreign.__dlpack_device__()[0] == DLPACK_CUDA else "cpu").from_dlpack(foreign)


def free_gpu_bytes() -> int:
    """With what CuPy's pool holds unused, and within the pool's limit if it has one."""
    cupy = array_module("gpu")
    pool = cupy.get_default_memory_pool()
    free = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
    return int(min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free)


def contiguous(array: Array) -> Array:
    """The array on the current device, with its elements in order and aligned."""
    array = to_device(array)
    return array if array.flags.c_contiguous and getattr(array.flags, "aligned", True) else array.copy()


def allocate(shape: tuple[int, ...], dtype: str) -> Array:
    """Uninitialized memory on the current device that starts on a cache line."""
    if current.device != "cpu":
        return array_module(current.device).empty(shape, dtype)
    size = np.dtype(dtype).itemsize * int(np.prod(shape))
    raw = np.empty(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, offset=-raw.ctypes.data % CACHE_LINE)
