"""How any cell is used. A cell is an object with a `state_size` and a `call(inputs, states)`."""

from typing import Any

from lamella.core import ops, tree
from lamella.core.convert import as_tensor
from lamella.core.dims import Size, same_shape
from lamella.core.errors import ArgumentError, ShapeError
from lamella.core.holder import contents
from lamella.core.variable import Variable
from lamella.layers.calling import parameters, shapes_of
from lamella.layers.layer import Layer


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def check_cell(who: Layer, cell: Any) -> None:
    # `dir` reads no property, and a size may be known only once the cell is built.
    names = set(dir(cell))
    if isinstance(cell, type) or "return_sequences" in names or not {"call", "state_size"} <= names:
        raise ArgumentError(
            f"{who} got {cell!r} as a cell, but expected an object with a `state_size`, whose `call` takes one step.\n"
            "Pass a cell, such as `LSTMCell(8)` rather than `LSTM(8)`."
        )
    if not isinstance(cell, Layer) and any(
        isinstance(x, Layer | Variable) for x in contents(getattr(cell, "__dict__", {}))
    ):
        raise ArgumentError(f"{who} got {cell!r} as a cell, whose weights it would never train.\nSubclass `Layer`.")


def build_cell(cell: Any, input_shape: Any) -> None:
    if isinstance(cell, Layer) and not cell.built:
        cell.build(input_shape)


def output_size_of(cell: Any) -> Any:
    return getattr(cell, "output_size", None) or tree.flatten(cell.state_size)[0]


def initial_state_of(cell: Any, batch_size: Size) -> list[Any]:
    """The cell's own choice, or zeros: a list with an entry for each entry of `state_size`."""
    if hasattr(cell, "get_initial_state"):
        return listed(cell.get_initial_state(batch_size=batch_size))
    dtype = getattr(cell, "compute_dtype", getattr(cell, "dtype", None))
    return listed(tree.map_structure(lambda size: ops.zeros((batch_size, size), dtype), cell.state_size))


def nested_state_of(cell: Any, batch_size: Size) -> Any:
    """The initial state as an entry in that of an outer cell, and so shaped like `state_size`."""
    state = initial_state_of(cell, batch_size)
    return state[0] if len(state) == 1 and hasattr(cell.state_size, "__index__") else state


def fitted_state(who: Layer, given: Any, like: list[Any], exact: bool = False) -> Any:
    """A user's state in the structure and types of `like`. Unless `exact`, an image's sizes are the cell's affair."""
    leaves, expected = [as_tensor(x) for x in tree.flatten(given)], tree.flatten(like)
    if (
        len(like) not in (1, len(listed(given)))
        or len(leaves) != len(expected)
        or not all(
            (a.ndim > 2 and not exact) or same_shape(a.shape, b.shape) for a, b in zip(leaves, expected, strict=True)
        )
    ):
        raise ShapeError(
            f"{who} got a state of shape {shapes_of(given)}, but expected {shapes_of(like)}.\n"
            "Pass one entry for each entry of `state_size`, with a row for each sequence."
        )
    return tree.pack_sequence_as(like, [as_tensor(a, b.dtype) for a, b in zip(leaves, expected, strict=True)])


def call_cell(cell: Any, inputs: Any, states: Any, training: Any) -> tuple[Any, Any]:
    """One step: the output, and the new states in the structure of the old."""
    if isinstance(cell, Layer):
        result = cell(inputs, listed(states), training=training)
    else:
        flag = {"training": training} if "training" in parameters(type(cell).call) else {}
        result = cell.call(inputs, listed(states), **flag)
    if len(listed(result)) != 2 or len(tree.flatten(result[1])) != len(tree.flatten(states)):
        raise ShapeError(
            f"{cell} returned {shapes_of(result)}, but expected an output and states of {shapes_of(states)}.\n"
            "End its `call` with `return output, new_states`."
        )
    return result[0], tree.pack_sequence_as(states, tree.flatten(result[1]))
