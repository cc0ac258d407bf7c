"""The area under a curve that is drawn through many thresholds."""

from functools import partial
from typing import Any

import numpy as np

from lamella.core import ops
from lamella.core import primitives as p
from lamella.core.convert import TensorLike, as_tensor
from lamella.core.errors import OutOfRangeError, require
from lamella.core.tensor import Tensor
from lamella.models.metrics.base import Tally, histogram, registry

HEIGHTS: dict[str, Any] = {"interpolation": lambda a, b: (a + b) / 2, "minoring": ops.minimum, "majoring": ops.maximum}
"""The height of a strip under the curve, from those of its two sides."""


def _not_a_probability(who: str, value: float) -> Exception:
    return OutOfRangeError(
        f"{who} got the prediction {value}, but expected a number from 0 to 1.\nFor logits, pass `from_logits=True`."
    )


def _sums_to_end(x: Tensor) -> Tensor:
    """`x[i:].sum(0)` for each `i`, by doubling: `cumsum` would leave compiled code."""
    for shift in (1 << bit for bit in range((int(x.shape[0]) - 1).bit_length())):
        x += ops.pad(x[shift:], [(0, shift)] + [(0, 0)] * (x.ndim - 1))
    return x


@registry.add
class AUC(Tally):
    """The area under the ROC or the precision-recall ("PR") curve.

    Each prediction is counted once, in the bin between two thresholds, and `result` adds the bins up.

    Args:
        num_thresholds: How many are spread evenly from 0 to 1, unless `thresholds` lists the inner ones.
        summation_method: "interpolation", or "minoring" or "majoring" for a lower or an upper bound.
        multi_label: Averages the areas of the last axis's labels. Otherwise they share one curve.
        label_weights: The weight of each label, in that average or else in that curve.

    >>> float(AUC()([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]))
    0.75
    """

    num_thresholds: int = 200
    curve: str = "ROC"
    summation_method: str = "interpolation"
    name: Any = None
    dtype: Any = None
    thresholds: Any = None
    multi_label: bool = False
    num_labels: int | None = None
    label_weights: Any = None
    from_logits: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.curve, self.summation_method = str(self.curve).upper(), str(self.summation_method).lower()
        require(self.curve in ("ROC", "PR"), self, "curve", self.curve, "'ROC' or 'PR'")
        method = self.summation_method
        require(method in HEIGHTS, self, "summation_method", method, f"one of {tuple(HEIGHTS)}")
        require(self.multi_label or not self.num_labels, self, "num_labels", self.num_labels, "None, or multi_label")
        if self.thresholds is not None:
            self.thresholds = sorted(map(float, self.thresholds))
            self.num_thresholds = len(self.thresholds) + 2
            require(all(0 <= x <= 1 for x in self.thresholds), self, "thresholds", self.thresholds, "from 0 to 1")
        require(self.num_thresholds > 1, self, "num_thresholds", self.num_thresholds, "at least 2")
        if self.num_labels or not self.multi_label:
            self.bins = self.add_variable((self.num_thresholds, 2, self.num_labels or 1), dtype="float64", name="bins")

    def _bin(self, scores: Tensor) -> Any:
        """The last threshold that each score is above. All are above the first, and none is above the last."""
        if self.thresholds is None:
            bins = ops.ceil(scores * (self.num_thresholds - 1)) - 1
            return ops.cast(ops.where(bins > 0, ops.minimum(bins, self.num_thresholds - 2), 0), "int32")
        bits, index = len(self.thresholds).bit_length(), ops.zeros_like(scores, "int32")
        cuts = as_tensor(np.array([0, *self.thresholds, *[np.inf] * 2**bits])[: 2**bits], scores.dtype)
        for bit in reversed(range(bits)):  # a binary search
            index = ops.where(scores > ops.take(cuts, index + 2**bit), index + 2**bit, index)
        return index

    def update_state(self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike = None) -> None:
        truth, scores, weights = self._columns(y_true, y_pred, sample_weight)
        if self.from_logits:
            scores = ops.sigmoid(scores)
        else:  # with room for rounding
            p.check(~(abs(scores - 0.5) > 0.501), scores, partial(_not_a_probability, str(self)))
        if self.label_weights is not None:
            fits = ops.shape(self.label_weights) == scores.shape[-1:]
            require(fits, self, "label_weights", self.label_weights, f"one for each of {scores.shape[-1]} labels")
            weights = weights if self.multi_label else weights * as_tensor(self.label_weights, "float64")
        labels = int(scores.shape[-1]) if self.multi_label else 1
        cells = (2 * self._bin(scores) + ops.cast(truth != 0, "int32")) * labels + ops.arange(labels)
        weights = ops.where(ops.isnan(scores), np.nan, weights)
        self._add("bins", histogram(cells, weights, (self.num_thresholds, 2, labels)))

    def result(self) -> Tensor:
        if "bins" not in vars(self):
            return ops.zeros((), self.dtype)
        areas = ops.sum(self._strips(*ops.unstack(_sums_to_end(self.bins.value), axis=1)), 0)
        weighted = self.multi_label and self.label_weights is not None
        weights = as_tensor(self.label_weights, "float64") if weighted else ops.ones_like(areas)
        return ops.cast(ops.divide_no_nan(ops.sum(areas * weights), ops.sum(weights)), self.dtype)

    def _strips(self, false: Any, true: Any) -> Any:
        """The area between each threshold and the next, from the false and the true positives at each."""
        ratio, called = ops.divide_no_nan, true + false
        if self.curve == "PR" and self.summation_method == "interpolation":
            # The counts are linear between two points, and precision is not (Davis and Goadrich, 2006).
            gained = true[:-1] - true[1:]
            slope = ratio(gained, called[:-1] - called[1:])
            growth = ops.log(ops.where(called[1:] > 0, ratio(called[:-1], called[1:]), 1))
            return ratio(slope * (gained + (true[1:] - slope * called[1:]) * growth), true[0])
        recall = ratio(true, true[0])
        x, y = (ratio(false, false[0]), recall) if self.curve == "ROC" else (recall, ratio(true, called))
        return (x[:-1] - x[1:]) * HEIGHTS[self.summation_method](y[:-1], y[1:])
