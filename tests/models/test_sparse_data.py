import tracemalloc
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import lamella
from lamella import Input, layers
from lamella.errors import NonFiniteError, ShapeError
from lamella.models import data

RNG = np.random.default_rng(0)
X = RNG.standard_normal((22, 12)) * (RNG.random((22, 12)) < 0.3)
SIDE, WEIGHTS, Y = RNG.standard_normal((22, 2)), RNG.random(22), np.eye(3)[np.arange(22) % 3]
FORMATS = [
    f"{name}_{kind}" for name in ("csr", "csc", "coo", "lil", "dok", "dia", "bsr") for kind in ("matrix", "array")
]


def stack(*first, **options):
    model = lamella.Sequential([*first, layers.Dense(3, "softmax")])
    model.compile("sgd", "categorical_crossentropy", metrics=["accuracy"], **options)
    return model


def two_inputs():
    inputs = {"wide": Input((12,), sparse=True), "side": Input((2,))}
    model = lamella.Model(inputs, layers.Dense(3)(layers.Concatenate()([inputs["wide"], inputs["side"]])))
    model.compile("sgd", "mse")
    return model


class Batches(lamella.utils.PyDataset):
    def __init__(self, form):
        super().__init__(workers=2)
        self.form = form

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return tuple(self.form(x[index::2]) if x.ndim > 1 else x[index::2] for x in (X, Y, WEIGHTS))


def declared():
    return stack(Input((12,), sparse=True))


def fit(model, *args, **options):
    return model.fit(*args, epochs=2, verbose=0, **options).history


USES = {
    "split": (declared, lambda m, s: fit(m, s(X), Y, 6, validation_split=0.25, sample_weight=WEIGHTS)),
    "steps": (declared, lambda m, s: fit(m, s(X), s(Y), 6, steps_per_epoch=3, class_weight={1: 3.0})),
    "any-model": (
        lambda: stack(layers.Dropout(0.3), layers.Reshape((6, 2)), layers.Conv1D(2, 3), layers.Flatten()),
        lambda m, s: fit(m, s(X), Y, 11),
    ),
    "eager": (lambda: stack(run_eagerly=True), lambda m, s: fit(m, s(X), Y, 8, validation_data=(s(X), s(Y)))),
    "several": (two_inputs, lambda m, s: fit(m, {"wide": s(X), "side": SIDE}, Y, 11)),
    "dataset": (declared, lambda m, s: fit(m, Batches(s), class_weight={0: 2.0})),
    "generator": (declared, lambda m, s: m.evaluate(((s(X[i::2]), Y[i::2]) for i in range(2)), verbose=0)),
    "batch": (
        declared,
        lambda m, s: [
            m.train_on_batch(s(X), s(Y), class_weight={0: 2.0}),
            m.test_on_batch(s(X), Y, s(WEIGHTS[:, None])),
        ],
    ),
    "predict": (
        stack,
        lambda m, s: [m.predict(s(X), 8, 0), m.predict_on_batch(s(X)), m.predict((s(X[:0])), verbose=0)],
    ),
    "kalman": (declared, lambda m, s: m.compile("ekf", m.loss) or m.train_on_batch(s(X), Y)),
    "no-entries": (declared, lambda m, s: m.train_on_batch(s(0 * X), Y)),
    "echo": (lambda: lamella.Sequential([layers.Identity()]), lambda m, s: [m.predict(s(X), 11, 0), m(s(X))]),
    "own": (lambda: stack(layers.Lambda(lambda x: x[:, 1:] * x[:, :1] + 1)), lambda m, s: m(s(X))),
    "call": (declared, lambda m, s: m(s(X))),
}


@pytest.mark.parametrize(("make", "use"), USES.values(), ids=USES)
def test_results_equal_those_on_the_dense_matrix(make, use):
    results = []
    for form in np.asarray, sparse.csr_array:
        lamella.utils.set_random_seed(0)
        results.append(lamella.tree.flatten([use(model := make(), form), model.get_weights()]))
    for want, got in zip(*results, strict=True):
        assert_allclose(got, want, atol=1e-5)


def test_every_format():
    model = declared()
    expected = model.predict(X, verbose=0)
    for form in [*(getattr(sparse, name) for name in FORMATS), lambda x: lamella.ops.array(sparse.csc_array(x))]:
        assert_allclose(model.predict(form(X), 11, 0), expected, atol=1e-6)
    assert_allclose(model.predict(sparse.csr_array(X > 0), 11, 0), model.predict(X > 0, verbose=0), atol=1e-6)


def test_other_ranks():
    model = lamella.Sequential([Input((4, 3), sparse=True), layers.Dense(2), layers.Flatten(), layers.Dense(1)])
    model.compile("sgd", "mse")
    x = X.reshape(22, 4, 3)
    got = model.evaluate(sparse.coo_array(x), sparse.coo_array(X[:, 0]), 11, 0)
    assert_allclose(got, model.evaluate(x, X[:, 0], 11, 0), rtol=1e-5)


def test_beside_data_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "BLOCK_BYTES", 300)
    np.save(tmp_path / "side.npy", SIDE)
    model, x = two_inputs(), {"wide": sparse.csr_array(X), "side": np.load(tmp_path / "side.npy", "r")}
    model.optimizer.learning_rate = 0.0
    expected = model.evaluate({"wide": X, "side": SIDE}, Y, verbose=0)
    assert_allclose(fit(model, x, Y, 2)["loss"], expected, rtol=1e-5)


@pytest.mark.parametrize("eagerly", [False, True])
def test_a_matrix_too_large_to_be_dense(eagerly, compiled):
    rows, width, rng = 60_000, 500_000, np.random.default_rng(0)  # 120 GB, and 2 GB a batch
    at = rng.integers(rows, size=100_000), rng.integers(width, size=100_000)
    x = sparse.coo_array((np.ones(100_000, "float32"), at), (rows, width))
    model = lamella.Sequential([Input((width,), sparse=True), layers.Dense(1, use_bias=False)])
    model.compile("sgd", "mse", run_eagerly=eagerly)
    tracemalloc.start()
    model.fit(x, np.ones(rows), 1000, steps_per_epoch=12, verbose=0)
    count = len(compiled())
    results = model.predict(x, 30_000, 0), model(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
    assert count <= 2
    for y in results:
        assert_allclose(y, x @ model.get_weights()[0], atol=1e-6)


def test_bad_data_is_named_and_trains_nothing():
    model, x = declared(), X.copy()
    x[17, 4], before = np.nan, model.get_weights()
    with pytest.raises(NonFiniteError, match=r"nan in x, at \[17, 4\]"):
        fit(model, sparse.csr_array(x), Y, 2)
    with pytest.raises(NonFiniteError, match=r"nan in x, at \[17, 4\]"):
        model.train_on_batch(sparse.csr_array(x), Y)
    assert_allclose(model.get_weights()[0], before[0])
    with pytest.raises(ShapeError, match="22 rows in x, 12 rows in y"):
        model.train_on_batch(sparse.csr_array(X), Y[:12])
    with pytest.raises(ShapeError, match=r"\(None, 12\)"):
        model.predict(sparse.csr_array(X[:, :5]), verbose=0)
    with pytest.raises(ValueError, match="0 rows"):
        model.train_on_batch(sparse.csr_array(X[:0]), Y[:0])


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_flatten_keeps_a_batch_sparse(data_format, run):
    dense, layer = X.reshape(22, 2, 3, 2).astype("float32"), layers.Flatten(data_format)
    y = run(layer, lamella.SparseTensor(np.argwhere(dense), dense[dense != 0], dense.shape))
    assert isinstance(y, lamella.SparseTensor)
    assert_allclose(
        y.numpy(), (np.moveaxis(dense, 1, -1) if layer.data_format == "channels_first" else dense).reshape(22, 12)
    )


@pytest.mark.parametrize("shape", [(22, 12), (22, 4, 3), (264,)])
def test_dropout_keeps_a_batch_sparse_and_drops_what_it_would_of_the_dense_one(shape, run):
    dense = X.reshape(shape).astype("float32")
    twice = lamella.SparseTensor(np.tile(np.argwhere(dense), (2, 1)), np.tile(dense[dense != 0], 2) / 2, shape)
    y = run(partial(layers.Dropout(0.5, seed=1), training=True), twice)
    assert isinstance(y, lamella.SparseTensor)
    assert_allclose(y.numpy(), layers.Dropout(0.5, seed=1)(dense, training=True).numpy(), 1e-6)
