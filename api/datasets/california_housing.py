"""House values by district."""

from lamella.models.datasets.public import california_housing as load_data

__all__ = ["load_data"]
