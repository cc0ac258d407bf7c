"""The two layers from which masks come."""

from typing import Any

import numpy as np

from lamella.core import ops
from lamella.core.convert import as_tensor
from lamella.core.dtypes import HALVES, ITEMSIZE
from lamella.core.errors import require_count
from lamella.core.ops.indexing import check_range, gather
from lamella.core.tensor import Tensor
from lamella.layers import constraints, initializers, regularizers
from lamella.layers.constraints import ConstraintLike
from lamella.layers.initializers import InitializerLike
from lamella.layers.layer import Layer
from lamella.layers.regularizers import RegularizerLike


class Embedding(Layer):
    """Looks up a row of a table for each id: maps `(batch, ...)` to `(batch, ..., output_dim)`.

    Args:
        input_dim: The number of rows. An id that is not a whole number from 0 to `input_dim - 1` is an error.
        mask_zero: Marks id 0 as padding for the layers that follow.
        weights: The table to start from.
        input_length: As in Keras 2: for the first layer of a `Sequential`, in place of an `Input`.

    >>> Embedding(10, 4)([[1, 2, 9]]).shape
    (1, 3, 4)
    """

    _precise = True

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: InitializerLike = "uniform",
        embeddings_regularizer: RegularizerLike = None,
        embeddings_constraint: ConstraintLike = None,
        mask_zero: bool = False,
        weights: Any = None,
        *,
        input_length: int | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("autocast", False)  # float32 would round large float64 ids
        super().__init__(**kwargs)
        for name, size in ("input_dim", input_dim), ("output_dim", output_dim):
            require_count(self, name, size)
        self.input_dim: int = input_dim
        self._sample_shape = self._sample_shape if input_length is None else (input_length,)
        self.output_dim, self.mask_zero = output_dim, mask_zero
        self.embeddings_initializer = initializers.get(embeddings_initializer)
        self.embeddings_regularizer = regularizers.get(embeddings_regularizer)
        self.embeddings_constraint = constraints.get(embeddings_constraint)
        if weights is not None:
            self.build()
            self.set_weights(weights if isinstance(weights, list | tuple) and np.ndim(weights[0]) == 2 else [weights])

    def build(self, input_shape: Any = None) -> None:
        self.embeddings = self._add_named("embeddings", (self.input_dim, self.output_dim))

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        return ops.not_equal(inputs, 0) if self.mask_zero else None

    def call(self, inputs: Tensor) -> Tensor:
        ids = as_tensor(inputs)
        if ITEMSIZE[ids.dtype] < 4 and ids.dtype not in HALVES:
            ids = ops.cast(ids, "int32")
        check_range(
            ids, self.input_dim, f"{self} got the id", "Make `input_dim` the largest id plus 1, and pad with 0."
        )
        return gather(self.embeddings.value, ops.cast(ids, "int32"), 0)

    def get_config(self) -> dict[str, Any]:
        """Without the table that it started from: weights are not part of a config."""
        return {name: value for name, value in super().get_config().items() if name not in ("weights", "input_length")}


class Masking(Layer):
    """Marks as padding, and zeroes, each step whose features all equal `mask_value`, which may be NaN.

    >>> Masking(-1.0)([[[1.0, -1.0], [-1.0, -1.0]]]).numpy()
    array([[[ 1., -1.],
            [ 0.,  0.]]], dtype=float32)
    """

    mask_value: Any = 0.0

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        is_nan = isinstance(self.mask_value, float | np.floating) and np.isnan(self.mask_value)
        return ops.any(ops.equal(inputs, inputs) if is_nan else ops.not_equal(inputs, self.mask_value), -1)

    def call(self, inputs: Tensor) -> Tensor:
        return ops.where(self.compute_mask(inputs)[..., None], inputs, 0)
