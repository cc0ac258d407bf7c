"""Sliding windows over sequences as the rows of a batch, and the way back."""

from dataclasses import KW_ONLY
from typing import Any

from lamella.core import ops
from lamella.core.convert import as_tensor, with_mask
from lamella.core.errors import ShapeError, require, require_count
from lamella.core.ops.indexing import gather
from lamella.core.primitives import check
from lamella.core.tensor import Tensor
from lamella.layers.calling import shapes_of, step_mask
from lamella.layers.layer import Layer


class SegmentInput(Layer):
    """Makes a row of the window that starts at each frame: `y[row(b, t), w] = x[b, t + w]`.

    Maps `(batch, time, ...)`, of any type, to `(N, window, ...)`. N counts the frames that are not padding, in
    order of `b`, then `t`. The output's mask marks the slots that lie inside their sequence. After RETURNN.

    Args:
        fill: What a slot past the end holds: "zeros", or "first" for the sequence's first frame.
        time_major: Swaps the first two axes of the input, the output and their masks.

    >>> SegmentInput(2)([[1, 2, 3]]).numpy().tolist()
    [[1, 2], [2, 3], [3, 0]]
    """

    window: int = 15
    fill: str = "zeros"
    time_major: bool = False
    _: KW_ONLY
    autocast: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(self, "window", self.window)
        require(self.fill in ("zeros", "first"), self, "fill", self.fill, "'zeros' or 'first'")

    def call(self, inputs: Tensor, mask: Any = None) -> Any:
        if not isinstance(inputs, Tensor) or inputs.ndim < 2:
            raise ShapeError(
                f"{self} got an input of shape {shapes_of(inputs)}, but expected one tensor of (batch, time, ...).\n"
                "For one sequence, pass `x[None]`."
            )
        x = _batch_first(self, inputs)
        batch, time, *features = x.shape
        valid, lengths = _frames(self, inputs, mask)
        starts = (ops.arange(batch * time) if mask is None else ops.flatnonzero(valid))[:, None]
        sequence = starts // time
        first, slots = sequence * time, starts + ops.arange(self.window)
        inside = slots < first + _rows(lengths[:, 0], sequence)
        frames = ops.reshape(x, (batch * time, *features))
        windows = _rows(frames, ops.where(inside, slots, first if self.fill == "first" else -1))
        return with_mask(_batch_first(self, windows), _batch_first(self, inside))


class UnsegmentInput(Layer):
    """Gives each frame what the windows that cover it made of it: `y[b, t, w] = s[row(b, t - w), w]`.

    Maps `[s, x]` to `(batch, time, window * features)`, with the mask of `x`. Here `x` is what `SegmentInput` was
    given, and `s`, of `(N, window, features)`, is computed from its output. Block `w` is 0 where `w > t`, and on
    padding.

    Args:
        time_major: As in the `SegmentInput`: swaps the first two axes of both inputs and of the output.

    >>> x = ops.array([[[1], [2], [3]]])
    >>> UnsegmentInput()([SegmentInput(2)(x), x]).numpy().tolist()
    [[[1, 0], [2, 2], [3, 3]]]
    """

    time_major: bool = False
    _: KW_ONLY
    autocast: bool = False

    def call(self, inputs: Any, mask: Any = None) -> Tensor:
        match shapes_of(inputs):
            case [[_, _, _], [_, _, *_]]:
                segments, x = _batch_first(self, inputs[0]), inputs[1]
            case shapes:
                raise ShapeError(
                    f"{self} got the shapes {shapes}, but expected (N, window, features) and (batch, time, ...).\n"
                    "Call it on `[s, x]`, and give a recurrent layer that makes `s` the option `return_sequences=True`."
                )
        mask = self.compute_mask(inputs, mask)
        valid, lengths = _frames(self, x, mask)
        (count, window, features), (batch, time) = segments.shape, valid.shape
        counts = as_tensor(count, "int64"), ops.sum(ops.cast(lengths, "int64"))
        check(counts[0] == counts[1], counts[0] * 2**32 + counts[1], self._miscounted)  # a check reports one number

        first_rows = ops.arange(batch)[:, None] * time if mask is None else ops.cumsum(lengths, 0) - lengths
        ages = ops.arange(window)
        began = ops.arange(time)[:, None] - ages
        slots = ops.where(valid[..., None] & (began >= 0), (first_rows[..., None] + began) * window + ages, -1)
        blocks = _rows(ops.reshape(segments, (count * window, features)), slots)
        return _batch_first(self, ops.reshape(blocks, (batch, time, window * features)))

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        mask = previous_mask[1] if isinstance(previous_mask, list | tuple) else previous_mask
        return None if mask is None else step_mask(self, inputs[1], mask)

    def _miscounted(self, counts: int) -> Exception:
        return ShapeError(
            f"{self} got {counts >> 32} windows, but expected {counts % 2**32}, one for each frame that is not padding."
            "\nPass the tensor that `SegmentInput` was given, with its mask."
        )


def _batch_first(layer: SegmentInput | UnsegmentInput, x: Tensor) -> Tensor:
    return ops.swapaxes(x, 0, 1) if layer.time_major else x


def _frames(layer: SegmentInput | UnsegmentInput, x: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
    """Which frames of the input `x` are not padding, as `(batch, time)`, and how many, as `(batch, 1)`."""
    batch, time = _batch_first(layer, x).shape[:2]
    if mask is None:
        return ops.ones((batch, time), "bool"), ops.full((batch, 1), time, "int32")
    valid = _batch_first(layer, step_mask(layer, x, mask))
    lengths = ops.sum(valid, 1, keepdims=True)
    check(
        ops.all(valid == (ops.arange(time) < lengths), 1),
        ops.arange(batch),
        lambda index: ValueError(
            f"{layer} got padding before the end of sequence {index} of a batch, but expected a right-padded mask.\n"
            "Put all padding after the data."
        ),
    )
    return valid, lengths


def _rows(table: Tensor, indices: Tensor) -> Tensor:
    """`table[indices]`, where -1 stands for zeros. So even an empty table has a row to give."""
    return gather(ops.pad(table, [(1, 0), *[(0, 0)] * (table.ndim - 1)]), indices + 1, 0)
