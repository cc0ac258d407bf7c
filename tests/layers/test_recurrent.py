import copy
import importlib
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lamella
from lamella import layers, ops, tree
from lamella.errors import OutOfRangeError, ShapeError
from lamella.layers import (
    GRU,
    LSTM,
    RNN,
    Bidirectional,
    Embedding,
    GRUCell,
    LSTMCell,
    MultiRNNCell,
    SimpleRNNCell,
    TimeDistributed,
)
from tests.helpers import assert_close, assert_same, floats
from tests.layers.parity import assert_like_keras, twins

X = floats(4, 5, 3)
MASK = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [0, 0, 0, 0, 0]], bool)
IDS = np.arange(1, 21, dtype="int32").reshape(4, 5) % 6 * MASK
ALL = {"return_sequences": True, "return_state": True}
BOTH_MODES = pytest.mark.parametrize("state_is_tuple", [True, False], ids=["tuple", "flat"])


def table(name, rows):
    return pytest.mark.parametrize(name, rows.values(), ids=rows)


def states(*sizes):
    return [floats(4, size, seed=seed) for seed, size in enumerate(sizes, 20)]


def ops_for(L):
    return importlib.import_module(L.__name__.partition(".")[0]).ops


def users_cell(L):
    class Leaky(L.Layer):
        """Has states of two sizes, and no `get_initial_state` or `output_size`."""

        state_size = (2, 3)

        def build(self, input_shape):
            self.kernel = self.add_weight((input_shape[-1], 2))

        def call(self, inputs, states, training=False):
            trace = 0.5 * states[1] + inputs
            h = ops_for(L).tanh(ops_for(L).matmul(trace, self.kernel) + states[0] * (2 if training else 1))
            return h, [h, trace]

    return Leaky()


def centring(L):
    class Centre(L.Layer):
        def call(self, x):
            return x - ops_for(L).mean(x, axis=0)

        def compute_output_shape(self, input_shape):
            return input_shape

    return Centre()


def passing_masks_on(layer):
    """Keras 3.16's recurrent layers compute a mask for their output, but drop it unless this is set."""
    if type(layer).__module__.startswith("keras."):
        for part in layer._flatten_layers():
            part.supports_masking = True
    return layer


def case(make, mask=None, inputs=X, **arguments):
    return lambda: assert_like_keras(lambda K: passing_masks_on(make(K.layers)), inputs, mask, **arguments)


def started(make, *sizes):
    """A masked case in a functional model whose other inputs are the initial state."""

    def model(K):
        x, *first = [K.Input(shape) for shape in [(None, 3), *((size,) for size in sizes)]]
        # Given a second tensor, Keras 3.16 overlooks the mask on the first.
        mask = None if K is lamella else K.ops.any(K.ops.not_equal(x, 0), -1)
        outputs = passing_masks_on(make(K.layers))(K.layers.Masking()(x), initial_state=first, mask=mask)
        return K.Model([x, *first], K.tree.flatten(outputs))

    return lambda: assert_like_keras(model, [X * MASK[..., None], *states(*sizes)])


LIKE_KERAS = {
    "simple": case(lambda L: L.SimpleRNN(2, "relu", **ALL)),
    "simple-masked-no-bias": case(lambda L: L.SimpleRNN(2, use_bias=False), MASK),
    "lstm": case(lambda L: L.LSTM(2, dropout=0.5, recurrent_dropout=0.5)),
    "lstm-masked": case(lambda L: L.LSTM(2, "softsign", "tanh", **ALL), MASK),
    "lstm-backwards": case(lambda L: L.LSTM(2, go_backwards=True, unroll=True, **ALL)),
    "lstm-zeroed": case(lambda L: L.LSTM(2, zero_output_for_mask=True, **ALL), MASK),
    "lstm-started": started(lambda L: L.LSTM(2, **ALL), 2, 2),
    "gru-masked-backwards": case(lambda L: L.GRU(2, go_backwards=True), MASK),
    "gru-zeroed-last": case(lambda L: L.GRU(2, use_bias=False, zero_output_for_mask=True), MASK),
    "gru-reset-before": case(lambda L: L.GRU(2, reset_after=False, **ALL), MASK),
    "stack": case(lambda L: L.RNN([L.LSTMCell(4), L.GRUCell(2)], **ALL), MASK),
    "users-cell": case(lambda L: L.RNN(users_cell(L), **ALL), MASK, training=True),
    "both-ways": case(lambda L: L.Bidirectional(L.GRU(2)), MASK),
    "both-ways-sum": case(lambda L: L.Bidirectional(L.SimpleRNN(2, return_sequences=True), "sum"), MASK),
    "both-ways-mul": case(lambda L: L.Bidirectional(L.SimpleRNN(2, return_state=True), "mul")),
    "both-ways-ave": case(lambda L: L.Bidirectional(L.RNN(L.SimpleRNNCell(2)), "ave")),
    "both-ways-apart": case(lambda L: L.Bidirectional(L.SimpleRNN(2, return_sequences=True), None), MASK),
    "both-ways-started": started(lambda L: L.Bidirectional(L.LSTM(2, **ALL)), 2, 2, 2, 2),
    "backward-layer": case(lambda L: L.Bidirectional(L.GRU(2), backward_layer=L.SimpleRNN(3, go_backwards=True))),
    "each-step": case(lambda L: L.TimeDistributed(L.Dense(2, "tanh"))),
    "each-step-recurrent": case(lambda L: L.TimeDistributed(L.SimpleRNN(2)), inputs=floats(4, 2, 5, 3)),
    "each-step-statistics": case(lambda L: L.TimeDistributed(L.BatchNormalization(momentum=0.5)), training=True),
    "each-step-mixing-rows": case(lambda L: L.TimeDistributed(centring(L))),
    "embedding": case(lambda L: L.Embedding(6, 2), inputs=IDS),
    "embedding-masked": case(lambda L: L.Embedding(6, 2, mask_zero=True), inputs=IDS),
    "masking": case(lambda L: L.Masking(7.0), inputs=np.where(MASK[..., None], X, np.float32(7))),
}


@table("check", LIKE_KERAS)
def test_like_keras(check):
    check()


NOT_IN_KERAS = "AttentionCellWrapper", "GLSTMCell", "MultiRNNCell", "TimeFreqLSTMCell"


@pytest.mark.parametrize("name", [name for name in layers.recurrent.__all__ if name not in NOT_IN_KERAS])
def test_arguments_have_the_order_and_defaults_of_keras(name, keras):
    ours = getattr(layers, name)
    if hasattr(ours.__init__, "from_fields"):
        known = ours._parameters
    else:
        known = getattr(ours, "_signature", inspect.signature(ours.__init__)).parameters

    def positional(parameters):
        lacking = "self", "lora_rank", "lora_alpha", "quantization_config"
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.name not in lacking]

    theirs = inspect.signature(getattr(keras.layers, name).__init__).parameters
    assert positional(known.values()) == positional(theirs.values())


def test_weights_start_and_are_penalized_as_asked():
    layer = LSTM(2, recurrent_initializer="ones", recurrent_regularizer=lamella.regularizers.L1(1.0))
    layer.build((None, None, 3))
    assert [weight.name for weight in layer.weights] == ["kernel", "recurrent_kernel", "bias"]
    assert_close(layer.cell.bias, np.array([0, 0, 1, 1, 0, 0, 0, 0]))
    assert_close(layer.losses, [16])
    plain = LSTM(2, unit_forget_bias=False)
    plain.build((None, None, 3))
    assert not plain.cell.bias.numpy().any()


def everything(K):
    L = K.layers
    stack = L.RNN([L.LSTMCell(2), L.GRUCell(3)], return_sequences=True)
    both = L.Bidirectional(L.LSTM(2, return_sequences=True))
    parts = [L.Embedding(6, 3), both, stack, L.TimeDistributed(L.Dense(2)), L.SimpleRNN(2, stateful=True)]
    return K.Sequential([K.Input((5,), 4, dtype="int32"), *parts])


def test_weight_files_cross_with_keras(keras, tmp_path):
    for source, target in (everything(lamella), everything(keras)), (everything(keras), everything(lamella)):
        source.set_weights([floats(*weight.shape, seed=seed) for seed, weight in enumerate(source.weights)])
        source.save_weights(tmp_path / "m.weights.h5")
        target.load_weights(tmp_path / "m.weights.h5")
        assert_same(target.get_weights(), source.get_weights())


COPIED = {
    "lstm": lambda: LSTM(2, "relu", go_backwards=True, dropout=0.1, kernel_regularizer="l2"),
    "gru": lambda: GRU(2, reset_after=False, **ALL),
    "flat-stack": lambda: RNN(MultiRNNCell([LSTMCell(2), GRUCell(3)], False), return_state=True),
    "both-ways": lambda: Bidirectional(RNN([GRUCell(2)]), "sum", backward_layer=GRU(2, go_backwards=True)),
    "each-step": lambda: TimeDistributed(layers.Dense(2)),
    "embedding": lambda: Embedding(6, 2, mask_zero=True, weights=floats(6, 2)),
}


@table("make", COPIED)
def test_copies_compute_the_same_with_weights_of_their_own(make):
    layer = make()
    x = IDS if isinstance(layer, Embedding) else X
    expected, remade = layer(x), type(layer).from_config(layer.get_config())
    remade(x)
    remade.set_weights(layer.get_weights())
    for other in remade, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert_same(other(x), expected)
        assert not set(other.weights) & set(layer.weights)


@table("make", COPIED)
def test_a_layer_made_frozen_has_no_trainable_weight(make):
    layer = type(made := make()).from_config(made.get_config() | {"trainable": False})
    model = lamella.Model(x := lamella.Input((5, 3)), layer(x))
    assert model.weights
    assert not model.trainable_weights


def test_the_two_directions_start_differently():
    layer = Bidirectional(RNN([GRUCell(2)]))
    layer(X)
    assert not np.array_equal(layer.forward_layer.weights[0], layer.backward_layer.weights[0])


def test_one_program_serves_every_batch_and_length(compiled):
    model = lamella.Sequential([lamella.Input((None,)), Embedding(6, 3, mask_zero=True), Bidirectional(GRU(2))])
    for ids in IDS, IDS[:3, :4], IDS[:2, :3]:
        assert_close(model.predict_on_batch(ids), model(ids))
    assert len(compiled()) == 1


def test_no_steps_give_the_initial_state(run):
    assert_same(run(GRU(2), X[:, :0], *states(2)), states(2))


# Masks


class Sums:
    """Not a layer. Its state is nested and starts at one, and its output is not one of its states."""

    state_size = ({"total": 3}, 1)

    def get_initial_state(self, batch_size):
        return [{"total": ops.ones((batch_size, 3))}, ops.zeros((batch_size, 1), "int32")]

    def call(self, x, states):
        total = states[0]["total"] + x
        return -total[:, :2], [{"total": total}, states[1] + 1]


def test_a_masked_step_repeats_the_output_even_if_it_is_no_state(run):
    outputs, last, count = run(lambda x, mask: RNN(Sums(), **ALL)(x, mask=mask), X, MASK)
    totals = 1 + np.cumsum(X * MASK[..., None], axis=1)
    assert_close(outputs, -totals[..., :2] * (MASK.cumsum(1) > 0)[..., None])
    assert_close((last["total"], count), (totals[:, -1], MASK.sum(1, keepdims=True)))


PADDED = {
    "backwards": (lambda: [GRU(2, go_backwards=True, return_sequences=True), GRU(2)]),
    "each-step": (lambda: [TimeDistributed(layers.Dense(2, bias_initializer="ones")), GRU(2)]),
    "each-step-in-a-loop": (lambda: [TimeDistributed(centring(layers)), GRU(2, bias_initializer="ones")]),
}


@table("make", PADDED)
def test_padding_changes_nothing(make, run):
    model = lamella.Sequential([layers.Masking(np.nan), *make()])
    assert_close(run(model, np.pad(X, [(0, 0), (0, 2), (0, 0)], constant_values=np.nan)), model(X))


def test_masks_reach_and_leave_a_layer_applied_to_each_step(run):
    words, sentences = Embedding(6, 3, mask_zero=True), GRU(2)
    model = lamella.Sequential([TimeDistributed(words), TimeDistributed(sentences)])
    outputs, mask = run(lambda ids: (y := model(ids), y._keras_mask), IDS.reshape(2, 2, 5))
    assert_close(outputs, sentences(words(IDS)).numpy().reshape(2, 2, 2))
    assert_same(mask, np.array([[True, True], [True, False]]))


def test_embedding_takes_a_table_and_whole_ids_of_any_type(run):
    rows = floats(300, 2)
    for dtype in "uint8", "int64", "float32":
        assert_same(run(Embedding(300, 2, weights=[rows]), IDS.astype(dtype)), rows[IDS])


@pytest.mark.parametrize("bad", [3, -1, 1.5, 2**32 + 1])
def test_an_id_out_of_range_is_an_error(bad, run):
    with pytest.raises(OutOfRangeError, match=rf"Embedding 'words' got the id {bad}, but .* from 0 to 2"):
        run(Embedding(3, 1, name="words"), np.array([[0, bad]]))


# Dropout


class Around(layers.Layer):
    """Leaves its cell unbuilt until the first step."""

    cell: object
    state_size = 8

    def call(self, x, states):
        return self.cell(x, states)


@pytest.mark.parametrize("wrap", [lambda cell: cell, lambda cell: [cell], Around], ids=["bare", "stack", "wrapped"])
def test_dropout_keeps_one_mask_for_a_sequence(wrap, run):
    layer = RNN(
        wrap(SimpleRNNCell(8, None, False, lamella.initializers.Constant(np.eye(8)), "zeros", dropout=0.5)),
        return_sequences=True,
    )
    x = np.ones((16, 4, 8), "float32")
    first, second = map(np.asarray, run(lambda x: [layer(x, training=True) for _ in range(2)], x))
    assert set(first.flat) == {0, 2}
    assert (first == first[:, :1]).all()
    assert (first != first[:1]).any()
    assert (first != second).any()
    assert_same(layer(x), x)


@pytest.mark.parametrize(
    ("name", "options"), [("SimpleRNN", {}), ("LSTM", {}), ("GRU", {}), ("GRU", {"reset_after": False})]
)
def test_dropout_is_that_of_keras_given_the_same_masks(name, options, run):
    ours, theirs = twins(lambda K: getattr(K.layers, name)(2, dropout=0.3, recurrent_dropout=0.4, **options), X)
    start = ours.cell.seed_generator.state.numpy()
    masks = [[mask.numpy() for mask in each] for each in ours.cell.draw_masks(4)]
    ours.cell.seed_generator.state.assign(start)
    theirs.cell._dropout_mask, theirs.cell._recurrent_dropout_mask = (m if len(m) > 1 else m[0] for m in masks)
    assert_close(run(lambda x: ours(x, training=True), X), theirs(X, training=True))


def test_threads_keep_their_own_dropout_masks():
    layer = layers.SimpleRNN(
        8, None, False, lamella.initializers.Constant(np.eye(8)), "zeros", dropout=0.5, return_sequences=True
    )
    layer.build((None, None, 8))
    with ThreadPoolExecutor(4) as pool:
        for y in pool.map(lambda rows: layer(np.ones((rows, 100, 8)), training=True).numpy(), range(1, 9)):
            assert (y == y[:, :1]).all()


# State between batches


def stateful():
    return lamella.Sequential([lamella.Input((5, 3), 2), LSTM(2, stateful=True, return_sequences=True)])


def test_a_stateful_layer_goes_on_until_it_is_reset():
    layer = RNN([LSTMCell(2), GRUCell(2)], stateful=True, return_sequences=True)
    model = lamella.Sequential([lamella.Input((None, 3), 2), layer])
    pieces = model.predict(X, batch_size=2, verbose=0)
    layer.reset_states()
    assert_close(model(np.concatenate([X[:2], X[2:]], 1)), np.concatenate([pieces[:2], pieces[2:]], 1))


def test_both_directions_keep_and_reset_their_state():
    layer = Bidirectional(GRU(2, stateful=True))
    first = layer(X)
    assert_same(ops.concatenate(layer.states, 1), first)
    assert (layer(X).numpy() != first.numpy()).all()
    layer.reset_states()
    assert_same(layer(X), first)


def test_stateful_training_is_truncated_backpropagation():
    model, plain, y = stateful(), LSTM(2, **ALL), floats(4, 5, 2)
    plain.build(X.shape)
    plain.set_weights(model.get_weights())
    last, losses = None, []
    for number, rows in enumerate([slice(0, 2), slice(2, 4)] * 3):  # two epochs, then an evaluation
        with lamella.GradientTape() as tape:
            outputs, *last = plain(X[rows], last and [state.numpy() for state in last])
            losses.append(ops.mean((outputs - y[rows]) ** 2))
        if number < 4:
            for weight, gradient in zip(plain.weights, tape.gradient(losses[-1], plain.weights), strict=True):
                weight.assign_sub(gradient)

    model.compile(lamella.optimizers.SGD(1.0), "mse")
    logged = model.fit(X, y, 2, epochs=2, shuffle=False, verbose=0).history["loss"]
    assert_close([*logged, model.evaluate(X, y, 2, verbose=0)], list(np.reshape(losses, (3, 2)).mean(1)))
    assert_close((model.weights, model.layers[0].states), (plain.weights, last))


@pytest.mark.parametrize(("rows", "batch_size"), [(4, 4), (4, 1), (3, 2)])
def test_a_wrong_batch_size_is_refused_before_any_step(rows, batch_size):
    model, y = stateful(), floats(rows, 5, 2)
    model.compile("sgd", "mse")
    with pytest.raises(ShapeError, match=r"is stateful[\s\S]*batch_size"):
        model.fit(X[:rows], y, batch_size, shuffle=False, verbose=0)
    with pytest.raises(ShapeError, match=r"is stateful[\s\S]*batch_size"):
        model.predict(X[:rows], batch_size, verbose=0)
    assert not np.any(model.layers[0].states)


def test_a_stateful_model_is_not_shuffled_unless_asked():
    def trained(**options):
        lamella.utils.set_random_seed(0)
        model = lamella.Sequential([lamella.Input((5, 3), 2), GRU(2, stateful=True)])
        model.compile("sgd", "mse")
        model.fit(X, np.eye(2)[[0, 1, 0, 1]], 2, 3, class_weight={0: 1.0, 1: 2.0}, verbose=0, **options)
        return model.get_weights()[0]

    assert np.array_equal(trained(), trained(shuffle=False))
    assert not np.array_equal(trained(), trained(shuffle=True))


# MultiRNNCell


def two_cells(state_is_tuple):
    return MultiRNNCell([LSTMCell(4), GRUCell(2)], state_is_tuple)


@BOTH_MODES
def test_multi_cell_worked_example(state_is_tuple, run):
    half = lamella.initializers.Constant(0.5)
    cell = MultiRNNCell([SimpleRNNCell(1, "tanh", False, half, half) for _ in range(2)], state_is_tuple)
    outputs, *last = run(RNN(cell, **ALL), np.float32([[[1], [2]]]))
    assert_close(outputs, np.array([[[0.227033], [0.489163]]]))
    assert len(last) == (2 if state_is_tuple else 1)
    assert_close(ops.concatenate(last, 1), np.array([[0.842886, 0.489163]]))


def test_both_modes_give_the_outputs_and_gradients_of_a_stack(run):
    def results(cell, pack):
        layer = RNN(cell, **ALL)
        layer.build(X.shape)
        layer.set_weights([floats(*weight.shape, seed=seed) for seed, weight in enumerate(layer.weights)])

        def step(x, mask, first):
            with lamella.GradientTape() as tape:
                outputs, *last = layer(x, pack(*first), mask)
                flat = ops.concatenate(tree.flatten(last), 1)
                total = ops.sum(outputs**2) + ops.sum(ops.tanh(flat))
            return outputs, flat, tape.gradient(total, [x, *first, *layer.weights])

        return run(step, X, MASK, states(4, 4, 2))

    expected = results([LSTMCell(4), GRUCell(2)], lambda h, c, g: [[h, c], g])
    assert_same(results(two_cells(True), lambda h, c, g: ((h, c), g)), expected)
    assert_close(results(two_cells(False), lambda *first: ops.concatenate(first, 1)), expected)


@BOTH_MODES
def test_multi_cell_passes_training_on(state_is_tuple):
    layer = RNN(MultiRNNCell([GRUCell(3), users_cell(layers)], state_is_tuple))
    assert not np.allclose(layer(X, training=True), layer(X))


class Subclassed(lamella.Model):
    def __init__(self, rnn, head):
        super().__init__()
        self.rnn, self.head = rnn, head

    def call(self, x):
        return self.head(self.rnn(x))


MODELS = {
    "sequential": lambda rnn, head: lamella.Sequential([lamella.Input((None, 3)), rnn, head]),
    "functional": lambda rnn, head: lamella.Model(x := lamella.Input((None, 3)), head(rnn(x))),
    "subclassed": Subclassed,
}


@BOTH_MODES
@table("make", MODELS)
def test_multi_cell_trains_and_reloads_in_each_kind_of_model(make, state_is_tuple, compiled, tmp_path):
    model, reloaded = (make(RNN(two_cells(state_is_tuple)), layers.Dense(1)) for _ in range(2))
    x = floats(30, 4, 3)
    model.compile(lamella.optimizers.Adam(0.05), "mse")
    losses = model.fit(x, x[:, -2, 0], 8, epochs=20, verbose=0).history["loss"]
    assert losses[-1] < 0.3 * losses[0]
    assert any(executable.job.updated for executable in compiled())
    model.save_weights(tmp_path / "m.weights.h5")
    reloaded.build((None, None, 3))
    reloaded.load_weights(tmp_path / "m.weights.h5")
    assert_close(reloaded.predict(X, verbose=0), model(X))


# Errors


class Forgetful(layers.Layer):
    state_size = 3

    def call(self, x, states):
        return x


def built(layer):
    layer(X)
    return layer


REFUSED = {
    "no-cells": (lambda: MultiRNNCell([]), "cells=.*a non-empty list"),
    "bare-state": (lambda: two_cells(True)(X[:, 0], *states(10)), r"MultiRNNCell .* state of shape \(4, 10\)"),
    "too-few-entries": (lambda: two_cells(True)(X[:, 0], [states(4, 4)]), "one entry for each"),
    "entries-not-nested": (lambda: RNN(two_cells(True))(X, states(4, 4, 2)), "one entry for each"),
    "flat-width": (lambda: two_cells(False)(X[:, 0], states(9)), r"\(4, 9\).*expected \[\(4, 10\)\]"),
    "state-rows": (lambda: GRU(2)(X, floats(1, 2)), r"GRU 'gru' got a state of shape \(1, 2\)"),
    "state-count": (lambda: Bidirectional(LSTM(2))(X, states(2, 2)), r"'backward_lstm' got a state of shape \[\]"),
    "layer-as-cell": (lambda: RNN([layers.Dense(2)]), "expected an object with a `state_size`"),
    "rnn-as-cell": (lambda: RNN(LSTM(2)), "rather than `LSTM"),
    "cell-without-states": (lambda: RNN(Forgetful())(X), "return output, new_states"),
    "no-time-axis": (lambda: LSTM(2)(X[:, 0]), r"LSTM 'lstm' got an input of shape \(4, 3\).*\n.*return_sequences"),
    "several-inputs": (lambda: LSTM(2)([X, *states(2, 2)]), "expected one tensor"),
    "images": (lambda: GRU(2)(X[..., None]), "Reshape the sequences"),
    "features": (lambda: built(GRU(2))(X[..., :2]), r"GRUCell 'gru_cell' .* expected \(batch, 3\)"),
    "mask": (lambda: GRU(2)(X, mask=MASK[:, 1:]), r"mask of shape \(4, 4\), but expected \(4, 5\)"),
    "no-batch-size": (lambda: GRU(2, stateful=True)(lamella.Input((5, 3))), "a fixed batch size"),
    "units": (lambda: LSTM(0), "units=0"),
    "no-units": (lambda: LSTM(), "LSTM: missing .*'units'"),
    "dropout": (lambda: GRU(2, recurrent_dropout=1.0), "recurrent_dropout=1.0"),
    "misspelt": (lambda: LSTM(2, return_sequence=True), "Did you mean 'return_sequences'"),
    "cudnn": (lambda: LSTM(2, use_cudnn=True), "use_cudnn=True"),
    "merge-mode": (lambda: Bidirectional(GRU(2), "max"), "merge_mode='max'"),
    "not-recurrent": (lambda: Bidirectional(layers.Dense(2)), "a recurrent layer"),
    "same-direction": (lambda: Bidirectional(GRU(2), backward_layer=GRU(2)), "go_backwards"),
    "disagreeing": (lambda: Bidirectional(GRU(2, **ALL), backward_layer=GRU(2, go_backwards=True)), "to agree"),
    "widths": (lambda: Bidirectional(GRU(2), "sum", backward_layer=GRU(1, go_backwards=True))(X), "equal ones"),
    "table": (lambda: Embedding(3, 2, weights=floats(4, 2)), r"shape \(4, 2\), but expected \(3, 2\)"),
}


@table(("attempt", "message"), REFUSED)
def test_refused(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


# Mistakes that must not pass in silence


def test_a_plain_cell_with_weights_is_refused():
    class Plain:
        state_size = 2

        def __init__(self):
            self.dense = layers.Dense(2)

        def call(self, x, states):
            return self.dense(x), states

    with pytest.raises(ValueError, match="never train"):
        RNN(Plain())


def test_a_state_with_an_axis_for_layers_is_refused():
    with pytest.raises(ShapeError, match="state of shape"):
        layers.SimpleRNN(2)(X, initial_state=np.zeros((1, len(X), 2)))


def test_an_activation_that_mixes_rows_sees_one_step_at_a_time():
    dense = layers.Dense(2, lambda z: z - ops.mean(z, 0))
    assert_close(layers.TimeDistributed(dense)(X)[:, 1], dense(X[:, 1]))


def test_nan_under_a_mask_reaches_no_gradient(run):
    gru, mask = GRU(2), np.arange(X.shape[1]) < np.full((len(X), 1), 3)
    expected = gru(X[:, :3])

    def both(x, mask):
        return lamella.value_and_grad(lambda _: ops.sum(gru(x, mask=[mask, None])))(gru.weights)

    total, gradients = run(both, np.where(mask[..., None], X, np.nan), mask)
    assert_close((total, gradients), (ops.sum(expected), lamella.grad(lambda _: ops.sum(gru(X[:, :3])))(gru.weights)))


def test_a_config_describes_the_layer_as_it_is():
    layer = Bidirectional(inner := GRU(2))
    inner.return_sequences, layer.merge_mode = True, "sum"
    twin = Bidirectional.from_config(layer.get_config())
    assert (twin(X).shape, twin.forward_layer.name) == (layer(X).shape, layer.forward_layer.name)


def test_a_sequential_model_from_a_config_has_its_own_weights():
    model = lamella.Sequential([Embedding(5, 3, input_length=4), GRU(2)])
    twin = lamella.Sequential.from_config(model.get_config())
    assert twin.input_shape == (None, 4)
    assert len(twin.weights) == 4
    assert set(twin.weights).isdisjoint(model.weights)
