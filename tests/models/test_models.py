"""Sequential, functional and subclassed models, and what they print."""

import re
import sys

import numpy as np
import pytest

import lamella
from lamella import Input, Model, Sequential, layers, ops
from lamella.models import progress
from tests.helpers import assert_close, classifier, floats, labelled


def branching(framework):
    """Two inputs, two outputs, a shared layer, a nested model and plain ops."""
    L = framework.layers
    left, right = L.Input((3,), name="left"), L.Input((3,), name="aright")
    shared, inner = (
        L.Dense(4, "relu", name="shared"),
        framework.Sequential([L.Dense(4, name="deep"), L.Dense(4)], name="inner"),
    )
    a, b = shared(L.Dense(3, name="early")(left)), shared(right)
    joined = framework.ops.concatenate([a * 2 + inner(b), b[:, :2]], -1)
    return framework.Model(
        [left, right], [L.Dense(2, name="z")(joined), L.Dense(1, "sigmoid", name="a")(a)], name="net"
    )


def subclassed(framework):
    L = framework.layers

    class Pair(L.Layer):
        def __init__(self):
            super().__init__()
            self.second, self._first = L.Dense(3), L.Dense(3)
            self.grid = [[L.Dense(3)], {"b": L.Dense(3), "a": L.Dense(3)}]

        def call(self, x):
            return self.grid[1]["a"](self.grid[1]["b"](self.grid[0][0](self.second(self._first(x)))))

    class Net(framework.Model):
        def __init__(self):
            super().__init__()
            self.out, self.alpha, self.pair, self.blocks = L.Dense(2), L.Dense(3), Pair(), [L.Dense(3), L.Dense(3)]
            self.stack, self.middle, self.norms = [], L.Dense(3), []
            for _ in range(2):
                self.stack.append(L.Dense(3))
                self.norms.insert(0, L.Dense(3, "tanh"))
            self.gain = framework.Variable(1 + 0.1 * np.random.rand(2).astype("float32"))
            self.shift = self.add_weight(shape=(2,), initializer="random_normal")

        def call(self, inputs):
            x = self.blocks[1](self.blocks[0](self.pair(self.alpha(inputs[0] + inputs[1]))))
            for dense, norm in zip(self.stack, self.norms, strict=True):
                x = x + norm(self.middle(dense(x)))
            return self.out(x) * self.gain + self.shift, x[:, :1]

    model = Net()
    model([floats(1, 3)] * 2)
    return model


INPUTS, TARGETS = [floats(20, 3), floats(20, 3, seed=1)], [floats(20, 2), floats(20) > 0]


def test_a_branching_model_trains_as_in_keras(keras):
    ours, theirs = branching(lamella), branching(keras)
    assert [layer.name for layer in ours.layers] == [layer.name for layer in theirs.layers]
    theirs.set_weights(ours.get_weights())
    results = []
    for model in ours, theirs:
        model.compile(
            "adam", {"a": "binary_crossentropy", "z": "mse"}, {"z": 0.5, "a": 2.0}, {"z": ["mae"], "a": ["acc", "mse"]}
        )
        named = {"aright": INPUTS[1], "left": INPUTS[0]}, {"z": TARGETS[0], "a": TARGETS[1]}
        history = model.fit(*named, 8, epochs=2, shuffle=False, verbose=0).history
        results.append((history, model.evaluate(*named, verbose=0), model.predict(INPUTS, verbose=0)))
    assert results[0][0].keys() == results[1][0].keys()
    assert_close(*results)


def test_dicts_match_by_name():
    x = Input((1,), name="x")
    model = Model({"only": x}, {"z": x * 2, "a": x * 3})
    model.compile(loss={"a": "mae", "z": "mse"})
    logs = model.evaluate({"only": [[1]]}, {"a": [[0]], "z": [[0]]}, return_dict=True, verbose=0)
    assert logs == {"loss": 7, "z_loss": 4, "a_loss": 3}
    assert model.predict({"only": [[1]]}, verbose=0) == {"z": 2, "a": 3}


def test_a_subclassed_model_with_several_inputs_and_outputs_learns():
    model = subclassed(lamella)
    model.compile(lamella.optimizers.Adam(0.01), ["mse", None])
    losses = model.fit(INPUTS, [TARGETS[0], None], epochs=30, verbose=0).history["loss"]
    assert losses[-1] < 0.7 * losses[0]
    assert [y.shape for y in model.predict(INPUTS, verbose=0)] == [(20, 2), (20, 1)]


def test_a_model_of_a_models_middle():
    model, x = classifier(), floats(4, 6)
    hidden = Model(model.inputs, model.get_layer(index=0).output)
    head = Model(model.get_layer("dropout").input, model.output)
    assert_close(head(hidden.predict(x, verbose=0)), model(x))


def test_sequential_builds_late_and_can_be_edited():
    model = Sequential([layers.Flatten(), layers.Dense(4)])
    assert not model.built
    assert model.predict(floats(5, 2, 3), verbose=0).shape == (5, 4)
    model.add(layers.Dense(2))
    assert model.predict(floats(5, 2, 3), verbose=0).shape == (5, 2)
    model.pop()
    assert (model.input_shape, model.output_shape, model.count_params()) == ((None, 2, 3), (None, 4), 28)
    assert Sequential([layers.Dense(2, input_shape=(3,))]).count_params() == 8


@pytest.mark.parametrize("make", [classifier, branching])
def test_a_config_rebuilds_the_model(make):
    model = make(lamella)
    again = type(model).from_config(model.get_config())
    assert again.count_params() == model.count_params()
    assert not set(again.weights) & set(model.weights)


def test_float64_throughout():
    model = Sequential([Input((1,), dtype="float64"), layers.Dense(1, kernel_initializer="ones", dtype="float64")])
    model.compile(lamella.optimizers.SGD(0.25), "mse")
    model.fit([[1.0]], np.array([1 + 1e-10]), verbose=0)
    assert model.predict(np.ones((1, 1)), verbose=0).item() == pytest.approx(1 + 1e-10, abs=1e-14)


def wired_badly():
    a, b = Input((2,), name="a"), Input((2,), name="b")
    return Model(a, a + b)


def named_twice():
    x = Input((2,))
    return Model(x, layers.Dense(2, name="d")(layers.Dense(2, name="d")(x)))


def fit_branching(x=INPUTS, y=TARGETS, **options):
    model = branching(lamella)
    model.compile(**{"loss": "mse"} | options)
    model.fit(x, y, verbose=0)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (wired_badly, "needs the input 'b'"),
        (named_twice, "2 layers named 'd'"),
        (lambda: Model(ops.ones(2), ops.ones(2)), "expected symbolic tensors"),
        (lambda: np.sum(np.asarray(Input((2,)))), "has no value"),
        (lambda: Sequential([layers.Dense]), "expected a layer"),
        (lambda: classifier().get_layer("dens"), "Did you mean 'dense'"),
        (lambda: fit_branching(x=INPUTS[0]), "got 1 inputs, but expected 2"),
        (lambda: fit_branching(x={"left": INPUTS[0], "right": INPUTS[1]}), r"expected \['aright'\]"),
        (lambda: fit_branching(y=TARGETS[0]), "got 1 in y"),
        (lambda: fit_branching(loss={"zz": "mse"}), "Unknown output 'zz'"),
        (lambda: fit_branching(metrics=["mae"]), "got 1 in metrics"),
    ],
)
def test_bad_input(action, message):
    with pytest.raises((ValueError, TypeError), match=message):
        action()


def test_summary(capsys):
    model = branching(lamella)
    model.get_layer("early").trainable = False
    model.get_layer("z").name = "[bold]z"
    model.summary(120, expand_nested=True, show_trainable=True)
    text = capsys.readouterr().out
    assert re.search(r"shared \(Dense\) +│ \(None, 4\) +│ +16 │ early, aright +│ Y", text)
    assert all(
        part in text
        for part in ('Model: "net"', "[bold]z (Dense)", "deep (Dense)", "Total params: 87", "Non-trainable params: 12")
    )


def fit_output(capsys, **options):
    model = classifier()
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.fit(*labelled(), epochs=2, validation_split=0.2, **options)
    return capsys.readouterr().out


@pytest.mark.parametrize("verbose", ["auto", 1, 2])
def test_a_log_gets_one_plain_line_an_epoch(verbose, capsys):
    line = r"2/2 - \d+s - \d+(s|ms|us)/step - loss: [\d.]+ - val_loss: [\d.]+\n"
    assert re.fullmatch(f"Epoch 1/2\n{line}Epoch 2/2\n{line}", fit_output(capsys, verbose=verbose))


def test_a_notebook_gets_a_bar_that_overwrites_itself(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    monkeypatch.setattr(progress, "REDRAW_SECONDS", 0)
    lines = fit_output(capsys).split("\n")
    assert len(lines) == 5 and "\x1b" not in "".join(lines)
    assert re.match(r"1/2 \[=+ +\].*\r2/2 \[=+\] [^\r]*val_loss[^\r]*$", lines[1])
    assert fit_output(capsys, verbose=0) == ""


def test_a_models_own_build_may_call_its_parents():
    class Scaled(Model):
        def build(self, shape):
            super().build(shape)
            self.inputs = self.add_weight(shape[-1:], "ones")

        def call(self, x):
            return x * self.inputs

    model = Scaled()
    model.build((None, 3))
    model.build((None, 3))
    assert model.count_params() == 3
    assert_close(model(floats(2, 3)), floats(2, 3))


def test_fractions_are_not_cut_off_by_an_integer_input():
    model = Sequential([Input((1,), dtype="int32"), layers.Activation("linear")])
    assert model.predict([[2.0]], verbose=0) == 2
    with pytest.raises(ValueError, match="expected whole numbers"):
        model.predict([[2.5]], verbose=0)


@pytest.mark.parametrize(
    ("merge", "reference", "shapes", "expected"),
    [
        (layers.Add, sum, [(None, 3), (5, 3)], (None, 5, 3)),
        (layers.Concatenate, lambda pair: np.concatenate(pair, -1), [(None, None, 2), (5, 5, 3)], (None, 5, 5, 5)),
        (lambda: layers.Concatenate(1), lambda pair: np.concatenate(pair, 1), [(None, None), (4, 5)], (None, None, 5)),
    ],
)
def test_an_unknown_size_can_meet_a_fixed_one(merge, reference, shapes, expected):
    inputs = [Input(shape) for shape in shapes]
    model = Model(inputs, merge()(inputs))
    assert model.output_shape == expected
    x = [floats(2, *(size or 5 for size in shape)) for shape in shapes]
    assert_close(model.predict(x, verbose=0), reference(x))
    with pytest.raises(lamella.errors.ShapeError):
        model.predict([floats(2, *(size or 7 for size in shape)) for shape in shapes], verbose=0)
