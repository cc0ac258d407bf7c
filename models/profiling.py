"""Each layer's share of a compiled training step."""

import time
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from lamella.core.compiler.function import Function
from lamella.core.ledger import Ledger
from lamella.core.state import current, using
from lamella.core.variable import transaction
from lamella.layers.layer import Layer
from lamella.models.data import Data
from lamella.models.model import Model

SECONDS = 0.3
"""It takes steps for about this long."""


def _layers(model: Model, prefix: str = "") -> Iterator[tuple[Layer, str]]:
    for layer in model.layers:
        yield layer, prefix + layer.name
        if isinstance(layer, Model):
            yield from _layers(layer, f"{prefix}{layer.name}/")


@contextmanager
def charging(ledger: Ledger, part: Any, method: str, owner: Hashable) -> Iterator[None]:
    own, function = vars(part).get(method), getattr(part, method)
    vars(part)[method] = wraps(function)(ledger.working_for(owner)(function))
    try:
        yield
    finally:
        del vars(part)[method]
        vars(part).update({method: own} if own else {})


def profile(model: Model, batch: Data) -> dict[str, float]:
    ledger = Ledger("loss and metrics")
    step = Function(model._train_once, 1, eager=model.run_eagerly)
    with ExitStack() as stack:
        for layer, name in dict(_layers(model)).items():
            stack.enter_context(charging(ledger, layer, "call", name))
        stack.enter_context(charging(ledger, model.optimizer, "minimize", "optimizer"))
        with using(ledger=ledger), transaction(undo=lambda _: True):
            step.steps(1, batch)
            ledger.ticks.clear()  # the first step also fills the caches
            end = time.perf_counter() + SECONDS
            while step.steps(1, batch) and time.perf_counter() < end:
                pass
    if not (total := ledger.ticks.total()):
        where = "eagerly" if current.device == "cpu" else "on a GPU"
        raise ValueError(f"profile got {model}, which runs {where}, but expected a step that is compiled for the CPU.")
    return {str(owner): ticks / total for owner, ticks in ledger.ticks.most_common()}
