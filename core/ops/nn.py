"""Activation functions, and other building blocks of networks."""

import math
from typing import Any

from lamella.core import primitives as p
from lamella.core.compiler.hot import compiled_when_hot
from lamella.core.convert import TensorLike, as_tensor, floating
from lamella.core.dims import Dim, product, static
from lamella.core.dtypes import standardize_dtype
from lamella.core.errors import ShapeError, require
from lamella.core.graph.symbolic import deferrable
from lamella.core.ops import reductions
from lamella.core.ops.arithmetic import erf, exp, expm1, log, log1p, stop_gradient, tanh, where
from lamella.core.ops.shapes import Axes, as_axis, expand_dims, moveaxis, reshape
from lamella.core.precision import full_precision, in_full_precision
from lamella.core.tensor import Tensor


@deferrable
@compiled_when_hot(1)
def relu(x: TensorLike) -> Tensor:
    """`max(x, 0)`. The gradient at 0 is 0, and NaN passes through."""
    return p.RELU(as_tensor(x))


@deferrable
@compiled_when_hot(4)
def relu6(x: TensorLike) -> Tensor:
    """`clip(x, 0, 6)`."""
    x = as_tensor(x)
    return where(x >= 6, 6, p.RELU(x))


@deferrable
@compiled_when_hot(4)
def leaky_relu(x: TensorLike, negative_slope: float = 0.2) -> Tensor:
    """`x`, or below 0 `negative_slope * x`."""
    (x,) = floating(x)
    return where(x >= 0, x, negative_slope * x)


@deferrable
@compiled_when_hot(8)
def elu(x: TensorLike, alpha: float = 1.0) -> Tensor:
    """`x`, or below 0 `alpha * (exp(x) - 1)`."""
    (x,) = floating(x)
    return where(x > 0, x, alpha * expm1(where(x > 0, 0, x)))


@deferrable
def selu(x: TensorLike) -> Tensor:
    """`1.0507 * elu(x, 1.6733)`, which keeps a mean of 0 and a variance of 1."""
    return p.MULTIPLY(*floating(1.0507009873554805, elu(as_tensor(x), 1.6732632423543772)))


@compiled_when_hot(2)
def _sigmoid(x: Tensor) -> Tensor:
    return p.SIGMOID(x)


@deferrable
def sigmoid(x: TensorLike) -> Tensor:
    """`1 / (1 + exp(-x))`. The result remembers `x`, which cross-entropy then uses."""
    (x,) = floating(x)
    y = _sigmoid(x)
    y._keras_logits = "sigmoid", x
    return y


@deferrable
def hard_sigmoid(x: TensorLike) -> Tensor:
    """`clip(x / 6 + 0.5, 0, 1)`."""
    return p.DIVIDE(*floating(relu6(as_tensor(x) + 3), 6))


@deferrable
@compiled_when_hot(4)
def silu(x: TensorLike) -> Tensor:
    """`x * sigmoid(x)`."""
    (x,) = floating(x)
    return p.MULTIPLY(x, p.SIGMOID(x))


swish = silu


@deferrable
@compiled_when_hot(8)
def softplus(x: TensorLike) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    (x,) = floating(x)
    return p.ADD(p.RELU(x), log1p(exp(where(x > 0, -x, x))))


@deferrable
def softsign(x: TensorLike) -> Tensor:
    """`x / (1 + abs(x))`."""
    (x,) = floating(x)
    return p.DIVIDE(x, 1 + abs(x))


@deferrable
@in_full_precision
@compiled_when_hot(12)
def gelu(x: TensorLike, approximate: bool = True) -> Tensor:
    """`x` times the normal distribution function of `x`, or its approximation by `tanh`."""
    (x,) = floating(x)
    odd = tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)) if approximate else erf(x * math.sqrt(0.5))
    return p.MULTIPLY(0.5 * x, 1 + odd)


def _shifted(x: Tensor, axis: Axes) -> Tensor:
    return p.SUBTRACT(x, stop_gradient(reductions.max(x, axis, keepdims=True)))


@compiled_when_hot(8)
def _softmax(x: Tensor, axis: Axes) -> Tensor:
    weights = exp(_shifted(x, axis))
    return p.DIVIDE(weights, reductions.sum(weights, axis, keepdims=True))


@deferrable
@in_full_precision
def softmax(x: TensorLike, axis: Axes = -1) -> Tensor:
    """`exp(x)`, scaled to sum to 1. The result remembers `x`, which cross-entropy then uses."""
    (x,) = floating(x)
    y = _softmax(x, axis)
    if axis in (-1, x.ndim - 1):
        y._keras_logits = "softmax", x
    return y


@deferrable
@in_full_precision
@compiled_when_hot(8)
def log_softmax(x: TensorLike, axis: Axes = -1) -> Tensor:
    """`log(softmax(x))`, without overflow."""
    shifted = _shifted(floating(x)[0], axis)
    return p.SUBTRACT(shifted, log(reductions.sum(exp(shifted), axis, keepdims=True)))


@deferrable
def one_hot(x: TensorLike, num_classes: Any, axis: int = -1, dtype: Any = None, sparse: bool = False) -> Tensor:
    """Marks class `x` along a new axis. A class out of range marks none."""
    require(not sparse, "one_hot", "sparse", sparse, "False: its result is dense")
    marks = expand_dims(full_precision(as_tensor(x)), -1) == p.Iota(num_classes, "int32")()
    return moveaxis(p.cast(marks, standardize_dtype(dtype)), -1, axis)


def check_maxout(who: object, num_units: int | None, group_size: int | None) -> int:
    """The one of the two that was given."""
    given = [size for size in (num_units, group_size) if size is not None]
    valid = len(given) == 1 and hasattr(given[0], "__index__") and given[0] > 0
    require(valid, who, "(num_units, group_size)", (num_units, group_size), "exactly one, a positive integer")
    return int(given[0])


@deferrable
def maxout(x: TensorLike, num_units: int | None = None, axis: int = -1, group_size: int | None = None) -> Tensor:
    """The greatest of each group of neighbours along `axis`: `y[j] = max(x[j*k : (j+1)*k])`.

    Give `num_units`, the number of groups, or `group_size`, which is k. Ties share the gradient.

    >>> maxout([[1, 5, 2, 8, 3, 4]], num_units=2).numpy()
    array([[5, 8]], dtype=int32)
    """
    x, divisor = as_tensor(x), check_maxout("maxout", num_units, group_size)
    position = as_axis(axis, x.ndim)
    require(position > 0, "maxout", "axis", axis, "any but the batch axis")
    size = x.shape[position]
    if isinstance(size, Dim) or size % divisor:
        raise ShapeError(
            f"maxout got {static([size])[0]} channels on axis {axis}, but expected a fixed multiple of {divisor}.\n"
            "Change the width of the layer before it, or the number of groups."
        )
    groups = (size // divisor, divisor) if num_units is None else (divisor, size // divisor)
    return reductions.max(reshape(x, (*x.shape[:position], *groups, *x.shape[position + 1 :])), position + 1)


@deferrable
def flatten_outer_dims(x: TensorLike) -> Tensor:
    """The matrix with a row for each vector along the last axis.

    >>> flatten_outer_dims([[[1, 2]], [[3, 4]]]).shape
    (2, 2)
    """
    x = as_tensor(x)
    require(x.ndim, "flatten_outer_dims", "x.shape", x.shape, "at least one axis")
    return p.Reshape((product(x.shape[:-1]), x.shape[-1]))(x)
