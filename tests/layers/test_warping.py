"""WarpRBF against worked examples and a loop in NumPy."""

import json

import numpy as np
import pytest

import lamella
from lamella import Input, layers, ops
from lamella.core.convert import with_mask
from tests.helpers import assert_close, assert_same, floats

CORNERS = np.float32([[0, 0], [1, 0]])


def worked(**options):
    return layers.WarpRBF(keypoints=CORNERS, warp_vectors=np.eye(2), **options)


def reference(vertices, amounts, keypoints, vectors, gamma):
    moved = np.array(np.broadcast_to(vertices, (len(amounts), *vertices.shape[-2:])), "float64")
    for b, i in np.ndindex(moved.shape[:2]):
        for k, (center, vector) in enumerate(zip(keypoints, vectors, strict=True)):
            moved[b, i] += amounts[b].flat[k] * np.exp(-gamma * np.linalg.norm(moved[b, i] - center) ** 2) * vector
    return moved


def test_worked_example(run):
    moved, strengths = run(worked(return_strengths=True), [CORNERS, np.float32([[0.5, 2], [0, 0]])])
    assert_close(moved, np.array([[[0.5, 1.374579], [1.111565, 1.963006]], CORNERS]))
    assert_close(strengths, np.array([[[0.495246], [0.499937]], [[-0.5], [-0.5]]]))


@pytest.mark.parametrize(("vertices", "amounts"), [((7, 3), (5, 4)), ((5, 7, 3), (5, 4, 1))])
def test_matches_numpy(vertices, amounts, run):
    v, p, c, u = floats(*vertices), floats(*amounts, seed=1), floats(4, 3, seed=2), floats(4, 3, seed=3)
    layer = layers.WarpRBF(keypoints=c, warp_vectors=u, gamma=0.4)
    assert_close(run(lambda p, v: layer([v, p]), p, v, batched=len(vertices) - 1), reference(v, p, c, u, 0.4))


def test_a_point_at_the_origin_moves_along_the_vector(run):
    layer = layers.WarpRBF(keypoints=[[0, 0]], warp_vectors=[[3, -1]])
    assert_close(run(layer, [np.zeros((1, 2), "float32"), np.float32([[2]])]), np.array([[[6, -2]]]))


def test_gradients_are_right_even_on_a_keypoint():
    layer = layers.WarpRBF(2, return_strengths=True, dtype="float64")
    v, p = CORNERS.astype("float64"), floats(3, 2, dtype="float64")
    layer([v, p])
    layer.set_weights([v, floats(2, 2, seed=1)])
    lamella.check_gradients(lambda v, p: layer([v, p]), [v, p], layer.weights)

    def gradients(p, v):
        with lamella.GradientTape() as tape:
            total = sum(ops.sum(ops.tanh(y)) for y in layer([v, p]))
        return tape.gradient(total, [v, p, *layer.weights])

    assert_close(lamella.jit(gradients, 1)(p, v), gradients(ops.array(p), ops.array(v)), 1e-10)


def test_given_arrays_are_fixed_and_the_others_start_small():
    layer = layers.WarpRBF(keypoints=floats(50, 3))
    layer([floats(4, 3), floats(2, 50)])
    assert [w.name for w in layer.trainable_weights] == ["warp_vectors"]
    assert_same(layer.non_trainable_weights, [floats(50, 3)])
    assert 0.045 < np.abs(layer.trainable_weights[0].numpy()).max() <= 0.05


def test_strengths_are_not_kept_on_the_layer():
    layer = worked(return_strengths=True)
    layer([CORNERS, floats(1, 2)])
    assert not any(isinstance(value, lamella.Tensor) for value in vars(layer).values())


@pytest.mark.parametrize("mask", [np.array([True, False]), np.array([[True, False], [False, False], [True, True]])])
def test_the_mask_of_the_vertices_passes(mask, run):
    layer = worked(return_strengths=True)

    def masks(v, p, mask):
        return [y._keras_mask for y in layer([with_mask(v, mask), p])]

    assert_same(run(masks, floats(*mask.shape, 2), floats(3, 2), mask), [np.broadcast_to(mask, (3, 2))] * 2)
    assert worked()([ops.array(CORNERS), with_mask(ops.ones((1, 2)), [[True, False]])])._keras_mask is None


def sequential():
    return lamella.Sequential([layers.WarpRBF(4), layers.Dense(3)])


def functional():
    inputs = [Input((None, 3)), Input((4,))]
    return lamella.Model(inputs, layers.WarpRBF(4)(inputs))


class Subclassed(lamella.Model):
    def __init__(self):
        super().__init__()
        self.warp = layers.WarpRBF(keypoints=floats(4, 3, seed=2))

    def call(self, inputs):
        return self.warp(inputs)


@pytest.mark.parametrize("make", [sequential, functional, Subclassed])
def test_models_train_take_any_size_and_reload(make, tmp_path):
    model, twin, x = make(), make(), [floats(20, 6, 3), floats(20, 4, seed=1)]
    model.compile(lamella.optimizers.Adam(0.05), "mse")
    y = reference(*x, floats(4, 3, seed=2), floats(4, 3, seed=3), 1.5)
    losses = model.fit(x, y, 8, epochs=20, verbose=0).history["loss"]
    assert losses[-1] < 0.8 * losses[0]
    model.save_weights(tmp_path / "m.weights.h5")
    longer = [floats(3, 9, 3), floats(3, 4)]
    twin(longer)
    twin.load_weights(tmp_path / "m.weights.h5")
    assert_close(model.predict(longer, verbose=0), twin(longer))


def test_shared_vertices_in_a_functional_model():
    amounts = Input((2,))
    model = lamella.Model(amounts, worked(return_strengths=True)([CORNERS, amounts]))
    assert model.output_shape == ((None, 2, 2), (None, 2, 1))
    assert_close(model.predict(floats(5, 2), verbose=0)[0], reference(CORNERS, floats(5, 2), CORNERS, np.eye(2), 1.5))


def test_config():
    layer, x = worked(gamma=0.7, return_strengths=True), [floats(4, 2), floats(3, 2)]
    assert_same(layers.WarpRBF.from_config(json.loads(json.dumps(layer.get_config())))(x), layer(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "num_warps=None"),
        ({"num_warps": 0}, "num_warps=0"),
        ({"num_warps": 2, "gamma": -1}, "gamma=-1"),
        ({"keypoints": [1, 2]}, r"keypoints of shape \(2,\), but expected \(K, D\)"),
        ({"num_warps": 3, "keypoints": CORNERS}, r"shape \(2, 2\), but expected \(3, D\)"),
        ({"keypoints": CORNERS, "warp_vectors": np.ones((3, 2))}, r"shape \(3, 2\), but expected \(2, 2\)"),
        ({"keypoints": CORNERS, "warp_vectors": np.ones((2, 3))}, r"shape \(2, 3\), but expected \(2, 2\)"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        layers.WarpRBF(**options)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (floats(2, 2), r"WarpRBF .* the list `\[vertices, amounts\]`"),
        ([floats(4, 3), floats(5, 2)], r"\(4, 3\).* expected vertices of \(V, 2\)"),
        ([floats(4, 2), floats(5, 3)], r"\(5, 3\).* amounts of \(batch, 2\)"),
        ([floats(4, 2), floats(5, 2, 2)], r"\(5, 2, 2\)"),
        ([floats(3, 4, 2), floats(5, 2)], "drop their batch axis"),
    ],
)
def test_bad_inputs(inputs, message, run):
    with pytest.raises(lamella.errors.ShapeError, match=f"(?s){message}"):
        run(worked(), inputs)
