"""Every layer, optimizer and op through a file; and models through pickle."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import lamella
from lamella import Input, Model, Sequential, layers, optimizers
from lamella.models import clone_model, load_model, model_from_json
from tests.helpers import assert_close, assert_same, floats

ROWS, STEPS, IMAGES, VOLUMES = floats(2, 4), floats(2, 4, 4), floats(2, 4, 4, 2), floats(2, 4, 4, 4, 1)
IDS, PAIR = np.array([[1, 2, 0], [3, 0, 0]], "int32"), [STEPS, floats(2, 4, 4, seed=1)]
BY_RANK = {"1D": STEPS, "2D": IMAGES, "3D": VOLUMES}


def row(x, *args, **kwargs):
    """The input, and the layer's arguments. For another way to call it, `x` is a function of the layer and `k`."""
    return x, args, kwargs


def ranked(pattern, ranks, *args, **kwargs):
    return {pattern.format(rank): row(BY_RANK[f"{rank}D"], *args, **kwargs) for rank in ranks}


def looped(cell, k):
    return STEPS, k.layers.RNN(cell)


def attending(layer, k):
    return STEPS, lambda x: layer(x, x)


SHARED = {
    "Activation": row(ROWS, "gelu"), "Dense": row(ROWS, 3, "tanh", False), "Dropout": row(ROWS, 0.3),
    "Flatten": row(IMAGES), "Reshape": row(ROWS, (2, 2)), "Permute": row(STEPS, (2, 1)), "RepeatVector": row(ROWS, 2),
    "Identity": row(ROWS), "EinsumDense": row(STEPS, "abc,cd->abd", (None, 3), bias_axes="d"),
    "BatchNormalization": row(STEPS, 1, epsilon=0.1), "GroupNormalization": row(STEPS, 2),
    "LayerNormalization": row(STEPS, [1, 2]), "RMSNormalization": row(STEPS), "UnitNormalization": row(STEPS, 1),
    "AdditiveAttention": row(PAIR), "Attention": row(PAIR, True, "concat"),
    "GroupedQueryAttention": row(attending, 2, 2, 1), "MultiHeadAttention": row(attending, 2, 3, output_shape=(2,)),
    "ELU": row(ROWS, 0.5), "LeakyReLU": row(ROWS, 0.1), "PReLU": row(STEPS, "ones", shared_axes=[1]),
    "ReLU": row(ROWS, 0.5, 0.1), "Softmax": row(STEPS, 1), "ActivityRegularization": row(ROWS, 0.1),
    "AlphaDropout": row(ROWS, 0.3), "GaussianDropout": row(ROWS, 0.3), "GaussianNoise": row(ROWS, 0.3),
    **dict.fromkeys(["Add", "Average", "Maximum", "Minimum", "Multiply", "Subtract"], row(PAIR)),
    "Concatenate": row(PAIR, 1), "Dot": row(PAIR, (1, 2), True),
    "CenterCrop": row(IMAGES, 2, 3), "Normalization": row(ROWS, mean=1.0, variance=4.0),
    "Rescaling": row(ROWS, 2.0, 1.0), "Resizing": row(IMAGES, 6, 5), "RandomBrightness": row(IMAGES, 0.2),
    "RandomContrast": row(IMAGES, 0.2), "RandomCrop": row(IMAGES, 4, 4), "RandomFlip": row(IMAGES, "vertical"),
    "RandomRotation": row(IMAGES, 0.2), "RandomTranslation": row(IMAGES, 0.1, 0.2), "RandomZoom": row(IMAGES, 0.2),
    "CategoryEncoding": row(IDS, 4, "count"), "Discretization": row(ROWS, [0.0, 0.5]),
    "Embedding": row(IDS, 4, 3), "Masking": row(STEPS, 1.0),
    "SimpleRNN": row(STEPS, 2, go_backwards=True), "GRU": row(STEPS, 2, reset_after=False),
    "LSTM": row(STEPS, 2, return_sequences=True), "ConvLSTM2D": row(VOLUMES, 2, 2),
    **dict.fromkeys(["GRUCell", "LSTMCell", "SimpleRNNCell"], row(looped, 2)),
    "RNN": row(STEPS, lambda L: L.GRUCell(2)), "StackedRNNCells": row(looped, lambda L: [L.GRUCell(2), L.LSTMCell(3)]),
    "Bidirectional": row(STEPS, lambda L: L.GRU(2), "sum"), "TimeDistributed": row(STEPS, lambda L: L.Dense(2)),
    **ranked("Conv{}D", "123", 2, 2, 2), **ranked("Conv{}DTranspose", "123", 2, 2), **ranked("Cropping{}D", "123", 1),
    **ranked("DepthwiseConv{}D", "12", 2), **ranked("SeparableConv{}D", "12", 3, 2),
    **ranked("AveragePooling{}D", "123", 2), **ranked("MaxPooling{}D", "123", 3), **ranked("UpSampling{}D", "123", 3),
    **ranked("GlobalAveragePooling{}D", "123"), **ranked("GlobalMaxPooling{}D", "123", keepdims=True),
    **ranked("ZeroPadding{}D", "123", 2), **ranked("SpatialDropout{}D", "12", 0.3),
}  # fmt: skip
"""Layers that Keras has too, and computes on JAX."""
OWN = {
    "IntegerLookup": row(IDS, vocabulary=[3, 1]), "Lambda": row(ROWS, lamella.ops.tanh),
    "Maxout": row(ROWS, 2), "NeuralGPU": row(IMAGES, 2), "WarpRBF": row([STEPS, ROWS], 4),
    "AttentionCellWrapper": row(looped, lambda L: L.LSTMCell(3), 2), "GLSTMCell": row(looped, 4, groups=2),
    "TimeFreqLSTMCell": row(looped, 2, feature_size=2), "UniversalTransformer": row(STEPS, 2, 4),
    "SoftDecisionTree": row(ROWS, 2), "SplitLogits": row(ROWS, {"b": 1, "a": 3}),
    "ContinuousMPS": row(ROWS, 2),
    "NeuralGPUCell": row(lambda cell, k: (IMAGES, cell), 2),
    "MultiRNNCell": row(looped, lambda L: [L.GRUCell(2), L.LSTMCell(3)]),
}  # fmt: skip
UNCALLED = {
    "StringLookup": row(None, vocabulary=["b", "a"]), "TextVectorization": row(None, ngrams=2, vocabulary=["b", "a"]),
    "Hashing": row(None, 5), "PointCloudConv": row(None, 2),
    "InputLayer": row(None, (3,)), "Layer": row(None), "SegmentInput": row(None, 2), "UnsegmentInput": row(None),
}  # fmt: skip
"""Those that no model of plain tensors holds: only their configs are compared."""


def made(k, name, args, kwargs):
    args = [x(k.layers) if getattr(x, "__name__", "") == "<lambda>" else x for x in args]
    return getattr(k.layers, name.replace("Grouped", "Group"))(*args, **kwargs)


def around(k, rows):
    """One model with all these layers side by side, and its inputs."""
    inputs, outputs, data = [], [], []
    for name, (x, args, kwargs) in rows.items():
        layer = made(k, name, args, kwargs)
        x, layer = x(layer, k) if callable(x) else (x, layer)
        tensors = lamella.tree.map_structure(lambda x: k.Input(x.shape[1:], dtype=x.dtype.name), x)
        outputs += lamella.tree.flatten(layer(tensors))
        inputs, data = inputs + lamella.tree.flatten(tensors), data + lamella.tree.flatten(x)
    return k.Model(inputs, outputs), data


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.keras"


def test_every_layer_has_a_row():
    found = {getattr(layers, name) for name in layers.__all__}
    covered = {getattr(layers, name) for name in SHARED | OWN | UNCALLED}
    assert not {x.__name__ for x in found - covered if isinstance(x, type) and issubclass(x, layers.Layer)}


@pytest.mark.parametrize("name", SHARED | OWN)
def test_a_layer_comes_back(name, path):
    model, x = around(lamella, {name: (SHARED | OWN)[name]})
    model.save(path)
    for again in load_model(path), pickle.loads(pickle.dumps(model)):
        assert again.to_json() == model.to_json()
        assert_same(again(x, training=False), model(x, training=False))


@pytest.mark.parametrize("name", UNCALLED)
def test_a_config_comes_back(name):
    layer = made(lamella, name, *UNCALLED[name][1:])
    assert layers.deserialize(layers.serialize(layer)).get_config() == layer.get_config()


def both_ways(make, path, keras):
    """Keras opens lamella's file, and lamella the one that Keras then writes."""
    model, x = make(lamella)
    model.save(path)
    (theirs := keras.saving.load_model(path)).save(path)
    assert_close(theirs(x, training=False), model(x, training=False), 1e-4)
    assert_close(load_model(path)(x, training=False), model(x, training=False))


@pytest.mark.slow
@pytest.mark.parametrize("name", SHARED)
def test_a_layer_goes_to_keras_and_back(name, path, keras):
    both_ways(lambda k: around(k, {name: SHARED[name]}), path, keras)


def test_preprocessing_and_merging_go_to_keras_and_back(path, keras):
    names = "Add Concatenate Maximum Normalization Rescaling CenterCrop RandomFlip CategoryEncoding ReLU".split()
    both_ways(lambda k: around(k, {name: SHARED[name] for name in names}), path, keras)


KERNEL = floats(2, 4, 3)
OPS = {
    "arithmetic": lambda o, x: [x**2, 1 / x, x // 2, x % 2, -x, abs(x), x @ x, x > 0, o.clip(x, 0, 1)],
    "functions": lambda o, x: [f(abs(x)) for f in (o.log1p, o.expm1, o.rsqrt, o.erf, o.relu6, o.silu, o.gelu, o.round)],
    "reductions": lambda o, x: [f(x, axis=1) for f in (o.sum, o.std, o.logsumexp, o.argmax, o.cumsum, o.norm, o.sort)],
    "shapes": lambda o, x: [
        o.transpose(x, (0, 2, 1)), o.expand_dims(x, 1), o.tile(x, (1, 2, 1)), o.stack([x, x], 1), o.flip(x, 1),
        *o.split(x, 2, 1), *o.unstack(x, axis=1), o.repeat(x, 2, 1), o.swapaxes(x, 1, 2), o.roll(x, 1, 1),
        o.pad(x, ((0, 0), (1, 0), (0, 0)), constant_values=2.0), o.moveaxis(x, 1, 2), o.tril(x),
    ],
    "picking": lambda o, x: [
        x[:, ::2, None], x[:, 0], o.take(x, np.array([1, 0]), 1), o.where(x > 0, x, 0.0), *o.top_k(x, 2),
        o.one_hot(o.argmax(x, 1), 4), o.full_like(x, 2.0), o.cast(x, "int32"), o.stop_gradient(x),
    ],
    "networks": lambda o, x: [
        o.einsum("bij,bkj->bik", x, x), o.softmax(x, 1), o.normalize(x), o.conv(x, KERNEL), o.max_pool(x, 2),
        o.average_pool(x, 2), o.binary_crossentropy(o.sigmoid(x), x, True), o.leaky_relu(x, 0.1),
        o.image.resize(o.expand_dims(x, -1), (5, 5)), o.dot_product_attention(*[o.expand_dims(x, 2)] * 3),
    ],
}  # fmt: skip


@pytest.mark.parametrize("body", [pytest.param(x, id=name, marks=pytest.mark.slow) for name, x in OPS.items()])
def test_ops_go_to_keras_and_back(body, path, keras):
    both_ways(lambda k: (k.Model(x := k.Input((4, 4)), body(k.ops, x)), STEPS), path, keras)


@pytest.mark.parametrize("body", OPS.values(), ids=OPS)
def test_ops_come_back(body):
    model = Model(x := Input((4, 4)), body(lamella.ops, x))
    assert_same(model_from_json(model.to_json())(STEPS), model(STEPS))


class Subclassed(Model):
    def __init__(self, gain=1.0, shape=((2,), [2])):
        super().__init__()
        self.gain, self.shape, self.dense = gain * 2, shape, layers.Dense(2, "tanh")

    def call(self, x):
        return self.dense(x) * self.gain


def functional():
    return Model(x := Input((4,)), layers.Dense(2)(layers.Dropout(0.5)(layers.BatchNormalization()(x)) * 2))


MODELS = {"sequential": lambda: Sequential([layers.Dense(2)]), "functional": functional, "subclassed": Subclassed}
KINDS = {getattr(optimizers, name) for name in optimizers.__all__} - {optimizers.Optimizer}
OPTIMIZERS = sorted((x for x in KINDS if isinstance(x, type)), key=lambda x: x.__name__)


def trained(model, optimizer, eagerly=True):
    model.compile(optimizer, "mse", metrics=["mae"], run_eagerly=eagerly)
    model.train_on_batch(ROWS, ROWS[:, :2])
    return model


def assert_go_on_alike(model, *others):
    for each in model, *others:
        each.train_on_batch(ROWS, ROWS[:, 2:])
    for other in others:
        assert_same(*([x.numpy() for x in m.weights + m.optimizer.variables] for m in (other, model)))


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_optimizer_comes_back(kind, path):
    optimizer = kind("adam") if kind is optimizers.LossScaleOptimizer else kind()
    (model := trained(MODELS["sequential"](), optimizer)).save(path)
    alone = pickle.loads(pickle.dumps(model.optimizer))
    assert_same(*([x.numpy() for x in each.variables] for each in (alone, model.optimizer)))
    assert_go_on_alike(model, load_model(path), copy.deepcopy(model))


@pytest.mark.parametrize("name", "SGD RMSprop Adam AdamW Adamax Nadam Adagrad Adadelta Lion".split())
def test_an_optimizer_goes_to_keras_and_back(name, path, keras):
    (model := trained(MODELS["sequential"](), name)).save(path)
    (theirs := keras.saving.load_model(path)).save(path)
    for other in theirs, load_model(path):
        assert_close(*([x.numpy() for x in m.optimizer.variables] for m in (other, model)))


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_a_copy_trains_on_alike_and_shares_nothing(make):
    model = trained(make(), "adam", eagerly=False)
    model.fit(ROWS, ROWS[:, :2], verbose=0)
    original = copy.deepcopy(model)
    assert not {*original.variables, *original.optimizer.variables} & {*model.variables, *model.optimizer.variables}
    assert_go_on_alike(model, original, copy.deepcopy(original))


def test_a_pickle_trains_on_in_another_process():
    model = trained(functional(), "adam")
    code = "import pickle, sys; m, x = pickle.load(sys.stdin.buffer); m.train_on_batch(x, x[:, 2:])\n"
    code += "pickle.dump(m, sys.stdout.buffer)"
    result = subprocess.run([sys.executable, "-c", code], input=pickle.dumps((model, ROWS)), capture_output=True)
    model.train_on_batch(ROWS, ROWS[:, 2:])
    assert_same(pickle.loads(result.stdout).get_weights(), model.get_weights())


def test_tuples_stay_tuples(path):
    x, y = Input((4,)), Input((4,))
    Model((x, y), {"pair": (x + y, layers.Add()((x, y))), "list": [x * 2, y * 2]}).save(path)
    model = load_model(path)
    outputs = model((ROWS, ROWS))
    assert [type(x) for x in (model.input, outputs["pair"], outputs["list"])] == [tuple, tuple, list]


@pytest.mark.parametrize("name", ["Dense", "GRU", "MultiHeadAttention"])
def test_a_regularizer_set_after_the_build_acts_at_once_and_after_a_load(name, path):
    model, _ = around(lamella, {name: SHARED[name]})
    model.layers[-1].kernel_regularizer = lamella.regularizers.L2(0.5)
    model.save(path)
    assert model.losses
    assert_same(load_model(path).losses, model.losses)


def test_an_attribute_changed_after_construction_is_kept(path):
    model = Subclassed(3.0)
    model(ROWS)
    for gain in 6.0, 0.5:
        model.gain = gain
        model.save(path)
        for again in load_model(path, {"Subclassed": Subclassed}), clone_model(model):
            assert (again.gain, again.shape) == (gain, ((2,), [2]))


class Applying(layers.Layer):
    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function = function

    def call(self, x):
        return self.function(x)


def doubled(x):
    return x * 2


def test_a_function_put_in_later_is_kept_or_refused(path):
    model = Sequential([Input((4,)), layer := Applying(lamella.ops.sin)])
    layer.function = doubled
    model.save(path)
    assert_same(load_model(path, {"Applying": Applying, "doubled": doubled})(ROWS), ROWS * 2)
    layer.function = lambda x: x
    with pytest.raises(ValueError, match="lambda"):
        model.save(path)


def positive(w):
    return abs(w)


def test_what_was_set_on_a_weight_is_kept_or_refused(path):
    model = Sequential([Input((4,)), layer := layers.Dense(2, bias_regularizer="l1")])
    layer.kernel.regularizer, layer.kernel.constraint = lamella.regularizers.L2(0.5), positive
    layer.bias.regularizer = None
    model.save(path)
    load_model(path, {"positive": positive}).save(path)
    again = load_model(path, {"positive": positive})
    assert_same(again.losses, model.losses)
    assert again.weights[0].constraint is clone_model(model).weights[0].constraint is positive
    layer.kernel.constraint = lambda w: w
    with pytest.raises(ValueError, match="lambda"):
        model.save(path)


@pytest.mark.parametrize("order", [1, -1])
def test_tied_weights_stay_tied(order, path):
    model = Sequential([Input((4,)), layers.Dense(4), layers.Dense(4)])
    lender, borrower = model.layers[::order]
    borrower.kernel = lender.kernel
    model.save(path)
    assert_same(load_model(path)(ROWS), model(ROWS))
    for again in load_model(path), clone_model(model):
        assert again.layers[0].kernel is again.layers[1].kernel


class PassingOn(Model):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


class Stack(Sequential):
    def __init__(self, units, **kwargs):
        super().__init__(**kwargs)
        self.add(layers.Dense(units))


class Labelled(Sequential):
    label: str


@pytest.mark.parametrize(
    "make",
    [
        lambda: PassingOn(x := Input((4,)), layers.Dense(2)(x)),
        lambda: Stack(2),
        lambda: Labelled("a", layers=[layers.Dense(2)]),
    ],
)
def test_a_subclass_of_a_wired_model_comes_back(make, path):
    expected = (model := make())(ROWS)
    model.save(path)
    again = load_model(path, {"PassingOn": PassingOn, "Stack": Stack, "Labelled": Labelled})
    assert type(again) is type(clone_model(model)) is type(model)
    assert_same(again(ROWS), expected)


def test_a_layer_that_the_constructor_would_not_add_again_is_refused(path):
    (model := Stack(2)).add(layers.ReLU())
    model(ROWS)
    with pytest.raises(ValueError, match="added or popped"):
        model.save(path)
