"""Small public data sets, downloaded on first use."""

from lamella.datasets import california_housing, cifar10, cifar100, fashion_mnist, imdb, mnist, reuters

__all__ = ["california_housing", "cifar10", "cifar100", "fashion_mnist", "imdb", "mnist", "reuters"]
