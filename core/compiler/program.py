"""One trace of a function, tied to the variables that it reads and assigns."""

import random
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import numpy as np

from lamella.core import tree
from lamella.core.compiler.job import Frame, Job, Sizes, joined, one_step
from lamella.core.compiler.watch import is_engine
from lamella.core.convert import as_tensor
from lamella.core.device import Array
from lamella.core.dims import resolve, symbols
from lamella.core.errors import NeedsRoom, NeedsSize, Untraceable
from lamella.core.graph.graph import Graph
from lamella.core.graph.trace import Trace
from lamella.core.state import Edits, using
from lamella.core.tensor import Spec, Tensor

FIRST_ROOM = 64

TYPICAL_SIZE = 64
"""A size that varies, other than the batch, is tuned for as if it were at least this."""


class Program:
    """Traces `function`, which takes a list of tensors, on placeholders of `specs`."""

    def __init__(self, function: Callable[[list[Tensor]], Any], specs: Sequence[Spec], streamed: int) -> None:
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
        self.assumptions = {size for size in trace.assumptions if symbols(size).isdisjoint(trace.counts.values())}
        position = {variable: len(arguments) + index for index, variable in enumerate(trace.initial)}
        graph = Graph(arguments + list(trace.initial.values()), results + list(trace.assigned.values()), trace.checks)
        updated = tuple(position[variable] for variable in trace.assigned)
        self.job = Job(graph, len(arguments), streamed, updated, sorted(trace.assumptions - self.assumptions, key=repr))
        self._room: Sizes = (
            (("room", FIRST_ROOM),) if any(x.op and "room" in x.op.symbols() for x in graph.operations) else ()
        )
        self._tuned_for: dict[str, int] | None = None
        self._idle: list[Frame] = []

    def same_as(self, other: "Program") -> bool:
        def identity(program: Program) -> tuple[Any, ...]:
            return repr(program.job), program.structure, program.assumptions, [id(v) for v, _ in program.variables]

        return identity(self) == identity(other)

    def admits(self, sizes: Sizes) -> bool:
        return all(resolve(size, dict(sizes)) >= 0 for size in self.assumptions)

    def compile(self, sizes: Sizes, cause: str) -> None:
        """Does nothing if there is code already, unless it was tuned for far smaller sizes."""
        from lamella.core.compiler.build import build  # LLVM loads with the first compile

        tuned = self._tuned_for or {}
        likely = {name: size if name == "batch" else max(size, TYPICAL_SIZE) for name, size in sizes + self._room}
        if self._tuned_for is None or any(
            n > (4 if name == "batch" else 16) * tuned[name] for name, n in likely.items()
        ):
            self._executable, self._idle = build(self.job, tuple(likely.items()), cause), []
            self._tuned_for = {name: max(size, tuned.get(name, 0)) for name, size in likely.items()}

    def run(self, arguments: list[Array], sizes: Sizes, steps: int, commit: bool = True) -> list[Array]:
        """Each result, stacked over the steps."""
        idle = self._idle
        try:
            frame = idle.pop()
        except IndexError:
            frame = self._executable.frame()
        state = [variable.storage(written and commit) for variable, written in self.variables]
        passed, stacks = frame(arguments, state, sizes + self._room, steps, commit)
        idle.append(frame)
        if passed == steps:
            return stacks

        # Evaluating the failed step raises its error. If rounding lets it pass here, the run goes on.
        parts = [[stack[:passed] for stack in stacks]] if passed else []
        try:
            given = one_step(arguments, self.job.streamed, passed, steps)
            try:
                values = [x.copy() for x in self.job.graph.evaluate([*given, *state], dict(sizes + self._room))]
            except NeedsRoom:
                self._room = tuple((name, 4 * size) for name, size in self._room)
            else:
                count = len(self.job.results)
                for position, value in zip(self.job.updated, values[count:], strict=True) if commit else ():
                    state[position - len(arguments)][...] = value
                parts.append([value[None] for value in values[:count]])
                passed += 1
            if passed < steps:
                rest = [x[passed * len(x) // steps :] for x in arguments[: self.job.streamed]]
                parts.append(self.run(rest + arguments[self.job.streamed :], sizes, steps - passed, commit))
        except Exception as error:
            vars(error)["steps_done"] = passed + getattr(error, "steps_done", 0)
            raise
        return joined(parts)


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
