import copy
import gc
import pickle
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import lamella
from lamella import Input, Model, Sequential, errors, layers, ops
from lamella.callbacks import Callback, TerminateOnNaN
from lamella.optimizers import SGD
from tests.helpers import assert_close, assert_same, classifier, floats, labelled, line

SPARSE = "sparse_categorical_crossentropy"


def compiled_classifier(**options):
    model = classifier(dropout=0.2)
    model.compile("adam", SPARSE, metrics=["accuracy"], **options)
    return model


def state(model):
    return [variable.numpy() for variable in model.variables + model.optimizer.variables]


class Times(layers.Layer):
    k: float = 1.0

    def call(self, x):
        self.last_shape = x.shape
        return x * self.k


def test_compiled_training_is_eager_training():
    def train(**options):
        lamella.utils.set_random_seed(3)
        model = compiled_classifier(**options)
        return model.fit(*labelled(), 16, epochs=3, validation_split=0.2, verbose=0).history, state(model)

    assert_close(train(), train(run_eagerly=True))
    assert_same(train(), train())


def test_a_short_last_batch_and_a_new_data_set_need_no_new_code(compiled):
    model = compiled_classifier()
    for rows in 50, 75:
        model.fit(*labelled(rows), 16, epochs=2, verbose=0)
    assert int(model.optimizer.iterations) == 2 * (4 + 5)
    assert len(compiled()) == 1


def test_every_row_is_used_once_an_epoch_in_a_new_order():
    seen = lamella.Variable(np.zeros(23), trainable=False)
    first_rows = []

    class Counting(Model):
        def train_step(self, x):
            seen.assign_add(ops.sum(ops.one_hot(x, 23), 0))
            return {"first": x[0]}

    class Collect(Callback):
        def on_epoch_end(self, epoch, logs):
            first_rows.append(logs["first"])

    model = Counting()
    model.compile()
    model.fit(np.arange(23), batch_size=5, epochs=6, callbacks=[Collect()], verbose=0)
    model.fit(np.arange(23), batch_size=5, epochs=3, steps_per_epoch=2, verbose=0)
    assert (seen.numpy() == 7).all()
    assert len(set(first_rows)) > 2


def test_fit_options_match_keras(keras):
    (x, y), ours, theirs = labelled(), classifier(), classifier(keras)
    theirs.set_weights(ours.get_weights())
    results = []
    for model in ours, theirs:
        model.compile(
            "sgd",
            SPARSE,
            metrics=["sparse_categorical_crossentropy", "acc"],
            weighted_metrics=["sparse_categorical_accuracy"],
        )
        options = {"batch_size": 16, "shuffle": False, "verbose": 0}
        first = model.fit(
            x,
            y,
            epochs=4,
            initial_epoch=1,
            class_weight={0: 3.0, 2: 0.5},
            validation_data=(x, y),
            validation_freq=2,
            **options,
        )
        second = model.fit(x, y, sample_weight=abs(x[:, 0]), validation_split=0.3, **options)
        on_batch = model.train_on_batch(x[:7], y[:7]), model.test_on_batch(x[:3], y[:3], return_dict=True)
        results.append(
            (
                first.epoch,
                first.history,
                second.history,
                on_batch,
                model.evaluate(x, y, verbose=0, steps=1),
                model.predict(x, verbose=0),
            )
        )
    assert results[0][1].keys() == results[1][1].keys()
    assert_close(*results)


def test_hooks_run_in_the_order_of_keras(keras):
    def hooks(framework):
        called, model, names = [], classifier(framework), [name for name in vars(Callback) if name.startswith("on_")]

        def recorder(name):
            return lambda self, *args, **kwargs: called.append((name, [x for x in args if isinstance(x, int)]))

        callbacks = [type("Record", (framework.callbacks.Callback,), {name: recorder(name) for name in names})()]
        model.compile("sgd", SPARSE)
        model.fit(*labelled(), epochs=2, validation_data=labelled(), callbacks=callbacks, verbose=0)
        model.predict(labelled()[0], callbacks=callbacks, verbose=0)
        return called

    assert hooks(lamella) == hooks(keras)


def test_a_callback_can_stop_training_and_change_the_rate():
    class Steer(Callback):
        def on_batch_end(self, batch, logs):
            self.model.optimizer.learning_rate = 0.0
            self.model.stop_training = batch == 2

    model = line(0)
    model.compile(SGD(0.25), "mse")
    model.fit(np.ones((9, 1)), np.ones(9), 1, epochs=5, callbacks=[Steer()], verbose=0)
    assert (int(model.optimizer.iterations), model.get_weights()[0].item()) == (3, 0.5)


def test_changes_after_the_first_run_take_effect():
    layer = Times()
    model = Sequential(
        [Input((1,)), layer, layers.Dense(1, kernel_initializer="ones"), layers.Dense(1, kernel_initializer="ones")]
    )
    assert model.predict_on_batch([[1.0]]) == 1
    layer.k = 5.0
    assert model.predict([[1.0]], verbose=0) == 5
    model.compile("sgd", "mse")
    model.train_on_batch([[1.0]], [0.0])
    model.layers[1].trainable = False
    before = model.get_weights()
    model.train_on_batch([[1.0]], [0.0])
    assert [np.array_equal(a, b) for a, b in zip(before, model.get_weights(), strict=True)] == [
        True,
        True,
        False,
        False,
    ]


def test_hidden_state_changed_by_a_callback_counts_from_the_next_epoch():
    factors = np.ones(5000)  # too large to be watched

    class Double(Callback):
        def on_epoch_end(self, epoch, logs):
            factors[0] *= 2

    model = line(1)
    model.compile(SGD(0.0), lambda y_true, y_pred: y_pred * factors[0])
    assert model.fit([[1.0]], [0.0], epochs=3, callbacks=[Double()], verbose=0).history["loss"] == [1, 2, 4]


def test_a_call_that_sets_attributes_is_not_traced_forever():
    model = Sequential([Input((1,)), Times()])
    model.predict_on_batch(floats(2, 1))
    traced = model.layers[0].last_shape
    model.predict_on_batch(floats(2, 1))
    assert model.layers[0].last_shape is traced


def test_dropout_forced_on_draws_afresh_in_predict():
    x = Input((64,))
    model = Model(x, layers.Dropout(0.5)(x, training=True))
    rows = np.concatenate([model.predict(np.ones((4, 64)), batch_size=1, verbose=0) for _ in range(2)])
    assert len(np.unique(rows, axis=0)) == 8


def test_new_lengths_share_one_program(compiled):
    model = Sequential([Input((None, 2)), layers.Dense(4), layers.Maxout(2)])
    for length in range(3, 13):
        assert_close(model.predict(floats(2, length, 2), verbose=0), model(floats(2, length, 2)))
    assert len(compiled()) == 1


@pytest.mark.cpu
def test_predict_from_several_threads():
    model, start = Sequential([Input((300,)), layers.Dense(300, kernel_initializer="ones")]), threading.Barrier(4)

    def always_right(value):
        start.wait()
        return all((model.predict(np.full((70, 300), value), verbose=0) == 300 * value).all() for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(always_right, [1.0, 2.0, 3.0, 4.0]))


def test_predict_in_a_loop_keeps_no_memory():
    model, row = classifier(), np.ones((1, 6))

    def held_after(calls):
        for _ in range(calls):
            model.predict(row, verbose=0)
        gc.collect()
        sys._clear_type_cache()  # it holds attribute names, up to a fixed number
        return tracemalloc.get_traced_memory()[0]

    held_after(10)
    tracemalloc.start()
    try:
        before = held_after(100)
        assert held_after(2000) - before < 8000
    finally:
        tracemalloc.stop()


def test_predict_on_no_rows():
    assert classifier().predict(np.zeros((0, 6)), verbose=0).shape == (0, 3)


def test_a_fitted_model_can_be_copied_and_goes_on_alike():
    model = compiled_classifier()
    model.fit(*labelled(), verbose=0)
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for each in model, *twins:
        each.fit(*labelled(), shuffle=False, verbose=0)
    for twin in twins:
        assert_same(state(twin), state(model))


def test_function_metrics_are_neither_broadcast_nor_averaged_by_batch():
    def error(y_true, y_pred):
        return ops.mean((y_true - y_pred) ** 2)

    model = line(1)
    model.compile(loss=error, metrics=[error, "mse"])
    assert model.evaluate([[1], [2], [3]], [1, 2, 3], verbose=0) == [0, 0, 0]
    assert model.evaluate([[0], [0], [3]], np.zeros((3, 1)), batch_size=2, verbose=0) == [3, 3, 3]


@pytest.mark.parametrize("shape", [(4,), (4, 1), (1, 4), (2, 2)])
def test_class_weight_on_sequences_too(shape):
    y = np.reshape([0, 0, 0, 1], shape)
    model = Sequential([layers.Dense(2, "softmax", kernel_initializer="zeros")])
    model.compile(SGD(0.0), SPARSE)
    x = np.ones((4, 1) if len(y) == 4 else (*shape, 1))
    assert_close(model.fit(x, y, class_weight={0: 1, 1: 5}, verbose=0).history["loss"], [2 * np.log(2)])


def test_accuracy_on_logits():
    model = line(1)
    model.compile(loss=lamella.losses.BinaryCrossentropy(from_logits=True), metrics=["accuracy"])
    assert model.evaluate([[0.2], [-1]], [1, 0], verbose=0)[1] == 1


def test_tables_are_read_by_position():
    table = pd.DataFrame(
        {"a": [1.0, 2, 3], "b": [True, False, True], "c": pd.array([1, 2, 3], "Int64")}, index=[7, 3, 5]
    )
    model = Sequential([Input((3,)), layers.Dense(1, kernel_initializer="ones")])
    for result in (
        model.predict(table, verbose=0),
        model.predict_on_batch(table),
        model(table),
        model.predict(table.to_numpy(), verbose=0),
    ):
        assert_close(result, np.array([[3], [4], [7]]))
    with pytest.raises(errors.DTypeError, match="column 'b'"):
        model.predict(table.assign(b="text"))


def test_a_custom_step_and_added_losses():
    class Penalized(Model):
        def __init__(self):
            super().__init__()
            self.dense, self.size = (
                layers.Dense(1, kernel_initializer="ones", use_bias=False),
                lamella.metrics.Mean("size"),
            )

        def call(self, x):
            y = self.dense(x)
            self.add_loss(ops.mean(y * y))
            return y

        def train_step(self, x):
            with lamella.GradientTape() as tape:
                self.size.update_state(self(x))
                loss = self.compute_loss()
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {"loss": loss, "size": self.size.result()}

    model = Penalized()
    model.compile(SGD(0.25))
    assert model.fit(np.ones((2, 1)), epochs=2, verbose=0).history == {"loss": [1, 0.25], "size": [1, 0.5]}


def spoiled(array, row, value):
    array = array.astype(np.result_type(array, value))
    array[row] = value
    return array


X, Y = labelled(200)
BAD_DATA = {
    "features": ({"x": X[:, :5]}, r"Sequential 'sequential' got shape \(32, 5\) .* expected \(None, 6\)"),
    "rows": ({"y": Y[:-1]}, "fit got 200 rows in x, 199 rows in y"),
    "no rows": ({"x": X[:0], "y": Y[:0]}, "0 rows"),
    "text": ({"x": X.astype(str)}, "fit cannot use x: .* expected numbers"),
    "ragged": ({"x": [[1, 2], [3]]}, "fit cannot use x"),
    "generator": ({"x": iter([X])}, "`y` beside a list_iterator"),
    "no targets": ({"y": None}, "no target"),
    "one-hot": ({"y": np.eye(3)[Y]}, "one-hot"),
    "label": ({"y": spoiled(Y, 150, 3)}, "label 3.* from 0 to 2"),
    "fractional label": ({"y": spoiled(Y, 150, 0.5)}, "label 0.5"),
    "nan": ({"x": spoiled(X, (150, 2), np.nan)}, r"nan in x, at \[150, 2\]"),
    "infinity": ({"x": spoiled(X, (150, 2), np.inf)}, r"inf in x, at \[150, 2\]"),
    "nan label": ({"y": spoiled(Y, 150, np.nan)}, r"nan in y, at \[150\]"),
    "nan weight": ({"sample_weight": spoiled(np.ones(200), 150, np.nan)}, "nan in sample_weight"),
    "weight shape": ({"sample_weight": np.ones((200, 2))}, "sample weights"),
    "validation label": ({"validation_data": (X, spoiled(Y, 150, -1))}, "label -1"),
    "validation nan": ({"validation_data": (spoiled(X, 150, np.nan), Y)}, "validation got nan in x"),
    "validation features": ({"validation_data": (X[:, :5], Y)}, "got shape"),
    "split": ({"validation_split": 1.0}, "validation_split=1.0"),
    "batch size": ({"batch_size": 0}, "batch_size=0"),
    "class": ({"class_weight": {3: 1.0}}, "key 3 in class_weight"),
}


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(("change", "message"), BAD_DATA.values(), ids=BAD_DATA)
def test_bad_data_is_named_and_changes_nothing(change, message, eager):
    model = compiled_classifier(run_eagerly=eager)
    model.fit(X, Y, verbose=0)
    before = state(model)
    with pytest.raises(ValueError, match=message):
        model.fit(**{"x": X, "y": Y, "shuffle": False, "verbose": 0} | change)
    assert_same(state(model), before)
    assert np.isfinite(model.train_on_batch(X, Y)).all()


@pytest.mark.parametrize("call", ["evaluate", "train_on_batch", "test_on_batch"])
def test_other_calls_name_a_nan_too(call):
    with pytest.raises(errors.NonFiniteError, match=f"{call} got nan in x"):
        getattr(compiled_classifier(), call)(spoiled(X, 150, np.nan), Y)


@pytest.mark.parametrize("eager", [False, True])
def test_a_step_that_is_not_finite_is_named_and_not_taken(eager):
    model, x = line(1), np.float32([[0]] * 70 + [[1]] + [[0]] * 9)
    model.compile(SGD(0.1), lambda y_true, y_pred: ops.sqrt(ops.sum((y_true - y_pred) ** 2, -1)), run_eagerly=eager)
    with pytest.raises(errors.NonFiniteError, match=r"Step 71 of epoch 1 .* gradient of 'dense/kernel' is nan"):
        model.fit(x, np.ones(80), 1, shuffle=False, verbose=0)
    assert (int(model.optimizer.iterations), model.get_weights()[0].item()) == (70, 1)
    history = model.fit(x, np.ones(80), 1, epochs=3, shuffle=False, callbacks=[TerminateOnNaN()], verbose=0)
    assert history.epoch == [0] and int(model.optimizer.iterations) == 140


def test_an_interrupted_eager_step_is_undone():
    class Interrupted(Sequential):
        def train_step(self, data):
            super().train_step(data)
            raise KeyboardInterrupt

    model = Interrupted(line(1).layers)
    model.compile("sgd", "mse", run_eagerly=True)
    with pytest.raises(KeyboardInterrupt):
        model.train_on_batch([[1.0]], [0.0])
    assert model.get_weights()[0] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "msee"}, "Unknown loss 'msee'. Did you mean 'mse'"),
        ({"loss": "mse", "metrics": ["acuracy"]}, "Did you mean 'accuracy'"),
        ({"loss": 3}, "Got 3 as the loss"),
        ({"optimizer": print}, "optimizer="),
    ],
)
def test_compile_refuses_unknown_names(options, message):
    with pytest.raises(ValueError, match=message):
        line(1).compile(**options)


def test_fit_before_compile():
    with pytest.raises(RuntimeError, match="Call `compile"):
        line(1).fit([[1.0]], [1.0])


def test_a_step_written_as_in_the_keras_guides_reports_compiled_metrics():
    class Guide(Sequential):
        def train_step(self, data):
            y_pred = self(data[0])
            for metric in self.metrics:
                metric.update_state(
                    *([self.compute_loss(*data, y_pred)] if metric.name == "loss" else [data[1], y_pred])
                )
            return {metric.name: metric.result() for metric in self.metrics}

    model = Guide(line(1).layers)
    model.compile(loss="mse", metrics=["mae"])
    assert model.fit([[3.0]], [1.0], verbose=0).history == {"loss": [4], "mae": [2]}


def test_penalties_constraints_and_loss_weights_changed_later_take_effect():
    model, weights, data = line(-1), [1.0], ([[1.0]], [0.0])
    model.compile(SGD(0.0), "mse", loss_weights=weights)
    losses = [model.train_on_batch(*data)]
    weights[0] = 2.0
    losses.append(model.train_on_batch(*data))
    model.weights[0].regularizer = lamella.regularizers.L2(1.0)
    losses.append(model.train_on_batch(*data))
    model.weights[0].constraint = lamella.constraints.NonNeg()
    assert [*losses, model.train_on_batch(*data), model.train_on_batch(*data)] == [1, 2, 3, 3, 0]


def test_eager_code_sees_each_row_once():
    rows = []

    class Count(layers.Layer):
        def call(self, x, training=False):
            rows.extend([len(x)] if training else [])
            return x

    model = Sequential([Input((1,)), Count(), layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    model.fit(floats(10, 1), floats(10), 4, verbose=0)
    assert rows == [4, 4, 2]


def test_one_target_for_each_weighted_time_step():
    model = Sequential([layers.Activation("linear")])
    model.compile(loss="mse", weighted_metrics=["mae"])
    assert model.evaluate([[[1.0], [3.0]]], [[0, 0]], sample_weight=[[0, 1]], verbose=0) == [4.5, 3]


def test_only_a_real_change_to_this_model_traces_it_again():
    model, other = Sequential([Input((1,)), Times(), layers.Dense(1)]), line(1)
    model.compile("sgd", "mse")
    shapes = []
    for _ in range(4):
        model.train_on_batch(floats(2, 1), floats(2))
        model.predict_on_batch(floats(2, 1))
        shapes.append(model.layers[0].last_shape)
    assert shapes[-1] is shapes[-2]
    model.train_on_batch(floats(2, 1), floats(2))
    (program,) = model._function("train_once")._programs.values()
    for step in range(3):
        other.note, model.trainable = step, False
        model.trainable = True
        model.train_on_batch(floats(2, 1), floats(2))
        shapes.append(program.job)
    assert shapes[-1] is shapes[-2]


def test_an_ignored_class_does_not_hide_a_bad_label():
    model = classifier()
    model.compile("sgd", lamella.losses.SparseCategoricalCrossentropy(ignore_class=255))
    with pytest.raises(errors.OutOfRangeError, match="label 7"):
        model.fit(X, spoiled(spoiled(Y, 5, 255), 150, 7), shuffle=False, verbose=0)
    assert int(model.optimizer.iterations) == 0


def test_a_deep_functional_model_can_be_copied():
    x = y = Input((1,))
    for _ in range(300):
        y = layers.Activation("linear")(y + 1)
    model = Model(x, y)
    assert copy.deepcopy(model)([[0.0]]).item() == pickle.loads(pickle.dumps(model))([[0.0]]).item() == 300


def test_predict_sees_a_change_inside_a_table():
    table = pd.DataFrame({"w": [1.0]})
    model = Sequential([layers.Activation(lambda x: x * table["w"].to_numpy())])
    assert model.predict([[1.0]], verbose=0) == 1
    table.loc[0, "w"] = 5.0
    assert model.predict([[1.0]], verbose=0) == 5
