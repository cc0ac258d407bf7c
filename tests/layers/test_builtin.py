"""The built-in layers, activations, initializers, regularizers and constraints, against Keras where it has them."""

import json

import numpy as np
import pytest

import lamella
from lamella import Input, layers, ops
from tests.helpers import assert_close, floats
from tests.layers.test_layer import MaskZeros

UNCOMPARED = "get", "serialize", "deserialize", "Initializer", "saturating_sigmoid"
LAYERS = {
    "dense": ("Dense", {"units": 5, "activation": "tanh", "bias_initializer": "random_normal"}),
    "dense-plain": (
        "Dense",
        {"units": 1, "use_bias": False, "kernel_regularizer": "l2", "kernel_constraint": "max_norm"},
    ),
    "dropout": ("Dropout", {"rate": 0.5}),
    "flatten": ("Flatten", {}),
    "flatten-first": ("Flatten", {"data_format": "channels_first"}),
    "reshape": ("Reshape", {"target_shape": (-1, 2)}),
    **{name: ("Activation", {"activation": name}) for name in lamella.activations.__all__ if name not in UNCOMPARED},
}


@pytest.mark.parametrize(("name", "options"), LAYERS.values(), ids=LAYERS)
def test_layers_match_keras(name, options, run, keras):
    jax, x = pytest.importorskip("jax"), 3 * floats(2, 3, 4)
    ours, theirs = getattr(layers, name)(**options), getattr(keras.layers, name)(**options)
    ours = type(ours).from_config(json.loads(json.dumps(ours.get_config())))
    assert ours(Input((3, 4))).shape == theirs(keras.Input((3, 4))).shape
    theirs.set_weights(ours.get_weights())
    assert_close(run(ours, x, batched=1), theirs(x))
    gradient = run(lamella.grad(lambda x: ops.sum(ops.tanh(ours(x)))), x, batched=1)
    assert_close(gradient, jax.grad(lambda x: jax.numpy.tanh(theirs(x)).sum())(x))


@pytest.mark.parametrize(
    "options", [{"negative_slope": 0.1}, {"max_value": 1.0}, {"threshold": 0.5, "negative_slope": 0.2}]
)
def test_relu_options(options, keras):
    assert_close(lamella.activations.relu(floats(20), **options), keras.activations.relu(floats(20), **options))


@pytest.mark.parametrize("name", [name for name in lamella.initializers.__all__ if name not in UNCOMPARED])
def test_initializers_spread_as_in_keras(name, keras):
    shape = (100, 200) if name == "Identity" else (3, 100, 200)
    ours, theirs = (np.asarray(module.initializers.get(name)(shape)) for module in (lamella, keras))
    quantiles = [0.001, 0.1, 0.3, 0.5, 0.9, 0.999]
    np.testing.assert_allclose(np.quantile(ours, quantiles), np.quantile(theirs, quantiles), atol=0.2 * theirs.std())
    assert ours.std() == pytest.approx(theirs.std(), rel=0.02)


def test_orthogonal():
    matrix = lamella.initializers.Orthogonal(gain=2)((3, 8)).numpy()
    assert_close(matrix @ matrix.T, 4 * np.eye(3))


@pytest.mark.parametrize(
    ("module", "name", "args"),
    [
        ("regularizers", "L1", ()),
        ("regularizers", "l2", (0.3,)),
        ("regularizers", "l1_l2", (0.1, 0.2)),
        ("constraints", "MaxNorm", (1.5,)),
        ("constraints", "unit_norm", (1,)),
        ("constraints", "NonNeg", ()),
    ],
)
def test_penalties_and_constraints_match_keras(module, name, args, keras):
    assert_close(*(getattr(getattr(framework, module), name)(*args)(floats(3, 4)) for framework in (lamella, keras)))


def test_dropout_scales_and_shares_draws(run):
    layer = layers.Dropout(0.75, (None, 1, None))
    y = run(lambda x: layer(x, training=True), np.ones((50, 4, 20), "float32"), batched=1).numpy()
    assert set(y.flat) == {0, 4}
    assert (y == y[:, :1]).all()
    assert y.mean() == pytest.approx(1, abs=0.15)


class TestMaxout:
    x = np.float32([[1, 5, 2, 8, 3, 4]])

    def test_worked_examples(self, run):
        assert_close(run(layers.Maxout(2), self.x), np.array([[5, 8]]))
        assert_close(run(layers.Maxout(group_size=2), self.x), np.array([[5, 8, 4]]))
        assert_close(run(lamella.grad(lambda x: ops.sum(ops.maxout(x, 2))), self.x), np.array([[0, 1, 0, 1, 0, 0]]))

    def test_groups_lie_right_after_the_axis(self, run):
        assert_close(run(layers.Maxout(2, axis=1), np.arange(8.0).reshape(1, 4, 2)), np.array([[[2, 3], [6, 7]]]))

    def test_ties_share(self, run):
        gradient = run(lamella.grad(lambda x: ops.sum(ops.maxout(x, 1))), np.float32([[2, 2, 1, 2]]))
        assert_close(gradient, np.array([[1, 1, 0, 1]]) / 3)

    def test_the_mask_passes_unless_its_axis_is_grouped(self):
        x = MaskZeros()(floats(2, 4, 6))
        assert layers.Maxout(3)(x)._keras_mask.shape == (2, 4)
        assert layers.Maxout(2, axis=1)(x)._keras_mask is None

    def test_unknown_batch_and_time(self):
        assert layers.Maxout(group_size=3)(Input((None, 6))).shape == (None, None, 2)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"num_units": 4}, "6 channels .* multiple of 4"),
            ({}, "exactly one"),
            ({"num_units": 2, "group_size": 3}, "exactly one"),
            ({"num_units": 0}, "positive"),
            ({"num_units": 1, "axis": 0}, "batch axis"),
            ({"num_units": 1, "axis": -3}, "batch axis"),
            ({"num_units": 2, "axis": 1}, "a fixed multiple"),
        ],
    )
    def test_bad_arguments(self, options, message):
        with pytest.raises(ValueError, match=message):
            layers.Maxout(**options)(Input((None, 6)))
