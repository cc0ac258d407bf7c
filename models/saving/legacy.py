"""The configs of older Keras, rewritten as today's with the meaning that they had."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from lamella import layers
from lamella.core.errors import require, unknown
from lamella.core.graph.symbolic import OPS
from lamella.layers.attention import Projected, Unprojected
from lamella.layers.merging import Merge
from lamella.layers.spatial.pooling import GlobalPooling
from lamella.models.model import Model
from lamella.models.saving.configs import is_wiring, tagged
from lamella.models.saving.names import is_custom

Version = tuple[int, ...]
Config = dict[str, Any]

_FORMER_NAMES = {"OrthogonalInitializer": "Orthogonal", "IdentityInitializer": "Identity", "Model": "Functional"}
_MODULES = {
    "activation": "activations", "constraint": "constraints", "initializer": "initializers", "loss": "losses",
    "metrics": "metrics", "optimizer": "optimizers", "rate": "optimizers.schedules", "regularizer": "regularizers",
}  # fmt: skip
"""By the last word of the argument: Keras 2 need not say whether `MeanSquaredError` is a loss or a metric."""
_UNUSED = {
    "": "implementation input_length jit_compile is_legacy_optimizer rng_type",
    "Attention$": "query_shape key_shape value_shape",
    "^(Depthwise|Separable)Conv": "kernel_initializer kernel_regularizer kernel_constraint",
    "^Lambda$": "module function_type output_shape_type output_shape_module",
    "Lookup$|^TextVectorization$": "has_input_vocabulary",
}
_IDLE: dict[str, Config] = {
    "": {"time_major": False, "decay": 0, "reduction": "auto", "causal": False, "softmax_robust_masking": False},
    "^(Depthwise|Separable)Conv|Transpose$": {"groups": 1},
    "^SpatialDropout": {"noise_shape": None},
    "^Nadam$": {"schedule_decay": 0.004},
    "^Softmax$": {"robust_masking": False},
}
_RENAMED = {"LeakyReLU": {"alpha": "negative_slope"}, "ThresholdedReLU": {"theta": "threshold"}}
_TF_OPS = {
    "abs": "absolute", "acos": "arccos", "asin": "arcsin", "atan": "arctan", "clip_by_value": "clip",
    "concat": "concatenate", "floordiv": "floor_divide", "floormod": "mod", "gather": "take", "getitem": "get_item",
    "identity": "convert_to_tensor", "pow": "power", "realdiv": "divide", "reverse": "flip", "swish": "silu",
    "truediv": "divide", "eq": "equal", "ne": "not_equal", "reduce_variance": "var",
    **{f"reduce_{name}": name for name in "all any logsumexp max mean min prod std sum".split()},
    **{name: name for name in """
        add cast ceil cos divide elu equal erf exp expand_dims floor gelu greater greater_equal leaky_relu less
        less_equal log log1p log_softmax logical_and logical_not logical_or matmul maximum minimum multiply negative
        not_equal relu relu6 reshape round rsqrt selu sigmoid sign silu sin softmax softplus softsign split sqrt square
        squeeze stack stop_gradient subtract tan tanh transpose unstack where
    """.split()},
}  # fmt: skip
"""Only those that mean the same in TensorFlow, given the defaults below."""
_TF_DEFAULTS: dict[str, Config] = {"gelu": {"approximate": False}, "leaky_relu": {"alpha": 0.2}, "take": {"axis": 0}}
_TF_OPERANDS = "y", "b", "indices", "slice_spec"
_TF_ARGUMENTS = {
    "alpha": "negative_slope", "clip_value_max": "x_max", "clip_value_min": "x_min", "keep_dims": "keepdims",
    "num_or_size_splits": "indices_or_sections", "perm": "axes", "shape": "newshape",
}  # fmt: skip


def version_of(text: Any) -> Version:
    return tuple(map(int, re.findall(r"\d{1,4}", str(text))[:3]))


def upgraded(config: Config, version: Version) -> Config:
    """A model's config from that version of Keras, as today's."""
    require(version >= (2,), "The file", "the Keras version", ".".join(map(str, version)), "2 or later")
    result: Config = _from_keras2(config, "") if version < (3,) else _renamed(config)
    if "optimizer_config" in (result.get("compile_config") or ()):  # Keras 3 writes `.h5` files too
        result["compile_config"] = _training(result["compile_config"])
    return result


def _renamed(x: Any) -> Any:
    if not isinstance(x, dict):
        return list(map(_renamed, x)) if isinstance(x, list) else x
    if x.get("class_name") in ("OrthogonalInitializer", "IdentityInitializer"):
        return x | {"class_name": _FORMER_NAMES[x["class_name"]], "registered_name": None}
    return {key: _renamed(item) for key, item in x.items()}


# Keras 2: objects


def _from_keras2(x: Any, argument: str) -> Any:
    role = argument.rpartition("_")[2]
    match x:
        case {"class_name": "__tuple__" | "TensorShape", "items": items}:
            return _from_keras2(items if x["class_name"] == "TensorShape" else tagged("tuple", items), argument)
        case {"class_name": "__tuple__", "config": items}:
            return tagged("tuple", _from_keras2(items, argument))
        case {"class_name": "MeanMetricWrapper", "config": {"fn": function, "name": name}}:
            function = _function(function, "metrics") if isinstance(function, str) else function
            return _entry("MeanMetricWrapper", {"fn": _from_keras2(function, "metrics"), "name": name}, "keras.metrics")
        case {"class_name": "function", "config": str(name)}:
            return _function(name, role)
        case {"class_name": str(name), "config": dict() | list()} if not name.startswith("__"):
            return _object(x, role)
        case dict():
            return {key: _from_keras2(item, argument) for key, item in x.items()}
        case list():
            return [_from_keras2(item, argument) for item in x]
        case str() if role in ("activation", "loss", "metrics") and is_custom(x):
            return _function(x, role)
        case "hard_sigmoid" if role == "activation":
            return "keras2_hard_sigmoid"
    return x


def _entry(name: str, config: Any, module: str | None = "keras.layers") -> Config:
    return {"module": module, "class_name": name, "config": config}


def _function(name: str, role: str) -> Config:
    own = not is_custom(name)
    name = "keras2_hard_sigmoid" if own and name == "hard_sigmoid" else name
    return _entry("function", name, f"keras.{_MODULES.get(role, 'ops')}" if own else None)


def _object(entry: Config, role: str) -> Config:
    name, config = str(entry.get("registered_name") or entry["class_name"]), entry["config"]
    config = {"layers": config} if isinstance(config, list) else dict(config)
    if isinstance(config.get("name"), str):
        config["name"] = _name(config["name"])
    config.pop("batch_input_shape", None)
    structure: Config = {}
    if is_wiring(config):
        structure = _wiring(config)
    elif name == "Sequential":
        structure = {"layers": _stack(config.pop("layers"), config.pop("build_input_shape", None))}
    by_keras = str(entry.get("module") or "keras").startswith(("keras", "tf_keras"))
    module = None
    if by_keras and (entry.get("module") or not is_custom(name)):
        name = name.removeprefix("Custom>") if role == "optimizer" else name
        name, config = _built_in(_FORMER_NAMES.get(name, name), config, role)
        module = f"keras.{_MODULES.get(role, 'layers')}"
        if name == "InputLayer":
            config["batch_shape"] = entry["config"]["batch_input_shape"]
    config = {key: _from_keras2(x, key) for key, x in config.items() if key not in structure} | structure
    result = _entry(name, config, module if module or by_keras else entry["module"])
    if entry.get("compile_config") and entry["compile_config"].get("loss"):
        result["compile_config"] = _training(entry["compile_config"])
    return {key: entry[key] for key in ("shared_object_id", "build_config") if key in entry} | result


def _name(name: str) -> str:
    return name.replace("/", "_")


def _built_in(name: str, config: Config, role: str) -> tuple[str, Config]:
    require(not config.get("time_major"), f"The file's {name}", "time_major", True, "batch-major sequences")
    unused = {key for pattern, keys in _UNUSED.items() if re.search(pattern, name) for key in keys.split()}
    idle = {key: x for pattern, values in _IDLE.items() if re.search(pattern, name) for key, x in values.items()}
    unused |= {"loss": {"fn"}, "initializer": {"dtype"}}.get(role, set())
    if name == "Lambda":
        named = [key for key in ("function", "output_shape") if config.get(f"{key}_type") == "function"]
        config |= {key: _function(config[key], "") for key in named if isinstance(config[key], str)}
    if name == "Embedding" and "int" in str(config.get("dtype")):  # it was the type of the ids
        unused.add("dtype")
    renamed = _RENAMED.get(name, {"lr": "learning_rate"} if role == "optimizer" else {})
    config = {renamed.get(k, k): x for k, x in config.items() if k not in unused and (k not in idle or x != idle[k])}
    if name in ("GRU", "GRUCell"):
        config.setdefault("reset_after", False)
    if name == "BatchNormalization" and isinstance(config.get("axis"), list) and len(config["axis"]) == 1:
        config["axis"] = config["axis"][0]
    if role == "optimizer" and "decay" in config:
        rates = {"initial_learning_rate": config["learning_rate"], "decay_steps": 1, "decay_rate": config.pop("decay")}
        config["learning_rate"] = _entry("InverseTimeDecay", rates, "keras")
    return "ReLU" if name == "ThresholdedReLU" else name, config


def _training(given: Config) -> Config:
    """`compile`'s arguments."""
    config = {key: given.get(key) for key in ("loss", "loss_weights", "metrics", "weighted_metrics")}
    for key in "metrics", "weighted_metrics":
        if isinstance(lists := config[key], list) and len(lists) == 1 and isinstance(lists[0], list):
            config[key] = lists[0]  # those of the only output
    config["optimizer"] = given.get("optimizer_config", given.get("optimizer"))
    return {key: _from_keras2(x, key) for key, x in config.items()}


def _stack(entries: list[Config], built_for: Any) -> list[Config]:
    """An input was declared by the first layer, or by the first one inside it."""
    first = entries[0] if entries else {"config": {}}
    while first.get("class_name") == "Sequential" and first["config"]:
        first = (first["config"] if isinstance(first["config"], list) else first["config"]["layers"])[0]
    shape = first["config"].get("batch_input_shape", built_for)
    stack = [_from_keras2(entry, "") for entry in entries]
    if shape is None or entries[0]["class_name"] == "InputLayer":
        return stack
    declared = {"batch_shape": _from_keras2(shape, ""), "dtype": first["config"].get("dtype")}
    return [_entry("InputLayer", declared), *stack]


# Keras 2: calls


def _each_reference(x: Any, change: Callable[[list[Any]], Any]) -> Any:
    if isinstance(x, list) and len(x) in (3, 4) and isinstance(x[0], str) and isinstance(x[1], int):
        return change(x)
    if isinstance(x, dict):
        return {key: _each_reference(item, change) for key, item in x.items()}
    return [_each_reference(item, change) for item in x] if isinstance(x, list) else x


def _wiring(config: Config) -> Config:
    calls: dict[str, set[int]] = defaultdict(set)

    def note(x: list[Any]) -> None:
        calls[x[0]].add(x[1])
        _each_reference(x[3:], note)

    _each_reference([config["output_layers"], [entry["inbound_nodes"] for entry in config["layers"]]], note)
    # A nested model's calls count from 1 if it had inputs of its own, which its config does not always tell.
    models = [x["name"] for x in config["layers"] if isinstance(x["config"], list) or "layers" in x["config"]]
    first = {name: int(0 not in calls[name]) for name in models}
    wired = {x["name"] for x in config["layers"] if isinstance(x["config"], dict) and is_wiring(x["config"])}

    def place(x: list[Any]) -> list[Any]:
        return [_name(x[0]), x[1] - first.get(x[0], 0), x[2]]

    def tensor(x: list[Any]) -> Any:
        return _constant(x[2]) if x[0] == "_CONSTANT_VALUE" else tagged("keras_tensor", {"keras_history": place(x)})

    def call(node: Any) -> tuple[Any, Config]:
        found: list[list[Any]] = []
        _each_reference(node, found.append)
        inputs, options = _each_reference(node, tensor), found[0][3] if len(found[0]) > 3 else {}
        return inputs, _from_keras2(_each_reference(options, tensor), "")

    entries = []
    for entry in config["layers"]:
        nodes = list(map(call, entry["inbound_nodes"]))
        is_op = entry["class_name"] in ("TFOpLambda", "SlicingOpLambda")
        new = _op(entry["config"]["function"], nodes) if is_op else _layer(entry, nodes)
        entries.append(new | {"name": _name(entry["name"])})
    outputs = _each_reference(config["output_layers"], lambda x: place([x[0], x[1] + (x[0] in wired), x[2]]))
    inputs = _each_reference(config["input_layers"], place)
    ends = {"input_layers": inputs[0] if isinstance(inputs, list) and len(inputs) == 1 else inputs}
    return {"layers": entries, **_from_keras2(ends | {"output_layers": outputs}, "")}


def _constant(x: Any) -> Any:
    numbers = isinstance(x, list) and "class_name" not in str(x)
    return tagged("numpy", {"value": x, "dtype": "float32" if "." in str(x) else "int32"}) if numbers else x


def _layer(entry: Config, calls: list[tuple[Any, Config]]) -> Config:
    nodes = []
    recurs = entry["class_name"] == "Bidirectional" or "return_state" in entry["config"]
    for inputs, options in calls:
        if isinstance(inputs, list) and (recurs or len(inputs) == 1):
            inputs, *states = inputs
            options = options | {"initial_state": states} if states else options
        if entry["class_name"].endswith("Attention") and entry["config"].get("causal"):
            options = options | {"use_causal_mask": True}
        given = {key: x for key, x in options.items() if x is not None}
        nodes.append({"args": [inputs], "kwargs": given, "as_written": True})
    if entry["class_name"].endswith("Attention"):
        entry = entry | {"config": {key: x for key, x in entry["config"].items() if key != "causal"}}
    return {**_from_keras2(entry, ""), "inbound_nodes": nodes}


def _op(function: str, calls: list[tuple[Any, Config]]) -> Config:
    """One op for each of TensorFlow's, since the order of the layers' weights depends on their depths."""
    if (op := _TF_OPS.get(function.rpartition(".")[2], "")) not in OPS or len(calls) != 1:
        raise ValueError(f"{unknown('TensorFlow op', function, _TF_OPS)}\nBuild the model, and call `load_weights`.")
    inputs, options = calls[0]
    options = _TF_DEFAULTS.get(op, {}) | {key: x for key, x in options.items() if key != "name" and x is not None}
    options = {key: x for key, x in options.items() if x is not False or key in ("approximate", "x", "y")}
    if op == "get_item":
        options["slice_spec"] = _index(options["slice_spec"])
    operands = [inputs, *(_constant(options.pop(key)) for key in ("x", *_TF_OPERANDS) if key in options)]
    if op == "matmul" and options.keys() & {"transpose_a", "transpose_b"}:
        a, b = "ji" if options.pop("transpose_a", 0) else "ij", "kj" if options.pop("transpose_b", 0) else "jk"
        op, operands = "einsum", [f"...{a},...{b}->...ik", *operands]
    if op == "split" and isinstance(sizes := options["num_or_size_splits"], list):
        require(min(sizes[:-1], default=0) >= 0, "The file's split", "sizes", sizes, "-1 only as the last")
        options["num_or_size_splits"] = [sum(sizes[:end]) for end in range(1, len(sizes))]
    kwargs = {_TF_ARGUMENTS.get(key, key): x for key, x in options.items()}
    node = {"args": operands, "kwargs": kwargs, "as_written": True}
    return _entry(op.replace("_", ""), {}, "keras.src.ops.numpy") | {"inbound_nodes": [node]}


def _index(x: Any) -> Any:
    match x:
        case list(items) | {"class_name": "__tuple__", "config": items}:
            return tagged("tuple", list(map(_index, items)))
        case {"start": _}:
            return tagged("slice", x)
    return x


# Masks


def keep_habits(model: Model, version: Version) -> None:
    """Makes the layers treat masks as that version of Keras did. `layers/habits.py` explains the words."""
    parts = model._flatten_layers()
    own_masks = any(not type(x).compute_mask.__module__.startswith("lamella.") for x in parts)
    if not (own_masks or any(isinstance(x, layers.Masking) or getattr(x, "mask_zero", False) for x in parts)):
        return
    for layer in parts:
        layer._habits = tuple(habit for habit, holds in _habits(layer, version).items() if holds)
    for layer in parts:
        if isinstance(layer, layers.Bidirectional):  # it gives its two layers their masks
            layer.forward_layer._habits = layer.backward_layer._habits = ()


def _habits(layer: Any, version: Version) -> dict[str, bool]:
    match layer:
        case layers.RNN() | layers.Bidirectional() | layers.TimeDistributed():
            unflipped = isinstance(layer, layers.RNN) and layer.go_backwards and layer.return_sequences
            return {"blind with state": version >= (3,), "intersects": unflipped, "drops": version >= (3, 16)}
        case Projected():
            fused = version >= (3, 7) and not layer.dropout  # then it is the backend's doing, and JAX's is followed
            erases = version >= (3, 8) and isinstance(layer, layers.MultiHeadAttention)
            return {"erases": erases, "averages": version < (3, 10), "averages unless scored": fused}
        case Unprojected():
            return {"blind to keys": True, "drops": (3,) <= version < (3, 4)}
        case Merge() | layers.Concatenate() if (3,) <= version < (3, 4):
            return {"blind": True, "drops": True}
        case Merge() | layers.Concatenate() if version < (3,):
            by_features = getattr(layer, "axis", -1) not in (1, -2)
            return {"blind": by_features, "intersects": by_features}
        case GlobalPooling():
            return {"blind": not isinstance(layer, layers.GlobalAveragePooling1D)}
        case layers.RMSNormalization():
            return {"drops": True}
    return {}
