"""Layers that apply another layer to a sequence: in both directions, or to each step."""

from collections.abc import Callable
from typing import Any

from lamella.core import ops, tree
from lamella.core.convert import as_tensor, with_mask
from lamella.core.dims import same_shape, static
from lamella.core.errors import ShapeError, require
from lamella.core.holder import fresh
from lamella.core.tensor import Tensor
from lamella.layers.calling import masks_of, parameters, shapes_of, step_mask, with_masks
from lamella.layers.layer import Layer
from lamella.layers.recurrent.protocol import listed
from lamella.layers.recurrent.rnn import check_sequences, swap_time

_MERGES: dict[str | None, Callable[[Tensor, Tensor], list[Any]]] = {
    "concat": lambda a, b: [ops.concatenate([a, b], axis=-1)],
    "sum": lambda a, b: [a + b],
    "mul": lambda a, b: [a * b],
    "ave": lambda a, b: [(a + b) / 2],
    None: lambda a, b: [a, b],
}
_BY_STEP = "stateful", "activity_regularizer", "noise_shape", "saturation_weight", "act_weight"
"""A layer that has one of these may treat a batch of all the steps differently from each step's batch."""
_CODE = "activation", "function"
"""The endings of the attributes that may hold a user's function."""


class Bidirectional(Layer):
    """Runs one new copy of a recurrent layer forwards and another backwards, and merges their outputs step by step.

    States, initial and returned, are the forward layer's and then the backward layer's. Masked steps give zeros.

    Args:
        merge_mode: "concat", "sum", "mul", "ave", or None for both outputs.
        backward_layer: Used in place of the second copy. It needs `go_backwards=True`.

    >>> from lamella.layers import GRU
    >>> Bidirectional(GRU(4))(ops.ones((2, 5, 3))).shape
    (2, 8)
    """

    def __init__(
        self, layer: Any, merge_mode: Any = "concat", weights: None = None, backward_layer: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        require(merge_mode in list(_MERGES), self, "merge_mode", merge_mode, f"one of {list(_MERGES)}")
        require(weights is None, self, "weights", type(weights), "None; call `set_weights` once it is built")
        for name, given in ("layer", layer), ("backward_layer", backward_layer or layer):
            valid = isinstance(given, Layer) and hasattr(given, "go_backwards")
            require(valid, self, name, given, "a recurrent layer, such as `LSTM(8)`")
        forward, backward = fresh(layer), backward_layer or fresh(layer)
        forward.name = f"forward_{layer.name.removeprefix('forward_')}"
        if backward_layer is None:
            backward.name, backward.go_backwards = f"backward_{layer.name}", True
        directions = forward.go_backwards, backward.go_backwards
        require(sum(directions) == 1, self, "go_backwards", directions, "it to be true of just one of its two layers")
        for name in "return_sequences", "return_state", "stateful":
            pair = getattr(forward, name), getattr(backward, name)
            require(pair[0] == pair[1], self, name, pair, "its two layers to agree")
        self.return_sequences, self.return_state = forward.return_sequences, forward.return_state
        self.merge_mode, self.stateful = merge_mode, forward.stateful
        forward.zero_output_for_mask = backward.zero_output_for_mask = forward.return_sequences
        self.forward_layer, self.backward_layer, self.autocast = forward, backward, False
        self._pass_on_freezing()

    def get_config(self) -> dict[str, Any]:
        present = {"layer": self.forward_layer, "backward_layer": self.backward_layer, "merge_mode": self.merge_mode}
        return super().get_config() | present

    def build(self, sequences_shape: Any, initial_state_shape: Any = None) -> None:
        self.forward_layer.build(sequences_shape)
        self.backward_layer.build(sequences_shape)

    @property
    def states(self) -> Any:
        return self.forward_layer.states and self.forward_layer.states + self.backward_layer.states

    def reset_state(self) -> None:
        self.forward_layer.reset_state()
        self.backward_layer.reset_state()

    def reset_states(self) -> None:
        self.reset_state()

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        mask = self.forward_layer.compute_mask(inputs, previous_mask)
        return mask if self.merge_mode else (mask, mask)

    def call(self, sequences: Tensor, initial_state: Any = None, mask: Any = None, training: Any = None) -> Any:
        def run(layer: Layer, part: slice) -> Any:
            first = None if initial_state is None else listed(initial_state)[part]
            result = layer(sequences, initial_state=first, mask=mask, training=training)
            return result if self.return_state else [result]

        count = len(self.forward_layer.state_size)
        forward, *forward_states = run(self.forward_layer, slice(count))
        backward, *backward_states = run(self.backward_layer, slice(count, None))
        if self.merge_mode not in ("concat", None) and not same_shape(forward.shape, backward.shape):
            raise ShapeError(
                f"{self} got outputs of shapes {static(forward.shape)} and {static(backward.shape)} to merge, but "
                'expected equal ones.\nGive both layers the same units, or pass `merge_mode="concat"`.'
            )
        merged = _MERGES[self.merge_mode](forward, ops.flip(backward, 1) if self.return_sequences else backward)
        results = *merged, *forward_states, *backward_states
        return results if len(results) > 1 else results[0]


class TimeDistributed(Layer):
    """Applies `layer`, with one set of weights, to each step of `(batch, time, ...)`.

    >>> from lamella.layers import Flatten
    >>> TimeDistributed(Flatten())(ops.ones((2, 5, 3, 4))).shape
    (2, 5, 12)
    """

    layer: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        require(isinstance(self.layer, Layer), self, "layer", self.layer, "a layer, such as `Dense(8)`")
        self.autocast = False  # the inner layer knows which type it wants
        self._pass_on_freezing()

    def build(self, input_shape: Any) -> None:
        check_sequences(self, input_shape)
        self.layer.build((input_shape[0], *input_shape[2:]))

    def call(self, inputs: Tensor, training: Any = None, mask: Any = None) -> Any:
        check_sequences(self, shapes_of(inputs))
        steps = None if mask is None else step_mask(self, inputs, mask)
        # A mask of steps is one of rows to the inner layer, which means something only if its rows are vectors.
        wants_rows = inputs.ndim == 3 and "mask" in parameters(type(self.layer).call)
        inner = as_tensor(mask, "bool") if mask is not None and (wants_rows or ops.ndim(mask) > 2) else None

        def apply(x: Tensor, keep: Any) -> Any:
            y = self.layer(with_mask(x, keep), training=training)
            return y, masks_of(y)

        if _keeps_rows_apart(self.layer, training):
            rows, time = inputs.shape[:2]
            results = apply(*tree.map_structure(lambda x: ops.reshape(x, (rows * time, *x.shape[2:])), (inputs, inner)))
            outputs, masks = tree.map_structure(lambda y: ops.reshape(y, (rows, time, *y.shape[1:])), results)
        else:
            _, results = ops.scan(lambda _, step: ((), apply(*step)), (), swap_time((inputs, inner)))
            outputs, masks = swap_time(results)
        return with_masks(outputs, tree.map_structure(lambda _: steps, outputs) if masks is None else masks)


def _keeps_rows_apart(layer: Layer, training: Any) -> bool:
    """Whether all steps can be one batch. Users' code may mix rows, and moving statistics do."""
    for part in layer._flatten_layers():
        calls = getattr(getattr(part, "_wiring", None), "calls", ())
        code = [type(part), *(x for name, x in vars(part).items() if callable(x) and name.endswith(_CODE))]
        own_code = all(getattr(x, "__module__", "").startswith("lamella.") for x in code)
        own_code &= all(isinstance(call.function, Layer) for call in calls)
        if not own_code or any(getattr(part, name, None) for name in _BY_STEP):
            return False
    return not training or all(weight.made_trainable for weight in layer.weights)
