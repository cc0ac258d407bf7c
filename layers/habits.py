"""How a layer from Keras's file treats masks, where the Keras that wrote it differs from lamella.

blind: It sees no mask on its inputs.
blind with state: The same, when it is given an `initial_state`.
blind to keys: It overlooks the mask of its third input.
drops: Its outputs have no mask.
intersects: Its output keeps the positions that every masked input keeps.
erases: It takes the masks off its inputs, for the layers that run later too.
averages: A query that sees no key weighs all values equally. "averages unless scored" holds if no scores are returned.
"""

from collections.abc import Collection
from functools import reduce
from typing import Any

from lamella.core import ops, tree
from lamella.core.convert import with_mask
from lamella.core.tensor import Tensor
from lamella.layers.calling import with_masks


def unmasked(value: Any) -> Any:
    return tree.map_structure(lambda x: with_mask(x, None), value)


def seen(habits: Collection[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The arguments, with only the masks that the layer notices."""
    if "blind" in habits or ("blind with state" in habits and tree.flatten(kwargs.get("initial_state"))):
        return unmasked(args), unmasked(kwargs)
    if "blind to keys" in habits and args:
        return ([*args[0][:2], *unmasked(args[0][2:])], *args[1:]), kwargs
    return args, kwargs


def left(habits: Collection[str], arguments: Any, outputs: Any) -> Any:
    """The outputs, with the masks that the layer leaves on them."""
    masked = [x for x in tree.flatten(arguments) if isinstance(x, Tensor) and x._keras_mask is not None]
    if "intersects" in habits and masked:
        outputs = with_masks(outputs, reduce(ops.logical_and, [x._keras_mask for x in masked]))
    for x in masked if "erases" in habits else ():
        x._keras_mask = None
    return unmasked(outputs) if "drops" in habits else outputs
