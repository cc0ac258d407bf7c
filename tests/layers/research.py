"""What the tests of the research layers share."""

import pytest

import lamella
from tests.helpers import assert_same, floats

each_seed = pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))])


def randomized(layer, *shapes, spread=0.5):
    layer.build(*shapes)
    for seed, weight in enumerate(layer.trainable_weights):
        weight.assign(spread * floats(*weight.shape, seed=seed + 10))
    return layer


def reloaded(model, folder):
    model.save(folder / "model.keras")
    twin = lamella.saving.load_model(folder / "model.keras")
    assert_same(twin.get_weights(), model.get_weights())
    return twin


def trained(model, x, y, epochs, loss="mse", rate=0.01, batch_size=32):
    model.compile(lamella.optimizers.Adam(rate), loss)
    model.fit(x, y, batch_size, epochs=epochs, verbose=0)
    return model
