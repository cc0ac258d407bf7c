"""A Neural GPU from tokens to logits."""

from typing import Any

from lamella.core import ops
from lamella.core.dims import static
from lamella.core.errors import ShapeError, require_count
from lamella.core.tensor import Tensor
from lamella.layers import Dense, Embedding, NeuralGPU
from lamella.layers.initializers import RandomUniform
from lamella.models.model import Model


class NeuralGPUModel(Model):
    """Embeds tokens in column 0 of a blank tape, runs a `NeuralGPU` on it, and reads logits from that column.

    Maps `(batch, time)` to `(batch, time, num_classes)`, for any length. Token 0 is padding, which losses skip.

    Args:
        width: The tape's columns. Those after the first are reached only with a `kernel_size` such as `(3, 3)`.
        options: The other arguments of `NeuralGPU`.

    >>> NeuralGPUModel(5, 3, diagonal=True)([[2, 4, 1, 0]]).shape
    (1, 4, 3)
    """

    def __init__(self, vocab_size: int, num_classes: int, filters: int = 24, width: int = 1, **options: Any) -> None:
        super().__init__(**{name: options.pop(name) for name in ("name", "trainable", "dtype") if name in options})
        for name, size in ("vocab_size", vocab_size), ("num_classes", num_classes), ("width", width):
            require_count(self, name, size)
        shared: dict[str, Any] = {"dtype": self.dtype_policy, "trainable": self.trainable}
        core = NeuralGPU(filters, **options, **shared)
        self.embedding = Embedding(vocab_size, filters, RandomUniform(-1, 1), **shared)
        self.core, self.readout, self.width = core, Dense(num_classes, **shared), width
        self.build((None, None))

    def call(self, inputs: Tensor, training: Any = None, mask: Any = None) -> Any:
        if inputs.ndim != 2:
            raise ShapeError(
                f"{self} got an input of shape {static(inputs.shape)}, but expected tokens of (batch, time).\n"
                "For one sequence, pass `tokens[None]`."
            )
        tape = ops.pad(self.embedding(inputs)[:, :, None], [(0, 0), (0, 0), (0, self.width - 1), (0, 0)])
        return self.readout(self.core(tape, mask=self.compute_mask(inputs, mask))[:, :, 0])

    def compute_mask(self, inputs: Tensor, previous_mask: Any) -> Tensor:
        tokens = ops.not_equal(inputs, 0)
        return tokens if previous_mask is None else ops.logical_and(tokens, previous_mask)
