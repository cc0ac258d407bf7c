"""Cross-entropies, element by element or row by row. After `sigmoid` or `softmax`, they use its logits."""

from functools import partial

from lamella.core import primitives as p
from lamella.core.convert import TensorLike, as_tensor, floating
from lamella.core.dims import Shape, same_shape, static
from lamella.core.dtypes import epsilon
from lamella.core.errors import OutOfRangeError, ShapeError
from lamella.core.graph.symbolic import deferrable
from lamella.core.ops import reductions
from lamella.core.ops.arithmetic import clip, log
from lamella.core.ops.indexing import check_range
from lamella.core.ops.nn import log_softmax, one_hot, softplus
from lamella.core.ops.shapes import moveaxis
from lamella.core.precision import full_precision
from lamella.core.tensor import Tensor


def known_logits(output: Tensor, kind: str, from_logits: bool) -> Tensor | None:
    """The scores behind the predictions, if they are known."""
    if output._keras_logits and output._keras_logits[0] == kind:
        return output._keras_logits[1]
    return output if from_logits else None


def log_probabilities(output: Tensor, from_logits: bool, axis: int) -> Tensor:
    if (logits := known_logits(output, "softmax" if axis in (-1, output.ndim - 1) else "", from_logits)) is not None:
        return log_softmax(logits, axis)
    return log(clip(output / reductions.sum(output, axis, keepdims=True), epsilon(), 1 - epsilon()))


def binary_logs(output: Tensor, from_logits: bool) -> tuple[Tensor, Tensor]:
    """The logarithms of the chances of 1 and of 0."""
    if (logits := known_logits(output, "sigmoid", from_logits)) is not None:
        return -softplus(-logits), -softplus(logits)
    output = clip(output, epsilon(), 1 - epsilon())
    return log(output), log(1 - output)


def _fitting(who: str, target: Tensor, shape: Shape) -> Tensor:
    if not same_shape(target.shape, shape):
        raise ShapeError(f"{who} got a target of shape {static(target.shape)}, but expected {static(shape)}.")
    return target


def _not_a_probability(who: str, value: float) -> Exception:
    return OutOfRangeError(
        f"{who} got the label {value}, but expected a number from 0 to 1.\n"
        "Code the two classes as 0 and 1; for more, use `sparse_categorical_crossentropy`."
    )


def check_chances(who: str, target: Tensor) -> None:
    p.check(~((target < 0) | (target > 1)), target, partial(_not_a_probability, who))


@deferrable
def binary_crossentropy(target: TensorLike, output: TensorLike, from_logits: bool = False) -> Tensor:
    """`-(target * log(output) + (1 - target) * log(1 - output))`, for each element."""
    (output,) = floating(full_precision(output))
    target = _fitting("binary_crossentropy", as_tensor(target, output.dtype), output.shape)
    check_chances("binary_crossentropy", target)
    yes, no = binary_logs(output, from_logits)
    return p.NEGATIVE(target * yes + (1 - target) * no)


@deferrable
def categorical_crossentropy(
    target: TensorLike, output: TensorLike, from_logits: bool = False, axis: int = -1
) -> Tensor:
    """`-sum(target * log(output))` along `axis`, for one-hot or soft targets."""
    logs = log_probabilities(floating(full_precision(output))[0], from_logits, axis)
    target = _fitting("categorical_crossentropy", as_tensor(target, logs.dtype), logs.shape)
    return p.NEGATIVE(reductions.sum(target * p.only((target != 0) | (logs > -float("inf")), logs), axis))


@deferrable
def sparse_categorical_crossentropy(
    target: TensorLike, output: TensorLike, from_logits: bool = False, axis: int = -1
) -> Tensor:
    """`-log(output[target])`, where `target` holds class numbers along `axis`."""
    who, target = "sparse_categorical_crossentropy", as_tensor(target)
    logs = moveaxis(log_probabilities(floating(full_precision(output))[0], from_logits, axis), axis, -1)
    target = _fitting(who, target[..., 0] if target.shape[logs.ndim - 1 :] == (1,) else target, logs.shape[:-1])
    check_range(target, logs.shape[-1], f"{who} got the label", "Number the classes from 0, with a score for each.")
    return p.NEGATIVE(reductions.sum(p.only(one_hot(target, logs.shape[-1], dtype="bool"), logs), -1))
