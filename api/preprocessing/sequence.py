"""Sequences of unequal lengths."""

from lamella.models.datasets.arrays import pad_sequences

__all__ = ["pad_sequences"]
