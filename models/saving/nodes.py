"""A functional model's wiring as a config: each layer or op with its calls, and each tensor by what made it."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from graphlib import TopologicalSorter
from typing import Any

from lamella.core import ops, tree
from lamella.core.errors import unknown
from lamella.core.graph.symbolic import OPS, Call, KerasTensor
from lamella.core.holder import items_of
from lamella.layers import Flatten, InputLayer, Layer, Reshape
from lamella.models.model import Model
from lamella.models.saving.configs import deserialize_keras_object, serialize_keras_object, sharing, tagged
from lamella.models.saving.masks import lost_masks, remade, stack_loses_mask
from lamella.models.sequential import Sequential
from lamella.models.wiring import Wiring

_OP_MODULES = {
    "core": "cast convert_to_tensor scatter_update slice slice_update stop_gradient unstack",
    "image": "affine_transform extract_patches resize",
    "linalg": "norm",
    "math": "erf logsumexp rsqrt segment_sum top_k view_as_complex view_as_real",
    "nn": """average_pool binary_crossentropy categorical_crossentropy dot_product_attention max_pool normalize
        sparse_categorical_crossentropy""",
}
"""Where Keras keeps an op that is not in its `numpy`, nor an activation or a convolution."""
_OPERANDS = """
    bias condition constant_values data depthwise_kernel images indices inputs kernel key mask output pointwise_kernel
    query scale segment_ids start start_indices stop target transform updates value x x1 x2 xs y
""".split()
"""Arguments that Keras gives to an op's call even when they are constants."""
_COMPOSED = {"ones_like": ops.ones_like, "zeros_like": ops.zeros_like}
"""Steps of a model in Keras, which lamella records as the ops that they are made of."""


def _first_call(layer: Any) -> int:
    """Keras numbers the calls of a nested functional model from 1, but only in the list of outputs."""
    return int(isinstance(layer, Model) and not isinstance(layer, Sequential) and layer._wiring is not None)


def wiring_config(wiring: Wiring) -> dict[str, Any]:
    entries: dict[Any, dict[str, Any]] = {}
    places: dict[KerasTensor, list[Any]] = {}
    given = set(wiring.flat_inputs)

    def argument(x: Any) -> Any:
        if isinstance(x, KerasTensor):
            return tagged("keras_tensor", {"shape": x.shape, "dtype": x.dtype, "keras_history": places[x]})
        if isinstance(x, list | tuple):
            return list(map(argument, x))
        return {key: argument(item) for key, item in x.items()} if isinstance(x, dict) else serialize_keras_object(x)

    def end(x: Any) -> list[Any]:
        name, call, output = places[x]
        return [name, call + (0 if x in given else _first_call(x.origin.function)), output]

    def add(key: Any, config: Any, name: str) -> None:
        entries[key] = config
        config.update(name=name, inbound_nodes=[])

    lost = lost_masks(wiring)

    @cache
    def mask_of(maker: Call) -> Any:
        for x in (steps := remade(maker)):
            write(x.origin)
        return steps[-1]

    def write(call: Any) -> None:
        key, args, kwargs = call.function, call.args, call.kwargs
        masks = {name: mask_of(maker) for name, maker in lost.get(call, {}).items()}
        if not isinstance(key, Layer):
            key, (config, args, kwargs) = call, _op_config(call, f"{call.function.__name__}_op_{len(entries)}")
            add(key, config, config["config"]["name"])
        elif key not in entries:
            add(key, serialize_keras_object(key), key.name)
        nodes = entries[key]["inbound_nodes"]
        nodes.append({"args": argument(list(args)), "kwargs": argument(kwargs | masks), "as_written": True})
        nodes[-1] |= {"for_keras": list(masks)} if masks else {}
        for position, x in enumerate(tree.flatten(call.outputs)):
            places.setdefault(x, [entries[key]["name"], len(nodes) - 1, position])

    with sharing():
        for x in wiring.flat_inputs:
            layer = InputLayer(batch_shape=x.shape, dtype=x.dtype, sparse=x.sparse, name=x.name)
            add(x, serialize_keras_object(layer), x.name)
            places[x] = [x.name, 0, 0]
        for call in wiring.calls:
            write(call)
    inputs, outputs = tree.map_structure(end, (wiring.inputs, wiring.outputs))
    return {"layers": list(entries.values()), "input_layers": inputs, "output_layers": outputs}


def with_stand_in(model: Model, config: dict[str, Any]) -> dict[str, Any]:
    """A `Sequential` config cannot spell masks out. Where that matters, Keras is shown a functional model instead."""
    if not (type(model) is Sequential and model._wiring and stack_loses_mask(model._wiring)):
        return config
    wiring = {"name": model.name, "trainable": model.trainable} | wiring_config(model._wiring)
    if not (model._declared or any(isinstance(x, Flatten | Reshape) for x in model.layers)):
        first = wiring["layers"][0]["config"]
        first["batch_shape"] = None, None, *first["batch_shape"][2:]  # it takes sequences of any length
    shown = {"module": "keras.src.models.functional", "class_name": "Functional", "config": wiring}
    return config | shown | {"stands_for": {key: config[key] for key in shown}}


def _op_config(call: Call, name: str) -> tuple[dict[str, Any], tuple[Any, ...], dict[str, Any]]:
    """Keras makes an op from its settings, and calls it on its leading operands."""
    op, signature = call.function.__name__, inspect.signature(call.function)
    given = signature.bind(*call.args, **call.kwargs).arguments
    if op == "get_item" and isinstance(given["key"], list):
        given["key"] = (given["key"],)  # the outer list will be read as a tuple
    if op in ("average_pool", "max_pool") and given.get("strides") is None:  # on which Keras's step fails
        given["strides"] = given["pool_size"]
    if op == "einsum":
        return _op_entry(op, {"name": name, "subscripts": call.args[0]}), call.args[1:], {}
    operands, settings = [], {"name": name}
    others: dict[str, Any] = {}
    for (key, x), expected in zip(given.items(), signature.parameters, strict=False):
        holds_tensors = any(isinstance(item, KerasTensor) for item in tree.flatten(x))
        is_operand = holds_tensors or key in _OPERANDS or (op, key) == ("full_like", "fill_value")
        if signature.parameters[key].kind is inspect.Parameter.VAR_POSITIONAL:
            return _op_entry(op, {"name": name}), call.args, call.kwargs
        if is_operand and key == expected and len(settings) == 1:
            operands.append(x)
        else:
            (others if is_operand else settings)[key] = x
    return _op_entry(op, settings), tuple(operands), others


def _op_entry(op: str, settings: dict[str, Any]) -> dict[str, Any]:
    usual = "nn" if OPS[op].__module__ in (ops.relu.__module__, ops.conv.__module__) else "numpy"
    module = next((module for module, names in _OP_MODULES.items() if op in names.split()), usual)
    name = "".join(map(str.capitalize, op.split("_")))
    config = serialize_keras_object(settings)
    return {"module": f"keras.src.ops.{module}", "class_name": name, "config": config, "registered_name": name}


def _operation(entry: Mapping[str, Any]) -> Callable[..., Any]:
    if not str(entry.get("module")).startswith(("keras.src.ops.", "keras.src.activations.")):
        layer = deserialize_keras_object(entry)
        if not isinstance(layer, Layer):
            raise ValueError(f"The config has {layer!r} among its layers, but expected a layer or an op.")
        return layer
    by_class = {name.replace("_", ""): op for name, op in (OPS | _COMPOSED).items()}
    if (name := entry["class_name"].lower()) not in by_class:
        raise ValueError(unknown("op", name, by_class))
    settings, op = deserialize_keras_object(entry["config"]), by_class[name]
    settings.pop("name", None)
    if "subscripts" in settings:
        return partial(op, settings["subscripts"])
    known = inspect.signature(op).parameters
    if "dtype" not in known:
        settings.pop("dtype", None)
    return partial(op, **{key: x for key, x in settings.items() if key in known or x not in (None, False)})


def wired(config: Mapping[str, Any]) -> tuple[Any, Any]:
    """The symbolic inputs and outputs that a config describes."""
    with sharing():
        operations = {entry["name"]: _operation(entry) for entry in config["layers"]}
    if len(operations) < len(config["layers"]):
        raise ValueError("The config has two layers of one name, but expected each name once.")
    results: dict[str, list[Any]] = defaultdict(list)
    results |= {name: [[x.output]] for name, x in operations.items() if isinstance(x, InputLayer)}

    def result(name: str, call: int, output: int) -> Any:
        if not (0 <= call < len(results[name]) and 0 <= output < len(results[name][call])):
            raise LookupError(f"output {output} of call {call} of {name!r}")
        return results[name][call][output]

    def argument(x: Any) -> Any:
        match x:
            case {"class_name": "__keras_tensor__", "config": {"keras_history": [name, call, output]}}:
                return result(name, call, output)
            case {"class_name": "__tuple__", "config": items}:
                return tuple(map(argument, items))
            case list():
                return list(map(argument, x))
            case dict() if "class_name" not in x:
                return {key: argument(item) for key, item in x.items()}
        return deserialize_keras_object(x)

    for name, node in _in_order({entry["name"]: entry["inbound_nodes"] for entry in config["layers"]}):
        operation, args, kwargs = operations[name], argument(node["args"]), argument(node["kwargs"])
        kwargs = {key: x for key, x in kwargs.items() if key not in node.get("for_keras", ())}
        if not node.get("as_written"):  # Keras records defaults too, and overrides `training=False` in `fit`
            kwargs = {key: x for key, x in kwargs.items() if x is not None and not (key == "training" and x is False)}
        if getattr(operation, "func", None) is ops.get_item and isinstance(args[-1], list):
            args[-1] = tuple(args[-1])
        results[name].append(tree.flatten(operation(*args, **kwargs)))

    def ends(x: Any) -> Any:
        match x:
            case [str(name), call, output]:
                return result(name, call - _first_call(operations[name]), output)
            case {"class_name": "__tuple__", "config": items}:
                return tuple(map(ends, items))
            case str():
                raise LookupError(x)
            case dict():
                return {key: ends(item) for key, item in x.items()}
        return type(x)(map(ends, x))

    inputs = ends(config["input_layers"])
    return inputs, ends(config["output_layers"])


def _in_order(nodes: dict[str, list[Any]]) -> Iterator[tuple[str, Any]]:
    """Each call after those that it needs, and after the earlier calls of its layer."""

    def needs(key: tuple[str, int]) -> list[tuple[str, int]]:
        name, index = key
        sources = [(source, call) for source, call, _ in _histories(nodes[name][index]) if nodes[source]]
        return [(name, index - 1), *sources] if index else sources

    calls = [(name, index) for name in nodes for index in range(len(nodes[name]))]
    for name, index in TopologicalSorter({key: needs(key) for key in calls}).static_order():
        yield name, nodes[name][index]


def _histories(x: Any) -> list[Any]:
    if isinstance(x, dict) and "keras_history" in x:
        return [x["keras_history"]]
    return [found for item in items_of(x) for found in _histories(item)] if isinstance(x, dict | list | tuple) else []
