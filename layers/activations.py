"""Activation functions, and their names."""

from typing import Any, TypeAlias

from lamella.core import ops
from lamella.core.config import Registry
from lamella.core.convert import TensorLike

ActivationLike: TypeAlias = Any
"""A function, its name, or None for `linear`."""


def linear(x: TensorLike) -> Any:
    """`x` itself."""
    return x


def relu(x: TensorLike, negative_slope: float = 0.0, max_value: float | None = None, threshold: float = 0.0) -> Any:
    """`x` above `threshold`, up to `max_value`; below it, `negative_slope * (x - threshold)`."""
    y = ops.relu(x) if threshold == 0 else ops.where(ops.less_equal(x, threshold), 0, x)
    y = y if max_value is None else ops.minimum(y, max_value)
    return y if negative_slope == 0 else y - negative_slope * ops.relu(ops.subtract(threshold, x))


def gelu(x: TensorLike, approximate: bool = False) -> Any:
    """`x` times the normal distribution function of `x`, or its approximation by `tanh`."""
    return ops.gelu(x, approximate)


def exponential(x: TensorLike) -> Any:
    """`exp(x)`."""
    return ops.exp(x)


def mish(x: TensorLike) -> Any:
    """`x * tanh(softplus(x))` (Misra, 2019)."""
    return ops.multiply(x, ops.tanh(ops.softplus(x)))


def saturating_sigmoid(x: TensorLike) -> Any:
    """`clip(1.2 * sigmoid(x) - 0.1, 0, 1)`: a gate that can be wholly open or shut (Kaiser and Sutskever, 2016)."""
    return ops.clip(1.2 * ops.sigmoid(x) - 0.1, 0, 1)


def keras2_hard_sigmoid(x: TensorLike) -> Any:
    """`clip(0.2 * x + 0.5, 0, 1)`: what Keras 2 meant by `hard_sigmoid`."""
    return ops.clip(ops.multiply(x, 0.2) + 0.5, 0, 1)


_registry = Registry("activation")
for _function in linear, relu, gelu, exponential, mish, saturating_sigmoid, keras2_hard_sigmoid:
    _registry.add(_function)
_FROM_OPS = "elu hard_sigmoid leaky_relu log_softmax relu6 selu sigmoid silu softmax softplus softsign swish tanh"
for _name in _FROM_OPS.split():
    _registry.add(getattr(ops, _name), _name)


def get(identifier: ActivationLike) -> Any:
    """The function for a name."""
    return linear if identifier is None else _registry.get(identifier)
