"""Layers that change the shape of each sample."""

from itertools import accumulate
from typing import Any

from lamella.core import ops
from lamella.core.convert import as_tensor
from lamella.core.dims import product, same, static
from lamella.core.errors import ShapeError, require, require_count
from lamella.core.sparse import SparseTensor
from lamella.core.tensor import Tensor
from lamella.layers.input_spec import InputSpec
from lamella.layers.layer import Layer


class Flatten(Layer):
    """Maps `(batch, ...)` to `(batch, features)`. With "channels_first", channels are moved last beforehand."""

    data_format: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.data_format = ops.as_data_format(self, self.data_format)

    def call(self, inputs: Tensor) -> Tensor:
        shape, axes = (inputs.shape[0], product(inputs.shape[1:])), list(range(1, inputs.ndim))
        if self.data_format == "channels_first":
            axes = axes[1:] + axes[:1]
        if isinstance(inputs, SparseTensor):
            indices = ops.stack([inputs.indices[:, 0], inputs.places(axes)], 1)
            return SparseTensor.unchecked(indices, inputs.values, shape)
        return ops.reshape(ops.transpose(inputs, (0, *axes)) if axes != sorted(axes) else inputs, shape)


class Reshape(Layer):
    """Maps `(batch, ...)` to `(batch, *target_shape)`, one size of which may be -1."""

    target_shape: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        self.target_shape = ops.as_shape(self.target_shape)
        require(self.target_shape.count(-1) <= 1, self, "target_shape", self.target_shape, "at most one -1")

    def call(self, inputs: Tensor) -> Tensor:
        # Worked out on one sample, so that a batch of no rows has a shape too.
        sample = ops.reshape(ops.zeros(inputs.shape[1:], "bool"), self.target_shape)
        return ops.reshape(inputs, (inputs.shape[0], *sample.shape))


class Permute(Layer):
    """Reorders the axes after the batch's, which count from 1: `Permute((2, 1))` transposes each sample."""

    dims: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        valid = isinstance(self.dims, list | tuple) and sorted(self.dims) == list(range(1, len(self.dims) + 1))
        require(valid, self, "dims", self.dims, "the numbers from 1 up in any order, such as (2, 1)")
        self.dims, self.input_spec = tuple(self.dims), InputSpec(ndim=len(self.dims) + 1)

    def call(self, inputs: Tensor) -> Tensor:
        return ops.transpose(inputs, (0, *self.dims))


class RepeatVector(Layer):
    """Maps `(batch, features)` to `(batch, n, features)`."""

    n: int

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(self, "n", self.n)
        self.input_spec = InputSpec(ndim=2)

    def call(self, inputs: Tensor) -> Tensor:
        return ops.broadcast_to(inputs[:, None], (inputs.shape[0], self.n, inputs.shape[1]))


class SplitLogits(Layer):
    """Cuts the last axis of `(batch, ..., sum(sizes))` into consecutive slices, one for each head.

    Args:
        sizes: A list of widths, for a list of slices; or a dict of them, in order, for a dict. Each keeps the mask.

    >>> SplitLogits({"verb": 2, "noun": 3})([[1, 2, 3, 4, 5]])["noun"].numpy()
    array([[3, 4, 5]], dtype=int32)
    """

    sizes: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        named = isinstance(self.sizes, dict) and all(isinstance(name, str) for name in self.sizes)
        widths = list(self.sizes.values()) if named else self.sizes
        valid = isinstance(widths, list | tuple) and widths and all(hasattr(n, "__index__") and n > 0 for n in widths)
        require(valid, self, "sizes", self.sizes, "positive integers, in a list or under names in a dict")
        self._ends = tuple(accumulate(widths))

    def _headed(self, parts: list[Any]) -> Any:
        return dict(zip(self.sizes, parts, strict=True)) if isinstance(self.sizes, dict) else parts

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        if previous_mask is not None and as_tensor(previous_mask).ndim == inputs.ndim:
            return self.call(as_tensor(previous_mask))
        return self._headed([previous_mask] * len(self.sizes))

    def call(self, inputs: Tensor) -> Any:
        if not inputs.ndim or not same(inputs.shape[-1], self._ends[-1]):
            raise ShapeError(
                f"{self} got an input of shape {static(inputs.shape)}, but expected (..., {self._ends[-1]}), the sum "
                f"of sizes={self.sizes}.\nChange the sizes, or the width of the layer before it."
            )
        return self._headed(ops.split(inputs, self._ends[:-1], axis=-1))
