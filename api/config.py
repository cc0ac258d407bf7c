"""Global settings."""

from lamella.core.device import backend
from lamella.core.dtypes import epsilon, floatx, set_floatx


def disable_traceback_filtering() -> None:
    """lamella's tracebacks are always whole, so there is nothing to turn off."""


def image_data_format() -> str:
    """The layout that `data_format=None` stands for."""
    return "channels_last"


__all__ = ["backend", "disable_traceback_filtering", "epsilon", "floatx", "image_data_format", "set_floatx"]
