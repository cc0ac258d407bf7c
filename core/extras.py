"""Libraries that only some users need."""

from importlib import import_module
from typing import Any


def optional(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}.\nRun `pip install 'lamella[{extra}]'`.", name=error.name) from None
