"""Libraries that only some users need."""

from importlib import import_module
from typing import Any


def optional(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        fix = f'It comes with lamella[{extra}]: run `pip install ".[{extra}]"` in your clone.'
        raise ModuleNotFoundError(f"{error}.\n{fix}", name=error.name) from None
