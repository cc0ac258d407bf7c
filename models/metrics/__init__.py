"""Metrics: running summaries of how good the predictions are."""

from lamella.models.metrics import classes, curves, means, regression, thresholded
from lamella.models.metrics.base import Mean, Metric, get, registry
from lamella.models.metrics.means import MeanMetricWrapper

__all__ = [
    "Mean",
    "MeanMetricWrapper",
    "Metric",
    "classes",
    "curves",
    "get",
    "means",
    "registry",
    "regression",
    "thresholded",
]
