"""Forecasts a noisy Mackey-Glass series six steps ahead, trained by the Kalman filter and by Adam."""

import argparse
import time

import numpy as np

import lamella
from lamella import layers

TRAINING_ROWS, NOISE = 1000, 0.01
EPOCHS = {"ekf": 5, "adam": 1000}


def windows(seed: int) -> tuple[np.ndarray, np.ndarray]:
    series = [1.2] * 18
    while len(series) < 1706:
        series.append(0.9 * series[-1] + 0.2 * series[-18] / (1 + series[-18] ** 10))
    noisy, t = series + NOISE * np.random.default_rng(seed).standard_normal(len(series)), np.arange(200, 1700)
    x = noisy[t[:, None] - [0, 6, 12, 18]]
    return (x - x[:TRAINING_ROWS].mean(0)) / x[:TRAINING_ROWS].std(0), noisy[t + 6, None]


class Race(lamella.callbacks.Callback):
    """Notes the held-out error against the time spent training."""

    def __init__(self, x: np.ndarray, y: np.ndarray) -> None:
        super().__init__()
        self.held_out, self.seconds, self.errors = (x, y), [], []

    def on_epoch_begin(self, epoch: int, logs: dict | None = None) -> None:
        self.start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        self.seconds.append(time.perf_counter() - self.start)
        self.errors.append(self.model.evaluate(*self.held_out, batch_size=500, verbose=0) ** 0.5)

    def times(self) -> np.ndarray:
        """Every epoch counts as a typical one, since the first also compiles."""
        return np.median(self.seconds) * np.arange(1, len(self.seconds) + 1)


def train(optimizer: str, x: np.ndarray, y: np.ndarray, seed: int) -> tuple[lamella.Model, Race]:
    lamella.utils.set_random_seed(seed)
    hidden = [layers.Dense(16, "tanh"), layers.Dense(16, "tanh")]
    model, race = (
        lamella.Sequential([lamella.Input((4,)), *hidden, layers.Dense(1)]),
        Race(x[TRAINING_ROWS:], y[TRAINING_ROWS:]),
    )
    model.compile(optimizer, "mse")
    model.fit(x[:TRAINING_ROWS], y[:TRAINING_ROWS], epochs=EPOCHS[optimizer], callbacks=[race], verbose=0)
    return model, race


def draw(races: dict[str, Race], y: np.ndarray, mean: np.ndarray, deviation: np.ndarray, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((12, 4.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, race in races.items():
        left.loglog(race.times(), race.errors, ".-" if name == "ekf" else "-", label=name)
    left.set(xlabel="seconds of training", ylabel="held-out RMSE")
    steps = np.arange(100)
    right.fill_between(
        steps, (mean - 1.96 * deviation)[steps, 0], (mean + 1.96 * deviation)[steps, 0], alpha=0.4, label="95% band"
    )
    right.plot(steps, y[steps], "k.", markersize=3, label="held out")
    right.set(xlabel="step", title="The filter's forecast")
    left.legend()
    right.legend()
    figure.savefig(path)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", metavar="PATH", help="draw the errors and the forecast there; needs matplotlib")
    options = parser.parse_args(arguments)
    (x, y), models, races = windows(options.seed), {}, {}
    for name, epochs in EPOCHS.items():
        models[name], races[name] = train(name, x, y, options.seed)
        print(f"{name}: RMSE {races[name].errors[-1]:.4f} after {epochs} epochs, {races[name].times()[-1]:.2f} s")
    mean, deviation = models["ekf"].predict(x[TRAINING_ROWS:], verbose=0, return_std=True)
    print(f"Its 95% band holds {np.mean(abs(mean - y[TRAINING_ROWS:]) < 1.96 * deviation):.0%} of the held-out values.")
    if options.picture:
        draw(races, y[TRAINING_ROWS:], mean, deviation, options.picture)


if __name__ == "__main__":
    main()
