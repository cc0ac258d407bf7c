"""Random tensors."""

from lamella.core.random import SeedGenerator, categorical, dropout, normal, randint, shuffle, truncated_normal, uniform
from lamella.core.sampling import from_cdf

__all__ = [
    "SeedGenerator", "categorical", "dropout", "from_cdf", "normal", "randint", "shuffle", "truncated_normal",
    "uniform",
]
