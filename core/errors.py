"""The errors that lamella raises. Each message says who, what it got, what it expected and the fix."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class ShapeError(ValueError):
    """A tensor has the wrong shape or number of rows."""


class CarryError(ShapeError):
    """A step of a loop changed the shape or the type of what it carries."""


class DTypeError(TypeError, ValueError):
    """A value has a type that cannot be used here."""


class OutOfRangeError(IndexError, ValueError):
    """An index or a label lies outside its range."""


class NonFiniteError(FloatingPointError, ValueError):
    """A loss, a gradient or an input is NaN or infinite."""


class NonFiniteInputError(NonFiniteError):
    """The data itself holds a NaN or an infinity."""


class OverBudgetError(MemoryError, ValueError):
    """Something would need more memory than it is allowed."""


class ArgumentError(TypeError, ValueError):
    """An argument is unknown, missing or repeated."""


class DamagedFileError(OSError, ValueError):
    """A file is not what was saved, or not a weights file at all."""


class EagerWarning(UserWarning):
    """A function could not be compiled, and runs one operation at a time."""


class NeedsValue(Exception):
    """Python code asked for the value of a tensor that is only being traced."""


class Untraceable(NeedsValue):
    """The code does something else that a graph cannot hold. The message says what."""


class NeedsSize(Exception):
    """Python code asked for a size that is known only at run time."""

    def __init__(self, symbols: Iterable[str]) -> None:
        self.symbols = set(symbols)
        super().__init__(f"The size {', '.join(sorted(self.symbols))} is known only at run time.")


class NeedsRoom(Exception):
    """A compiled `while_loop` took more steps than it had room to keep. Its argument is the symbol for that room."""


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """The message for a name that is not in a table, with the nearest one that is."""
    names = sorted(known)
    nearest = get_close_matches(str(name), names, n=1)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"Unknown {kind} {name!r}. {hint}Expected one of: {', '.join(names)}."


def require(holds: object, who: object, name: str, value: object, expected: str) -> None:
    """Refuses an argument unless `holds`."""
    if not holds:
        raise ValueError(f"{who} got {name}={value!r}, but expected {expected}.")


def require_count(who: object, name: str, value: Any, least: int = 1) -> None:
    expected = "a positive integer" if least == 1 else f"an integer of at least {least}"
    require(hasattr(value, "__index__") and value >= least, who, name, value, expected)


def require_fractions(who: object, *fields: str, below_one: bool = False) -> None:
    for field in fields:
        value = getattr(who, field)
        valid = hasattr(value, "__float__") and 0 <= value <= 1 and not (below_one and value == 1)
        require(valid, who, field, value, f"a number from 0 to {'below ' * below_one}1")


def require_nonnegative(who: object, *fields: str) -> None:
    for field in fields:
        value = getattr(who, field)
        require(hasattr(value, "__float__") and value >= 0, who, field, value, "a number of at least 0")
