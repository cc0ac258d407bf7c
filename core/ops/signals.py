"""Filters along time, for real or complex signals."""

from lamella.core import primitives as p
from lamella.core.convert import TensorLike, promoted
from lamella.core.dims import same_shape, static
from lamella.core.errors import ShapeError, require_count
from lamella.core.graph.symbolic import deferrable
from lamella.core.ops.creation import arange
from lamella.core.ops.einstein import einsum
from lamella.core.ops.indexing import gather, pad
from lamella.core.tensor import Tensor

__all__ = ["wpe_filter"]


@deferrable
def wpe_filter(y: TensorLike, g: TensorLike, delay: int) -> Tensor:
    """Subtracts predicted reverberation: `out[e, t] = y[e, t] - sum of g[k, d, e] * y[d, t - delay - k]`.

    `y` is `(..., D, T)`, and 0 before it starts. `g` is `(..., taps, D, D)`, and already conjugated.

    >>> wpe_filter([[1, 1, 1, 1]], [[[1]], [[1]]], 1).numpy()
    array([[ 1,  0, -1, -1]], dtype=int32)
    """
    require_count("wpe_filter", "delay", delay, 0)
    signal, taps = promoted(y, g)
    if signal.ndim < 2 or taps.ndim < 3 or not same_shape(taps.shape[-2:], signal.shape[-2:-1] * 2):
        raise ShapeError(
            f"wpe_filter got shapes {static(signal.shape)} and {static(taps.shape)}, but expected (..., D, T) and "
            "(..., taps, D, D).\nPut the channels of `y` before its time."
        )
    p.broadcast_shapes("wpe_filter", signal.shape[:-2], taps.shape[:-3])
    # One zero stands for all that came before the start, so neither the delay nor T decides a shape.
    padded = pad(signal, [(0, 0)] * (signal.ndim - 1) + [(1, 0)])
    sources = p.RELU(arange(signal.shape[-1]) + 1 - delay - arange(taps.shape[-3])[:, None])
    return p.SUBTRACT(*promoted(signal, einsum("...kde,...dkt->...et", taps, gather(padded, sources, signal.ndim - 1))))
