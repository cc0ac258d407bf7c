import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import lamella
from lamella import SparseTensor, ops
from lamella.errors import DTypeError, OutOfRangeError, ShapeError
from lamella.ops import sparse_from_features
from tests.helpers import assert_close

HUGE = (300_000, 400_000)


def entries(shape, count, seed=0):
    """Unsorted, with repeats; and the dense array."""
    rng = np.random.default_rng(seed)
    indices = np.stack([rng.integers(max(size, 1), size=count) for size in shape], 1)
    values, dense = rng.standard_normal(count), np.zeros(shape)
    np.add.at(dense, tuple(indices.T), values)
    return indices, values, dense


PRODUCTS = {
    "matrix": ((4, 5), 30, (5, 3)),
    "vector": ((4, 5), 6, (5,)),
    "rank-1": ((5,), 4, (5, 2)),
    "rank-3": ((2, 3, 5), 9, (5, 2)),
    "stack": ((2, 3, 5), 9, (2, 5, 2)),
    "one-entry": ((1, 1), 1, (1, 1)),
    "no-entries": ((4, 5), 0, (5, 3)),
    "no-rows": ((0, 5), 0, (5, 3)),
    "no-columns": ((4, 0), 0, (0, 3)),
}


@pytest.mark.parametrize(("shape", "count", "other"), PRODUCTS.values(), ids=PRODUCTS)
def test_products_and_dense_form_match_numpy(shape, count, other, run):
    indices, values, dense = entries(shape, count)
    b = np.random.default_rng(1).standard_normal(other)
    x = SparseTensor(indices, values, shape)
    got = run(lambda x, b: (x @ b, ops.matmul(x, b), x.to_dense(), x.to_dense(-2.5), ops.tanh(x) + 1), x, b)
    expected = dense @ b, dense @ b, dense, np.where(dense == 0, -2.5, dense), np.tanh(dense) + 1
    for y, want in zip(got, expected, strict=True):
        assert type(y) is lamella.Tensor
        assert_allclose(y, want, atol=1e-9, strict=True)


@pytest.mark.parametrize(
    "use", [lambda x, b: x @ b, lambda x, b: x.to_dense(b[0, 0]) ** 2, lambda x, b: b @ (b.T @ x.T)]
)
def test_gradients(use):
    indices, values, _ = entries((4, 5), 12)

    def function(values, b):
        return use(SparseTensor(indices, values, (4, 5)), b)

    b = np.random.default_rng(1).standard_normal((5, 3))
    lamella.check_gradients(function, [values, b])


def test_types_promote_as_dense_ones_do(run):
    x = SparseTensor([[0, 1], [0, 1]], [1, 2], (1, 2))
    for b in np.int64([1, 2**40]), np.float32([1, 0.5]):
        assert_array_equal(run(lambda x, b: x @ b, x, b), 3 * b[1:], strict=True)
    assert ops.cast(x.with_values([0.5, 0.5]), "int32").numpy().tolist() == [[0, 1]]


def test_the_gradient_for_a_sparse_tensor_is_that_of_its_values(run):
    x, b = SparseTensor([[0, 1], [1, 0]], [2.0, 3.0], (2, 2)), np.float32([5, 7])
    used, unused = run(lamella.grad(lambda x, _: ops.sum(x @ b) + ops.sum(x * x), (0, 1)), x, x)
    assert (used.values.numpy().tolist(), unused.values.numpy().tolist()) == ([11, 11], [0, 0])
    with lamella.GradientTape() as tape:
        y = x @ b
    assert tape.gradient(y, x).numpy().tolist() == [[0, 7], [5, 0]]
    assert type(ops.convert_to_tensor(x, sparse=False)) is lamella.Tensor


def test_a_stored_zero_is_not_the_default():
    assert SparseTensor([[0], [2], [2]], [0, 1, -1], [3]).to_dense(9).numpy().tolist() == [0, 9, 0]


@pytest.mark.parametrize("kind", ["csr_matrix", "csc_array", "coo_array", "lil_matrix", "dok_array", "dia_array"])
def test_scipy_matrices_convert(kind):
    dense = entries((4, 5), 8)[2]
    x = ops.convert_to_tensor(getattr(sparse, kind)(dense), "float32")
    assert (type(x), x.dtype) == (SparseTensor, "float32")
    assert_allclose(pickle.loads(pickle.dumps(x)), dense, atol=1e-6)


def test_a_huge_one_is_never_written_out(run):
    x = SparseTensor([[299_999, 399_999], [0, 1]], [2.0, 3.0], HUGE)
    b = np.arange(HUGE[1], dtype="float32")

    def function(x, b):
        assert (ops.shape(x), ops.ndim(x), ops.size(x)) == (HUGE, 2, 120_000_000_000)
        y = ops.cond(b[1] > 0, lambda: x.with_values(-x.values), lambda: x)
        return y, ops.matmul(y, b), lamella.grad(lambda b: ops.sum(x @ b))(b)

    y, product, gradient = run(function, x, b)
    assert (y.shape, y.values.numpy().tolist()) == (HUGE, [-2, -3])
    assert product.numpy()[[0, 1, -1]].tolist() == [-3, 0, -799_998]
    assert gradient.numpy()[[0, 1, -1]].tolist() == [0, 3, 2]


def test_new_sizes_need_no_new_code(compiled):
    function = lamella.jit(lambda x, b: (x @ b, x.with_values(x.values * 2)))
    for step in range(6):
        shape = 10 + step, 20 + step
        indices, values, dense = entries(shape, 40 + step)
        y, doubled = function(SparseTensor(indices, values, shape), np.ones((shape[1], 3)))
        assert_allclose(y, dense @ np.ones((shape[1], 3)))
        assert_allclose(doubled, 2 * dense)
    assert len(compiled()) == 2  # sizes become symbols once they are seen to change


@pytest.mark.parametrize("truth", [False, True])
def test_cond_gives_sparse_results(truth, run):
    def function(truth, x):
        one, two = SparseTensor([[0]], x[None] + 1, [2]), SparseTensor([[1], [0]], [x, x], [2])
        result = ops.cond(truth, lambda: {"a": one, "b": one}, lambda: {"a": one.with_values([x - 1]), "b": two})
        return result, lamella.grad(lambda x: ops.sum(ops.cond(truth, lambda: one.with_values([x * x]), lambda: two)))(
            x
        )

    result, gradient = run(function, truth, 10.0)
    got = {name: (x.indices.numpy().tolist(), x.values.numpy().tolist()) for name, x in result.items()}
    assert got["a"] == ([[0]], [11 if truth else 9])
    assert got["b"] == (([[0]], [11]) if truth else ([[1], [0]], [10, 10]))
    assert gradient == (20 if truth else 0)


def test_loops_carry_them(run):
    indices, values, dense = entries((3, 3), 5)

    def function(x, b):
        last, ys = ops.scan(lambda s, _: (s.with_values(2 * s.values), s @ b), x, length=3)
        _, halved = ops.while_loop(lambda i, _: i < 2, lambda i, s: (i + 1, s.with_values(s.values / 2)), (0, x))
        widened = ops.fori_loop(0, 2, lambda *_: x, ops.zeros((3, 3), "float64"))
        return last, ys, halved, widened, ops.map(ops.sum, x)

    got = run(function, SparseTensor(indices, values, (3, 3)), np.ones(3))
    assert [isinstance(x, SparseTensor) for x in got] == [True, False, True, False, False]
    expected = 8 * dense, np.outer([1, 2, 4], dense.sum(1)), dense / 4, dense, dense.sum(1)
    for y, want in zip(got, expected, strict=True):
        assert_allclose(y, want)


IDS = SparseTensor([[0, 0], [0, 1], [1, 0]], [2, 0, 1], (2, 3))


def test_sparse_from_features(run):
    def function(ids, values):
        values = ids.with_values(values)
        return sparse_from_features(ids, values), sparse_from_features(ids, values, (None, 4), True, -1)

    result, dense = run(function, IDS, np.float32([5, 6, 7]))
    assert isinstance(result, SparseTensor)
    assert_array_equal(result, [[6, 0, 5], [0, 7, 0]])
    assert_array_equal(dense, [[6, -1, 5, -1], [-1, 7, -1, -1]])
    lamella.check_gradients(lambda values: function(IDS, values), [[5.0, 6.0, 7.0]])


def test_sparse_from_features_in_a_model(tmp_path):
    ids, values = lamella.Input((3,), dtype="int32", sparse=True), lamella.Input((3,), sparse=True)
    features = sparse_from_features(ids, values, (None, 4))
    assert (features.shape, features.sparse) == ((None, 4), True)
    model = lamella.Model([ids, values], lamella.layers.Dense(1, kernel_initializer="ones")(features))
    model.save(tmp_path / "model.keras")
    model = lamella.saving.load_model(tmp_path / "model.keras")
    assert all(x.sparse for x in lamella.models.clone_model(model).inputs)
    assert_array_equal(model.predict([IDS, IDS.with_values([5.0, 6.0, 7.0])], verbose=0), [[11], [7]])


REFUSED = [
    (lambda i: SparseTensor(i, [1, 2, 3], (2, 1)), OutOfRangeError, "axis 1, the index 1"),
    (lambda i: SparseTensor(-i, [1, 2, 3], (2, 3)), OutOfRangeError, "the index -1"),
    (lambda i: SparseTensor(i, [1, 2], (2, 3)), ShapeError, "one row of coordinates"),
    (lambda i: SparseTensor(i, [1, 2, 3], (2, 3, 4)), ShapeError, r"\(entries, 3\)"),
    (lambda i: SparseTensor(i, [1, 2, 3], (2, -3)), ValueError, "dense_shape"),
    (lambda i: SparseTensor(i * 1.0, [1, 2, 3], (2, 3)), DTypeError, "integers"),
    (lambda i: IDS.with_values(i), ShapeError, "one an entry"),
    (lambda i: IDS @ i[:2], ShapeError, r"\(2, 3\) and \(2, 2\)"),
    (lambda i: sparse_from_features(IDS.with_values(3 * i[:, 0]), IDS), OutOfRangeError, "the id 3"),
    (lambda i: sparse_from_features(IDS, SparseTensor(i[::-1], [1, 2, 3], (2, 3))), ShapeError, "different indices"),
    (lambda i: sparse_from_features(i, IDS), DTypeError, "dense"),
    (lambda i: sparse_from_features(IDS, IDS, default=1), ValueError, "densify"),
    (lambda i: ops.scan(lambda s, _: (s + 1, None), IDS, i), ShapeError, "with 3 entries"),
]


@pytest.mark.parametrize(("function", "error", "message"), REFUSED)
def test_bad_input_is_refused(function, error, message, run):
    with pytest.raises(error, match=message):
        run(function, IDS.indices)


CHEAP = {
    "T": lambda x, b: x.T @ (x @ b),
    "on-the-right": lambda x, b: ((x @ b) @ x, (x @ b)[None] @ x),
    "scaled": lambda x, b: (2 * x / 4 * b) @ b + (-x * (x @ b)[:, None]) @ b,
    "sum": lambda x, b: (ops.sum(x), ops.sum(x, 0), ops.sum(x, -1, keepdims=True)),
    "nonzero": lambda x, b: (ops.edge_indices(x), ops.where(x)),
}


@pytest.mark.parametrize("function", CHEAP.values(), ids=CHEAP)
def test_what_costs_by_the_entries(function, run):
    indices, values, _ = entries((4, 4), 9)
    indices[:2], values[:3], b = indices[0], (1, -1, 0), np.arange(4.0)  # two that cancel, and a stored zero
    for count in 9, 0:
        x = SparseTensor(indices[:count], values[:count], (4, 4))
        assert_close(run(function, x, b), function(x.to_dense(), ops.array(b)), 1e-9)
    run(function, SparseTensor(indices * 50_000, values, HUGE[:1] * 2), np.ones(HUGE[0]))


@pytest.mark.parametrize("name", ["T", "on-the-right", "scaled", "sum"])
def test_its_gradients(name):
    indices, values, _ = entries((3, 3), 5)
    lamella.check_gradients(CHEAP[name], [SparseTensor(indices, values, (3, 3)), [1.0, -2.0, 0.5]])


@pytest.mark.parametrize("use", [ops.tanh, lambda x: ops.ones(()) + x, lambda x: x[0], ops.transpose])
def test_a_huge_one_is_written_out_only_on_request(use, run):
    with pytest.raises(lamella.errors.OverBudgetError, match="to_dense"):
        run(use, SparseTensor([[0, 1]], [2.0], HUGE))
