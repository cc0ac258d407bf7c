"""Generating tokens from a model, one at a time."""

from collections.abc import Callable
from typing import Any

from lamella.core import ops
from lamella.core import primitives as p
from lamella.core.convert import TensorLike, as_tensor
from lamella.core.dims import same_shape
from lamella.core.errors import NonFiniteError, ShapeError, require, require_count
from lamella.core.graph.symbolic import deferrable
from lamella.core.tensor import Tensor


@deferrable
def _as_prefix(prefix: TensorLike) -> Tensor:
    tokens = as_tensor(prefix)
    require(tokens.ndim == 2, "greedy_decode", "prefix.shape", tokens.shape, "(batch, length)")
    # An empty array is of floats unless it is told otherwise.
    return ops.as_indices(ops.cast(tokens, "int32") if tokens.shape[1] == 0 else tokens, "greedy_decode")


@deferrable
def _with_likeliest(tokens: TensorLike, logits: TensorLike, last_position_only: bool) -> Tensor:
    """`tokens` with the argmax of the last position's logits in that position."""
    tokens, scores = as_tensor(tokens), as_tensor(logits)
    leading = tokens.shape[: 1 if last_position_only else 2]
    if not same_shape(scores.shape[:-1], leading):
        raise ShapeError(
            f"greedy_decode got logits of shape {scores.shape}, but expected {leading} and then the vocabulary.\n"
            "Set `last_position_only` if, and only if, `fn` gives (batch, vocabulary)."
        )
    last = scores if last_position_only else scores[:, -1]
    p.check(last == last, last, lambda _: NonFiniteError("greedy_decode got a NaN from `fn`, but expected logits."))
    return ops.concatenate([tokens[:, :-1], ops.argmax(last, -1, keepdims=True)], 1)


def greedy_decode(
    fn: Callable[[Tensor], Any], prefix: TensorLike, steps: int, last_position_only: bool = False
) -> Tensor:
    """Extends `prefix (B, P)` to `(B, P + steps)`. Each step appends a 0, and replaces it by the likeliest token.

    Args:
        fn: From tokens `(B, length)` to logits `(B, length, V)` or, with `last_position_only`, `(B, V)`.

    >>> greedy_decode(lambda tokens: ops.one_hot((tokens[:, -2] + 1) % 5, 5), [[2]], 4, True).numpy().tolist()
    [[2, 3, 4, 0, 1]]
    """
    require_count("greedy_decode", "steps", steps, 0)
    tokens = _as_prefix(prefix)
    for _ in range(steps):
        tokens = ops.pad(tokens, [(0, 0), (0, 1)])
        tokens = _with_likeliest(tokens, fn(tokens), last_position_only)
    return tokens
