"""Models: layers that can be trained, evaluated and saved."""

from lamella.models.cloning import clone_model
from lamella.models.model import Model
from lamella.models.neural_gpu import NeuralGPUModel
from lamella.models.saving.archive import save_model
from lamella.models.saving.loading import load_model, model_from_json
from lamella.models.sequential import Sequential

__all__ = ["Model", "NeuralGPUModel", "Sequential", "clone_model", "load_model", "model_from_json", "save_model"]
