"""The LSTM for sequences of images."""

from typing import Any

from lamella.core import ops
from lamella.core.dims import same_shape, static
from lamella.core.errors import ShapeError
from lamella.core.graph.symbolic import KerasTensor
from lamella.core.tensor import Tensor
from lamella.layers.recurrent.cells import LongMemory, Masks
from lamella.layers.recurrent.shorthands import Shorthand
from lamella.layers.spatial.convolution import Convolution


class ConvLSTMCell(LongMemory, Convolution):  # type: ignore[misc]
    """One step of an LSTM whose products are convolutions. That of the state keeps its size."""

    filters: int
    kernel_size: Any
    strides: Any = 1
    padding: str = "valid"
    data_format: str | None = None
    dilation_rate: Any = 1

    rank = 2
    implementation = 1  # each gate has its own dropout masks
    _follows = tuple(
        (name, "input_dim") for name in "dilation_rate data_format padding strides kernel_size filters".split()
    )
    units = property(lambda self: self.filters)

    def build(self, input_shape: Any) -> None:
        channels = self._fix_channels(input_shape)
        if None in input_shape[1:]:
            raise ShapeError(
                f"{self} got steps of shape {input_shape}, but expected images of a known size.\nGive it in `Input`."
            )
        self._add_weights(channels, self.kernel_size)
        self._step_shape = tuple(input_shape[1:])
        state: Any = self._of_input(KerasTensor(input_shape, self.compute_dtype), self.kernel[..., : self.filters])
        self._state_shape = state.shape[1:]

    def _of_input(self, x: Any, kernel: Any) -> Tensor:
        return ops.conv(x, kernel, self.strides, self.padding, self.data_format, self.dilation_rate)

    def _of_state(self, h: Tensor, kernel: Any) -> Tensor:
        return ops.conv(h, kernel, 1, "same", self.data_format)

    def _check_step(self, inputs: Tensor) -> None:
        if not same_shape(inputs.shape[1:], self._step_shape):
            raise ShapeError(
                f"{self} got images of shape {static(inputs.shape[1:])}, but expected {self._step_shape}, the shape "
                "it was built for.\nResize them, or create a second layer for this input."
            )

    def step(self, x: Tensor, states: list[Tensor], x_masks: Masks, h_masks: Masks) -> list[Tensor]:
        axis = -1 if self.data_format == "channels_last" else 1

        def gates(convolve: Any, x: Tensor, kernel: Any, masks: Masks) -> Any:
            if not masks:
                return convolve(x, kernel)
            blocks = zip(masks, ops.split(kernel, len(masks), axis=-1), strict=True)
            return ops.concatenate([convolve(x * mask, block) for mask, block in blocks], axis)

        scores = gates(self._of_input, x, self.kernel, x_masks)
        scores += gates(self._of_state, states[0], self.recurrent_kernel, h_masks)
        if self.bias is not None:
            scores += self._in_format(ops.reshape(self.bias, (1, 1, 1, -1)))
        return self._remember(scores, states[1], axis)


class ConvLSTM2D(Shorthand, cell=ConvLSTMCell):
    """An LSTM over `(batch, time, height, width, channels)`, with convolutions for products (Shi et al., 2015).

    `strides`, `padding` and `dilation_rate` apply to the input alone.

    >>> ConvLSTM2D(4, 3, return_sequences=True)(ops.ones((2, 5, 8, 8, 1))).shape
    (2, 5, 6, 6, 4)
    """
