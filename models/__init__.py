"""Models: layers that can be trained, evaluated and saved."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lamella.models.cloning import clone_model
from lamella.models.model import Model
from lamella.models.neural_gpu import NeuralGPUModel
from lamella.models.sequential import Sequential

if TYPE_CHECKING:
    from lamella.models.saving.archive import save_model
    from lamella.models.saving.loading import load_model, model_from_json

_IN_SAVING = {"load_model": "loading", "model_from_json": "loading", "save_model": "archive"}

__all__ = ["Model", "NeuralGPUModel", "Sequential", "clone_model", "load_model", "model_from_json", "save_model"]


def __getattr__(name: str) -> Any:
    """The code for whole files loads on first use."""
    if name not in _IN_SAVING:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"lamella.models.saving.{_IN_SAVING[name]}"), name)
