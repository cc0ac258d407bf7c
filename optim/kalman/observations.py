"""Each loss as noisy observations: a signal whose gradient is a row of the Jacobian, and that row's variance."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lamella.core import ops
from lamella.core import primitives as p
from lamella.core.convert import as_tensor
from lamella.core.dims import product
from lamella.core.dtypes import epsilon
from lamella.core.errors import OutOfRangeError
from lamella.core.ops.entropy import binary_logs, log_probabilities
from lamella.core.tensor import Tensor
from lamella.optim import formulas
from lamella.optim.kalman.ends import end_of
from lamella.optim.lesson import Term
from lamella.optim.losses import Loss, fitted_to

MEMORY = 0.7
"""The share of the noise estimate that outlasts 32 samples."""

LEAST_NOISE = 1e-12
"""As a share of the targets' variance."""

ENOUGH_SAMPLES = 8
"""Fewer say too little about a mean and a spread."""


class Whitened(NamedTuple):
    """A row's residual is `-pull / sqrt(variance)`. The batch's cost is about `strength` times its loss."""

    variance: Tensor
    pull: Tensor
    strength: Tensor


class Robustness(NamedTuple):
    """For an error `d`: what the noise `s` is the average of, and then the row's variance."""

    size: Callable[..., Any]
    variance: Callable[..., Any]


REGRESSIONS = {
    "mean_squared_error": Robustness(lambda d: d * d, lambda d, s: ops.broadcast_to(s, d.shape)),
    "mean_absolute_error": Robustness(abs, lambda d, s: s * ops.maximum(abs(d), 0.1 * s)),
    "huber": Robustness(
        lambda d, delta=1.0: d * ops.clip(d, -delta, delta), lambda d, s, delta=1.0: s * ops.maximum(abs(d) / delta, 1)
    ),
    "log_cosh": Robustness(lambda d: d * ops.tanh(d), lambda d, s: s * ops.where(d == 0, 1, d / ops.tanh(d))),
}
CROSSENTROPIES = "binary_crossentropy", "categorical_crossentropy", "sparse_categorical_crossentropy"


def or_one(variance: Tensor) -> Tensor:
    """Targets that do not vary say nothing of their scale."""
    return ops.where(variance == 0, 1, variance)


def _negative(weight: float) -> Exception:
    return OutOfRangeError(f"The Kalman filter got a sample or loss weight of {weight}, but expected at least 0.")


def formula_of(who: object, loss: Loss) -> tuple[str, dict[str, Any]]:
    name, options = loss.formula() or ("", {})
    if name not in (known := [*REGRESSIONS, *CROSSENTROPIES]):
        raise ValueError(
            f"{who} cannot observe the loss {loss.name!r}. Expected one of: {', '.join(known)}.\n"
            "Use one of these, or another optimizer."
        )
    return name, options


class Observed:
    """One output. `targets` has a row for each sample, and `weights` is `(samples, rows of the Jacobian)`."""

    units = 0
    """How many noise levels it keeps."""

    targets: Tensor

    def __init__(self, term: Term, name: str, options: dict[str, Any]) -> None:
        self.term, self.name, self.options = term, name, options

    def _weigh(self, counted: Tensor, averaged: Any) -> None:
        """`counted` has an element for each row, and the loss's formula averages `averaged` of them to one value."""
        term, mask = self.term, self.term.y_pred._keras_mask
        counted = counted if mask is None else counted & fitted_to(counted, mask, term.loss)
        weights = ops.cast(counted, "float64")
        if term.sample_weight is not None:
            weights *= ops.cast(fitted_to(weights, term.sample_weight, term.loss), "float64")
        divisors = {"sum": averaged, "mean_with_sample_weight": ops.sum(weights), "none": ops.size(weights)}
        self.divisor = ops.cast(divisors.get(term.loss.reduction or "none", ops.sum(counted)), "float64")
        weights *= 1 if term.factor is None else term.factor
        p.check(weights >= 0, weights, _negative)
        self.weights = ops.reshape(weights, (weights.shape[0], int(product(weights.shape[1:]))))

    def measure(self, targets: Tensor, y_pred: Tensor) -> tuple[Tensor, Any]:
        """The signal of each row, and what else `whiten` needs of it."""
        raise NotImplementedError

    def whiten(self, signal: Tensor, extra: Any, noise: Tensor) -> Whitened:
        raise NotImplementedError

    def cost(self, signal: Tensor, variance: Tensor) -> Tensor:
        """What an update must lower, for each row."""
        raise NotImplementedError


class Regression(Observed):
    """A row for each element of the output, with a noise level for each unit."""

    def __init__(self, term: Term, name: str, options: dict[str, Any]) -> None:
        super().__init__(term, name, options)
        self.targets = ops.reshape(as_tensor(term.y_true, term.y_pred.dtype), term.y_pred.shape)
        self.end = end_of(term.y_pred)
        self.units = self.end.units
        self._weigh(ops.ones(term.y_pred.shape, "bool"), term.y_pred.shape[-1] if term.y_pred.ndim > 1 else 1)

    def by_unit(self, x: Any) -> Tensor:
        return ops.reshape(ops.cast(x, "float64"), (-1, self.units))

    def mean(self, x: Any, weights: Tensor) -> Tensor:
        """For each unit."""
        x, weights = self.by_unit(x), self.by_unit(weights)
        return ops.divide_no_nan(ops.sum(ops.where(weights != 0, x * weights, 0), 0), ops.sum(weights, 0))

    def measure(self, targets: Tensor, y_pred: Tensor) -> tuple[Tensor, None]:
        return y_pred - targets, None

    def next_noise(self, signal: Tensor, weights: Tensor, noise: Tensor, spread: Tensor, samples: Tensor) -> Tensor:
        """A unit's noise is 0 until it has been seen."""
        kept, size = ops.where(noise == 0, 0, MEMORY ** (samples / 32)), REGRESSIONS[self.name].size
        new = kept * noise + (1 - kept) * self.mean(size(signal, **self.options), weights)
        # A first sample that fits by luck would be taken as exact, for ever.
        lucky = ops.where(
            (noise == 0) & (samples < ENOUGH_SAMPLES), size(ops.sqrt(or_one(spread)) / 10, **self.options), 0
        )
        return ops.where(
            ops.any(self.by_unit(weights), 0), ops.maximum(new, lucky + LEAST_NOISE * or_one(spread)), noise
        )

    def whiten(self, signal: Tensor, extra: Any, noise: Tensor) -> Whitened:
        variance = REGRESSIONS[self.name].variance(self.by_unit(signal), noise, **self.options)
        slope = 2 if self.name == "mean_squared_error" else 1
        strength = ops.divide_no_nan(self.divisor, slope * ops.mean(noise))
        return Whitened(ops.reshape(variance, signal.shape), signal, strength)

    def cost(self, signal: Tensor, variance: Tensor) -> Tensor:
        return ops.divide(signal * signal, 2 * variance)


class CrossEntropy(Observed):
    """A row for each label, however many classes there are. Its signal is the loss itself."""

    def __init__(self, term: Term, name: str, options: dict[str, Any]) -> None:
        super().__init__(term, name, options)
        self.binary, self.axis = name == "binary_crossentropy", options.get("axis", -1)
        scores = term.y_pred if self.binary else ops.moveaxis(term.y_pred, self.axis, -1)
        counted = ops.ones(scores.shape if self.binary else scores.shape[:-1], "bool")
        if name.startswith("sparse"):
            labels, ignored = formulas.labels(name, term.y_true, scores), options.get("ignore_class")
            targets = ops.one_hot(labels, scores.shape[-1], dtype=scores.dtype)
            counted = counted if ignored is None else labels != ignored
        else:
            targets = ops.reshape(as_tensor(term.y_true, scores.dtype), term.y_pred.shape)
            targets = targets if self.binary else ops.moveaxis(targets, self.axis, -1)
        smoothing = options.get("label_smoothing", 0)
        self.targets = targets * (1 - smoothing) + smoothing / (2 if self.binary else int(scores.shape[-1]))
        self._weigh(counted, scores.shape[-1] if self.binary and scores.ndim > 1 else 1)

    def measure(self, targets: Tensor, y_pred: Tensor) -> tuple[Tensor, Tensor]:
        """With the loss's curvature along its own gradient."""
        from_logits = self.options.get("from_logits", False)
        if self.binary:  # as two classes
            logs, targets = (ops.stack(binary_logs(y_pred, from_logits), -1), ops.stack([targets, 1 - targets], -1))
        else:
            logs = ops.moveaxis(log_probabilities(y_pred, from_logits, self.axis), self.axis, -1)
        chances = ops.exp(logs)
        curvature = ops.sum(ops.square(chances - targets) / ops.maximum(chances, epsilon()), -1)
        return -ops.sum(ops.where(targets == 0, 0, targets * logs), -1), curvature

    def whiten(self, signal: Tensor, extra: Any, noise: Tensor) -> Whitened:
        curvature = ops.maximum(extra, 1e-12)
        return Whitened(curvature, curvature, self.divisor)

    def cost(self, signal: Tensor, variance: Tensor) -> Tensor:
        return signal


def observed(who: object, term: Term) -> Observed:
    name, options = formula_of(who, term.loss)
    return (Regression if name in REGRESSIONS else CrossEntropy)(term, name, options)
