"""Metrics: running summaries of how good the predictions are."""

from lamella.models.metrics import classes, curves, means, regression, thresholded  # noqa: F401 (they register theirs)
from lamella.models.metrics.base import Mean, Metric, get, registry
from lamella.models.metrics.means import MeanMetricWrapper

__all__ = ["Mean", "MeanMetricWrapper", "Metric", "get", "registry"]
