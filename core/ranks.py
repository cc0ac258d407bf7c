"""The processes of an MPI job, and all that they say to each other. Without a distribution there is one, and no MPI."""

import atexit
import functools
import os
import pickle
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

import numpy as np

from lamella.core.device import Array
from lamella.core.extras import optional
from lamella.core.state import current, using

P = ParamSpec("P")
T = TypeVar("T")

_NOTE = struct.Struct("40s4d")
"""What a rank is about to do, and some numbers. All have one size, so ranks that disagree still hear each other."""
_ENDING = "ending"
PIECE = 1 << 28
"""The most elements in a message. MPI counts them in 32 bits."""


def _pieces(array: Array) -> list[Array]:
    return np.split(array.reshape(-1), range(PIECE, array.size, PIECE))


class World:
    """All ranks of the job. Once it exists, an uncaught exception on any of them ends them all."""

    def __init__(self) -> None:
        self.mpi = optional("mpi4py.MPI", "mpi")
        self.comm = self.mpi.COMM_WORLD.Dup()  # the script may have messages of its own
        self.rank: int = self.comm.rank
        self.size: int = self.comm.size
        if self.size > 1:
            self._report, sys.excepthook = sys.excepthook, lambda kind, error, trace: self.fail(error)
            atexit.register(self._leave)
            os.register_at_fork(after_in_child=self._disown)

    def _disown(self) -> None:
        """A forked worker is no rank, and must not speak for its parent."""
        current.world, sys.excepthook = None, self._report
        atexit.unregister(self._leave)

    def fail(self, error: BaseException) -> None:
        """Shows the error and ends the job."""
        try:
            time.sleep(bool(self.rank))  # if rank 0 has it too, it is shown only once
            error.add_note(f"This was on rank {self.rank} of {self.size}.")
            self._report(type(error), error, error.__traceback__)
            sys.stderr.flush()
            sys.stdout.flush()
            time.sleep(0.2)  # for mpiexec to pass the text on
        finally:
            self.mpi.COMM_WORLD.Abort(1)

    @contextmanager
    def committed(self) -> Iterator[None]:
        """For a block that the others count on. If an error or Ctrl-C cut it short, later messages would cross."""
        try:
            yield
        except BaseException as error:
            self.fail(error)
            raise

    def _send(self, collective: Callable[..., Any], *buffers: Any) -> None:
        with self.committed():
            request = collective(*buffers)
            while not request.Test():  # MPI's own wait spins, and would starve a rank that shares the core
                os.sched_yield()

    def _leave(self) -> None:
        """Keeps answering, so that no rank waits for one that has gone."""
        while not self.mpi.Is_finalized() and set(self._swap(_ENDING)[0]) != {_ENDING}:
            pass

    def _swap(self, doing: str, *numbers: float) -> tuple[list[str], list[tuple[float, ...]]]:
        heard = bytearray(_NOTE.size * self.size)
        self._send(self.comm.Iallgather, _NOTE.pack(doing.encode(), *numbers, *[0] * (4 - len(numbers))), heard)
        topics, *columns = zip(*_NOTE.iter_unpack(heard), strict=True)
        return [topic.rstrip(b"\0").decode() for topic in topics], columns[: len(numbers)]

    def meet(self, doing: str, *numbers: float) -> list[tuple[float, ...]]:
        """Waits for the others, which must be `doing` the same. Gives each number as every rank has it.

        Only a save may be rank 0's alone. It gets no numbers then, and the others wait for its next call.
        """
        topics, columns = self._swap(doing, *numbers)
        while topics[0].startswith("saving") and topics.count(topics[0]) == 1:
            if not self.rank:
                return []
            topics, columns = self._swap(doing, *numbers)
        for rank, topic in enumerate(topics):
            if topic != topics[0]:
                raise RuntimeError(
                    f"Rank 0 is {topics[0]} while rank {rank} is {topic}, but all ranks must make the same calls.\n"
                    "Call `fit`, `evaluate` and `predict` on every rank, with equally many batches. One rank alone "
                    "can call `model(x)`, or anything after `set_distribution(None)`."
                )
        return columns

    def add_up(self, array: Array) -> Array:
        total = np.empty(array.shape, array.dtype)
        for part, into in zip(_pieces(np.ascontiguousarray(array)), _pieces(total), strict=True):
            self._send(self.comm.Iallreduce, part, into)
        return total

    def overwrite(self, array: Array) -> None:
        """Gives a contiguous array the contents that it has on rank 0."""
        for part in _pieces(array.reshape(-1).view("uint8")):
            self._send(self.comm.Ibcast, part)


world = functools.cache(World)


def is_first() -> bool:
    return not (current.world and current.world.rank)


def highest(doing: str, number: float = 0) -> float:
    """Of the number on all ranks, which wait here for each other."""
    return max(current.world.meet(doing, number)[0]) if current.world else number


def from_first(doing: str, value: T) -> T:
    """The value that rank 0 has."""
    if not current.world:
        return value
    text = pickle.dumps(value) if is_first() else b""
    heard = bytearray(text.ljust(int(highest(doing, len(text)))))
    current.world.overwrite(np.frombuffer(heard, "uint8"))
    return value if is_first() else pickle.loads(heard)


def on_first(doing: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Makes rank 0 alone run a function, such as one that writes a file. The others wait for its result or error."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> T:
            if not (current.world and current.world.meet(doing, 0)):  # another rank may still be reading the old file
                with using(world=None):
                    return function(*args, **kwargs)
            outcome: tuple[Any, Exception | None] = None, None
            if is_first():
                try:
                    with using(world=None):
                        outcome = function(*args, **kwargs), None
                except Exception as error:
                    outcome = None, error
            result, failure = from_first(doing, outcome)
            if failure:
                raise failure
            return result  # type: ignore[no-any-return]

        return run

    return decorate
