"""`vmap` and `jacobian`: a function for one sample, or for one output, made into one for all."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from lamella.core import ops, tree
from lamella.core.compiler.jit import jit
from lamella.core.convert import as_tensor
from lamella.core.errors import require
from lamella.core.graph.autodiff import GradientTape, as_source
from lamella.core.graph.backward import filled
from lamella.core.tensor import Tensor


def vmap(
    function: Callable[..., Any], in_axes: int | Sequence[int | None] = 0, out_axes: int = 0
) -> Callable[..., Any]:
    """Applies `function` to each slice of its arguments, all at once, and stacks the results. It is compiled.

    Args:
        in_axes: The axis to slice, or one for each argument, with None for an argument that is shared.

    >>> vmap(ops.dot, (0, None))(ops.eye(2), ops.array([3.0, 4.0])).numpy()
    array([3., 4.], dtype=float32)
    """

    @functools.wraps(function)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        axes = list(in_axes) if isinstance(in_axes, Sequence) else [in_axes] * len(args)
        valid = len(axes) == len(args) and any(axis is not None for axis in axes)
        require(valid, "vmap", "in_axes", in_axes, f"an axis or None for each of {len(args)} arguments, not all None")
        sliced = {i: _moved(args[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}
        results = ops.vectorized_map(
            lambda one: function(*(one.get(i, x) for i, x in enumerate(args)), **kwargs), sliced
        )
        return _moved(results, 0, out_axes)

    return jit(mapped)


def _moved(structure: Any, source: int, destination: int) -> Any:
    return tree.map_structure(lambda x: ops.moveaxis(x, source, destination), ops.sequences(structure))


def tape_jacobian(tape: GradientTape, y: Tensor, sources: Any, rows: Tensor | None = None) -> Any:
    """For each source, the gradients of the elements of `y` at the flat positions `rows`, or of all, stacked."""

    def gradient(position: Tensor) -> Any:
        chosen = ops.reshape(ops.one_hot(position, ops.size(y), dtype=y.dtype), y.shape)
        return tree.map_structure(
            lambda x, dx: filled(0, x) if dx is None else dx, sources, tape.gradient(y, sources, chosen)
        )

    return ops.vectorized_map(gradient, ops.arange(ops.size(y)) if rows is None else rows)


def jacobian(function: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """The function that gives every derivative of the result, shaped `(*result, *argument)`. It is compiled.

    Arguments may be nested, and may be variables. With several results, each has its own Jacobians.

    >>> jacobian(ops.square)(ops.array([1.0, 2.0])).numpy()
    array([[2., 0.],
           [0., 4.]], dtype=float32)
    """
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(function)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        arguments = list(args)
        with GradientTape() as tape:
            for position in positions:
                arguments[position] = tree.map_structure(as_source, args[position])
            results = tree.map_structure(as_tensor, function(*arguments, **kwargs))
        sources = arguments[argnums] if isinstance(argnums, int) else tuple(arguments[i] for i in positions)

        def of(y: Tensor) -> Any:
            return tree.map_structure(
                lambda rows: ops.reshape(rows, y.shape + rows.shape[1:]), tape_jacobian(tape, y, sources)
            )

        return tree.map_structure(of, results)

    return jit(differentiated)
