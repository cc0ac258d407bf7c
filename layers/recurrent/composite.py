"""The base of the layers that take other layers as arguments."""

import copy
from collections.abc import Mapping
from typing import Any, Self

from lamella.core import tree
from lamella.layers.layer import Layer


class Composite(Layer):
    """One made from a config shares no weights with the layer that gave the config."""

    def _pass_on_freezing(self) -> None:
        """For when the parts are attached: `trainable=False` came too early to reach them."""
        if not self.trainable:
            self.trainable = False

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return super().from_config(fresh(dict(config)))


def fresh(value: Any) -> Any:
    """A structure whose layers and cells are made anew: unbuilt, and with seeds of their own."""

    def remake(x: Any) -> Any:
        if isinstance(x, Layer):
            return type(x).from_config(fresh(x.get_config()))
        return copy.deepcopy(x) if hasattr(x, "state_size") else x

    return tree.map_structure(remake, value)
