"""Where Keras's configs and lamella's differ."""

import inspect
from typing import Any

_IDLE = {
    "label_smoothing": 0.0,
    "oov_method": "floormod",
    "optional": False,
    "ragged": False,
    "renorm": False,
    "renorm_momentum": 0.99,
    "rms_scaling": False,
    "sparse": False,
}
"""Arguments that some of lamella's classes lack, with the value at which each does nothing. So does None."""

_NOT_IN_KERAS = {
    "Cropping1D": ("data_format",),
    "Discretization": ("trainable",),
    "SpatialDropout1D": ("trainable",),
    "SpatialDropout2D": ("trainable",),
    "UpSampling1D": ("data_format", "interpolation"),
    "UpSampling3D": ("interpolation",),
}
_ONE_AXIS = {"Cropping1D": "cropping", "UpSampling1D": "size", "ZeroPadding1D": "padding"}
"""Arguments that lamella keeps by axis, and Keras bare."""


def for_keras(kind: type, config: dict[str, Any]) -> dict[str, Any]:
    """Without the arguments that were left at their defaults, and that Keras may lack."""
    defaults = {name: p.default for name, p in _parameters(kind).items()} | {"data_format": "channels_last"}
    spared = {name for name, x in config.items() if x is None and name != "ngrams"}
    spared |= {"autocast", *_NOT_IN_KERAS.get(kind.__name__, ())}
    return {
        name: x[0] if name == _ONE_AXIS.get(kind.__name__) else x
        for name, x in config.items()
        if name not in spared or name not in defaults or x != defaults[name]
    }


def from_keras(kind: type, config: dict[str, Any]) -> dict[str, Any]:
    """Without the arguments that do nothing, and that lamella lacks."""
    known = _parameters(kind)
    idle = {name for name, x in config.items() if x is None or (name in _IDLE and x == _IDLE[name])}
    return {name: x for name, x in config.items() if name in known or name not in idle}


def _parameters(kind: Any) -> dict[str, inspect.Parameter]:
    signature = getattr(kind, "_signature", None) or inspect.signature(kind.__init__)
    return getattr(kind, "_parameters", {}) | dict(signature.parameters)
