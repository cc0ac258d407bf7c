"""Saving and loading `.weights.h5` files."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

from lamella.core.device import Array, to_host
from lamella.core.errors import DamagedFileError, ShapeError, require
from lamella.core.holder import Holder
from lamella.core.variable import Variable, transaction
from lamella.layers.layer import Layer
from lamella.models.model import Model
from lamella.models.saving.arrays import read_arrays, read_store
from lamella.models.saving.durable import HEADER_BYTES, replacing, seal, verify
from lamella.models.saving.layout import layout
from lamella.models.saving.notes import read_notes, write_notes
from lamella.models.saving.optimizers import describe_optimizer, optimizer_state
from lamella.optim.optimizer import Optimizer


def _require_built(model: Model, action: str) -> None:
    parts_built = all(layer.built for layer in model.layers)
    needs_no_call = parts_built and type(model).build is Model.build  # as a GAN, whose step calls only its parts
    if not ((model.built or needs_no_call) if model.weights else (model.built and parts_built)):
        raise ValueError(f"{model} has no weights to {action} yet.\nCall it on some data, or call `build`, first.")


def destination(who: str, model: Model, filepath: str | os.PathLike[str], suffix: str, overwrite: bool) -> Path:
    path = Path(filepath).expanduser()
    require(path.name.endswith(suffix), who, "filepath", str(filepath), f"a name ending in {suffix!r}")
    _require_built(model, "save")
    if not overwrite and path.exists():
        raise FileExistsError(f"{who} got {path}, which exists.\nChoose another name, or pass overwrite=True.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{who} got {path}, but the folder {path.parent} does not exist.\nCreate it first.")
    return path


def save_weights(model: Model, filepath: str | os.PathLike[str], overwrite: bool) -> None:
    with replacing(destination("save_weights", model, filepath, ".weights.h5", overwrite)) as file:
        write_weights(model, file)


def write_weights(model: Model, file: IO[bytes]) -> None:
    import h5py

    with h5py.File(file, "w", userblock_size=HEADER_BYTES) as root:
        root.attrs["lamella"] = True
        write_notes(model, root)
        for name, holder in layout(model).items():
            group = root.create_group(name)
            group.attrs["name"] = getattr(holder, "name", "")
            if hasattr(holder, "_learned") and (learned := holder._learned()):
                group.attrs["learned"] = learned  # such as a vocabulary; Keras passes over it
            if isinstance(holder, Layer):
                holder.save_own_variables(group)
                continue
            group.attrs["kind"] = type(holder).__name__
            is_optimizer = isinstance(holder, Optimizer)
            variables = describe_optimizer(model, holder, group) if is_optimizer else holder._own_variables()  # type: ignore[arg-type]
            for index, variable in enumerate(variables):
                group[str(index)] = to_host(variable.storage())
    seal(file)


@contextmanager
def hdf5(file: IO[bytes], path: Path) -> Iterator[Any]:
    """The root of an HDF5 file of any layout, once its checksum has matched and it is known to have no links."""
    import h5py

    file.seek(0)
    sealed = verify(file, path)
    try:
        with h5py.File(file, "r") as root:
            if root.userblock_size == HEADER_BYTES and not sealed and "lamella" in root.attrs:
                raise OSError("its checksum is missing")
            links: dict[str, Any] = {}
            root.visititems_links(links.__setitem__)
            for name, link in links.items():
                if not isinstance(link, h5py.HardLink):
                    raise ValueError(f"{path} has a link at {name!r}, but expected only groups and arrays.")
            yield root
    except (OSError, KeyError, RuntimeError) as error:
        raise DamagedFileError(
            f"{path} cannot be read as a file of weights: {error}.\nCheck the path, or copy it again."
        ) from error


def read_grouped(
    model: Model,
    groups: Mapping[Holder, Sequence[Any]],
    path: Path,
    skip_mismatch: bool = False,
    surplus: Sequence[str] = (),
    values: Mapping[Variable, Array] | None = None,
) -> None:
    """Assigns everything or nothing. Call it inside `hdf5`.

    Args:
        groups: For each layer, its data sets (or arrays) in the order of its own variables. One left out has none.
        surplus: The names of the stored groups of weights that belong to no layer.
        values: Further assignments, such as an optimizer's state.
    """
    _require_built(model, "load")
    stored = {holder: {str(index): x for index, x in enumerate(datasets)} for holder, datasets in groups.items()}
    _assign(model, stored, path, skip_mismatch, surplus, values or {})


def read_weights(model: Model, file: IO[bytes], path: Path, skip_mismatch: bool = False) -> None:
    """Loads a file in the layout of Keras 3."""
    import h5py

    _require_built(model, "load")
    with hdf5(file, path) as root:
        if "layer_names" in root.attrs or "model_weights" in root:
            raise ValueError(f"{path} is in Keras 2's layout, but expected a `.weights.h5` file.")
        names: list[str] = []
        root.visit_links(names.append)
        groups = {name: root[name] for name in names if name.rpartition("/")[2] == "vars"}
        stored = {name: group for name, group in groups.items() if isinstance(group, h5py.Group) and len(group)}
        holders, notes = layout(model), read_notes(root)
        surplus = [name for name, x in stored.items() if name not in holders and not _is_training_state(name, x)]
        learned = {x: root[name].attrs.get("learned") for name, x in holders.items() if name in root}
        updates = [x._relearn(text) for x, text in learned.items() if text and hasattr(x, "_relearn")]
        _assign(
            model, {x: stored[name] for name, x in holders.items() if name in stored}, path, skip_mismatch, surplus, {}
        )
    for update in updates:
        update()
    vars(model)["_loaded_notes"] = notes


def _loads_itself(holder: object) -> bool:
    return isinstance(holder, Layer) and type(holder).load_own_variables is not Layer.load_own_variables


def _assign(
    model: Model,
    stored: Mapping[Holder, Any],
    path: Path,
    skip_mismatch: bool,
    surplus: Sequence[str],
    given: Mapping[Variable, Array],
) -> None:
    holders, values = layout(model), dict(given)
    for name, holder in holders.items():
        if not isinstance(holder, Optimizer) and not _loads_itself(holder):
            with (
                nullcontext() if isinstance(holder, Layer) and not skip_mismatch else suppress(ShapeError)
            ):  # a metric may start afresh
                values |= read_arrays(holder, holder._own_variables(), stored.get(holder, {}), f"{name!r} in {path}")
    if surplus and not skip_mismatch:
        raise ShapeError(
            f"{path} has weights at {surplus[0]!r}, but {model} has no layer for them.\nBuild the model that saved them."
        )
    for name, holder in holders.items():
        if holder in stored and isinstance(holder, Optimizer):
            values |= optimizer_state(model, holder, stored[holder], f"{name!r} in {path}")
    stores = {x: read_store(stored.get(x, {})) for x in holders.values() if _loads_itself(x)}
    with transaction():
        while values:
            variable, value = values.popitem()
            variable.assign(value)
        for layer, store in stores.items():
            layer.load_own_variables(store)  # type: ignore[attr-defined]


def _is_training_state(name: str, group: Any) -> bool:
    """Whether it is an optimizer's or a metric's, which a model that lacks them can do without."""
    if "lamella" in group.file.attrs:
        return "kind" in group.attrs
    # Keras does not say. Its optimizers begin with a step count, and its means are a total and a count.
    shapes = [getattr(group.get(str(index)), "shape", None) for index in range(len(group))]
    counts_steps = shapes[0] == () and group["0"].dtype.kind == "i"
    return name.startswith("metrics/") or counts_steps or (shapes == [(), ()] and "layers/" not in name)
