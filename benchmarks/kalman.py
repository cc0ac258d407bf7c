"""The Kalman filter beside Adam. Run from the repository's root, on an idle machine.

python -m benchmarks.kalman tasks    held-out error on seven tasks
python -m benchmarks.kalman race     time to the error of tuned Adam; needs torch, and keras with jax
python -m benchmarks.kalman scale    time a step, and peak memory, of the low-rank form
"""

import math
import multiprocessing
import os
import resource
import sys
import time
from itertools import pairwise, product

import numpy as np

import lamella
from benchmarks.kalman_tasks import TASKS

SEEDS, EPOCHS, RATES = range(5), 300, (1e-3, 3e-3, 1e-2)


def tasks():
    for name, make in TASKS.items():
        task = make()
        ours = np.median([task.errors(lamella, "ekf", seed, 10) for seed in SEEDS], 0)[[0, 2, 9]]
        adam = np.median([task.errors(lamella, "adam", seed, 100) for seed in SEEDS], 0)[[9, 99]]
        marks = np.round(task.marks, 4)
        print(f"{name:13} EKF at 1, 3, 10 epochs: {ours.round(4)}, marks {marks}; Adam at 10, 100: {adam.round(4)}")


def keras_epoch(keras, task, optimizer, **options):
    """Seconds an epoch of one `fit`, once it is compiled."""
    ends = []

    class Clock(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            ends.append(time.perf_counter())

    model = task.model(keras, optimizer, 0, **options)
    model.fit(task.x[: task.train], task.y[: task.train], epochs=12, verbose=0, callbacks=[Clock()])
    return np.median(np.diff(ends[1:]))


def torch_epoch(task):
    import torch

    layers = [
        part for a, b in pairwise((task.x.shape[1], *task.widths)) for part in (torch.nn.Linear(a, b), torch.nn.Tanh())
    ]
    model, ends = torch.nn.Sequential(*layers[:-1]), []
    optimizer, x, y = torch.optim.Adam(model.parameters(), fused=True), *map(torch.from_numpy, (task.x, task.y))
    for _ in range(12):
        for rows in torch.randperm(task.train).split(32):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
        ends.append(time.perf_counter())
    return np.median(np.diff(ends[1:]))


def race():
    """Adam gets standardized targets and its best rate. Each side's time is its epochs times its time an epoch."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    for name in "mackey_glass", "friedman":
        task, scaled = TASKS[name](), TASKS[name]()
        spread = task.y[: task.train].std()
        scaled.y = (task.y - task.y[: task.train].mean()) / spread
        curves = [
            spread
            * np.median([scaled.errors(lamella, lamella.optimizers.Adam(rate), seed, EPOCHS) for seed in SEEDS], 0)
            for rate in RATES
        ]
        goal = min(curve[-1] for curve in curves)
        first = min(np.argmax(curve <= goal) + 1 for curve in curves if curve.min() <= goal)
        ours = np.median([task.errors(lamella, "ekf", seed, 20) for seed in SEEDS], 0)
        if ours.min() > goal:
            sys.exit(f"The filter never reached {goal:.4g} on {name}.")
        epochs = np.argmax(ours <= goal) + 1
        seconds = epochs * keras_epoch(lamella, task, "ekf")
        print(f"{name}: RMSE {goal:.4g}. EKF: {epochs} epochs, {1e3 * seconds:.1f} ms. Adam first at {first}.")
        peers = {
            "PyTorch": torch_epoch(task),
            "Keras": keras_epoch(keras, task, "adam"),
            "Keras, steps_per_execution=32": keras_epoch(keras, task, "adam", steps_per_execution=32),
            "lamella's Adam": keras_epoch(lamella, task, "adam"),
        }
        for peer, each in peers.items():
            print(
                f"  {peer:30} {1e3 * each:6.2f} ms an epoch: {EPOCHS * each / seconds:6.1f}x at {EPOCHS}, "
                f"{first * each / seconds:6.1f}x at {first}"
            )


def scale_of(width, batch):
    x = np.random.default_rng(0).standard_normal((1020, 98), "float32")
    y = np.tanh(x[:, :4].sum(1, keepdims=True))
    model = lamella.Sequential([lamella.Input((98,)), lamella.layers.Dense(width, "tanh"), lamella.layers.Dense(1)])
    model.compile("ekf", "mse")
    first, start = model.fit(x, y, batch, verbose=0).history["loss"][0], time.perf_counter()
    last = model.fit(x, y, batch, epochs=2, verbose=0).history["loss"][-1]
    step = (time.perf_counter() - start) / 2 / math.ceil(len(x) / batch)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    figures = f"{1e3 * step:.0f} ms a step, {peak:.0f} MiB, loss {first:.3f} then {last:.3f}"
    print(f"batch {batch}, {model.count_params():,} weights: {figures}")


def scale():
    """Each in a process of its own, for its peak memory."""
    for batch, width in product((32, 128), (125, 250, 500, 1000)):
        process = multiprocessing.Process(target=scale_of, args=(width, batch))
        process.start()
        process.join()


if __name__ == "__main__":
    {"tasks": tasks, "race": race, "scale": scale}[sys.argv[1]]()
