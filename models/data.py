"""Users' data as nested arrays that agree on their rows."""

import math
import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from lamella.core import ops, tree
from lamella.core.convert import as_array, as_tensor
from lamella.core.device import Array, contiguous, free_gpu_bytes, is_array, to_host
from lamella.core.dtypes import NAMES, floatx
from lamella.core.errors import DTypeError, NonFiniteInputError, OutOfRangeError, ShapeError, require
from lamella.core.operand import Concrete
from lamella.core.sparse import SparseTensor, is_scipy_sparse
from lamella.core.state import current
from lamella.models.sparse_data import SparseRows, Whole, unboxed

BLOCK = 1 << 16
BLOCK_BYTES = 32 << 20
"""About this much of the data on disk is read at a time."""
WHOLE_BATCHES = "A point cloud or a graph cannot be cut into rows: yield each as one batch from a generator."


class Data(NamedTuple):
    """Each part is an array, lists and dicts of arrays, or None."""

    x: Any
    y: Any = None
    sample_weight: Any = None

    @classmethod
    def of(cls, who: str, x: Any, y: Any = None, sample_weight: Any = None, *, lazily: bool = False) -> "Data":
        """Checks and converts. Arrays that are already in order are not copied.

        It is one batch, unless it is to be cut into batches `lazily`: large arrays then stay on disk, or on the host
        if they would crowd the GPU.
        """
        parts = zip(cls._fields, (x, y, sample_weight), strict=True)
        data = cls(*(_arrays(who, name, part, lazily) for name, part in parts))
        counts = set(map(len, tree.flatten(data)))
        if x is None or not counts:
            raise ValueError(f"{who} got no inputs, but expected `x` to be an array, or a list or dict of them.")
        if len(counts) > 1:
            rows = {name: len(array) for name, array in data.named().items()}
            linked = counts <= data.linked_sizes()
            if lazily or not linked:
                fix = "Put one sample on each row; pass a list only for several inputs or outputs."
                raise ShapeError(
                    f"{who} got {', '.join(f'{count} rows in {name}' for name, count in rows.items())}, but expected "
                    f"the same number in each.\n{WHOLE_BATCHES if linked else fix}"
                )
        if not (lazily and data.crowds_gpu()):
            data = data.on_device()
        return data.whole() if not lazily and data.is_sparse else data

    def crowds_gpu(self) -> bool:
        """Whether what is still on the host would take over half of the room, and leave too little for the model."""
        size = 0 if current.device == "cpu" else sum(x.nbytes for x in tree.flatten(self) if _is_in_host_memory(x))
        return size > BLOCK_BYTES and 2 * size > free_gpu_bytes()

    def on_device(self) -> "Data":
        return tree.map_structure(lambda x: contiguous(x) if is_array(x) and not is_stored(x) else x, self)  # type: ignore[no-any-return]

    @property
    def is_sparse(self) -> bool:
        return any(isinstance(x, SparseRows) for x in tree.flatten(self))

    def linked_sizes(self) -> set[int]:
        """The sizes of the sparse inputs, if their columns may stand for the rows of other inputs."""
        inputs = tree.flatten(self.x)
        return {size for x in inputs if isinstance(x, SparseRows) and len(inputs) > 1 for size in x.shape[:2]}

    @property
    def is_whole(self) -> bool:
        return isinstance(self.x, Whole)

    def whole(self) -> "Data":
        """As one batch that is not cut into rows any further."""
        return Data(*(part if part is None else Whole(part) for part in self))

    def plain(self) -> "Data":
        return Data(*(part.content if isinstance(part, Whole) else part for part in self))

    def named(self) -> dict[str, Array]:
        """Each array, under a name such as `x['age']`."""
        leaves = tree.with_paths(self.plain()._asdict())
        return {name + "".join(f"[{key!r}]" for key in keys): array for (name, *keys), array in leaves.items()}

    @property
    def rows(self) -> int:
        return len(tree.flatten(self.x)[0])

    def take(self, rows: Any) -> "Data":
        return tree.map_structure(lambda array: array[rows], self)  # type: ignore[no-any-return]

    def packed(self) -> Any:
        """What `train_step` gets: `x`, `(x, y)` or `(x, y, sample_weight)`."""
        x, y, sample_weight = unboxed(self)
        if sample_weight is not None:
            return x, y, sample_weight
        return (x, y) if y is not None or isinstance(x, tuple) else x

    def split(self, fraction: float) -> tuple[range, range]:
        """The first rows, and the last `fraction` of them."""
        cut = math.floor(self.rows * (1 - fraction))
        require(
            0 < cut < self.rows,
            "fit",
            "validation_split",
            fraction,
            f"a share that leaves some of the {self.rows} rows on each side",
        )
        for name, y in Data(None, self.y).named().items():
            if is_array(y) and not is_stored(y) and (unseen := _classes_only_after(to_host(y), cut)):
                warnings.warn(
                    f"The classes {unseen} of {name} are only in the last {self.rows - cut} rows, which "
                    "validation_split holds out, so they are never trained on. Shuffle the rows before `fit`.",
                    stacklevel=3,
                )
        return range(cut), range(cut, self.rows)

    def extreme_rows(self, count: int) -> Array:
        """Whole batches of the rows likeliest to be refused.

        They hold each array's least and greatest value, or its first NaN, and the oddest labels.
        """
        found = [(x, at) for x in tree.flatten(self) if x.size for at in (x.argmin(), x.argmax())]
        found += [(y, at) for y in tree.flatten(self.y) if y.size for at in _odd_labels(y)]
        rows = np.array([int(at) * len(x) // x.size for x, at in found] or [0], "int32")
        return np.resize(rows, math.ceil(len(rows) / count) * count)

    def check_finite(self, who: str, rows: Any, numbers: Any = None) -> None:
        """Raises for the first NaN or infinity among `rows`. The user knows each row by its entry in `numbers`."""
        for name, array in self.named().items():
            chosen = np.arange(len(array)) if self.is_whole else rows
            part = array[chosen]
            values = part.values if isinstance(part, SparseRows) else to_host(part)
            for at in np.argwhere(~np.isfinite(values))[:1].tolist():
                row, *rest = part.indices[at[0]].tolist() if isinstance(part, SparseRows) else at
                row = int(chosen[row] if numbers is None else numbers[chosen[row]])
                raise NonFiniteInputError(
                    f"{who} got {values[*at]} in {name}, at {[row, *rest]}, but expected finite "
                    "numbers.\nDrop such rows or fill them in, for example with `np.nan_to_num`."
                )

    def class_weighted(self, class_weight: Mapping[int, float], classes: int | None, rank: int) -> "Data":
        """With each sample weighted by its class too. The model's output has `rank` axes, the last of `classes`."""
        require(
            isinstance(class_weight, Mapping), "fit", "class_weight", class_weight, "a dict from classes to weights"
        )
        y, sample_weight = (x.value.numpy() if isinstance(x, SparseRows) else x for x in self.plain()[1:])
        require(is_array(y), "fit", "class_weight", class_weight, "none, unless the targets are one array")
        y = to_host(y)
        one_hot = y.ndim == rank > 1 and y.shape[-1] > 1 and classes == y.shape[-1]
        labels = y.argmax(-1) if one_hot else np.rint(y[..., 0] if y.ndim > 1 and y.shape[-1] == 1 else y)
        weights = np.ones(labels.shape, floatx())
        for label, weight in class_weight.items():
            if not isinstance(label, Real | np.bool_) or label % 1 or not 0 <= label < max(classes or math.inf, 2):
                raise OutOfRangeError(f"fit got the key {label!r} in class_weight, but expected a class number.")
            weights[labels == label] = weight
        if sample_weight is not None:
            weights = (weights.T * to_host(sample_weight).T).T
        weighted = self.plain()._replace(sample_weight=contiguous(weights))
        return weighted.whole() if self.is_whole else weighted


def _odd_labels(y: Array) -> list[Any]:
    """The first fraction or else the runners-up to the extremes, which may be a class that the loss ignores."""
    for start in range(0, y.size if y.dtype.kind == "f" else 0, BLOCK):  # most targets that are not labels stop here
        block = y.ravel()[start : start + BLOCK]
        if (fractional := block.round() != block).any():
            return [start + fractional.argmax()]
    inner = y[(y > y.min()) & (y < y.max())]
    return [(y == inner.min()).argmax(), (y == inner.max()).argmax()] if inner.size else []


def _classes_only_after(y: Array, cut: int) -> list[int]:
    """Targets count as classes if they are one-hot, or whole numbers from 0 or 1 up that repeat and leave no gap."""
    if y.ndim > 2 or not y.size or (y[:64] != np.rint(y[:64], dtype=float)).any():
        return []
    if y.size > len(y):
        new = y[cut:].any(0) & ~y[:cut].any(0)
        return np.flatnonzero(new).tolist() if new.any() and ((y == 0) | (y == 1)).all() else []
    if not 0 <= y.min() <= y.max() <= np.float64(len(y) / 2) or ((labels := y.ravel().astype(int)) != y.ravel()).any():
        return []
    counts = np.bincount(labels)
    new = (counts > 0) & (np.bincount(labels[:cut], minlength=len(counts)) == 0)
    return np.flatnonzero(new).tolist() if counts[1:].all() else []


def is_arraylike(value: Any) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "__dlpack__")


def is_stored(value: Any) -> bool:
    """Whether it is a memory map or an HDF5 data set too large to read at once."""
    return (isinstance(value, np.memmap) or hasattr(type(value), "read_direct")) and value.nbytes > BLOCK_BYTES


def _is_in_host_memory(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not is_stored(value)


def is_plain(value: Any) -> bool:
    """Whether it is a NumPy array of rows that needs no conversion."""
    return type(value) is np.ndarray and value.ndim > 0 and value.dtype in NAMES


def _arrays(who: str, name: str, value: Any, lazily: bool) -> Any:
    if value is None or isinstance(value, SparseRows):
        return value
    if is_plain(value):
        return value
    if isinstance(value, SparseTensor) or is_scipy_sparse(value):  # first, since one format is a dict
        return SparseRows.of(value)
    if isinstance(value, Mapping):
        return {key: _arrays(who, f"{name}[{key!r}]", item, lazily) for key, item in value.items()}
    if isinstance(value, list | tuple) and value and not tree.is_numbers(value) and not isinstance(value[0], str):
        return (list if isinstance(value, list) else tuple)(
            _arrays(who, f"{name}[{i}]", item, lazily) for i, item in enumerate(value)
        )
    if lazily and is_stored(value):
        return value
    if not (is_arraylike(value) or isinstance(value, list | tuple | range | int | float)):
        raise DTypeError(
            f"{who} got a {type(value).__name__} as {name}, but expected an array, or a list or dict of them."
        )
    try:
        array = as_array(as_tensor(value).array if isinstance(value, Concrete) else value)
    except ValueError as error:
        raise DTypeError(f"{who} cannot use {name}: {error}") from error
    if not array.ndim:
        raise ShapeError(f"{who} got the scalar {value} as {name}, but expected an array with one row for each sample.")
    return np.asarray(array) if isinstance(array, np.memmap) else array


def unpack_x_y_sample_weight(data: Any) -> tuple[Any, Any, Any]:
    """The three parts of what `train_step` gets, with None for those that are absent."""
    parts = data if isinstance(data, tuple) else (data,)
    require(1 <= len(parts) <= 3, "A step", "data", f"{len(parts)} parts", "(x,), (x, y) or (x, y, sample_weight)")
    x, y, sample_weight = (*parts, None, None)[:3]
    return x, y, sample_weight


def to_categorical(x: Any, num_classes: int | None = None) -> Array:
    """Class numbers as one-hot rows."""
    labels = as_tensor(x)
    labels = labels[..., 0] if labels.ndim > 1 and labels.shape[-1] == 1 else labels
    count = num_classes or int(ops.max(labels)) + 1
    ops.check_range(labels, count, "to_categorical got the class", "Number the classes from 0, or raise `num_classes`.")
    return ops.one_hot(labels, count).numpy()
