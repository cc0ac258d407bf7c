"""Matching what users give for each output, by name or by position, to a model's predictions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lamella.core import tree
from lamella.core.errors import ShapeError, unknown


class Outputs(NamedTuple):
    """A model's predictions in order, and the names that dicts use for them."""

    names: list[str]
    values: list[Any]

    @classmethod
    def of(cls, y_pred: Any, names: Sequence[str] | None) -> "Outputs":
        paths = tree.with_paths(y_pred)
        if isinstance(y_pred, dict) or names is None:
            names = [
                "_".join(map(str, path)) if isinstance(y_pred, dict) else f"output_{i + 1}"
                for i, path in enumerate(paths)
            ]
        return cls(list(names), list(paths.values()))

    def match(self, what: str, given: Any, shared: bool = True) -> list[Any]:
        """One item for each output, from a dict by name or a list by position. With `shared`, one serves all."""
        if isinstance(given, dict):
            for key in given.keys() - set(self.names):
                raise ValueError(f"In {what}: {unknown('output', key, self.names)}")
            return [given.get(name) for name in self.names]
        if given is None or (shared and not isinstance(given, list | tuple)):
            return [given] * len(self.names)
        items = list(given) if isinstance(given, list | tuple) else [given]
        if len(items) != len(self.names):
            raise ShapeError(
                f"The model got {len(items)} in {what}, but expected one for each of its outputs, {self.names}.\n"
                "Pass a list in that order, or a dict with those keys."
            )
        return items


def resolved(given: Any, get: Callable[[Any], Any]) -> Any:
    """Looks up every name in lists and dicts, so that a mistake shows in `compile`."""
    if isinstance(given, dict) and "class_name" not in given:
        return {key: resolved(item, get) for key, item in given.items()}
    return [resolved(item, get) for item in given] if isinstance(given, list | tuple) else get(given)
