"""The Kalman filter against worked numbers, ridge regression, filterpy and a NumPy transcription of its formulas."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from scipy import optimize

import lamella
from benchmarks.kalman_tasks import TASKS, friedman
from lamella import Input, errors, layers, losses, ops
from lamella.optimizers import EKF
from tests.helpers import assert_close, assert_same, floats


def linear(features, optimizer, loss="mse", units=1, dtype="float64", **options):
    dense = layers.Dense(units, kernel_initializer="zeros", dtype=dtype, **options)
    model = lamella.Sequential([Input((features,), dtype=dtype), dense])
    model.compile(optimizer, loss)
    return model


def exact(covariance="full", p=1.0, r=1.0, **options):
    return EKF(p, r, fading=0, covariance=covariance, **{"dtype": "float64"} | options)


def flat(model):
    return np.concatenate([np.ravel(weight) for weight in model.get_weights()])


def problem(rows=50, features=4):
    x = floats(rows, features, dtype="float64")
    return x, x @ np.arange(features) + 2 + floats(rows, seed=1)


def mlp(optimizer="ekf", loss="mse", *middle, units=1, last=None, **options):
    model = lamella.Sequential([Input((4,)), layers.Dense(8, "tanh"), *middle, layers.Dense(units, last)])
    model.compile(optimizer, loss, **options)
    return model


# Exact results


@pytest.mark.parametrize("covariance", ["full", "per_variable", "low_rank"])
@pytest.mark.parametrize("eagerly", [False, True])
def test_the_worked_example(covariance, eagerly):
    model = linear(1, EKF(1.0, 1.0, fading=0, covariance=covariance), dtype="float32")
    model.run_eagerly = eagerly
    model.fit(np.float32([[1], [2]]), np.float32([2, 3]), verbose=0)
    off = 0 if covariance == "per_variable" else -1
    assert_close(flat(model), np.array([1, 2 / 3]))
    assert_close(model.optimizer.covariance_matrix(), np.array([[1, off], [off, 2]]) / 3)
    mean, deviation = model.predict(np.float32([[3]]), verbose=0, return_std=True)
    assert_close((mean.item(), deviation.item() ** 2), (11 / 3, (9 + 6 * off + 2) / 3 + 1))


@pytest.mark.parametrize("batch_size", [1, 7, 300])
@pytest.mark.parametrize(("covariance", "dtype"), [("full", "float64"), ("full", "float32"), ("low_rank", "float64")])
def test_one_pass_is_ridge_regression(covariance, dtype, batch_size):
    (x, y), model = problem(300), linear(4, exact(covariance, 2.0, 0.5, dtype=dtype), dtype=dtype)
    model.fit(x, y, batch_size, verbose=0)
    design = np.c_[x, np.ones(len(x))]
    precision = design.T @ design + 0.25 * np.eye(5)
    expected = np.linalg.solve(precision, design.T @ y), 0.5 * np.linalg.inv(precision)
    assert_close((flat(model), model.optimizer.covariance_matrix()), expected, 1e-11 if dtype == "float64" else 1e-4)


@pytest.mark.parametrize("covariance", ["full", "per_variable", "low_rank"])
@pytest.mark.parametrize("q", [0, 0.1])
def test_fit_and_the_bare_update_match_filterpy(covariance, q):
    """With one weight tensor, one block is all of P."""
    kalman, (x, y) = pytest.importorskip("filterpy.kalman"), problem(12)
    theirs = kalman.KalmanFilter(4, 3)
    theirs.P, theirs.R, theirs.Q = 2 * np.eye(4), 0.5 * np.eye(3), q * np.eye(4)
    model = linear(4, exact(covariance, 2.0, 0.5, process_noise=q / 2 * 32 / 3), use_bias=False)
    bare = exact(covariance, 2.0, 0.5, process_noise=q)
    w = lamella.Variable(np.zeros(4), dtype="float64")
    for rows, targets in zip(x.reshape(4, 3, 4), y.reshape(4, 3), strict=True):
        theirs.update(targets[:, None], H=rows)
        theirs.predict()
        model.train_on_batch(rows, targets)
        bare.apply_jacobians([rows], [w], targets - rows @ w.numpy())
    for weights, optimizer in (flat(model), model.optimizer), (w, bare):
        assert_close((weights, optimizer.covariance_matrix()), (theirs.x[:, 0], theirs.P), 1e-12)


def test_blocks_share_one_innovation_matrix(run):
    optimizer = exact("per_variable", 2.0, 0.5, process_noise=0.01)
    variables = [lamella.Variable(np.zeros(shape), dtype="float64") for shape in [(2, 2), (3,)]]
    blocks, expected = [2 * np.eye(4), 2 * np.eye(3)], [np.zeros(4), np.zeros(3)]
    for seed in range(3):
        hs, e = [floats(5, n, seed=seed + n, dtype="float64") for n in (4, 3)], floats(5, seed=seed, dtype="float64")
        run(lambda a, b, e: optimizer.apply_jacobians([b, ops.reshape(a, (5, 2, 2))], variables[::-1], e), *hs, e)
        s = 0.5 * np.eye(5) + sum(h @ p @ h.T for h, p in zip(hs, blocks, strict=True))
        for h, p, w in zip(hs, blocks, expected, strict=True):
            gain = p @ h.T @ np.linalg.inv(s)
            w += gain @ e
            p += 0.01 * np.eye(len(p)) - gain @ s @ gain.T
    assert_close([ops.ravel(variable) for variable in variables], expected, 1e-12)


def test_low_rank_keeps_the_strongest_directions_and_the_whole_diagonal():
    optimizer, w = exact("low_rank", 2.0, rank=3), lamella.Variable(np.zeros(9), dtype="float64")
    diagonal, kept, expected = np.full(9, 0.5), np.zeros((9, 9)), np.zeros(9)
    for seed in range(3):
        h, e = floats(4, 9, seed=seed, dtype="float64"), floats(4, seed=seed, dtype="float64")
        optimizer.apply_jacobians([h], [w], e)
        whole = kept + h.T @ h
        expected += np.linalg.solve(np.diag(diagonal) + whole, h.T @ e)
        values, vectors = np.linalg.eigh(whole)
        kept = vectors[:, -3:] * values[-3:] @ vectors[:, -3:].T
        diagonal += np.diag(whole - kept)
    assert_close((w, optimizer.covariance_matrix()), (expected, np.linalg.inv(np.diag(diagonal) + kept)), 1e-11)


@pytest.mark.cpu
def test_a_large_model_trains_within_its_budget():
    model = lamella.Sequential([Input((4,)), layers.Dense(2000, "tanh"), layers.Dense(1)])
    model.compile(EKF(memory_budget=2**26), "mse")
    tracemalloc.start()
    try:
        loss = model.fit(*smooth(), batch_size=100, epochs=2, verbose=0).history["loss"][-1]
        assert model.predict(floats(100, 4), 100, verbose=0, return_std=True)[1].min() > 0
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()
    assert loss < 0.05


def reference(x, y, w, p, variances, batch):
    """The defaults on a linear model, whose every step is accepted. `variances(d, s)` gives the next s, and each r."""
    s = None
    for start in range(0, len(x), batch):
        h = x[start : start + batch]
        d = y[start : start + batch] - h @ w
        s, r = variances(d, s, 0.7 ** (len(h) / 32))
        gain = p @ h.T @ np.linalg.inv(h @ p @ h.T + np.diag(r))
        w, p = w + gain @ d, (1 + len(h) / (start + len(h) + 320)) * (p - gain @ h @ p)
    return w, p


@pytest.mark.parametrize(
    ("loss", "size", "variance"),
    [
        ("mse", np.square, lambda d, s: s + 0 * d),
        ("mae", abs, lambda d, s: s * np.maximum(abs(d), 0.1 * s)),
        (losses.Huber(0.5), lambda d: d * d.clip(-0.5, 0.5), lambda d, s: s * d / d.clip(-0.5, 0.5)),
        ("log_cosh", lambda d: d * np.tanh(d), lambda d, s: s * d / np.tanh(d)),
    ],
)
def test_the_start_the_noise_and_fading_follow_their_formulas(loss, size, variance):
    def variances(d, s, kept):
        s = size(d).mean() if s is None else kept * s + (1 - kept) * size(d).mean()
        return s, variance(d, s)

    (x, y), model = problem(), linear(4, EKF(dtype="float64"), loss)
    kernel = 10 * floats(4, dtype="float64", seed=2)
    model.set_weights([kernel[:, None], [3.0]])
    model.fit(x, y, 16, shuffle=False, verbose=0)
    kernel *= y[:16].std() / (x[:16] @ kernel).std()
    start, p = np.r_[kernel, (y[:16] - x[:16] @ kernel).mean()], np.diag([0.5] * 4 + [1]) * y[:16].var()
    expected = reference(np.c_[x, np.ones(len(x))], y, start, p, variances, 16)
    assert_close((flat(model), model.optimizer.covariance_matrix()), expected, 1e-9)


@pytest.mark.parametrize("kind", ["binary", "categorical", "sparse_categorical"])
def test_a_label_is_one_row(kind):
    x, units = floats(6, 2, dtype="float64") / 4, 1 if kind == "binary" else 3
    labels = np.arange(6) % max(units, 2)
    y = labels[:, None] if kind == "binary" else np.eye(3)[labels]
    model = linear(
        2,
        exact(r=None),
        f"{kind}_crossentropy",
        units,
        activation="softmax" if units > 1 else "sigmoid",
        use_bias=False,
    )
    model.train_on_batch(x, labels if kind.startswith("sparse") else y)
    g = 1 / max(units, 2) - y
    c = (g * g).sum(1) * (4 if units == 1 else 3)
    h = (x[:, :, None] * g[:, None]).reshape(6, -1) / np.sqrt(c)[:, None]
    assert_close(flat(model), h.T @ np.linalg.solve(h @ h.T + np.eye(6), -np.sqrt(c)), 1e-12)


def test_weights_count_as_repeats_and_masked_steps_not_at_all():
    x, y = problem(12)
    counts = np.arange(12) % 3

    def trained(x, y, *first, factor=None, **options):
        model = lamella.Sequential(
            [Input(x.shape[1:], dtype="float64"), *first, layers.Dense(1, kernel_initializer="zeros", dtype="float64")]
        )
        model.compile(exact(), "mse", loss_weights=factor)
        model.train_on_batch(x, y, **options)
        return flat(model)

    assert_close(trained(x, y, sample_weight=counts), trained(x.repeat(counts, 0), y.repeat(counts)), 1e-12)
    assert_close(trained(x, y, factor=2.0), trained(x.repeat(2, 0), y.repeat(2)), 1e-12)
    padded = (x * (counts > 0)[:, None]).reshape(3, 4, 4)
    assert_close(
        trained(padded, y.reshape(3, 4), layers.Masking(dtype="float64")), trained(x[counts > 0], y[counts > 0]), 1e-12
    )


def test_l2_leads_to_the_optimum_of_the_regularized_loss():
    (x, y), model = (
        problem(64, 40),
        linear(40, exact(p=100.0), kernel_regularizer=lamella.regularizers.L2(0.5), use_bias=False),
    )
    model.fit(x, y, epochs=10, shuffle=False, verbose=0)
    assert_close(flat(model), np.linalg.solve(x.T @ x / 64 + 0.5 * np.eye(40), x.T @ y / 64), 1e-3)


def test_l1_finds_the_zeros():
    x, y = problem(256)
    model = linear(4, EKF(), kernel_regularizer=lamella.regularizers.L1(0.5))
    model.set_weights([np.ones((4, 1)), [0]])  # a weight at exactly 0 would be held there
    model.fit(x, y, epochs=10, verbose=0)
    lasso = pytest.importorskip("sklearn.linear_model").Lasso(0.25).fit(x, y)
    assert_close(flat(model)[:4], lasso.coef_, 0.05)


def test_constraints_lead_to_the_constrained_optimum():
    x = floats(256, 1, dtype="float64") + 0.3 * floats(256, 4, seed=1)
    y, model = x @ [2, -1, 1, -0.5], linear(4, EKF(), kernel_constraint="non_neg", use_bias=False)
    model.fit(x, y, epochs=10, verbose=0)
    assert flat(model).min() >= 0
    assert_close(flat(model), optimize.nnls(x, y)[0], 0.05)


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum", "mean_with_sample_weight"])
def test_l2_weighs_as_much_as_in_the_loss(reduction):
    (x, y), weights = problem(32), 3.0 * (np.arange(32) % 4 == 0)
    model = linear(
        4, exact(p=1e6), losses.MeanSquaredError(reduction=reduction), kernel_regularizer="l2", use_bias=False
    )
    model.train_on_batch(x, y, weights)
    share = weights / {"sum": 1, "mean_with_sample_weight": 24}.get(reduction, 32)
    assert_close(flat(model), np.linalg.solve(x.T * share @ x + 0.01 * np.eye(4), x.T * share @ y), 1e-5)


def test_the_options_of_cross_entropies_are_honoured():
    def trained(loss, y, rows=slice(None), activation="softmax", **options):
        model = linear(4, exact(r=None), loss, 3, activation=activation)
        model.train_on_batch(floats(9, 4, dtype="float64")[rows], y[rows], **options)
        return flat(model)

    labels, sparse = np.arange(9) % 3, losses.SparseCategoricalCrossentropy
    smooth = losses.CategoricalCrossentropy(label_smoothing=0.3)
    assert_close(trained(smooth, np.eye(3)[labels]), trained("categorical_crossentropy", 0.7 * np.eye(3)[labels] + 0.1))
    assert_close(trained(sparse(from_logits=True), labels, activation=None), trained(sparse(), labels))
    assert_close(trained(sparse(ignore_class=2), labels), trained(sparse(), labels, labels < 2))
    assert_close(trained(sparse(), labels, class_weight={2: 0}), trained(sparse(), labels, labels < 2))


# Real models


@pytest.mark.parametrize("name", TASKS)
def test_the_tasks_meet_their_marks(name):
    task = TASKS[name]()
    errors = np.median([task.errors(lamella, "ekf", seed, 10) for seed in range(5)], 0)
    assert (errors[[2, 9]] <= task.marks).all()


@pytest.mark.parametrize(("factor", "shift"), [(1e4, 0), (1e-4, 0), (1, 1e4)])
def test_targets_need_no_scaling(factor, shift):
    task = friedman()
    task.y = task.y * factor + shift
    assert task.errors(lamella, "ekf", 0, 3)[-1] / factor < task.marks[0]


@pytest.mark.parametrize(
    "end", [lambda: layers.Reshape(()), lambda: layers.Dropout(0.001), lambda: layers.Activation("softplus")]
)
def test_targets_need_no_scaling_whatever_ends_the_model(end):
    (x, y), model = smooth(), lamella.Sequential([Input((4,)), layers.Dense(8, "tanh"), layers.Dense(1), end()])
    model.compile("ekf", "mse")
    model.fit(x, 100 * y + 500, epochs=10, verbose=0)
    assert model.evaluate(x, 100 * y + 500, verbose=0) ** 0.5 < 10


@pytest.mark.parametrize("weight", [0, 1])
def test_a_first_batch_that_says_nothing_does_no_harm(weight):
    (x, y), model = smooth(), mlp()
    model.train_on_batch(x[:32], np.full(32, 3.0), np.full(32, weight))
    model.fit(x, 1e4 * y + 1e5, epochs=5, verbose=0)
    assert model.evaluate(x, 1e4 * y + 1e5, verbose=0) ** 0.5 < 500


def test_outputs_that_share_a_layer_and_outputs_by_name():
    (x, y), inputs, net = smooth(), Input((4,)), mlp()
    model = lamella.Model(inputs, [net(inputs), net(-inputs)])
    model.compile("ekf", "mse")
    assert model.fit(x, [1e-4 * y, -1e-4 * y], epochs=5, verbose=0).history["loss"][-1] ** 0.5 < 1e-5
    model = lamella.Model(inputs, {"p": layers.Dense(1)(inputs), "q": layers.Dense(1)(inputs)})
    model.compile("ekf", {"q": "mse", "p": "mse"})
    model.fit(x, {"p": floats(320, seed=1), "q": 1000 * floats(320, seed=2)}, verbose=0)
    deviations = model.predict(x, verbose=0, return_std=True)[1]
    assert_close((deviations["p"].mean(), deviations["q"].mean() / 1000), (1, 1), 0.1)


def test_dropout_masks_differ_between_samples_and_updates():
    model = mlp("ekf", "mse", dropout := layers.Dropout(0.5))
    model.train_on_batch(*smooth())
    assert dropout.seed_generator.state.numpy()[1] > 320


def test_the_check_of_each_step_tames_unscaled_inputs():
    task = TASKS["cancer"]()
    x, _ = pytest.importorskip("sklearn.datasets").load_breast_cancer(return_X_y=True)
    task.x = task.x * x.std(0) + x.mean(0)
    assert np.median([task.errors(lamella, "ekf", seed, 10)[-1] for seed in range(3)]) < 0.3


class Gated(layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape[-1:], "ones")

    def call(self, x):
        return ops.cond(ops.sum(self.gain) > 0, lambda: x * self.gain, lambda: x)


def series():
    wave = np.sin(np.arange(330) / 3) + 0.5 * np.sin(np.arange(330) / 7)
    windows = np.lib.stride_tricks.sliding_window_view(wave, 11)[..., None]
    return windows[:, :-1], windows[:, -1]


def bars():
    x, y = floats(320, 6, 6, 1) / 2, np.arange(320) % 2
    x[y == 0, 2], x[y == 1, :, 2] = 1, 1
    return x, y


def smooth():
    x = floats(320, 4)
    return x, np.tanh(x[:, :1] + x[:, 1:2])


def sums():
    ids = np.random.default_rng(0).integers(0, 5, (320, 6))
    return ids, np.cumsum(ids, 1)[..., None] / 4


MODELS = {
    "lstm": (series, lambda: [layers.LSTM(8), layers.Dense(1)], "mse", 0.001),
    "convolution": (
        bars,
        lambda: [
            layers.Conv2D(4, 3, activation="relu"),
            layers.MaxPool2D(),
            layers.Flatten(),
            layers.Dense(2, "softmax"),
        ],
        "sparse_categorical_crossentropy",
        0.05,
    ),
    "maxout": (smooth, lambda: [layers.Dense(24), layers.Maxout(8), Gated(), layers.Dense(1)], "mse", 0.005),
    "dropout": (smooth, lambda: [layers.Dense(32, "tanh"), layers.Dropout(0.1), layers.Dense(1)], "mse", 0.05),
    "normalized": (
        smooth,
        lambda: [layers.Dense(8), layers.BatchNormalization(), layers.Activation("tanh"), layers.Dense(1)],
        "mse",
        0.05,
    ),
    "sequence": (
        sums,
        lambda: [layers.Embedding(5, 3), layers.GRU(6, return_sequences=True), layers.Dense(1)],
        "mse",
        0.01,
    ),
}


@pytest.mark.parametrize(("data", "parts", "loss", "most"), MODELS.values(), ids=MODELS)
def test_any_model_trains_and_as_it_does_eagerly(data, parts, loss, most):
    (x, y), model = data(), lamella.Sequential(parts())
    model(x[:1])
    twin = copy.deepcopy(model)
    twin.compile("ekf", loss, run_eagerly=True)
    model.compile("ekf", loss)
    for each in model, twin:
        each.train_on_batch(x[:8], y[:8])
    assert_close(model.get_weights(), twin.get_weights(), 2e-3)
    assert model.fit(x, y, epochs=4, verbose=0).history["loss"][-1] < most


def test_moving_statistics_move_once_a_step():
    (x, y), model = smooth(), lamella.Sequential([Input((4,)), norm := layers.BatchNormalization(), layers.Dense(1)])
    model.compile("ekf", "mse")
    model.train_on_batch(x + 5, y)
    assert_close(norm.moving_mean, 0.01 * (x + 5).mean(0))


@pytest.mark.parametrize("covariance", ["full", "low_rank"])
def test_several_outputs_and_samples_with_more_rows_than_an_update_takes(covariance):
    x, inputs = floats(96, 200, 2), Input((200, 2))
    model = lamella.Model(inputs, {"line": layers.Dense(2)(inputs), "sign": layers.Dense(1, "sigmoid")(inputs)})
    model.compile(EKF(covariance=covariance), {"line": "mse", "sign": "binary_crossentropy"})
    y = {"line": x * [100, 0.01] + floats(96, 200, 2, seed=1) * [10, 0.001], "sign": x[..., :1] > 0}
    model.fit(x, y, verbose=0)
    predicted = model.predict(x, verbose=0)
    assert_close((predicted["line"] - y["line"]).std((0, 1)) / [10, 0.001], np.ones(2), 0.05)
    assert ((predicted["sign"] > 0.5) == y["sign"]).mean() > 0.98


def test_intervals_cover_about_what_they_claim():
    task = friedman()
    model = task.model(lamella, "ekf", 0)
    model.fit(task.x[:2000], task.y[:2000], epochs=3, verbose=0)
    mean, deviation = model.predict(task.x[2000:], batch_size=300, verbose=0, return_std=True)
    assert_close(mean, model.predict(task.x[2000:], verbose=0))
    assert model.predict(task.x[:0], verbose=0, return_std=True)[1].shape == (0, 1)
    assert 0.9 < (abs(mean - task.y[2000:]) < 1.96 * deviation).mean() < 0.99


# Online use and state


@pytest.mark.cpu
def test_a_hundred_thousand_online_updates_keep_p_positive_definite():
    task = TASKS["mackey_glass"]()
    task.widths = 8, 8, 1
    model = task.model(lamella, "ekf", 0)
    model.fit(task.x[:1000], task.y[:1000], batch_size=1, epochs=100, verbose=0)
    covariance = model.optimizer.covariance_matrix().numpy()
    assert (int(model.optimizer.iterations), covariance.dtype) == (100_000, "float32")
    assert np.linalg.eigvalsh(covariance.astype("float64")).min() > 0
    assert task.error(model) < 0.01


@pytest.mark.parametrize("first", [0, 1e-6])
def test_a_tiny_first_target_does_not_stop_online_learning(first):
    (x, y), model = problem(200), linear(4, EKF())
    y[0] = first
    model.fit(x, y, 1, shuffle=False, verbose=0)
    assert_close(flat(model), np.array([0, 1, 2, 3, 2]), 0.25)


@pytest.mark.parametrize("covariance", ["full", "low_rank"])
def test_process_noise_follows_a_drift(covariance):
    def error(process_noise):
        x, model = floats(1200, 4), linear(4, EKF(process_noise=process_noise, covariance=covariance), dtype="float32")
        model.fit(x, x[:, 0] * np.linspace(1, -1, 1200), 1, shuffle=False, verbose=0)
        return abs(flat(model)[0] + 1)

    assert error(1e-3) < 0.1 < error(0)


@pytest.mark.parametrize("covariance", ["full", "per_variable", "low_rank"])
def test_resuming_is_exact(covariance, tmp_path):
    def make():
        return mlp(EKF(covariance=covariance, rank=4), "mse", layers.Dense(5, kernel_regularizer="l2"), units=2)

    x, y, model = floats(64, 4), floats(64, 2, seed=1), make()
    model.fit(x, y, verbose=0)
    model.save_weights(tmp_path / "m.weights.h5")
    (loaded := make()).load_weights(tmp_path / "m.weights.h5")
    results = []
    for each in [loaded, pickle.loads(pickle.dumps(model)), model]:
        before = each.predict(x, verbose=0, return_std=True)
        each.fit(x, y, shuffle=False, verbose=0)
        results.append((before, each.get_weights(), each.optimizer.variables))
    assert_same(results[:2], [results[2]] * 2)


def test_weights_saved_before_training_start_it_afresh(tmp_path):
    (x, y), model = smooth(), mlp()
    model.save_weights(tmp_path / "m.weights.h5")
    first = model.fit(x, y, shuffle=False, verbose=0).history
    model.load_weights(tmp_path / "m.weights.h5")
    assert model.fit(x, y, shuffle=False, verbose=0).history == first
    model.save_weights(tmp_path / "m.weights.h5")
    with pytest.warns(UserWarning, match="does not resume"):
        (small := mlp(EKF(memory_budget=100))).load_weights(tmp_path / "m.weights.h5")
    assert_same(small.get_weights(), model.get_weights())


def test_other_weights_start_it_afresh():
    (x, y), model = smooth(), mlp()
    model.fit(x, y, verbose=0)
    model.layers[0].trainable, before = False, model.get_weights()
    model.fit(x, y, verbose=0)
    assert model.optimizer.covariance_matrix().shape == (9, 9)
    assert_same(model.get_weights()[:2], before[:2])
    assert EKF.from_config(EKF(rank=3, name="k").get_config()).get_config() == EKF(rank=3, name="k").get_config()


def test_a_step_that_never_helps_is_skipped():
    class Contrary(layers.Layer):
        def call(self, x):
            return ops.custom_gradient(lambda x: (x, ops.negative))(x)

    model = lamella.Sequential([Input((4,)), layers.Dense(1), Contrary()])
    model.compile(EKF(1.0), "mse")
    before = model.get_weights()
    model.train_on_batch(*smooth())
    assert_same((model.get_weights(), model.optimizer.covariance_matrix()), (before, np.eye(5, dtype="float32")))
    assert model.optimizer.skipped == 3  # 320 rows take three updates


def test_a_derivative_that_is_not_finite_changes_nothing():
    model = lamella.Sequential(
        [Input((4,)), layers.Dense(1, lambda z: ops.sqrt(ops.square(z)), kernel_initializer="zeros")]
    )
    model.compile("ekf", "mse")
    with pytest.raises(errors.NonFiniteError, match="derivative"):
        model.fit(*smooth(), verbose=0)
    assert not flat(model).any()
    assert int(model.optimizer.iterations) == 0


class OwnLoss(lamella.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.mean(y_pred)


def fitted(model, **options):
    if not model.compiled:
        model.compile("ekf", "mse")
    model.fit(*smooth(), verbose=0, **options)
    return model


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: mlp(loss="poisson"), "cannot observe the loss 'poisson'. Expected one of: mean_squared_error"),
        (lambda: mlp(loss=lambda y, p: ops.square(y - p)), "cannot observe the loss"),
        (lambda: fitted(mlp("ekf", "mse", layers.Dense(2, activity_regularizer="l2"))), "add_loss"),
        (lambda: fitted(OwnLoss([layers.Dense(1)])), "compute_loss"),
        (lambda: fitted(mlp("ekf", "mse", layers.Dense(2, kernel_regularizer=ops.sum))), "regularizer"),
        (lambda: fitted(mlp(EKF(covariance="full"), "mse", layers.Dense(5000))), "bytes .* covariance='low_rank'"),
        (lambda: fitted(mlp(EKF(memory_budget=1000))), "bytes .* another optimizer"),
        (lambda: fitted(mlp("ekf", "mse", layers.Activation(lambda z: z - ops.mean(z, 0)))), "affect each other"),
        (lambda: fitted(mlp(fitted(mlp()).optimizer)), "another model"),
        (lambda: fitted(mlp(), sample_weight=-np.ones(320)), "weight of -1.0"),
        (
            lambda: EKF(1.0).apply_jacobians([1e5 * floats(20, 2)], [lamella.Variable([0.0, 0.0])], np.ones(20)),
            "float64",
        ),
        (lambda: EKF(learning_rate=0.1), "no learning rate"),
        (lambda: setattr(EKF(), "learning_rate", 0.1), "its own steps"),
        (lambda: EKF(covariance="diagonal"), "per_variable"),
        (lambda: EKF(observation_noise=0), "positive"),
        (lambda: EKF().apply([1.0], [lamella.Variable(1.0)]), "apply_jacobians"),
        (lambda: EKF().apply_jacobians([np.ones((2, 3))], [lamella.Variable(np.ones(2))], np.ones(2)), r"\(2, 2\)"),
        (lambda: mlp().predict(floats(2, 4), return_std=True), "no uncertainty yet"),
        (lambda: mlp("adam").predict(floats(2, 4), return_std=True), "keeps no uncertainty"),
        (lambda: fitted(mlp(loss="mae")).predict(floats(2, 4), return_std=True), "squared error"),
    ],
)
def test_what_it_cannot_do_is_refused_with_the_reason(mistake, message):
    with pytest.raises(ValueError, match=f"(?s){message}"):
        mistake()
