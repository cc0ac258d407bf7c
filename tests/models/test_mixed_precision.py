"""Training under the mixed policies, against float32 and against Keras."""

import pickle
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

import lamella
from lamella import layers, mixed_precision, ops, optimizers, tree
from lamella.core.errors import NonFiniteError, OutOfRangeError
from lamella.models import clone_model, load_model
from lamella.models.data import Data
from tests.helpers import assert_close, assert_same, classifier, floats, labelled, line
from tests.models.test_round_trips import OWN, SHARED, around

pytest.importorskip("ml_dtypes")
TOLERANCE = {"float16": 1e-2, "bfloat16": 8e-2}
each_half = pytest.mark.parametrize("half", TOLERANCE)
each_way = pytest.mark.parametrize("eagerly", [True, False], ids=["eager", "compiled"])
SPARSE = "sparse_categorical_crossentropy"


@contextmanager
def mixed(half, *frameworks):
    try:
        for k in lamella, *frameworks:
            k.mixed_precision.set_global_policy(f"mixed_{half}")
        yield
    finally:
        for k in lamella, *frameworks:
            k.mixed_precision.set_global_policy("float32")


def outputs_and_gradients(name, policy):
    lamella.utils.set_random_seed(0)
    with policy:
        model, data = around(lamella, {name: (SHARED | OWN)[name]})
    with lamella.GradientTape() as tape:
        outputs = tree.flatten(model(data, training=True))
        loss = sum(ops.sum(ops.tanh(ops.cast(y, "float32"))) for y in outputs)
    return outputs, tape.gradient(loss, model.trainable_weights)


@each_half
@pytest.mark.parametrize("name", SHARED | OWN)
def test_every_layer_computes_in_16_bits_what_it_does_in_32(name, half):
    (outputs, gradients), expected = (outputs_and_gradients(name, x) for x in (mixed(half), np.errstate()))
    assert [y.dtype for y in outputs] == [half if y.dtype == "float32" else y.dtype for y in expected[0]]
    assert all(g.dtype == "float32" for g in gradients)
    assert_close((outputs, gradients), expected, TOLERANCE[half])


FAMILIES = {
    "dense": ((20,), lambda: [layers.Dense(40, "gelu"), layers.Dropout(0.3), layers.Maxout(10)]),
    "convolution": ((6, 7, 3), lambda: [layers.Conv2D(9, 3, 2), layers.BatchNormalization(), layers.MaxPool2D()]),
    "recurrent": ((5, 3), lambda: [layers.Masking(), layers.Bidirectional(layers.LSTM(9, dropout=0.2))]),
    "neural-gpu": ((4, 6), lambda: [layers.NeuralGPU(6, dropout=0.1, recompute=True)]),
    "halting": ((5, 4), lambda: [layers.UniversalTransformer(2, 4, recurrence="act")]),
    "attention": ((5, 4), lambda: [layers.UniversalTransformer(2, 4), layers.LayerNormalization()]),
    "stateful": ((5, 3), lambda: [layers.GRU(4, stateful=True)]),
}


@each_half
@pytest.mark.parametrize(
    "family", [name if name == "dense" else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_compiled_training_matches_eager_and_learns(family, half):
    shape, parts = FAMILIES[family]

    def losses(eagerly):
        lamella.utils.set_random_seed(0)
        with mixed(half):
            model = lamella.Sequential(
                [lamella.Input(shape, 8), *parts(), layers.Flatten(), layers.Dense(3, "softmax")]
            )
        model.compile(optimizers.Adam(0.01), SPARSE, metrics=["accuracy"], run_eagerly=eagerly)
        return model.fit(floats(16, *shape), np.arange(16) % 3, 8, 8, verbose=0).history["loss"]

    compiled = losses(False)
    assert_close(compiled, losses(True), TOLERANCE[half])
    assert compiled[-1] < 0.95 * compiled[0]


def assorted(k):
    L, ids = k.layers, k.Input((6,), dtype="int32")
    x = L.BatchNormalization()(L.Conv1D(6, 3, activation="tanh")(L.Embedding(9, 4)(ids)))
    y, _ = L.MultiHeadAttention(2, 3)(x, x, return_attention_scores=True)  # JAX's fused form refuses float16 on a CPU
    x = L.LayerNormalization()(x + y)
    return k.Model(ids, L.Dense(3, "softmax")(L.LSTM(5)(x)))


@pytest.mark.slow
@each_half
def test_trains_as_keras_does(half, keras):
    x, y = np.random.default_rng(0).integers(9, size=(16, 6)), np.arange(16) % 3
    with mixed(half, keras):
        ours, theirs = assorted(lamella), assorted(keras)
    theirs.set_weights(ours.get_weights())
    results = []
    for k, model in (lamella, ours), (keras, theirs):
        model.compile("sgd", SPARSE)
        assert isinstance(model.optimizer, k.optimizers.LossScaleOptimizer) == (half == "float16")
        # Keras keeps more terms in 16 bits, so at the default scale it alone would skip the first step.
        model.compile(k.optimizers.LossScaleOptimizer(k.optimizers.SGD(), 256.0), SPARSE)
        losses = model.fit(x, y, 8, 5, shuffle=False, verbose=0).history["loss"]
        predictions = model.predict(x, batch_size=6, verbose=0)
        assert predictions.dtype == half
        results.append((losses, predictions, model.get_weights()))
    assert_close(*results, TOLERANCE[half] / 2)


@each_way
def test_the_scale_moves_step_by_step_as_in_keras(eagerly, keras):
    x, y = floats(8, 6), 3 * floats(8, 3, seed=1)
    with mixed("float16", keras):
        ours, theirs = (k.Sequential([k.Input((6,)), k.layers.Dense(3)]) for k in (lamella, keras))
    theirs.set_weights(ours.get_weights())
    for k, model, options in (lamella, ours, {"run_eagerly": eagerly}), (keras, theirs, {}):
        model.compile(k.optimizers.LossScaleOptimizer(k.optimizers.Adam(0.01), 2.0**18, 3), "mse", **options)
    scales = []
    for _ in range(14):
        for model in ours, theirs:
            model.train_on_batch(x, y)
        assert_same(ours.optimizer.variables[2:4], theirs.optimizer.variables[2:4])
        assert_close([ours.weights, ours.optimizer.variables], [theirs.weights, theirs.optimizer.variables], 2e-3)
        scales.append(float(ours.optimizer.dynamic_scale))
    assert {-1, 0, 1} == set(np.sign(np.diff(scales)))


@each_way
def test_scaling_saves_a_gradient_that_float16_would_lose(eagerly):
    def moved(optimizer, **options):
        with mixed("float16"):
            model = line(0.0)
        model.compile(optimizer, "mae", loss_weights=1e-8, run_eagerly=eagerly, **options)
        model.train_on_batch(np.ones((1, 1)), np.ones((1, 1)))
        return model.get_weights()[0].item()

    assert moved(optimizers.SGD(1.0), auto_scale_loss=False) == 0
    assert moved(optimizers.SGD(1.0)) == pytest.approx(1e-8, 1e-3)
    assert moved(optimizers.SGD(1.0, loss_scale_factor=1e4), auto_scale_loss=False) == pytest.approx(1e-8, 1e-3)


@each_way
def test_only_an_overflow_is_skipped_quietly(eagerly):
    with mixed("float16"):
        model = line(0.0)
    model.compile("adam", lambda y_true, y_pred: ops.sqrt(y_pred) + 2 * y_true, run_eagerly=eagerly)
    with pytest.raises(NonFiniteError, match="loss"):
        model.train_on_batch(np.ones((1, 1)), np.full((1, 1), 3e38))
    assert float(model.optimizer.dynamic_scale) == 2**15
    with pytest.raises(NonFiniteError, match="kernel"):  # its slope is infinite at any scale
        model.fit(np.ones((50, 1)), np.ones((50, 1)), 1, verbose=0)
    assert (int(model.optimizer.iterations), model.get_weights()[0].item()) == (0, 0)


def test_the_wrapper_stands_for_its_optimizer():
    inner, w = optimizers.SGD(0.5, weight_decay=0.1), lamella.Variable(1.0)
    outer = optimizers.LossScaleOptimizer(inner, initial_scale=4)
    outer.learning_rate = 0.25
    outer.exclude_from_weight_decay([w])
    with pytest.warns(UserWarning, match="scaled no loss"):
        outer.apply([8.0], [w])
    assert (float(w), float(inner.learning_rate), int(outer.iterations), outer.weight_decay) == (0.5, 0.25, 1, 0.1)
    for wrong in {"inner_optimizer": "ekf"}, {"inner_optimizer": outer}, {"initial_scale": 0}, {"clipnorm": 1.0}:
        with pytest.raises(ValueError, match=next(iter(wrong))):
            optimizers.LossScaleOptimizer(**{"inner_optimizer": "sgd"} | wrong)


def test_a_callback_sets_the_inner_optimizer():
    with mixed("float16"):
        model = line(0.0)
    model.compile(optimizers.SGD(1.0, 0.5), "mae", loss_weights=0.25, run_eagerly=True)

    def begin(*_):
        model.optimizer.momentum, model.optimizer.loss_scale_factor = 0.25, 2.0

    callbacks = lamella.callbacks.LambdaCallback(begin), lamella.callbacks.LearningRateScheduler(lambda n: 0.5**n)
    model.fit(np.ones((1, 1)), np.full((1, 1), 9), epochs=2, verbose=0, callbacks=callbacks)
    assert model.get_weights()[0].item() == 0.25 + (0.25 * 0.25 + 0.5 * 0.25)


@each_way
def test_a_skipped_step_leaves_no_trace(eagerly):
    def state_after(gradients, scaled):
        rate = optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
        inner = optimizers.Nadam(rate, weight_decay=0.1, clipnorm=1.0, use_ema=True, gradient_accumulation_steps=2)
        outer, w = optimizers.LossScaleOptimizer(inner) if scaled else inner, lamella.Variable(floats(3))
        outer.build([w])

        def step(gradient):
            outer.apply([gradient * outer.scale_loss(1.0)], [w])

        step = step if eagerly else lamella.jit(step)
        for gradient in gradients:
            step(gradient)
        outer.finalize_variable_values([w])
        return [w, *inner.variables]

    finite = floats(5, 3, seed=1)
    assert_close(state_after(np.insert(finite, [0, 1, 4], np.inf, 0), True), state_after(finite, False), 1e-6)


def test_autocast_of_inputs_and_variables():
    class Probe(layers.Layer):
        def build(self, shape):
            self.cast, self.kept = (self.add_weight((), "ones", autocast=on) for on in (True, False))
            self.inner = layers.Dense(1, dtype="float32")

        def call(self, x):
            self.cast.assign_add(ops.array(1e-4))
            return x, 2 * self.cast, 2 * self.kept, self.inner(x), x * self.cast

    layer = Probe(dtype=mixed_precision.Policy("mixed_float16"))
    assert [y.dtype for y in layer(floats(1, 2))] == ["float16", "float16", "float32", "float32", "float16"]
    assert (layer.dtype, layer.compute_dtype, layer.dtype_policy.name) == ("float32", "float16", "mixed_float16")
    assert ((2 * layer.cast).dtype, float(layer.cast)) == ("float32", pytest.approx(1.0001))
    assert Probe(dtype="mixed_float16", autocast=False)(floats(1, 2))[0].dtype == "float32"


def test_statistics_and_losses_are_taken_in_float32():
    x = 1000 * floats(64, 4) + 5000  # their squares overflow float16
    for kind in layers.BatchNormalization, layers.LayerNormalization, layers.RMSNormalization:
        assert_close(kind(dtype="mixed_float16")(x, training=True), kind()(x, training=True), 2e-3)
    logits = ops.array([[0, 30]], "float16")  # the first chance rounds to 0
    assert_close(lamella.losses.SparseCategoricalCrossentropy()([0], ops.softmax(logits)), 30)
    assert_close(lamella.losses.binary_crossentropy([[0.0]], ops.sigmoid(logits[:, 1:]))[0], 30)
    assert_close(lamella.metrics.MeanSquaredError()([[0, 0]], 100 * logits), 4.5e6)


LARGE_TERMS = {
    "average": (layers.Average, [np.full((1, 2), 6e4)] * 2),
    "activity": (partial(layers.ActivityRegularization, 1e-8, 1e-3), np.full((1, 2), 300.0)),
    "attention": (layers.Attention, [300 * floats(1, 3, 4)] * 2),
    "heads": (partial(layers.MultiHeadAttention, 1, 4), *[1000 * floats(1, 3, 4)] * 2),
    "saturation": (partial(layers.NeuralGPU, 8, diagonal=True, saturation_weight=1.0), 4 * floats(64, 8, 8)),
}


@pytest.mark.parametrize("row", LARGE_TERMS.values(), ids=LARGE_TERMS)
def test_terms_beyond_float16_spoil_no_output_or_penalty(row):
    def results(policy):
        lamella.utils.set_random_seed(0)
        layer = row[0](dtype=policy)
        return layer(*row[1:], training=True), [ops.log(loss) for loss in layer.losses]

    (y, penalties), expected = results("mixed_float16"), results("float32")
    assert y.dtype == "float16"
    assert_close([ops.norm(expected[0] - y) / ops.norm(expected[0]), penalties], [0, expected[1]], 1e-2)


@each_way
def test_a_float32_model_takes_data_in_float16_as_in_float32(eagerly):
    def results(dtype):
        lamella.utils.set_random_seed(0)
        x, y, weights = (np.float16(9000 * abs(a)).astype(dtype) for a in (floats(8, 3), floats(8, 1), floats(8)))
        model = lamella.Sequential([layers.Normalization(), layers.Dense(1)])
        model.layers[0].adapt(x)
        first = model(x)
        assert model.input.dtype == "float32"  # an exported file would otherwise take float16 alone
        model.compile("adam", "mse", weighted_metrics=["mae"], run_eagerly=eagerly)
        logs = model.fit(x, y, sample_weight=weights, verbose=0).history
        hits = lamella.metrics.sparse_categorical_accuracy(np.zeros(8), x)
        return first, logs, model.predict(x, verbose=0), hits, lamella.utils.normalize(ops.array(x))

    assert_same(results("float16"), results("float32"))


@each_half
def test_sparse_inputs_stay_sparse_through_dropout(half):
    x = np.where(floats(8, 30) > 1, floats(8, 30, seed=1), 0)
    sparse, dense = (
        layers.Dropout(0.3, seed=0, dtype=f"mixed_{half}")(given, training=True)
        for given in (pytest.importorskip("scipy.sparse").csr_array(x), x)
    )
    assert (type(sparse), sparse.dtype) == (lamella.SparseTensor, half)
    assert_close(sparse.numpy(), dense, 0)


@each_half
def test_an_onnx_file_rounds_as_the_model_does(half, tmp_path):
    runtime, x = pytest.importorskip("onnxruntime"), floats(3, 2, 2)
    with mixed(half):
        model = Opaque(last="float32")
    expected = model(x)
    model.export(tmp_path / "m.onnx", format="onnx")
    session = runtime.InferenceSession(tmp_path / "m.onnx")
    assert_close(session.run(None, {session.get_inputs()[0].name: x}), [expected], 1e-6)


def test_what_16_bits_would_spoil_is_refused():
    with mixed("bfloat16"):
        model = line(1.0)
    model.compile("ekf", "mse")
    with pytest.raises(ValueError, match="computes in bfloat16"):
        model.fit(floats(4, 1), floats(4, 1), verbose=0)
    for layer in layers.Embedding(3000, 2), layers.CategoryEncoding(3000, "one_hot"):
        assert_same(layer(np.float16([2047])), layer(np.int32([2047])))
        with pytest.raises(OutOfRangeError, match="merges whole numbers"):
            layer(np.float16([2049]))
    with pytest.raises(ValueError, match="mixed_float16"):
        layers.Dense(1, dtype="float16")


def trained(k, half="float16", **options):
    options |= {"run_eagerly": k is lamella}
    with mixed(half, k):
        model = classifier(k)
    model.compile("adam", SPARSE, **options)
    model.fit(*labelled(), 25, verbose=0)
    return model


def state(model):
    return [x.numpy() for x in model.weights + model.optimizer.variables]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("half", "scaled"), [("float16", True), ("float16", False), ("bfloat16", True)])
def test_files_keep_the_policy_and_the_scale(half, scaled, tmp_path):
    model, x = trained(lamella, half, auto_scale_loss=scaled), labelled()[0]
    model.save(tmp_path / "m.keras")
    for copy in load_model(tmp_path / "m.keras"), pickle.loads(pickle.dumps(model)):
        assert type(copy.optimizer) is type(model.optimizer)
        assert_same([state(copy), copy.predict(x, verbose=0)], [state(model), model.predict(x, verbose=0)])
    assert clone_model(model)(x).dtype == half
    assert model.predict(x.astype(half), batch_size=7, verbose=0).dtype == half


class Opaque(lamella.Model):
    def __init__(self, last=None):
        super().__init__()
        self.inner, self.last = layers.LSTM(2), layers.Activation("linear", dtype=last)

    def call(self, x):
        return self.last(self.inner(x))


def test_a_file_and_not_the_global_policy_decides(tmp_path):
    x, path = floats(1, 2, 2), tmp_path / "m.keras"
    for saving, loading in (mixed("float16"), np.errstate()), (np.errstate(), mixed("float16")):
        with saving:
            expected = (model := Opaque())(x)
        model.save(path)
        with loading:
            before = mixed_precision.global_policy()
            assert_same(load_model(path, {"Opaque": Opaque})(x), expected)
            assert mixed_precision.global_policy() == before


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.slow
def test_files_cross_with_keras(keras, tmp_path):
    for source, target in (lamella, keras), (keras, lamella):
        model = trained(source)
        model.optimizer.dynamic_scale.assign(512.0)
        model.save(tmp_path / "m.keras")
        copy = target.models.load_model(tmp_path / "m.keras")
        assert [layer.dtype_policy.name for layer in copy.layers] == ["mixed_float16"] * 3
        assert_close(state(copy), state(model), 0)


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_optimizer_resumes_with_or_without_a_scale(tmp_path):
    for scaled in True, False:
        model, other = trained(lamella, auto_scale_loss=scaled), trained(lamella, auto_scale_loss=not scaled)
        model.save_weights(tmp_path / "m.weights.h5")
        other.load_weights(tmp_path / "m.weights.h5")
        assert_same(state(other)[-10:], state(model)[-10:])


@each_half
def test_a_backup_resumes_the_scale_and_16_bit_states(half, tmp_path):
    def stop(batch, logs):
        if batch == 3:
            raise KeyboardInterrupt

    def fit(*callbacks):
        lamella.utils.set_random_seed(0)
        with mixed(half):
            model = lamella.Sequential([lamella.Input((2, 2), 2), layers.SimpleRNN(2, stateful=True)])
        model.compile(optimizers.LossScaleOptimizer("adam", 2.0**18, 2), "mse", run_eagerly=True)
        model.fit(floats(12, 2, 2).astype(half), floats(12, 2), 2, verbose=0, callbacks=callbacks)
        return state(model)

    backup, hook, taken = lamella.callbacks.BackupAndRestore, lamella.callbacks.LambdaCallback, []
    with pytest.raises(KeyboardInterrupt):
        fit(backup(tmp_path, save_freq=1), hook(on_train_batch_begin=stop))
    resumed = fit(backup(tmp_path, save_freq=1), hook(on_train_batch_begin=lambda n, _: taken.append(n)))
    assert taken == [3, 4, 5]
    assert_same(resumed, fit())


@each_half
def test_a_weight_in_16_bits_is_saved(half, tmp_path):
    model = line(1.0)
    weight = model.add_weight((), lamella.initializers.Constant(0.3), half)
    model.save_weights(tmp_path / "m.weights.h5")
    weight.assign(0)
    model.load_weights(tmp_path / "m.weights.h5")
    assert_same(weight, np.array(0.3, half))


def test_ml_dtypes_is_imported_only_for_bfloat16():
    code = "import sys, lamella; assert 'ml_dtypes' not in sys.modules; lamella.ops.ones(1, 'bfloat16') * 2"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.filterwarnings("error")
def test_many_float16_labels_are_split_with_no_warning():
    labels = np.zeros(200_000, "float16")
    assert Data(labels, labels).split(0.5) == (range(100_000), range(100_000, 200_000))


def test_a_jitted_function_reads_weights_in_the_type_of_the_layer_that_calls_it():
    weight = lamella.Variable(np.ones(2, "float32"))
    doubled = lamella.jit(lambda: weight * 2)
    seen = []

    class Caller(lamella.Layer):
        def call(self, x):
            seen.append(doubled().dtype)
            return x

    assert doubled().dtype == "float32"
    Caller(dtype="mixed_float16")(np.ones(2))
    assert seen[-1] == "float16"
