"""Files that Keras wrote: published ones, Keras 2's as written here by hand, and those with masks."""

import json
import os
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

import lamella
from lamella import Input, Sequential, layers
from lamella.models import load_model, model_from_json
from tests.helpers import assert_close, assert_same, floats

FOLDER = os.environ.get("LAMELLA_KERAS_FILES")
PUBLISHED = """
    critic_nested_legacy_weights.h5 demand_gru.keras demand_transformer.keras digits_mlp.weights.h5 flight_bilstm.keras
    medical_autoencoder.keras mini_xception.hdf5 thai_segmenter_legacy_weights.h5 turbofan_lstm.h5 wakeword_depthwise.h5
""".split()


@pytest.mark.skipif(not FOLDER, reason="LAMELLA_KERAS_FILES does not name the folder of published files")
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_files_predict_what_is_expected_and_train_on(name):
    stem = Path(FOLDER, name.partition(".")[0])
    if (architecture := stem.with_suffix(".architecture.json")).exists():
        model = model_from_json(architecture.read_text())
        model.load_weights(Path(FOLDER, name))
    else:
        model = load_model(Path(FOLDER, name))
    with np.load(stem.with_suffix(".expected.npz")) as file:
        *inputs, y = (file[key] for key in sorted(file))
    x, model.run_eagerly = inputs if len(inputs) > 1 else inputs[0], True  # compiling would take most of the time
    np.testing.assert_allclose(model.predict(x, verbose=0), y, rtol=1e-4, atol=1e-5)
    assert model.compiled != architecture.exists()
    if model.compiled:
        steps, before = int(model.optimizer.iterations), model.trainable_weights[-2].numpy()
        assert np.isfinite(model.train_on_batch(x, y[::-1], return_dict=True)["loss"])
        assert int(model.optimizer.iterations) == steps + 1 > 1
        assert not np.array_equal(model.trainable_weights[-2].numpy(), before)


def layer(kind, name, *calls, **config):
    return {"class_name": kind, "name": name, "config": {"name": name, **config}, "inbound_nodes": list(calls)}


def functional(entries, output, name="model", calls=()):
    ends = {"input_layers": [[entries[0]["name"], 0, 0]], "output_layers": [output]}
    return layer("Model", name, *calls, layers=entries, **ends)


def source(name, *shape):
    return layer("InputLayer", name, batch_input_shape=[None, *shape], dtype="float32", sparse=False)


def write_h5(path, config, weights, version="2.2.4", training=None, state=None):
    def fill(group, arrays):
        group.attrs["weight_names"] = [name.encode() for name in arrays]
        group.update(arrays)

    with h5py.File(path, "w") as root:
        root.attrs.update(model_config=json.dumps(config).encode(), keras_version=version.encode())
        top = root.create_group("model_weights")
        for index, (name, arrays) in enumerate(weights.items()):
            top.attrs[f"layer_names{index}"] = [name.encode()]
            fill(top.create_group(name), {f"{name}/w{-i % 9}:0": x for i, x in enumerate(arrays, 1)})
        if training:
            root.attrs["training_config"] = json.dumps(training)
            fill(root.create_group("optimizer_weights"), state)
    return path


def old_gate(x):
    return np.clip(0.2 * x + 0.5, 0, 1)


def old_gru():
    x, kernel, loop, bias = floats(4, 5, 3), floats(3, 6, seed=1), floats(2, 6, seed=2), floats(6, seed=3)
    h = np.zeros((4, 2))
    for step in x.swapaxes(0, 1) @ kernel + bias:
        z, r = np.split(old_gate(step[:, :4] + h @ loop[:, :4]), 2, 1)
        h = z * h + (1 - z) * np.tanh(step[:, 4:] + (r * h) @ loop[:, 4:])
    options = {"recurrent_activation": "hard_sigmoid", "implementation": 0, "time_major": False}
    stack = [
        layer("GRU", "a/b", units=2, batch_input_shape=[None, 5, 3], **options),
        layer("LeakyReLU", "c", alpha=0.5),
    ]
    return {"class_name": "Sequential", "config": stack}, {"a/b": [kernel, loop, bias]}, x, np.maximum(h, h / 2)


def nested_twice():
    x, kernel, (gamma, beta, mean, variance) = floats(4, 2), floats(2, 2, seed=1), abs(floats(4, 2, seed=2))
    normal = layer("BatchNormalization", "n", [["i", 0, 0, {}]], axis=[1], epsilon=0.01)
    dense = layer("Dense", "d", [["n", 0, 0, {}]], units=2, use_bias=False)
    inner = functional([source("i", 2), normal, dense], ["d", 0, 0], "m", [[["x", 0, 0, {}]], [["m", 1, 0, {}]]])
    y = x
    for _ in range(2):
        y = ((y - mean) / np.sqrt(variance + 0.01) * gamma + beta) @ kernel
    return functional([source("x", 2), inner], ["m", 2, 0]), {"m": [gamma, beta, kernel, mean, variance]}, x, y


def tensorflow_ops():
    def op(function, name, node, kind="TFOpLambda"):
        return layer(kind, name, node, function=function)

    x, cut = floats(4, 3, 2), [{"class_name": "__ellipsis__"}, {"start": 1, "stop": None, "step": None}]
    entries = [
        source("x", 3, 2),
        op("math.subtract", "a", ["_CONSTANT_VALUE", -1, 1.0, {"y": ["x", 0, 0], "name": None}]),
        op("linalg.matmul", "b", ["a", 0, 0, {"b": ["x", 0, 0], "transpose_b": True}]),
        op("concat", "c", [["b", 0, 0, {"axis": -1}], ["x", 0, 0, {"axis": -1}]]),
        op("__operators__.getitem", "d", ["c", 0, 0, {"slice_spec": cut}], "SlicingOpLambda"),
        op("math.reduce_mean", "e", ["d", 0, 0, {"axis": 1}]),
    ]
    return functional(entries, ["e", 0, 0]), {}, x, np.dstack([(1 - x) @ x.swapaxes(1, 2), x])[..., 1:].mean(1)


def masks_meet():
    x = floats(4, 3, 2) * np.float32([1, 1, 0])[:, None]
    entries = [source("x", 3, 2), layer("Masking", "m", [["x", 0, 0]]), layer("Add", "a", [["m", 0, 0], ["x", 0, 0]])]
    entries.append(layer("GlobalAveragePooling1D", "p", [["a", 0, 0]]))
    return functional(entries, ["p", 0, 0]), {}, x, 2 * x[:, :2].mean(1)


@pytest.mark.parametrize("case", [old_gru, nested_twice, tensorflow_ops, masks_meet])
def test_keras_2_keeps_its_meaning_also_when_saved_again(case, tmp_path):
    config, weights, x, y = case()
    model = load_model(path := write_h5(tmp_path / "named_wrongly.keras", config, weights))
    model.save(tmp_path / "again.keras")
    (from_json := model_from_json(json.dumps(config))).load_weights(path)
    for each in model, load_model(tmp_path / "again.keras"), from_json:
        assert_close(each(x), y, 1e-4)


def test_keras_refuses_the_old_gate_rather_than_misread_it(tmp_path, keras):
    load_model(write_h5(tmp_path / "old.h5", *old_gru()[:2])).save(tmp_path / "new.keras")
    with pytest.raises((TypeError, ValueError), match="keras2_hard_sigmoid"):
        keras.saving.load_model(tmp_path / "new.keras")


def test_an_h5_file_from_keras_3_resumes(tmp_path, keras):
    L, x = keras.layers, keras.Input((3,))
    inner = keras.Sequential([L.Dense(3, "hard_sigmoid"), L.BatchNormalization(), L.Dropout(0.5), L.Dense(3)])
    model = keras.Model(x, L.add([x, inner(x)]))
    model.compile("adam", "mse", metrics=["mae"])
    model.optimizer.build(model.trainable_weights)
    for index, variable in enumerate(model.optimizer.variables, 1):
        variable.assign(np.full(variable.shape, index))
    model.save(str(tmp_path / "m.h5"))
    loaded, data = load_model(tmp_path / "m.h5"), floats(4, 3)
    assert_close(*([x.numpy() for x in m.optimizer.variables] for m in (loaded, model)))
    assert_close(loaded.evaluate(data, data, verbose=0)[1], abs(np.asarray(model(data)) - data).mean())


KERNEL_M, BIAS_M, KERNEL_V, BIAS_V = (np.full(shape, n, "float32") for n, shape in enumerate([(2, 2), (2,)] * 2, 1))
SLOTS = {
    "2.0.5": ("iterations:0", [BIAS_M, KERNEL_M, BIAS_V, KERNEL_V]),
    "2.0.6": ("iterations:0", [KERNEL_M, BIAS_M, KERNEL_V, BIAS_V]),
    "2.2.4": ("Adam/iterations:0", [KERNEL_M, BIAS_M, KERNEL_V, BIAS_V, np.zeros(1), np.zeros(1)]),
    "2.14.0": ("iteration:0", [KERNEL_M, KERNEL_V, BIAS_M, BIAS_V]),
}


@pytest.mark.parametrize("version", SLOTS)
def test_an_old_optimizer_resumes_if_its_order_is_known(version, tmp_path, recwarn):
    config = functional([source("x", 2), layer("Dense", "d", [["x", 0, 0, {}]], units=2)], ["d", 0, 0])
    adam = {"class_name": "Adam", "config": {"lr": 0.5, "decay": 0.25}}
    training = {"optimizer_config": adam, "loss": "mse", "metrics": [["mae"]], "sample_weight_mode": None}
    state = {SLOTS[version][0]: np.int64(4)} | {f"slot_{i}": x for i, x in enumerate(SLOTS[version][1])}
    path = write_h5(tmp_path / "m.h5", config, {"d": [KERNEL_M, BIAS_M]}, version, training, state)
    optimizer = load_model(path).optimizer
    if version == "2.0.6":
        assert "afresh" in str(recwarn.pop(UserWarning).message) and int(optimizer.iterations) == 0
    else:
        assert_same([x.numpy() for x in optimizer.variables[1:]], [KERNEL_M, KERNEL_V, BIAS_M, BIAS_V])
        assert float(optimizer.learning_rate) == 0.25


@pytest.mark.parametrize("weights", [{}, {"d": [KERNEL_M]}, {"d": [KERNEL_M, KERNEL_M]}, {"d": [KERNEL_M, BIAS_M] * 2}])
def test_old_weights_that_do_not_fit_change_nothing(weights, tmp_path):
    model = Sequential([Input((2,)), layers.Dense(2)])
    before = model.get_weights()
    with pytest.raises(lamella.errors.ShapeError):
        model.load_weights(write_h5(tmp_path / "m.h5", {}, weights))
    assert_same(model.get_weights(), before)


def after_input(kind, call=(("x", 0, 0, {}),), **config):
    return functional([source("x", 2), layer(kind, "d", call, **config)], ["d", 0, 0])


def nest(depth, calls):
    model = after_input("Flatten")
    for _ in range(depth):
        model["inbound_nodes"] = [[["x", 0, 0]], [["model", 1, 0]]][:calls]
        model = functional([source("x", 2), model], ["model", calls, 0])
    return model


REFUSED = {
    "code": (after_input("Lambda", function=["", None, None], function_type="lambda"), "runs no code"),
    "torch": (after_input("TorchModuleWrapper", module=""), "runs no code"),
    "SavedModel": (after_input("TFSMLayer", filepath="folder"), "runs no code"),
    "path": (after_input("StringLookup", vocabulary="words.txt"), "another file"),
    "function": (after_input("Lambda", function="get_file", function_type="function"), "Unknown"),
    "op": (after_input("TFOpLambda", ("x", 0, 0, {}), function="io.read_file"), "Unknown TensorFlow op"),
    "cycle": (after_input("Flatten", [("d", 0, 0)]), "circular"),
    "dangling": (after_input("Flatten", [("y", 0, 0)]), "incomplete"),
    "backwards": (after_input("Flatten", [("x", -1, 0)]), "incomplete"),
    "time-major": (after_input("LSTM", units=2, time_major=True), "time_major"),
    "deep": (nest(50, 1), "nested over 128"),
    "doubling": (nest(30, 2), "calls of layers"),
}


@pytest.mark.parametrize(("config", "reason"), REFUSED.values(), ids=REFUSED)
def test_every_format_refuses_the_same(config, reason, tmp_path):
    h5 = write_h5(tmp_path / "m.h5", config, {})
    with zipfile.ZipFile(zipped := tmp_path / "m.keras", "w") as archive:
        archive.writestr("config.json", json.dumps(config))
        archive.writestr("metadata.json", json.dumps({"keras_version": "2.15.0"}))
        archive.write(h5, "model.weights.h5")
    for load, given in (load_model, h5), (load_model, zipped), (model_from_json, json.dumps(config)):
        with pytest.raises(ValueError, match=reason):
            load(given)


def test_deep_nesting_within_the_limit_loads():
    assert model_from_json(json.dumps(nest(38, 1))).output_shape == (None, 2)


def pooled(L, x):
    return L.GlobalAveragePooling1D()(x)


MASKED = {
    "stacked": lambda L, x: L.GRU(2)(L.Bidirectional(L.SimpleRNN(3, return_sequences=True))(x)),
    "given a state": lambda L, x: L.SimpleRNN(4)(x, initial_state=pooled(L, L.TimeDistributed(L.Dense(4))(x))),
    "residual": lambda L, x: pooled(L, L.add([x, L.MultiHeadAttention(2, 3)(x, x)])),
    "dropping": lambda L, x: pooled(L, L.add([x, L.MultiHeadAttention(2, 3, dropout=0.1)(x, x)])),
    "before and after": lambda L, x: L.add(
        [pooled(L, x), pooled(L, L.MultiHeadAttention(2, 3)(x, x)), L.Dense(4)(L.Dense(4)(pooled(L, x)))]
    ),
    "greatest": lambda L, x: L.GlobalMaxPooling1D()(x),
}


@pytest.mark.filterwarnings("ignore:.*destroy the mask")
@pytest.mark.parametrize(
    "body",
    [pytest.param(x, id=k, marks=[] if k in ("stacked", "residual") else pytest.mark.slow) for k, x in MASKED.items()],
)
def test_masks_are_lost_where_keras_loses_them(body, tmp_path, keras):
    ids, x = keras.Input((3,), dtype="int32"), np.array([[1, 2, 0], [3, 0, 0], [0, 4, 1]])
    original = keras.Model(ids, body(keras.layers, keras.layers.Embedding(5, 4, "he_normal", mask_zero=True)(ids)))
    original.save(path := tmp_path / "m.keras")
    (model := load_model(path)).save(tmp_path / "again.keras")
    copies = [model_from_json(original.to_json()), model_from_json(model.to_json()), lamella.models.clone_model(model)]
    for each in copies:
        each.load_weights(path)
    results = [each(x) for each in (*copies, load_model(tmp_path / "again.keras"))]
    assert_close([*results, model.predict(x, verbose=0)], [np.asarray(original(x))] * 5, 1e-4)


def two_blocks(L, x):
    for _ in range(2):
        x = L.LayerNormalization()(L.add([x, L.MultiHeadAttention(2, 3)(x, x)]))
    return pooled(L, x)


@pytest.mark.filterwarnings("ignore:.*destroy the mask")
@pytest.mark.parametrize(
    ("body", "by_id"), [(MASKED["stacked"], False), (MASKED["given a state"], True), (two_blocks, True)]
)
def test_a_functional_model_spells_its_masks_out_for_keras(body, by_id, tmp_path, keras):
    x = np.array([[1, 2, 0], [3, 0, 0], [0, 4, 1]], "int32")
    x, first = (x, layers.Embedding(5, 4, "he_normal", mask_zero=True)) if by_id else (x[..., None], layers.Masking())
    inputs = Input(x.shape[1:], dtype="int32" if by_id else "float32")
    (model := lamella.Model(inputs, body(layers, first(inputs)))).save(path := tmp_path / "m.keras")
    assert load_model(path).to_json() == model.to_json()
    assert_close(np.asarray(keras.saving.load_model(path)(x)), model(x), 1e-4)


@pytest.mark.parametrize("declared", [[Input((None,), dtype="int32")], []])
def test_a_stack_of_recurrent_layers_keeps_its_mask_in_keras(declared, tmp_path, keras):
    x = np.array([[1, 2, 0], [3, 0, 0], [0, 4, 1]], "int32")
    stack = [layers.Embedding(5, 4, "he_normal", mask_zero=True), layers.LSTM(3, return_sequences=True), layers.GRU(2)]
    (model := Sequential(declared + stack)).compile("adam", "mse", run_eagerly=True)
    model.train_on_batch(x, floats(3, 2))
    model.save(path := tmp_path / "m.keras")
    assert json.dumps(load_model(path).get_config()) == json.dumps(model.get_config())
    theirs, longer = keras.saving.load_model(path), np.tile(x, 2)
    assert_close(np.asarray(theirs(longer)), model(longer), 1e-4)
    assert_close(*([x.numpy() for x in m.optimizer.variables] for m in (theirs, model)))


def test_keras_opens_a_model_without_an_input_that_was_loaded_or_cloned(tmp_path, keras):
    (model := Sequential([layers.Dense(2)]))(x := floats(2, 3))
    model.save(path := tmp_path / "m.keras")
    for again in load_model(path), lamella.models.clone_model(model):
        again.save(path)
        assert_close(np.asarray(keras.saving.load_model(path)(x)), again(x))


def recurrent_stack(L):
    return [L.Embedding(5, 4, "he_normal", mask_zero=True), L.LSTM(3, return_sequences=True), L.GRU(2)]


def nested(kind):
    inner, ids = recurrent_stack(layers), Input((3,), dtype="int32")
    inner = Sequential(inner) if kind == "sequential" else lamella.Model(ids, inner[2](inner[1](inner[0](ids))))
    return Sequential([Input((3,), dtype="int32"), inner])


def subclassed(framework, passes_mask):
    class Tagger(framework.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.table, self.first, self.second = recurrent_stack(framework.layers)

        def call(self, x):
            given = {"mask": framework.ops.not_equal(x, 0)} if passes_mask else {}
            return self.second(self.first(self.table(x)), **given)

    return Tagger


@pytest.mark.filterwarnings("ignore:.*destroy the mask")
@pytest.mark.parametrize(
    ("kind", "agrees"), [("functional", True), ("sequential", False), ("passes", True), ("relies", False)]
)
def test_the_masks_of_nested_and_subclassed_models_in_keras_are_as_documented(kind, agrees, tmp_path, keras):
    x = np.array([[1, 2, 3], [3, 0, 0]], "int32")
    model = subclassed(lamella, kind == "passes")() if kind in ("passes", "relies") else nested(kind)
    ours = model(x).numpy()
    model.save(path := tmp_path / "m.keras")
    theirs = np.asarray(keras.saving.load_model(path, {"Tagger": subclassed(keras, kind == "passes")})(x))
    assert_close(theirs[0], ours[0])  # the row without padding
    assert np.allclose(theirs[1], ours[1], atol=1e-5) == agrees
