"""Where each object's variables lie in a Keras weights file. Paths come from attributes and classes, not names."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from lamella.core.holder import CONTAINERS, Holder, contents, items_of
from lamella.core.naming import numbered, snake_case
from lamella.models.model import Model


def layout(model: Model) -> dict[str, Holder]:
    """Each layer, metric and optimizer under the group that holds its variables. One that is shared appears once."""
    paths: dict[Holder, str] = {}

    def visit(value: Any, path: str) -> None:
        if not isinstance(value, Holder):
            children = _items(value)
        elif value not in paths:
            paths[value], children = path, _attributes(value)
        else:
            return
        for name, child in children:
            visit(child, f"{path}{name}/")

    visit(model, "")
    return {f"{path}vars": holder for holder, path in paths.items()}


def _attributes(holder: Holder) -> Iterator[tuple[str, Any]]:
    attributes = holder._attributes() | ({"layers": holder.layers} if isinstance(holder, Model) else {})
    first = "layers" if isinstance(holder, Model) and "_layers" in attributes else None
    for name in sorted(attributes, key=lambda name: (name != first, name.startswith("_"), name)):
        if any(isinstance(item, Holder) for item in contents(attributes[name])):
            yield name, attributes[name]


def _items(container: Any) -> Iterator[tuple[str, Any]]:
    used: Counter[str] = Counter()
    for item in items_of(container):
        if isinstance(item, Holder):
            yield numbered(snake_case(type(item).__name__), used), item
        elif isinstance(item, CONTAINERS):
            yield numbered("container", used), item
