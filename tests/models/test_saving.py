import os
import warnings

import numpy as np
import pytest

import lamella
from lamella import Input, Sequential, errors, layers
from lamella.optimizers import SGD, Adam
from tests.helpers import assert_close, assert_same, classifier, line
from tests.models.test_models import INPUTS, branching, subclassed


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle 1.weights.h5"


@pytest.mark.parametrize("make", [branching, subclassed])
@pytest.mark.parametrize("direction", ["to Keras", "from Keras", "within"])
def test_files_go_both_ways(make, direction, path, keras):
    source = make(keras if direction == "from Keras" else lamella)
    target = make(keras if direction == "to Keras" else lamella)
    source.save_weights(path)
    target.load_weights(path)
    assert_close(target.predict(INPUTS, verbose=0), source.predict(INPUTS, verbose=0))


def trained(optimizer, model=None):
    model = model or line(1)
    model.compile(optimizer, "mse")
    model.fit(np.float32([[1], [2]]), np.float32([3, 6]), epochs=3, verbose=0)
    return model


def resumed(path, optimizer):
    model = line(0)
    model.compile(optimizer, "mse")
    model.load_weights(path)
    return model


@pytest.mark.parametrize("writer", ["lamella", "keras"])
def test_a_newly_compiled_model_resumes(writer, path, keras):
    twin = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")])
    (trained(Adam(0.1)) if writer == "lamella" else trained(keras.optimizers.Adam(0.1), twin)).save_weights(path)
    model = resumed(path, Adam(0.1))
    trained(model.optimizer, model)
    assert_close([int(model.optimizer.iterations), model.get_weights()[0].item()], [6, 1.59486])


def test_the_saved_rate_returns_unless_a_new_one_was_chosen(path):
    model = trained(Adam(0.5))
    model.optimizer.learning_rate = 0.25
    model.save_weights(path)
    for rate, expected in (0.5, 0.25), (0.125, 0.125):
        model = resumed(path, Adam(rate))
        model.load_weights(path)
        assert float(model.optimizer.learning_rate) == expected


def test_another_optimizers_state_is_left_out(path):
    source = trained(SGD(0.01, momentum=0.9))
    source.save_weights(path)
    with pytest.warns(UserWarning, match="state of SGD"):
        model = resumed(path, "rmsprop")
    assert_same(model.get_weights(), source.get_weights())
    assert int(model.optimizer.iterations) == 0
    with warnings.catch_warnings(action="error"):
        line(0).load_weights(path)


@pytest.mark.parametrize(
    ("units", "message"),
    [
        ([16, 4], r"'dense_3' got arrays of shapes \[\(16, 3\), \(3,\)\]"),
        ([16], "no layer for them"),
        ([16, 3, 3], r"shapes \[\]"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(units, message, path):
    classifier().save_weights(path)
    model = Sequential([Input((6,)), *map(layers.Dense, units)])
    before = model.get_weights()
    with pytest.raises(errors.ShapeError, match=message):
        model.load_weights(path)
    assert_same(model.get_weights(), before)


def test_a_newer_format_is_refused(path):
    line(1).save_weights(path)
    path.write_bytes(path.read_bytes().replace(b"format 1", b"format 2", 1))
    with pytest.raises(ValueError, match="Upgrade lamella"):
        line(1).load_weights(path)


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failed_save_leaves_the_old_file(step, path, monkeypatch):
    def fail(*args):
        raise OSError("No space left on device")

    line(1).save_weights(path)
    old = path.read_bytes()
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(OSError, match="No space"):
        line(2).save_weights(path)
    assert path.read_bytes() == old and list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_saving_keeps_a_files_mode_and_a_link(path):
    line(1).save_weights(path)
    path.chmod(0o600)
    (link := path.with_name("latest.weights.h5")).symlink_to(path)
    line(2).save_weights(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert resumed(path, "sgd").get_weights()[0] == 2


def test_bad_requests(path):
    with pytest.raises(ValueError, match="a name ending in"):
        line(1).save_weights(path.with_name("model.h5"))
    with pytest.raises(ValueError, match="no weights to save yet"):
        Sequential([layers.Dense(1)]).save_weights(path)
    with pytest.raises(ValueError, match="shards cannot be replaced all at once"):
        line(1).save_weights(path.with_suffix(".json"), max_shard_size=1)
    with pytest.raises(FileNotFoundError):
        line(1).load_weights(path)
    line(1).save_weights(path)
    with pytest.raises(FileExistsError):
        line(2).save_weights(path, overwrite=False)


def test_slots_go_only_to_the_weights_that_they_belong_to(path):
    def with_frozen(index):
        model = Sequential([Input((1,)), layers.Dense(1), layers.Dense(1)])
        model.layers[index].trainable = False
        model.compile("adam", "mse")
        return model

    source, alike, other = trained(Adam(), with_frozen(0)), with_frozen(0), with_frozen(1)
    source.save_weights(path)
    alike.load_weights(path)
    assert_same(alike.optimizer.variables, source.optimizer.variables)
    with pytest.warns(UserWarning, match="for other weights"):
        other.load_weights(path)
    assert int(other.optimizer.iterations) == 0


def test_loading_a_file_from_before_training_resets_the_optimizer(path):
    model = line(1)
    model.compile("adam", "mse")
    model.save_weights(path)
    trained(model.optimizer, model).load_weights(path)
    assert [bool(variable.numpy().any()) for variable in model.optimizer.variables] == [False, True, False, False]


def test_layers_popped_and_added_again_are_saved_in_their_new_order(path):
    first, second = layers.Dense(2, "tanh"), layers.Dense(2)
    model = Sequential([Input((2,)), first, second])
    for layer in model.pop(), model.pop():
        model.add(layer)
    assert model.layers == [second, first]
    model.save_weights(path)
    twin = Sequential([Input((2,)), layers.Dense(2), layers.Dense(2, "tanh")])
    twin.load_weights(path)
    assert_same(twin([[1.0, 2.0]]), model([[1.0, 2.0]]))
