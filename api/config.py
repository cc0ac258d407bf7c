"""Global settings."""

from lamella.core.device import backend
from lamella.core.dtypes import epsilon, floatx, set_floatx

__all__ = ["backend", "epsilon", "floatx", "set_floatx"]
