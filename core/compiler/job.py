"""What a device's compiler is given, and what it must give back."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from lamella.core.device import Array, array_module
from lamella.core.dims import Size, resolve, symbols
from lamella.core.errors import require
from lamella.core.graph.graph import Graph
from lamella.core.state import current
from lamella.core.tensor import Tensor

Sizes: TypeAlias = tuple[tuple[str, int], ...]
"""The value of each symbol."""


@dataclass(frozen=True)
class Job:
    """A graph, and how a run of several steps treats its inputs.

    Attributes:
        arguments: How many inputs come from the caller. The rest are state, which outlives the call.
        streamed: How many of the first inputs hold a different batch for each step.
        updated: The positions of the inputs that the last outputs overwrite.
        assumptions: Run-time sizes that were taken to be at least 0.
    """

    graph: Graph
    arguments: int
    streamed: int = 0
    updated: tuple[int, ...] = ()
    assumptions: Sequence[Size] = ()

    @property
    def results(self) -> list[Tensor]:
        return self.graph.outputs[: len(self.graph.outputs) - len(self.updated)]

    def admits(self, sizes: Mapping[str, int]) -> bool:
        """Whether the assumptions hold, of those that these sizes decide."""
        return all(resolve(size, sizes) >= 0 for size in self.assumptions if symbols(size) <= sizes.keys())

    def result_specs(self, sizes: Sizes) -> list[tuple[tuple[int, ...], Any]]:
        return [(tuple(resolve(size, dict(sizes)) for size in x.shape), np.dtype(x.dtype)) for x in self.results]


def one_step(arguments: list[Array], streamed: int, step: int, steps: int) -> list[Array]:
    """The arguments of one step, of which the first `streamed` hold a batch for each."""
    batches = [x[step * len(x) // steps : (step + 1) * len(x) // steps] for x in arguments[:streamed]]
    return batches + arguments[streamed:]


def joined(runs: Sequence[Sequence[Array]]) -> list[Array]:
    """Each result of several runs, stacked over all their steps. If its rows vary, they are joined as one step."""
    xp = array_module(current.device)

    def join(stacks: Sequence[Array]) -> Array:
        if len({stack.shape[1:] for stack in stacks}) == 1:
            return xp.concatenate(stacks)
        return xp.concatenate([step for stack in stacks for step in stack])[None]

    return [join(stacks) for stacks in zip(*runs, strict=True)]


class Frame(Protocol):
    """Runs a compiled job, for one caller at a time."""

    def __call__(
        self, arguments: list[Array], state: Sequence[Array], sizes: Sizes, steps: int, commit: bool
    ) -> tuple[int, list[Array]]:
        """Gives the number of steps before a check failed, and each result stacked over the steps.

        Without `commit`, the state is left as it was.
        """


class Executable(Protocol):
    def frame(self) -> Frame: ...


def debugging(level: int) -> bool:
    setting = os.environ.get("LAMELLA_DEBUG") or "0"
    require(setting.isdecimal(), "lamella", "LAMELLA_DEBUG", setting, "0, 1, 2 or 3")
    return int(setting) >= level


def debug(level: int, message: Callable[[], str]) -> None:
    """Prints the message if `LAMELLA_DEBUG` is at least `level`."""
    if debugging(level):
        print(f"lamella: {message()}", file=sys.stderr)
