"""What a training step shows its optimizer. Most ask only for the gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from lamella.core.tensor import Tensor
from lamella.core.variable import Variable
from lamella.optim.losses import Loss


class Term(NamedTuple):
    """One output's part of the loss. `output` is its position among the model's."""

    output: int
    loss: Loss
    y_true: Any
    y_pred: Tensor
    sample_weight: Any
    factor: Any


class Lesson(Protocol):
    """One batch, after the forward pass.

    Attributes:
        weights: Those to train.
        inputs: The model's, with a row for each sample.
    """

    weights: list[Variable]
    inputs: Any

    def gradients(self) -> list[Tensor | None]:
        """Of the whole loss, for each weight."""

    def terms(self) -> list[Term]:
        """The loss in parts. Raises if it is more than these and the weights' regularizers."""

    def by_sample(self) -> Callable[[Any], list[Tensor]]:
        """The model's outputs as a function of a batch of one row. Batch statistics stay those of this batch.

        The first step fails if rows affect each other in any other way.
        """

    def frozen(self) -> list[Variable]:
        """The model's other weights."""

    def seeds(self) -> list[Variable]:
        """The states of the model's random generators."""
