"""Objects that hold variables, directly or through the objects in their attributes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

from lamella.core import ops, tree
from lamella.core.config import Configurable
from lamella.core.errors import ShapeError
from lamella.core.naming import scoped
from lamella.core.random import SeedGenerator
from lamella.core.state import arrivals, current
from lamella.core.variable import Variable

T = TypeVar("T")
CONTAINERS = list, tuple, dict, set


def items_of(container: Any) -> Iterable[Any]:
    if isinstance(container, set):
        return sorted(container, key=lambda item: getattr(item, "_arrival", 0))
    items: Iterable[Any] = container.values() if isinstance(container, dict) else container
    return items


def contents(value: Any) -> list[Any]:
    """The value, or everything inside it if it is a container, but for the text and numbers of a vocabulary."""
    if not isinstance(value, CONTAINERS):
        return [value]
    return [x for item in items_of(value) if type(item) not in (str, int) for x in contents(item)]


class Holder(Configurable):
    """Tracks by looking: whatever is in an attribute, or in a list, tuple, set or dict there, belongs to it."""

    _untracked: ClassVar[tuple[str, ...]] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        self = super().__new__(cls, *args, **kwargs)
        vars(self).update(_created=[], _arrival=next(arrivals), _filled={"_created": 0})
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, (Holder, Variable, SeedGenerator, *CONTAINERS)):
            # When each attribute was first filled, by its name, and when each part came, by when it was made.
            for key in name, *(vars(x)["_arrival"] for x in contents(value) if isinstance(x, Holder | Variable)):
                vars(self)["_filled"].setdefault(key, next(arrivals))
        super().__setattr__(name, value)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """The new object shares no variables with the one that gave the config."""
        return super().from_config(fresh(dict(config)))

    def _forget(self, part: Holder) -> None:
        """For a part that was taken out: if it is attached again, it arrives anew."""
        if part not in self._parts(Holder):
            vars(self)["_filled"].pop(vars(part)["_arrival"], None)

    def _attributes(self) -> dict[str, Any]:
        """Those that have ever held a part or a container."""
        held = vars(self)
        return {name: value for name, value in held.items() if name in held["_filled"] and name not in self._untracked}

    def _parts(self, kind: type[T]) -> list[T]:
        """In the order in which they arrived, as in Keras. One added to a container later arrives when it is made."""
        filled = vars(self)["_filled"]
        found: dict[Any, int] = {}
        for name, value in self._attributes().items():
            item: Any
            for item in contents(value):
                if isinstance(item, kind):
                    made = getattr(item, "_arrival", 0)
                    arrival = filled.get(made, max(filled[name], made))
                    found[item] = min(arrival, found.get(item, arrival))
        return sorted(found, key=found.__getitem__)

    def _own_variables(self) -> list[Variable]:
        """In the order of weight files: those made trainable first."""
        return sorted(self._parts(Variable), key=lambda variable: not variable.made_trainable)

    def _create(
        self, initializer: Any, shape: Sequence[int] | None, dtype: Any, trainable: bool, name: str | None
    ) -> Variable:
        created = vars(self)["_created"]
        if current.allowance and shape:
            current.allowance[0] -= math.prod(shape)
            if current.allowance[0] < 0:
                raise ShapeError(
                    f"{self} asks for a weight of shape {tuple(shape)}, which is more than the file holds."
                )
        variable = Variable(initializer, shape, dtype, trainable, name or f"variable_{len(created)}", autocast=False)
        variable.path = scoped(f"{vars(self).get('name')}/{variable.name}")
        created.append(variable)
        vars(self)["_filled"][variable._arrival] = next(arrivals)
        return variable


def fresh(value: Any) -> Any:
    """A structure whose holders are made anew from their configs. One that appears twice is made once."""
    holders = dict.fromkeys(x for x in tree.flatten(value) if isinstance(x, Holder))
    made = {x: type(x).from_config(x.get_config()) for x in holders}
    return tree.map_structure(lambda x: made[x] if isinstance(x, Holder) else x, value)


def assign_all(who: object, variables: Sequence[Variable], values: Sequence[Any]) -> None:
    """Assigns every variable or, if anything does not fit, none."""
    if len(values) != len(variables):
        raise ShapeError(
            f"{who} got {len(values)} arrays, but expected {len(variables)}, in the order of `get_weights()`.\n"
            "If it has no weights yet, call it on some data first."
        )
    tensors = [
        variable._checked(ops.convert_to_tensor(value, variable.dtype))
        for variable, value in zip(variables, values, strict=True)
    ]
    for variable, tensor in zip(variables, tensors, strict=True):
        variable.assign(tensor)
