"""Handwritten digits."""

from lamella.models.datasets.public import mnist as load_data

__all__ = ["load_data"]
