"""The errors and warnings that lamella raises."""

from lamella.core.errors import (
    ArgumentError, DTypeError, DamagedFileError, EagerWarning, NonFiniteError, OutOfRangeError, OverBudgetError,
    ShapeError,
)

__all__ = [
    "ArgumentError", "DTypeError", "DamagedFileError", "EagerWarning", "NonFiniteError", "OutOfRangeError",
    "OverBudgetError", "ShapeError",
]
