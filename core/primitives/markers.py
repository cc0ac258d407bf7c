"""Primitives that compute nothing new: they steer gradients, or check values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from lamella.core.device import Array, ArrayModule, to_host
from lamella.core.state import current
from lamella.core.tensor import Grads, Op, Spec, Tensor


class Marker(Op):
    """Gives its first operand back. The compiler drops it; unless overridden, it stops gradients."""

    takes_complex: ClassVar[bool] = True
    takes_halves: ClassVar[bool] = True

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
    takes_complex: ClassVar[bool] = False


class Saved(Marker):
    """A value that a loop keeps for its gradient, even if it recomputes the others."""


@dataclass(frozen=True, eq=False)
class Several(Op):
    """A primitive with several results, which `Item` picks. Their gradients come as a dict, by index.

    Attributes:
        wanted: When it is evaluated, the results that are read.
        step: When a loop is evaluated, a faster way to run its body, which gives None if a check fails.
    """

    takes_complex: ClassVar[bool] = True
    takes_halves: ClassVar[bool] = True
    wanted: tuple[int, ...] = field(default=(), kw_only=True, repr=False)
    step: Callable[[list[Array], Mapping[str, int]], list[Array] | None] | None = field(
        default=None, kw_only=True, repr=False
    )

    __eq__, __hash__ = object.__eq__, object.__hash__

    def infer(self, *inputs: Tensor) -> Spec:
        return Spec((), "float32")  # stands for all the results, and lets gradients through

    def result(self, index: int, *inputs: Tensor) -> Spec:
        raise NotImplementedError

    def _is_symbolic(self) -> bool:
        return True  # so that a trace never takes it for one constant


@dataclass(frozen=True)
class Item(Op):
    index: int
    takes_complex: ClassVar[bool] = True
    takes_halves: ClassVar[bool] = True

    def infer(self, whole: Any) -> Spec:
        return Spec(*whole.op.result(self.index, *whole.inputs))

    def run(self, *arrays: Array) -> Array:
        return arrays[0][self.index]

    def gradient(self, dy: Tensor, y: Tensor, whole: Tensor) -> Any:
        return ({self.index: dy},)


@dataclass(frozen=True, eq=False)
class CustomGradient(Several):
    """Gives its first `count` operands back, and sends their gradients to the others by `rule`."""

    rule: Callable[[dict[int, Tensor]], Grads] = field(repr=False)
    count: int

    def result(self, index: int, *inputs: Tensor) -> Spec:
        return inputs[index].spec

    def evaluate(self, xp: ArrayModule, *arrays: Array) -> Array:
        return arrays

    def gradient(self, dy: dict[int, Tensor], y: Tensor, *inputs: Tensor) -> Grads:
        return *[None] * self.count, *self.rule(dy)


def with_gradient(rule: Callable[[dict[int, Tensor]], Grads], ys: list[Tensor], sources: list[Tensor]) -> list[Tensor]:
    """The same values, whose gradients go to `sources` by the rule."""
    if not (current.trace or current.tapes):
        return ys
    whole = CustomGradient(rule, len(ys))(*ys, *sources)
    return [Item(index)(whole) for index in range(len(ys))]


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
