"""Where each object's variables lie in a Keras weights file. Paths come from attributes and classes, not names."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from lamella.core.holder import CONTAINERS, Holder, contents, items_of
from lamella.core.naming import numbered, snake_case
from lamella.models.model import Model

KERAS_2_LAYERS = "_layer_checkpoint_dependencies"
"""What Keras 2.13 and 2.14 call the layers of a wired model. They list each one that has weights twice."""


def layout(model: Model, keras_2: bool = False) -> dict[str, Holder]:
    """Each layer, metric and optimizer under the group that holds its variables. One that is shared appears once."""
    paths: dict[Holder, str] = {}

    def visit(value: Any, path: str) -> None:
        if not isinstance(value, Holder):
            children = _items(value)
        elif value not in paths:
            paths[value], children = path, _attributes(value, keras_2)
        else:
            return
        for name, child in children:
            visit(child, f"{path}{name}/")

    visit(model, "")
    return {f"{path}vars": holder for holder, path in paths.items()}


def _attributes(holder: Holder, keras_2: bool) -> Iterator[tuple[str, Any]]:
    attributes = holder._attributes() | ({"layers": holder.layers} if isinstance(holder, Model) else {})
    first = "layers" if isinstance(holder, Model) and "_layers" in attributes else None
    if keras_2 and first:
        yield KERAS_2_LAYERS, [layer for layer in attributes["layers"] for _ in range(1 + bool(layer.weights))]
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
