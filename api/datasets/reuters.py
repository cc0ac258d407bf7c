"""News stories by topic."""

from lamella.models.datasets.public import reuters as load_data, reuters_words as get_word_index

__all__ = ["get_word_index", "load_data"]
