"""Whole models in files, and objects as plain data."""

from lamella.models.saving.archive import save_model
from lamella.models.saving.configs import deserialize_keras_object, serialize_keras_object
from lamella.models.saving.loading import load_model
from lamella.models.saving.names import custom_object_scope, get_custom_objects, register_keras_serializable

__all__ = [
    "custom_object_scope", "deserialize_keras_object", "get_custom_objects", "load_model",
    "register_keras_serializable", "save_model", "serialize_keras_object",
]
