"""Summaries of a sample: its smoothed histogram, and the impurities that score a decision tree. None has a gradient."""

from typing import Any

from lamella.core import primitives as p
from lamella.core.convert import TensorLike, as_tensor, floating
from lamella.core.dims import assume_nonnegative, same_shape
from lamella.core.errors import NonFiniteError, ShapeError, require, require_count
from lamella.core.graph.symbolic import deferrable
from lamella.core.ops import reductions
from lamella.core.ops.arithmetic import cast, clip, divide_no_nan, isfinite, maximum, stop_gradient, where
from lamella.core.ops.scatter import segment_sum
from lamella.core.ops.shapes import ravel
from lamella.core.tensor import Tensor

NO_LEAVES = 1e7
"""The score of a tree without leaves: worse than that of any other."""


def _exact(x: TensorLike) -> Tensor:
    """In float64, since these formulas take differences of nearly equal numbers."""
    return stop_gradient(as_tensor(x, "float64"))


def _counts(who: str, counts: TensorLike) -> Tensor:
    x = _exact(counts)
    p.check(x >= 0, x, lambda count: ValueError(f"{who} got the count {count}, but expected at least 0."))
    return x


@deferrable
def average_shifted_histogram(x: TensorLike, num_bins: int, num_shifts: int) -> Tensor:
    """The share of `x` in each bin of its range, averaged over shifts of the bins by up to half a bin each way.

    >>> (average_shifted_histogram([0, 1, 2, 3, 8], 4, 3).numpy() * 15).round()
    array([6., 5., 1., 3.], dtype=float32)
    """
    who, values = "average_shifted_histogram", ravel(_exact(x))
    require_count(who, "num_bins", num_bins)
    require_count(who, "num_shifts", num_shifts)
    require(assume_nonnegative(values.shape[0] - 1), who, "x.shape", values.shape, "at least one value")
    bins, shifts = int(num_bins), int(num_shifts)
    gaps, low = max(shifts - 1, 1), reductions.min(values)
    span = reductions.max(values) - low
    # The shifts cut each bin into `gaps` cells. Dividing last keeps whole numbers on the right side of an edge.
    scaled = ((values - low) * bins + span * (0.5 if shifts > 1 else 0.0)) * gaps
    p.check(
        isfinite(span * (bins + 1) * gaps),
        span,
        lambda size: NonFiniteError(f"{who} got values that span {size}, but expected a finite range."),
    )
    cell = cast(divide_no_nan(scaled, span), "int64")
    # A value is in one bin for the first few shifts, and in the bin before it for the others.
    upper, times = cell // gaps, cell % gaps + 1
    parts = [segment_sum(n, clip(at, 0, bins - 1), bins) for at, n in [(upper, times), (upper - 1, shifts - times)]]
    total = cast(parts[0] + parts[1], "float64")
    return cast(total / reductions.sum(total), floating(x)[0].dtype)


@deferrable
def gini_impurity(counts: TensorLike, smoothing: float = 1.0, weighted: bool = False) -> Tensor:
    """`1 - sum(c²) / S²` over the last axis, for `c = counts + smoothing` and `S = sum(c)`. If `weighted`, times `S`.

    >>> round(float(gini_impurity([3, 1])), 4)
    0.4444
    """
    require(smoothing >= 0, "gini_impurity", "smoothing", smoothing, "at least 0")
    c = _counts("gini_impurity", counts) + smoothing
    require(c.ndim, "gini_impurity", "counts.shape", c.shape, "(..., classes)")
    total = reductions.sum(c, -1)
    score = divide_no_nan(reductions.sum(c * (total[..., None] - c), -1), total if weighted else total * total)
    return cast(score, floating(counts)[0].dtype)


@deferrable
def variance_impurity(count: TensorLike, sums: TensorLike, squares: TensorLike) -> Tensor:
    """The total variance of K targets, from their count `(...)`, and their sums and sums of squares `(..., K)`.

    >>> round(float(variance_impurity(3, [6], [14])), 4)
    0.6667
    """
    n, first, second = _counts("variance_impurity", count), _exact(sums), _exact(squares)
    if not (first.ndim and same_shape(first.shape, second.shape) and same_shape(n.shape, first.shape[:-1])):
        raise ShapeError(
            f"variance_impurity got shapes {n.shape}, {first.shape} and {second.shape}, "
            "but expected (...), (..., K) and (..., K)."
        )
    n = n[..., None]
    variances = divide_no_nan(maximum(second - first * divide_no_nan(first, n), 0), n)  # rounded sums may dip below 0
    return cast(reductions.sum(variances, -1), floating(sums, squares)[0].dtype)


@deferrable
def average_impurity(scores: TensorLike, is_leaf: TensorLike) -> Tensor:
    """The mean of the leaves' scores, or 1e7 if there is no leaf.

    >>> float(average_impurity([1, 2, 4], [0, 1, 1]))
    3.0
    """
    x, leaves = stop_gradient(floating(scores)[0]), as_tensor(is_leaf, "bool")
    if not same_shape(x.shape, leaves.shape):
        raise ShapeError(f"average_impurity got shapes {x.shape} and {leaves.shape}, but expected a flag a score.")
    count: Any = reductions.sum(leaves)
    return where(count > 0, reductions.sum(where(leaves, x, 0)) / maximum(count, 1), NO_LEAVES)
