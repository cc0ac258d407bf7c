"""One trace of a function, tied to the variables that it reads and assigns."""

import random
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, TypeAlias

import numpy as np
import optree

from lamella.core import tree
from lamella.core.compiler.job import Executable, Frame, Job, Sizes, joined, one_step
from lamella.core.compiler.watch import is_engine
from lamella.core.convert import as_tensor
from lamella.core.device import Array, to_device
from lamella.core.errors import NeedsRoom, NeedsSize, Untraceable
from lamella.core.graph.graph import Graph
from lamella.core.graph.looping import FIRST_ROOM
from lamella.core.graph.scan import Scan
from lamella.core.graph.trace import Trace
from lamella.core.state import Edits, using
from lamella.core.tensor import Spec, Tensor
from lamella.core.variable import transaction

Call: TypeAlias = Callable[[list[Tensor]], Any]

TYPICAL_SIZE = 64
"""A size that varies, other than the batch, is tuned for as if it were at least this."""


class Program:
    """Traces `function`, which takes a list of tensors, on placeholders of `specs`."""

    def __init__(self, function: Call, specs: Sequence[Spec], streamed: int) -> None:
        trace, arguments = Trace(), [Tensor(*spec) for spec in specs]
        try:
            with using(trace=trace, tapes=0):
                leaves, self.structure = tree.take_apart(function(arguments))
                results = [as_tensor(leaf) for leaf in leaves]
        except NeedsSize as error:
            if error.symbols & set(trace.counts.values()):
                raise Untraceable("it needs the value of a size that depends on data") from error
            raise
        finally:
            Edits.traces += 1
        for variable in trace.assigned:
            trace.first_value(variable)
        self.variables = [(variable, variable in trace.assigned) for variable in trace.initial]
        position = {variable: len(arguments) + index for index, variable in enumerate(trace.initial)}
        graph = Graph(arguments + list(trace.initial.values()), results + list(trace.assigned.values()), trace.checks)
        if not _is_closed(graph):
            raise Untraceable(
                "it uses a value from inside a loop outside it, perhaps in a gradient rule; pass it as an argument"
            )
        updated = tuple(position[variable] for variable in trace.assigned)
        self.job = Job(graph, len(arguments), streamed, updated, sorted(trace.assumptions, key=repr))
        self._room = {name: FIRST_ROOM for name in trace.counts.values() if name.startswith("room")}
        self._tuned_for: dict[str, int] | None = None
        self._idle: list[Frame] = []

    def same_as(self, other: "Program") -> bool:
        def identity(program: Program) -> tuple[Any, ...]:
            return repr(program.job), program.structure, [id(v) for v, _ in program.variables]

        return identity(self) == identity(other)

    def compile(self, sizes: Sizes, cause: str) -> None:
        """Does nothing if there is code already, unless it was tuned for far smaller sizes."""
        tuned = self._tuned_for or {}
        likely = {
            name: size if name == "batch" else max(size, TYPICAL_SIZE) for name, size in (*sizes, *self._room.items())
        }
        if self._tuned_for is None or any(
            n > (4 if name == "batch" else 16) * tuned[name] for name, n in likely.items()
        ):
            self._executable, self._idle = self._build(self.job, tuple(likely.items()), cause), []
            self._tuned_for = {name: max(size, tuned.get(name, 0)) for name, size in likely.items()}

    def _build(self, job: Job, sizes: Sizes, cause: str) -> Executable:
        from lamella.core.compiler.build import build  # LLVM loads with the first compile

        return build(job, sizes, cause)

    def run(self, arguments: list[Array], sizes: Sizes, steps: int, function: Call, commit: bool = True) -> list[Array]:
        """Each result, stacked over the steps. `function` is called only for a step that the trace does not cover."""
        idle = self._idle
        try:
            frame = idle.pop()
        except IndexError:
            frame = self._executable.frame()
        state = [variable.storage(written and commit) for variable, written in self.variables]
        passed, stacks = frame(arguments, state, (*sizes, *self._room.items()), steps, commit)
        idle.append(frame)
        if passed == steps:
            return stacks

        parts = [[stack[:passed] for stack in stacks]] if passed else []
        try:
            given = one_step(arguments, self.job.streamed, passed, steps)
            with transaction(undo=lambda error: error or not commit):
                results = self._evaluated(given, dict(sizes) | self._room, function)
            if results is not None:
                parts.append([result[None] for result in results])
                passed += 1
            if passed < steps:
                rest = [x[passed * len(x) // steps :] for x in arguments[: self.job.streamed]]
                parts.append(self.run(rest + arguments[self.job.streamed :], sizes, steps - passed, function, commit))
        except Exception as error:
            vars(error)["steps_done"] = passed + getattr(error, "steps_done", 0)
            raise
        return joined(parts)

    def _evaluated(self, given: list[Array], sizes: dict[str, int], function: Call) -> list[Array] | None:
        """Takes a step that failed, to raise its error, though rounding may let it pass. None if it needed room."""
        variables = [variable for variable, _ in self.variables]
        try:
            values = self.job.graph.evaluate([*given, *(variable.storage() for variable in variables)], sizes)
        except NeedsRoom as error:
            self._room = self._room | {error.args[0]: 4 * sizes[error.args[0]]}
            return None
        except Exception:
            if self.job.admits(sizes):
                raise
        if not self.job.admits(sizes):
            return eager_step(function, given)[0]
        count = len(self.job.results)
        for position, value in zip(self.job.updated, values[count:], strict=True):
            variables[position - len(given)].assign(value)
        return [to_device(value).copy() for value in values[:count]]


def _is_closed(graph: Graph) -> bool:
    return all(x.op and (not isinstance(x.op, Scan) or _is_closed(x.op.body)) for x in graph.operations)


def eager_step(function: Call, arrays: list[Array]) -> tuple[list[Array], optree.PyTreeSpec]:
    leaves, structure = tree.take_apart(function([as_tensor(x) for x in arrays]))
    return [to_device(as_tensor(leaf).array) for leaf in leaves], structure


def _generators() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]


def impurity(first: Program, trace_again: Callable[[], Program]) -> str | None:
    """What the function does that a trace would freeze, if anything."""
    before = _generators()
    second = trace_again()
    if _generators() != before:
        return f"it draws from Python's or NumPy's global generator at {_drawing_line(trace_again)}"
    if not second.same_as(first):
        return "it computes something else each time it runs, from a counter, a clock or a generator of its own"
    return None


def _drawing_line(run: Callable[[], object]) -> str:
    before, lines = _generators(), ["an unknown line"]

    def follow(frame: FrameType, event: str, _: object) -> Any:
        module = frame.f_globals.get("__name__")
        if is_engine(module) or str(module).partition(".")[0] in sys.stdlib_module_names or _generators() != before:
            return None
        lines.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        return follow

    tracer = sys.gettrace()
    sys.settrace(follow)
    try:
        run()
    finally:
        sys.settrace(tracer)
    return lines[-1]
