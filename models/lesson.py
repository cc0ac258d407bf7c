"""A model's batch as its optimizer sees it. `optim.lesson` says what each method gives."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lamella.core import tree
from lamella.core.graph.autodiff import GradientTape
from lamella.core.random import SeedGenerator
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable, trial
from lamella.layers.calling import Statistics, scope
from lamella.optim.lesson import Term

if TYPE_CHECKING:
    from lamella.models.trainer import Trainer


@dataclass
class ModelLesson:
    model: Trainer
    weights: list[Variable]
    tape: GradientTape
    loss: Tensor
    inputs: Any
    y: Any
    y_pred: Any
    sample_weight: Any

    def gradients(self) -> list[Tensor | None]:
        gradients: list[Tensor | None] = self.tape.gradient(self.loss, self.weights)
        unused = [weight.path for weight, gradient in zip(self.weights, gradients, strict=True) if gradient is None]
        if 0 < len(unused) < len(gradients):
            warnings.warn(
                f"The loss of {self.model} does not depend on {unused}, so they will not train.", stacklevel=1
            )
        return gradients

    def terms(self) -> list[Term]:
        model = self.model
        adding = [str(layer) for layer in model._flatten_layers() if scope.losses.get(layer)]
        if adding or not type(model).compute_loss.__module__.startswith("lamella."):
            raise ValueError(
                f"{model.optimizer} got a loss from {adding[0] if adding else 'an overridden `compute_loss`'}, but "
                "expected only those given to `compile`, and regularizers of weights.\n"
                "Remove the `add_loss` term, activity regularizer or override, or use another optimizer."
            )
        return model._compiled("fit").matched(self.y, self.y_pred, self.sample_weight)

    def by_sample(self) -> Callable[[Any], list[Tensor]]:
        with trial(), scope.keeping(Statistics()) as statistics:
            self.model(self.inputs, training=True)
        return by_sample(self.model, statistics, training=True)

    def seeds(self) -> list[Variable]:
        return [seed.state for layer in self.model._flatten_layers() for seed in layer._parts(SeedGenerator)]


def by_sample(model: Trainer, statistics: Statistics, training: bool) -> Callable[[Any], list[Tensor]]:
    if layer := model._stateful():
        raise ValueError(
            f"{model.optimizer} takes samples one by one, but {layer} is stateful and needs whole batches.\n"
            "Pass its state as an input, or use another optimizer."
        )

    def outputs(x: Any) -> list[Tensor]:
        with scope.keeping(statistics.replayed()):
            return tree.flatten(model(x, training=training))

    return outputs
