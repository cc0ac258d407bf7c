"""Global settings."""

from lamella.core.device import backend
from lamella.core.dtypes import epsilon, floatx, set_floatx
from lamella.core.precision import global_policy as dtype_policy, set_global_policy as set_dtype_policy


def disable_traceback_filtering() -> None:
    """lamella's tracebacks are always whole, so there is nothing to turn off."""


def image_data_format() -> str:
    """The layout that `data_format=None` stands for."""
    return "channels_last"


__all__ = [
    "backend", "disable_traceback_filtering", "dtype_policy", "epsilon", "floatx", "image_data_format",
    "set_dtype_policy", "set_floatx",
]
