"""Reading arrays from a file that may not be what it should."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from lamella.core.device import Array, to_device
from lamella.core.errors import DamagedFileError, ShapeError
from lamella.core.variable import Variable
from lamella.models.saving.handles import Handle, opener_for

MOST_DEPTH = 500
"""HDF5 walks groups by recursion, in C."""
_FILTERS = {1: "gzip", 2: "shuffle", 3: "fletcher32", 32000: "lzf"}
"""For any other, HDF5 would look for a plugin to run."""


def contents(root: Any, end: int, path: Path) -> dict[str, Any]:
    """Every group and data set by its path. Whatever could lead out of the file is refused before it is followed."""
    import h5py

    links: list[tuple[bytes, str]] = []

    def note(name: bytes, link: Any) -> bool | None:
        fault = "a link" if link.type != h5py.h5l.TYPE_HARD else ""
        links.append((name, f"over {MOST_DEPTH} levels of groups" if name.count(b"/") >= MOST_DEPTH else fault))
        return True if links[-1][1] else None  # which ends the walk

    root.id.links.visit(note, info=True)
    found, opener = {}, opener_for(root)
    for raw, fault in links:
        name, item = raw.decode(errors="replace"), None if fault else opener(raw)
        if isinstance(item, h5py.h5d.DatasetID):
            fault, found[name] = _fault(item, end), Handle(opener, raw)
        elif isinstance(item, h5py.h5g.GroupID):
            found[name] = Handle(opener, raw)
        if fault:
            raise DamagedFileError(
                f"{path} has {fault} at {name[:200]!r}, but expected only groups, and numbers in the file itself."
            )
    return found


def _fault(dataset: Any, end: int) -> str:
    import h5py

    plan = dataset.get_create_plist()
    layout = plan.get_layout()
    if layout == h5py.h5d.VIRTUAL or plan.get_external_count():
        return "external storage or a virtual data set"
    if dataset.shape is None:  # it has no values, and fits no variable
        return ""
    size, stored = math.prod(dataset.shape) * dataset.get_type().get_size(), dataset.get_storage_size()
    if layout != h5py.h5d.CHUNKED:
        whole = size <= stored and (dataset.get_offset() or 0) + size <= end
        return "" if whole else "an array that is not stored whole"
    if any(plan.get_filter(index)[0] not in _FILTERS for index in range(plan.get_nfilters())):
        return f"a filter other than {', '.join(_FILTERS.values())}"
    chunk = plan.get_chunk()
    if max(size, math.prod(chunk) * dataset.get_type().get_size()) > max(1 << 20, 1100 * stored):
        return "an array that would unpack to over 1,100 times its size"  # which gzip cannot reach
    needed = math.prod(-(-n // step) for n, step in zip(dataset.shape, chunk, strict=True))
    return "an array that is not stored whole" if dataset.get_num_chunks() < needed else ""


def numbers(dataset: Any) -> Array:
    """The caller has checked its shape, so reading it takes no more memory than expected."""
    if dataset.dtype == "V2" and dataset.attrs.get("dtype") == "bfloat16":  # the upper half of a float32
        return np.asarray(np.left_shift(np.asarray(dataset).view("<u2"), 16, dtype="uint32")).view("float32")
    if dataset.dtype.kind not in "biuf":
        raise DamagedFileError(f"{dataset.name!r} in the file is something other than numbers.")
    return np.asarray(dataset)


def _is_plain(dataset: Any, variable: Variable) -> bool:
    """Whether its bytes lie in the file just as the variable holds them."""
    return hasattr(dataset, "id") and dataset.dtype == variable.dtype and dataset.id.get_offset() is not None


def read_arrays(who: object, variables: list[Variable], group: Any, where: str) -> dict[Variable, Any]:
    """For each variable, the one of the group's data sets "0", "1", ... that `fill` will be able to read into it."""
    datasets = [group.get(str(index)) for index in range(len(group))]
    found, expected = [getattr(x, "shape", None) for x in datasets], [variable.shape for variable in variables]
    if found != expected:
        raise ShapeError(
            f"{who} got arrays of shapes {found} from {where}, but expected {expected}.\n"
            "Build the model with the layers and sizes of the one that saved them."
        )
    for variable, dataset in zip(variables, datasets, strict=True):
        if not _is_plain(dataset, variable):
            numbers(dataset)  # only a trial shows that it can be decoded
    return dict(zip(variables, datasets, strict=True))


def fill(variable: Variable, dataset: Any) -> None:
    from h5py import h5s

    storage = variable._blank()
    if isinstance(storage, np.ndarray) and _is_plain(dataset, variable):
        dataset.id.read(h5s.ALL, h5s.ALL, storage)
    else:
        storage[...] = to_device(numbers(dataset))


def read_store(group: Any) -> dict[str, Array]:
    """Every array of a group, for a layer that alone knows what to expect."""
    for dataset in group.values():
        if not hasattr(dataset, "nbytes") or (
            hasattr(dataset, "id") and dataset.nbytes > dataset.id.get_storage_size()
        ):
            raise DamagedFileError(f"{dataset.name!r} in the file is something other than an uncompressed array.")
    return {name: numbers(dataset) for name, dataset in group.items()}
