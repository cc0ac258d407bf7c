"""Primitives that compute nothing new: they steer gradients, or check values."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lamella.core.device import Array, ArrayModule, to_host
from lamella.core.state import current
from lamella.core.tensor import Grads, Op, Spec, Tensor


class Marker(Op):
    """Gives its first operand back. The compiler drops it; unless overridden, it stops gradients."""

    def infer(self, x: Tensor, *others: Tensor) -> Spec:
        return x.spec

    def evaluate(self, xp: ArrayModule, x: Array, *others: Array) -> Array:
        return x


class Alias(Marker):
    """A second tensor with the same value, which can carry its own mask or be watched alone."""

    def gradient(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy,)


@dataclass(frozen=True, eq=False)
class Read(Marker):
    """A variable's value: gradients for the variable are collected here."""

    variable: Any = field(repr=False)


@dataclass(frozen=True, eq=False)
class CustomGradient(Marker):
    """Takes a result and the arguments it came from, and sends gradients to those by `rule`."""

    rule: Callable[[Tensor], Grads] = field(repr=False)

    def gradient(self, dy: Tensor, y: Tensor, *inputs: Tensor) -> Grads:
        return None, *self.rule(dy)


@dataclass(frozen=True, eq=False)
class Check(Op):
    """Raises `error(value)` for the first element of `values` where `ok` is false.

    Compiled code only notes that a check failed and assigns nothing. The graph is then evaluated
    eagerly, which comes here.
    """

    error: Callable[[Any], Exception] = field(repr=False)

    __eq__, __hash__ = object.__eq__, object.__hash__

    def infer(self, ok: Tensor, values: Tensor) -> Spec:
        return Spec((), "bool")

    def evaluate(self, xp: ArrayModule, ok: Array, values: Array) -> Array:
        if not ok.all():
            raise self.error(to_host(values)[~to_host(ok)].flat[0].item())
        return xp.asarray(True)


def check(ok: Tensor, values: Tensor, error: Callable[[Any], Exception]) -> None:
    """Makes sure that `ok` holds everywhere before any variable changes."""
    node = Check(error)(ok, values)
    if current.trace and node.array is None:
        current.trace.checks.append(node)
