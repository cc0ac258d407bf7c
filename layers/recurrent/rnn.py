"""The layer that runs a cell along a sequence."""

from typing import Any

from lamella.core import ops, tree
from lamella.core.convert import as_tensor
from lamella.core.dims import same
from lamella.core.errors import ShapeError
from lamella.core.graph.symbolic import Call, describe, infer
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable
from lamella.layers.calling import shapes_of, step_mask
from lamella.layers.layer import Layer
from lamella.layers.recurrent.cells import Cell, holding_masks
from lamella.layers.recurrent.protocol import build_cell, call_cell, check_cell, fitted_state, initial_state_of, listed
from lamella.layers.recurrent.stacks import StackedRNNCells


class RNN(Layer):
    """Runs `output, states = cell(x, states)` for each step `x` of `(batch, time, ...)`.

    A masked step keeps the states, and repeats the output before it.

    Args:
        cell: An object with a `state_size` and such a `call`, or a list of them to stack.
        return_sequences: Gives every step's output, not only the last.
        return_state: Gives `(output, *last states)`.
        go_backwards: Starts from the last step. Outputs are in the order in which they were computed.
        stateful: Each row starts from where that row of the previous batch ended, until `reset_state()`.
        unroll: A hint, which changes nothing.
        zero_output_for_mask: A masked step gives zeros.

    >>> from lamella.layers import GRUCell
    >>> RNN(GRUCell(4), return_sequences=True)(ops.ones((2, 5, 3))).shape
    (2, 5, 4)
    """

    cell: Any
    return_sequences: bool = False
    return_state: bool = False
    go_backwards: bool = False
    stateful: bool = False
    unroll: bool = False
    zero_output_for_mask: bool = False

    _untracked = (*Layer._untracked, "states")  # they are not weights, and files do not hold them

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.cell, list | tuple):
            self.cell = StackedRNNCells(self.cell, dtype=self.dtype_policy)
        check_cell(self, self.cell)
        self.states: Any = None
        self._pass_on_freezing()

    @property
    def state_size(self) -> list[Any]:
        return listed(self.cell.state_size)

    def build(self, sequences_shape: Any, initial_state_shape: Any = None) -> None:
        check_sequences(self, sequences_shape)
        rows = sequences_shape[0]
        if self.stateful and rows is None:
            raise ShapeError(
                f"{self} is stateful and got sequences of shape {sequences_shape}, but expected a fixed batch size.\n"
                "Begin the model with `Input(shape, batch_size=...)`, or first call a subclassed one on a batch."
            )
        build_cell(self.cell, (rows, *sequences_shape[2:]))
        if self.stateful:
            self.states = tree.map_structure(
                lambda x: Variable(x, dtype=x.dtype, trainable=False, name="rnn_state"), self.get_initial_state(rows)
            )

    def get_initial_state(self, batch_size: Any) -> list[Any]:
        return initial_state_of(self.cell, batch_size)

    def reset_state(self) -> None:
        """Makes a stateful layer start its next batch from the cell's initial state."""
        if self.states:
            tree.map_structure(Variable.assign, self.states, self.get_initial_state(self._rows))

    def reset_states(self) -> None:
        self.reset_state()

    @property
    def _rows(self) -> Any:
        return tree.flatten(self.states)[0].shape[0]

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        if previous_mask is None or not self.return_sequences:
            return None
        mask = step_mask(self, inputs, previous_mask)
        return ops.flip(mask, 1) if self.go_backwards else mask

    def call(self, sequences: Tensor, initial_state: Any = None, mask: Any = None, training: bool = False) -> Any:
        check_sequences(self, shapes_of(sequences))
        first = self._first_states(sequences, initial_state)
        keep = None if mask is None else step_mask(self, sequences, mask)
        steps = _where(keep, sequences, ops.zeros_like(sequences)), keep  # NaN in the padding must reach no gradient
        steps = swap_time(tree.map_structure(lambda x: ops.flip(x, 1), steps) if self.go_backwards else steps)
        with holding_masks(self._dropping_cells(sequences, first) if training else (), sequences.shape[0]):
            outputs, states = self._loop(steps[0], steps[1], first, training)
        if self.stateful:
            tree.map_structure(Variable.assign, self.states, states)
        return (outputs, *states) if self.return_state else outputs

    def _first_states(self, sequences: Tensor, given: Any) -> Any:
        if self.stateful and not same(sequences.shape[0], self._rows):
            raise ShapeError(
                f"{self} is stateful and got a batch of {sequences.shape[0]} rows, but expected {self._rows}, one for "
                f"each state that it keeps.\nPass `batch_size={self._rows}`, and a number of rows that it divides."
            )
        states = tree.map_structure(as_tensor, self.states or self.get_initial_state(sequences.shape[0]))
        return states if given is None else fitted_state(self, given, states)

    def _dropping_cells(self, sequences: Tensor, states: Any) -> list[Cell]:
        cells = [x for x in self._flatten_layers() if isinstance(x, Cell) and (x.dropout or x.recurrent_dropout)]
        if not all(cell.built for cell in cells):  # one inside a user's cell has no width until it is called
            infer(Call(call_cell, (self.cell, *tree.map_structure(describe, (sequences[:, 0], states)), False), {}))
        return [cell for cell in cells if cell.built]

    def _loop(self, xs: Tensor, mask: Tensor | None, first: Any, training: bool) -> tuple[Any, Any]:
        """The outputs and the last states, from time-major inputs."""
        twin = None  # the position of a state that is also the output, which then needs no keeping of its own

        def step(before: Any, item: Any) -> tuple[Any, Any]:
            nonlocal twin
            x, keep = item
            y, after = call_cell(self.cell, x, before, training)
            twin = next((i for i, state in enumerate(tree.flatten(after)) if state is y), None)
            after = _where(keep, after, before)
            if self.zero_output_for_mask and keep is not None:
                return after, _where(keep, y, tree.map_structure(ops.zeros_like, y))
            return after, y if twin is None else tree.flatten(after)[twin]

        states, ys = ops.scan(step, first, (xs, mask))
        if mask is None or not self.zero_output_for_mask:
            if twin is not None and not self.return_sequences:
                return tree.flatten(states)[twin], states
            if twin is None and mask is not None:
                start = _output_before(self.cell, first, ys)
                _, ys = ops.scan(lambda last, item: (_where(item[0], item[1], last),) * 2, start, (mask, ys))
        return swap_time(ys) if self.return_sequences else tree.map_structure(lambda y: y[-1], ys), states


def check_sequences(who: Layer, shape: Any) -> None:
    if not isinstance(shape, tuple | list) or len(shape) < 3 or isinstance(shape[0], tuple | list | dict):
        raise ShapeError(
            f"{who} got an input of shape {shape}, but expected one tensor of (batch, time, features).\nFor one "
            "feature, pass `x[..., None]`. A recurrent layer before this one needs `return_sequences=True`."
        )


def swap_time(tensors: Any) -> Any:
    """From batch-major to time-major, or back."""
    return tree.map_structure(lambda x: ops.swapaxes(x, 0, 1), tensors)


def _where(keep: Tensor | None, new: Any, old: Any) -> Any:
    """Row by row, for structures of tensors of any rank."""
    if keep is None:
        return new
    return tree.map_structure(lambda a, b: ops.where(ops.expand_dims(keep, range(keep.ndim, a.ndim)), a, b), new, old)


def _output_before(cell: Any, states: Any, ys: Any) -> Any:
    """What padding at the start repeats: as in Keras, the last cell's first state or, if that does not fit, zeros."""
    while isinstance(cell, StackedRNNCells):
        cell, states = cell.cells[-1], cell.entries(states, tree.flatten(states)[0].shape[0])[-1]
    state = tree.flatten(states)[0]
    return tree.map_structure(
        lambda y: state if (state.shape, state.dtype) == (y.shape[1:], y.dtype) else ops.zeros(y.shape[1:], y.dtype), ys
    )
