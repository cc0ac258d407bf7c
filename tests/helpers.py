import numpy as np

import lamella
from lamella import layers, tree


def floats(*shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_close(actual, expected, tolerance=1e-5):
    """Equal in shape, NaNs and infinities, and otherwise within `tolerance`, relative and absolute."""
    for a, b in zip(tree.flatten(actual), tree.flatten(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(np.asarray(a, "float64"), np.asarray(b, "float64"), tolerance, tolerance)


def assert_same(actual, expected):
    for a, b in zip(tree.flatten(actual), tree.flatten(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(a), np.asarray(b), strict=True)


def line(weight):
    """The model `y = weight * x`."""
    start = lamella.initializers.Constant(weight)
    return lamella.Sequential([lamella.Input((1,)), layers.Dense(1, use_bias=False, kernel_initializer=start)])


def classifier(framework=lamella, dropout=0.0):
    L = framework.layers
    return framework.Sequential([L.Input((6,)), L.Dense(16, "tanh"), L.Dropout(dropout), L.Dense(3, "softmax")])


def labelled(rows=50):
    x = floats(rows, 6)
    return x, x[:, :3].argmax(1)
