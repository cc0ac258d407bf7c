"""What no constructor's arguments tell: how each layer was built, and what is frozen or spared from decay."""

from collections.abc import Mapping
from typing import Any

from lamella.core.holder import Holder
from lamella.layers.layer import Layer
from lamella.models.model import Model
from lamella.models.saving.layout import layout
from lamella.optim.optimizer import Optimizer


def settings_of(model: Model) -> dict[str, Any]:
    """Plain data, by each part's path in a weights file. Parents come first."""
    settings: dict[str, Any] = {}
    for path, part in layout(model).items():
        if isinstance(part, Layer):
            learning = [variable.trainable for variable in part._own_variables()]
            settings[path] = {"trainable": part.trainable, "learning": learning, "built": part.built}
            settings[path]["build"] = vars(part).get("_build_arguments")
        elif isinstance(part, Optimizer):
            variables, names = part._undecayed
            settings[path] = {"undecayed": [[i for i, x in enumerate(model.weights) if x in variables], names]}
    return settings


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
        if len(layer._own_variables()) < len(saved["learning"]):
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
    for path, part in layout(model).items():
        if not (saved := settings.get(path)):
            continue
        if isinstance(part, Optimizer):
            indices, names = saved["undecayed"]
            part.exclude_from_weight_decay([model.weights[index] for index in indices], names)
        else:
            vars(part)["trainable"] = saved["trainable"]  # an assignment would pass it on
            for variable, learning in zip(part._own_variables(), saved["learning"], strict=False):
                variable.trainable = learning
