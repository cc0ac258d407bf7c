"""The CUDA renderer without a GPU: its kernels run on the host, and must give the eager result."""

import shutil
import sys

import numpy as np
import pytest

import lamella
from lamella import layers, ops
from lamella.core.compiler import build
from tests.core import test_control_flow as loops
from tests.core.emulation import Emulated
from tests.helpers import assert_close, floats

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++"),
]


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
    monkeypatch.setattr(build, "CpuExecutable", Emulated)
    monkeypatch.setattr(build, "_built", type(build._built)())


MODELS = {
    "dense": ((20,), lambda: [layers.Dense(40, "gelu"), layers.Dropout(0.3), layers.Maxout(10)]),
    "convolution": (
        (6, 7, 3),
        lambda: [layers.Conv2D(9, 3, 2, "same"), layers.BatchNormalization(), layers.MaxPool2D()],
    ),
    "recurrent": ((5, 3), lambda: [layers.Masking(), layers.Bidirectional(layers.LSTM(70, dropout=0.2))]),
    "neural-gpu": ((4, 6), lambda: [layers.NeuralGPU(6, dropout=0.1, diagonal=True, recompute=True), layers.GRU(3)]),
}


@pytest.mark.parametrize(("shape", "parts"), MODELS.values(), ids=MODELS)
def test_training_matches_eager(shape, parts):
    def trained(eagerly):
        lamella.utils.set_random_seed(0)
        model = lamella.Sequential([lamella.Input(shape), *parts(), layers.Flatten(), layers.Dense(3, "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy", run_eagerly=eagerly)
        return model.fit(floats(19, *shape), np.arange(19) % 3, 16, verbose=0).history, model.get_weights()

    assert_close(trained(False), trained(True), 1e-4)


@pytest.mark.parametrize("function", [loops.counted, loops.recomputed, loops.mapped_folds, loops.sliced_weights])
def test_loops_match_eager(function):
    both = lamella.value_and_grad(
        lambda *xs: sum(ops.sum(ops.tanh(y)) for y in lamella.tree.flatten(function(*xs))), (0, 1)
    )
    inputs = floats(5, 4, 3, dtype="float64"), floats(3, 3, seed=1, dtype="float64") / 2
    assert_close(lamella.jit(both, batched=1)(*inputs), both(*inputs), 1e-10)


def test_a_small_recurrence_takes_as_many_launches_at_any_length(compiled):
    for length in 3, 30:
        model = lamella.Sequential([lamella.Input((length, 3)), layers.GRU(4)])
        model.compile("sgd", "mse")
        model.train_on_batch(floats(2, length, 3), floats(2, 4))
    short, long = (len(list(each.module.launches({"batch": 2}))) for each in compiled())
    assert short == long
