"""Padding, scaling and windowing of arrays."""

from collections.abc import Collection
from typing import Any

import numpy as np

from lamella.core import ops
from lamella.core.convert import as_tensor
from lamella.core.device import Array
from lamella.core.errors import ShapeError, require, require_count
from lamella.core.precision import full_precision
from lamella.core.random import new_seed
from lamella.models.datasets.dataset import Dataset


def pad_sequences(
    sequences: Collection[Any],
    maxlen: int | None = None,
    dtype: Any = "int32",
    padding: str = "pre",
    truncating: str = "pre",
    value: Any = 0.0,
) -> Array:
    """One row for each sequence, cut or filled to `maxlen` at its start ("pre") or at its end ("post").

    >>> pad_sequences([[1], [2, 3, 4]], 2).tolist()
    [[0, 1], [3, 4]]
    """
    who, rows = "pad_sequences", [np.asarray(row) for row in sequences]
    for name, side in ("padding", padding), ("truncating", truncating):
        require(side in ("pre", "post"), who, name, side, "'pre' or 'post'")
    holds_value = not isinstance(value, str) or np.dtype(dtype).kind in "OSU"
    require(holds_value, who, "dtype", dtype, "object, to pad with text")
    step = next((row.shape[1:] for row in rows if row.size), ())
    for index, row in enumerate(rows):
        if not row.ndim or (len(row) and row.shape[1:] != step):
            raise ShapeError(
                f"{who} got shape {row.shape} in row {index}, but expected a sequence of shape-{step} steps."
            )
    maxlen = max(map(len, rows), default=0) if maxlen is None else maxlen
    require_count(who, "maxlen", maxlen, 0)
    text = np.dtype(dtype).kind in "SU"  # its width is known only at the end
    padded = np.full((len(rows), maxlen, *step), value, object if text else dtype)
    for index, row in enumerate(rows):
        if count := min(len(row), maxlen):
            kept = row[-count:] if truncating == "pre" else row[:count]
            padded[index, slice(-count, None) if padding == "pre" else slice(count)] = kept
            if kept.dtype.kind == "f" and padded.dtype.kind in "iu":
                require((kept % 1 == 0).all(), who, "dtype", dtype, f"a float type, for the fractions in row {index}")
    return padded.astype(dtype, copy=False)


def normalize(x: Any, axis: int | None = -1, order: float = 2) -> Any:
    """`x` over its norm along `axis`. Zeros stay zeros."""
    if hasattr(x, "numpy"):
        x = full_precision(as_tensor(x))
        require(1 <= order < np.inf, "normalize", "order", order, "a finite number of at least 1, for a tensor")
        power = ops.sum(abs(x) ** order, axis, keepdims=True)
        return x / ops.where(power == 0, 1, power) ** (1 / order)
    norm = np.linalg.norm(x, order, axis, keepdims=True)
    return x / np.where(norm == 0, 1, norm)


def timeseries_dataset_from_array(
    data: Any,
    targets: Any,
    sequence_length: int,
    sequence_stride: int = 1,
    sampling_rate: int = 1,
    batch_size: int | None = 128,
    shuffle: bool = False,
    seed: int | None = None,
    start_index: int | None = None,
    end_index: int | None = None,
) -> Dataset:
    """Batches of sliding windows. The window that starts at `data[i]` has the target `targets[i]`.

    Args:
        sequence_stride: Rows from the start of one window to that of the next.
        sampling_rate: Rows from one step of a window to the next.
        start_index, end_index: The slice of rows that is used.
    """
    who, start, end = "timeseries_dataset_from_array", start_index or 0, len(data) if end_index is None else end_index
    counts = {"sequence_length": sequence_length, "sequence_stride": sequence_stride, "sampling_rate": sampling_rate}
    for name, count in (counts | {"batch_size": 1 if batch_size is None else batch_size}).items():
        require_count(who, name, count)
    require(0 <= start < end <= len(data), who, "(start_index, end_index)", (start, end), f"a part of {len(data)} rows")
    data, targets = np.asarray(data), None if targets is None else np.asarray(targets)
    steps = np.arange(sequence_length) * sampling_rate
    starts = np.arange(start, min(end - steps[-1], end if targets is None else len(targets)), sequence_stride)
    if not len(starts):
        raise ShapeError(
            f"{who} got {end - start} rows, but expected at least the {steps[-1] + 1} that one window spans, and a "
            "target for its start.\nPass more rows, or a smaller `sequence_length` or `sampling_rate`."
        )

    def read(rows: Array) -> Any:
        windows = data[starts[rows, None] + steps]
        return windows if targets is None else (windows, targets[starts[rows]])

    return Dataset.indexed(read, len(starts), batch_size, (new_seed() if seed is None else seed) if shuffle else None)
