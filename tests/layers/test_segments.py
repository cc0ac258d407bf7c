"""SegmentInput, UnsegmentInput and the windowing ops, against worked examples and loops in NumPy."""

import json

import numpy as np
import pytest

import lamella
from lamella import Input, layers, ops
from lamella.core.convert import with_mask
from tests.helpers import assert_close, assert_same, floats

X = np.float32([[1, 2, 3, 4], [5, 6, np.nan, np.nan]])[..., None]
MASK = ~np.isnan(X[..., 0])
WINDOWS = np.float32([[1, 2, 3], [2, 3, 4], [3, 4, 0], [4, 0, 0], [5, 6, 0], [6, 0, 0]])[..., None]


def mask_for(lengths, time=4):
    return None if lengths is None else np.arange(time) < np.array(lengths, "int32")[:, None]


def starts(x, lengths):
    return [(b, t, size) for b, size in enumerate(lengths or [x.shape[1]] * len(x)) for t in range(size)]


def segmented(x, lengths, window, fill="zeros"):
    rows = starts(x, lengths)
    y, inside = np.zeros((len(rows), window, *x.shape[2:]), x.dtype), np.zeros((len(rows), window), bool)
    for row, (b, t, size) in enumerate(rows):
        frames = x[b, :size][t : t + window]
        y[row] = x[b, 0] if fill == "first" else 0
        y[row, : len(frames)], inside[row, : len(frames)] = frames, True
    return y, inside


def unsegmented(s, x, lengths):
    y = np.zeros((*x.shape[:2], *s.shape[1:]), s.dtype)
    for row, (b, t, size) in enumerate(starts(x, lengths)):
        for w in range(min(s.shape[1], size - t)):
            y[b, t + w, w] = s[row, w]
    return y.reshape(*x.shape[:2], -1)


def segment(*args, **options):
    layer = layers.SegmentInput(*args, **options)
    return lambda x, mask: ((y := layer(with_mask(x, mask))), y._keras_mask)


def unsegment(**options):
    layer = layers.UnsegmentInput(**options)
    return lambda x, mask, s: ((y := layer([s, with_mask(x, mask)])), y._keras_mask)


def test_worked_example(run):
    assert_same(run(segment(3), X, MASK, batched=2), (WINDOWS, WINDOWS[..., 0] != 0))
    gradient = run(lamella.grad(lambda x, mask: ops.sum(segment(3)(x, mask)[0])), X, MASK, batched=2)
    assert_close(gradient[..., 0], np.array([[1, 2, 3, 3], [1, 2, 0, 0]]))
    back = [[[1, 0, 0], [2, 2, 0], [3, 3, 3], [4, 4, 4]], [[5, 0, 0], [6, 6, 0], [0, 0, 0], [0, 0, 0]]]
    assert_same(run(unsegment(), X, MASK, WINDOWS, batched=2), (np.float32(back), MASK))


def test_worked_sizes_and_indices(run):
    sizes = np.int32([4, 2])
    assert_same(run(lambda n: ops.batch_sizes_after_windowing(n, 3), sizes), np.int32([3, 3, 2, 1, 2, 1]))
    indices = np.int32([(0, 0, 3), (0, 1, 4), (0, 2, 4), (0, 3, 4), (1, 0, 2), (1, 1, 2)])
    assert_same(run(lambda n: ops.batch_indices_after_windowing(n, 3), sizes), indices)


@pytest.mark.parametrize("lengths", [[0, 3, 0, 0, 5, 0], [0, 0], []], ids=str)
def test_sizes_and_indices_share_their_rows(lengths, run):
    def both(sizes):
        return ops.batch_indices_after_windowing(sizes, 4) * ops.batch_sizes_after_windowing(sizes, 4)[:, None]

    rows = [np.array([b, t, min(t + 4, n)]) * min(4, n - t) for b, n in enumerate(lengths) for t in range(n)]
    assert_same(run(both, np.int64(lengths), batched=1), np.int32(rows).reshape(-1, 3))


@pytest.mark.parametrize(
    ("lengths", "window"), [(None, 3), ([2, 0, 4], 1), ([0, 4, 1], 3), ([3, 4, 0], 6), ([0, 0, 0], 2)], ids=str
)
def test_both_ways_match_numpy(lengths, window, run):
    x, mask = floats(3, 4, 2), mask_for(lengths)
    for fill in "zeros", "first":
        assert_same(run(segment(window, fill), x, mask, batched=2), segmented(x, lengths, window, fill))
    s = floats(len(starts(x, lengths)), window, 5, seed=1)
    assert_same(run(unsegment(), x, mask, s, batched=2), (unsegmented(s, x, lengths), mask))


@pytest.mark.parametrize(("dtype", "features"), [("int64", ()), ("bool", (2,)), ("float64", (2, 3)), ("uint8", (1,))])
def test_any_type_and_rank(dtype, features, run):
    x = np.abs(9 * floats(2, 4, *features, dtype="float64")).astype(dtype)
    assert_same(run(segment(2), x, mask_for([1, 3]), batched=2), segmented(x, [1, 3], 2))


@pytest.mark.parametrize("lengths", [None, [4, 1, 2]], ids=str)
def test_time_major(lengths, run):
    def swapped(value):
        return lamella.tree.map_structure(lambda x: x.swapaxes(0, 1), value)

    x, mask = floats(3, 4, 2), mask_for(lengths)
    s, inside = segmented(x, lengths, 3)
    assert_same(run(segment(3, time_major=True), *swapped((x, mask))), swapped((s, inside)))
    back = run(unsegment(time_major=True), *swapped((x, mask, s)))
    assert_same(back, swapped((unsegmented(s, x, lengths), mask)))


def test_a_frame_counts_if_any_part_of_it_does():
    x = floats(2, 4, 3, 2) * mask_for([4, 2])[..., None, None] * np.float32([[1], [0], [1]])
    assert_same(layers.SegmentInput(2)(layers.Masking()(x)), segmented(x, [4, 2], 2)[0])


@pytest.mark.parametrize("lengths", [None, [3, 0, 2]], ids=str)
@pytest.mark.parametrize("fill", ["zeros", "first"])
def test_gradients(fill, lengths):
    def there_and_back(x, mask):
        s = ops.tanh(segment(2, fill)(x, mask)[0])
        return unsegment()(x, mask, s * ops.flip(s, 1))[0]

    x, mask = floats(3, 4, 2, dtype="float64"), mask_for(lengths)
    lamella.check_gradients(lambda x: there_and_back(x, mask), [x])
    gradient = lamella.grad(lambda x, mask: ops.sum(ops.exp(there_and_back(x, mask))))
    assert_close(lamella.jit(gradient, 2)(x, mask), gradient(x, mask), 1e-10)


def test_new_masks_need_no_new_code(compiled):
    function, x = lamella.jit(segment(2), 2), floats(3, 4, 2)
    counts = []
    for lengths in [4, 2, 1], [1, 1, 0], [0, 0, 0], [4, 4, 4]:
        assert_same(function(x, mask_for(lengths)), segmented(x, lengths, 2))
        counts.append(len(compiled()))
    assert counts == [1] * 4


def test_windows_under_one_mask_can_be_joined(run):
    def joined(x, mask):
        s = segment(2)(x, mask)[0]
        return ops.concatenate([s, layers.SegmentInput(2)(unsegment()(x, mask, s)[0])], -1)

    x, lengths = floats(3, 4, 2), [4, 0, 2]
    s = segmented(x, lengths, 2)[0]
    expected = np.concatenate([s, segmented(unsegmented(s, x, lengths), lengths, 2)[0]], -1)
    assert_same(run(joined, x, mask_for(lengths), batched=2), expected)


def test_symbolic_shapes():
    x = layers.Masking()(Input((None, 2)))
    s = layers.SegmentInput(3)(x)
    y = layers.UnsegmentInput()([layers.Dense(5)(s), x])
    assert [(each.shape, each._keras_mask.shape) for each in (s, y)] == [
        ((None, 3, 2), (None, 3)),
        ((None, None, 15), (None, None)),
    ]
    assert ops.batch_indices_after_windowing(Input((), dtype="int32"), 3).shape == (None, 3)


def padded(count, time):
    lengths = [(3 * row) % (time + 1) for row in range(count)]
    return floats(count, time, 2) * mask_for(lengths, time)[..., None], lengths


@pytest.mark.parametrize("masked", [False, True])
def test_a_sequential_model_predicts_a_row_for_each_window(masked):
    model = lamella.Sequential([Input((None, 2)), *[layers.Masking()] * masked, layers.SegmentInput(3)])
    for x, lengths in padded(11, 4), padded(9, 6):
        assert_same(model.predict(x, 4, verbose=0), segmented(x, lengths if masked else None, 3)[0])


def test_a_sequential_model_trains_on_its_windows():
    class TowardsOne(lamella.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight):
            return ops.mean((y_pred - 1) ** 2)

    model = TowardsOne([Input((None, 2)), layers.Masking(), layers.SegmentInput(3), layers.Dense(2)])
    model.compile(lamella.optimizers.Adam(0.1))
    losses = model.fit(padded(20, 4)[0], batch_size=8, epochs=15, verbose=0).history["loss"]
    assert losses[-1] < 0.05 * losses[0]


def functional(masked):
    frames = Input((None, 2))
    x = layers.Masking()(frames) if masked else frames
    s = layers.GRU(4, return_sequences=True)(layers.SegmentInput(3)(x))
    return lamella.Model(frames, layers.Dense(2)(layers.UnsegmentInput()([s, x])))


class Subclassed(lamella.Model):
    def __init__(self, masked):
        super().__init__()
        self.masking = layers.Masking() if masked else layers.Activation(None)
        self.segment, self.unsegment = layers.SegmentInput(3), layers.UnsegmentInput()
        self.inner, self.outer = layers.Dense(4, "tanh"), layers.Dense(2)

    def call(self, frames):
        x = self.masking(frames)
        return self.outer(self.unsegment([self.inner(self.segment(x)), x]))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("make", [functional, Subclassed])
def test_models_train_as_eagerly_take_any_length_and_reload(make, masked, tmp_path):
    model, twin, x, longer = make(masked), make(masked), padded(20, 4)[0], padded(5, 7)[0]
    model(x), twin(x)
    twin.set_weights(model.get_weights())
    logs = []
    for each in model, twin:
        each.compile(lamella.optimizers.Adam(0.05), "mse", run_eagerly=each is twin)
        logs.append(each.fit(x, np.tanh(x), 8, epochs=5, shuffle=False, verbose=0).history["loss"])
    assert_close(*logs, 1e-4)
    assert logs[0][-1] < 0.6 * logs[0][0]
    model.save_weights(tmp_path / "m.weights.h5")
    twin = make(masked)
    twin(x)
    twin.load_weights(tmp_path / "m.weights.h5")
    assert_close(model.predict(longer, 2, verbose=0), twin(longer))


def test_config():
    for layer in layers.SegmentInput(4, "first", True), layers.UnsegmentInput(True):
        twin = type(layer).from_config(json.loads(json.dumps(layer.get_config())))
        assert twin.time_major
        assert twin.get_config() == layer.get_config()


@pytest.mark.parametrize(
    ("function", "inputs", "message"),
    [
        (lambda: layers.SegmentInput(0), (), "window=0, but expected a positive integer"),
        (lambda: layers.SegmentInput(2.5), (), "window=2.5"),
        (lambda: layers.SegmentInput(fill="last"), (), "fill='last', but expected 'zeros' or 'first'"),
        (segment(3), (X, MASK[:, ::-1]), "SegmentInput .* sequence 1 of a batch, but expected a right-padded mask"),
        (segment(3), (X, MASK[:, :3]), r"mask of shape \(2, 3\)"),
        (segment(3), (floats(4), None), r"shape \(4,\), but expected one tensor of \(batch, time, ...\)"),
        (unsegment(), (X, MASK[:, ::-1], WINDOWS), "UnsegmentInput .* right-padded"),
        (unsegment(), (X, MASK, WINDOWS[:5]), "got 5 windows, but expected 6"),
        (unsegment(), (X, None, WINDOWS), "got 6 windows, but expected 8"),
        (unsegment(), (X, MASK, WINDOWS[:, 0]), r"\(6, 1\).* expected \(N, window, features\)"),
        (layers.UnsegmentInput(), (WINDOWS,), r"Call it on `\[s, x\]`"),
        (lambda n: ops.batch_sizes_after_windowing(n, 0), (np.int32([2]),), "window=0"),
        (lambda n: ops.batch_sizes_after_windowing(n, 2), (np.int32([2, -3]),), "the size -3"),
        (lambda n: ops.batch_indices_after_windowing(n, 2), (np.float32([2]),), "float32 sizes"),
        (lambda n: ops.batch_indices_after_windowing(n, 2), (np.int32([[2]]),), r"shape \(1, 1\)"),
    ],
)
def test_bad_input(function, inputs, message, run):
    with pytest.raises(ValueError, match=message):
        run(function, *inputs)


def tagger(inner):
    frames = Input((None, 3))
    x = layers.Masking()(frames)
    return lamella.Model(frames, layers.UnsegmentInput()([inner(layers.SegmentInput(3)(x)), x]))


def test_a_failed_step_gives_its_own_error():
    model = tagger(layers.Dense(1))
    model.compile("sgd", "sparse_categorical_crossentropy")
    with pytest.raises(lamella.errors.OutOfRangeError, match="label 9"):
        model.fit(np.ones((4, 5, 3)), np.full((4, 5), 9), verbose=0)


@pytest.mark.parametrize("eagerly", [False, True])
@pytest.mark.parametrize("make", [layers.BatchNormalization, lambda: layers.Dense(3, activity_regularizer="l2")])
def test_a_batch_of_only_padding_changes_nothing(make, eagerly):
    model = tagger(make())
    before = model.get_weights()
    model.compile("sgd", "mse", run_eagerly=eagerly)
    assert model.train_on_batch(np.zeros((4, 5, 3)), np.ones((4, 5, 9))) == 0
    assert_same(model.get_weights(), before)
