"""Learning from one batch: linearize the model sample by sample, and take a step that it confirms."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from lamella.core import ops, random, tree
from lamella.core import primitives as p
from lamella.core.errors import NonFiniteError
from lamella.core.graph.autodiff import GradientTape
from lamella.core.ops.indexing import gather
from lamella.core.tensor import Tensor
from lamella.core.transforms import element_gradient
from lamella.core.variable import trial
from lamella.optim.kalman.covariance import Measurement, inverse_factor
from lamella.optim.kalman.observations import Observed, Regression, Whitened
from lamella.optim.kalman.penalties import next_penalty
from lamella.optim.kalman.start import fit_to_targets, target_variance
from lamella.optim.kalman.state import State
from lamella.optim.lesson import Lesson
from lamella.optim.optimizer import check_finite

MOST_TRIES = PROJECTIONS = 8

FADING_SAMPLES = 320
"""Fading is as if this many samples had come before the first."""


def _indefinite(_: object) -> Exception:
    return NonFiniteError(
        "Rounding made the filter's innovation matrix indefinite.\n"
        "Pass dtype='float64', a larger observation_noise or a smaller initial_covariance."
    )


def _projected(state: State, step: Tensor) -> Tensor:
    """Leads back to what constraints allow by the way that P finds cheapest, so other weights make up for it."""

    def project(_: Tensor, step: Tensor) -> Any:
        moved = state.moved(step)
        push = ops.cast(state.flat(state.constrained(moved)) - state.flat(moved), step.dtype)
        normal = state.rescaled(push)
        way = state.covariance.times(normal[None])[:, 0]
        return step + way * ops.divide_no_nan(push @ push, normal @ way)

    constrained = any(weight.constraint for weight in state.weights)
    return ops.fori_loop(0, PROJECTIONS, project, step) if constrained else step


def correct(
    state: State, h: Tensor, e: Tensor, gain: Callable[[Tensor], Tensor] | None, growth: Any, drift: Any
) -> None:
    """One update, from whitened rows `h` in the units of P, and their residuals `e`.

    Args:
        gain: How far a step would lower the cost. While that is under a quarter of what a linear
            model would gain, the observations are trusted four times less.
    """
    check_finite(e, "A residual")
    check_finite(h, "A derivative of the model")
    g = state.covariance.times(h)
    spread, identity = ops.cast(h @ g, "float64"), ops.eye(len(h), dtype="float64")

    def attempt(_: Any, alpha: Tensor, *previous: Tensor) -> tuple[Tensor, ...]:
        alpha *= 4
        whitener = inverse_factor(spread + alpha * identity)
        u = whitener @ e @ whitener
        step = g @ ops.cast(u, g.dtype)
        accepted = ops.isfinite(u @ u) if gain is None else gain(step) >= (e @ e - alpha * alpha * (u @ u)) / 8
        return accepted, alpha, whitener, step

    first = False, ops.cast(1 / 4, "float64"), identity, ops.zeros_like(g[:, 0])
    accepted, alpha, whitener, step = ops.while_loop(lambda done, *_: ~done, attempt, first, MOST_TRIES if gain else 1)
    if gain is None:
        p.check(accepted, alpha, _indefinite)
    state.assign(state.constrained(state.moved(_projected(state, ops.where(accepted, step, 0)))))
    state.covariance.update(Measurement(h, g, whitener, alpha, accepted, growth, drift))
    state.skipped.assign_add(~accepted)


class Update:
    """`options` is the optimizer. Values have a row for each sample, and a column for each of its observations."""

    def __init__(self, options: Any, state: State, lesson: Lesson, outputs: Sequence[Observed]) -> None:
        self.options, self.state, self.lesson, self.outputs = options, state, lesson, outputs
        self.columns = sum(int(output.weights.shape[1]) for output in outputs)
        self.unit_cuts = list(accumulate(output.units for output in outputs))[:-1]

    def run(self) -> None:
        """In successive updates, if one cannot take the whole batch. The last is filled with rows of no weight."""
        self._start()
        self.predict, samples = self.lesson.by_sample(), len(self.outputs[0].targets)
        updates = -(-samples // max(self.state.rows // self.columns, 1))
        size = -(-samples // updates)

        def take(rows: Tensor) -> None:
            real = rows < samples
            batch = self.lesson.inputs, [x.targets for x in self.outputs], [x.weights for x in self.outputs]
            *data, weights = tree.map_structure(lambda x: gather(x, ops.minimum(rows, samples - 1), 0), batch)
            self._learn(data, [ops.where(real[:, None], x, 0) for x in weights], ops.cast(ops.sum(real), "float64"))

        parts = ops.reshape(ops.arange(updates * size), (updates, size))
        if updates == 1:
            take(parts[0])
        else:
            ops.map(take, parts)

    def _start(self) -> None:
        state, started = self.state, set[Any]()
        state.keep_noise_for(sum(output.units for output in self.outputs))
        variances = ops.split(state.spread, self.unit_cuts)
        for index, output in enumerate(self.outputs):
            if isinstance(output, Regression):
                before = variances[index]
                variances[index] = target_variance(output, before, state.samples.value)
                if self.options.initial_covariance is None and output.end.kernel not in started:
                    started.add(output.end.kernel)  # outputs may share it
                    fit_to_targets(state, output, before, variances[index])
        state.spread.assign(ops.concatenate(variances))

    def _measure(self, sample: Any) -> list[Any]:
        """For each output, its signals and their extras, for one sample."""
        x, targets = tree.map_structure(lambda part: part[None], sample)
        y = self.predict(x)
        measured = [
            each.measure(target, y[each.term.output]) for each, target in zip(self.outputs, targets, strict=True)
        ]
        return list(tree.map_structure(lambda part: ops.cast(ops.ravel(part), "float64"), measured))

    def _whiten(self, measured: list[Any], weights: list[Tensor], samples: Tensor) -> list[Whitened]:
        """With the noise brought up to date first."""
        spreads, levels = (ops.split(x, self.unit_cuts) for x in (self.state.spread, self.state.noise))
        for i, output in enumerate(self.outputs):
            if fixed := self.options.observation_noise:
                levels[i] = ops.full_like(levels[i], fixed)
            elif isinstance(output, Regression):
                levels[i] = output.next_noise(measured[i][0], weights[i], levels[i], spreads[i], samples)
        self.state.noise.assign(ops.concatenate(levels))
        parts = zip(self.outputs, measured, levels, strict=True)
        return [output.whiten(signal, extra, noise) for output, (signal, extra), noise in parts]

    def _chosen_columns(self) -> Tensor:
        """All of them or, if they are too many, one at random from each of as many stretches as can be taken."""
        count = min(self.columns, self.state.rows)
        edges = ops.arange(count + 1, dtype="int64") * self.columns // count
        return (
            edges[:-1]
            if count == self.columns
            else random.randint((count,), edges[:-1], edges[1:], seed=self.state.seed)
        )

    def _learn(self, data: Any, weights: list[Tensor], samples: Tensor) -> None:
        state, chosen, seeds = self.state, self._chosen_columns(), self.lesson.seeds()

        def linearize(sample: Any) -> tuple[Any, Tensor]:
            with GradientTape() as tape:
                measured = self._measure(sample)
                signals = ops.concatenate([signal for signal, _ in measured])
            gradients = ops.vectorized_map(partial(element_gradient, tape, signals, state.weights), chosen)
            return measured, state.flat(gradients, 1)

        def rows(parts: Sequence[Tensor]) -> Tensor:
            return ops.ravel(gather(ops.concatenate(parts, 1), chosen, 1))

        with trial():  # so that every try draws the same dropout masks
            measured, jacobian = ops.vectorized_map(linearize, data)
            drawn = [seed.value for seed in seeds]
        variances, pulls, strengths = zip(*self._whiten(measured, weights, samples), strict=True)
        weight = rows(weights)
        root = ops.sqrt(weight / rows(variances))
        h = state.rescaled(ops.reshape(jacobian, (len(root), -1)))
        h = ops.where(weight[:, None] != 0, h * ops.cast(root[:, None], h.dtype), 0)
        e = ops.where(weight != 0, -root * rows(pulls), 0)
        share = samples / len(self.outputs[0].targets) * (len(chosen) / self.columns)  # of the batch's rows
        penalty = next_penalty(self.options, state, ops.mean(ops.stack(strengths)) * share)
        if penalty:
            h, e = ops.concatenate([h, state.rescaled(penalty.jacobian())]), ops.concatenate([e, penalty.residuals()])

        def cost(measured: list[Any]) -> Any:
            each = rows([x.cost(pair[0], r) for x, pair, r in zip(self.outputs, measured, variances, strict=True)])
            total = ops.sum(ops.where(weight != 0, weight * each, 0))
            return total + ops.sum(ops.square(penalty.residuals())) / 2 if penalty else total

        def gain(step: Tensor) -> Any:
            with trial():
                state.assign(state.moved(step))
                return before - cost(ops.vectorized_map(self._measure, data))

        before = cost(measured)
        state.samples.assign_add(ops.cast(samples, "int64"))
        growth = 1 + self.options.fading * samples / (state.samples + FADING_SAMPLES)
        drift = self.options.process_noise * samples / 32 if self.options.process_noise else None
        correct(state, h, e, gain, growth, drift)
        for seed, value in zip(seeds, drawn, strict=True):
            seed.assign(value)
