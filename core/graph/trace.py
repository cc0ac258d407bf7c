"""The record kept while a function runs on tensors that have no values."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lamella.core.dims import Size
from lamella.core.errors import Untraceable
from lamella.core.state import current, using
from lamella.core.tensor import Tensor

if TYPE_CHECKING:
    from lamella.core.variable import Variable


@dataclass(eq=False)
class Trace:
    """What the function did besides computing its result.

    Attributes:
        initial: A placeholder for each variable's value before the function runs.
        assigned: Each assigned variable's latest value.
        checks: Nodes that run even if nothing reads them: checks, loops with some, and those that set a size.
        assumptions: Run-time sizes that were taken to be at least 0.
        counts: The symbol of each size that depends on data, by how it is computed.
        carried: The variables that loops assigned. Inside those, reading them passes on no gradient.
        terms: Values that are added up afterwards, such as losses, by their owners.
    """

    initial: dict[Variable, Tensor] = field(default_factory=dict)
    assigned: dict[Variable, Tensor] = field(default_factory=dict)
    checks: list[Tensor] = field(default_factory=list)
    assumptions: set[Size] = field(default_factory=set)
    counts: dict[Any, str] = field(default_factory=dict)
    carried: set[Variable] = field(default_factory=set)
    terms: dict[Any, list[Tensor]] = field(default_factory=dict)
    in_loop: bool = False

    def read(self, variable: Variable) -> Tensor:
        return self.assigned[variable] if variable in self.assigned else self.first_value(variable)

    def first_value(self, variable: Variable) -> Tensor:
        if variable not in self.initial:
            self.initial[variable] = Tensor(variable.shape, variable.dtype)
        return self.initial[variable]

    def count(self, prefix: str, key: Any) -> str:
        """A new symbol for each key."""
        return self.counts.setdefault(key, f"{prefix}{len(self.counts)}")

    def nested(self) -> Trace:
        """The trace of a loop's body, which sees this one's variables and keeps its effects apart."""
        return Trace(self.initial, dict(self.assigned), [], self.assumptions, self.counts, self.carried, in_loop=True)


@contextmanager
def tracing_rules() -> Iterator[Trace]:
    """For gradient rules that will become part of a loop's step, where they can have no effects but checks."""
    outer = current.trace or Trace()
    with using(trace=(inner := outer.nested())):
        yield inner
    if any(outer.assigned.get(variable) is not value for variable, value in inner.assigned.items()):
        raise Untraceable("a gradient rule assigns a variable, or draws random numbers, inside a loop")
