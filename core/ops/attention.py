"""Scaled dot-product attention."""

import numpy as np

from lamella.core import primitives as p
from lamella.core.convert import TensorLike, as_tensor, floating
from lamella.core.dims import same, same_shape, static
from lamella.core.errors import ShapeError, require
from lamella.core.graph.symbolic import deferrable
from lamella.core.ops.arithmetic import rsqrt, tanh, where
from lamella.core.ops.creation import arange
from lamella.core.ops.einstein import einsum
from lamella.core.ops.indexing import repeat
from lamella.core.ops.nn import softmax
from lamella.core.precision import full_precision
from lamella.core.tensor import Tensor


@deferrable
def dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    bias: TensorLike = None,
    mask: TensorLike = None,
    scale: TensorLike = None,
    is_causal: bool = False,
    flash_attention: bool | None = None,
    attn_logits_soft_cap: float | None = None,
) -> Tensor:
    """`softmax(query @ key * scale + bias) @ value`, on tensors of shape `(batch, steps, heads, width)`.

    Keys and values may have fewer heads, each shared by a group of the query's. `bias` and `mask` broadcast to
    `(batch, heads, query steps, key steps)`. A query that may see no key gives zeros.
    """
    require(not flash_attention, "dot_product_attention", "flash_attention", flash_attention, "None or False")
    q, k, v = floating(query, key, value)
    if not (q.ndim == k.ndim == v.ndim == 4 and same_shape(k.shape[:3], v.shape[:3])) or not (
        same_shape(q.shape[::3], k.shape[::3]) and same(q.shape[2] % k.shape[2], 0)
    ):
        raise ShapeError(
            f"dot_product_attention got shapes {static(q.shape)}, {static(k.shape)} and {static(v.shape)}, but "
            "expected (B, T, N, H), (B, S, K, H) and (B, S, K, any), where K divides N."
        )
    k, v = (x if x.shape[2] == q.shape[2] else repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    q = full_precision(q)  # 16 bits may hold neither the unscaled scores, nor a bias such as -1e9
    factor = rsqrt(as_tensor(q.shape[3], q.dtype)) if scale is None else as_tensor(scale, q.dtype)
    scores = einsum("btnh,bsnh->bnts", q, k) * factor
    if bias is not None:
        scores += p.Broadcast(scores.shape)(as_tensor(bias, q.dtype))
    if attn_logits_soft_cap is not None:
        scores = attn_logits_soft_cap * tanh(scores / attn_logits_soft_cap)
    seen = None if mask is None else p.Broadcast(scores.shape)(as_tensor(mask, "bool"))
    if is_causal:
        earlier = arange(k.shape[1]) <= arange(q.shape[1])[:, None]
        seen = earlier if seen is None else seen & earlier
    weights = softmax(scores) if seen is None else p.only(seen, softmax(where(seen, scores, np.finfo(q.dtype).min / 2)))
    return einsum("bnts,bsnh->btnh", p.cast(weights, v.dtype), v)
