"""Compiled functions: when to trace, which sizes stay symbolic, and when to run eagerly instead."""

import os
import threading
import traceback
import warnings
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import optree

from lamella.core import tree
from lamella.core.compiler.job import Sizes, joined, one_step
from lamella.core.compiler.program import Call, Program, eager_step, impurity
from lamella.core.compiler.watch import Watch, is_engine
from lamella.core.convert import as_array
from lamella.core.device import Array, contiguous, is_array
from lamella.core.dims import Size, symbol
from lamella.core.dtypes import NAMES, standardize_dtype
from lamella.core.errors import EagerWarning, NeedsSize, NeedsValue, ShapeError, Untraceable
from lamella.core.state import current
from lamella.core.tensor import Spec, Tensor
from lamella.core.variable import Variable, reading, transaction

Ready: TypeAlias = tuple[Program, Sizes] | None
"""A program and the sizes to run it with, or None to run eagerly."""

MAX_PROGRAMS = 32
MAX_SHAPES = 1024


def never_compiles() -> bool:
    return os.environ.get("LAMELLA_EAGER", "0") not in ("", "0")


@dataclass(eq=False)
class _Constant:
    """An argument that is not an array. Plain values count by how they are written, and objects by identity."""

    position: int
    value: Any

    def __hash__(self) -> int:
        return hash(self.identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and self.identity == other.identity

    @property
    def identity(self) -> Hashable:
        return self.position, repr(self.value) if isinstance(self.value, int | float | str) else id(self.value)


@dataclass
class _Family:
    """Calls that differ only in sizes. An axis is named by (argument, axis)."""

    first: list[tuple[int, ...]]
    varying: set[tuple[int, int]] = field(default_factory=set)
    fixed: set[tuple[int, int]] = field(default_factory=set)


class Function:
    """A function of nested arrays, traced on its first call and compiled.

    Args:
        batched: How many of the first arguments have the batch as axis 0 of each of their arrays.
        varying: Axes whose size is expected to change. Any other becomes symbolic once it does.
        eager: Never compile.
    """

    _program = Program

    def __init__(
        self, function: Callable[..., Any], batched: int = 0, varying: Collection[int] = (), eager: bool = False
    ) -> None:
        self.function, self.batched, self.varying = function, batched, varying
        self.name = getattr(function, "__name__", "function")
        self.eager = eager or never_compiles()
        self._families: dict[tuple[Any, ...], _Family] = {}
        self._programs: dict[Hashable, Program] = {}
        self._fresh: set[Hashable] = set()
        self._ready: dict[Hashable, Ready] = {}
        self._watch: Watch | None = None
        self._warned = False
        self._lock = threading.RLock()

    def recheck(self, thoroughly: bool) -> None:
        """Traces again before the next run if users' code reads unwatched data or, `thoroughly`, runs at all."""
        if self._watch and (self._watch.sees_user_code if thoroughly else self._watch.misses_data):
            self._watch = None

    def steps(self, count: int, *args: Any) -> Any:
        """Runs on `count` equal parts of the batched arguments in turn. Gives arrays, stacked over the steps."""
        structure, stacks = self.flat_steps(count, args)
        return structure.unflatten(stacks)

    def flat_steps(self, count: int, args: tuple[Any, ...]) -> tuple[optree.PyTreeSpec, list[Array]]:
        ready, call, arrays, streamed = self._bind(count, args)
        if ready is None:
            return self._eagerly(call, arrays, streamed, count)
        program, sizes = ready
        return program.structure, program.run(arrays, sizes, count, call)

    def _eagerly(
        self, call: Call, arrays: list[Array], streamed: int, count: int
    ) -> tuple[optree.PyTreeSpec, list[Array]]:
        results = []
        for step in range(count):
            given = one_step(arrays, streamed, step, count)
            try:
                with transaction():
                    values, structure = eager_step(call, given)
                    results.append([value[None] for value in values])
            except Exception as error:
                error.steps_done = step  # type: ignore[attr-defined]
                raise
        return structure, joined(results)

    def rehearse(self, count: int, *args: Any) -> Any:
        """Like `steps`, but no variable changes. Gives None, and runs nothing, if it would run eagerly."""
        ready, call, arrays, _ = self._bind(count, args)
        return ready and ready[0].structure.unflatten(ready[0].run(arrays, ready[1], count, call, commit=False))

    def _bind(self, count: int, args: tuple[Any, ...]) -> tuple[Ready, Call, list[Array], int]:
        """The program for the arguments; the function as one of their arrays; those; and how many are batched."""
        leaves, structure = tree.take_apart(args)
        streamed = sum(structure.child(index).num_leaves for index in range(self.batched))
        arrays, constants = [], []
        for position, leaf in enumerate(leaves):
            if type(leaf) is np.ndarray and leaf.dtype in NAMES:
                arrays.append(contiguous(leaf))
            elif isinstance(leaf, Tensor | np.generic) or is_array(leaf):
                arrays.append(contiguous(leaf.array if isinstance(leaf, Tensor) else as_array(leaf)))
            else:
                constants.append(_Constant(position, leaf))
        shapes = [(len(x) // count, *x.shape[1:]) if i < streamed else x.shape for i, x in enumerate(arrays)]
        kind = structure, current.device, reading.dtype, *constants, *[(x.dtype, x.ndim) for x in arrays]

        def call(tensors: list[Tensor]) -> Any:
            given, fixed = iter(tensors), {constant.position: constant.value for constant in constants}
            return self.function(
                *structure.unflatten(fixed[i] if i in fixed else next(given) for i in range(len(leaves)))
            )

        key, watch = (kind, *shapes), self._watch
        if self.eager:
            ready = None
        elif not watch or watch.changed() or not (ready := self._ready.get(key)):
            with self._lock:
                ready = self._prepare(key, call, arrays, shapes, streamed)
        return ready, call, arrays, streamed

    def _prepare(self, key: Any, call: Call, arrays: list[Array], shapes: list[Any], streamed: int) -> Ready:
        stale = not self._watch or self._watch.changed()
        if len(self._families) > MAX_PROGRAMS:
            self._families, stale = {}, True
        if stale or len(self._ready) > MAX_SHAPES:
            self._ready, self._fresh = {}, set()
        if key in self._ready:
            return self._ready[key]
        if len({shape[0] for shape in shapes[:streamed]}) > 1:
            raise ShapeError(f"{self.name} got batches of shapes {shapes[:streamed]}, but expected equally many rows.")
        family = self._families.setdefault(key[0], _Family(shapes))
        dtypes = [standardize_dtype(x.dtype) for x in arrays]
        try:
            ready = self._program_for(key[0], family, call, shapes, dtypes, streamed)
        except NeedsValue as error:
            ready = None
            if not self._warned:
                self._warned = True
                warnings.warn(
                    f"{self.name} runs eagerly, which is much slower: {_reason(error)}.", EagerWarning, stacklevel=2
                )
        self._watch, self._ready[key] = self._new_watch(), ready
        return ready

    def _new_watch(self) -> Watch:
        return Watch(self.function, [x.value for kind in self._families for x in kind if isinstance(x, _Constant)])

    def _program_for(
        self, kind: Hashable, family: _Family, call: Call, shapes: list[Any], dtypes: list[str], streamed: int
    ) -> tuple[Program, Sizes]:
        """Traces with as many symbolic sizes as the function allows."""
        fixed = set(family.fixed)
        while True:
            names, sizes = self._symbols(family, fixed, shapes, streamed)
            specs = [
                Spec(
                    tuple(symbol(names[i, axis]) if (i, axis) in names else size for axis, size in enumerate(shape)),
                    dtype,
                )
                for i, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True))
            ]
            try:
                program = self._traced((kind, *specs), lambda: self._program(call, specs, streamed))  # noqa: B023
            except Exception as error:  # with plain sizes it may work, and otherwise its message is clearer
                if not names:
                    raise
                wanted = error.symbols if isinstance(error, NeedsSize) else ()
                family.fixed |= (axes := {axis for axis, name in names.items() if name in wanted})
                fixed |= axes or set(names)
                continue
            if program.job.admits(dict(sizes)):
                program.compile(
                    sizes, f"{self.name} for {', '.join(f'{dtype}{list(shape)}' for shape, dtype in specs)}"
                )
                return program, sizes
            fixed |= set(names)

    def _symbols(
        self, family: _Family, fixed: set[tuple[int, int]], shapes: list[Any], streamed: int
    ) -> tuple[dict[tuple[int, int], str], Sizes]:
        """The symbol of each symbolic axis, and their values. Equal sizes share one; 0 and 1 are never symbolic."""
        names: dict[tuple[int, int], str] = {}
        by_size: dict[Size, str] = {}
        for i, shape in enumerate(shapes):
            for axis, size in enumerate(shape):
                if size != family.first[i][axis] or axis in self.varying:
                    family.varying.add((i, axis))
                if size > 1 and (i, axis) not in fixed:
                    if i < streamed and axis == 0:
                        names[i, axis] = "batch"
                    elif (i, axis) in family.varying:
                        names[i, axis] = by_size.setdefault(size, f"n{len(by_size)}")
        return names, tuple({name: shapes[i][axis] for (i, axis), name in names.items()}.items())

    def _traced(self, key: Hashable, trace: Callable[[], Program]) -> Program:
        """The program for these specs. If a new trace equals the last one, its code and memory are kept."""
        if key in self._fresh and key in self._programs:
            return self._programs[key]
        made, program, old = Variable.made, trace(), self._programs.pop(key, None)
        if Variable.made != made:  # it built something, and may take another path from now on
            program = trace()
        if old and program.same_as(old):
            old.job, program = program.job, old  # the new checks name today's layers
        elif self._new_watch().sees_user_code and (reason := impurity(program, trace)):
            raise Untraceable(reason)
        self._programs[key] = program
        self._fresh.add(key)
        if len(self._programs) > MAX_PROGRAMS:
            del self._programs[next(iter(self._programs))]
            self._ready = {}
        return program


def _reason(error: NeedsValue) -> str:
    if isinstance(error, Untraceable):
        return str(error)
    frames = [
        (f, line) for f, line in traceback.walk_tb(error.__traceback__) if not is_engine(f.f_globals.get("__name__"))
    ]
    where = f"{frames[-1][0].f_code.co_filename}:{frames[-1][1]}" if frames else "it"
    return f"{where} needs a tensor's value, as `if`, `float()` and `.numpy()` do. Use `ops`, such as `ops.where`"
