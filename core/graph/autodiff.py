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
from lamella.core.dtypes import COMPLEX, is_inexact
from lamella.core.errors import DTypeError, ShapeError, Untraceable, require
from lamella.core.graph.backward import backward, filled
from lamella.core.sparse import SparseTensor, on_values
from lamella.core.state import current, using
from lamella.core.tensor import Grads, Tensor, clock
from lamella.core.variable import Variable


def _owner(node: Tensor) -> Tensor | Variable:
    return node.op.variable if isinstance(node.op, p.Read) else node


def _check_real(*results: Tensor) -> None:
    for y in results:
        if y.dtype in COMPLEX:
            raise DTypeError(
                f"A gradient was asked of a {y.dtype} result, but expected a real one.\n"
                "Take `ops.real`, `ops.abs` or `ops.view_as_real` of it first."
            )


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
        if output_gradients is None:
            _check_real(*results)
        seeds = [filled(1, y) for y in results] if output_gradients is None else tree.flatten(output_gradients)
        pairs = [(y, p.Broadcast(y.shape)(as_tensor(dy, y.dtype))) for y, dy in zip(results, seeds, strict=True)]
        wanted: set[Any] = {x.values if isinstance(x, SparseTensor) else x for x in tree.flatten(sources)}
        if current.trace and (assigned := {x for x in wanted & current.trace.carried if not x.trainable}):
            raise Untraceable(f"it takes a gradient for {assigned.pop().path!r}, which a loop assigns")
        found = backward(
            [(y, dy) for y, dy in pairs if is_inexact(y.dtype)],
            lambda node: node in wanted or (_owner(node) in wanted and self._recorded(node)),
            self._recorded,
        )
        totals: dict[Tensor | Variable, Tensor] = {}
        for node, gradient in found.items():
            for source in {node, _owner(node)}:
                totals[source] = totals[source] + gradient if source in totals else gradient
        return tree.map_structure(lambda x: on_values(totals.get, x), sources)

    def _recorded(self, node: Tensor) -> bool:
        return any(start < node.born < stop for start, stop in self._spans)


def recorded(who: str, function: Callable[..., Any], argnums: int | Sequence[int], args: Any, kwargs: Any) -> Any:
    """Calls the function under a tape. Gives the tape, the result, and the arguments to differentiate for."""
    positions, arguments = [argnums] if isinstance(argnums, int) else list(argnums), list(args)
    require(all(-len(args) <= i < len(args) for i in positions), who, "argnums", argnums, f"less than {len(args)}")

    def source(x: Any) -> Any:
        x = x if isinstance(x, Variable) else on_values(p.Alias(), as_tensor(x))
        if not is_inexact(x.dtype):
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
    _check_real(y)
    found, zeros = tape.gradient(y, sources, upstream), functools.partial(filled, 0)
    return tree.map_structure(lambda x, dx: on_values(zeros, x) if dx is None else dx, sources, found)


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
    argument. If it takes `variables`, it gets the trainable variables that the function read, oldest
    first, and returns `(argument gradients, variable gradients)`. Keyword arguments, and tensors that
    the function closes over, are constants.
    """
    name = getattr(function, "__name__", "a function")

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Tensor:
        inputs = [as_tensor(x) for x in args]
        start = next(clock)
        with using(tapes=current.tapes + 1):
            match function(*inputs, **kwargs):
                case [result, rule] if callable(rule) and (tree.is_numbers(result) or not _are_many(result)):
                    y = as_tensor(result)
                case _:
                    raise ValueError(f"custom_gradient expected {name} to return (one tensor, its gradient rule).")
        variables, parameters = _variables_read(y, inputs, start), inspect.signature(rule).parameters
        if variables and "variables" not in parameters:
            raise TypeError(
                f"{name} reads the trainable variable {variables[0].path!r}, so its gradient rule "
                "must take `variables` and return (argument gradients, variable gradients)."
            )
        sources = inputs + [variable.value for variable in variables]

        def apply_rule(upstream: dict[int, Tensor]) -> Grads:
            extra = {"variables": variables} if "variables" in parameters else {}
            if "upstream" in parameters:
                given = rule(*inputs if next(iter(parameters)) != "upstream" else (), upstream=upstream[0], **extra)
            else:
                given = rule(upstream[0], **extra)
            if not extra:
                return checked_gradients(name, _listed(given), inputs)
            if len(parts := _listed(given)) != 2:
                raise ValueError(
                    f"The gradient rule of {name} gave {len(parts)} values, but expected "
                    "(argument gradients, variable gradients), since it takes `variables`."
                )
            for_inputs = checked_gradients(name, _listed(parts[0]), inputs)
            return [*for_inputs, *checked_gradients(f"{name}'s variables", _listed(parts[1]), sources[len(inputs) :])]

        return p.with_gradient(apply_rule, [y], sources)[0]

    return wrapped


def _are_many(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _listed(value: Any) -> list[Any]:
    return list(value) if _are_many(value) else [value]


def _variables_read(y: Tensor, inputs: list[Tensor], start: int) -> list[Variable]:
    """The trainable ones that `y` came from since `start`, in an order that tracing does not change."""
    inside = tree.topological([y], lambda node: node.inputs if node.born > start else ())
    read = {_owner(node) for node in inside if node.born > start}
    closed_over = set(inside) - set(inputs)
    read |= {variable for variable, value in (current.stand_ins or {}).items() if value in closed_over}
    return sorted((x for x in read if isinstance(x, Variable) and x.trainable), key=lambda x: x._arrival)


def checked_gradients(name: str, given: list[Any], sources: list[Tensor]) -> Grads:
    if len(given) != len(sources):
        raise ValueError(f"The gradient rule of {name} gave {len(given)} gradients, but expected {len(sources)}.")
    gradients = [None if dx is None else as_tensor(dx, x.dtype) for dx, x in zip(given, sources, strict=True)]
    for dx, x in zip(gradients, sources, strict=True):
        if dx is not None and not same_shape(dx.shape, x.shape):
            raise ShapeError(f"The gradient rule of {name} gave shape {dx.shape}, but expected {x.shape}.")
    return gradients
