"""Metrics that score each class, and then average the classes."""

from typing import Any

from lamella.core import ops
from lamella.core.convert import TensorLike, as_tensor
from lamella.core.dims import same_shape, static
from lamella.core.errors import ShapeError, require
from lamella.core.tensor import Tensor
from lamella.models.metrics.base import Tally, column_sums, histogram, registry
from lamella.optim.formulas import same_rank

AVERAGES = (None, "micro", "macro", "weighted")


@registry.add
class F1Score(Tally):
    """The harmonic mean of precision and recall, for one-hot or multi-hot targets.

    Args:
        average: None for each class's score, "macro" for their mean, "weighted" for their mean by how common
            the classes are, or "micro" for the score of all answers pooled.
        threshold: A prediction above it is positive. By default, each sample's highest is.
    """

    average: str | None = None
    threshold: float | None = None
    name: Any = "f1_score"
    dtype: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.average in AVERAGES, self, "average", self.average, f"one of {AVERAGES}")
        valid = self.threshold is None or 0 < self.threshold <= 1
        require(valid, self, "threshold", self.threshold, "None, or a number above 0 and up to 1")

    def update_state(self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike = None) -> None:
        truth, scores, weights = self._columns(y_true, y_pred, sample_weight)
        if self.threshold is None:
            require(scores.shape[-1] != 1, self, "threshold", None, "a number such as 0.5, as there is one column")
            positive = (scores >= ops.max(scores, -1, keepdims=True)) & (abs(scores) > 1e-9)
        else:
            positive = scores > self.threshold
        self._add("true_positives", column_sums(ops.where(positive, truth * weights, 0)))
        self._add("false_positives", column_sums(ops.where(positive, (1 - truth) * weights, 0)))
        self._add("false_negatives", column_sums(ops.where(positive, 0, truth * weights)))

    def result(self) -> Tensor:
        if not self.variables:
            return ops.zeros((), self.dtype)
        hits, extra, missed = (ops.sum(x) if self.average == "micro" else x.value for x in self.variables)
        score = ops.divide_no_nan(2 * hits, 2 * hits + extra + missed)
        if self.average == "weighted":
            score = ops.divide_no_nan(ops.sum(score * (hits + missed)), ops.sum(hits + missed))
        return ops.cast(ops.mean(score) if self.average else score, self.dtype)


class _Overlap(Tally):
    num_classes: int  # type: ignore[misc]
    name: Any = None
    dtype: Any = None
    ignore_class: int | None = None
    sparse_y_true: bool = True
    sparse_y_pred: bool = True
    axis: int = -1

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.num_classes > 0, self, "num_classes", self.num_classes, "a positive integer")
        self.total_cm = self.add_variable((self.num_classes,) * 2, dtype="float64", name="total_confusion_matrix")

    def update_state(self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike = None) -> None:
        true = as_tensor(y_true) if self.sparse_y_true else ops.argmax(y_true, self.axis)
        pred = as_tensor(y_pred) if self.sparse_y_pred else ops.argmax(y_pred, self.axis)
        true, pred = same_rank(true, pred)
        fix = "For scores or one-hot targets, pass `sparse_y_pred=False` or `sparse_y_true=False`."
        if not same_shape(true.shape, pred.shape):
            raise ShapeError(
                f"{self} got labels of shape {static(true.shape)}, but expected that of the predicted classes, "
                f"{static(pred.shape)}.\n{fix}"
            )
        weights = self._weights(pred, sample_weight, y_pred)
        if self.ignore_class is not None:
            weights = ops.where(ops.cast(true, "float32") == self.ignore_class, 0, weights)
        true, pred = (ops.where(weights == 0, 0, ops.cast(y, "float32")) for y in (true, pred))
        ops.check_range(true, self.num_classes, f"{self} got the label", f"{fix} Name a void label in `ignore_class`.")
        ops.check_range(pred, self.num_classes, f"{self} got the prediction", f"{fix} Round a single probability.")
        cells = ops.cast(true, "int32") * self.num_classes + ops.cast(pred, "int32")
        self.total_cm.assign_add(histogram(cells, weights, self.total_cm.shape))

    def result(self) -> Tensor:
        counts = self.total_cm.value
        both = ops.sum(ops.where(ops.eye(self.num_classes, dtype="bool"), counts, 0), 1)
        either = ops.sum(counts, 0) + ops.sum(counts, 1) - both
        scores, seen = ops.divide_no_nan(both, either), ops.cast(either > 0, "float64")
        if isinstance(self, IoU):
            scores, seen = (ops.take(x, self.target_class_ids) for x in (scores, seen))
        return ops.cast(ops.divide_no_nan(ops.sum(scores), ops.sum(seen)), self.dtype)


@registry.add
class MeanIoU(_Overlap):  # type: ignore[misc]
    """Intersection over union, averaged over the classes that occur.

    Labels and predictions are class numbers or, with `sparse_y_true` or `sparse_y_pred` off, scores along `axis`.
    Samples labelled `ignore_class` do not count.
    """


@registry.add
class IoU(_Overlap):  # type: ignore[misc]
    """`MeanIoU` over the classes in `target_class_ids`."""

    target_class_ids: Any  # type: ignore[misc]
    _follows = (("target_class_ids", "num_classes"),)

    def __post_init__(self) -> None:
        super().__post_init__()
        ids = self.target_class_ids = list(map(int, self.target_class_ids))
        valid = ids and all(0 <= x < self.num_classes for x in ids)
        require(valid, self, "target_class_ids", ids, f"classes from 0 to {self.num_classes - 1}")
