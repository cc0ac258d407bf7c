"""Utilities."""

from lamella.core.naming import clear_session
from lamella.core.numeric import check_gradients
from lamella.core.random import set_random_seed
from lamella.models.data import to_categorical, unpack_x_y_sample_weight
from lamella.models.datasets.arrays import normalize, pad_sequences, timeseries_dataset_from_array
from lamella.models.datasets.downloads import get_file
from lamella.models.datasets.drawing import draw_masks
from lamella.models.datasets.folders import image_dataset_from_directory, text_dataset_from_directory
from lamella.models.datasets.images import array_to_img, img_to_array, load_img, save_img
from lamella.models.datasets.vocabulary import build_vocab, unique_with_counts
from lamella.models.decoding import greedy_decode
from lamella.models.plotting import plot_model
from lamella.models.progress import Progbar
from lamella.models.py_dataset import PyDataset, Sequence
from lamella.models.saving.names import custom_object_scope, get_custom_objects, register_keras_serializable

__all__ = [
    "Progbar", "PyDataset", "Sequence", "array_to_img", "build_vocab", "check_gradients", "clear_session",
    "custom_object_scope", "draw_masks", "get_custom_objects", "get_file", "greedy_decode",
    "image_dataset_from_directory", "img_to_array", "load_img", "normalize", "pad_sequences", "plot_model",
    "register_keras_serializable", "save_img", "set_random_seed", "text_dataset_from_directory",
    "timeseries_dataset_from_array", "to_categorical", "unique_with_counts", "unpack_x_y_sample_weight",
]
