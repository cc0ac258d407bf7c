"""Activation functions."""

from lamella.core.config import serialize
from lamella.core.ops import (
    elu, hard_sigmoid, leaky_relu, log_softmax, relu6, selu, sigmoid, silu, softmax, softplus, softsign, swish, tanh,
)
from lamella.layers.activations import exponential, gelu, get, linear, mish, relu, saturating_sigmoid

deserialize = get

__all__ = [
    "deserialize", "elu", "exponential", "gelu", "get", "hard_sigmoid", "leaky_relu", "linear", "log_softmax", "mish",
    "relu", "relu6", "saturating_sigmoid", "selu", "serialize", "sigmoid", "silu", "softmax", "softplus", "softsign",
    "swish", "tanh",
]
