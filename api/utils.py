"""Utilities."""

from lamella.core.graph.numeric import check_gradients
from lamella.core.naming import clear_session
from lamella.core.random import set_random_seed
from lamella.models.data import to_categorical, unpack_x_y_sample_weight
from lamella.models.progress import Progbar
from lamella.models.py_dataset import PyDataset, Sequence

__all__ = [
    "Progbar", "PyDataset", "Sequence", "check_gradients", "clear_session", "set_random_seed", "to_categorical",
    "unpack_x_y_sample_weight",
]
