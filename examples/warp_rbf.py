"""Learns, through `WarpRBF`, to tell how a sphere was warped. The network never sees the true amounts.

It guesses them from how the points moved, and is scored on how well its guess warps the sphere again.
"""

import argparse
import sys

import numpy as np

import lamella
from lamella import layers, ops

GREATEST_ERROR = 0.03
KEYPOINTS = np.concatenate([np.eye(3), -np.eye(3)])
BATCHES, BATCH_SIZE = 1000, 32


def train(seed: int = 0, picture: str | None = None) -> float:
    """The mean error of the amounts that the trained network guesses for new warps."""
    lamella.utils.set_random_seed(seed)
    rng = np.random.default_rng(seed)
    sphere = rng.standard_normal((200, 3), "float32")
    sphere /= np.linalg.norm(sphere, axis=1, keepdims=True)
    warp = layers.WarpRBF(keypoints=KEYPOINTS, warp_vectors=KEYPOINTS / 2)

    given = lamella.Input((6,))
    warper = lamella.Model(given, warp([sphere, given]))
    amounts = rng.uniform(-1, 1, (BATCHES * BATCH_SIZE + 1000, 6))
    shapes, held_out = np.split(warper.predict(amounts, 500, verbose=0), [-1000])

    points = lamella.Input((200, 3))
    guess = layers.Dense(6)(layers.Dense(64, "tanh")(layers.Flatten()(ops.subtract(points, sphere))))
    model = lamella.Model(points, warper(guess))
    model.compile(lamella.optimizers.Adam(1e-3), "mse")
    model.fit(shapes, shapes, BATCH_SIZE, verbose=0)

    guessed = lamella.Model(points, guess).predict(held_out, verbose=0)
    if picture:
        draw(sphere, held_out[:3], warper.predict(guessed[:3], verbose=0), picture)
    return float(np.abs(guessed - amounts[-1000:]).mean())


def draw(sphere: np.ndarray, warped: np.ndarray, again: np.ndarray, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((12, 4.4), layout="constrained")
    for axes, target, guess in zip(figure.subplots(1, len(warped)), warped, again, strict=True):
        axes.quiver(*sphere.T[:2], *(target - sphere).T[:2], angles="xy", scale_units="xy", scale=1, color="silver")
        axes.scatter(*target.T[:2], 30, "none", edgecolors="tab:blue", label="warped")
        axes.scatter(*guess.T[:2], 5, "tab:red", label="warped by the guessed amounts")
        axes.scatter(*KEYPOINTS.T[:2], 60, "black", marker="x", label="keypoints")
        axes.set(aspect="equal", xlim=(-1.6, 1.6), ylim=(-1.6, 1.6))
    figure.suptitle("Three new warps of the sphere, seen from above")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", metavar="PATH", help="draw three warps there; needs matplotlib")
    error = train(**vars(parser.parse_args(arguments)))
    print(f"Mean error of the amounts, which lie from -1 to 1: {error:.4f}")
    if not error <= GREATEST_ERROR:
        sys.exit(f"Expected at most {GREATEST_ERROR}.")


if __name__ == "__main__":
    main()
