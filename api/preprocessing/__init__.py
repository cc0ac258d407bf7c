"""Loaders from `utils`, under their older home in Keras."""

from lamella.models.datasets.arrays import timeseries_dataset_from_array
from lamella.models.datasets.folders import image_dataset_from_directory, text_dataset_from_directory
from lamella.preprocessing import image, sequence

__all__ = [
    "image", "image_dataset_from_directory", "sequence", "text_dataset_from_directory", "timeseries_dataset_from_array",
]
