"""An optimizer's state in a file. Beside what Keras writes, lamella notes whose slots they are."""

import re
import warnings
from contextlib import suppress
from typing import Any

import numpy as np

from lamella.core.device import Array
from lamella.core.errors import OverBudgetError, ShapeError
from lamella.core.variable import Variable
from lamella.models.model import Model
from lamella.models.saving.arrays import numbers, read_arrays
from lamella.optim.optimizer import Optimizer
from lamella.optim.scaling import LossScaleOptimizer


def describe_optimizer(model: Model, optimizer: Optimizer, group: Any) -> list[Variable]:
    """Notes what `optimizer_state` will need, and gives the variables to store, in the order of the weights."""
    group.attrs["first_rate"] = repr(optimizer.first_rate)
    owners = {index: weight for index, weight in enumerate(model.weights) if weight in optimizer._slots}
    if len(owners) < len(optimizer._slots):  # it also trains other variables
        return optimizer.variables
    group.parent["slot_owners"] = np.array(list(owners), "int32")
    return optimizer.variables_for(list(owners.values()))


def _owners(model: Model, optimizer: Optimizer, group: Any) -> list[Variable] | None:
    """The weights whose slots the file holds. None if the model now trains others."""
    stored, weights = group.parent.get("slot_owners"), model.weights
    own = optimizer in (model.optimizer, getattr(model.optimizer, "inner_optimizer", None))
    trained = model.trainable_weights if own else []
    if stored is None:
        untrained = len(group) <= 2 and getattr(group.get("0"), "shape", None) == () and not numbers(group["0"])
        return [] if untrained else list(optimizer._slots) or trained
    if len(getattr(stored, "shape", ())) != 1 or len(stored) > len(weights):
        return None
    owners = [weights[index] for index in numbers(stored).astype(int) if 0 <= index < len(weights)]
    return None if owners and not set(trained) <= set(owners) else owners


def _plain(name: str) -> str:
    return re.sub(r"_|\d+$", "", name).lower()


def optimizer_state(model: Model, optimizer: Optimizer, group: Any, where: str) -> dict[Variable, Array]:
    """Nothing, with a warning, if the state does not fit: the weights are still worth having."""
    if isinstance(optimizer, LossScaleOptimizer) and "inner_optimizer" not in group.parent:  # saved with no scale
        optimizer = optimizer.inner_optimizer
    elif not isinstance(optimizer, LossScaleOptimizer) and "inner_optimizer/vars" in group.parent:
        group = group.parent["inner_optimizer/vars"]
    kind = str(group.attrs.get("kind", group.attrs.get("name", optimizer.name)))
    owners = _owners(model, optimizer, group)
    if _plain(kind) in (_plain(type(optimizer).__name__), _plain(optimizer.name)):
        kind += " for other weights or with other options"
        if owners is not None:
            with suppress(ShapeError, OverBudgetError):
                optimizer.build(owners)
                optimizer.expect([getattr(group.get(str(index)), "shape", ()) for index in range(len(group))])
                values = read_arrays(optimizer, optimizer.variables_for(owners), group, where)
                for x in set(optimizer.variables) - values.keys():
                    values[x] = np.array(optimizer._starts.get(x, 0), x.dtype)
                if group.attrs.get("first_rate") != repr(optimizer.first_rate):  # the user has chosen a new one
                    values = {x: value for x, value in values.items() if x is not optimizer._learning_rate}
                return values
    if owners != []:
        warnings.warn(f"{where} is the state of {kind}, so {optimizer} does not resume from it.", stacklevel=7)
    return {}
