"""What the current thread is in the middle of: a trace, a tape, a transaction, a device."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lamella.core.graph.trace import Trace
    from lamella.core.ledger import Ledger
    from lamella.core.ranks import World
    from lamella.core.variable import Variable


class State(threading.local):
    trace: Trace | None = None
    tapes = 0
    journal: dict[Variable, Any] | None = None
    stand_ins: dict[Variable, Any] | None = None
    """Tensors that were assigned to variables, and that reads give as they are, so that gradients reach them."""
    allowance: list[int] | None = None
    """While a model is built from a file: how many more numbers its variables may hold."""
    ledger: Ledger | None = None
    world: World | None = None
    """The ranks that it works with, if there are several."""
    alone = False
    """Whether compiled code wakes no other thread."""
    device = os.environ.get("LAMELLA_DEVICE", "cpu")


current = State()


@contextmanager
def using(**settings: Any) -> Iterator[None]:
    """Changes fields of `current` for the length of a block."""
    before = {name: getattr(current, name) for name in settings}
    vars(current).update(settings)
    try:
        yield
    finally:
        vars(current).update(before)


arrivals = itertools.count(time.time_ns())
"""Orders layers and variables by when they were made or attached. It starts after any that were pickled."""


class Edits:
    """Counts changes to the objects that traces read, so that a stale trace is noticed at once."""

    count = 0
    traces = 0

    @staticmethod
    def note(made_at: int = -1) -> None:
        """`made_at` is what `traces` was when the object was made: if it still is, no trace has read it."""
        if current.trace is None and made_at != Edits.traces:
            Edits.count += 1
