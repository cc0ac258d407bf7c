"""Reading the data that `adapt` is given."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from lamella.core.device import to_host
from lamella.core.errors import NonFiniteInputError, require


def _is_array(x: Any) -> bool:
    return len(getattr(x, "shape", ())) > 0


def is_whole(data: Any) -> bool:
    """Whether it is one array, table or nested list, and not an iterable of batches."""
    if isinstance(data, list | tuple):
        first = data[0] if data else None
        return not _is_array(first[0] if isinstance(first, tuple) else first)
    return hasattr(data, "shape") or isinstance(data, str | bytes)


def batches(who: object, data: Any, steps: int | None = None) -> Iterator[Any]:
    """The inputs of each batch, without its targets. An array is one batch."""
    require(not isinstance(data, dict), f"adapt of {who}", "data", "a dict", "one feature: an array, or batches of it")
    if is_whole(data):
        require(steps is None, f"adapt of {who}", "steps", steps, "None with an array; slice it instead")
        yield to_host(data)
        return
    for batch in itertools.islice(data, steps):
        if isinstance(batch, tuple | list) and batch and not all(isinstance(x, str | bytes) for x in batch):
            batch = batch[0] if isinstance(batch, tuple) or _is_array(batch[0]) else batch
        require(not isinstance(batch, dict), f"adapt of {who}", "data", "batches of dicts", "batches of one feature")
        yield to_host(batch)


def finite(who: object, batch: Any, dtype: str) -> Any:
    values = np.asarray(batch, dtype)
    if not np.isfinite(values).all():
        raise NonFiniteInputError(f"adapt of {who} got NaN or infinity, but expected finite numbers.\nFill them in.")
    return values


def require_data(who: object, found: object) -> None:
    if not found:
        raise ValueError(
            f"adapt of {who} got nothing to learn from.\nPass some data; a generator can be read only once."
        )
