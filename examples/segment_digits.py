"""Reads strips of handwritten digits one column at a time, with a GRU over each window of 8 columns.

The digits, by Alpaydin and Kaynak, come with scikit-learn. Each is 8 columns of 8 pixels.
"""

import argparse
import sys

import numpy as np
from sklearn.datasets import load_digits

import lamella
from lamella import layers

LEAST_ACCURACY = 0.90
BLANK, PADDING, MOST_DIGITS = 10, -1.0, 6


def strips(rng: np.random.Generator, images: np.ndarray, digits: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """Padded strips of 2 to 6 digits, and a label for each column: the digit on its last, and otherwise blank."""
    chosen = rng.integers(len(images), size=(count, MOST_DIGITS))
    used = np.arange(MOST_DIGITS) < rng.integers(2, MOST_DIGITS + 1, (count, 1))
    columns = np.where(used[..., None, None], images[chosen].swapaxes(2, 3), PADDING)
    labels = np.full((count, MOST_DIGITS, 8), BLANK)
    labels[..., -1] = np.where(used, digits[chosen], BLANK)
    return columns.reshape(count, -1, 8), labels.reshape(count, -1)


def network() -> lamella.Model:
    columns = lamella.Input((None, 8))
    x = layers.Masking(PADDING)(columns)  # not 0, since a digit has empty columns
    windows = layers.GRU(32, return_sequences=True)(layers.SegmentInput(8)(x))
    return lamella.Model(columns, layers.Dense(11, "softmax")(layers.UnsegmentInput()([windows, x])))


def train(seed: int = 0) -> float:
    """The accuracy on the last columns of digits that the network has not seen."""
    lamella.utils.set_random_seed(seed)
    rng, data = np.random.default_rng(seed), load_digits()
    images, held_out = data.images / 16, np.arange(len(data.images)) % 5 == 0

    model = network()
    model.compile(lamella.optimizers.Adam(1e-2), "sparse_categorical_crossentropy")
    model.fit(*strips(rng, images[~held_out], data.target[~held_out], 400 * 16), batch_size=16, verbose=0)

    columns, labels = strips(rng, images[held_out], data.target[held_out], 500)
    return float((model.predict(columns, verbose=0).argmax(-1) == labels)[labels != BLANK].mean())


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    accuracy = train(parser.parse_args(arguments).seed)
    print(f"Held-out accuracy on last columns: {accuracy:.1%}")
    if accuracy < LEAST_ACCURACY:
        sys.exit(f"Expected at least {LEAST_ACCURACY:.0%}.")


if __name__ == "__main__":
    main()
