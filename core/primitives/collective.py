"""The one primitive that involves other processes."""

from dataclasses import dataclass

from lamella.core.device import Array, ArrayModule, to_host
from lamella.core.ranks import world
from lamella.core.tensor import Op, Spec, Tensor


@dataclass(frozen=True)
class AllReduce(Op):
    """The sum of the operand over all ranks. It enters a graph after differentiation."""

    def infer(self, x: Tensor) -> Spec:
        return x.spec

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        return xp.asarray(world().add_up(to_host(x)))

    def _is_symbolic(self) -> bool:
        return True  # so that no message is sent while compiling
