"""What a device's compiler is given, and what it must give back."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from lamella.core.device import Array
from lamella.core.dims import resolve
from lamella.core.errors import require
from lamella.core.graph.graph import Graph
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
    """

    graph: Graph
    arguments: int
    streamed: int = 0
    updated: tuple[int, ...] = ()

    @property
    def results(self) -> list[Tensor]:
        return self.graph.outputs[: len(self.graph.outputs) - len(self.updated)]

    def result_specs(self, sizes: Sizes) -> list[tuple[tuple[int, ...], Any]]:
        return [(tuple(resolve(size, dict(sizes)) for size in x.shape), np.dtype(x.dtype)) for x in self.results]


def one_step(arguments: list[Array], streamed: int, step: int, steps: int) -> list[Array]:
    """The arguments of one step, of which the first `streamed` hold a batch for each."""
    batches = [x[step * len(x) // steps : (step + 1) * len(x) // steps] for x in arguments[:streamed]]
    return batches + arguments[streamed:]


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
