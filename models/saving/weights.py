"""Saving and loading `.weights.h5` files."""

import json
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from lamella.core.device import to_host
from lamella.core.errors import DamagedFileError, require
from lamella.core.holder import Holder
from lamella.core.random import SeedGenerator
from lamella.core.ranks import on_first
from lamella.layers.layer import Layer
from lamella.models.model import Model
from lamella.models.saving import durable
from lamella.models.saving.arrays import contents, read_store
from lamella.models.saving.assigning import Load, require_built
from lamella.models.saving.formats import open_file, unreadable
from lamella.models.saving.handles import bound_cache
from lamella.models.saving.layout import KERAS_2_LAYERS, layout
from lamella.models.saving.notes import GROUP, decoded, write_notes
from lamella.models.saving.optimizers import describe_optimizer
from lamella.models.saving.window import Window
from lamella.optim.optimizer import Optimizer

MOST_JSON_BYTES = 256 << 20


def destination(who: str, model: Model, filepath: str | os.PathLike[str], suffix: str, overwrite: bool) -> Path:
    path = Path(filepath).expanduser()
    require(path.name.endswith(suffix), who, "filepath", str(filepath), f"a name ending in {suffix!r}")
    require_built(model, "save")
    if not overwrite and path.exists():
        raise FileExistsError(f"{who} got {path}, which exists.\nChoose another name, or pass overwrite=True.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{who} got {path}, but the folder {path.parent} does not exist.\nCreate it first.")
    return path


@on_first("saving weights")
def save_weights(model: Model, filepath: str | os.PathLike[str], overwrite: bool) -> None:
    with durable.replacing(destination("save_weights", model, filepath, ".weights.h5", overwrite)) as file:
        write_weights(model, Window(file), durable.HEADER_BYTES)
        durable.seal(file)


def write_weights(model: Model, window: Window, header_bytes: int = 0) -> None:
    import h5py

    try:
        with durable.uninterrupted(), h5py.File(window, "w", userblock_size=header_bytes) as root:
            bound_cache(root)
            root.attrs["lamella"] = durable.FORMAT_VERSION
            write_notes(model, root)
            for name, holder in layout(model).items():
                _write(model, holder, root.create_group(name))
                window.check()
    finally:
        window.check()


def _write(model: Model, holder: Holder, group: Any) -> None:
    group.attrs["name"] = getattr(holder, "name", "")
    if hasattr(holder, "_learned") and (learned := holder._learned()):
        group.attrs["learned"] = learned  # such as a vocabulary; Keras passes over it
    if seeds := [to_host(generator.state.storage()) for generator in holder._parts(SeedGenerator)]:
        group.attrs["seeds"] = seeds
    if isinstance(holder, Layer):
        holder.save_own_variables(group)
        return
    group.attrs["kind"] = type(holder).__name__
    variables = describe_optimizer(model, holder, group) if isinstance(holder, Optimizer) else holder._own_variables()
    for index, variable in enumerate(variables):
        group[str(index)] = to_host(variable.storage())


@contextmanager
def hdf5(file: IO[bytes], path: Path) -> Iterator[Any]:
    """The root of an HDF5 file of any layout, once it is known to be readable and to lead nowhere else.

    Its `contents` are all its groups and data sets, by path.
    """
    import h5py

    file.seek(0)
    if not (sealed := durable.verify(file, path)) and not isinstance(
        file, Window
    ):  # a zip's member has been read through
        deque(durable.blocks(file), 0)  # so that a bad disk shows before any weight changes
    end = file.seek(0, os.SEEK_END)
    try:
        with h5py.File(file, "r", rdcc_nbytes=0) as root:
            if root.userblock_size == durable.HEADER_BYTES and not sealed and "lamella" in root.attrs:
                raise OSError("its checksum is missing")
            durable.check_version(root.attrs.get("lamella", 0), path)
            bound_cache(root)
            root.contents = contents(root, end, path)
            yield root
    except DamagedFileError:
        raise
    except (OSError, KeyError, RuntimeError, OverflowError) as error:
        raise unreadable(file, path, "a file of weights", error) from error


def read_notes(root: Any) -> Any:
    return decoded(read_store(root[GROUP])) if GROUP in root else None


def read_weights(model: Model, file: IO[bytes], path: Path, skip_mismatch: bool = False) -> None:
    """Loads a file in the layout of Keras 3."""
    with hdf5(file, path) as root:
        read_roots(model, [root], path, skip_mismatch, getattr(file, "assets", {}))


def read_shards(model: Model, file: IO[bytes], path: Path, skip_mismatch: bool) -> None:
    """Loads the files that a `.weights.json` lists, as if they were one."""
    file.seek(0)
    try:
        entries = json.loads(file.read(MOST_JSON_BYTES))["weight_map"].values()
        names = sorted({name for entry in entries for name in ([entry] if isinstance(entry, str) else entry)})
        if strays := [name for name in names if re.search(r"[/\\:]|^\.*$", name)]:
            raise ValueError(f"the shard {strays[0]!r} is not a file in the same folder")
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise unreadable(file, path, "a list of shards with a 'weight_map'", error) from error
    with ExitStack() as stack:
        files = {shard: stack.enter_context(open_file(shard)) for shard in map(path.with_name, names)}
        roots = [stack.enter_context(hdf5(file, shard)) for shard, file in files.items()]
        read_roots(model, roots, path, skip_mismatch, {})


class _Vars(dict[str, Any]):
    """The data sets of a `vars` group, which may lie in several shards."""

    def __init__(self, group: Any) -> None:
        self.group = group

    def __getattr__(self, name: str) -> Any:
        return getattr(self.group, name)


def read_roots(model: Model, roots: Sequence[Any], path: Path, skip_mismatch: bool, assets: Any) -> None:
    require_built(model, "load")
    groups: dict[str, _Vars] = {}
    for root in roots:
        for name, item in root.contents.items():
            name = name.replace("\\", "/")  # as Keras 2 wrote on Windows
            parent, _, last = name.rpartition("/")
            if parent in groups and (hasattr(item, "dtype") or last != "vars"):
                if groups[parent].setdefault(last, item) is not item:
                    raise DamagedFileError(f"{path} has {name!r} twice.\nUse only the shards of one save.")
            elif last == "vars" and not hasattr(item, "dtype"):
                groups.setdefault(name, _Vars(item))
    holders = layout(model, keras_2=any(KERAS_2_LAYERS in name for name in groups))
    stored, surplus = {}, []
    for name, group in groups.items():
        public = re.sub(r"/_(query|key|value|output)_dense/vars$", r"/\1_dense/vars", name)  # before Keras 3.1
        if (holder := holders.get(name if name in holders or public in groups else public)) is not None:
            stored[holder] = group
        elif group and not _is_training_state(name, group) and not name.endswith("/_lookup_layer/vars"):
            surplus.append(name)
    notes = read_notes(roots[0]) if roots else None
    (load := Load(model, path, skip_mismatch, assets)).run(holders, stored, surplus, {})
    vars(model)["_loaded_notes"] = None if load.skipped else notes


def _is_training_state(name: str, group: Any) -> bool:
    """Whether it is an optimizer's or a metric's, which a model that lacks them can do without."""
    if "lamella" in group.file.attrs:
        return "kind" in group.attrs
    # Keras does not say. Its optimizers begin with a step count, and its means are a total and a count.
    shapes = [getattr(group.get(str(index)), "shape", None) for index in range(len(group))]
    counts_steps = shapes[0] == () and group["0"].dtype.kind == "i"
    return "/metrics/" in f"/{name}" or counts_steps or (shapes == [(), ()] and "layers/" not in name)
