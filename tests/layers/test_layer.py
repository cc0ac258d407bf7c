import copy
import pickle

import numpy as np
import pytest

import lamella
from lamella import Input, Layer, Model, Sequential, errors, layers, ops
from tests.helpers import assert_close, assert_same, floats


class Block(Layer):
    def __init__(self, units, depth=2, **kwargs):
        super().__init__(**kwargs)
        self.stack = [layers.Dense(units) for _ in range(depth)]
        self.extras = {"drop": layers.Dropout(0.5)}

    def build(self, input_shape):
        self.count = self.add_weight((), "zeros", trainable=False, name="count")
        self.gain = self.add_weight(input_shape[-1:], "ones", regularizer="l2", name="gain")

    def call(self, x):
        x = x * self.gain
        self.add_loss(ops.sum(x))
        for layer in self.stack:
            x = layer(x)
        return self.extras["drop"](x)


class MaskZeros(Layer):
    def call(self, x):
        return x

    def compute_mask(self, x, mask):
        return ops.any(x != 0, -1)


class MaskedMean(Layer):
    def call(self, x, mask=None):
        weights = ops.cast(mask, x.dtype)[..., None]
        return ops.sum(x * weights, 1) / ops.sum(weights, 1)


def test_weights_are_built_lazily_and_tracked_in_order():
    block = Block(3, name="block")
    assert not block.built and not block.weights
    assert block(floats(2, 5)).shape == (2, 3)
    assert [w.path for w in block.weights] == [
        *("block/gain", "block/count", "dense/kernel", "dense/bias", "dense_1/kernel", "dense_1/bias")
    ]
    assert [w.name for w in block.non_trainable_weights] == ["count"]
    assert (block.count_params(), len(block.variables)) == (36, 7)


def test_freezing_reaches_sublayers_and_thawing_leaves_state_alone():
    block = Block(3)
    block(floats(2, 5))
    block.trainable = False
    assert not block.stack[0].trainable and not block.stack[0].kernel.trainable and not block.trainable_weights
    block.trainable = True
    assert len(block.trainable_weights) == 5


def test_training_reaches_layers_whose_parents_do_not_pass_it_on():
    block, x = Block(50), floats(4, 5)
    assert block(x).numpy().all() and block(x, training=False).numpy().all()
    assert not block(x, training=True).numpy().all()


def test_losses_are_those_of_the_last_call():
    block = Block(3)
    block(np.ones((2, 5)))
    block(np.ones((1, 5)))
    assert_close(block.losses, [5, 0.05])


def test_activity_is_penalized_per_sample():
    layer = layers.Activation("linear", activity_regularizer=lamella.regularizers.L1(1.0))
    layer(np.ones((4, 3)))
    assert_close(layer.losses, [3])


def test_config_of_a_handwritten_constructor():
    config = Block(3, name="block").get_config()
    assert config == {"units": 3, "depth": 2, "name": "block", "trainable": True, "dtype": "float32"}
    assert Block.from_config(config).get_config() == config


def test_fields_of_a_subclass_follow_its_parents():
    class Scaled(layers.Dense):
        scale: float = 2.0

    layer = Scaled(4, "relu", scale=3.0)
    layer.scale = 5.0
    assert {"units": 4, "activation": "relu", "scale": 5.0}.items() <= layer.get_config().items()


def test_a_class_attribute_replaces_a_parents_default():
    class Rectified(layers.Dense):
        activation = "relu"

    assert Rectified(2).activation is lamella.activations.relu


def test_build_may_come_from_a_mixin():
    class Weighted:
        def build(self, shape):
            self.w = self.add_weight(shape[-1:])

    class Scale(Weighted, Layer):
        def call(self, x):
            return x * self.w

    layer = Scale()
    assert_same(layer(floats(2, 3)), layer(floats(2, 3)))
    assert len(layer.weights) == 1


def test_masks_pass_through_layers_and_nested_models(run):
    inner = Sequential([layers.Activation("relu"), layers.Dropout(0.5)])
    x = Input((None, 1))
    model = Model(x, MaskedMean()(inner(MaskZeros()(x))))
    assert_close(run(model, np.float32([[[1], [3], [0], [0]]])), np.array([[2]]))


def test_a_layer_that_drops_a_mask_says_so():
    x = ops.ones((2, 3, 4))
    with pytest.warns(UserWarning, match="Flatten 'flatten' drops the mask"):
        layers.Flatten()(MaskZeros()(x))
    assert x._keras_mask is None


def test_a_call_that_needs_sizes_still_has_an_output_shape():
    class Doubled(Layer):
        def call(self, x):
            return ops.stack([x[:, t] for t in range(x.shape[1])] * 2, 1)

    assert Doubled()(Input((None, 3))).shape == (None, None, 3)
    assert Doubled().compute_output_shape((None, 4, 3)) == (None, 8, 3)


def test_copies_are_whole_and_apart():
    block, x = Block(3), floats(2, 5)
    expected = block(x)
    for twin in copy.deepcopy(block), pickle.loads(pickle.dumps(block)):
        assert_same(twin(x), expected)
        twin.gain.assign(np.zeros(5))
    assert_same(block(x), expected)


def test_set_weights_is_all_or_nothing():
    layer = layers.Dense(2)
    layer.build((None, 3))
    before = layer.get_weights()
    with pytest.raises(errors.ShapeError, match=r"'dense/bias' got a value of shape \(3,\), but expected \(2,\)"):
        layer.set_weights([np.ones((3, 2)), np.ones(3)])
    assert_same(layer.get_weights(), before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.Dense(4, activaton="relu"), "Dense: Unknown argument 'activaton'. Did you mean 'activation'"),
        (lambda: layers.Dense(unit=4), "needs the argument 'units'"),
        (lambda: layers.Dense(4, units=4), "at most once"),
        (lambda: layers.Dense(0), "Dense 'dense' got units=0, but expected a positive integer"),
        (lambda: layers.Dense(4, "rellu"), "Unknown activation 'rellu'. Did you mean 'relu'"),
        (lambda: layers.Dense(4, kernel_initializer="glorot"), "Unknown initializer"),
        (lambda: layers.Dense(4)(floats(3)), r"got an input of shape \(3,\)"),
        (lambda: layers.Dense(4)(Input((None,))), "known number of features"),
        (lambda: layers.Dense(4)(np.array([["a"]])), "In Dense 'dense': .* expected numbers"),
        (lambda: layers.Dropout(1.5), "rate=1.5"),
        (lambda: layers.Reshape((4,))(floats(2, 6)), "In Reshape 'reshape': .* 6 elements"),
        (lambda: Input(784), r"such as \(784,\)"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()
