"""Data-parallel training on MPI: the ranks of a job divide each batch, and get the results of one process."""

import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from functools import cache
from importlib import import_module

import numpy as np

from lamella.core.device import array_module
from lamella.core.errors import require
from lamella.core.random import _global
from lamella.core.ranks import from_first, world
from lamella.core.state import current


class DataParallel:
    """All the processes that `mpiexec` started, or this one alone. Each must run the same script on the same data.

    Attributes:
        rank: This process's number, from 0.
        num_processes: How many there are.
    """

    def __init__(self) -> None:
        initialize()
        self.rank, self.num_processes = world().rank, world().size

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Sets this distribution for the length of a block."""
        before = distribution()
        set_distribution(self)
        try:
            yield
        finally:
            set_distribution(before)

    def __repr__(self) -> str:
        return f"<DataParallel rank={self.rank}, num_processes={self.num_processes}>"


_chosen: DataParallel | None = None
_silence = ExitStack()


def distribution() -> DataParallel | None:
    """What was given to `set_distribution`."""
    return _chosen


def set_distribution(value: DataParallel | None) -> None:
    """Makes this thread's `fit`, `evaluate`, `predict` and `save` joint work of all ranks, or with None its own again.

    Every rank takes over the global random generators of rank 0, and only rank 0 keeps its standard output.
    """
    global _chosen
    require(isinstance(value, DataParallel | None), "set_distribution", "value", value, "a `DataParallel` or None")
    _chosen, current.world = value, world() if value and value.num_processes > 1 else None
    _silence.close()
    if value:
        own = random.getstate(), np.random.get_state(), _global.state.numpy()
        python_state, numpy_state, state = from_first("setting the distribution", own)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        _global.state.assign(state)
    if value and value.rank:
        _silence.enter_context(redirect_stdout(_silence.enter_context(open(os.devnull, "w", encoding="utf-8"))))  # noqa: SIM115


def list_devices(device_type: str | None = None) -> list[str]:
    """This host's devices of type "cpu" or "gpu". By default its GPUs, if it has any."""
    kind = device_type and device_type.lower()
    require(kind in (None, "cpu", "gpu"), "list_devices", "device_type", device_type, "'cpu', 'gpu' or None")
    gpus = []
    with suppress(RuntimeError):
        gpus = [f"gpu:{index}" for index in range(array_module("gpu").cuda.runtime.getDeviceCount())]
    return gpus if kind == "gpu" or (gpus and not kind) else ["cpu:0"]


@cache
def initialize() -> None:
    """Joins the job, and gives this rank its share of the host's cores and one of its GPUs. `DataParallel` calls it."""
    from lamella.core.compiler.cpu.target import host  # LLVM loads only when it is needed

    if world().size == 1:
        return
    neighbours = world().comm.Split_type(world().mpi.COMM_TYPE_SHARED)
    cores = os.sched_getaffinity(0) if sys.platform == "linux" else {0}
    rivals = sum(bool(cores & other) for other in neighbours.allgather(cores))  # the launcher may have bound each
    if not os.environ.get("LAMELLA_THREADS"):
        os.environ["LAMELLA_THREADS"] = str(max(host().threads // rivals, 1))
    import_module("threadpoolctl").threadpool_limits(host().threads)
    if gpus := list_devices("gpu"):
        array_module("gpu").cuda.Device(neighbours.rank % len(gpus)).use()
