"""Whole models in files, and objects as plain data."""

from typing import TYPE_CHECKING, Any

from lamella import models
from lamella.models.saving.configs import deserialize_keras_object, serialize_keras_object
from lamella.models.saving.names import custom_object_scope, get_custom_objects, register_keras_serializable

if TYPE_CHECKING:
    from lamella.models import load_model, save_model

__all__ = [
    "custom_object_scope", "deserialize_keras_object", "get_custom_objects", "load_model",
    "register_keras_serializable", "save_model", "serialize_keras_object",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(models, name)
