"""Keras-style layers and models on a compiled tensor engine."""

from lamella import (
    _left_out, activations, backend, callbacks, config, constraints, datasets, distribution, errors, initializers,
    layers, losses, metrics, mixed_precision, models, ops, optimizers, preprocessing, random, regularizers, saving,
    tree, utils, wrappers,
)
from lamella.core.compiler.jit import jit
from lamella.core.device import device
from lamella.core.graph.autodiff import GradientTape, custom_gradient, grad, value_and_grad
from lamella.core.graph.symbolic import KerasTensor
from lamella.core.naming import name_scope
from lamella.core.numeric import check_gradients
from lamella.core.precision import DTypePolicy
from lamella.core.sparse import SparseTensor
from lamella.core.tensor import Tensor
from lamella.core.transforms import jacobian, vmap
from lamella.core.variable import Variable
from lamella.layers import Input, InputSpec, Layer
from lamella.models import Model, Sequential
from lamella.models.metrics import Metric
from lamella.optim.losses import Loss
from lamella.optim.optimizer import Optimizer

__version__ = "0.1.0"
vars(layers).update(serialize=saving.serialize_keras_object, deserialize=saving.deserialize_keras_object)
_left_out.install()


def version() -> str:
    """lamella's own version, not that of Keras."""
    return __version__


__all__ = [
    "DTypePolicy",
    "GradientTape", "Input", "InputSpec", "KerasTensor", "Layer", "Loss", "Metric", "Model", "Optimizer", "Sequential",
    "SparseTensor", "Tensor", "Variable", "activations", "backend", "callbacks", "check_gradients", "config",
    "constraints", "custom_gradient", "datasets", "device", "distribution", "errors", "grad", "initializers",
    "jacobian", "jit", "layers", "losses", "metrics", "mixed_precision", "models", "name_scope", "ops", "optimizers",
    "preprocessing", "random", "regularizers", "saving", "tree", "utils", "value_and_grad", "version", "vmap",
    "wrappers",
]
