"""Limits on weights."""

from lamella.layers.constraints import Constraint, MaxNorm, NonNeg, UnitNorm, get, max_norm, non_neg, unit_norm

__all__ = ["Constraint", "MaxNorm", "NonNeg", "UnitNorm", "get", "max_norm", "non_neg", "unit_norm"]
