"""Functions of sparse tensors."""

from typing import Any

from lamella.core import primitives as p
from lamella.core.convert import TensorLike, as_tensor
from lamella.core.dims import same_shape
from lamella.core.errors import DTypeError, ShapeError, require
from lamella.core.graph.symbolic import deferrable
from lamella.core.ops.indexing import check_range
from lamella.core.ops.shapes import as_shape, concatenate
from lamella.core.sparse import SparseTensor
from lamella.core.tensor import Tensor

__all__ = ["sparse_from_features"]


@deferrable
def sparse_from_features(
    ids: TensorLike, values: TensorLike, shape: Any = None, densify: bool = False, default: TensorLike = 0
) -> Tensor:
    """`values`, with the last coordinate of each entry replaced by its id. Both are sparse, with the same entries.

    Args:
        shape: Of the result; by default that of `ids`. None stands for the size that `ids` has there.
        densify: Gives a dense tensor, with `default` where there is no entry.

    >>> ids = SparseTensor([[0, 0], [0, 1], [1, 0]], [2, 0, 1], (2, 2))
    >>> sparse_from_features(ids, ids.with_values([5, 6, 7]), (2, 3)).numpy().tolist()
    [[6, 0, 5], [0, 7, 0]]
    """
    who, ids, values = "sparse_from_features", as_tensor(ids), as_tensor(values)
    if not (isinstance(ids, SparseTensor) and isinstance(values, SparseTensor)):
        raise DTypeError(
            f"{who} got a dense tensor, but expected sparse ids and values.\n"
            "Pass each as a `SparseTensor` or a SciPy matrix, and declare it with `Input(..., sparse=True)`."
        )
    require(densify or (isinstance(default, int | float) and default == 0), who, "default", default, "0, or `densify`")
    given = ids.shape if shape is None else tuple(shape)
    require(len(given) == ids.ndim, who, "shape", shape, f"{ids.ndim} sizes, as `ids` has")
    sizes = as_shape([own if size is None else size for size, own in zip(given, ids.shape, strict=True)])

    def misaligned(_: object = None) -> Exception:
        return ShapeError(f"{who} got ids and values at different indices, but expected the same, in the same order.")

    if not same_shape(ids.indices.shape, values.indices.shape):
        raise misaligned()
    p.check(ids.indices == values.indices, ids.indices, misaligned)
    check_range(ids.values, sizes[-1], f"{who} got the id", "Pass a `shape` whose last size is the number of ids.")
    last = p.cast(ids.values, "int64")
    result = SparseTensor(concatenate([ids.indices[:, :-1], last[:, None]], 1), values.values, sizes)
    return result.to_dense(default) if densify else result
