"""Seven small tasks on which the Kalman filter is measured. The real data come with scikit-learn and statsmodels."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np


@dataclass
class Task:
    """`marks` are the held-out errors, after 3 and 10 epochs, that the filter must stay within."""

    x: np.ndarray
    y: np.ndarray
    train: int
    widths: tuple[int, ...]
    activation: str
    marks: tuple[float, float]
    loss: str = "mse"
    standardize: bool = True

    def __post_init__(self):
        seen = self.x[: self.train]
        self.x = ((self.x - seen.mean(0)) / seen.std(0) if self.standardize else self.x).astype("float32")
        self.y = self.y.astype("float32")[:, None]

    def weights(self, seed):
        """Glorot-uniform kernels and zero biases."""
        rng = np.random.default_rng(seed)
        return [
            array.astype("float32")
            for a, b in pairwise((self.x.shape[1], *self.widths))
            for array in (rng.uniform(-1, 1, (a, b)) * np.sqrt(6 / (a + b)), np.zeros(b))
        ]

    def model(self, keras, optimizer, seed, **options):
        last = {"mse": None, "binary_crossentropy": "sigmoid"}.get(self.loss, "softmax")
        hidden = [keras.layers.Dense(width, self.activation) for width in self.widths[:-1]]
        model = keras.Sequential([keras.Input(self.x.shape[1:]), *hidden, keras.layers.Dense(self.widths[-1], last)])
        model.set_weights(self.weights(seed))
        model.compile(optimizer, self.loss, **options)
        return model

    def error(self, model):
        """Held out: the root mean squared error, or the log loss."""
        loss = model.evaluate(self.x[self.train :], self.y[self.train :], batch_size=len(self.x), verbose=0)
        return loss**0.5 if self.loss == "mse" else loss

    def errors(self, keras, optimizer, seed, epochs):
        """After each epoch."""
        model, rng, errors = self.model(keras, optimizer, seed), np.random.default_rng(100 + seed), []
        for _ in range(epochs):
            rows = rng.permutation(self.train)
            model.fit(self.x[rows], self.y[rows], shuffle=False, verbose=0)
            errors.append(self.error(model))
        return errors


def mackey_glass():
    x = [1.2] * 18
    while len(x) < 1706:
        x.append(0.9 * x[-1] + 0.2 * x[-18] / (1 + x[-18] ** 10))
    x, t = np.array(x), np.arange(200, 1700)
    return Task(x[t[:, None] - [0, 6, 12, 18]], x[t + 6], 1000, (16, 16, 1), "tanh", (1.2 * 0.0042, 1.2 * 0.0032))


def friedman():
    rng = np.random.default_rng(0)
    x = rng.random((3000, 10))
    y = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]
    return Task(x, y + rng.normal(size=3000), 2000, (32, 1), "tanh", (1.2 * 1.15, 1.2 * 1.16))


def _shuffled(name):
    from sklearn import datasets

    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    return x[order], y[order]


def diabetes():
    return Task(*_shuffled("diabetes"), 342, (32, 1), "relu", (1.2 * 56.1, 1.2 * 63.2))


def sunspots():
    from statsmodels.datasets import sunspots

    years = np.lib.stride_tricks.sliding_window_view(sunspots.load_pandas().data["SUNACTIVITY"].to_numpy(), 10)
    return Task(years[:, :9], years[:, 9], 220, (16, 1), "tanh", (1.2 * 21.6, 1.2 * 22.3))


def digits():
    x, y = _shuffled("digits")
    marks = 1.5 * 0.102, 1.5 * 0.065
    return Task(x / 16, y, 1297, (16, 10), "relu", marks, "sparse_categorical_crossentropy", standardize=False)


def cancer():
    return Task(*_shuffled("breast_cancer"), 400, (16, 1), "relu", (1.5 * 0.080, 1.5 * 0.093), "binary_crossentropy")


def spirals():
    rng = np.random.default_rng(0)
    t, y = 1 + 3 * np.pi * np.sqrt(rng.random(2000)), np.arange(2000) % 2
    x = t[:, None] * np.stack([np.cos(t + np.pi * y), np.sin(t + np.pi * y)], 1) + 0.3 * rng.normal(size=(2000, 2))
    return Task(x, y, 1000, (16, 16, 1), "tanh", (1.5 * 0.034, 1.5 * 0.0046), "binary_crossentropy")


TASKS = {task.__name__: task for task in (mackey_glass, friedman, diabetes, sunspots, digits, cancer, spirals)}
