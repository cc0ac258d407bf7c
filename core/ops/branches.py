"""Control flow that depends on values: only the branch that is chosen runs, and only the steps that are needed."""

from collections.abc import Callable
from typing import Any

from lamella.core import primitives as p
from lamella.core import tree
from lamella.core.convert import TensorLike, as_tensor, promoted
from lamella.core.dims import Dim, same_shape, symbol
from lamella.core.errors import NeedsRoom, ShapeError
from lamella.core.graph.looping import FIRST_ROOM, traced_loop
from lamella.core.graph.symbolic import deferrable
from lamella.core.ops.arithmetic import where
from lamella.core.ops.creation import arange
from lamella.core.ops.indexing import gather
from lamella.core.ops.loops import alike, in_parts, scan, tensors
from lamella.core.ops.ragged import flatnonzero
from lamella.core.ops.shapes import concatenate
from lamella.core.sparse import SparseTensor
from lamella.core.state import current
from lamella.core.tensor import Tensor

ENDLESS = 2**62


def _truth(who: str, value: TensorLike) -> Tensor:
    truth = as_tensor(value, "bool")
    if not same_shape(truth.shape, (1,) * truth.ndim):
        raise ShapeError(f"{who} got a condition of shape {truth.shape}, but expected one value.\nUse `ops.where`.")
    return p.Reshape(())(truth)


@deferrable
def cond(pred: TensorLike, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any) -> Any:
    """`true_fn(*operands)` if the scalar `pred` holds, else `false_fn(*operands)`. Both give the same shapes.

    >>> int(cond(9 > 0, lambda x: 2 * x, lambda x: 3 * x + 1, 9))
    18
    """
    chosen, operands, trace = _truth("cond", pred), tensors(operands), current.trace
    if not trace or chosen.array is not None:
        return tensors((true_fn if chosen else false_fn)(*operands))

    def branch(function: Callable[..., Any], guard: Tensor) -> Any:
        structure: Any = None

        def step(*_: None) -> tuple[None, list[Tensor]]:
            nonlocal structure
            leaves, structure = tree.take_apart(tensors(function(*operands)))
            return None, leaves

        stacks = traced_loop(trace, step, None, None, 1, lambda _: guard)[1]
        return structure.unflatten(x[0] for x in stacks)

    yes, no = branch(true_fn, chosen), branch(false_fn, ~chosen)
    a, b = tree.flatten(yes), tree.flatten(no)
    matched = tree.take_apart(yes)[1] == tree.take_apart(no)[1]
    if not (matched and all(same_shape(x.shape, y.shape) for x, y in zip(a, b, strict=True))):
        shapes = [
            tree.map_structure(lambda x: "sparse " * isinstance(x, SparseTensor) + str(x.shape), side)
            for side in (yes, no)
        ]
        raise ShapeError(f"cond got {shapes[0]} from one branch and {shapes[1]} from the other, but expected the same.")
    return tree.pack_sequence_as(yes, (_either(chosen, x, y) for x, y in zip(a, b, strict=True)))


def _either(chosen: Tensor, x: Any, y: Any) -> Tensor:
    if not isinstance(x, SparseTensor):
        return where(chosen, x, y)
    pairs = (x.indices, y.indices), (x.values, y.values)
    if x.values.shape == y.values.shape:
        indices, values = (where(chosen, *pair) for pair in pairs)
    else:  # the number of entries is then a size that the data sets
        kept = flatnonzero((arange(x.values.shape[0] + y.values.shape[0]) < x.values.shape[0]) == chosen)
        indices, values = (gather(concatenate(pair), kept, 0) for pair in pairs)
    return SparseTensor.unchecked(indices, values, x.shape)


@deferrable
def while_loop(
    cond: Callable[..., TensorLike], body: Callable[..., Any], loop_vars: Any, maximum_iterations: TensorLike = None
) -> Any:
    """Runs `loop_vars = body(*loop_vars)` while `cond(*loop_vars)` holds. One variable needs no tuple.

    >>> float(while_loop(lambda x: x < 10, lambda x: 2 * x, 1.5))
    12.0
    """
    several = isinstance(loop_vars, tuple | list)
    first = tensors(loop_vars if several else (loop_vars,))

    def checked(count: Tensor, values: Any) -> tuple[Tensor, Tensor, Any]:
        going = _truth("while_loop", cond(*values))
        return going if maximum_iterations is None else going & (count < maximum_iterations), count, values

    def step(carry: Any, _: None) -> tuple[Any, None]:
        _, count, values = carry
        return checked(count + 1, alike("while_loop", values, body(*values))), None

    carry = checked(as_tensor(0, "int64"), first)
    if trace := current.trace:
        # A gradient needs every step stacked. If there is not room for them all, the run is repeated with more.
        few = isinstance(maximum_iterations, int) and 0 <= maximum_iterations <= FIRST_ROOM
        room = trace.count("room", object()) if current.tapes and not few else None
        length = symbol(room) if room else maximum_iterations if few else ENDLESS
        carry, _ = traced_loop(trace, in_parts(step), carry, None, length, lambda carry: carry[0])
        if room:
            p.check(~carry[0], carry[1], lambda _: NeedsRoom(room))
    else:
        while carry[0]:
            carry, _ = step(carry, None)
    return carry[2] if several else carry[2][0]


@deferrable
def fori_loop(lower: TensorLike, upper: TensorLike, body_fun: Callable[[Any, Any], Any], init_val: Any) -> Any:
    """Runs `value = body_fun(i, value)` for each `i` from `lower` up to, and not including, `upper`.

    >>> int(fori_loop(0, 10, lambda i, total: total + i, 0))
    45
    """
    start, stop = promoted(lower, upper)

    def advance(i: Tensor, value: Any) -> tuple[Tensor, Any]:
        return i + 1, body_fun(i, value)

    if start.array is None or (stop.array is None and not isinstance(upper, Dim)):
        return while_loop(lambda i, _: i < stop, advance, (start, init_val))[1]
    count = upper - int(start) if isinstance(upper, Dim) else max(int(stop) - int(start), 0)
    return scan(lambda carry, _: (advance(*carry), None), (start, init_val), length=count)[0][1]
