"""Graphs with primitives that have no lowering: those are evaluated between compiled segments."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from lamella.core import primitives as p
from lamella.core.compiler.fusion import is_native
from lamella.core.compiler.job import Executable, Frame, Job, Sizes, joined, one_step
from lamella.core.device import Array, contiguous
from lamella.core.dims import product, resolve
from lamella.core.dtypes import COMPLEX
from lamella.core.errors import NeedsRoom
from lamella.core.graph.graph import Graph, is_constant
from lamella.core.graph.rewrites import simplify
from lamella.core.graph.scan import Scan
from lamella.core.tensor import Tensor
from lamella.core.tree import topological


def _is_evaluated(level: int) -> bool:
    """Compiled and evaluated levels take turns."""
    return level % 2 == 1


def _one_step(frame: Frame, inputs: list[Array], sizes: Mapping[str, int]) -> list[Array] | None:
    passed, stacks = frame(list(map(contiguous, inputs)), (), tuple(sizes.items()), 1, True)
    return [stack[0, ...] for stack in stacks] if passed else None


class Segmented:
    """Compiled and evaluated graphs in turn. The last is compiled, and alone updates the state."""

    def __init__(self, job: Job, sizes: Sizes, build: Callable[[Job, Sizes], Executable]) -> None:
        self.job, graph = job, job.graph
        levels: dict[Tensor, int] = {}
        counters = {node.op.count: node for node in graph.operations if isinstance(node.op, p.Positions)}

        def operands(node: Any) -> list[Tensor]:
            """With the nodes that set the sizes which it uses."""
            sized = [counters[name] for name in sorted(node.op.symbols() & counters.keys())]
            return [x for x in (*node.inputs, *sized) if x.op and not is_constant(x)]

        likely = dict(sizes)
        for node in topological(graph.operations, operands):
            level = max((levels[x] for x in operands(node)), default=0)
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
        crossing = {x for read in [*needs.values(), job.results] for x in read}

        self.segments: list[tuple[Job, Executable | None]] = []
        state, roots = graph.inputs[job.arguments :], set(graph.checks)
        for level in sorted({*levels.values(), last}):
            own = [node for node in levels if levels[node] == level]
            arguments = [x for x in needs[level] if x not in set(state)]
            outputs = final if level == last else [x for x in own if x in crossing]
            updated = tuple(i - job.arguments + len(arguments) for i in job.updated if level == last)
            part = Job(Graph(arguments + state, outputs, [x for x in own if x in roots]), len(arguments), 0, updated)
            self.segments.append((part, None if _is_evaluated(level) else build(part, tuple(likely.items()))))

        self.bodies: dict[Tensor, Executable] = {}  # Python takes such a loop's steps, but they are compiled
        for node, level in levels.items():
            if isinstance(node.op, Scan) and _is_evaluated(level):
                body = simplify(node.op.needed(graph.wanted[node])[1])
                self.bodies[node] = build(Job(body, len(body.inputs)), tuple(likely.items()))

    def frame(self) -> Frame:
        frames = [executable.frame() if executable else None for _, executable in self.segments]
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
