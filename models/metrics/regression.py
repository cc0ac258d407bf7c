"""The share of the targets' variance that the predictions explain."""

from typing import Any

from lamella.core import ops
from lamella.core.convert import TensorLike
from lamella.core.errors import require
from lamella.core.tensor import Tensor
from lamella.models.metrics.base import Tally, column_sums, registry

AGGREGATIONS = (None, "uniform_average", "variance_weighted_average")


@registry.add
class R2Score(Tally):
    """`1 - sum((y_true - y_pred) ** 2) / sum((y_true - mean(y_true)) ** 2)`, for each column.

    Args:
        class_aggregation: How the columns' scores are averaged. With None, they are not.
        num_regressors: Adjusts the score for so many inputs, once there are two more samples than that.
    """

    class_aggregation: str | None = "uniform_average"
    num_regressors: int = 0
    name: Any = "r2_score"
    dtype: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        how = self.class_aggregation
        require(how in AGGREGATIONS, self, "class_aggregation", how, f"one of {AGGREGATIONS}")
        require(self.num_regressors >= 0, self, "num_regressors", self.num_regressors, "an integer of at least 0")

    def update_state(self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike = None) -> None:
        true, pred, weights = (ops.cast(x, "float64") for x in self._columns(y_true, y_pred, sample_weight))
        terms = {"count": 1, "sum": true, "squared_sum": true * true, "total_mse": ops.square(true - pred)}
        for name, term in terms.items():
            self._add(name, column_sums(weights * term))
        self._add("num_samples", ops.sum(ops.cast(ops.any(weights != 0, -1), "float64")))

    def result(self) -> Tensor:
        if not self.variables:
            return ops.zeros((), self.dtype)
        count, total, squares, missed, samples = (x.value for x in self.variables)
        spread = squares - total * ops.divide_no_nan(total, count)
        spread = ops.where(spread <= 1e-14 * squares, 0, spread)  # all that constant targets leave is rounding
        score = ops.where(spread == 0, (missed == 0) & (count != 0), 1 - ops.divide_no_nan(missed, spread))
        if self.class_aggregation == "variance_weighted_average":
            varies = ops.sum(spread) != 0
            score = ops.where(varies, ops.divide_no_nan(ops.sum(score * spread), ops.sum(spread)), ops.mean(score))
        elif self.class_aggregation:
            score = ops.mean(score)
        if self.num_regressors:
            freedom = samples - self.num_regressors - 1
            score = ops.where(freedom > 0, 1 - (1 - score) * ops.divide_no_nan(samples - 1, freedom), score)
        return ops.cast(score, self.dtype)
