"""Film reviews."""

from lamella.models.datasets.public import imdb as load_data, imdb_words as get_word_index

__all__ = ["get_word_index", "load_data"]
