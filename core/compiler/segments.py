"""Graphs with primitives that have no lowering: those are evaluated between compiled segments."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from lamella.core import primitives as p
from lamella.core.compiler.fusion import is_native
from lamella.core.compiler.job import Executable, Frame, Job, Sizes, one_step
from lamella.core.device import Array, array_module, contiguous
from lamella.core.graph.graph import Graph, is_constant
from lamella.core.graph.scan import Item
from lamella.core.state import current
from lamella.core.tensor import Tensor


def _is_evaluated(level: int) -> bool:
    """Compiled and evaluated levels take turns."""
    return level % 2 == 1


class Segmented:
    """Compiled and evaluated graphs in turn. The last is compiled, and alone updates the state."""

    def __init__(self, job: Job, build: Callable[[Job], Executable]) -> None:
        self.job, graph = job, job.graph
        levels: dict[Tensor, int] = {}
        for node in graph.operations:
            level = max((levels.get(x, 0) for x in node.inputs), default=0)
            evaluated = _is_evaluated(level) if isinstance(node.op, Item) else not is_native(node)
            levels[node] = level if _is_evaluated(level) == evaluated else level + 1
        last = max(levels.values())
        last += _is_evaluated(last)

        needs: dict[int, dict[Tensor, None]] = defaultdict(dict)
        for level, operands in [*((level, node.inputs) for node, level in levels.items()), (last, graph.outputs)]:
            needs[level] |= dict.fromkeys(x for x in operands if levels.get(x, -1) < level and not is_constant(x))
        crossing = {x for operands in needs.values() for x in operands}

        self.segments: list[tuple[Job, Executable | None]] = []
        state = graph.inputs[job.arguments :]
        for level in sorted({*levels.values(), last}):
            own = [node for node in levels if levels[node] == level]
            arguments = [x for x in needs[level] if x not in set(state)]
            outputs = graph.outputs if level == last else [x for x in own if x in crossing]
            updated = tuple(i - job.arguments + len(arguments) for i in job.updated if level == last)
            part = Job(
                Graph(arguments + state, outputs, [x for x in own if isinstance(x.op, p.Check)]),
                len(arguments),
                0,
                updated,
            )
            self.segments.append((part, None if _is_evaluated(level) else build(part)))

    def frame(self) -> Frame:
        frames = [executable.frame() if executable else None for _, executable in self.segments]

        def step(arguments: list[Array], state: Sequence[Array], sizes: Sizes, commit: bool) -> list[Array] | None:
            values = dict(zip(self.job.graph.inputs, arguments, strict=False))
            for (part, _), frame in zip(self.segments, frames, strict=True):
                given = [contiguous(values[x]) for x in part.graph.inputs[: part.arguments]]
                if frame:
                    passed, stacks = frame(given, state, sizes, 1, commit)
                    if not passed:
                        return None
                    results = [stack[0, ...] for stack in stacks]
                else:
                    results = part.graph.evaluate([*given, *state], dict(sizes))
                values |= dict(zip(part.results, results, strict=True))
            return results

        def run(
            arguments: list[Array], state: Sequence[Array], sizes: Sizes, steps: int, commit: bool
        ) -> tuple[int, list[Array]]:
            done: list[list[Array]] = []
            for number in range(steps):
                results = step(one_step(arguments, self.job.streamed, number, steps), state, sizes, commit)
                if results is None:
                    break
                done.append(results)
            return len(done), [array_module(current.device).stack(column) for column in zip(*done, strict=True)]

        return run
