"""Images of clothing."""

from lamella.models.datasets.public import fashion_mnist as load_data

__all__ = ["load_data"]
