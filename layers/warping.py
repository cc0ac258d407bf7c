"""Deforming a set of points with radial basis functions."""

from typing import Any

import numpy as np

from lamella.core import ops
from lamella.core.dims import same, static
from lamella.core.errors import ShapeError, require, require_nonnegative
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable
from lamella.layers.calling import shapes_of
from lamella.layers.initializers import Constant
from lamella.layers.layer import Layer


class WarpRBF(Layer):
    """Pushes the points near each keypoint along its vector: `v += p[k] * exp(-gamma * |v - c[k]|²) * u[k]`.

    Maps `[vertices, amounts]` to `(batch, V, D)`. The vertices are `(batch, V, D)`, or `(V, D)` for the whole
    batch; the amounts are `(batch, K)` or `(batch, K, 1)`. The K warps run in order, each on the moved points.

    Args:
        num_warps: K, needed only if neither array is given.
        keypoints: `c`, of shape `(K, D)`. Fixed if given, and otherwise learned.
        warp_vectors: `u`, likewise.
        gamma: The greater, the more local each warp.
        return_strengths: Also give `0.5 - exp(-2.5 * |moved - v|²)`, of shape `(batch, V, 1)`.

    >>> WarpRBF(keypoints=[[0, 0]], warp_vectors=[[1, 0]])([ops.zeros((1, 2)), ops.array([[0.5]])]).numpy()
    array([[[0.5, 0. ]]], dtype=float32)
    """

    num_warps: int | None = None
    keypoints: Any = None
    warp_vectors: Any = None
    gamma: float = 1.5
    return_strengths: bool = False

    _precise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._dimensions = None
        for name in "keypoints", "warp_vectors":
            if getattr(self, name) is not None:
                self._fix(name, np.asarray(getattr(self, name), "float64"))
        valid = isinstance(self.num_warps, int | np.integer) and self.num_warps > 0
        require(valid, self, "num_warps", self.num_warps, "a positive integer, or `keypoints` or `warp_vectors`")
        require_nonnegative(self, "gamma")

    def _fix(self, name: str, array: Any) -> None:
        warps, dimensions = self.num_warps, self._dimensions
        if array.ndim != 2 or warps not in (None, len(array)) or dimensions not in (None, array.shape[1]):
            raise ShapeError(
                f"{self} got {name} of shape {array.shape}, but expected ({warps or 'K'}, {dimensions or 'D'}).\n"
                "Give `keypoints` and `warp_vectors` one row for each of `num_warps`, and equally many columns."
            )
        self.num_warps, self._dimensions = array.shape
        setattr(self, name, array.tolist())  # plain data, for the config

    def build(self, input_shape: Any) -> None:
        self._dimensions = self._checked(input_shape)
        self.centers = self._table("keypoints", self.keypoints)
        self.vectors = self._table("warp_vectors", self.warp_vectors)

    def _table(self, name: str, given: Any) -> Variable:
        start = "uniform" if given is None else Constant(np.array(given))
        shape: Any = self.num_warps, self._dimensions
        return self.add_weight(shape, start, trainable=given is None, name=name)

    def _checked(self, shapes: Any) -> Any:
        """D, if the shapes are those of vertices and amounts."""
        match shapes:
            case [[_, size] | [_, _, size], [_, warps] | [_, warps, 1]]:
                if size and self._dimensions in (None, size) and warps in (None, self.num_warps):
                    return size
        size = self._dimensions or "D"
        raise ShapeError(
            f"{self} got inputs of shapes {shapes}, but expected vertices of (V, {size}) or (batch, V, {size}), and "
            f"amounts of (batch, {self.num_warps}).\nCall it on the list `[vertices, amounts]`."
        )

    def call(self, inputs: Any) -> Any:
        self._checked(shapes_of(inputs))
        vertices, amounts = (ops.cast(x, self.dtype) for x in inputs)
        batch, warps = amounts.shape[:2]
        if not (same(warps, self.centers.shape[0]) and (vertices.ndim == 2 or same(vertices.shape[0], batch))):
            raise ShapeError(
                f"{self} got amounts of shape {static(amounts.shape)} for vertices of {static(vertices.shape)}, but "
                f"expected {self.num_warps} for each example.\nTo share the vertices, drop their batch axis."
            )

        def warp(points: Tensor, step: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, None]:
            amount, center, vector = step
            return points + amount * ops.exp(-self.gamma * _squared_length(points - center)) * vector, None

        start = ops.broadcast_to(vertices, (batch, *vertices.shape[-2:]))
        by_warp = ops.swapaxes(ops.reshape(amounts, (batch, warps, 1, 1)), 0, 1)
        moved, _ = ops.scan(warp, start, (by_warp, self.centers, self.vectors))
        return (moved, 0.5 - ops.exp(-2.5 * _squared_length(moved - start))) if self.return_strengths else moved

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        vertices, amounts = inputs
        if (mask := previous_mask and previous_mask[0]) is not None:
            mask = ops.broadcast_to(mask, (amounts.shape[0], vertices.shape[-2]))
        return (mask, mask) if self.return_strengths else mask


def _squared_length(x: Tensor) -> Tensor:
    # Not a norm, squared: its gradient is NaN for a point that lies on a keypoint.
    return ops.sum(x * x, -1, keepdims=True)
