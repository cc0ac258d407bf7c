"""The ways to ask for a gradient: a tape, `grad`, and rules of the user's own."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

from lamella.core import primitives as p
from lamella.core import tree
from lamella.core.convert import as_tensor
from lamella.core.dims import same_shape
from lamella.core.dtypes import is_float
from lamella.core.errors import DTypeError, ShapeError, Untraceable, require
from lamella.core.graph.backward import backward, filled
from lamella.core.state import current, using
from lamella.core.tensor import Grads, Tensor, clock
from lamella.core.variable import Variable


def _owner(node: Tensor) -> Tensor | Variable:
    return node.op.variable if isinstance(node.op, p.Read) else node


class GradientTape:
    """Records what is computed inside `with`, eagerly or in a trace, to differentiate it afterwards.

    Every tape is persistent and sees every tensor and variable, so `watch` has nothing left to do.

    >>> w = Variable(3.0)
    >>> with GradientTape() as tape:
    ...     loss = w * w
    >>> float(tape.gradient(loss, w))
    6.0
    """

    def __init__(self, persistent: bool = False) -> None:
        self._spans: list[list[float]] = []

    def __enter__(self) -> Self:
        current.tapes += 1
        self._spans.append([next(clock), math.inf])
        return self

    def __exit__(self, *_: object) -> None:
        current.tapes -= 1
        self._spans[-1][1] = next(clock)

    def watch(self, tensors: Any) -> None:
        """Checks that gradients can be taken for these."""
        for x in tree.flatten(tensors):
            if not isinstance(x, Tensor | Variable):
                raise TypeError(
                    f"GradientTape got a {type(x).__name__}, but expected a tensor or a variable.\n"
                    "Call `ops.convert_to_tensor` on it before it is used."
                )

    def gradient(self, target: Any, sources: Any, output_gradients: Any = None) -> Any:
        """The gradient of the sum of `target`, shaped like `sources`, with None for one it does not depend on."""
        self.watch(sources)
        results = [as_tensor(y) for y in tree.flatten(target)]
        seeds = [filled(1, y) for y in results] if output_gradients is None else tree.flatten(output_gradients)
        pairs = [(y, p.Broadcast(y.shape)(as_tensor(dy, y.dtype))) for y, dy in zip(results, seeds, strict=True)]
        wanted = set(tree.flatten(sources))
        if current.trace and (assigned := {x for x in wanted & current.trace.carried if not x.trainable}):
            raise Untraceable(f"it takes a gradient for {assigned.pop().path!r}, which a loop assigns")
        found = backward(
            [(y, dy) for y, dy in pairs if is_float(y.dtype)],
            lambda node: node in wanted or (_owner(node) in wanted and self._recorded(node)),
            self._recorded,
        )
        totals: dict[Tensor | Variable, Tensor] = {}
        for node, gradient in found.items():
            for source in {node, _owner(node)}:
                totals[source] = totals[source] + gradient if source in totals else gradient
        return tree.map_structure(totals.get, sources)

    def _recorded(self, node: Tensor) -> bool:
        return any(start < node.born < stop for start, stop in self._spans)


def recorded(who: str, function: Callable[..., Any], argnums: int | Sequence[int], args: Any, kwargs: Any) -> Any:
    """Calls the function under a tape. Gives the tape, the result, and the arguments to differentiate for."""
    positions, arguments = [argnums] if isinstance(argnums, int) else list(argnums), list(args)
    require(all(-len(args) <= i < len(args) for i in positions), who, "argnums", argnums, f"less than {len(args)}")

    def source(x: Any) -> Any:
        x = x if isinstance(x, Variable) else p.Alias()(as_tensor(x))
        if not is_float(x.dtype):
            raise DTypeError(
                f"{who} got an argument of dtype {x.dtype}, but expected floats.\nWrite 2.0 for 2, or cast."
            )
        return x

    with GradientTape() as tape:
        for position in positions:
            arguments[position] = tree.map_structure(source, args[position])
        result = function(*arguments, **kwargs)
    return tape, result, arguments[argnums] if isinstance(argnums, int) else tuple(arguments[i] for i in positions)


def gradient_or_zeros(tape: GradientTape, y: Tensor, sources: Any, upstream: Tensor | None = None) -> Any:
    found = tape.gradient(y, sources, upstream)
    return tree.map_structure(lambda x, dx: filled(0, x) if dx is None else dx, sources, found)


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `grad`, but the new function returns `(value, gradient)`."""

    @functools.wraps(function)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        tape, result, sources = recorded("grad", function, argnums, args, kwargs)
        with tape:
            value = as_tensor(result[0] if has_aux else result)
        if value.shape != ():
            raise ShapeError(f"grad got a result of shape {value.shape}, but expected a scalar.\nSum or average it.")
        return result, gradient_or_zeros(tape, value, sources)

    return differentiated


def grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The function that gives the gradient of a scalar `function`.

    Args:
        argnums: The argument, or arguments, to differentiate for. Each may be nested.
        has_aux: `function` returns `(value, extra)`, and the new one `(gradient, extra)`.

    >>> float(grad(grad(lambda x: x * x * x))(2.0))
    12.0
    """
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        result, gradients = both(*args, **kwargs)
        return (gradients, result[1]) if has_aux else gradients

    return differentiated


def custom_gradient(function: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Tensor]:
    """Decorates a function that returns `(y, rule)`, so that `rule` gives its gradient.

    The rule is `rule(upstream)` or `rule(*args, upstream=None)`, and returns one gradient for each
    argument. If it takes `variables`, it gets the trainable variables that the function read, and
    returns `(argument gradients, variable gradients)`.
    """

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Tensor:
        inputs = [as_tensor(x) for x in args]
        start = next(clock)
        with using(tapes=current.tapes + 1):
            result, rule = function(*inputs, **kwargs)
            y = as_tensor(result)
        inside = tree.topological([y], lambda node: node.inputs if node.born > start else ())
        owners = dict.fromkeys(_owner(node) for node in inside if node.born > start)
        variables = [owner for owner in owners if isinstance(owner, Variable) and owner.trainable]
        parameters = inspect.signature(rule).parameters
        if variables and "variables" not in parameters:
            raise TypeError(
                f"{function.__name__} reads the trainable variable {variables[0].path!r}, so its gradient rule "
                "must take `variables` and return (argument gradients, variable gradients)."
            )
        sources = inputs + [variable.value for variable in variables]

        def apply_rule(upstream: dict[int, Tensor]) -> Grads:
            dy = upstream[0]
            extra = {"variables": variables} if "variables" in parameters else {}
            by_name = "upstream" in parameters and len(parameters) > 1 + len(extra)
            given = rule(*inputs, upstream=dy, **extra) if by_name else rule(dy, **extra)
            parts = given if extra else [given]
            flat = [dx for part in parts for dx in (part if isinstance(part, list | tuple) else [part])]
            return checked_gradients(function.__name__, flat, sources)

        return p.with_gradient(apply_rule, [y], sources)[0]

    return wrapped


def checked_gradients(name: str, given: list[Any], sources: list[Tensor]) -> Grads:
    if len(given) != len(sources):
        raise ValueError(f"The gradient rule of {name} gave {len(given)} gradients, but expected {len(sources)}.")
    gradients = [None if dx is None else as_tensor(dx, x.dtype) for dx, x in zip(given, sources, strict=True)]
    for dx, x in zip(gradients, sources, strict=True):
        if dx is not None and not same_shape(dx.shape, x.shape):
            raise ShapeError(f"The gradient rule of {name} gave shape {dx.shape}, but expected {x.shape}.")
    return gradients
