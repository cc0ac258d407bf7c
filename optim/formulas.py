"""The losses as functions of `(y_true, y_pred)`, with one value for each sample."""

import math
from typing import Any

from lamella.core import ops
from lamella.core.convert import TensorLike, as_tensor, floating
from lamella.core.dims import Shape, same, same_shape, static
from lamella.core.dtypes import epsilon
from lamella.core.errors import ShapeError, require
from lamella.core.ops.entropy import binary_logs, check_chances, known_logits, log_probabilities
from lamella.core.precision import full_precision
from lamella.core.tensor import Tensor


def same_rank(y_true: Tensor, y_pred: Tensor) -> tuple[Tensor, Tensor]:
    """Makes `(n,)` and `(n, 1)` agree, so that they never broadcast to `(n, n)`."""
    if y_true.ndim == y_pred.ndim + 1 and y_true.shape[-1] == 1:
        return (y_true, _reshaped(y_pred, (*y_pred.shape, 1))) if y_pred.ndim == 1 else (y_true[..., 0], y_pred)
    if y_pred.ndim == y_true.ndim + 1 and y_pred.shape[-1] == 1:
        return (y_true[:, None], y_pred) if y_true.ndim == 1 else (y_true, _reshaped(y_pred, y_pred.shape[:-1]))
    return y_true, y_pred


def _reshaped(y_pred: Tensor, shape: Shape) -> Tensor:
    result = ops.reshape(y_pred, shape)
    if (logits := known_logits(y_pred, "sigmoid", False)) is not None:
        result._keras_logits = "sigmoid", ops.reshape(logits, shape)
    return result


def paired(who: str, y_true: TensorLike, y_pred: TensorLike, fix: str = "") -> tuple[Tensor, Tensor]:
    """Targets and predictions as floats of one type and shape."""
    (y_pred,) = floating(full_precision(y_pred))
    y_true, y_pred = same_rank(as_tensor(y_true, y_pred.dtype), y_pred)
    if not same_shape(y_true.shape, y_pred.shape):
        raise ShapeError(
            f"{who} got targets of shape {static(y_true.shape)}, but expected the predictions' shape, "
            f"{static(y_pred.shape)}.\n{fix or 'Change the targets, or the units of the last layer.'}"
        )
    return y_true, y_pred


def labels(who: str, y_true: TensorLike, y_pred: Tensor) -> Tensor:
    """One class number for each row of scores."""
    y_true = as_tensor(y_true)
    if y_true.ndim == y_pred.ndim and y_true.ndim and same(y_true.shape[-1], 1):
        y_true = y_true[..., 0]
    if not y_pred.ndim or not same_shape(y_true.shape, y_pred.shape[:-1]):
        raise ShapeError(
            f"{who} got labels of shape {static(y_true.shape)}, but expected {static(y_pred.shape[:-1])}: one class "
            "number for each row of scores.\nFor one-hot targets, use the version without `sparse`."
        )
    return as_tensor(y_true)


def _error(who: str, y_true: TensorLike, y_pred: TensorLike) -> Any:
    y_true, y_pred = paired(who, y_true, y_pred)
    return y_pred - y_true


def mean_squared_error(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """`mean((y_pred - y_true) ** 2)`."""
    return ops.mean(ops.square(_error("mean_squared_error", y_true, y_pred)), -1)


def mean_absolute_error(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """`mean(abs(y_pred - y_true))`."""
    return ops.mean(abs(_error("mean_absolute_error", y_true, y_pred)), -1)


def mean_absolute_percentage_error(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """`100 * mean(abs((y_pred - y_true) / y_true))`."""
    y_true, y_pred = paired("mean_absolute_percentage_error", y_true, y_pred)
    return ops.multiply(100.0, ops.mean(abs((y_true - y_pred) / ops.maximum(abs(y_true), epsilon())), -1))


def mean_squared_logarithmic_error(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """`mean((log1p(y_pred) - log1p(y_true)) ** 2)`."""
    true, pred = (
        ops.log1p(ops.maximum(y, epsilon())) for y in paired("mean_squared_logarithmic_error", y_true, y_pred)
    )
    return ops.mean(ops.square(pred - true), -1)


def huber(y_true: TensorLike, y_pred: TensorLike, delta: float = 1.0) -> Tensor:
    """Half the squared error up to `delta`, and linear beyond."""
    size = abs(_error("huber", y_true, y_pred))
    return ops.mean(ops.where(size <= delta, 0.5 * size * size, delta * size - 0.5 * delta * delta), -1)


def log_cosh(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """`mean(log(cosh(y_pred - y_true)))`."""
    error = _error("log_cosh", y_true, y_pred)
    return ops.mean(error + ops.softplus(-2 * error) - math.log(2), -1)


def poisson(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """`mean(y_pred - y_true * log(y_pred))`."""
    y_true, y_pred = paired("poisson", y_true, y_pred)
    return ops.mean(y_pred - y_true * ops.log(y_pred + epsilon()), -1)


def kl_divergence(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """`sum(y_true * log(y_true / y_pred))`."""
    true, pred = (ops.clip(y, epsilon(), 1) for y in paired("kl_divergence", y_true, y_pred))
    return ops.sum(true * ops.log(true / pred), -1)


def _class_shares(
    who: str, y_true: TensorLike, y_pred: TensorLike, label_smoothing: float, axis: int, fix: str
) -> tuple[Tensor, Tensor]:
    y_true, y_pred = paired(who, y_true, y_pred, fix)
    if y_pred.shape[axis] == 1:
        raise ShapeError(f"{who} got 1 class, but expected several.\nUse `{who.replace('categorical', 'binary')}`.")
    if label_smoothing:
        y_true = y_true * (1 - label_smoothing) + ops.divide(label_smoothing, y_true.shape[axis])
    return y_true, y_pred


def categorical_crossentropy(
    y_true: TensorLike, y_pred: TensorLike, from_logits: bool = False, label_smoothing: float = 0.0, axis: int = -1
) -> Tensor:
    """`-sum(y_true * log(y_pred))`, for one-hot or soft targets."""
    fix = "For class numbers, use `sparse_categorical_crossentropy`."
    y_true, y_pred = _class_shares("categorical_crossentropy", y_true, y_pred, label_smoothing, axis, fix)
    return ops.negative(ops.sum(ops.where(y_true == 0, 0, y_true * log_probabilities(y_pred, from_logits, axis)), axis))


def _focus(miss: Any, gamma: float) -> Any:
    return ops.maximum(miss, epsilon()) ** gamma  # at 0, a power below 1 has no finite slope


def categorical_focal_crossentropy(
    y_true: TensorLike,
    y_pred: TensorLike,
    alpha: Any = 0.25,
    gamma: float = 2.0,
    from_logits: bool = False,
    label_smoothing: float = 0.0,
    axis: int = -1,
) -> Tensor:
    """Cross-entropy times `alpha * (1 - y_pred) ** gamma` (Lin et al., 2017). `alpha` may differ by class."""
    who, fix = "categorical_focal_crossentropy", "Give one-hot targets, from `utils.to_categorical`."
    y_true, y_pred = _class_shares(who, y_true, y_pred, label_smoothing, axis, fix)
    y_true, logs = (ops.moveaxis(x, axis, -1) for x in (y_true, log_probabilities(y_pred, from_logits, axis)))
    factor = as_tensor(alpha, y_pred.dtype)
    fits = not factor.ndim or factor.shape[-1] == 1 or same(factor.shape[-1], logs.shape[-1])
    require(fits, who, "alpha", alpha, "one number, or one for each class")
    return ops.negative(
        ops.sum(ops.where(y_true == 0, 0, y_true * logs) * factor * _focus(1 - ops.exp(logs), gamma), -1)
    )


def sparse_categorical_crossentropy(
    y_true: TensorLike, y_pred: TensorLike, from_logits: bool = False, ignore_class: int | None = None, axis: int = -1
) -> Tensor:
    """`-log(y_pred[label])`. Samples of `ignore_class` are masked out."""
    scores = ops.moveaxis(log_probabilities(floating(full_precision(y_pred))[0], from_logits, axis), axis, -1)
    classes = labels("sparse_categorical_crossentropy", y_true, scores)
    counted = classes if ignore_class is None else ops.where(classes == ignore_class, 0, classes)
    fix = "Number the classes from 0, and give the last layer one unit for each."
    ops.check_range(counted, scores.shape[-1], "sparse_categorical_crossentropy got the label", fix)
    chosen = ops.one_hot(classes, scores.shape[-1], dtype="bool")
    result = ops.negative(ops.sum(ops.where(chosen, scores, 0), -1))
    if ignore_class is not None:
        result = ops.where(classes == ignore_class, 0, result)
        result._keras_mask = classes != ignore_class
    return result


def _chances(who: str, y_true: TensorLike, y_pred: TensorLike, label_smoothing: float) -> tuple[Tensor, Tensor]:
    y_true, y_pred = paired(who, y_true, y_pred)
    check_chances(who, y_true)
    return y_true * (1 - label_smoothing) + 0.5 * label_smoothing if label_smoothing else y_true, y_pred


def binary_crossentropy(
    y_true: TensorLike, y_pred: TensorLike, from_logits: bool = False, label_smoothing: float = 0.0, axis: int = -1
) -> Tensor:
    """`-mean(y_true * log(y_pred) + (1 - y_true) * log(1 - y_pred))`."""
    y_true, y_pred = _chances("binary_crossentropy", y_true, y_pred, label_smoothing)
    yes, no = binary_logs(y_pred, from_logits)
    return ops.mean(-(y_true * yes + (1 - y_true) * no), axis)


def binary_focal_crossentropy(
    y_true: TensorLike,
    y_pred: TensorLike,
    apply_class_balancing: bool = False,
    alpha: float = 0.25,
    gamma: float = 2.0,
    from_logits: bool = False,
    label_smoothing: float = 0.0,
    axis: int = -1,
) -> Tensor:
    """Cross-entropy times `miss ** gamma`. Balancing weights a label of 1 by `alpha`, and 0 by `1 - alpha`."""
    y_true, y_pred = _chances("binary_focal_crossentropy", y_true, y_pred, label_smoothing)
    yes, no = binary_logs(y_pred, from_logits)
    values = -(y_true * yes + (1 - y_true) * no) * _focus(y_true * ops.exp(no) + (1 - y_true) * ops.exp(yes), gamma)
    return ops.mean(values * (y_true * alpha + (1 - y_true) * (1 - alpha)) if apply_class_balancing else values, axis)


def _shortfall(who: str, y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    y_true, y_pred = paired(who, y_true, y_pred)
    signs = ops.where(ops.all((y_true == 0) | (y_true == 1)), 2 * y_true - 1, y_true)
    return ops.maximum(1 - signs * y_pred, 0)


def hinge(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """`mean(max(1 - y_true * y_pred, 0))`, for labels of -1 and 1. Labels of 0 and 1 stand for those."""
    return ops.mean(_shortfall("hinge", y_true, y_pred), -1)


def squared_hinge(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """Like `hinge`, with each term squared."""
    return ops.mean(ops.square(_shortfall("squared_hinge", y_true, y_pred)), -1)


def categorical_hinge(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """How far the true class is from leading the others, and 0, by 1."""
    y_true, y_pred = paired("categorical_hinge", y_true, y_pred)
    return ops.maximum(ops.max((1 - y_true) * y_pred, -1) - ops.sum(y_true * y_pred, -1) + 1, 0)


def cosine_similarity(y_true: TensorLike, y_pred: TensorLike, axis: int = -1) -> Tensor:
    """Minus the cosine of the angle between the two, so that less is better. It is 0 for a vector of zeros."""
    true, pred = (
        y * ops.rsqrt(ops.maximum(ops.sum(y * y, axis, keepdims=True), epsilon() ** 2))
        for y in paired("cosine_similarity", y_true, y_pred)
    )
    return ops.negative(ops.sum(true * pred, axis))


def dice(y_true: TensorLike, y_pred: TensorLike, axis: Any = None) -> Tensor:
    """`1 - 2 * sum(y_true * y_pred) / sum(y_true + y_pred)`, by default over the whole batch."""
    true, pred = paired("dice", y_true, y_pred)
    return ops.subtract(1, 2 * ops.sum(true * pred, axis) / (ops.sum(true + pred, axis) + epsilon()))


FORMULAS = {
    mean_squared_error: ("mse",),
    mean_absolute_error: ("mae",),
    mean_absolute_percentage_error: ("mape",),
    mean_squared_logarithmic_error: ("msle",),
    huber: (),
    log_cosh: ("logcosh",),
    poisson: (),
    kl_divergence: ("kld",),
    categorical_crossentropy: (),
    sparse_categorical_crossentropy: (),
    binary_crossentropy: ("bce",),
    binary_focal_crossentropy: (),
    categorical_focal_crossentropy: (),
    hinge: (),
    squared_hinge: (),
    categorical_hinge: (),
}
"""Each is both a loss and a metric, under its own name and these."""
