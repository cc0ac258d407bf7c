"""Global settings, under their older home in Keras."""

from lamella.config import image_data_format
from lamella.core.device import backend
from lamella.core.dtypes import epsilon, floatx, set_floatx, standardize_dtype
from lamella.core.naming import clear_session

__all__ = ["backend", "clear_session", "epsilon", "floatx", "image_data_format", "set_floatx", "standardize_dtype"]
