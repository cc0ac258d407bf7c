"""Counts of right and wrong answers to yes-or-no questions, at a few thresholds."""

from typing import Any, ClassVar

from lamella.core import ops
from lamella.core.convert import TensorLike, as_tensor
from lamella.core.errors import require
from lamella.core.tensor import Tensor
from lamella.models.metrics.base import Tally, column_sums, registry

CELLS = {
    "true_positives": (True, True),
    "false_positives": (False, True),
    "true_negatives": (False, False),
    "false_negatives": (True, False),
}
"""For each kind of answer: whether the label is positive, and whether the prediction is."""


class _Counts(Tally):
    """A prediction above a threshold is positive. `thresholds` is one or a list, and 0.5 by default."""

    _cells: ClassVar[tuple[str, ...]]
    thresholds: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        cuts = self._cuts = as_tensor(0.5 if self.thresholds is None else self.thresholds, "float64").numpy().ravel()
        require(((cuts >= 0) & (cuts <= 1)).all(), self, "thresholds", self.thresholds, "numbers from 0 to 1")
        for cell in self._cells:
            setattr(self, cell, self.add_variable(cuts.shape, dtype="float64", name=cell))

    def update_state(self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike = None) -> None:
        actual, predicted, weights = self._answers(*self._columns(y_true, y_pred, sample_weight))
        for cell in self._cells:
            label, answer = CELLS[cell]
            cases = (actual if label else ~actual) & (predicted if answer else ~predicted)
            self._add(cell, column_sums(ops.where(cases, weights, 0)))

    def _answers(self, truth: Tensor, scores: Tensor, weights: Tensor) -> list[Any]:
        """Labels, predictions and weights, with one more axis for the thresholds."""
        return [truth[..., None] != 0, scores[..., None] > self._cuts, weights[..., None]]

    def result(self) -> Tensor:
        first, *others = (getattr(self, cell) for cell in self._cells)
        value = ops.cast(ops.divide_no_nan(first, first + others[0]) if others else first, self.dtype)
        return ops.reshape(value, ()) if self._cuts.size == 1 else value


class _Count(_Counts):
    name: Any = None
    dtype: Any = None


@registry.add
class TruePositives(_Count):
    """The weighted count of positive labels whose prediction is above each of `thresholds`, by default 0.5."""

    _cells = ("true_positives",)


@registry.add
class TrueNegatives(_Count):
    """The weighted count of negative labels whose prediction is not above each of `thresholds`, by default 0.5."""

    _cells = ("true_negatives",)


@registry.add
class FalsePositives(_Count):
    """The weighted count of negative labels whose prediction is above each of `thresholds`, by default 0.5."""

    _cells = ("false_positives",)


@registry.add
class FalseNegatives(_Count):
    """The weighted count of positive labels whose prediction is not above each of `thresholds`, by default 0.5."""

    _cells = ("false_negatives",)


class _Share(_Counts):
    """With `top_k`, only so many classes of a sample can be positive. With `class_id`, only that class counts."""

    top_k: int | None = None
    class_id: int | None = None
    name: Any = None
    dtype: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.top_k is None or self.top_k > 0, self, "top_k", self.top_k, "a positive integer")

    def _answers(self, truth: Tensor, scores: Tensor, weights: Tensor) -> list[Any]:
        actual, predicted, weights = super()._answers(truth, scores, weights)
        if self.top_k:
            classes, best = scores.shape[-1], ops.zeros_like(scores, "bool")
            require(self.top_k <= classes, self, "top_k", self.top_k, f"at most the {classes} classes of the last axis")
            for _ in range(self.top_k):  # this compiles, where a sort does not
                best |= ops.one_hot(ops.argmax(ops.where(best, -float("inf"), scores), -1), classes, dtype="bool")
            predicted = best[..., None] if self.thresholds is None else best[..., None] & predicted
        return [x if self.class_id is None else x[..., self.class_id, :] for x in (actual, predicted, weights)]


@registry.add
class Precision(_Share):
    """The share of predicted positives that are true."""

    _cells = "true_positives", "false_positives"


@registry.add
class Recall(_Share):
    """The share of true positives that were predicted."""

    _cells = "true_positives", "false_negatives"
