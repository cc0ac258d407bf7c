"""Small photographs in ten classes."""

from lamella.models.datasets.public import cifar10 as load_data

__all__ = ["load_data"]
