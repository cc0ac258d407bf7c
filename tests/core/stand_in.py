"""A strict stand-in for CuPy and cuBLAS, on which all of the GPU path runs without a GPU.

Its arrays refuse what CuPy's do. It has only the names that lamella needs, each of which has been read against
CuPy's source: do the same before adding one. It says nothing of speed, of races, or of CUDA's own rounding.
"""

import ctypes
import operator
import sys
import threading
import weakref
from contextlib import contextmanager
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import scipy.special
from numpy.lib.stride_tricks import as_strided

from lamella.core.compiler.cuda.schedules import THREADS
from lamella.core.device import array_module
from tests.core import emulation

FUNCTIONS = """absolute arccos arcsin arctan bitwise_and bitwise_or bitwise_xor copysign cos divide equal exp expm1
floor fmod imag invert less less_equal log log1p maximum minimum multiply negative real rint sin sqrt
subtract tanh where arange argsort broadcast_to concatenate cumsum einsum matmul nan_to_num searchsorted sum""".split()
METHODS = "all any argmax argmin astype copy max min prod ravel reshape round sum take transpose".split()
PLAIN = "dtype itemsize nbytes ndim shape size strides item".split()
OPERATORS = "add sub mul truediv and or xor lshift rshift".split()
ADDS_ATOMICALLY = "int32 int64 uint32 uint64 float16 float32 float64".split()


class Machine:
    """The GPU. Tests read and set its fields."""

    def __init__(self):
        self.memory, self.used = 1 << 34, 0
        self.sources, self.products, self.waits, self.copies = [], [], 0, []

    def take(self, values):
        """Counts new memory for as long as it lives."""
        if self.used + values.nbytes > self.memory:
            raise MemoryError(f"Out of memory allocating {values.nbytes:,} bytes.")
        self.used += values.nbytes
        weakref.finalize(values, self._release, values.nbytes)
        return values

    def _release(self, size):
        self.used -= size


class Thread(threading.local):
    """What CUDA keeps for each thread."""

    gpu, stream, recording = 0, 0, None


machine, local = Machine(), Thread()


def _not_recording():
    assert local.recording is None, "Only launches may be made while a stream records."


def _wait():
    _not_recording()
    machine.waits += 1
    machine.copies.clear()


def _inner(x):
    if isinstance(x, np.ndarray) or hasattr(x, "numpy"):
        raise TypeError(f"Unsupported type {type(x)}")
    return x._values if isinstance(x, ndarray) else type(x)(map(_inner, x)) if type(x) in (list, tuple) else x


def _outer(x):
    """No result is ever a NumPy scalar."""
    if isinstance(x, tuple):
        return tuple(map(_outer, x))
    x = np.asarray(x)
    return ndarray(x if x.base is not None else machine.take(x).view())


def _lifted(function):
    def call(*args, **kwargs):
        _not_recording()
        with np.errstate(all="ignore"):
            return _outer(function(*_inner(args), **{name: _inner(x) for name, x in kwargs.items()}))

    return call


def _key(key):
    """NumPy arrays may be indices."""
    return tuple(map(_key, key)) if isinstance(key, tuple) else key._values if isinstance(key, ndarray) else key


class ndarray:
    __array_priority__, __hash__ = 100, None

    def __init__(self, values):
        self._values = values
        self.data = SimpleNamespace(ptr=values.__array_interface__["data"][0], device_id=local.gpu)
        self.flags = SimpleNamespace(c_contiguous=values.flags.c_contiguous)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        return _lifted(getattr(ufunc, method))(*inputs, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        return NotImplemented  # CuPy would take some, but lamella should not count on which

    @property
    def __cuda_array_interface__(self):
        return self._values.__array_interface__

    def __dlpack__(self, *, stream=None, **options):
        if options.get("copy"):
            raise BufferError("Only a copy to the CPU can be asked for.")
        return self._values.__dlpack__(**options)

    def __dlpack_device__(self):
        return 2, self.data.device_id

    def get(self):
        _wait()
        return self._values.copy()

    def set(self, values):
        _not_recording()
        assert isinstance(values, np.ndarray) and (values.dtype, values.shape) == (self.dtype, self.shape)
        self._values[...] = values
        machine.copies.append(values)  # a real one may go on reading them until the next wait

    def __getitem__(self, key):
        key = _key(key if isinstance(key, tuple) else (key,))
        return _outer(self._values[key if any(x is ... for x in key) else (*key, ...)])  # one element is a view too

    def __setitem__(self, key, value):
        self._values[_key(key)] = _inner(value)

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())


def _operator(function, reflected=False):
    def method(self, *others):
        if any(getattr(x, "__array_priority__", 0) > 100 for x in others):
            return NotImplemented
        return _lifted(function)(*((*others, self) if reflected else (self, *others)))

    return method


for name in PLAIN:
    setattr(ndarray, name, property(operator.attrgetter(f"_values.{name}")))
for name in METHODS:
    setattr(ndarray, name, _lifted(getattr(np.ndarray, name)))
for name in "real", "imag":
    put = partial(lambda name, self, value: setattr(self._values, name, _inner(value)), name)
    setattr(ndarray, name, property(_lifted(getattr(np, name)), put))
for name in [*OPERATORS, "lt", "le", "gt", "ge", "eq", "ne", "neg", "invert"]:
    setattr(ndarray, f"__{name}__", _operator(getattr(operator, f"__{name}__")))
for name in OPERATORS:
    setattr(ndarray, f"__r{name}__", _operator(getattr(operator, f"__{name}__"), reflected=True))


def asarray(x):
    if isinstance(x, ndarray):
        return x if x.data.device_id == local.gpu else x.copy()
    _not_recording()
    values = np.array(x)
    if values.dtype.kind not in "biufc" and values.dtype.name != "bfloat16":
        raise ValueError(f"Unsupported dtype {values.dtype}")
    return _outer(values if values.ndim or values else np.zeros_like(values))  # a scalar -0.0 loses its sign


def _floor_divide(a, b):
    return np.floor(a / b) if a.dtype.kind == "f" else a // b


def _mod(a, b):
    return a - np.floor(a / b) * b if a.dtype.kind == "f" else a % b


def _power(a, b):
    return (a ** b.astype(float)).astype(a.dtype) if a.dtype.kind == "i" and (b < 0).any() else a**b


def empty(shape, dtype):
    """Full of NaNs, so that reading it shows."""
    array = _lifted(np.empty)(shape, dtype)
    array._values.reshape(-1).view("uint8")[:] = 255
    return array


def _add_at(array, key, values):
    if array.dtype.name not in ADDS_ATOMICALLY:
        raise TypeError(f"cupy.add.at only supports {ADDS_ATOMICALLY}")
    np.add.at(_inner(array), _key(key), _inner(values).astype(array.dtype))


class RawModule:
    def __init__(self, *, code, options):
        self.code = code

    def compile(self, log_stream=None):
        machine.sources.append(self.code)

    def get_function(self, name):
        _not_recording()
        kernel = emulation.kernels_of(self.code)[name]

        def launch(grid, block, args):
            assert block == (THREADS,) and 0 < grid[0] < 2**31 and all(type(x) is np.int64 for x in args[1:])
            assert args[0].data.device_id == local.gpu
            local.recording.append(partial(run, grid[0], [args[0].data.ptr, *map(int, args[1:])]))

        def run(*args):
            assert loaded(), "After `cupy.clear_memo()`, only a function that is still held keeps its code loaded."
            kernel(*args)

        loaded = weakref.ref(launch)
        return launch


class Device:
    def __init__(self, device=None):
        self.id = local.gpu if device is None else device

    def use(self):
        local.gpu = self.id


class Stream:
    def __init__(self, *, non_blocking):
        self.ptr = id(self)

    def use(self):
        local.stream = self.ptr

    def synchronize(self):
        _wait()

    def __enter__(self):
        self._outer, local.stream = local.stream, self.ptr
        return self

    def __exit__(self, *error):
        local.stream = self._outer

    def begin_capture(self):
        assert local.stream == self.ptr
        local.recording = []

    def end_capture(self):
        nodes, local.recording = local.recording, None
        device = local.gpu

        def launch():
            assert local.gpu == device
            for node in nodes:
                node()

        return SimpleNamespace(launch=launch)


def _current_stream():
    stream = Stream(non_blocking=False)
    stream.ptr = local.stream
    return stream


_handle = SimpleNamespace(stream=None, workspace=None)


def _set_stream(handle, stream_id):
    _handle.stream, _handle.workspace = stream_id, None


def _set_workspace(handle, workspace, workspace_size_in_bytes):
    _handle.workspace = workspace, workspace_size_in_bytes


def _gemm(
    dtype, handle, transa, transb, m, n, k, alpha, a, lda, stride_a, b, ldb, stride_b, beta, c, ldc, stride_c, count
):
    """As BLAS defines it, on matrices that go by columns."""
    size = np.dtype(dtype).itemsize

    def at(address):
        return np.frombuffer((ctypes.c_char * size).from_address(address), dtype)

    def matrices(address, rows, columns, leading, stride, transposed=False):
        rows, columns = (columns, rows) if transposed else (rows, columns)
        assert leading >= max(rows, 1)
        stored = as_strided(at(address), (count, rows, columns), (stride * size, size, leading * size))
        return stored.mT if transposed else stored

    def multiply():
        ctypes.memset(workspace[0], 255, workspace[1])
        with np.errstate(all="ignore"):
            product = matrices(a, m, k, lda, stride_a, transa) @ matrices(b, k, n, ldb, stride_b, transb)
        matrices(c, m, n, ldc, stride_c)[...] = product

    workspace = _handle.workspace
    assert workspace
    assert at(alpha) == 1 and at(beta) == 0
    if local.recording is None:
        return multiply()
    assert _handle.stream == local.stream
    machine.products.append((count, n, m, k))
    local.recording.append(multiply)


def _module(name, **names):
    module = ModuleType(name)
    vars(module).update(names)
    return module


add = _lifted(np.add)
add.at = _add_at
pool = SimpleNamespace(free_bytes=lambda: 0, get_limit=lambda: 0, used_bytes=lambda: machine.used)
runtime = SimpleNamespace(
    getDevice=lambda: local.gpu, getDeviceCount=lambda: 2, memGetInfo=lambda: (machine.memory - machine.used, 0)
)
cupy = _module(
    "cupy",
    **{name: _lifted(getattr(np, name)) for name in [*FUNCTIONS, "zeros"]},
    **{x.__name__: x for x in (ndarray, asarray, empty, RawModule)},
    add=add,
    floor_divide=_lifted(_floor_divide),
    mod=_lifted(_mod),
    power=_lifted(_power),
    from_dlpack=lambda x: ndarray(np.from_dlpack(x)),
    get_default_memory_pool=lambda: pool,
    cuda=SimpleNamespace(runtime=runtime, Device=Device, Stream=Stream, get_current_stream=_current_stream),
    lib=SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=_lifted(as_strided))),
    linalg=SimpleNamespace(eigh=_lifted(np.linalg.eigh)),
)
cublas = _module(
    "nvmath.bindings.cublas",
    Operation=SimpleNamespace(N=0, T=1),
    create=lambda: 1,
    set_stream=_set_stream,
    set_workspace=_set_workspace,
    sgemm_strided_batched=partial(_gemm, "float32"),
    dgemm_strided_batched=partial(_gemm, "float64"),
)
MODULES = cupy, cublas, _module("cupyx.scipy.special", erf=_lifted(scipy.special.erf))


@contextmanager
def installed():
    """Gives the machine, as new but for the memory that is still in use."""
    vars(machine).update(vars(Machine()), used=machine.used)
    vars(local).clear()
    before = {module.__name__: sys.modules.get(module.__name__) for module in MODULES}
    sys.modules.update({module.__name__: module for module in MODULES})
    array_module.cache_clear()
    try:
        yield machine
    finally:
        for name, module in before.items():
            sys.modules.update({name: module}) if module else sys.modules.pop(name)
        array_module.cache_clear()
