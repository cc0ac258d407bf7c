"""Reads 8x8 digits row by row with two stacked LSTM cells, in both of `MultiRNNCell`'s state modes.

The digits, by Alpaydin and Kaynak, come with scikit-learn.
"""

import sys

import numpy as np
from sklearn.datasets import load_digits

import lamella
from lamella import layers

LEAST_ACCURACY = 0.92


def network(state_is_tuple: bool) -> lamella.Model:
    cell = layers.MultiRNNCell([layers.LSTMCell(64), layers.LSTMCell(64)], state_is_tuple)
    return lamella.Sequential([lamella.Input((8, 8)), layers.RNN(cell), layers.Dense(10, activation="softmax")])


def held_out_accuracy(state_is_tuple: bool, seed: int) -> float:
    lamella.utils.set_random_seed(seed)
    data = load_digits()
    rows, digits, held_out = data.images / 16, data.target, np.arange(len(data.target)) % 5 == 0

    model = network(state_is_tuple)
    model.compile(lamella.optimizers.Adam(5e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(rows[~held_out], digits[~held_out], batch_size=32, epochs=20, verbose=0)
    return model.evaluate(rows[held_out], digits[held_out], verbose=0)[1]


def main(seed: int = 0) -> None:
    for state_is_tuple in True, False:
        runs = [held_out_accuracy(state_is_tuple, seed + run) for run in range(3)]
        each = ", ".join(f"{accuracy:.1%}" for accuracy in runs)
        print(f"state_is_tuple={state_is_tuple}: median held-out accuracy {np.median(runs):.1%} ({each})")
        if np.median(runs) < LEAST_ACCURACY:
            sys.exit(f"Expected at least {LEAST_ACCURACY:.0%}.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
