"""The errors and warnings that lamella raises."""

from lamella.core.errors import (
    ArgumentError, DamagedFileError, DTypeError, EagerWarning, NonFiniteError, OutOfRangeError, ShapeError,
)

__all__ = [
    "ArgumentError", "DTypeError", "DamagedFileError", "EagerWarning", "NonFiniteError", "OutOfRangeError",
    "ShapeError",
]
