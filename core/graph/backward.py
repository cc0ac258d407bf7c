"""Reverse-mode differentiation. Gradients are made of primitives, so they nest and fuse."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from lamella.core import primitives as p
from lamella.core.dtypes import is_inexact
from lamella.core.ledger import derived_from
from lamella.core.tensor import Op, Tensor
from lamella.core.tree import topological


def filled(value: float, like: Any) -> Tensor:
    return p.Broadcast(like.shape)(Tensor.of(np.array(value, like.dtype)))


def backward(
    seeds: Iterable[tuple[Tensor, Tensor]], is_source: Callable[[Tensor], bool], follows: Callable[[Tensor], bool]
) -> dict[Tensor, Tensor]:
    """The gradient of each source that the seeds reach.

    Args:
        seeds: Pairs of a result and its gradient.
        follows: Whether gradients pass from a tensor on to its inputs.
    """

    def operands(node: Tensor) -> tuple[Tensor, ...]:
        blocked = node.op is None or type(node.op).gradient is Op.gradient or not follows(node)
        return () if blocked else tuple(x for x in node.inputs if is_inexact(x.dtype))

    seeds = list(seeds)
    order = topological((result for result, _ in seeds), operands)
    wanted: set[Tensor] = set()
    for node in order:
        if is_source(node) or any(x in wanted for x in operands(node)):
            wanted.add(node)

    pending: dict[Tensor, Any] = {}
    for result, seed in seeds:
        _accumulate(pending, result, seed)
    found = {}
    for node in reversed(order):
        if node not in pending or node not in wanted:
            continue
        dy = pending.pop(node)
        if is_source(node):
            found[node] = dy
        if node.op and any(x in wanted for x in operands(node)):
            with derived_from(node):
                for x, dx in zip(node.inputs, node.op.gradient(dy, node, *node.inputs), strict=True):
                    if dx is not None and x in wanted and is_inexact(x.dtype):
                        _accumulate(pending, x, dx() if callable(dx) else dx)
    return found


def _accumulate(pending: dict[Any, Any], node: Tensor, gradient: Any) -> None:
    if isinstance(gradient, dict):  # for a primitive with several results, by index
        parts = pending.setdefault(node, {})
        parts |= {index: parts[index] + part if index in parts else part for index, part in gradient.items()}
    else:
        gradient = _unbroadcast(gradient, node)
        pending[node] = pending[node] + gradient if node in pending else gradient


def _unbroadcast(gradient: Tensor, x: Tensor) -> Tensor:
    if gradient.shape == x.shape:
        return gradient
    shape = (1,) * (gradient.ndim - x.ndim) + x.shape
    grown = tuple(axis for axis, size in enumerate(shape) if size != gradient.shape[axis])
    return p.Reshape(x.shape)(p.Reduce(p.ADD, grown)(gradient))
