"""Which masks a config can spell out for Keras, which would otherwise lose them after attention and recurrence."""

from typing import Any

from lamella import layers
from lamella.core import ops, tree
from lamella.core.graph.symbolic import Call, KerasTensor
from lamella.layers.attention import Projected
from lamella.layers.calling import by_name
from lamella.layers.merging import Merge
from lamella.models.wiring import Wiring

_RECURRENT = layers.RNN, layers.Bidirectional, layers.TimeDistributed


def lost_masks(wiring: Wiring) -> dict[Call, dict[str, Call]]:
    """For a call that needs one, the argument that takes it, and the call of the layer that made the mask.

    Only where the ops that make the mask again leave the layers' depths, and so the order of weights, as they are.
    """
    makers: dict[KerasTensor, Call] = {}
    found: dict[Call, dict[str, Call]] = {}
    for call in wiring.calls:
        layer = call.function
        idle = {"blind with state"} if call.kwargs.get("initial_state") is None else set()
        if not (isinstance(layer, layers.Layer) and call.args) or set(layer._habits) - idle:
            continue
        named, outputs = by_name(type(layer).call, call.args, call.kwargs), tree.flatten(call.outputs)
        if any(x is not None and name.endswith("mask") and name != "use_causal_mask" for name, x in named.items()):
            continue
        name, x = ("value_mask", named["value"]) if isinstance(layer, Projected) else ("mask", call.args[0])
        uses = isinstance(layer, (*_RECURRENT, Projected, layers.GlobalAveragePooling1D, layers.BatchNormalization))
        maker = makers.get(x) if uses and isinstance(x, KerasTensor) else None
        if maker and (x.origin is not maker or type(maker.function) is layers.Embedding):
            found[call] = {name: maker}
        sources = {makers.get(x) for x in tree.flatten(call.args[0]) if isinstance(x, KerasTensor)}
        if outputs and getattr(outputs[0], "_keras_mask", None) is not None and outputs[0]._keras_mask.ndim == 2:
            if type(layer) is layers.Masking or (type(layer) is layers.Embedding and layer.mask_zero):
                makers[outputs[0]] = call
            elif _passes_on(layer) and len(sources) == 1 and (maker := sources.pop()):
                makers[outputs[0]] = maker
    return found


def stack_loses_mask(wiring: Wiring) -> bool:
    """Whether a layer that needs a mask comes after a recurrent one."""
    recurrent = [index for index, call in enumerate(wiring.calls) if isinstance(call.function, _RECURRENT)]
    return bool(recurrent and lost_masks(wiring).keys() & wiring.calls[recurrent[0] + 1 :])


def _passes_on(layer: layers.Layer) -> bool:
    if not type(layer).call.__module__.startswith("lamella.layers.") or getattr(layer, "go_backwards", False):
        return False
    if isinstance(layer, layers.Concatenate):
        return layer.axis in (-1, 2)
    return isinstance(layer, (*_RECURRENT, Merge)) or type(layer).compute_mask is layers.Layer.compute_mask


def remade(maker: Call) -> list[Any]:
    """The steps that make the layer's mask from its input. The last is the mask."""
    layer, x = maker.function, maker.args[0]
    if isinstance(layer, layers.Masking):
        return [differs := ops.not_equal(x, layer.mask_value), ops.any(differs, axis=-1)]
    return [ops.not_equal(x, 0)]
