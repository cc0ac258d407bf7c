"""What surrounds a layer's `call`: the training flag, masks, and the losses added on the way."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import optree

from lamella.core import ops, tree
from lamella.core.convert import as_tensor, with_mask
from lamella.core.device import is_array
from lamella.core.dims import same_shape, static
from lamella.core.dtypes import HALVES, is_float
from lamella.core.errors import ShapeError
from lamella.core.graph.symbolic import KerasTensor
from lamella.core.precision import recast
from lamella.core.sparse import is_scipy_sparse
from lamella.core.state import current
from lamella.core.tensor import Tensor
from lamella.core.variable import reading


@dataclass
class Statistics:
    """What layers worked out from a whole batch, kept so that its rows can be run again one by one."""

    kept: dict[Any, list[Any]] = field(default_factory=dict)
    replaying: bool = False

    def keep(self, layer: Any, values: Any) -> None:
        if not (current.trace and current.trace.in_loop):  # a traced step's values do not outlive it
            self.kept.setdefault(layer, []).append(values)

    def replayed(self) -> Statistics:
        return Statistics({layer: values[::-1] for layer, values in self.kept.items()}, replaying=True)

    def recall(self, layer: Any) -> Any:
        """What the layer kept at this one of its calls, or None."""
        return self.kept[layer].pop() if self.kept.get(layer) else None


class Scope(threading.local):
    """The layer calls in progress on this thread."""

    depth = 0
    training: Any = None
    statistics: Statistics | None = None

    def __init__(self) -> None:
        self._eager_losses: WeakKeyDictionary[Any, list[Tensor]] = WeakKeyDictionary()

    @property
    def losses(self) -> MutableMapping[Any, list[Tensor]]:
        """What each layer passed to `add_loss`. A trace has its own, which goes away with it."""
        return current.trace.terms if current.trace else self._eager_losses

    @contextmanager
    def keeping(self, statistics: Statistics) -> Iterator[Statistics]:
        before, self.statistics = self.statistics, statistics
        try:
            yield statistics
        finally:
            self.statistics = before

    @contextmanager
    def entering(self, training: Any, half: str | None) -> Iterator[None]:
        before = self.training, reading.dtype
        self.depth, self.training, reading.dtype = self.depth + 1, training, half
        try:
            yield
        finally:
            self.depth, (self.training, reading.dtype) = self.depth - 1, before


scope = Scope()


@lru_cache(1024)
def parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """A method's parameters after `self`."""
    return dict(list(inspect.signature(function).parameters.items())[1:])


def by_name(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments given to a method, under their parameters' names."""
    names = [name for name, p in parameters(call).items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    return dict(zip(names, args, strict=False)) | kwargs


def completed(
    call: Callable[..., Any], named: dict[str, Any], kwargs: dict[str, Any], training: Any, mask: Any
) -> dict[str, Any]:
    """The keyword arguments, with the training flag and the masks if `call` names them, and without if not."""
    accepted, kwargs = parameters(call), dict(kwargs)
    if training is None and "training" in accepted and accepted["training"].default is inspect.Parameter.empty:
        training = False
    implied = {f"{name}_mask": masks_of(value) for name, value in named.items() if f"{name}_mask" in accepted}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    for name, value in (implied | {"training": training, "mask": mask}).items():
        by_position = name in named and name not in kwargs
        if name not in accepted and not takes_any:
            kwargs.pop(name, None)
        elif name in accepted and value is not None and not by_position and kwargs.get(name) is None:
            kwargs[name] = value
    return kwargs


def as_tensors(value: Any, float_type: str | None) -> Any:
    """Each array in a structure as a tensor, with floats in `float_type`. Masks stay on."""

    def convert(x: Any) -> Any:
        if not (isinstance(x, Tensor) or is_array(x) or is_scipy_sparse(x) or (hasattr(x, "__array__") and np.ndim(x))):
            return x
        tensor = as_tensor(x)
        if float_type and is_float(tensor.dtype) and (float_type in HALVES or tensor.dtype in HALVES):
            return recast(tensor, float_type)
        cast = as_tensor(tensor, float_type) if float_type and is_float(tensor.dtype) else tensor
        return with_mask(cast, tensor._keras_mask)

    return tree.map_structure(convert, value)


def shapes_of(value: Any) -> Any:
    return tree.map_structure(lambda x: static(x.shape) if hasattr(x, "shape") else None, value)


def symbolic_inputs(shapes: Any, dtype: str) -> Any:
    """Symbolic tensors for a shape, or for a list or a dict of shapes."""
    if isinstance(shapes, dict):
        return {key: symbolic_inputs(shape, dtype) for key, shape in shapes.items()}
    if shapes and isinstance(shapes[0], list | tuple | dict):
        return [symbolic_inputs(shape, dtype) for shape in shapes]
    return KerasTensor(shapes, dtype)


def masks_of(value: Any) -> Any:
    """The masks of a structure of tensors, or None if it has none."""
    if isinstance(value, Tensor):
        return value._keras_mask
    masks = tree.map_structure(lambda x: getattr(x, "_keras_mask", None), value)
    return masks if tree.flatten(masks) else None


def with_masks(value: Any, masks: Any) -> Any:
    """The structure with each of `masks`, in order, on its tensor."""
    if masks is None and isinstance(value, Tensor):
        return value
    leaves = tree.flatten(value)
    given = optree.tree_leaves(masks, none_is_leaf=True)
    attached = [x if mask is None else with_mask(x, mask) for x, mask in zip(leaves, given, strict=False)]
    return tree.pack_sequence_as(value, attached + leaves[len(attached) :])


def step_mask(who: object, sequences: Tensor, mask: Any) -> Tensor:
    """The mask as `(batch, time)`. Under one with more axes, a step counts if any part of it does."""
    listed = isinstance(mask, list | tuple) and not tree.is_numbers(mask)  # the first is the sequences'
    keep = as_tensor(mask[0] if listed else mask, "bool")
    if not same_shape(keep.shape[:2], sequences.shape[:2]):
        raise ShapeError(
            f"{who} got a mask of shape {static(keep.shape)}, but expected {static(sequences.shape[:2])}.\n"
            "Pass one boolean for each step of each sequence."
        )
    return ops.any(keep, tuple(range(2, keep.ndim))) if keep.ndim > 2 else keep


def listed_inputs(who: object, inputs: Any, least: int, most: int | None = None) -> list[Tensor]:
    """The tensors of a layer that takes a list of them."""
    if not (isinstance(inputs, list | tuple) and least <= len(inputs) <= (most or len(inputs))):
        count = f"at least {least}" if most is None else " or ".join(map(str, range(least, most + 1)))
        raise ShapeError(
            f"{who} got an input of shape {shapes_of(inputs)}, but expected a list of tensors: {count}.\n"
            "Call it as `layer([a, b])`."
        )
    return [as_tensor(x) for x in inputs]
