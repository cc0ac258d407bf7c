"""Objects as the plain data of Keras's configs, and back."""

import inspect
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from lamella.core import ops
from lamella.core.config import BUILT_IN, made_from
from lamella.core.dtypes import floatx
from lamella.core.holder import Holder
from lamella.core.tensor import Tensor
from lamella.layers.layer import Layer
from lamella.models.model import Model
from lamella.models.saving.dialect import for_keras, from_keras
from lamella.models.saving.names import custom_object_scope, find, module_of, registered_name
from lamella.models.saving.refusals import check_entry
from lamella.models.saving.settings import settings_of

_shared: ContextVar[dict[Any, Any]] = ContextVar("shared")


@contextmanager
def sharing() -> Iterator[None]:
    """Within the outermost block, an object that is met twice is known for the same one."""
    token = _shared.set(_shared.get({}))
    try:
        yield
    finally:
        _shared.reset(token)


class Described(dict[str, Any]):
    """A config that, unlike its JSON, knows its class or function, which so needs no registering."""

    origin: Any


def _described(origin: Any, class_name: str, inner: Any) -> Described:
    module = module_of(origin)
    result = Described(module=module or origin.__module__, class_name=class_name, config=inner)
    result["registered_name"], result.origin = None if module else registered_name(origin), origin
    return result


def tagged(tag: str, value: Any) -> dict[str, Any]:
    return {"class_name": f"__{tag}__", "config": value}


def serialize_keras_object(obj: Any) -> Any:
    """Plain data for a layer, a model, an optimizer, a function or any other value of a config."""
    outermost = _shared.get(None) is None
    with sharing():
        config = _encoded(obj)
        if outermost and isinstance(obj, Model):
            config.update(settings=_encoded(settings_of(obj)), floatx=floatx())
        return config


def _encoded(obj: Any) -> Any:
    match obj:
        case Described():
            return obj
        case {"class_name": str(name), "config": dict(inner)} if len(obj) == 2 and name in BUILT_IN:
            return _described(BUILT_IN[name], name, _encoded(inner))
        case dict():
            return {key: _encoded(value) for key, value in obj.items()}
        case list() | tuple():
            return (tuple if isinstance(obj, tuple) else list)(map(_encoded, obj))
        case np.generic():
            return obj.item()
        case np.dtype() | type() if isinstance(obj, np.dtype) or issubclass(obj, np.generic):
            return np.dtype(obj).name
        case np.ndarray() | Tensor():
            values = {"value": np.asarray(obj).tolist(), "dtype": str(obj.dtype)}
            return tagged("tensor" if isinstance(obj, Tensor) else "numpy", values)
        case slice():
            return tagged("slice", {"start": obj.start, "stop": obj.stop, "step": obj.step})
        case _ if obj is ...:
            return tagged("ellipsis", {})
        case _ if inspect.isfunction(obj):
            return _described(obj, "function", registered_name(obj))
        case _ if hasattr(obj, "get_config") and not isinstance(obj, type):
            return _object_config(obj)
    return obj


def _builds_itself(obj: Any) -> bool:
    """Any other layer is built by the first call from the model that holds it."""
    own = isinstance(obj, Layer) and type(obj).build_from_config is not Layer.build_from_config
    return own or isinstance(obj, Model)


def _object_config(obj: Any) -> Described:
    kind = type(obj)
    inner = for_keras(kind, obj.get_config()) if module_of(kind) else obj.get_config()
    result = _described(kind, kind.__name__, _encoded(inner))
    ends = {key: inner[key] for key in ("input_layers", "output_layers")} if is_wiring(inner) else {}
    if tuples := _tuples(ends if ends or module_of(kind) else result["config"]):
        result["tuples"] = tuples  # JSON has only lists, and Keras passes over this
    if _builds_itself(obj) and (built := obj.get_build_config()):
        result["build_config"] = _encoded(built)
    if isinstance(obj, Model) and (compiled := obj.get_compile_config()):
        result["compile_config"] = _encoded(compiled)
    _, uses = _shared.get().setdefault(id(obj), (obj, []))
    uses.append(result)
    if len(uses) > 1 and isinstance(obj, Holder):
        uses[0]["shared_object_id"] = result["shared_object_id"] = id(obj)
    return result


def _tuples(x: Any) -> list[list[Any]]:
    """The path to each tuple, innermost first."""
    if isinstance(x, Described) or not isinstance(x, dict | list | tuple):
        return []
    items = x.items() if isinstance(x, dict) else enumerate(x)
    return [[key, *path] for key, item in items for path in _tuples(item)] + [[]] * isinstance(x, tuple)


def _with_tuples(x: Any, paths: list[list[Any]]) -> Any:
    below = defaultdict(list)
    for key, *rest in filter(None, paths):
        below[key].append(rest)
    x = dict(x) if isinstance(x, dict) else list(x)
    for key, rests in below.items():
        x[key] = _with_tuples(x[key], rests)
    return tuple(x) if [] in paths else x


def deserialize_keras_object(config: Any, custom_objects: Mapping[str, Any] | None = None) -> Any:
    """The object for plain data. It names only lamella's classes and functions, and those that the user gave."""
    with custom_object_scope(custom_objects), sharing():
        return _decoded(config)


def _decoded(config: Any) -> Any:
    check_entry(config)
    match config:
        case {"class_name": "__numpy__" | "__tensor__" as tag, "config": {"value": value, "dtype": dtype}}:
            return (np.array if tag == "__numpy__" else ops.array)(value, np.dtype(dtype).name)
        case {"class_name": "__tuple__", "config": list(items)}:
            return tuple(map(_decoded, items))
        case {"class_name": "__slice__", "config": dict(ends)}:
            return slice(ends["start"], ends["stop"], ends["step"])
        case {"class_name": "__ellipsis__"}:
            return ...
        case {"class_name": "__bytes__", "config": {"value": str(text)}}:
            return text.encode()
        case {"class_name": "DTypePolicy" | "FloatDTypePolicy" | "Policy", "config": {"name": name}}:
            return name
        case {"class_name": "function", "config": str(name)}:
            return getattr(config, "origin", None) or find(name, config.get("module"))
        case {"class_name": str(), "config": dict()}:
            made, key = _shared.get(), config.get("shared_object_id", object())
            if key not in made:
                made[key] = _object(config)
            return made[key]
        case dict():
            return {key: _decoded(value) for key, value in config.items()}
        case list() | tuple():
            return type(config)(map(_decoded, config))
    return config


def _object(config: Mapping[str, Any]) -> Any:
    name = config.get("registered_name") or config["class_name"]
    kind = getattr(config, "origin", None) or find(name, config.get("module"))
    if not isinstance(kind, type):
        raise ValueError(f"The config has {name!r} as a class, but it is a function.")
    arguments = _with_tuples(config["config"], config.get("tuples", []))
    arguments = arguments if is_wiring(arguments) else _decoded(arguments)
    if module_of(kind):
        arguments = from_keras(kind, arguments)
    result = made_from(kind, arguments)
    if config.get("build_config") and _builds_itself(result):
        result.build_from_config(config["build_config"])
    if config.get("compile_config"):
        result.compile_from_config(config["compile_config"])
    return result


def is_wiring(config: Mapping[str, Any]) -> bool:
    return {"layers", "input_layers", "output_layers"} <= config.keys()


def as_json(config: Any, **options: Any) -> str:
    """Refuses what could not be loaded again."""
    pending = [config]
    origins: dict[str | None, Any] = {}
    while pending:
        item = pending.pop()
        name = item["registered_name"] if isinstance(item, Described) else None
        if name and name != "<lambda>" and origins.setdefault(name, item.origin) is not item.origin:
            raise ValueError(
                f"The model holds two different things named {name!r}, which a file cannot tell apart.\n"
                "Register each under its own name with `saving.register_keras_serializable`. Or use `save_weights`."
            )
        match item:
            case {"class_name": "function", "config": "<lambda>"}:
                raise ValueError(
                    "The model holds a lambda, which a file cannot hold.\nMake it a function with a name, and decorate "
                    "that with `saving.register_keras_serializable()`. Or use `save_weights`."
                )
            case dict() if all(isinstance(key, str) for key in item):
                pending += item.values()
            case list() | tuple():
                pending += item
            case _ if not isinstance(item, str | int | float | None):
                raise TypeError(
                    f"The model's config holds {item!r}, which JSON cannot hold.\n"
                    "Give plain values, with strings for keys, from `get_config`. Or use `save_weights`."
                )
    return json.dumps(config, **options)
