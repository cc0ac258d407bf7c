"""Limits on weights."""

from lamella.core.config import serialize
from lamella.layers.constraints import Constraint, MaxNorm, NonNeg, UnitNorm, get, max_norm, non_neg, unit_norm

deserialize = get

__all__ = [
    "Constraint", "MaxNorm", "NonNeg", "UnitNorm", "deserialize", "get", "max_norm", "non_neg", "serialize",
    "unit_norm",
]
