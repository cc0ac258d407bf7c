"""`vmap` and `jacobian`: a function for one sample, or for one output, made into one for all."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from lamella.core import ops, tree
from lamella.core.compiler.jit import jit
from lamella.core.convert import as_tensor
from lamella.core.errors import require
from lamella.core.graph.autodiff import GradientTape, gradient_or_zeros, recorded
from lamella.core.tensor import Tensor

ROWS = 256
"""Of a Jacobian, at a time: each takes the memory of a backward pass."""


def vmap(
    function: Callable[..., Any], in_axes: int | Sequence[int | None] = 0, out_axes: int = 0
) -> Callable[..., Any]:
    """Applies `function` to each slice of its arguments, all at once, and stacks the results.

    It is compiled, unless it is called eagerly under a tape: it is then a loop.

    Args:
        in_axes: The axis to slice, or one for each argument, with None for an argument that is shared.

    >>> vmap(ops.dot, (0, None))(ops.eye(2), ops.array([3.0, 4.0])).numpy()
    array([3., 4.], dtype=float32)
    """

    @functools.wraps(function)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        axes: list[Any] = list(in_axes) if isinstance(in_axes, tuple | list) else [in_axes] * len(args)
        valid = len(axes) == len(args) and {type(axis) for axis in axes} - {type(None)} == {int}
        require(valid, "vmap", "in_axes", in_axes, f"an axis or None for each of {len(args)} arguments, not all None")
        require(isinstance(out_axes, int), "vmap", "out_axes", out_axes, "one axis")
        for x in tree.flatten([ops.sequences(x) for x, axis in zip(args, axes, strict=True) if axis is not None]):
            require(x.ndim, "vmap", "in_axes", in_axes, "None for an argument that is a scalar")
        sliced = {i: _moved(args[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}
        results = ops.vectorized_map(
            lambda one: function(*(one.get(i, x) for i, x in enumerate(args)), **kwargs), sliced
        )
        return _moved(results, 0, out_axes)

    return jit(mapped)


def _moved(structure: Any, source: int, destination: int) -> Any:
    return tree.map_structure(lambda x: ops.moveaxis(x, source, destination), ops.sequences(structure))


def chunked_map(function: Callable[[Any], Any], elements: Any, size: int) -> Any:
    """`vectorized_map`, on at most `size` elements at a time. The function may see the last element again."""
    count = len(tree.flatten(elements)[0])
    if count <= size:
        return ops.vectorized_map(function, elements)
    chunks = -(-count // size)
    rows = ops.reshape(ops.minimum(ops.arange(chunks * -(-count // chunks)), count - 1), (chunks, -1))
    results = ops.map(lambda some: ops.vectorized_map(function, tree.map_structure(lambda x: x[some], elements)), rows)
    return tree.map_structure(lambda x: ops.reshape(x, (ops.size(rows), *x.shape[2:]))[:count], results)


def element_gradient(tape: GradientTape, y: Tensor, sources: Any, position: Tensor) -> Any:
    """Of the element of `y` at a flat position: one row of its Jacobian."""
    return gradient_or_zeros(tape, y, sources, ops.reshape(ops.one_hot(position, ops.size(y), dtype=y.dtype), y.shape))


def jacobian(function: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """The function that gives every derivative of the result, shaped `(*result, *argument)`. It is compiled.

    Arguments may be nested, and may be variables. With several results, each has its own Jacobians.

    >>> jacobian(ops.square)(ops.array([1.0, 2.0])).numpy()
    array([[2., 0.],
           [0., 4.]], dtype=float32)
    """

    @functools.wraps(function)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        tape, results, sources = recorded("jacobian", function, argnums, args, kwargs)
        with tape:
            results = tree.map_structure(as_tensor, results)

        def of(y: Tensor) -> Any:
            rows = chunked_map(functools.partial(element_gradient, tape, y, sources), ops.arange(ops.size(y)), ROWS)
            return tree.map_structure(lambda x: ops.reshape(x, y.shape + x.shape[1:]), rows)

        return tree.map_structure(of, results)

    return jit(differentiated)
