"""Loops over the first axis of tensors. Their bodies are traced once, so compile time does not grow with length."""

from collections.abc import Callable
from typing import Any

from lamella.core import primitives as p
from lamella.core import tree
from lamella.core.convert import as_tensor
from lamella.core.dims import Size, assume_nonnegative, same, same_shape
from lamella.core.dtypes import is_inexact, promote
from lamella.core.errors import CarryError, ShapeError, require
from lamella.core.graph.autodiff import checked_gradients
from lamella.core.graph.backward import filled
from lamella.core.graph.graph import placeholder
from lamella.core.graph.looping import Step, slice_of, traced_loop
from lamella.core.graph.symbolic import deferrable
from lamella.core.graph.trace import Trace
from lamella.core.ops.creation import zeros
from lamella.core.ops.shapes import as_size, stack, unstack
from lamella.core.sparse import SparseTensor, densified
from lamella.core.state import current, using
from lamella.core.tensor import Grads, Tensor


def tensors(structure: Any) -> Any:
    return tree.map_structure(as_tensor, structure)


def sequences(xs: Any) -> Any:
    """Each leaf as a tensor, where a plain list of numbers is one leaf."""
    return tree.map_structure(as_tensor, xs, is_leaf=lambda x: isinstance(x, list) and tree.is_numbers(x))


def alike(who: str, before: Any, after: Any) -> Any:
    """`after` as tensors in the structure of `before`, whose keys and shapes it must have. Types may only widen."""

    def fits(a: Tensor, b: Tensor) -> bool:
        if isinstance(a, SparseTensor) and not (isinstance(b, SparseTensor) and fits(a.values, b.values)):
            return False
        return promote(a.dtype, b.dtype) == b.dtype and same_shape(a.shape, b.shape)

    def text(x: Tensor) -> str:
        entries = f" with {x.values.shape[0]} entries" if isinstance(x, SparseTensor) else ""
        return f"{x.dtype}{list(x.shape)}{entries}"

    def keys(structure: Any) -> list[str]:
        return [key for path in tree.with_paths(structure) for key in path if isinstance(key, str)]

    old, new = tree.flatten(before), tree.flatten(tensors(after))
    if (
        len(old) != len(new)
        or keys(before) != keys(after)
        or not all(fits(*pair) for pair in zip(old, new, strict=True))
    ):
        given, wanted = (tree.map_structure(text, tensors(x)) for x in (after, before))
        raise CarryError(
            f"{who} got a carry of {given} from a step, but expected {wanted}.\n"
            "Start with the shapes and dtypes that a step returns."
        )
    return tree.pack_sequence_as(
        before, [b if isinstance(a, SparseTensor) else densified(b) for a, b in zip(old, new, strict=True)]
    )


def in_parts(step: Step) -> Step:
    """The step with its carry taken apart, as a traced loop holds it."""

    def stepped(before: Any, x: Any) -> tuple[Any, Any]:
        after, y = step(before, x)
        return tree.take_apart(after)[0], y

    return stepped


def steps_of(who: str, xs: Any, length: Any = None) -> Size:
    lengths: list[Any] = [x.shape[0] if x.shape else None for x in tree.flatten(xs)]
    lengths += [] if length is None else [as_size(length)]
    if not lengths or any(size is None or not same(size, lengths[0]) for size in lengths):
        raise ShapeError(f"{who} got the lengths {lengths}, but expected one length, along axis 0 of every sequence.")
    require(assume_nonnegative(lengths[0]), who, "length", lengths[0], "at least 0")
    return as_size(lengths[0])


def _pair(who: str, result: Any) -> Any:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ShapeError(
            f"{who} got a {type(result).__name__} from a step, but expected a pair: the carry, and more or None."
        )
    return result


def _scan(who: str, f: Step, init: Any, xs: Any, length: Any = None, **options: bool) -> tuple[Any, Any]:
    carry, xs = tensors(init), sequences(xs)
    length = steps_of(who, xs, length)

    def step(before: Any, x: Any) -> tuple[Any, Any]:
        after, y = _pair(who, f(before, x))
        return alike(who, before, after), tensors(y)

    # Work that is hoisted out of a loop with no steps would give a gradient of 0 times its slope, which may be NaN.
    if current.trace and (not current.tapes or assume_nonnegative(length - 1)):
        return traced_loop(current.trace, in_parts(step), carry, xs, length, None, **options)
    if length == 0:
        with using(trace=Trace()):
            _, y = step(tree.map_structure(placeholder, carry), tree.map_structure(slice_of, xs))
        return carry, tree.map_structure(lambda x: zeros((0, *x.shape), x.dtype), y)
    ys, slices = [None] * length, _unstacked(xs, length)
    for index in range(length)[:: -1 if options.get("reverse") else 1]:
        carry, ys[index] = step(carry, slices[index])
    return carry, tree.map_structure(lambda *steps: stack(steps), *ys)


def _unstacked(xs: Any, length: int) -> list[Any]:
    columns = [unstack(x) for x in tree.flatten(xs)]
    return [tree.pack_sequence_as(xs, [column[index] for column in columns]) for index in range(length)]


@deferrable
def scan(
    f: Step, init: Any, xs: Any = None, length: Any = None, reverse: bool = False, unroll: int = 1
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` for each `x` along axis 0 of `xs`; gives the last carry and the stacked `y`.

    Everything may be nested. `unroll` is a hint, and changes nothing.

    >>> scan(lambda total, x: (total + x, total + x), 0, [1, 2, 3])[1].numpy()
    array([1, 3, 6], dtype=int32)
    """
    return _scan("scan", f, init, xs, length, reverse=bool(reverse))


@deferrable
def map(f: Callable[[Any], Any], xs: Any) -> Any:
    """`f` of each element along axis 0 of `xs`, stacked."""
    return _scan("map", lambda _, x: (None, f(x)), None, xs)[1]


@deferrable
def vectorized_map(function: Callable[[Any], Any], elements: Any) -> Any:
    """What `map` gives. Compiled, it is one computation on all the elements at once."""
    return _scan("vectorized_map", lambda _, x: (None, function(x)), None, elements, vectorize=True)[1]


def _fold(who: str, fn: Callable[[Any, Any], Any], elems: Any, initializer: Any, reverse: bool) -> Any:
    """Steps that change the accumulator's shape or type are taken before the loop."""
    rest, total = sequences(elems), tensors(initializer)
    length, end, others = steps_of(who, rest), -reverse, slice(None, -1) if reverse else slice(1, None)
    taken = 0
    if initializer is None:
        require(assume_nonnegative(length - 1), who, "elems", "no elements", "at least one, or an initializer")
        total, taken = tree.map_structure(lambda x: x[end], rest), 1
        rest = tree.map_structure(lambda x: x[others], rest)
    if not current.trace:
        for x in _unstacked(rest, int(length) - taken)[:: -1 if reverse else 1]:
            total = tensors(fn(total, x))
        return total
    while length != taken:
        try:
            return _scan(who, lambda a, x: (fn(a, x), None), total, rest, reverse=reverse)[0]
        except CarryError:
            if taken > 2:  # it may never settle, so the length must be known
                length = int(length)
        total, taken = tensors(fn(total, tree.map_structure(lambda x: x[end], rest))), taken + 1
        rest = tree.map_structure(lambda x: x[others], rest)
    return total


@deferrable
def foldl(fn: Callable[[Any, Any], Any], elems: Any, initializer: Any = None) -> Any:
    """Runs `a = fn(a, x)` for each `x` along axis 0 of `elems`, from `initializer` or else from the first `x`.

    >>> int(foldl(lambda a, x: 2 * (a + x), [1, 2, 3, 4, 5, 6]))
    208
    """
    return _fold("foldl", fn, elems, initializer, reverse=False)


@deferrable
def foldr(fn: Callable[[Any, Any], Any], elems: Any, initializer: Any = None) -> Any:
    """`foldl`, from the last element to the first."""
    return _fold("foldr", fn, elems, initializer, reverse=True)


@deferrable
def recurrent(
    cell_fn: Callable[..., tuple[Any, Any]],
    theta: Any,
    state0: Any,
    inputs: Any,
    cell_grad: Callable[..., tuple[Any, Any, Any]] | None = None,
) -> tuple[Any, Any]:
    """Runs `state, extras = cell_fn(theta, state, x)` along axis 0 of `inputs`; gives (all states, the last).

    Compiled, its gradient keeps only the states, and repeats each step with the same random draws.

    Args:
        cell_grad: Replaces the repeat. From `(theta, state, x, extras, d_next_state)` it gives the
            gradients of `(theta, state, x)`.

    >>> recurrent(lambda theta, s, x: (theta * s + x, None), 0.5, 0.0, [1.0, 2.0, 3.0])[0].numpy()
    array([1.  , 2.5 , 4.25], dtype=float32)
    """
    theta = tensors(theta)

    def step(state: Any, x: Any) -> tuple[Any, Any]:
        after, extras = _pair("recurrent", cell_fn(theta, state, x))
        after = alike("recurrent", state, after)
        after = _with_rule(cell_grad, (theta, state, x), tensors(extras), after) if cell_grad else after
        return after, after

    last, states = _scan("recurrent", step, state0, inputs, recompute=True)
    return states, last


def _with_rule(cell_grad: Callable[..., Any], arguments: tuple[Any, ...], extras: Any, state: Any) -> Any:
    sources, results, extras = tree.flatten(arguments), tree.flatten(state), tree.map_structure(p.Saved(), extras)

    def rule(dy: dict[int, Tensor]) -> Grads:
        upstream = tree.pack_sequence_as(state, [dy.get(i, filled(0, y)) for i, y in enumerate(results)])
        given = tree.leaves_like(arguments, tuple(cell_grad(*arguments, extras, upstream)))
        floats = [dx if is_inexact(x.dtype) else None for dx, x in zip(given, sources, strict=True)]
        return [*checked_gradients("recurrent", floats, sources), *[None] * len(tree.flatten(extras))]

    return tree.pack_sequence_as(state, p.with_gradient(rule, results, sources + tree.flatten(extras)))
