"""Linear algebra, which is also in `ops` itself."""

from lamella.core.ops.norms import norm

__all__ = ["norm"]
