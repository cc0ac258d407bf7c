"""The classes and functions that a config may name: lamella's own, and the user's. Nothing is ever imported."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

from lamella import layers, models
from lamella.core.config import Registry
from lamella.core.errors import unknown
from lamella.core.graph.symbolic import OPS
from lamella.models.model import Functional

T = TypeVar("T")
_MODULES = {"loss": "keras.losses", "schedule": "keras.optimizers.schedules"}
_registered: dict[str, Any] = {}
_in_scope: ContextVar[Mapping[str, Any]] = ContextVar("custom_objects")


def register_keras_serializable(package: str = "Custom", name: str | None = None) -> Callable[[T], T]:
    """A decorator that lets `load_model` find a class or a function, as "package>name"."""
    if not isinstance(package, str):
        raise TypeError(f"register_keras_serializable got {package!r} as the package.\nPut `()` after the decorator.")

    def register(item: Any) -> Any:
        _registered[f"{package}>{name or item.__name__}"] = item
        return item

    return register


def get_custom_objects() -> dict[str, Any]:
    """All that is registered, by name. Changes to this dict count."""
    return _registered


@contextmanager
def custom_object_scope(custom_objects: Mapping[str, Any] | None) -> Iterator[None]:
    """Lets configs name these objects, for the length of a block."""
    token = _in_scope.set({**_in_scope.get({}), **(custom_objects or {})})
    try:
        yield
    finally:
        _in_scope.reset(token)


@cache
def _own() -> dict[str, dict[str, Any]]:
    """By the module in which Keras keeps such things."""
    table = {
        module: {name: x for name in package.__all__ if isinstance(x := getattr(package, name), type)}
        for module, package in (("keras.layers", layers), ("keras", models))
    }
    table |= {_MODULES.get(kind, f"keras.{kind}s"): registry.known for kind, registry in Registry.by_kind.items()}
    return table | {"keras.src.models.functional": {"Functional": Functional}, "keras.ops": OPS}


def module_of(item: Any) -> str | None:
    """None for what is not lamella's own."""
    return next((module for module, known in _own().items() if known.get(item.__name__) is item), None)


def registered_name(item: Any) -> str:
    return next((name for name, x in _registered.items() if x is item), item.__name__)


def is_custom(name: str) -> bool:
    custom = _registered | dict(_in_scope.get({}))
    return name in custom or name.rpartition(">")[2] in custom


def find(name: str, module: str | None) -> Any:
    """A user's class never resolves to one of lamella's that has the same name."""
    custom = _registered | dict(_in_scope.get({}))
    parts = (module or "keras").split(".")
    if (parts[0] != "keras" or not module) and (found := custom.get(name, custom.get(name.rpartition(">")[2]))):
        return found
    if parts[0] in ("keras", "builtins"):
        nearest_first = sorted(_own(), key=lambda x: (x != module, x.rpartition(".")[2] not in parts[1:]))
        for known in map(_own().__getitem__, nearest_first):
            if name in known:
                return known[name]
    raise ValueError(
        f"{unknown('class or function', name, custom) if custom else f'Unknown class or function {name!r}.'}\n"
        "If it is yours, pass it in `custom_objects`, or decorate it with `saving.register_keras_serializable()`."
    )
