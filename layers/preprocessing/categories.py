"""Layers that turn numbers into categories, and categories into vectors."""

import json
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from lamella.core import ops
from lamella.core import primitives as p
from lamella.core.compiler.hot import compiled_when_hot
from lamella.core.convert import as_tensor
from lamella.core.dims import static
from lamella.core.errors import ShapeError, require, require_count
from lamella.core.state import current
from lamella.core.tensor import Tensor
from lamella.layers.layer import Layer
from lamella.layers.preprocessing.adapting import batches, finite, require_data


@compiled_when_hot(32, operands=2)
def count_up_to(x: Tensor, keys: Any) -> Tensor:
    """How many of the sorted `keys` are at most each element, by a binary search."""
    table, last = ops.reshape(keys, (len(keys), *[1] * (x.ndim - 1))), ops.full(x.shape or (1,), -1, "int32")
    for bit in reversed(range(len(keys).bit_length())):
        trial = last + 2**bit
        last = p.WHERE(x < p.Gather(0)(table, trial), last, trial)  # past the end, it reads the last key
    return ops.reshape(ops.minimum(last + 1, len(keys)), x.shape)


def refuse_when_run(x: Tensor, error: Callable[..., Exception]) -> None:
    """Raises `error()`, but in a trace only once it runs: a model may be wired before `adapt` or `load_weights`."""
    if current.trace is None:
        raise error()
    p.check(x < x, x, error)


class Encoding(Layer):
    """A layer that ends with ids, and gives them as its `output_mode` says."""

    _modes: ClassVar[tuple[str, ...]] = "int", "one_hot", "multi_hot", "count"
    autocast = False

    def __post_init__(self) -> None:
        super().__post_init__()
        given = vars(self)["output_mode"]
        self.output_mode: str = {"binary": "multi_hot", "tf-idf": "tf_idf"}.get(given, given)
        require(self.output_mode in self._modes, self, "output_mode", given, f"one of {self._modes}")
        for field in "sparse", "ragged", "salt":
            value = vars(self).get(field)
            require(value is None or value is False, self, field, value, "the default, since lamella lacks this option")

    def _converted(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Tables are otherwise read as float32, which merges large ids.
        return super()._converted(tuple(np.asarray(x) if hasattr(x, "iloc") else x for x in args), kwargs)

    def _encode(self, ids: Tensor, depth: int, dtype: str, weights: Any = 1) -> Tensor:
        """An id of -1 marks nothing."""
        if self.output_mode == "int":
            return ids
        ids = ids if ids.ndim else ids[None]
        if self.output_mode == "one_hot":
            return ops.one_hot(ids[..., 0] if ids.ndim > 1 and ids.shape[-1] == 1 else ids, depth, dtype=dtype)
        if ids.ndim > 2:
            raise ShapeError(
                f"{self} got an input of shape {static(ids.shape)}, but expected (tokens,) or (batch, tokens) for "
                f"output_mode={self.output_mode!r}.\nReshape it, or use 'one_hot' and reduce that."
            )
        marks = ops.cast(ids >= 0, dtype) * weights
        counts = p.ScatterAdd(ids.ndim - 1, (*ids.shape[:-1], depth))(marks, ids)
        return ops.minimum(counts, 1) if self.output_mode == "multi_hot" else counts


class CategoryEncoding(Encoding):
    """Ids below `num_tokens` as "one_hot" vectors, or each sample's ids as one "multi_hot" or "count" vector.

    >>> CategoryEncoding(3, "count")([[0, 2, 2]]).numpy()
    array([[1., 0., 2.]], dtype=float32)
    """

    num_tokens: Any = None
    output_mode: str = "multi_hot"
    sparse: bool = False

    _modes = Encoding._modes[1:]

    _precise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(self, "num_tokens", self.num_tokens)

    def call(self, inputs: Tensor, count_weights: Any = None) -> Tensor:
        valid = count_weights is None or self.output_mode == "count"
        require(valid, self, "output_mode", self.output_mode, "'count' with count_weights")
        ids, weights = as_tensor(inputs), as_tensor(1 if count_weights is None else count_weights, self.dtype)
        ops.check_range(ids, self.num_tokens, f"{self} got the id", "Raise num_tokens, or use IntegerLookup.")
        return self._encode(ops.cast(ids, "int32"), self.num_tokens, self.dtype, weights)


def _thinned(points: Any, weights: Any, count: int) -> tuple[Any, Any]:
    """`count` evenly spaced quantiles of weighted points, if there are that many, and their weights."""
    order = np.argsort(points)
    if len(points) < count:
        return points[order], weights[order]
    total = weights.sum()
    quantiles = np.interp(np.arange(1, count + 1) / count, weights[order].cumsum() / total, points[order])
    return quantiles.astype("float32"), np.full(count, total / count)


class Discretization(Encoding):
    """The bin of each number. A bin includes its lower boundary. `adapt` finds `num_bins` equally full ones.

    Args:
        epsilon: The error allowed in the quantiles, which `adapt` estimates in bounded memory.

    >>> Discretization([0.0, 1.0])([-1.0, 0.0, 5.0]).numpy()
    array([0, 1, 2], dtype=int32)
    """

    bin_boundaries: Any = None
    num_bins: Any = None
    epsilon: float = 0.01
    output_mode: str = "int"
    sparse: bool = False

    _precise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.epsilon <= 1, self, "epsilon", self.epsilon, "a fraction above 0")
        if self.bin_boundaries is None or self.num_bins is not None:
            valid = hasattr(self.num_bins, "__index__") and self.num_bins > 0
            require(valid, self, "num_bins", self.num_bins, "a positive integer, unless bin_boundaries is given")
        if self.bin_boundaries is not None:
            self._relearn(json.dumps(np.asarray(self.bin_boundaries, float).tolist()))()

    def _learned(self) -> str | None:
        """What a weights file keeps, beside the variables."""
        return None if self.bin_boundaries is None else json.dumps(self.bin_boundaries)

    def _relearn(self, learned: str) -> Callable[[], None]:
        """Checks what a file kept, and gives the function that takes it on: a load that fails changes nothing."""
        edges = json.loads(learned)
        require(np.ndim(edges) == 1 and np.all(np.diff(edges) >= 0), self, "bin_boundaries", edges, "a sorted list")
        require(len(edges) < (self.num_bins or math.inf), self, "bin_boundaries", edges, "fewer than num_bins")
        return lambda: setattr(self, "bin_boundaries", edges)

    def adapt(self, data: Any, steps: int | None = None) -> None:
        require(self.num_bins, f"adapt of {self}", "num_bins", self.num_bins, "a layer made with num_bins")
        points, weights = np.zeros(0), np.zeros(0)
        size = max(math.ceil(1 / self.epsilon), self.num_bins)
        for batch in batches(self, data, steps):
            values = np.sort(finite(self, batch, "float32"), None)
            step = max(len(values) / size, 1)
            picked = values[int(step) - 1 :: int(step)]
            points, weights = _thinned(np.append(points, picked), np.append(weights, np.full(len(picked), step)), size)
        require_data(self, len(points))
        self.bin_boundaries = _thinned(points, weights, self.num_bins)[0][:-1].tolist()

    def _no_bins(self, *_: Any) -> Exception:
        return ValueError(f"{self} has no bins yet.\nCall `adapt` first, or pass bin_boundaries.")

    def call(self, inputs: Tensor) -> Tensor:
        x = ops.cast(inputs, self.dtype)
        if self.bin_boundaries is None:
            refuse_when_run(x, self._no_bins)
            return self._encode(ops.cast(x, "int32"), self.num_bins, self.dtype)
        bins = count_up_to(x, ops.array(np.array(self.bin_boundaries, self.dtype)))
        return self._encode(bins, len(self.bin_boundaries) + 1, self.dtype)
