"""Graphs with primitives that have no lowering: those are evaluated between compiled segments."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from lamella.core import primitives as p
from lamella.core.compiler.fusion import is_native
from lamella.core.compiler.job import Executable, Frame, Job, Sizes, joined, one_step
from lamella.core.device import Array, contiguous
from lamella.core.dims import product, resolve, symbols
from lamella.core.dtypes import COMPLEX
from lamella.core.errors import NeedsRoom
from lamella.core.graph.graph import Graph, is_constant
from lamella.core.graph.order import prerequisites
from lamella.core.graph.rewrites import simplify
from lamella.core.graph.scan import Scan
from lamella.core.tensor import Tensor
from lamella.core.tree import topological

MOST_REPEATED = 32
"""The operations that a segment may compute again, to be spared one value from an earlier segment."""


def _is_evaluated(level: int) -> bool:
    """Compiled and evaluated levels take turns."""
    return level % 2 == 1


def _one_step(frame: Frame, inputs: list[Array], sizes: Mapping[str, int]) -> list[Array] | None:
    passed, stacks = frame(list(map(contiguous, inputs)), (), tuple(sizes.items()), 1, True)
    return [stack[0, ...] for stack in stacks] if passed else None


def _crossing(levels: dict[Tensor, int], read: set[Tensor], fixed: set[Tensor], sizes: dict[str, int]) -> set[Tensor]:
    """The values that are handed from segment to segment. Others that are `read` later are computed again there.

    That is cheaper for a view, or for a short formula of values that are handed over anyway.
    """
    crossing = fixed & levels.keys()

    def size(x: Tensor) -> int:
        return resolve(product(x.shape), dict.fromkeys(symbols(*x.shape), 1) | sizes)

    def hand_over(x: Tensor) -> None:
        def is_repeated(y: Tensor) -> bool:
            light = isinstance(y.op, p.View | p.Pad | p.Elementwise | p.Iota) and not _is_evaluated(levels.get(y, 1))
            return light and y not in crossing and 8 * size(y) >= size(x)

        chain = [y for y in topological([x], lambda y: y.inputs if is_repeated(y) else ()) if y in levels]
        sources = [y for y in chain if not is_repeated(y)]
        short = len(chain) <= MOST_REPEATED and sum(min(size(y), size(x)) for y in sources) < 3 * size(x)
        if short and 2 * sum(size(y) for y in sources if y not in crossing) <= size(x):
            crossing.update(sources)
        elif is_repeated(x) and isinstance(x.op, p.View | p.Pad) and size(x.inputs[0]) <= size(x):
            hand_over(x.inputs[0])
        elif x in levels:
            crossing.add(x)

    for node in filter(read.__contains__, levels):
        hand_over(node)
    return crossing


class Segmented:
    """Compiled and evaluated graphs in turn. The last is compiled, and alone updates the state."""

    def __init__(self, job: Job, sizes: Sizes, build: Callable[[Job, Sizes], Executable]) -> None:
        self.job, graph = job, job.graph
        levels: dict[Tensor, int] = {}
        likely = dict(sizes)
        for node, operands in prerequisites(graph).items():
            level = max((levels[x] for x in operands), default=0)
            evaluated = _is_evaluated(level) if isinstance(node.op, p.Item) else not is_native(node)
            levels[node] = level if _is_evaluated(level) == evaluated else level + 1
            if isinstance(node.op, p.Positions):
                likely[node.op.count] = resolve(product(node.inputs[0].shape), likely)
        last = max(levels.values())
        last += _is_evaluated(last)

        # No kernel touches a complex value, so such a result is given as NumPy joined it.
        final = [x for x in job.results if x.dtype not in COMPLEX] + graph.outputs[len(job.results) :]
        needs: dict[int, dict[Tensor, None]] = defaultdict(dict)
        for level, read in [*((level, node.inputs) for node, level in levels.items()), (last, final)]:
            needs[level] |= dict.fromkeys(x for x in read if levels.get(x, -1) < level and not is_constant(x))
        fixed = {x for level, read in needs.items() if _is_evaluated(level) for x in read}
        fixed |= set(job.results) - set(final)
        crossing = _crossing(levels, {x for read in needs.values() for x in read}, fixed, likely)

        self.segments: list[tuple[Job, Executable | None]] = []
        state, roots = graph.inputs[job.arguments :], set(graph.checks)
        for level in sorted({*levels.values(), last}):
            own = [node for node in levels if levels[node] == level]
            given = crossing | set(graph.inputs)
            reached = topological(list(needs[level]), lambda x: () if x in given or is_constant(x) else x.inputs)  # noqa: B023
            arguments = [x for x in reached if x in given and x not in set(state)]
            outputs = final if level == last else [x for x in own if x in crossing]
            updated = tuple(i - job.arguments + len(arguments) for i in job.updated if level == last)
            part = Job(Graph(arguments + state, outputs, [x for x in own if x in roots]), len(arguments), 0, updated)
            if level == last or part.graph.outputs or part.graph.checks:
                self.segments.append((part, None if _is_evaluated(level) else build(part, tuple(likely.items()))))

        self.bodies: dict[Tensor, Executable] = {}  # Python takes such a loop's steps, but they are compiled
        for node, level in levels.items():
            if isinstance(node.op, Scan) and _is_evaluated(level):
                body = simplify(node.op.needed(graph.wanted[node])[1])
                self.bodies[node] = build(Job(body, len(body.inputs)), tuple(likely.items()))

    def frame(self) -> Frame:
        frames = [executable.frame() if executable else None for _, executable in self.segments]
        if any(isinstance(node.op, p.AllReduce) for node in self.job.graph.operations):
            # Activations cross then, and fresh memory for them at each step costs more than their arithmetic.
            for frame in filter(None, frames[:-1]):
                vars(frame)["recycles"] = True
        bodies = {node: partial(_one_step, executable.frame()) for node, executable in self.bodies.items()}

        def step(arguments: list[Array], state: Sequence[Array], sizes: Sizes, commit: bool) -> list[Array] | None:
            values, known = dict(zip(self.job.graph.inputs, arguments, strict=False)), dict(sizes)
            for (part, _), frame in zip(self.segments, frames, strict=True):
                given = [contiguous(values[x]) for x in part.graph.inputs[: part.arguments]]
                if frame:
                    passed, stacks = frame(given, state, tuple(known.items()), 1, commit)
                    results = [stack[0, ...] for stack in stacks]
                else:
                    try:
                        results = part.graph.evaluate([*given, *state], known, bodies)
                    except (ValueError, NeedsRoom):  # a check inside a loop: the caller evaluates the step again
                        return None
                    passed = self.job.admits(known)
                if not passed:
                    return None
                values |= dict(zip(part.results, results, strict=True))
            return [values[x][None] for x in self.job.results]

        def run(
            arguments: list[Array], state: Sequence[Array], sizes: Sizes, steps: int, commit: bool
        ) -> tuple[int, list[Array]]:
            done: list[list[Array]] = []
            for number in range(steps):
                results = step(one_step(arguments, self.job.streamed, number, steps), state, sizes, commit)
                if results is None:
                    break
                done.append(results)
            return len(done), joined(done)

        return run
