"""Built-in layers against the same formulas written as plain loops."""

import numpy as np
import pytest

import lamella
from lamella import layers, ops
from tests.helpers import assert_close, floats


def mapped_conv(x, kernel, bias, stride, dilation, padding):
    spans = [dilation * (k - 1) + 1 for k in kernel.shape[:2]]
    if padding == "same":
        missing = [max((n - 1) // stride * stride + span - n, 0) for n, span in zip(x.shape[1:3], spans, strict=True)]
        x = ops.pad(x, [(0, 0), *[(n // 2, n - n // 2) for n in missing], (0, 0)])
    rows, columns = (stride * ops.arange((n - span) // stride + 1) for n, span in zip(x.shape[1:3], spans, strict=True))

    def at(image, i, j):
        patch = ops.slice(image, (i, j, 0), (*spans, x.shape[3]))[::dilation, ::dilation]
        return ops.tensordot(patch, kernel, 3) + bias

    return ops.map(lambda image: ops.map(lambda i: ops.map(lambda j: at(image, i, j), columns), rows), x)


def looped_lstm(x, kernel, recurrent_kernel, bias):
    def step(t, h, c):
        i, f, g, o = ops.split(x[:, t] @ kernel + h @ recurrent_kernel + bias, 4, -1)
        c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
        return t + 1, ops.sigmoid(o) * ops.tanh(c), c

    start = ops.zeros((x.shape[0], recurrent_kernel.shape[0]))
    return ops.while_loop(lambda t, h, c: t < x.shape[1], step, (0, start, start))[1]


def conv_case(stride, dilation, padding):
    return (
        lambda: layers.Conv2D(3, (3, 2), stride, padding, dilation_rate=dilation),
        lambda *arrays: mapped_conv(*arrays, stride, dilation, padding),
        (2, 6, 5, 2),
    )


RECIPES = {
    "conv-strided": conv_case(2, 1, "same"),
    "conv-dilated": conv_case(1, 2, "valid"),
    "lstm": (lambda: layers.LSTM(4), looped_lstm, (3, 5, 2)),
}


@pytest.mark.parametrize(("make", "recipe", "shape"), RECIPES.values(), ids=RECIPES)
def test_a_recipe_has_the_layer_s_values_and_gradients(make, recipe, shape, run):
    layer, x = make(), floats(*shape)
    direction = floats(*layer(x).shape, seed=1)
    layer.set_weights([floats(*w.shape, seed=2 + i) / 2 for i, w in enumerate(layer.weights)])

    def with_gradients(function, x):
        with lamella.GradientTape() as tape:
            y = function(x)
            total = ops.sum(y * direction)
        return y, tape.gradient(total, [x, *layer.weights])

    actual = run(lambda x: with_gradients(lambda x: recipe(x, *layer.weights), x), x)
    assert_close(actual, with_gradients(layer, ops.array(x)))


def test_dropout_scales_what_it_keeps_and_only_in_training(run):
    whole, shared, ones = layers.Dropout(0.5), layers.Dropout(0.5, (None, 1, 8)), np.ones((6, 5, 8), "float32")
    results = run(lambda x: (whole(x), whole(x, training=True), shared(x, training=True)), ones, batched=1)
    idle, free, tied = map(np.asarray, results)
    assert_close(idle, ones)
    assert set(free.flat) == set(tied.flat) == {0, 2}
    assert (tied == tied[:, :1]).all()
    assert not (free == free[:, :1]).all()


def test_flatten_keeps_the_batch(run):
    assert layers.Flatten()(lamella.Input((1, 1, 4))).shape == (None, 4)
    for rows in 1, 3:
        assert_close(run(layers.Flatten(), floats(rows, 1, 1, 4), batched=1), floats(rows, 4))
