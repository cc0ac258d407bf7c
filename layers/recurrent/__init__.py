"""Layers that carry a state through a sequence, and their cells."""

__all__: list[str] = []
