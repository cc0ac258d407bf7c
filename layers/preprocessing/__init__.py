"""Layers that prepare data: images, numbers, categories and text."""

from lamella.layers.preprocessing.categories import CategoryEncoding, Discretization
from lamella.layers.preprocessing.images import (
    CenterCrop,
    RandomBrightness,
    RandomContrast,
    RandomCrop,
    RandomFlip,
    RandomRotation,
    RandomTranslation,
    RandomZoom,
    Resizing,
)
from lamella.layers.preprocessing.lookup import IntegerLookup
from lamella.layers.preprocessing.scaling import Normalization, Rescaling
from lamella.layers.preprocessing.text import Hashing, StringLookup, TextVectorization

__all__ = ["CenterCrop", "Normalization", "Rescaling", "Resizing"]
__all__ += ["RandomBrightness", "RandomContrast", "RandomCrop", "RandomFlip"]
__all__ += ["RandomRotation", "RandomTranslation", "RandomZoom"]
__all__ += ["CategoryEncoding", "Discretization", "Hashing", "IntegerLookup", "StringLookup", "TextVectorization"]
