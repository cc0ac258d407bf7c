"""Saving and loading `.weights.h5` files."""

import os
import re
import warnings
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lamella.core.device import Array, to_host
from lamella.core.errors import DamagedFileError, ShapeError, require
from lamella.core.holder import Holder
from lamella.core.variable import Variable, transaction
from lamella.layers.layer import Layer
from lamella.models.model import Model
from lamella.models.saving.durable import HEADER_BYTES, replacing, seal, verify
from lamella.models.saving.layout import layout
from lamella.optim.optimizer import Optimizer


def _require_built(model: Model, action: str) -> None:
    if not model.built or (not model.weights and not all(layer.built for layer in model.layers)):
        raise ValueError(f"{model} has no weights to {action} yet.\nCall it on some data, or call `build`, first.")


def _variables(model: Model, holder: Holder) -> list[Variable]:
    """The model's optimizer lists its slots in the order of the weights, as a new one will."""
    if holder is model.optimizer and isinstance(holder, Optimizer):
        known = set(holder._slots)
        return holder.variables_for(list(dict.fromkeys([*(w for w in model.weights if w in known), *holder._slots])))
    return holder._own_variables()


def save_weights(model: Model, filepath: str | os.PathLike[str], overwrite: bool) -> None:
    path = Path(filepath).expanduser()
    require(
        path.name.endswith(".weights.h5"), "save_weights", "filepath", str(filepath), "a name ending in '.weights.h5'"
    )
    _require_built(model, "save")
    if not overwrite and path.exists():
        raise FileExistsError(f"save_weights got {path}, which exists.\nChoose another name, or pass overwrite=True.")
    if not path.parent.is_dir():
        raise FileNotFoundError(
            f"save_weights got {path}, but the folder {path.parent} does not exist.\nCreate it first."
        )
    with replacing(path) as file:
        with h5py.File(file, "w", userblock_size=HEADER_BYTES) as root:
            root.attrs["lamella"] = True
            for name, holder in layout(model).items():
                group = root.create_group(name)
                group.attrs["name"] = getattr(holder, "name", "")
                if isinstance(holder, Optimizer):
                    group.attrs.update(kind=type(holder).__name__, first_rate=repr(holder.first_rate))
                for index, variable in enumerate(_variables(model, holder)):
                    group[str(index)] = to_host(variable.storage())
        seal(file)


def load_weights(model: Model, filepath: str | os.PathLike[str]) -> None:
    path = Path(filepath).expanduser()
    _require_built(model, "load")
    with path.open("rb") as file:
        sealed = verify(file, path)
        try:
            with h5py.File(file, "r") as root:
                if root.userblock_size == HEADER_BYTES and not sealed and "lamella" in root.attrs:
                    raise OSError("its checksum is missing")
                values = _read(model, _stored(root, path), path)
        except (OSError, KeyError, RuntimeError) as error:
            raise DamagedFileError(
                f"{path} cannot be read as a `.weights.h5` file: {error}.\nCheck the path, or copy it again."
            ) from error
    with transaction():
        while values:
            variable, value = values.popitem()
            variable.assign(value)


def _stored(root: Any, path: Path) -> dict[str, Any]:
    """Every `vars` group that holds something. Whatever could lead out of the file is refused."""
    if "layer_names" in root.attrs or "model_weights" in root:
        raise ValueError(
            f"{path} is in Keras 2's layout, but expected a `.weights.h5` file.\nLoad and save it with Keras 3."
        )
    links: dict[str, Any] = {}
    root.visititems_links(links.__setitem__)
    for name, link in links.items():
        if not isinstance(link, h5py.HardLink):
            raise ValueError(f"{path} has a link at {name!r}, but expected only groups and arrays.")
    groups = {name: root[name] for name in links if name.rpartition("/")[2] == "vars"}
    return {name: group for name, group in groups.items() if isinstance(group, h5py.Group) and len(group)}


def _read(model: Model, stored: dict[str, Any], path: Path) -> dict[Variable, Array]:
    """The new value of each variable, once all are known to fit."""
    values: dict[Variable, Array] = {}
    holders = layout(model)
    for name, holder in holders.items():
        group = stored.pop(name, {})
        if isinstance(holder, Layer) or (group and not isinstance(holder, Optimizer)):
            values |= _arrays(holder, holder._own_variables(), group, name, path)
        elif group:
            stored[name] = group
    for name in stored.keys() - holders.keys():
        # The state of optimizers and metrics is of no use to a model that lacks them.
        if (
            not re.search("optimizer|metric|tracker", f"{name} {stored[name].attrs.get('name')}")
            and "kind" not in stored[name].attrs
        ):
            raise ShapeError(
                f"{path} has weights at {name!r}, but {model} has no layer for them.\nBuild the model that saved them."
            )
    for name, holder in holders.items():
        if name in stored and isinstance(holder, Optimizer):
            values |= _optimizer_state(model, holder, stored[name], name, path)
    return values


def _arrays(holder: Holder, variables: list[Variable], group: Any, name: str, path: Path) -> dict[Variable, Array]:
    datasets = [group.get(str(index)) for index in range(len(group))]
    found, expected = [getattr(x, "shape", None) for x in datasets], [variable.shape for variable in variables]
    if found != expected:
        raise ShapeError(
            f"{holder} got arrays of shapes {found} from {name!r} in {path}, but expected {expected}.\n"
            "Build the model with the layers and sizes of the one that saved them."
        )
    for dataset in datasets:
        if dataset.dtype.kind not in "biuf" or dataset.external or dataset.is_virtual:
            raise ValueError(f"{path} has something at {dataset.name!r} other than numbers stored in the file itself.")
    return {variable: np.asarray(dataset) for variable, dataset in zip(variables, datasets, strict=True)}


def _optimizer_state(model: Model, optimizer: Optimizer, group: Any, name: str, path: Path) -> dict[Variable, Array]:
    """Nothing, with a warning, if the state is another optimizer's: the weights are still worth having."""

    def plain(text: str) -> str:
        return re.sub(r"_|\d+$", "", text).lower()

    kind, fresh = str(group.attrs.get("kind", group.attrs.get("name", optimizer.name))), not optimizer.built
    if fresh and len(group) <= len(optimizer.variables) and not np.any(group.get("0", 0)):
        return {}  # it was saved before any training
    if plain(kind) in (plain(type(optimizer).__name__), plain(optimizer.name)):
        if fresh and optimizer is model.optimizer:
            optimizer.build(model.trainable_weights)
        try:
            values = _arrays(optimizer, _variables(model, optimizer), group, name, path)
        except ShapeError:
            kind += " with other weights or options"
        else:
            if fresh and group.attrs.get("first_rate") != repr(optimizer.first_rate):
                values.pop(optimizer.learning_rate, None)  # the user has chosen a new one
            return values
    warnings.warn(f"{path} holds the state of {kind}, so {optimizer} does not resume from it.", stacklevel=5)
    return {}
