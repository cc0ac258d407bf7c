"""Checking gradients against finite differences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lamella.core import ops, tree
from lamella.core.convert import as_tensor
from lamella.core.dtypes import is_float
from lamella.core.errors import DTypeError
from lamella.core.graph.autodiff import GradientTape
from lamella.core.variable import Variable


def check_gradients(
    fn: Callable[..., Any],
    inputs: Sequence[Any],
    variables: Sequence[Variable] = (),
    eps: float = 1e-6,
    atol: float = 1e-6,
    rtol: float = 1e-4,
) -> None:
    """Compares the gradients of `fn(*inputs)` with central differences in float64.

    The result is first projected onto a fixed random direction. Raises `AssertionError`, naming the
    worst entry. An absent gradient counts as zero.

    >>> check_gradients(ops.tanh, [[0.5, -1.0]])
    """
    for variable in variables:
        if variable.dtype != "float64":
            raise DTypeError(
                f"check_gradients got the {variable.dtype} variable {variable.path!r}, but expected float64.\n"
                "Create it, or its layer, with dtype='float64'."
            )
    arguments = [Variable(x, dtype="float64") if is_float(as_tensor(x).dtype) else as_tensor(x) for x in inputs]
    sources = {f"input {i}": x for i, x in enumerate(arguments) if isinstance(x, Variable)}
    sources |= {f"variable {i} ({variable.path})": variable for i, variable in enumerate(variables)}

    def projection() -> Any:
        directions = np.random.default_rng(0)
        results = map(as_tensor, tree.flatten(fn(*map(as_tensor, arguments))))
        return sum(ops.sum(ops.cast(y, "float64") * directions.standard_normal(np.shape(y))) for y in results)

    with GradientTape() as tape:
        total = projection()
    for name, gradient in tape.gradient(total, sources).items():
        numeric = _differences(projection, sources[name], eps)
        analytic = np.zeros_like(numeric) if gradient is None else gradient.numpy()
        excess = np.nan_to_num(abs(analytic - numeric) - atol - rtol * abs(numeric), nan=np.inf)
        if (excess > 0).any():
            worst = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
            raise AssertionError(
                f"The gradient of {name} at {worst} is {analytic[worst]}, but differences give {numeric[worst]}."
            )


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
