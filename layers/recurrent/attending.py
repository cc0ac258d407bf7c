"""A cell that lets another attend to its recent outputs."""

from typing import Any

from lamella.core import ops, tree
from lamella.core.tensor import Tensor
from lamella.layers.dense import Dense
from lamella.layers.layer import Layer
from lamella.layers.recurrent.protocol import (
    build_cell,
    call_cell,
    check_cell,
    fitted_state,
    nested_state_of,
    output_size_of,
)
from lamella.layers.sizes import check_features, features_of, require_sizes


class AttentionCellWrapper(Layer):
    """Gives `cell` a memory `M` of the last outputs, and a context `a` that it reads from them (Cheng et al., 2016).

    With affine maps `D`: `h, s = cell(D1([x; a]), s)`, `a = softmax(tanh(M @ K + D2(s)) @ v) @ M`, and the output
    `D3([h; a])` replaces the oldest slot of `M`. Empty slots hold zeros, and are attended to like the others. The
    states are the cell's, `a` of `(batch, attn_size)`, and `M` of `(batch, attn_length * attn_size)`, oldest first.

    Args:
        attn_length: The number of slots.
        attn_size: The width of the output, and so of a slot. By default, that of the cell's output.
        attn_vec_size: The width of `v`. By default, `attn_size`.

    >>> from lamella.layers import RNN, LSTMCell
    >>> RNN(AttentionCellWrapper(LSTMCell(8), attn_length=3, attn_size=4))(ops.ones((2, 5, 6))).shape
    (2, 4)
    """

    cell: Any
    attn_length: int
    attn_size: int | None = None
    attn_vec_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_cell(self, self.cell)
        require_sizes(self, "attn_length")
        require_sizes(self, "attn_size", "attn_vec_size", optional=True)
        self._pass_on_freezing()

    @property
    def output_size(self) -> Any:
        return self.attn_size or output_size_of(self.cell)

    @property
    def state_size(self) -> list[Any]:
        return [self.cell.state_size, self.output_size, self.attn_length * self.output_size]

    def build(self, input_shape: Any) -> None:
        self._features = features_of(self, input_shape, "steps")
        build_cell(self.cell, input_shape)
        size, vector = self.output_size, self.attn_vec_size or self.output_size

        def affine(name: str, inputs: int, units: int) -> Dense:
            dense = Dense(units, name=name, dtype=self.dtype_policy, trainable=self.trainable)
            dense.build((None, inputs))
            return dense

        self.key_kernel = self.add_weight((size, vector), name="key_kernel")
        self.score_vector = self.add_weight((vector,), name="score_vector")
        self.input_dense = affine("input", self._features + size, self._features)
        self.query_dense = affine("query", sum(tree.flatten(self.cell.state_size)), vector)
        self.output_dense = affine("output", output_size_of(self.cell) + size, size)

    def get_initial_state(self, batch_size: Any = None) -> list[Any]:
        own = [ops.zeros((batch_size, size), self.compute_dtype) for size in self.state_size[1:]]
        return [nested_state_of(self.cell, batch_size), *own]

    def call(self, inputs: Tensor, states: Any, training: bool = False) -> tuple[Tensor, list[Any]]:
        check_features(self, inputs, self._features, "steps")
        rows, size = inputs.shape[0], self.output_size
        state, context, memory = fitted_state(self, states, self.get_initial_state(rows), exact=True)
        h, state = call_cell(self.cell, self.input_dense(ops.concatenate([inputs, context], 1)), state, training)
        slots = ops.reshape(memory, (rows, self.attn_length, size))
        query = self.query_dense(ops.concatenate(tree.flatten(state), 1))
        scores = ops.sum(ops.tanh(slots @ self.key_kernel + query[:, None]) * self.score_vector, -1)
        context = ops.sum(ops.softmax(scores)[..., None] * slots, 1)
        y = self.output_dense(ops.concatenate([h, context], 1))
        return y, [state, context, ops.concatenate([memory[:, size:], y], 1)]
