"""Cells made of other cells, each of which feeds the next."""

from itertools import accumulate
from typing import Any

from lamella.core import ops, tree
from lamella.core.dims import Size
from lamella.core.errors import ShapeError, require
from lamella.core.tensor import Tensor
from lamella.layers.calling import shapes_of
from lamella.layers.layer import Layer
from lamella.layers.recurrent.protocol import (
    build_cell,
    call_cell,
    check_cell,
    fitted_state,
    listed,
    nested_state_of,
    output_size_of,
)


class StackedRNNCells(Layer):
    """A cell that takes one step of each of `cells` in turn. Its state has an entry for each of them."""

    cells: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        require(isinstance(self.cells, list | tuple) and self.cells, self, "cells", self.cells, "a non-empty list")
        self.cells = list(self.cells)
        for cell in self.cells:
            check_cell(self, cell)
        self._pass_on_freezing()

    @property
    def state_size(self) -> Any:
        return [cell.state_size for cell in self.cells]

    @property
    def output_size(self) -> Any:
        return output_size_of(self.cells[-1])

    def build(self, input_shape: Any) -> None:
        for cell in self.cells:
            build_cell(cell, input_shape)
            input_shape = input_shape[0], *listed(output_size_of(cell))

    def _first_entries(self, batch_size: Size) -> list[Any]:
        return [nested_state_of(cell, batch_size) for cell in self.cells]

    def get_initial_state(self, batch_size: Any = None) -> Any:
        return self.joined(self._first_entries(batch_size))

    def entries(self, states: Any, batch_size: Size) -> Any:
        """The state of each cell, from the state of the stack."""
        return fitted_state(self, states, self._first_entries(batch_size))

    def joined(self, entries: list[Any]) -> Any:
        """The inverse of `entries`."""
        return entries

    def call(self, inputs: Tensor, states: Any, training: bool = False) -> tuple[Tensor, Any]:
        after = []
        for cell, before in zip(self.cells, self.entries(states, inputs.shape[0]), strict=True):
            inputs, state = call_cell(cell, inputs, before, training)
            after.append(state)
        return inputs, self.joined(after)


class MultiRNNCell(StackedRNNCells):
    """A stack of cells whose state can be one tensor, as in TensorFlow 1.

    Args:
        state_is_tuple: If true, this is `StackedRNNCells`. If not, the state is `(batch, total)`: the
            cells in order, and each cell's states in order.

    >>> from lamella.layers import GRUCell, LSTMCell
    >>> MultiRNNCell([LSTMCell(4), GRUCell(3)], state_is_tuple=False).state_size
    11
    """

    state_is_tuple: bool = True

    @property
    def state_size(self) -> Any:
        return super().state_size if self.state_is_tuple else sum(tree.flatten(super().state_size))

    def entries(self, states: Any, batch_size: Size) -> Any:
        if self.state_is_tuple:
            return super().entries(states, batch_size)
        (flat,) = fitted_state(self, states, [ops.zeros((batch_size, self.state_size), self.compute_dtype)])
        ends = list(accumulate(tree.flatten(super().state_size)))
        return tree.pack_sequence_as(super().state_size, ops.split(flat, ends[:-1], axis=1))

    def joined(self, entries: list[Any]) -> Any:
        if self.state_is_tuple:
            return entries
        if any(state.ndim != 2 for state in tree.flatten(entries)):
            raise ShapeError(
                f"{self} got cells with states of shape {shapes_of(entries)}, but expected each to be (batch, size)."
                "\nPass `state_is_tuple=True`."
            )
        return ops.concatenate(tree.flatten(entries), axis=1)
