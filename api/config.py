"""Global settings."""

from lamella.core.device import backend
from lamella.core.dtypes import FLOATS, epsilon, floatx, set_floatx
from lamella.core.errors import require


class _Policy(str):
    """The name of a type, with the attributes of Keras's policies."""

    name = compute_dtype = variable_dtype = property(str)


def dtype_policy() -> _Policy:
    """The type in which new layers keep their weights and compute."""
    return _Policy(floatx())


def set_dtype_policy(policy: str) -> None:
    """The same as `set_floatx`."""
    expected = "'float32' or 'float64': lamella has no 16-bit floats.\nRemove the call to train in float32"
    require(policy in FLOATS, "The dtype policy", "policy", policy, expected)
    set_floatx(str(policy))


def disable_traceback_filtering() -> None:
    """lamella's tracebacks are always whole, so there is nothing to turn off."""


def image_data_format() -> str:
    """The layout that `data_format=None` stands for."""
    return "channels_last"


__all__ = [
    "backend", "disable_traceback_filtering", "dtype_policy", "epsilon", "floatx", "image_data_format",
    "set_dtype_policy", "set_floatx",
]
