"""Reading arrays from a file that may not be what it should."""

from typing import Any

import numpy as np

from lamella.core.device import Array
from lamella.core.errors import ShapeError
from lamella.core.variable import Variable


def numbers(dataset: Any) -> Array:
    """The caller has checked its shape, so reading it takes no more memory than expected."""
    if isinstance(dataset, np.ndarray):
        return dataset
    if dataset.dtype.kind not in "biuf" or dataset.external or dataset.is_virtual:
        raise ValueError(f"The file has something at {dataset.name!r} other than numbers stored in the file itself.")
    return np.asarray(dataset)


def read_arrays(who: object, variables: list[Variable], group: Any, where: str) -> dict[Variable, Array]:
    """A value for each variable, from the group's data sets "0", "1", ..."""
    datasets = [group.get(str(index)) for index in range(len(group))]
    found, expected = [getattr(x, "shape", None) for x in datasets], [variable.shape for variable in variables]
    if found != expected:
        raise ShapeError(
            f"{who} got arrays of shapes {found} from {where}, but expected {expected}.\n"
            "Build the model with the layers and sizes of the one that saved them."
        )
    return dict(zip(variables, map(numbers, datasets), strict=True))


def read_store(group: Any) -> dict[str, Array]:
    """Every array of a group, for a layer that alone knows what to expect."""
    for dataset in group.values():
        if not hasattr(dataset, "nbytes") or dataset.nbytes > dataset.id.get_storage_size():
            raise ValueError(f"The file has something at {dataset.name!r} other than an array that is stored whole.")
    return {name: numbers(dataset) for name, dataset in group.items()}
