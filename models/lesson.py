"""A model's batch as its optimizer sees it. `optim.lesson` says what each method gives."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lamella.core import ops, tree
from lamella.core.dtypes import HALVES
from lamella.core.graph.autodiff import GradientTape
from lamella.core.primitives import check
from lamella.core.random import SeedGenerator
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable, trial
from lamella.layers.calling import Statistics, scope
from lamella.optim.lesson import Term

if TYPE_CHECKING:
    from lamella.models.steps import Steps


@dataclass
class ModelLesson:
    model: Steps
    weights: list[Variable]
    tape: GradientTape
    loss: Tensor
    inputs: Any
    y: Any
    y_pred: Any
    sample_weight: Any

    def gradients(self) -> list[Tensor | None]:
        with self.tape:
            loss = self.model.optimizer.scale_loss(self.loss)
        gradients: list[Tensor | None] = self.tape.gradient(loss, self.weights)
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
            together = tree.flatten(self.model(self.inputs, training=True))
        outputs = by_sample(self.model, statistics, training=True)
        with trial():  # the first row draws the same random numbers alone as in a batch
            alone = outputs(tree.map_structure(lambda x: x[:1], self.inputs))
        for a, b in zip(alone, together, strict=True):
            differs = abs(ops.cast(a, "float32") - b[:1]) > 0.01 * ops.max(abs(b))
            check(~differs | (self.model.optimizer.iterations > 0), a, self._mixes_rows)
        return outputs

    def _mixes_rows(self, _: object) -> Exception:
        return ValueError(
            f"{self.model.optimizer} takes samples one by one, but in {self.model} they affect each other.\n"
            "It allows that only in `BatchNormalization`, outside loops and `TimeDistributed`. Use another optimizer."
        )

    def frozen(self) -> list[Variable]:
        return self.model.non_trainable_weights

    def seeds(self) -> list[Variable]:
        return [seed.state for layer in self.model._flatten_layers() for seed in layer._parts(SeedGenerator)]


def by_sample(model: Steps, statistics: Statistics, training: bool) -> Callable[[Any], list[Tensor]]:
    if layer := model._stateful():
        raise ValueError(
            f"{model.optimizer} takes samples one by one, but {layer} is stateful and needs whole batches.\n"
            "Pass its state as an input, or use another optimizer."
        )
    if layer := next((layer for layer in model._flatten_layers() if layer.compute_dtype in HALVES), None):
        raise ValueError(
            f"{model.optimizer} needs precise Jacobians, but {layer} computes in {layer.compute_dtype}.\n"
            "Build the model under the policy 'float32', or use another optimizer."
        )

    def outputs(x: Any) -> list[Tensor]:
        with scope.keeping(statistics.replayed()):
            return tree.flatten(model(x, training=training))

    return outputs
