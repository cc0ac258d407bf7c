"""Which vocabulary a lookup should have after a partial load: the one that the weights after it were trained with."""

from collections.abc import Container
from pathlib import Path

from lamella.core import tree
from lamella.core.graph.symbolic import Call
from lamella.layers import Embedding, Layer
from lamella.layers.preprocessing.lookup import Lookup
from lamella.models.model import Model


def keeps_vocabulary(model: Model, lookup: Lookup, skipped: Container[Layer], path: Path) -> bool:
    """Whether the layers that read its output were skipped. Raises if only some were."""
    readers = _readers(model, lookup)
    left, loaded = [x for x in readers if x in skipped], [x for x in readers if x not in skipped]
    if left and loaded:
        raise ValueError(
            f"{path} has another vocabulary for {lookup}, which may feed both {left[0]}, which would be skipped, and "
            f"{loaded[0]}, which would be loaded.\n"
            "Load while it has the file's vocabulary or none, then call `set_vocabulary` if it needs another."
        )
    return bool(left)


def _readers(model: Model, lookup: Lookup) -> list[Layer]:
    """The layers with weights that it may feed. Where no wiring tells, their kinds and sizes do."""
    fed = [x for x in model._flatten_layers() if x.weights and lookup in _feeders(x)]
    if not fed and not (model._wiring and lookup in model.layers):
        fed = [model]
    found = [part for layer in fed for part in layer._flatten_layers() if part._own_variables()]
    if len(fed) > 1:
        return found
    tables: list[Layer] = [x for x in found if isinstance(x, Embedding) and lookup.output_mode == "int"]
    return [x for x in tables or found if x._own_variables()[0].shape[:1] == (lookup._depth,)] or tables or found


def _feeders(layer: Layer) -> list[object]:
    """The layers and ops whose outputs reach it through no weights."""

    def origins(call: Call) -> list[Call]:
        return [x.origin for x in call.inputs if x.origin and not getattr(x.origin.function, "weights", None)]

    return [call.function for call in tree.topological(layer._calls, origins)]
