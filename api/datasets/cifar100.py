"""Small photographs in a hundred classes."""

from lamella.models.datasets.public import cifar100 as load_data

__all__ = ["load_data"]
