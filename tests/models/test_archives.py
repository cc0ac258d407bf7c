"""Whole models in `.keras` files."""

import json
import zipfile

import numpy as np
import pytest

import lamella
from lamella import Input, Model, Sequential, errors, layers, ops, saving
from lamella.models import load_model, model_from_json
from tests.helpers import assert_close, assert_same, classifier, floats, labelled

SEQUENCES, IMAGES, IDS = floats(4, 6, 3), floats(4, 8, 8, 3), np.array([[1, 2, 0], [3, 0, 0], [4, 4, 1], [2, 1, 0]])


def stack(x, parts):
    return x, lambda k: k.Sequential([k.Input(x.shape[1:]), *parts(k.layers), k.layers.Flatten(), k.layers.Dense(2)])


def masked(k):
    L, ids = k.layers, k.Input((None,), dtype="int32")
    x = L.Embedding(5, 4, mask_zero=True)(ids)
    deep = L.Dense(3)(L.GlobalAveragePooling1D()(L.Dense(3)(x)))
    return k.Model(ids, L.Dense(2)(L.concatenate([L.Dense(3)(L.GRU(3)(x)), deep])))


def attending(k, mask_zero=False):
    L, ids = k.layers, k.Input((None,), dtype="int32")
    x = L.Embedding(5, 4, mask_zero=mask_zero)(ids)
    attended = L.LayerNormalization()(L.add([x, L.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)]))
    return k.Model(ids, L.Dense(2)(L.concatenate([L.GlobalAveragePooling1D()(attended), L.GRU(3)(x)])))


def nested(k):
    L, inner, x = k.layers, k.Input((6, 3)), k.Input((6, 3))
    block, again = k.Model(inner, L.Dense(3, "tanh")(inner)), L.Dense(3)
    outputs, *states = L.LSTM(2, return_state=True)(again(block(again(block(x)))))
    decoder, start = L.LSTM(2), k.Input((2,))
    return k.Model(x, k.Model(start, L.Dense(2)(start))(L.add([outputs, decoder(x, initial_state=states)])))


def with_ops(k):
    x = k.Input((6, 3))
    y = k.ops.concatenate([2 * k.layers.Dense(3)(x) - x, k.ops.relu(x)], axis=-1)[:, 1:, ...]
    return k.Model(x, k.layers.Dense(2)(k.ops.mean(k.ops.reshape(y, (-1, 10, 3)), axis=1)))


FAMILIES = {
    "images": stack(IMAGES, lambda L: [
        L.Rescaling(2.0), L.Conv2D(2, 3, kernel_regularizer="l2", kernel_constraint="max_norm"), L.BatchNormalization(),
        L.MaxPooling2D(), L.SeparableConv2D(2, 2), L.Conv2DTranspose(2, 3, 2), L.PReLU(), L.SpatialDropout2D(0.0),
    ]),
    "sequences": stack(SEQUENCES, lambda L: [
        L.ZeroPadding1D((1, 2)), L.UpSampling1D(), L.Cropping1D((3, 4)), L.TimeDistributed(L.Dense(2)),
        L.Bidirectional(L.LSTM(2, return_sequences=True)), L.RNN([L.GRUCell(2), L.SimpleRNNCell(3)]),
    ]),
    "masks": (IDS, masked),
    "attention": (IDS, attending),
    "nested": (SEQUENCES, nested),
    "ops": (SEQUENCES, with_ops),
}  # fmt: skip


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.keras"


def edit(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, change(data.decode()) if name.endswith(".json") else data)


@pytest.mark.parametrize("direction", ["to Keras", "from Keras"])
@pytest.mark.parametrize(("x", "make"), FAMILIES.values(), ids=FAMILIES)
def test_models_go_both_ways(x, make, direction, path, keras):
    writer, reader = (lamella, keras) if direction == "to Keras" else (keras, lamella)
    model = make(writer)
    model.compile(writer.optimizers.Adam(0.01), "mse", metrics=[writer.metrics.MeanAbsoluteError()])
    model.optimizer.build(model.trainable_weights)
    for index, variable in enumerate(model.optimizer.variables[2:]):
        variable.assign(np.full(variable.shape, index, "float32"))
    model.save(path)
    loaded = reader.saving.load_model(path)
    assert_close(np.asarray(loaded(x)), np.asarray(model(x)), 1e-4)
    assert_close(*([v.numpy() for v in m.optimizer.variables] for m in (loaded, model)))


@saving.register_keras_serializable("tests")
def halved(x):
    return x / 2


@saving.register_keras_serializable("tests")
class Wrapped(Model):
    def __init__(self, inner, units=2, **kwargs):
        super().__init__(**kwargs)
        self.inner, self.head = inner, layers.Dense(units, halved)

    def call(self, x):
        return self.head(self.inner(x))


class Stepper(Model):
    def train_step(self, data):
        return super().train_step(data)


def rewrapped():
    x = Input((6, 3))
    return Stepper(x, layers.Dense(2)(layers.Lambda(halved)(layers.Flatten()(x))))


OWN = {
    "subclassed": (IDS, lambda: Wrapped(Sequential([layers.Embedding(5, 3), layers.GRU(3)]))),
    "built late": (SEQUENCES, lambda: Sequential([layers.LSTM(4), layers.Maxout(2)])),
    "own step": (SEQUENCES, rewrapped),
} | {name: (x, lambda make=make: make(lamella)) for name, (x, make) in FAMILIES.items() if name in ("nested", "ops")}


@pytest.mark.parametrize(("x", "make"), OWN.values(), ids=OWN)
def test_training_goes_on_as_if_never_stopped(x, make, path):
    model, y = make(), floats(4, 2)
    rate = lamella.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
    model.compile(
        lamella.optimizers.Adam(rate), lamella.losses.Huber(0.3), metrics=[lamella.metrics.mean_absolute_error]
    )
    model.train_on_batch(x, y)
    model.save(path)
    loaded = load_model(path, {"Stepper": Stepper})
    assert type(loaded) is type(model)
    assert_same(*(m.fit(x, y, epochs=2, shuffle=False, verbose=0).history for m in (loaded, model)))
    assert_same(loaded.get_weights(), model.get_weights())
    assert not load_model(path, {"Stepper": Stepper}, compile=False).compiled


def test_the_kalman_filter_resumes(path):
    model, (x, y) = classifier(), labelled()
    model.compile("ekf", "sparse_categorical_crossentropy")
    model.train_on_batch(x, y)
    model.save(path)
    loaded = load_model(path)
    for each in model, loaded:
        each.train_on_batch(x, y)
    assert_same(loaded.get_weights(), model.get_weights())


@pytest.mark.parametrize("nest", [lambda layer: Sequential([layer]), layers.TimeDistributed, Wrapped])
def test_a_layer_shared_across_nesting_stays_shared(nest, path):
    shared, x = layers.Dense(2), Input((3, 2))
    model = Model(x, shared(nest(shared)(x)))
    model.save(path)
    loaded = load_model(path)
    assert len(loaded.weights) == len(model.weights)
    assert_same(loaded(data := floats(4, 3, 2)), model(data))


def test_names_and_partial_freezing_are_kept(path):
    a, b = Input((2,), name="z"), Input((2,), name="a")
    base = Sequential([layers.Dense(2), layers.Dense(2)])
    model = Model({"z": a, "a": b}, {"sum": base(a) + b, "other": layers.Dense(1)(b)})
    base.layers[0].trainable = False
    model.save(path)
    for again in load_model(path), model_from_json(model.to_json()):
        assert [w.trainable for w in again.weights] == [w.trainable for w in model.weights]
        again.load_weights(path)
        assert_same(again(data := {"a": floats(3, 2), "z": floats(3, 2, seed=1)}), model(data))


def test_dropout_acts_in_a_file_from_keras_and_stays_off_where_it_was_told_to(path, keras):
    x = keras.Input((99,))
    keras.Model(x, keras.layers.Dropout(0.5)(x)).save(path)
    assert not ops.all(load_model(path)(np.ones((1, 99)), training=True))
    x = Input((99,))
    Model(x, layers.Dropout(0.5)(x, training=False)).save(path)
    assert ops.all(load_model(path)(np.ones((1, 99)), training=True))


def test_a_class_of_ones_own_is_not_taken_for_lamellas(path):
    class Dense(layers.Dense):
        def call(self, x):
            return -super().call(x)

    model = Sequential([Input((2,)), Dense(2), layers.Dense(2)])
    model.save(path)
    with pytest.raises(ValueError, match="custom_objects"):
        load_model(path)
    with saving.custom_object_scope({"Dense": Dense}):
        assert_same(load_model(path)(floats(3, 2)), model(floats(3, 2)))


class Branching(Model):
    def __init__(self, sizes, shape):
        super().__init__()
        self.shape, self.first, self.only_in_training = shape, layers.Dense(sizes.pop()), layers.Dense(sizes.pop())
        self.lookup, self.attention = layers.IntegerLookup(output_mode="multi_hot"), layers.MultiHeadAttention(1, 2)

    def call(self, x, ids, training=False):
        x = ops.reshape(self.first(self.lookup(ids)) + x, (-1,) + self.shape)  # noqa: RUF005
        return self.only_in_training(x) if training else self.attention(x, x)


def test_a_subclassed_model_comes_back_built_and_frozen_as_it_was(path):
    lamella.config.set_floatx("float64")
    try:
        model, data = Branching([2, 4], (2, 2)), (floats(4, 4), IDS)
        model.lookup.adapt(IDS)
        expected = [model(*data, training=training) for training in (False, True)]
        model.attention.trainable = model.first.bias.trainable = False
        model.compile(lamella.optimizers.AdamW())
        model.optimizer.exclude_from_weight_decay([model.first.kernel], ["bias"])
        model.save(path)
    finally:
        lamella.config.set_floatx("float32")
    loaded = load_model(path, {"Branching": Branching})
    assert_close([loaded(*data, training=training) for training in (False, True)], expected, 1e-12)
    assert loaded.optimizer._undecayed == ({loaded.first.kernel}, ["bias"])
    assert lamella.config.floatx() == "float32"
    for again in loaded, lamella.models.clone_model(model):
        assert [w.trainable for w in again.weights] == [w.trainable for w in model.weights]


def test_a_model_that_is_never_called_can_be_saved(path):
    from examples.gan import GAN

    model = GAN()
    model.compile()
    model.fit(floats(8, 2), verbose=0)
    model.save(path)
    loaded = load_model(path, {"GAN": GAN})
    assert_same(loaded.get_weights(), model.get_weights())
    assert_same(*([v.numpy() for v in x.judge_optimizer.variables] for x in (loaded, model)))


def test_two_functions_of_one_name_are_refused(path):
    def times(factor):
        def scaled(x):
            return x * factor

        return scaled

    with pytest.raises(ValueError, match="two different things named 'scaled'"):
        Sequential([Input((2,)), layers.Dense(2, times(1)), layers.Dense(2, times(5))]).save(path)


def test_a_layer_can_store_its_own_arrays(path):
    class Noted(layers.Dense):
        note = 0

        def save_own_variables(self, store):
            super().save_own_variables(store)
            store["note"] = self.note

        def load_own_variables(self, store):
            super().load_own_variables(store)
            self.note = int(store["note"][...])

    model = Sequential([Input((2,)), Noted(2)])
    model.layers[0].note = 7
    model.save(path)
    loaded = load_model(path, {"Noted": Noted})
    assert loaded.layers[0].note == 7
    assert_same(loaded.get_weights(), model.get_weights())


def test_a_lambda_is_refused_before_anything_is_written_or_trained(path):
    model = Sequential([Input((2,)), layers.Dense(2), layers.Lambda(lambda x: x)])
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="lambda"):
        model.save(path)
    with pytest.raises(ValueError, match="lambda"):
        model.fit(floats(4, 2), floats(4, 2), callbacks=[lamella.callbacks.ModelCheckpoint(path)], verbose=0)
    assert not list(path.parent.iterdir()) and int(model.optimizer.iterations) == 0


def test_a_checkpoint_holds_the_whole_model(path):
    model = classifier()
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(*labelled(), callbacks=[lamella.callbacks.ModelCheckpoint(path)], verbose=0)
    assert_same(load_model(path).get_weights(), model.get_weights())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"keras.layers", "class_name": "Dense"', '"subprocess", "class_name": "Popen"', "Unknown class"),
        ('"tanh"', json.dumps({"class_name": "function", "module": "keras.utils", "config": "get_file"}), "Unknown"),
        ('"tanh"', json.dumps({"class_name": "__lambda__", "config": {"code": ""}}), "runs no code"),
        ('"units": 2', '"units": 2, "vocabulary": "words.txt"', "another file"),
        ('"units": 2', '"units": 2000000000', "more than the file holds"),
        ('"units": 2', '"units": 3', "shapes"),
        ('"keras_history": ["x", 0, 0]', '"keras_history": ["d", 0, 0]', "circular"),
        ('"keras_history": ["x", 0, 0]', '"keras_history": ["nothing", 0, 0]', "incomplete"),
        ('"lamella_format": 1', '"lamella_format": 2', "Upgrade"),
    ],
)
def test_a_file_that_asks_for_too_much_is_refused(old, new, message, path):
    x = Input((2,), name="x")
    Model(x, layers.Dense(2, "tanh", name="d")(x)).save(path)
    edit(path, lambda text: text.replace(old, new))
    with pytest.raises(ValueError, match=message):
        load_model(path)


def test_damage_never_gives_a_wrong_model(path):
    model, rng, refused = classifier(), np.random.default_rng(0), 0
    model.save(path)
    whole = path.read_bytes()
    for place in [*rng.integers(len(whole), size=100), *range(len(whole) - 260, len(whole))]:
        flipped = whole[:place] + bytes([whole[place] ^ 1 << rng.integers(8)]) + whole[place + 1 :]
        path.write_bytes(flipped if place % 5 else whole[:place])
        try:
            assert_same(load_model(path).get_weights(), model.get_weights())
        except errors.DamagedFileError:
            refused += 1
    assert refused > 150
