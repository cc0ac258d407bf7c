"""The Neural GPU against worked examples and a loop in NumPy."""

import json
import tracemalloc

import numpy as np
import pytest
from scipy import signal, special

import lamella
from lamella import Input, layers, ops
from lamella.core.convert import with_mask
from tests.helpers import assert_close, assert_same, floats
from tests.layers.test_layer import MaskZeros

MASK = np.arange(5) < np.array([[5], [3], [0]])
both_variants = pytest.mark.parametrize("diagonal", [False, True], ids=["plain", "diagonal"])


def with_kernels(layer, shape, kernel):
    layer.build(shape)
    layer.set_weights([np.broadcast_to(kernel, w.shape) if w.ndim > 1 else w.numpy() for w in layer.weights])
    return layer


def randomized(layer, shape):
    layer.build(shape)
    layer.set_weights([0.4 * floats(*w.shape, seed=seed) for seed, w in enumerate(layer.weights)])
    return layer


def convolve(s, kernel, bias):
    maps = [
        sum(signal.correlate(s[..., i], kernel[..., i, f], "same") for i in range(len(bias))) for f in range(len(bias))
    ]
    return np.stack(maps, -1) + bias


def reference_step(s, weights, diagonal, kept):
    """One example's next state, with only the positions `kept` left nonzero, and all the pre-activations."""
    g = (lambda z: np.clip((z + 1) / 2, 0, 1)) if diagonal else (lambda z: np.clip(1.2 * special.expit(z) - 0.1, 0, 1))
    zs, q = [], s.shape[-1] // 3
    for i in range(0, len(weights), 6):
        z_r, z_u = convolve(s, *weights[i : i + 2]), convolve(s, *weights[i + 2 : i + 4])
        z_c = convolve(g(z_r) * s, *weights[i + 4 : i + 6])
        old = s.copy()
        if diagonal:
            old[..., -2 * q :] = 0
            old[1:, ..., -2 * q : -q], old[:-1, ..., -q:] = s[:-1, ..., -2 * q : -q], s[1:, ..., -q:]
        s = g(z_u) * old + (1 - g(z_u)) * (np.clip(z_c, -1, 1) if diagonal else np.tanh(z_c))
        s[~kept] = 0
        zs += z_r, z_u, z_c
    return s, zs


def reference(layer, x, mask):
    """The last states, and the mean saturation."""
    states, seen = [], []
    for s, valid in zip(x.astype("float64"), mask, strict=True):
        kept = valid | (not layer.zero_padding)
        s[~kept] = 0
        for _ in range(valid.sum()):
            s, zs = reference_step(s, layer.get_weights(), layer.diagonal, kept)
            seen += [z[valid].ravel() for z in zs]
        states.append(s)
    return np.stack(states), np.maximum(np.abs(np.concatenate(seen)) - 0.9, 0).mean()


def in_training(layer):
    return lambda x, mask=None: (layer(x, training=True, mask=mask), layer.losses)


def gradients(layer):
    def function(x, mask):
        with lamella.GradientTape() as tape:
            total = ops.sum(ops.tanh(layer(x, training=True, mask=mask))) + sum(layer.losses)
        return total, tape.gradient(total, [x, *layer.weights])

    return function


def test_the_gate(run):
    gate = lamella.activations.get("saturating_sigmoid")
    assert gate is lamella.activations.saturating_sigmoid
    assert_close(run(gate, np.float32([0, 1, 3, -3])), np.array([0.5, 0.777270, 1, 0]))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [(layers.NeuralGPUCell, [0.731949, -0.781731, 0.388375]), (layers.NeuralGPU, [0.391716, -0.472932, 0.234219])],
)
def test_worked_examples(kind, expected, run):
    layer = with_kernels(kind(1), (1, 3, 1), np.reshape([0.1, 0.2, 0.3], (3, 1, 1)))
    assert_close(run(layer, np.float32([[[1], [-1], [0.5]]])), np.reshape(expected, (1, 3, 1)))


def test_worked_diagonal_example(run):
    cell = with_kernels(layers.NeuralGPUCell(3, diagonal=True, saturation_weight=2), (1, 3, 3), 0.1)
    s = np.arange(1, 10, dtype="float32").reshape(1, 3, 3) / 10
    expected = np.array([[[0.10439, 0.00889, 0.58189], [0.4, 0.2, 0.9], [0.7, 0.5, 0]]])
    assert_close(run(in_training(cell), s), (expected, [2 * 0.055556]))
    assert run(lambda s: (cell(s), cell.losses), s)[1] == []


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 5, 2), {"num_layers": 2}),
        ((3, 5, 2, 2), {"zero_padding": False}),
        ((3, 5, 3, 4), {"diagonal": True, "kernel_size": (3, 3), "num_layers": 2}),
        ((3, 5, 7), {"diagonal": True, "kernel_size": 5, "zero_padding": False}),
    ],
    ids=str,
)
def test_matches_numpy(shape, options, run):
    layer, x = randomized(layers.NeuralGPU(shape[-1], saturation_weight=3, **options), shape), floats(*shape)
    states, cost = reference(layer, x, MASK)
    assert_close(run(in_training(layer), x, MASK, batched=2), (states, [3 * cost] if layer.diagonal else []), 1e-4)


def test_a_masked_cell_matches_numpy(run):
    cell, x = randomized(layers.NeuralGPUCell(3, diagonal=True, saturation_weight=1), (3, 5, 3)), floats(3, 5, 3)
    steps = [reference_step(s * m[:, None], cell.get_weights(), True, m) for s, m in zip(x, MASK, strict=True)]
    states, zs = map(np.array, zip(*steps, strict=True))
    cost = np.maximum(np.abs(zs.swapaxes(1, 2)[MASK]) - 0.9, 0).mean()
    assert_close(run(in_training(cell), x, MASK, batched=2), (states, [cost]))


def test_an_integer_kernel_size_keeps_columns_apart():
    cell = layers.NeuralGPUCell(2)
    cell(floats(1, 4, 3, 2))
    assert [w.shape for w in cell.weights] == [(3, 1, 2, 2), (2,)] * 3


@both_variants
def test_padding_changes_nothing(diagonal, run):
    layer, x = randomized(layers.NeuralGPU(3, num_layers=2, diagonal=diagonal), (None, None, 3)), floats(2, 3, 3)
    expected, losses = in_training(layer)(x)
    for filler, mask in (0, None), (np.nan, np.tile(MASK[1], (2, 1))):
        padded = np.pad(x, [(0, 0), (0, 2), (0, 0)], constant_values=filler)
        assert_close(
            run(in_training(layer), padded, mask, batched=2), (ops.pad(expected, [(0, 0), (0, 2), (0, 0)]), losses)
        )


def test_a_gap_skips_a_step_and_a_nan_is_not_padding():
    layer, mask = randomized(layers.NeuralGPU(2), (1, 4, 2)), np.array([[False, True, False, True]])
    assert_close(layer(floats(1, 4, 2), mask=mask), reference(layer, floats(1, 4, 2), mask)[0])
    assert np.isnan(layer(np.full((1, 4, 2), np.nan)).numpy()).all()


def test_a_batch_of_padding_alone_costs_nothing(run):
    x = np.zeros((2, 3, 3), "float32")
    assert_close(run(in_training(layers.NeuralGPU(3, diagonal=True)), x), (x, [0]))


@pytest.mark.parametrize("kind", [layers.NeuralGPUCell, layers.NeuralGPU])
def test_the_mask_passes(kind):
    assert_same(kind(2)(with_mask(ops.ones((3, 5, 2)), MASK))._keras_mask, MASK)


def test_plain_dropout_is_on_the_state_once_a_step(run):
    # With the update gate wide open a step changes nothing, so a value is left only if 3 draws kept it.
    layer, x = with_kernels(layers.NeuralGPU(4, num_layers=2, dropout=0.5), (None, 3, 4), 0), np.ones((400, 3, 4), "f")
    layer.set_weights([9 * w for w in layer.get_weights()])
    y = run(in_training(layer), x, batched=1)[0].numpy()
    assert set(y.flat) == {0, 8}
    assert (y == 8).mean() == pytest.approx(1 / 8, abs=0.02)
    assert_same(layer(x), x)


def test_diagonal_dropout_is_on_the_candidate_alone(run):
    cell, x = layers.NeuralGPUCell(3, dropout=0.5, diagonal=True), np.ones((50, 4, 3), "float32")
    with_kernels(cell, x.shape, 0).weights[-1].assign([1, 1, 1])
    still = run(in_training(cell), x, batched=1)[0].numpy()[..., 0]
    assert_close(np.unique(still), np.array([0.85, 0.85 + 0.15 * 2]))


@both_variants
def test_gradients(diagonal):
    options = {"diagonal": diagonal, "saturation_weight": 1, "dtype": "float64"}
    layer, x = randomized(layers.NeuralGPU(3, 2, **options), (2, 3, 3)), floats(2, 3, 3, dtype="float64")
    mask = MASK[:2, 1:4]
    lamella.check_gradients(lambda x: in_training(layer)(x, mask), [x], layer.weights)
    assert_close(lamella.jit(gradients(layer), 2)(x, mask), gradients(layer)(ops.array(x), mask), 1e-10)


@both_variants
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_recompute_gives_equal_gradients(diagonal, dropout, run):
    def twin(recompute):
        lamella.utils.set_random_seed(1)
        options = {"dropout": dropout, "diagonal": diagonal, "saturation_weight": 1, "recompute": recompute}
        return randomized(layers.NeuralGPU(3, **options), (3, 5, 3))

    x, plain, recomputing = floats(3, 5, 3), twin(False), twin(True)
    assert_close(run(gradients(recomputing), x, MASK, batched=2), gradients(plain)(ops.array(x), MASK), 1e-4)
    assert_same(recomputing.seed_generator.state, plain.seed_generator.state)


def peak_bytes(function, x):
    function(x[:, :4])  # the first compile loads libraries
    tracemalloc.start()
    try:
        function(x)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.cpu
@pytest.mark.parametrize("recompute", [False, True])
def test_a_long_prediction_keeps_no_states(recompute, run):
    layer, x = layers.NeuralGPU(3, recompute=recompute), floats(1, 120, 100, 3)
    assert peak_bytes(lambda x: run(layer, x, batched=1), x) < 120 * x.nbytes / 3


@pytest.mark.cpu
def test_recompute_saves_memory():
    def peak(recompute):
        layer = layers.NeuralGPU(3, num_layers=2, recompute=recompute)
        return peak_bytes(lamella.jit(lambda x: gradients(layer)(x, None), 1), floats(1, 120, 100, 3))

    assert peak(True) < peak(False) / 2


def sequential():
    return lamella.Sequential([Input((None, 3)), MaskZeros(), layers.NeuralGPUCell(3), layers.NeuralGPU(3)])


def functional():
    x = Input((None, 3))
    return lamella.Model(
        x, layers.NeuralGPU(3, diagonal=True, dropout=0.05, recompute=True)(layers.NeuralGPUCell(3)(x))
    )


class Subclassed(lamella.Model):
    def __init__(self):
        super().__init__()
        self.cell, self.core = layers.NeuralGPUCell(3, diagonal=True), layers.NeuralGPU(3, (3, 3))

    def call(self, x):
        return self.core(self.cell(x)[:, :, None])[:, :, 0]


@pytest.mark.parametrize("make", [sequential, functional, Subclassed])
def test_models_train_take_any_length_and_reload(make, tmp_path):
    model, twin, x, longer = make(), make(), floats(20, 4, 3), floats(3, 7, 3)
    model.compile(lamella.optimizers.Adamax(0.05), "mse")
    losses = model.fit(x, np.tanh(x), 8, epochs=25, verbose=0).history["loss"]
    assert losses[-1] < 0.6 * losses[0]
    model.save_weights(tmp_path / "m.weights.h5")
    twin(longer)
    twin.load_weights(tmp_path / "m.weights.h5")
    assert_close(model.predict(longer, verbose=0), twin(longer))


def test_config():
    options = {"kernel_size": (3, 2), "num_layers": 2, "dropout": 0.1, "diagonal": True, "saturation_weight": 0.5}
    for layer in layers.NeuralGPUCell(3, **options), layers.NeuralGPU(3, zero_padding=False, recompute=True, **options):
        config = json.dumps(layer.get_config())
        twin, x = type(layer).from_config(json.loads(config)), floats(2, 3, 2, 3)
        assert json.dumps(twin.get_config()) == config
        assert_same(randomized(twin, x.shape)(x), randomized(layer, x.shape)(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"filters": 0}, "filters=0"),
        ({"filters": 2, "diagonal": True}, "filters=2, but expected an integer of at least 3"),
        ({"kernel_size": (3, 3, 3)}, r"kernel_size=\(3, 3, 3\)"),
        ({"kernel_size": 0}, "kernel_size=0"),
        ({"num_layers": 0}, "num_layers=0"),
        ({"dropout": 1}, "dropout=1"),
        ({"saturation_weight": -1}, "saturation_weight=-1"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        layers.NeuralGPU(**{"filters": 4} | options)


@pytest.mark.parametrize("kind", [layers.NeuralGPUCell, layers.NeuralGPU])
def test_bad_inputs(kind, run):
    built = kind(4)
    built.build((None, None, 4))
    for layer, shape, expected in [
        (kind(4), (2, 5, 3), r"\(batch, time, 4\) or \(batch, time, width, 4\)"),
        (kind(4), (2, 4), r"\(batch, time, 4\) or"),
        (kind(4, (3, 3)), (2, 5, 4), r"\(batch, time, width, 4\)\."),
        (built, (2, 5, 1, 4), r"\(batch, time, 4\)\."),
    ]:
        with pytest.raises(lamella.errors.ShapeError, match=rf"NeuralGPU.* \({shape[0]}, .*, but expected {expected}"):
            run(layer, floats(*shape))
    with pytest.raises(lamella.errors.ShapeError, match=r"mask of shape \(3, 1\), but expected \(3, 5\)"):
        run(in_training(built), floats(3, 5, 4), MASK[:, :1])


class TestModel:
    tokens = np.int32([[2, 4, 1, 3], [3, 1, 0, 0]])

    def test_it_reads_and_writes_column_0(self, run):
        model = lamella.models.NeuralGPUModel(5, 2, filters=6, width=3, kernel_size=(3, 3))
        table, *_, kernel, bias = model.get_weights()
        assert 0.8 < np.abs(table).max() <= 1
        tape = np.zeros((2, 4, 3, 6))
        tape[:, :, 0] = table[self.tokens]
        expected = reference(model.core, tape, self.tokens != 0)[0][:, :, 0] @ kernel + bias
        assert_close(run(model, self.tokens, batched=1), expected)

    def test_the_loss_skips_padding(self):
        model = lamella.models.NeuralGPUModel(5, 5, filters=6, diagonal=True)
        model.compile("adamax", lamella.losses.SparseCategoricalCrossentropy(from_logits=True))
        padded, bare = self.tokens[1:], self.tokens[1:, :2]
        assert_close(model.test_on_batch(padded, padded), model.test_on_batch(bare, bare))

    def test_config_and_files(self, tmp_path):
        model = lamella.models.NeuralGPUModel(5, 3, 6, diagonal=True, num_layers=2, name="adder", dtype="float64")
        twin = type(model).from_config(json.loads(json.dumps(model.get_config())))
        model.save_weights(tmp_path / "m.weights.h5")
        twin.load_weights(tmp_path / "m.weights.h5")
        assert (twin.name, twin(self.tokens).dtype) == ("adder", "float64")
        assert_same(twin(self.tokens), model(self.tokens))

    def test_bad_input(self, run):
        model = lamella.models.NeuralGPUModel(4, 3, 3)
        with pytest.raises(lamella.errors.OutOfRangeError, match="4"):
            run(model, self.tokens)
        with pytest.raises(ValueError, match=r"shape \(4,\), but expected tokens of \(batch, time\)"):
            run(model, self.tokens[0])
        with pytest.raises(ValueError, match="width=0"):
            lamella.models.NeuralGPUModel(5, 3, width=0)
        with pytest.raises(ValueError, match="Did you mean 'diagonal'"):
            lamella.models.NeuralGPUModel(5, 3, diagonl=True)
