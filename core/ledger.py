"""While a step is profiled: for whom each tensor was made, and how long the kernels of each took."""

from bisect import bisect
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from lamella.core.state import current
from lamella.core.tensor import Tensor, clock

_UNWATCHED = nullcontext()


class Ledger:
    """Tensors are numbered as they are made, so it notes only the moments at which the owner changes."""

    def __init__(self, owner: Hashable) -> None:
        self.moments, self.owners, self.ticks = [-1], [owner], Counter[Hashable]()

    def owner(self, born: int) -> Hashable:
        return self.owners[bisect(self.moments, born) - 1]

    @contextmanager
    def working_for(self, owner: Hashable) -> Iterator[None]:
        before = self.owners[-1]
        self._change(owner)
        yield
        self._change(before)

    def _change(self, owner: Hashable) -> None:
        self.moments.append(next(clock))
        self.owners.append(owner)


def derived_from(node: Tensor) -> AbstractContextManager[None]:
    """What the block makes has the node's owner, as its gradient and its rewritten form do."""
    return current.ledger.working_for(current.ledger.owner(node.born)) if current.ledger else _UNWATCHED
