"""Random tensors."""

from lamella.core.random import SeedGenerator, dropout, normal, randint, uniform

__all__ = ["SeedGenerator", "dropout", "normal", "randint", "uniform"]
