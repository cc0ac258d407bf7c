"""Products and sums along axis 0 that are taken by a loop, so their code does not grow with its length."""

from collections.abc import Callable
from typing import Any

from lamella.core import tree
from lamella.core.convert import TensorLike, as_tensor
from lamella.core.dims import assume_nonnegative, same
from lamella.core.dtypes import is_float
from lamella.core.errors import ShapeError, require
from lamella.core.graph.symbolic import deferrable
from lamella.core.ops import loops, reductions
from lamella.core.ops.arithmetic import add, cast
from lamella.core.ops.creation import eye
from lamella.core.ops.products import matmul
from lamella.core.ops.shapes import broadcast_to, stack, unstack
from lamella.core.tensor import Tensor


@deferrable
def matmul_chain(m: TensorLike) -> Tensor:
    """`m[0] @ m[1] @ ...` for matrices `(N, ..., n, n)`. With none, the identity.

    >>> matmul_chain([[[1, 1], [0, 1]], [[1, 0], [1, 1]], [[2, 0], [0, 1]]]).numpy().tolist()
    [[4, 1], [2, 1]]
    """
    m = reductions.widened(as_tensor(m))
    if m.ndim < 3 or not same(m.shape[-2], m.shape[-1]):
        raise ShapeError(f"matmul_chain got shape {m.shape}, but expected square matrices: (N, ..., n, n).")
    return broadcast_to(eye(m.shape[-1], dtype=m.dtype), m.shape[1:]) if m.shape[0] == 0 else loops.foldl(matmul, m)


def _streamed(fn: Callable[[Any], Any], elems: Any) -> Any:
    """Floats are added in float64: one by one in float32, a long sum would drift from the other methods'."""

    def precise(terms: Any) -> Any:
        return tree.map_structure(lambda y: cast(y, "float64") if is_float(y.dtype) else y, terms)

    def terms(x: Any) -> Any:
        return tree.map_structure(reductions.widened, loops.tensors(fn(x)))

    first, rest = terms(tree.map_structure(lambda x: x[0], elems)), tree.map_structure(lambda x: x[1:], elems)
    total = loops.foldl(lambda a, x: tree.map_structure(add, a, precise(terms(x))), rest, precise(first))
    return tree.map_structure(lambda y, like: cast(y, like.dtype), total, first)


def _unrolled(fn: Callable[[Any], Any], elems: Any) -> Any:
    rows = zip(*map(unstack, tree.flatten(elems)), strict=True)
    results = [loops.tensors(fn(tree.pack_sequence_as(elems, row))) for row in rows]
    return tree.map_structure(lambda *ys: stack(ys), *results)


@deferrable
def map_reduce_sum(fn: Callable[[Any], Any], elems: Any, method: str = "fold") -> Any:
    """The sum of `fn(x)` for each `x` along axis 0 of `elems`. Both may be nested.

    Args:
        method: "fold" keeps only the running total, "map" stacks the terms, "vmap" computes them all at once,
            and "unstack" traces `fn` for each. The result is the same.

    >>> int(map_reduce_sum(lambda x: x * x, [1, 2, 3]))
    14
    """
    who, elems = "map_reduce_sum", loops.sequences(elems)
    stackers: dict[str, Callable[..., Any]] = {"map": loops.map, "vmap": loops.vectorized_map, "unstack": _unrolled}
    require(method in ("fold", *stackers), who, "method", method, "'fold', 'map', 'vmap' or 'unstack'")
    require(assume_nonnegative(loops.steps_of(who, elems) - 1), who, "elems", "no elements", "at least one")
    if method == "fold":
        return _streamed(fn, elems)
    return tree.map_structure(lambda terms: reductions.sum(terms, 0), stackers[method](fn, elems))
