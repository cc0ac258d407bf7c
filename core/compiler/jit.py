"""`jit`: a compiled function that takes and gives tensors."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from lamella.core import tree
from lamella.core.compiler.function import Function
from lamella.core.convert import as_tensor
from lamella.core.device import is_array
from lamella.core.graph.symbolic import KerasTensor
from lamella.core.state import current
from lamella.core.tensor import Tensor


def jit(function: Callable[..., Any], batched: int = 0) -> Callable[..., Any]:
    """Compiles a function of tensors. It may read and assign variables, and gives what it would eagerly.

    Tensors, arrays and NumPy scalars are its inputs. Any other argument, a Python number too, is a
    constant: each new value compiles again.

    Args:
        batched: How many of the first arguments share axis 0, the batch, along which the work is tiled.

    >>> jit(lambda x: x * x + 1)(np.arange(3, dtype="float32")).numpy()
    array([1., 2., 5.], dtype=float32)
    """

    @functools.wraps(function)
    def traced(*arguments: Any) -> Any:
        *args, kwargs, extras = arguments
        args, kwargs = _with_extras((args, kwargs), extras)
        result = function(*args, **kwargs)
        return result, _extras(result)

    compiled = Function(traced, batched)

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if current.trace or current.tapes or any(isinstance(x, KerasTensor) for x in tree.flatten((args, kwargs))):
            args, kwargs = tree.map_structure(
                lambda x: as_tensor(x) if is_array(x) or isinstance(x, np.generic) else x, (args, kwargs)
            )
            return function(*args, **kwargs)
        stacks = compiled.steps(1, *args, kwargs, _extras((args, kwargs)))
        return _with_extras(*tree.map_structure(lambda stack: Tensor.of(stack[0, ...]), stacks))

    return run


def _extras(structure: Any) -> dict[int, Any]:
    """The masks and logits that tensors carry, by position, so that they cross the boundary too."""
    return {
        position: (x._keras_mask, dict([x._keras_logits] if x._keras_logits else []))
        for position, x in enumerate(tree.flatten(structure))
        if isinstance(x, Tensor) and (x._keras_mask is not None or x._keras_logits)
    }


def _with_extras(structure: Any, extras: dict[int, Any]) -> Any:
    """Its tensors are new, so nobody else sees them change."""
    leaves = tree.flatten(structure)
    for position, (mask, logits) in extras.items():
        leaves[position]._keras_mask, leaves[position]._keras_logits = mask, next(iter(logits.items()), None)
    return structure
