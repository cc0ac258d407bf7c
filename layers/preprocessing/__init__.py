"""Layers that prepare data: images, numbers, categories and text."""

__all__: list[str] = []
