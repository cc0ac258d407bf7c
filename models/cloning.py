"""Models like a given one, with new weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from lamella.core import tree
from lamella.core.config import made_from
from lamella.core.errors import require
from lamella.core.graph.symbolic import Call
from lamella.core.holder import Holder
from lamella.layers.inputs import Input
from lamella.layers.layer import Layer
from lamella.models.model import Model
from lamella.models.saving.settings import apply_settings, build_from_settings, settings_of
from lamella.models.sequential import Sequential


def clone_model(
    model: Model,
    input_tensors: Any = None,
    clone_function: Callable[[Any], Any] | None = None,
    call_function: Callable[..., Any] | None = None,
    recursive: bool = False,
) -> Model:
    """An uncompiled model of the same layers, newly initialized. A layer that was shared, at any depth, still is.

    Args:
        input_tensors: Symbolic tensors to take the place of the model's inputs.
        clone_function: Gives the layer that takes each layer's place.
        call_function: In a functional model, `call_function(layer, *args, **kwargs)` stands for each call of a layer.
        recursive: Whether the two functions go into nested sequential and functional models.
    """
    require(isinstance(model, Model), "clone_model", "model", model, "a model")
    plain = all(x is None for x in (input_tensors, clone_function, call_function))
    valid = plain or model._is_wired
    require(valid, "clone_model", "model", model, "a sequential or functional one, given tensors or functions")
    valid = call_function is None or not isinstance(model, Sequential)
    require(valid, "clone_model", "model", model, "a functional one, given a `call_function`")

    @cache
    def clone(part: Any) -> Any:
        if isinstance(part, Model) and part._is_wired and (recursive or not clone_function):
            return _rewired(part, None, clone, call_function if recursive else None)
        if clone_function:
            return clone_function(part)
        config = tree.map_structure(lambda x: clone(x) if isinstance(x, Holder) else x, part.get_config())
        return made_from(type(part), config)

    result: Model = _rewired(model, input_tensors, clone, call_function) if model._is_wired else clone(model)
    if plain:
        build_from_settings(result, settings := settings_of(model))
        apply_settings(result, settings)
    return result


def _rewired(model: Any, inputs: Any, clone: Callable[[Any], Any], call_function: Any) -> Any:
    old = model._declared_inputs()
    new = [Input(batch_shape=x.shape, dtype=x.dtype, sparse=x.sparse, name=x.name) for x in old]
    new = new if inputs is None else tree.flatten(inputs)
    require(not old or len(new) == len(old), "clone_model", "input_tensors", inputs, f"{len(old)} of them")

    def cloned(call: Call) -> Call:
        if not isinstance(call.function, Layer):
            return call
        layer = clone(call.function)
        return replace(call, function=partial(call_function, layer) if call_function else layer)

    if isinstance(model, Sequential):
        result: Any = type(model)([*new, *map(clone, model._layers)], name=model.name)
        if model._tensors:
            result.build(model.input_shape, model._tensors[0].dtype)
    else:
        outputs = model._wiring.replay(new, list(map(cloned, model._wiring.calls)))
        result = type(model)(tree.pack_sequence_as(model.input, new), outputs, name=model.name)
    return result._with_trainable(model.trainable)
