"""Where Keras 2 kept weights and the optimizer's state."""

import warnings
from collections.abc import Iterator
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from lamella.core.errors import ShapeError
from lamella.core.variable import Variable
from lamella.layers import RNN, Layer
from lamella.models.model import Model
from lamella.models.saving.arrays import numbers
from lamella.models.saving.assigning import Load, require_built
from lamella.models.saving.layout import layout
from lamella.models.saving.legacy import Version, version_of


def text_of(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _listed(group: Any, name: str) -> list[str]:
    """A long list was split among several attributes."""
    keys = [name] if name in group.attrs else takewhile(group.attrs.__contains__, (f"{name}{i}" for i in count()))
    return [text_of(item) for key in keys for item in group.attrs[key]]


def _datasets(group: Any) -> list[Any]:
    return [group[name] for name in _listed(group, "weight_names")]


def _own(layer: Any) -> list[Variable]:
    return [] if isinstance(layer, RNN) and layer.stateful else layer._own_variables()  # states were not weights


def _in_order(layer: Layer) -> list[Variable]:
    """All that are trainable, at any depth, before the others."""

    def walk(part: Layer, trainable: bool) -> Iterator[Variable]:
        yield from (x for x in _own(part) if x.made_trainable == trainable)
        for inner in part._parts(Layer):
            yield from learning(inner) if trainable else fixed(inner)

    def learning(part: Layer) -> list[Variable]:
        return list(walk(part, True)) if part.trainable else []

    def fixed(part: Layer) -> list[Variable]:
        return [*(() if part.trainable else walk(part, True)), *walk(part, False)]

    return list(dict.fromkeys(learning(layer) + fixed(layer)))


def read_keras2_h5(model: Model, root: Any, path: Path, skip_mismatch: bool = False, resume: bool = False) -> None:
    """Layers that have weights are matched by position."""
    require_built(model, "load")
    top = root.get("model_weights", root)
    stored = [(name, arrays) for name in _listed(top, "layer_names") if (arrays := _datasets(top[name]))]
    wanted = [(layer, variables) for layer in model.layers if (variables := _in_order(layer))]
    if len(stored) != len(wanted):  # no position could be trusted, whatever `skip_mismatch` says
        raise ShapeError(
            f"{path} has {len(stored)} layers with weights, but {model} has {len(wanted)}.\n"
            "Build the model that saved them."
        )
    if (own := top.get("top_level_model_weights")) is not None:
        stored, wanted = [*stored, ("the model", _datasets(own))], [*wanted, (model, _own(model))]
    if text_of(top.attrs.get("backend", root.attrs.get("backend"))) == "theano" and any(
        hasattr(layer, "kernel_size") for layer in model._flatten_layers()
    ):
        raise ValueError(f"{path} has Theano's convolutions, whose kernels are flipped.\nSave it again on TensorFlow.")
    found: dict[Variable, Any] = {}
    surplus = []
    for (name, arrays), (_, variables) in zip(stored, wanted, strict=True):
        if len(arrays) == len(variables):
            found |= zip(variables, arrays, strict=True)
        elif len(arrays) > len(variables):
            surplus.append(name)
    groups: dict[Any, Any] = {}
    for x in model._flatten_layers():
        arrays = [found[v] for v in _own(x) if v in found] if _own(x) else [v.numpy() for v in x._own_variables()]
        groups[x] = {str(index): array for index, array in enumerate(arrays)}
    values = {}
    if resume and "optimizer_weights" in root and model.optimizer:
        group, version = root["optimizer_weights"], version_of(text_of(root.attrs.get("keras_version")))
        state, names = _datasets(group), {x: dataset.name.split("/", 3)[-1] for x, dataset in found.items()}
        by_weight = bool(state) and state[0].name.endswith(("/iteration", "/iteration:0"))
        state = [x for x in state if not x.name.endswith("/learning_rate")]  # Keras 3 has it here and in the config
        values = _slots(model, state, by_weight, _trained(model, version, names), path)
    Load(model, path, skip_mismatch, {}).run(layout(model), groups, surplus, values)


def _trained(model: Model, version: Version, names: dict[Variable, str]) -> list[Variable]:
    """In the order of their slots: up to Keras 2.0.5 by name, and unknown just after it."""
    if version <= (2, 0, 5):
        return sorted(model.trainable_weights, key=lambda x: names.get(x, ""))
    return model.trainable_weights if version >= (2, 0, 8) else []


def _slots(model: Model, state: list[Any], by_weight: bool, weights: list[Variable], path: Path) -> dict[Variable, Any]:
    """Before Keras 2.11, all of one slot came before the next. Unused slots, such as plain SGD's, came last."""
    optimizer, shapes = model.optimizer, [getattr(x, "shape", None) for x in state]
    if not state or (shapes == [()] and not numbers(state[0])):
        return {}
    optimizer.build(model.trainable_weights)
    groups = optimizer.slot_groups() if by_weight else [(name,) for group in optimizer.slot_groups() for name in group]
    slots = [optimizer._slots[x][name] for group in groups for x in weights for name in group]
    counts = len(state) % max(len(weights), 1) == 1 or (shapes[0] == () and state[0].dtype.kind == "i")
    slots = [optimizer._iterations] * counts + slots
    whole = len(optimizer.variables_for(weights)) == len(slots) + (not counts) + (optimizer.first_rate is not None)
    if weights and whole and shapes[: len(slots)] == [x.shape for x in slots]:
        return {x: np.asarray(numbers(dataset), x.dtype) for x, dataset in zip(slots, state, strict=False)}
    _start_afresh(model, path)
    return {}


def resume_from_archive(model: Model, root: Any, path: Path) -> None:
    """In Keras 2's `.keras` files, the rate is not among the optimizer's variables."""
    group = root.get("optimizer/vars", root.get("optimizer\\vars", {}))
    state = [group[str(index)] for index in range(len(group))]
    if not state:  # those of `optimizers.legacy` were not saved
        _start_afresh(model, path)
    for variable, value in _slots(model, state, True, model.trainable_weights, path).items():
        variable.assign(value)


def _start_afresh(model: Model, path: Path) -> None:
    warnings.warn(
        f"{path} has no optimizer's state in a known order, so {model.optimizer} starts afresh.", stacklevel=6
    )
