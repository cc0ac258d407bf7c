"""Compiled functions that all ranks call with the same arguments, and whose batch they divide.

Every rank holds all variables and ends each step with the same values. So a step that cannot be divided, or that
fails a check, is simply taken whole by each.
"""

import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import compress
from typing import Any

import numpy as np

from lamella.core.compiler.function import Function
from lamella.core.compiler.job import Executable, Frame, Job, Sizes
from lamella.core.compiler.program import Call, Program
from lamella.core.device import Array, to_device, to_host
from lamella.core.graph.sharding import over_all_rows, sharded
from lamella.core.ranks import from_first, world
from lamella.core.variable import Variable


@lru_cache(1024)
def _probes(size: int) -> Array:
    return np.arange(min(size, 256)) * 2_654_435_761 % max(size, 1)


def _fingerprint(arrays: Sequence[Array]) -> int:
    """From the shapes, and the values at some scattered positions."""
    samples = [to_host(x.reshape(-1)[_probes(x.size)]) for x in arrays]
    return zlib.crc32(b"".join([repr([x.shape for x in arrays]).encode(), *samples]))


def _equalize(variables: Sequence[Variable]) -> None:
    """Gives them the values that they have on rank 0."""
    for variable in variables:
        storage = variable.storage(writable=world().rank > 0)
        world().overwrite(values := to_host(storage))
        if values is not storage:
            storage[...] = to_device(values)


def _share(sizes: Sizes, rank: int) -> Sizes:
    rows = dict(sizes)["batch"]
    first, end = (rows * index // world().size for index in (rank, rank + 1))
    return tuple((dict(sizes) | {"batch": end - first, "all_rows": rows, "first_row": first, "rank": rank}).items())


class _Divided:
    """A job compiled for one rank's share of the rows and, once there are fewer rows than ranks, for all."""

    def __init__(self, job: Job, sizes: Sizes, build: Callable[[Job, Sizes], Executable]) -> None:
        graph = sharded(job.graph, world().size, dict(sizes))
        own = replace(job, graph=graph, assumptions=over_all_rows(tuple(job.assumptions)))
        self.part = cache(partial(build, own, _share(sizes, world().size - 1)))  # the same code on every rank
        self.whole = cache(partial(build, job, sizes))

    def frame(self) -> Frame:
        part, whole = cache(lambda: self.part().frame()), cache(lambda: self.whole().frame())

        def run(
            arguments: list[Array], state: Sequence[Array], sizes: Sizes, steps: int, commit: bool
        ) -> tuple[int, list[Array]]:
            if dict(sizes)["batch"] < world().size:
                return whole()(arguments, state, sizes, steps, commit)
            with world().committed():
                return part()(arguments, state, _share(sizes, world().rank), steps, commit)

        return run


class _SharedProgram(Program):
    """`left` is each variable's storage after the last run. Whatever assigns a variable gives it another."""

    left: Sequence[Array] = ()
    fingerprint = 0

    def _build(self, job: Job, sizes: Sizes, cause: str) -> Executable:
        self.fingerprint, build = zlib.crc32(repr(job).encode()), partial(super()._build, cause=cause)
        if "batch" in dict(sizes):
            return _Divided(job, sizes, build)
        if any(isinstance(rows := x.shape[0], int) and rows > 1 for x in job.graph.inputs[: job.streamed]):
            warnings.warn(
                f"Every rank takes the whole batch in {cause.rpartition(' for ')[0]}, so more ranks are no faster. It "
                "needs a fixed number of rows, as the Kalman filter, stateful layers and `len(x)` do.",
                stacklevel=1,
            )
        return build(job, sizes)

    def run(self, arguments: list[Array], sizes: Sizes, steps: int, function: Call, commit: bool = True) -> list[Array]:
        variables = [variable for variable, _ in self.variables]
        state = [x.storage() for x in variables]
        assigned = [not self.left or x is not self.left[i] for i, x in enumerate(state)]
        contents, changes = _meet(self.fingerprint + steps, arguments, _fingerprint(state), any(assigned))
        if len(set(contents)) > 1:  # loading a file writes in place, and other processors may round otherwise
            _equalize(variables)
        elif any(changes):
            _equalize(list(compress(variables, world().add_up(np.array(assigned, "int32")))))
        results = super().run(arguments, sizes, steps, function, commit)
        self.left = [x.storage() for x in variables]
        return results


def _meet(step: int, arguments: Sequence[Array], *others: float) -> list[tuple[float, ...]]:
    """Makes sure that the ranks are about to do the same. Gives the `others` as each has them."""
    steps, data, *rest = world().meet("running a model", step, _fingerprint(arguments), *others)
    for found, what, fix in [
        (data, "data", "Give every rank all the data: it takes its own share. Seed whatever makes or shuffles it"),
        (steps, "model or step", "Build and change the model alike on every rank, and seed its random constants"),
    ]:
        if odd := [rank for rank, x in enumerate(found) if x != found[0]]:
            raise RuntimeError(f"Rank {odd[0]} got other {what} than rank 0, but expected the same.\n{fix}.")
    return rest


class SharedFunction(Function):
    """`variables` gives those that the function may assign, for when it runs eagerly and no trace tells."""

    _program = _SharedProgram

    def __init__(self, variables: Callable[[], Sequence[Variable]], *args: Any) -> None:
        super().__init__(*args)
        self.variables = variables

    def recheck(self, thoroughly: bool) -> None:
        """Every variable counts as assigned, since samples may miss what one rank has since written in place."""
        super().recheck(thoroughly)
        for program in self._programs.values():
            vars(program)["left"] = ()

    def _eagerly(self, call: Call, arrays: list[Array], streamed: int, count: int) -> Any:
        """Such code may depend on anything in its process, so what rank 0 found is what counts."""
        _meet(count, arrays)
        structure, stacks = super()._eagerly(call, arrays, streamed, count)
        stacks, variables = from_first("running a model", list(map(to_host, stacks))), self.variables()
        _meet(zlib.crc32(repr([(x.shape, x.dtype) for x in variables]).encode()), ())
        _equalize(variables)
        return structure, list(map(to_device, stacks))
