"""The attention wrapper and the grouped and time-frequency LSTMs, against worked examples and loops in NumPy."""

import numpy as np
import pytest
from scipy.special import expit, softmax

import lamella
from lamella import Input, layers, tree
from lamella.layers import RNN, AttentionCellWrapper, GLSTMCell, LSTMCell, TimeFreqLSTMCell
from tests.helpers import assert_close, floats
from tests.layers.research import each_seed, randomized, reloaded, trained

MASK = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [0, 1, 0, 1]], bool)


def lstm(z, c, forget_bias=0, peepholes=(0, 0, 0), clip=np.inf):
    i, f, g, o = np.split(z, 4)
    c = expit(f + forget_bias + peepholes[1] * c) * c + expit(i + peepholes[0] * c) * np.tanh(g)
    c = np.clip(c, -clip, clip)
    return expit(o + peepholes[2] * c) * np.tanh(c), c


def grouped_step(cell, x, h, c):
    kernel, bias, *projection = cell.get_weights()
    groups = zip(*(np.split(part, cell.groups) for part in (x, h, c)), kernel, bias, strict=True)
    h, c = np.concatenate([lstm(np.r_[x, h] @ w + b, c, cell.forget_bias) for x, h, c, w, b in groups], 1)
    h = h @ projection[0] if projection else h
    return h, [h, c]


def banded_step(cell, x, h, c):
    (kernel, bias, *peepholes), below, new = cell.get_weights(), np.zeros(cell.units), []
    for j, start in enumerate(range(0, len(x) - cell.feature_size + 1, cell.frequency_skip)):
        own = slice(j * cell.units, (j + 1) * cell.units)
        z = np.r_[x[start : start + cell.feature_size], h[own], below] @ kernel + bias
        new.append(lstm(z, c[own], cell.forget_bias, *peepholes, clip=cell.cell_clip or np.inf))
        below = new[-1][0]
    h, c = np.concatenate(new, 1)
    return h, [h, c]


def attending_step(cell, x, h, c, a, memory):
    def affine(dense, *parts):
        return np.concatenate(parts) @ dense.kernel.numpy() + dense.bias.numpy()

    kernel, recurrent, bias = cell.cell.get_weights()
    h, c = lstm(affine(cell.input_dense, x, a) @ kernel + h @ recurrent + bias, c)
    slots, query = np.split(memory, cell.attn_length), affine(cell.query_dense, h, c)
    scores = [cell.score_vector.numpy() @ np.tanh(slot @ cell.key_kernel.numpy() + query) for slot in slots]
    a = softmax(scores) @ slots
    y = affine(cell.output_dense, h, a)
    return y, [h, c, a, np.concatenate([*slots[1:], y])]


CELLS = {
    "attention": (lambda **kw: AttentionCellWrapper(LSTMCell(2, **kw), 3, 3, 1, **kw), attending_step),
    "grouped": (lambda **kw: GLSTMCell(6, 2, 4, forget_bias=0.3, **kw), grouped_step),
    "banded": (lambda **kw: TimeFreqLSTMCell(2, 3, 2, True, 0.3, forget_bias=0.3, **kw), banded_step),
}
PLAIN = {
    "one-slot": (lambda: AttentionCellWrapper(LSTMCell(2), 1), attending_step),
    "unprojected": (lambda: GLSTMCell(6, 3), grouped_step),
    "one-band": (lambda: TimeFreqLSTMCell(3, 6), banded_step),
}
each_cell = pytest.mark.parametrize("make", [make for make, _ in CELLS.values()], ids=CELLS)


@pytest.mark.parametrize(
    ("make", "weight", "x", "outputs", "last_state"),
    [
        (
            lambda: AttentionCellWrapper(layers.SimpleRNNCell(1), 2),
            *(0.5, [[1], [2], [3]], [[0.122459], [0.307461], [0.497650]], [0.307461, 0.497650]),
        ),
        (lambda: GLSTMCell(2, 2), 0.5, [[1, 2]], [[0.174270, 0.369606]], [0.287649, 0.556770]),
        (lambda: TimeFreqLSTMCell(1, 2), 0.1, [[1, 2, 3]] * 2, [[0.095241, 0.178167], [0.170552, 0.315529]], None),
    ],
    ids=CELLS,
)
def test_worked_examples(make, weight, x, outputs, last_state, run):
    layer, x = RNN(make(), return_sequences=True, return_state=True), np.float32([x])
    layer.build(x.shape)
    layer.set_weights([np.full(w.shape, 0 if w.name == "bias" else weight) for w in layer.weights])
    y, *states = run(layer, x)
    assert_close(y, np.array([outputs]))
    if last_state:
        assert_close(states[-1], np.array([last_state]))


@pytest.mark.parametrize(("make", "step"), (CELLS | PLAIN).values(), ids=CELLS | PLAIN)
def test_matches_numpy_on_the_steps_that_are_not_padding(make, step, run):
    cell, x = randomized(make(), (None, 6)), np.where(MASK[..., None], floats(3, 4, 6), np.nan)
    layer = RNN(cell, return_sequences=True, return_state=True)
    y, *last = run(lambda x, mask: layer(x, mask=mask), x, MASK, batched=2)
    for row in range(3):
        states = [np.zeros(size) for size in tree.flatten(cell.state_size)]
        for t in np.flatnonzero(MASK[row]):
            output, states = step(cell, x[row, t], *states)
            assert_close(y[row, t], output)
        assert_close([state[row] for state in tree.flatten(last)], states)


@each_cell
def test_gradients(make):
    layer = randomized(RNN(make(dtype="float64"), return_sequences=True, dtype="float64"), (None, None, 6))
    lamella.check_gradients(lambda x: layer(x, mask=MASK), [floats(3, 4, 6, dtype="float64")], layer.weights)


def test_each_group_has_weights_of_its_own_with_glorots_spread():
    cell = GLSTMCell(64, 4)
    cell.build((None, 32))
    assert [w.shape for w in cell.weights] == [(4, 24, 64), (4, 64)]
    assert np.abs(cell.kernel.numpy()).max((1, 2)) == pytest.approx([np.sqrt(6 / (24 + 64))] * 4, rel=0.01)


def test_sizes_count_the_bands():
    cell = TimeFreqLSTMCell(2, 3, 2)
    with pytest.raises(ValueError, match="no `state_size` until"):
        _ = cell.state_size
    cell.build((None, 8))
    assert (cell.output_size, cell.state_size) == (6, [6, 6])


@each_cell
def test_a_sequence_goes_on_from_its_states(make):
    layer, x = RNN(make(), return_state=True), floats(2, 4, 6)
    assert_close(layer(x[:, 2:], initial_state=layer(x[:, :2])[1:]), layer(x))


def test_the_wrapped_cell_gets_the_training_flag_and_is_frozen_with_it():
    layer, x = RNN(AttentionCellWrapper(LSTMCell(4, dropout=0.5), 2, trainable=False)), floats(8, 3, 6)
    assert not np.allclose(layer(x, training=True), layer(x))
    assert not any(w.trainable for w in layer.weights)


def test_cells_nest_train_ignore_padding_and_reload(tmp_path):
    cells = [TimeFreqLSTMCell(2, 4, 2, True), AttentionCellWrapper(GLSTMCell(4, 2, 2), 2, 4), GLSTMCell(4, 2)]
    both = layers.Bidirectional(RNN(layers.MultiRNNCell(cells, state_is_tuple=False)))
    model = lamella.Sequential([Input((None, 6)), layers.Masking(), both])
    x, before = floats(3, 4, 6) * MASK[..., None], model.get_weights()
    assert len(before) == 2 * len(both.forward_layer.weights)
    trained(model, x, floats(3, 8), epochs=2)
    assert all((old != new).any() for old, new in zip(before, model.get_weights(), strict=True))
    unpadded = [model(row[None, keep]) for row, keep in zip(x, MASK, strict=True)]
    assert_close(reloaded(model, tmp_path)(x), np.concatenate(unpadded))


@each_cell
def test_every_argument_is_saved(make, tmp_path):
    model, x = lamella.Sequential([Input((None, 6)), RNN(make())]), 3 * floats(2, 4, 6)
    assert_close(reloaded(model, tmp_path)(x), model(x))


def delayed_echo(generator):
    """The input of two steps ago, for a cell whose one unit cannot hold so much."""
    x = generator.standard_normal((640, 10, 4), "float32") * np.float32([1, 0, 0, 0])
    cell = AttentionCellWrapper(layers.SimpleRNNCell(1), 2, 16)
    return [RNN(cell, return_sequences=True), layers.Dense(1)], x, np.pad(x[:, :-2, :1], [(0, 0), (2, 0), (0, 0)])


def sums_of_products(generator):
    """Four streams, in each of which one channel says which values of the other to add up."""
    values, chosen = generator.uniform(-1, 1, (640, 8, 4)), generator.random((640, 8, 4)) < 0.3
    x = np.stack([values, chosen], -1).reshape(640, 8, 8)
    return [RNN(GLSTMCell(32, 4)), layers.Dense(4)], x, (values * chosen).sum(1)


def rising_tones(generator):
    """Whether a tone rises or falls, wherever it starts."""
    slope = generator.choice([-1, 1], (640, 1))
    x = np.eye(12)[(generator.integers(0, 12, (640, 1)) + slope * np.arange(4)) % 12]
    return [RNN(TimeFreqLSTMCell(4, 4, 2)), layers.Dense(1)], x + 0.05 * generator.standard_normal(x.shape), slope


@pytest.mark.parametrize("task", [delayed_echo, sums_of_products, rising_tones])
@each_seed
def test_learns(task, seed):
    lamella.utils.set_random_seed(seed)
    parts, x, y = task(np.random.default_rng(seed))
    model = trained(lamella.Sequential(parts), x[:512], y[:512], epochs=60)
    unexplained = np.mean((model(x[512:]).numpy() - y[512:]) ** 2) / y.var()
    assert unexplained < 0.1


def run_on(cell, *widths):
    return [RNN(cell)(floats(2, 3, width)) for width in widths]


ERRORS = {
    "attn_length=0": lambda: AttentionCellWrapper(LSTMCell(2), 0),
    "attn_size=0": lambda: AttentionCellWrapper(LSTMCell(2), 2, 0),
    "attn_vec_size=1.5": lambda: AttentionCellWrapper(LSTMCell(2), 2, 2, 1.5),
    "as a cell": lambda: AttentionCellWrapper(layers.LSTM(2), 2),
    r"expected \(batch, 4\)": lambda: run_on(AttentionCellWrapper(LSTMCell(2), 2), 4, 5),
    "groups=0": lambda: GLSTMCell(4, 0),
    " units=5, but expected a multiple of groups=2": lambda: GLSTMCell(5, 2),
    "proj_units=3, but expected a multiple of groups=2": lambda: GLSTMCell(4, 2, 3),
    "forget_bias=None": lambda: GLSTMCell(4, forget_bias=None),
    "5 features, but expected a multiple of groups=2": lambda: run_on(GLSTMCell(4, 2), 5),
    "got a state of shape": lambda: GLSTMCell(4, 2, 2)(floats(1, 2), [floats(1, 4), floats(1, 4)]),
    "units=0": lambda: TimeFreqLSTMCell(0, 2),
    "frequency_skip=0": lambda: TimeFreqLSTMCell(2, 2, 0),
    "cell_clip=0": lambda: TimeFreqLSTMCell(2, 2, cell_clip=0),
    "2 features, but expected at least feature_size=3": lambda: run_on(TimeFreqLSTMCell(2, 3), 2),
    r"expected \(batch, 5\)": lambda: run_on(TimeFreqLSTMCell(2, 3, 2), 5, 6),
    "known number of features": lambda: RNN(TimeFreqLSTMCell(2, 3))(Input((4, None))),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises(ValueError, match=message):
        ERRORS[message]()
