"""What no constructor's arguments tell: how each layer was built, and what was frozen or changed since."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from lamella.core.config import BUILT_IN
from lamella.core.holder import Holder
from lamella.core.operand import Operand
from lamella.core.variable import Variable
from lamella.layers.layer import Layer
from lamella.models.model import Model
from lamella.models.saving.layout import layout
from lamella.optim.optimizer import Optimizer


def settings_of(model: Model) -> dict[str, Any]:
    """By each part's path in a weights file. Parents come first."""
    settings: dict[str, Any] = {}
    parts = layout(model)
    makers = {x: [path, index] for path, part in parts.items() for index, x in enumerate(vars(part)["_created"])}
    for path, part in parts.items():
        if isinstance(part, Layer):
            learning = [variable.trainable for variable in part._own_variables()]
            settings[path] = {"trainable": part.trainable, "learning": learning, "built": part.built}
            settings[path] |= {"build": _build_arguments(part), "habits": part._habits, "now": _attributes(part)}
            settings[path]["policy"] = part.dtype_policy.name if part._half else None
            settings[path]["called"] = Model.get_build_config(model) if part is model else None
            held = {name: makers.get(x) for name, x in part._attributes().items() if isinstance(x, Variable)}
            settings[path]["tied"] = {name: maker for name, maker in held.items() if maker and maker[0] != path}
            settings[path]["rules"] = [_rules(part, variable) for variable in part._own_variables()]
        elif isinstance(part, Optimizer):
            variables, names = part._undecayed
            settings[path] = {"undecayed": [[i for i, x in enumerate(model.weights) if x in variables], names]}
    return settings


def _build_arguments(layer: Layer) -> Any:
    record = vars(layer).get("_build_record", {})
    has_own = type(layer).build not in (Layer.build, Model.build) and "input_shape" in record
    return record.get("arguments", ([record["input_shape"]], {}) if has_own else None)


def _argument_names(layer: Layer) -> set[str]:
    """Those of hand-written constructors. A field's present value is in the config."""
    constructors = [vars(kind)["__init__"] for kind in type(layer).__mro__ if "__init__" in vars(kind)]
    names = {name for x in constructors if not hasattr(x, "from_fields") for name in _names(x)}
    return (names & vars(layer).keys()) - {*layer._always_configured}


def _names(constructor: Any) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(constructor), "__code__", None)
    return code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount] if code else ()


def _is_plain(x: Any) -> bool:
    if isinstance(x, dict):
        return type(x) is dict and all(isinstance(key, str) and _is_plain(item) for key, item in x.items())
    if type(x) in (list, tuple):
        return all(map(_is_plain, x))
    origin = x if inspect.isfunction(x) else type(x)
    own = BUILT_IN.get(origin.__name__) is origin and not isinstance(x, Holder)
    return isinstance(x, str | int | float | np.number | np.bool_ | None) or own


def _attributes(layer: Layer) -> dict[str, Any]:
    """The present values of the attributes that are named for arguments, if plain or known to be new."""
    present = {name: vars(layer)[name] for name in sorted(_argument_names(layer))}
    new = {name for name in vars(layer).get("_replaced", ()) if not isinstance(present.get(name), Holder | Operand)}
    return {name: _tagged(x) for name, x in present.items() if name in new or _is_plain(x)}


def _rules(layer: Layer, weight: Variable) -> dict[str, Any]:
    """Its regularizer and constraint, if they were set since the build, or are plain and not the layer's arguments."""
    now = {"regularizer": weight.regularizer, "constraint": weight.constraint}
    first = dict(zip(now, vars(layer).get("_first_rules", {}).get(weight, now.values()), strict=True))
    given = {id(None), *map(id, vars(layer).values())}
    return {kind: x for kind, x in now.items() if x is not first[kind] or (id(x) not in given and _is_plain(x))}


def _tagged(x: Any) -> Any:
    """JSON has only lists."""
    if isinstance(x, list | tuple):
        items = list(map(_tagged, x))
        return items if isinstance(x, list) else {"class_name": "__tuple__", "config": items}
    return {key: _tagged(item) for key, item in x.items()} if isinstance(x, dict) else x


def build_from_settings(model: Model, settings: Mapping[str, Any]) -> bool:
    """Builds each layer as it was built before, with no call. False if some are not there until a call makes them."""
    parts: dict[str, Holder] = {}
    for path, saved in settings.items():
        if not saved.get("built"):
            continue
        parts = parts if path in parts else layout(model)  # a `build` may have made more layers
        if not isinstance(layer := parts.get(path), Layer):
            return False
        if saved["build"] and not layer.built:
            layer.build(*_shapes(saved["build"][0], True), **_shapes(saved["build"][1]))
        layer.built = True
        if len(layer._own_variables()) + len(saved["tied"]) < len(saved["learning"]):
            return False
    return True


def _shapes(x: Any, several: bool = False) -> Any:
    """JSON has made lists of them."""
    if isinstance(x, dict):
        return {key: _shapes(item) for key, item in x.items()}
    if not isinstance(x, list | tuple):
        return x
    return list(map(_shapes, x)) if several or not all(isinstance(n, int | None) for n in x) else tuple(x)


def apply_settings(model: Model, settings: Mapping[str, Any]) -> None:
    from lamella.models.saving.configs import deserialize_keras_object

    for path, part in (parts := layout(model)).items():
        if not (saved := settings.get(path)):
            continue
        if isinstance(part, Optimizer):
            indices, names = saved["undecayed"]
            part.exclude_from_weight_decay([model.weights[index] for index in indices], names)
        elif isinstance(part, Layer):
            vars(part)["trainable"] = saved["trainable"]  # an assignment would pass it on
            if saved["called"]:  # Keras builds the model from it, if it is saved again
                vars(part).setdefault("_build_record", {}).update(saved["called"])
            if saved["policy"]:  # a constructor need not pass it on
                part.dtype_policy = saved["policy"]
            part._habits = tuple(saved["habits"])
            for name in saved["now"].keys() & _argument_names(part):
                setattr(part, name, deserialize_keras_object(saved["now"][name]))
            for name, (maker, index) in saved["tied"].items():
                if name in vars(part) and maker in parts and (created := vars(parts[maker])["_created"][index:]):
                    setattr(part, name, created[0])
            for variable, learns, rules in zip(part._own_variables(), saved["learning"], saved["rules"], strict=False):
                variable.trainable = learns
                for kind in rules.keys() & {"regularizer", "constraint"}:
                    setattr(variable, kind, deserialize_keras_object(rules[kind]))
