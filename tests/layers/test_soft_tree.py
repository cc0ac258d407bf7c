"""The soft decision tree, against its worked example and a walk down each path in NumPy."""

import numpy as np
import pytest
from scipy.special import expit

import lamella
from lamella import Input, layers
from lamella.layers import SoftDecisionTree
from tests.helpers import assert_close, assert_same, floats
from tests.layers.research import each_seed, randomized, reloaded, trained

LEAVES = np.array([0.534447, 0.196612, 0.072329, 0.196612])
all_or_some = pytest.mark.parametrize("features", [None, 2])
both_routings = pytest.mark.parametrize("routing", ["soft", "stochastic"])


def worked(routing):
    layer = SoftDecisionTree(2, routing=routing)
    layer.build((None, 1))
    layer.set_weights([[[1], [2], [-1]], [0, 1, 0]])
    return layer


def reference(layer, x):
    """Each leaf's chance, and whether every turn to it was the likelier."""
    kernel, bias, *features = layer.get_weights()
    chances, likelier = np.ones(2**layer.depth), np.ones(2**layer.depth, bool)
    for leaf in range(2**layer.depth):
        node = 0
        for turn in f"{leaf:0{layer.depth}b}":
            left = expit(kernel[node] @ (x[features[0][node]] if features else x) - bias[node])
            chances[leaf] *= left if turn == "0" else 1 - left
            likelier[leaf] &= (left >= 0.5) == (turn == "0")
            node = 2 * node + 1 + int(turn)
    return chances, likelier


def test_worked_example(run):
    assert_close(run(worked("soft"), np.float32([[1]])), LEAVES[None])
    # At 0 the root is a tie, which goes left.
    assert_close(
        run(worked("stochastic"), np.float32([[1], [0]])), np.array([[LEAVES[0], 0, 0, 0], [0, 0.365529, 0, 0]])
    )


@all_or_some
@both_routings
@pytest.mark.parametrize("depth", [pytest.param(1, marks=pytest.mark.slow), 4])
def test_matches_numpy(depth, routing, features, run):
    layer, x = randomized(SoftDecisionTree(depth, features, routing), (None, 5), spread=1), floats(9, 5)
    chances, likelier = np.swapaxes([reference(layer, row) for row in x], 0, 1)
    assert_close(run(layer, x, batched=1), chances if routing == "soft" else chances * likelier)


def test_training_takes_each_path_as_often_as_its_chance(run):
    layer, x = worked("stochastic"), np.ones((4000, 1), "float32")
    y, again = (run(lambda x: layer(x, training=True), x, batched=1).numpy() for _ in range(2))
    assert ((y > 0).sum(1) == 1).all() and (y != again).any()
    assert_close(y, (y > 0) * LEAVES)
    assert (y > 0).mean(0) == pytest.approx(LEAVES, abs=0.025)


def test_features_are_distinct_in_a_node_and_follow_the_seed():
    a, b, c = (randomized(SoftDecisionTree(5, 3, seed=seed), (None, 6)).features.numpy() for seed in (1, 1, 2))
    assert all(len(set(row)) == 3 for row in a) and set(a.flat) == set(range(6))
    assert (a == b).all() and (a != c).any()


@all_or_some
@both_routings
def test_gradients(routing, features):
    layer = randomized(SoftDecisionTree(3, features, routing, dtype="float64"), (None, 3))

    def with_the_same_draws(x):
        layer.seed_generator.state.assign(np.uint32([1, 2]))
        return layer(x, training=True)

    lamella.check_gradients(with_the_same_draws, [floats(4, 3, dtype="float64")], layer.trainable_weights)


@both_routings
def test_padded_sequences_train_and_reload_with_their_features(routing, tmp_path):
    each_step = layers.TimeDistributed(SoftDecisionTree(3, 2, routing))
    model = lamella.Sequential([Input((None, 6)), layers.Masking(), each_step, layers.GlobalAveragePooling1D()])
    x = floats(4, 3, 6)
    padded = np.pad(x, [(0, 0), (0, 2), (0, 0)])
    twin = reloaded(trained(model, padded, floats(4, 8), epochs=2), tmp_path)
    assert_same(twin.layers[1].layer.features, each_step.layer.features)
    assert_close(twin(padded), model(x))


@pytest.mark.parametrize(
    ("options", "gate"),
    [
        pytest.param({}, 0.93, id="soft"),
        pytest.param({"features_per_node": 16}, 0.9, id="some-features", marks=pytest.mark.slow),
        pytest.param({"routing": "stochastic"}, 0.7, id="stochastic", marks=pytest.mark.slow),
    ],
)
@each_seed
def test_classifies_digits(options, gate, seed):
    lamella.utils.set_random_seed(seed)
    x, y = pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    x, held = x / 16 - 0.3, np.arange(len(y)) % 5 == 0
    model = lamella.Sequential([SoftDecisionTree(6, **options), layers.Dense(10, "softmax")])
    trained(model, x[~held], y[~held], 40, "sparse_categorical_crossentropy", rate=0.02)
    assert np.mean(model(x[held]).numpy().argmax(1) == y[held]) > gate


ERRORS = {
    "depth=0": lambda: SoftDecisionTree(0),
    "depth=31": lambda: SoftDecisionTree(31),
    "features_per_node=0": lambda: SoftDecisionTree(2, 0),
    "routing='hard'": lambda: SoftDecisionTree(2, routing="hard"),
    "features_per_node=4, but expected at most the 3": lambda: SoftDecisionTree(2, 4)(floats(1, 3)),
    r"\(1, 2, 3\), but expected \(batch, features\)": lambda: SoftDecisionTree(2)(floats(1, 2, 3)),
    r"\(1, 4\), but expected \(batch, 3\)": lambda: randomized(SoftDecisionTree(2, 2), (None, 3))(floats(1, 4)),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises(ValueError, match=message):
        ERRORS[message]()
