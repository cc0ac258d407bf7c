"""Objects that hold variables, directly or through the objects in their attributes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, TypeVar

from lamella.core import ops
from lamella.core.config import Configurable
from lamella.core.errors import ShapeError
from lamella.core.random import SeedGenerator
from lamella.core.variable import Variable

T = TypeVar("T")


def contents(value: Any) -> Iterator[Any]:
    """The value, or everything inside it if it is a container."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from contents(item)
    else:
        yield value


class Holder(Configurable):
    """Tracks by looking: whatever is in an attribute, or in a list, tuple or dict there, belongs to it."""

    _untracked: ClassVar[tuple[str, ...]] = ("_arguments",)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        self = super().__new__(cls, *args, **kwargs)
        vars(self)["_created"] = []
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Holder | Variable | SeedGenerator) and vars(self).get(name, value) is None:
            del vars(self)[name]  # parts are ordered by when they arrive, not by when a slot was reserved
        super().__setattr__(name, value)

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._untracked}

    def _parts(self, kind: type[T]) -> list[T]:
        return list(dict.fromkeys(item for item in contents(self._attributes()) if isinstance(item, kind)))

    def _own_variables(self) -> list[Variable]:
        """In the order of weight files: those made trainable first."""
        return sorted(self._parts(Variable), key=lambda variable: not variable.made_trainable)

    def _create(
        self, initializer: Any, shape: Sequence[int] | None, dtype: Any, trainable: bool, name: str | None
    ) -> Variable:
        created = vars(self)["_created"]
        variable = Variable(initializer, shape, dtype, trainable, name or f"variable_{len(created)}")
        variable.path = f"{vars(self).get('name')}/{variable.name}"
        created.append(variable)
        return variable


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
