"""Activation functions, and their names."""

from typing import Any, TypeAlias

from lamella.core import ops
from lamella.core.config import Registry
from lamella.core.convert import TensorLike
from lamella.core.ops import (
    elu,
    hard_sigmoid,
    leaky_relu,
    log_softmax,
    relu6,
    selu,
    sigmoid,
    silu,
    softmax,
    softplus,
    softsign,
    swish,
    tanh,
)

__all__ = [
    "elu", "exponential", "gelu", "get", "hard_sigmoid", "leaky_relu", "linear", "log_softmax", "mish", "relu", "relu6",
    "selu", "sigmoid", "silu", "softmax", "softplus", "softsign", "swish", "tanh",
]  # fmt: skip

ActivationLike: TypeAlias = Any
"""A function, its name, or None for `linear`."""


def linear(x: TensorLike) -> Any:
    return x


def relu(x: TensorLike, negative_slope: float = 0.0, max_value: float | None = None, threshold: float = 0.0) -> Any:
    """`x` above `threshold`, up to `max_value`; below it, `negative_slope * (x - threshold)`."""
    y = ops.relu(x) if threshold == 0 else ops.where(ops.less_equal(x, threshold), 0, x)
    y = y if max_value is None else ops.minimum(y, max_value)
    return y if negative_slope == 0 else y - negative_slope * ops.relu(ops.subtract(threshold, x))


def gelu(x: TensorLike, approximate: bool = False) -> Any:
    return ops.gelu(x, approximate)


def exponential(x: TensorLike) -> Any:
    return ops.exp(x)


def mish(x: TensorLike) -> Any:
    return ops.multiply(x, tanh(softplus(x)))


_registry = Registry("activation")
for _name in __all__:
    if _name != "get":
        _registry.add(globals()[_name], _name)


def get(identifier: ActivationLike) -> Any:
    """The function for a name."""
    return linear if identifier is None else _registry.get(identifier)
