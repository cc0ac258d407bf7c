"""Batch and layer normalization."""

import json

import numpy as np
import pytest

import lamella
from lamella import Input, layers, ops
from lamella.core.convert import with_mask
from lamella.layers import BatchNormalization, LayerNormalization
from tests.helpers import assert_close, assert_same, floats
from tests.layers.parity import assert_like_keras

MASK = np.array([[1, 1, 0, 0], [1, 1, 1, 1], [0, 1, 0, 1]], bool)
CASES = {
    "batch-rows": (BatchNormalization, {}, (7, 5), None, True),
    "batch-images": (BatchNormalization, {"momentum": 0.6, "epsilon": 0.1}, (3, 4, 2, 5), None, True),
    "batch-first": (BatchNormalization, {"axis": 1, "momentum": 0.5, "scale": False}, (3, 4, 2, 5), None, True),
    "batch-masked": (BatchNormalization, {"momentum": 0.5, "center": False}, (3, 4, 5), MASK, True),
    "batch-inference": (BatchNormalization, {"axis": -2}, (3, 4, 5), MASK, None),
    "batch-frozen": (BatchNormalization, {"trainable": False}, (3, 4, 5), None, True),
    "layer": (LayerNormalization, {}, (3, 4, 5), MASK, None),
    "layer-axes": (LayerNormalization, {"axis": (-1, 1), "epsilon": 0.1}, (3, 4, 2, 5), None, True),
    "layer-plain": (LayerNormalization, {"axis": 1, "center": False, "scale": False}, (3, 4, 5), None, None),
}


@pytest.mark.parametrize(("kind", "options", "shape", "mask", "training"), CASES.values(), ids=CASES)
def test_matches_keras(kind, options, shape, mask, training):
    def make(framework):
        layer = getattr(framework.layers, kind.__name__)(**options)
        return type(layer).from_config(json.loads(json.dumps(layer.get_config())))

    assert_like_keras(make, 2 * floats(*shape) + 1, mask, training)


@pytest.mark.parametrize(("kind", "axis"), [(BatchNormalization, 0), (LayerNormalization, 1)])
def test_a_large_mean_costs_no_accuracy(kind, axis, run):
    layer, x = kind(epsilon=0), 3000 + floats(16, 16)
    exact = x.astype("float64")
    expected = (exact - exact.mean(axis, keepdims=True)) / exact.std(axis, keepdims=True)
    assert_close(run(lambda x: layer(x, training=True), x, batched=1), expected, 2e-3)


def test_second_derivatives_are_exact():
    layer = LayerNormalization(dtype="float64")
    lamella.check_gradients(lamella.grad(lambda x: ops.sum(ops.exp(layer(x)))), [floats(2, 4, dtype="float64")])


def test_a_wholly_masked_batch_moves_no_average(run):
    layer = BatchNormalization(momentum=0.5, moving_mean_initializer="ones")
    y = run(lambda x, mask: layer(with_mask(x, mask), training=True), floats(3, 4, 2), MASK & False, batched=2)
    assert np.isfinite(y).all()
    assert_same(layer.get_weights()[2:], [np.ones(2, "float32")] * 2)


def test_any_length_trains_on_the_same_code(compiled):
    model = lamella.Sequential([Input((None, 3)), BatchNormalization(momentum=0), LayerNormalization()])
    model.compile("sgd", "mse")
    for rows, length in (4, 5), (3, 2), (5, 7):
        x = floats(rows, length, 3, seed=length)
        model.train_on_batch(x, x)
        assert_close(model.get_weights()[2:4], [x.mean((0, 1)), x.var((0, 1))])
    assert len(compiled()) == 1


@pytest.mark.parametrize("trained_before", [False, True])
def test_no_weight_moves_while_frozen(trained_before):
    norm, x = BatchNormalization(), np.float32([[10], [12]])
    model = lamella.Sequential([Input((1,)), norm, layers.Dense(1)])
    norm.trainable = trained_before
    model.compile(lamella.optimizers.SGD(1e-3), "mse")
    if trained_before:
        model.fit(x, x, verbose=0)
        norm.trainable = False
    else:
        assert_close(norm(x, training=True), np.array([[9.995], [11.994]]), 1e-4)
    before = model.get_weights()
    model.fit(x, x, verbose=0)
    assert [(a == b).all() for a, b in zip(before, model.get_weights(), strict=True)] == [True] * 4 + [False] * 2


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: BatchNormalization(momentum=2), "momentum=2, but expected a number from 0 to 1"),
        (lambda: BatchNormalization(axis=(1, 2)), r"axis=\(1, 2\), but expected an integer"),
        (lambda: BatchNormalization(renorm=True), "Unknown argument 'renorm'"),
        (lambda: BatchNormalization(axis=3)(Input((4,))), "In BatchNormalization .* axis=3"),
        (lambda: BatchNormalization()(floats(3, 5, 2), training=True, mask=MASK), r"mask of shape \(3, 4\)"),
        (lambda: LayerNormalization(epsilon=-1), "epsilon=-1"),
        (lambda: LayerNormalization(axis=None), "axis=None"),
        (lambda: LayerNormalization(axis=(1, -1))(Input((4,))), "each axis once"),
        (lambda: LayerNormalization(axis=1)(Input((None, 4))), "known size along axis=1"),
        (lambda: list(map(LayerNormalization(), [Input((4,)), Input((1,))])), r"expected \(4,\) along axis=-1"),
    ],
)
def test_bad_input(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
