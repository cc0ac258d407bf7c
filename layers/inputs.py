"""Where a functional model begins."""

from dataclasses import KW_ONLY
from typing import Any

from lamella.core.dtypes import standardize_dtype
from lamella.core.errors import require
from lamella.core.graph.symbolic import Call, KerasTensor
from lamella.layers.layer import Layer


class InputLayer(Layer):
    """Declares an input. Give its `shape` without the batch axis, or its `batch_shape`; None is any size.

    With `sparse`, layers are built on a `SparseTensor`.
    """

    shape: Any = None
    batch_size: int | None = None
    dtype: Any = None
    batch_shape: Any = None
    _: KW_ONLY
    sparse: bool = False

    built = True

    def __post_init__(self) -> None:
        expected = "a number type: there are no string tensors, so apply text layers to the data first"
        require(getattr(self.dtype, "name", self.dtype) not in ("string", str), "Input", "dtype", self.dtype, expected)
        dtype, self.dtype = standardize_dtype(self.dtype), "float32"  # it is that of the data, and no policy
        super().__post_init__()
        self.dtype = dtype
        shape = self._sample_shape if self.shape is None else self.shape
        given = shape if self.batch_shape is None else self.batch_shape
        require(shape is None or self.batch_shape is None, self, "batch_shape", given, "it or `shape`, not both")
        valid = isinstance(given, list | tuple) and all(
            n is None or (hasattr(n, "__index__") and n >= 0) for n in given
        )
        require(valid, self, "shape", given, "a tuple of sizes or None, such as (784,)")
        sizes = given if shape is None else (self.batch_size, *shape)
        self.batch_shape = tuple(None if size is None else int(size) for size in sizes)
        self.shape = self.batch_size = self.input_shape = self.input_dim = None
        tensor = KerasTensor(self.batch_shape, dtype, self.name, sparse=bool(self.sparse))
        tensor.origin = Call(self, (), {}, tensor)
        self._calls.append(tensor.origin)

    @property
    def input(self) -> Any:
        return self.output


def Input(
    shape: Any = None,
    batch_size: int | None = None,
    dtype: Any = None,
    sparse: bool | None = None,
    *,
    batch_shape: Any = None,
    name: str | None = None,
) -> KerasTensor:
    """The symbolic tensor of a new `InputLayer`.

    >>> Input((None, 3)).shape
    (None, None, 3)
    """
    tensor: KerasTensor = InputLayer(shape, batch_size, dtype, batch_shape, sparse=bool(sparse), name=name).output
    return tensor
