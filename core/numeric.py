"""Checking gradients against finite differences."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from lamella.core import ops, random, tree
from lamella.core.compiler.jit import jit
from lamella.core.convert import as_tensor
from lamella.core.dtypes import COMPLEX, is_float
from lamella.core.errors import DTypeError, require
from lamella.core.graph.autodiff import GradientTape
from lamella.core.ops.complex import view_as_complex, view_as_real
from lamella.core.sparse import SparseTensor
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable


def check_gradients(
    fn: Callable[..., Any],
    inputs: Sequence[Any],
    variables: Sequence[Variable] = (),
    eps: float = 1e-6,
    atol: float = 1e-6,
    rtol: float = 1e-4,
    compiled: bool = True,
) -> None:
    """Compares the gradients of `fn(*inputs)`, eager and then `compiled`, with central differences in float64.

    The result is first projected onto a fixed random direction. Raises `AssertionError`, naming the
    worst entry. An absent gradient counts as zero. Complex and sparse inputs are checked by their real values.

    >>> check_gradients(ops.tanh, [[0.5, -1.0]])
    """
    require(eps > 0, "check_gradients", "eps", eps, "a positive number")
    for variable in variables:
        if variable.dtype != "float64":
            raise DTypeError(
                f"check_gradients got the {variable.dtype} variable {variable.path!r}, but expected float64.\n"
                "Create it, or its layer, with dtype='float64'."
            )
    arguments = list(map(_movable, inputs))
    sources = {f"input {i}": x for i, (x, _) in enumerate(arguments) if isinstance(x, Variable)}
    sources |= {f"variable {i} ({variable.path})": variable for i, variable in enumerate(variables)}

    def direction(index: int, shape: Any) -> Tensor:
        return random.normal(shape, dtype="float64", seed=index)

    def projection(draw: Callable[..., Tensor] = direction) -> Any:
        results = map(as_tensor, tree.flatten(fn(*(read(x) for x, read in arguments))))
        reals = (ops.cast(view_as_real(y) if y.dtype in COMPLEX else y, "float64") for y in results)
        return sum(ops.sum(y * draw(i, y.shape)) for i, y in enumerate(reals))

    def gradients() -> Any:
        with GradientTape() as tape:
            total = projection()
        return tape.gradient(total, sources)

    value = jit(projection) if compiled else partial(projection, cache(direction))
    differences = {name: _differences(value, source, eps) for name, source in sources.items()}
    for way, function in [("", gradients), ("compiled ", jit(gradients))][: 1 + compiled]:
        worst, message = 0.0, ""
        for name, gradient in function().items():
            numeric = differences[name]
            analytic = np.zeros_like(numeric) if gradient is None else gradient.numpy()
            excess = np.nan_to_num(abs(analytic - numeric) - atol - rtol * abs(numeric), nan=np.inf)
            if (excess > worst).any():
                worst, at = excess.max(), tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
                message = f"The {way}gradient of {name} at {at} is {analytic[at]}, but differences give {numeric[at]}."
        if message:
            raise AssertionError(message)


def _movable(x: Any) -> tuple[Variable | Tensor, Callable[[Any], Tensor]]:
    """An input as a float64 variable, if it has a gradient, and the way to read it back."""
    tensor = as_tensor(x)
    dtype = tensor.dtype
    if isinstance(tensor, SparseTensor):
        return _movable(tensor.values)[0], tensor.with_values
    if dtype in COMPLEX:
        return Variable(view_as_real(as_tensor(x, "complex128")), dtype="float64"), view_as_complex
    return Variable(x, dtype="float64") if is_float(dtype) else tensor, as_tensor


def _differences(function: Callable[[], Any], variable: Variable, eps: float) -> Any:
    start = variable.numpy()
    result = np.zeros_like(start)
    try:
        for index in np.ndindex(start.shape):
            for sign in 1, -1:
                moved = start.copy()
                moved[index] += sign * eps
                variable.assign(moved)
                result[index] += sign * float(function()) / (2 * eps)
    finally:
        variable.assign(start)
    return result
