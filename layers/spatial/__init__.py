"""Layers that slide over space or time: convolution, pooling and padding."""

__all__: list[str] = []
