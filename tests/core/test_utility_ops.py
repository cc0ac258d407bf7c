"""Worked examples, edges and errors of the small ops. `op_table` has their random inputs and gradients."""

from fractions import Fraction
from functools import partial
from math import factorial

import numpy as np
import pytest

import lamella
from lamella import errors, ops, random, tree
from lamella.core import sampling
from tests.core.op_table import clockwise, shifted_histogram
from tests.helpers import assert_close, assert_same, floats

METHODS = "fold", "map", "vmap", "unstack"
NAN, INF = np.nan, np.inf
i32, f32 = np.int32, np.float32


def histogram(*args):
    return lambda x: ops.average_shifted_histogram(x, *args)


def kth(*args):
    return lambda x: ops.top_kth(x, *args)


def boxes(*centres):
    return f32([[y - 1, x - 2, y + 1, x + 2] for x, y in centres]).reshape(-1, 4)


def polynomial(shape, terms, dtype="float32"):
    c = np.zeros(shape, dtype)
    for powers, value in terms.items():
        c[powers] = value
    return c


EXAMPLES = {
    "histogram": (histogram(4, 3), [i32([0, 1, 2, 3, 8])], f32([6, 5, 1, 3]) / 15),
    "histogram-one-shift": (histogram(4, 1), [f32([[0, 1, 2], [3, 8, 8]])], f32([2, 2, 0, 2]) / 6),
    "histogram-constant": (histogram(3, 4), [f32([-7, -7])], f32([1, 0, 0])),
    "histogram-one-bin": (histogram(1, 3), [np.float64([1, 5])], np.float64([1])),
    "histogram-huge": (histogram(2, 1), [f32([-3e38, 3e38, 1e38, 2e38])], f32([0.25, 0.75])),
    "histogram-narrow": (histogram(2, 1), [np.int8([-128, 127, 100, 0])], f32([0.25, 0.75])),
    "kth": (kth(2), [i32([5, 3, 5, 1])], i32([5])),
    "kth-distinct": (kth(2, True), [i32([5, 3, 5, 1])], i32([3])),
    "kth-negative": (kth(3, True), [f32([[-5, -3, -INF, -3], [-1, -1, -2, -2]])], f32([[-INF], [0]])),
    "kth-nan": (kth(2, True), [f32([[NAN, 1, NAN, 2], [NAN] * 4])], f32([[2], [0]])),
    "kth-single": (kth(1, True), [np.uint8([[200]])], np.uint8([[200]])),
    "kth-no-rows": (kth(2, True), [floats(0, 3)], floats(0, 1)),
    "chain": (ops.matmul_chain, [i32([[[1, 1], [0, 1]], [[1, 0], [1, 1]], [[2, 0], [0, 1]]])], i32([[4, 1], [2, 1]])),
    "chain-none": (ops.matmul_chain, [floats(0, 3, 2, 2)], f32([np.eye(2)] * 3)),
    "chain-one": (ops.matmul_chain, [f32([[[INF, 0], [0, 1]]])], f32([[INF, 0], [0, 1]])),
    "chain-narrow": (ops.matmul_chain, [np.uint8([[[200]], [[200]]])], i32([[40000]])),
    "simplex": (
        ops.simplex_integral,
        [polynomial((2, 2, 2), {(0, 0, 0): 1, (1, 0, 0): 2, (1, 1, 1): 3}, "int32")],
        f32(0.254167),
    ),
    "simplex-point": (ops.simplex_integral, [f32(3)], f32(3)),
    "simplex-no-terms": (ops.simplex_integral, [floats(2, 0)], f32(0)),
    "gini": (ops.gini_impurity, [i32([3, 1])], f32(0.444444)),
    "gini-weighted": (partial(ops.gini_impurity, weighted=True), [i32([3, 1])], f32(2.666667)),
    "gini-extremes": (lambda n: ops.gini_impurity(n, 0, True), [f32([[0, 0], [1e9, 1]])], f32([0, 2])),
    "variance": (ops.variance_impurity, [i32(3), i32([6]), i32([14])], f32(0.666667)),
    "variance-nothing": (ops.variance_impurity, [i32([0, 1]), f32([[0], [2]]), f32([[0], [4]])], f32([0, 0])),
    "variance-offset": (ops.variance_impurity, [f32(3), f32([6001]), f32([12004003])], f32(8 / 9)),
    "variance-rounded": (ops.variance_impurity, [f32(1), f32([4097]), f32([4097**2])], f32(0)),
    "average": (ops.average_impurity, [i32([1, 2, 4]), i32([0, 1, 1])], f32(3)),
    "average-no-leaf": (ops.average_impurity, [f32([1, 2]), i32([0, 0])], f32(1e7)),
    "average-empty": (ops.average_impurity, [f32([]), i32([])], f32(1e7)),
    "average-nan-inside": (ops.average_impurity, [f32([NAN, 2]), i32([0, 1])], f32(2)),
    "phi": (
        ops.reorder_indices_by_phi,
        [i32([1, 0]), boxes((1, 1), (1, -1), (-1, 1), (-1, -1), (2, 0))],
        i32([4, 1, 3, 2, 0]),
    ),
    "phi-one-ray": (ops.reorder_indices_by_phi, [f32([2, 1]), boxes(*np.outer(range(1, 40), [3, 7]))], i32(range(39))),
    "phi-origin": (ops.reorder_indices_by_phi, [f32([1, 0]), boxes((-1, -1), (0, 0), (1, -1))], i32([2, 1, 0])),
    "phi-no-anchor": (ops.reorder_indices_by_phi, [f32([0, 0]), boxes((1, 1), (1, -1))], i32([0, 1])),
    "phi-empty": (ops.reorder_indices_by_phi, [f32([1, 0]), boxes()], i32([])),
    "repeat": (ops.repeat, [i32([7, 8, 9]), i32([2, 0, 1])], i32([7, 7, 9])),
    "repeat-narrow": (ops.repeat, [f32([7, 8]), np.uint8([200, 100])], f32([7] * 200 + [8] * 100)),
    "repeat-never": (ops.repeat, [i32([7, 8]), i32([0, 0])], i32([])),
    "repeat-empty": (ops.repeat, [f32([]), i32([])], f32([])),
    "range": (ops.ragged_range, [i32([2, 10]), i32([3, 2])], i32([2, 3, 4, 10, 11])),
    "range-narrow": (ops.ragged_range, [np.int8([-1, 5, 127]), np.int64([2, 0, 2])], i32([-1, 0, 127, 128])),
    "range-empty": (ops.ragged_range, [i32([]), i32([])], i32([])),
    **{f"sum-{m}": (partial(ops.map_reduce_sum, ops.square, method=m), [i32([1, 2, 3])], i32(14)) for m in METHODS},
    **{f"sum-one-{m}": (partial(ops.map_reduce_sum, ops.square, method=m), [f32([3])], f32(9)) for m in METHODS},
    **{
        f"sum-nested-{m}": (
            lambda a, b, m=m: ops.map_reduce_sum(lambda x: {"a": x[0], "b": x[1] > 0}, (a, b), m),
            [np.uint8([200, 200, 1]), f32([1, -1, 1])],
            {"a": i32(401), "b": i32(2)},
        )
        for m in METHODS
    },
    "edges": (ops.edge_indices, [i32([[0, 1, 1], [0, 0, 1], [1, 0, 0]])], (i32([0, 0, 1, 2]), i32([1, 2, 2, 0]))),
    "edges-weights": (ops.edge_indices, [f32([[0, -0.5], [0.1, 0]])], (i32([0, 1]), i32([1, 0]))),
    "edges-none": (ops.edge_indices, [f32([[0, 0], [0, 0]])], (i32([]), i32([]))),
    "edges-empty": (ops.edge_indices, [floats(0, 0)], (i32([]), i32([]))),
    "inverse": (ops.invert_permutation, [i32([3, 4, 0, 2, 1])], i32([2, 4, 3, 0, 1])),
    "inverse-empty": (ops.invert_permutation, [i32([[], []])], i32([[], []])),
    "flatten": (ops.flatten_outer_dims, [floats(2, 3, 4)], floats(6, 4)),
    "flatten-vector": (ops.flatten_outer_dims, [floats(4)], floats(1, 4)),
    "flatten-empty": (ops.flatten_outer_dims, [floats(2, 3, 0)], floats(6, 0)),
    "cdf-certain": (lambda c: random.from_cdf(c, 2), [i32([[0, 1, 1], [1, 1, 1], [0, 0, 0]])], i32([[1, 0, 2]] * 2)),
    "cdf-one-class": (lambda c: random.from_cdf(c, 2), [f32([1])], i32([0, 0])),
    "cdf-no-draws": (lambda c: random.from_cdf(c, 0), [f32([0.5, 1])], i32([])),
}


@pytest.mark.parametrize(("function", "inputs", "expected"), EXAMPLES.values(), ids=EXAMPLES)
def test_examples(function, inputs, expected, run):
    result = run(function, *inputs)
    assert_close(result, expected)
    assert [y.dtype for y in tree.flatten(result)] == [y.dtype for y in tree.flatten(expected)]


@pytest.mark.parametrize(
    ("function", "inputs", "error", "message"),
    [
        (histogram(4, 3), [f32([])], ValueError, "at least one value"),
        (histogram(0, 3), [f32([1])], ValueError, "num_bins=0"),
        (histogram(4, 1.5), [f32([1])], ValueError, "num_shifts=1.5"),
        (histogram(4, 3), [f32([1, NAN, 2])], errors.NonFiniteError, "span nan"),
        (histogram(4, 3), [f32([1, INF])], errors.NonFiniteError, "span inf"),
        (kth(0), [f32([1, 2])], ValueError, "k=0"),
        (kth(3, True), [f32([1, 2])], ValueError, "k=3, but expected 1 to 2"),
        (ops.matmul_chain, [floats(2, 2, 3)], errors.ShapeError, "square"),
        (ops.matmul_chain, [floats(2, 2)], errors.ShapeError, "square"),
        (ops.gini_impurity, [i32([1, -2])], ValueError, "count -2"),
        (ops.gini_impurity, [i32(1)], ValueError, "classes"),
        (lambda n: ops.gini_impurity(n, -1), [i32([1])], ValueError, "smoothing=-1"),
        (ops.variance_impurity, [i32(-1), f32([1]), f32([1])], ValueError, "count -1"),
        (ops.variance_impurity, [i32([1, 1]), f32([1, 2]), f32([1, 4])], errors.ShapeError, r"\(2,\), \(2,\)"),
        (ops.average_impurity, [f32([1, 2]), i32([1])], errors.ShapeError, "a flag a score"),
        (ops.reorder_indices_by_phi, [f32([1, 0]), floats(2, 3)], errors.ShapeError, r"\(N, 4\)"),
        (ops.reorder_indices_by_phi, [f32([1, 0]), boxes((NAN, 1))], errors.NonFiniteError, "got nan"),
        (ops.repeat, [f32([1, 2]), i32([1, -1])], ValueError, "count -1"),
        (ops.repeat, [f32([1, 2]), np.int64([1, 2**32])], ValueError, "count 4294967296"),
        (ops.repeat, [f32([1, 2]), i32(-1)], ValueError, "-1, but expected at least 0"),
        (ops.repeat, [f32([1, 2]), f32([1, 1.5])], errors.DTypeError, "integers"),
        (ops.ragged_range, [i32([1, 2]), i32([1, -3])], ValueError, "length -3"),
        (ops.ragged_range, [i32([1, 2]), i32([1])], errors.ShapeError, r"\(2,\) and \(1,\)"),
        (lambda x: ops.map_reduce_sum(abs, x, "scan"), [f32([1])], ValueError, "method='scan'"),
        *[(partial(ops.map_reduce_sum, abs, method=m), [f32([])], ValueError, "no elements") for m in METHODS],
        (lambda *xs: ops.map_reduce_sum(sum, xs), [f32([1]), f32([1, 2])], errors.ShapeError, r"lengths \[1, 2\]"),
        (ops.edge_indices, [floats(2, 3)], errors.ShapeError, "square"),
        (ops.invert_permutation, [i32([[0, 1, 2], [2, 0, 2]])], ValueError, "2 more than once"),
        (ops.invert_permutation, [i32([0, -1])], errors.OutOfRangeError, "index -1"),
        (ops.invert_permutation, [i32([0, 2])], errors.OutOfRangeError, "index 2"),
        (ops.invert_permutation, [f32([0, 1])], errors.DTypeError, "integers"),
        (ops.flatten_outer_dims, [f32(1)], ValueError, "one axis"),
        (lambda c: random.from_cdf(c, 2), [f32([0.25, 0.5, 0.25])], ValueError, "got 0.25 in a cdf"),
        (lambda c: random.from_cdf(c, 2), [f32([3, 10])], ValueError, "got 3.0 in a cdf"),
        (lambda c: random.from_cdf(c, 2), [f32([NAN, 1])], ValueError, "got nan in a cdf"),
        (lambda c: random.from_cdf(c, 2), [f32([])], ValueError, "K > 0"),
        (lambda c: random.from_cdf(c, -1), [f32([1])], ValueError, "n=-1"),
    ],
)
def test_bad_input(function, inputs, error, message, run):
    with pytest.raises(error, match=message):
        run(function, *inputs)


SIZED = {
    "histogram": (histogram(4, 3), (None,), (4,)),
    "kth": (kth(2, True), (None,), (None, 1)),
    "chain": (ops.matmul_chain, (2, 2), (2, 2)),
    "simplex": (ops.simplex_integral, (None,), ()),
    "gini": (lambda x: ops.gini_impurity(abs(x)), (None,), (None,)),
    "variance": (lambda x: ops.variance_impurity(abs(x[:, 0]) + 1, x, x * x), (None,), (None,)),
    "average": (lambda x: ops.average_impurity(x, x > 0), (None,), ()),
    "phi": (partial(ops.reorder_indices_by_phi, [1, 2]), (4,), (None,)),
    "repeat": (lambda x: ops.repeat(x, ops.argmax(x, 1), 0), (3,), (None, 3)),
    "range": (lambda x: ops.ragged_range(x[:, 0], ops.argmax(x, 1)), (3,), (None,)),
    "sum": (partial(ops.map_reduce_sum, ops.tanh), (None,), (None,)),
    "edges": (lambda x: ops.edge_indices(x @ ops.transpose(x) > 0)[1], (3,), (None,)),
    "inverse": (lambda x: ops.invert_permutation(ops.argsort(x)), (None,), (None, None)),
    "flatten": (ops.flatten_outer_dims, (3, 4), (None, 4)),
    "cdf": (lambda x: random.from_cdf(ops.cumsum(ops.softmax(x), -1), 3, seed=1), (None,), (3, None)),
}


@pytest.mark.parametrize(("function", "shape", "expected"), SIZED.values(), ids=SIZED)
def test_unknown_sizes_need_no_new_code(function, shape, expected, compiled):
    x = lamella.Input(shape)
    model = lamella.Model(x, function(x))
    assert model.output.shape == expected
    fast, counts = lamella.jit(model), []
    for rows in 4, 6, 9, 33:
        data = floats(rows, *[size or rows + 1 for size in shape])
        assert_close(fast(data), function(ops.array(data)), 1e-4)
        counts.append(len(compiled()))
    assert counts[1] == counts[-1]


@pytest.mark.parametrize(
    "function",
    [
        histogram(3, 2),
        kth(1),
        kth(2, True),
        ops.gini_impurity,
        lambda x: ops.average_impurity(x, x > 0),
        lambda x: ops.variance_impurity(9, x, x * x),
        lambda x: ops.array(x.shape) * ops.size(x) * ops.ndim(x),
    ],
)
def test_no_gradient(function, run):
    gradient = lamella.grad(lambda x: ops.sum(x) + ops.sum(function(x) ** 2))
    assert_same(run(gradient, f32([1, 2, 4])), f32([1, 1, 1]))


@pytest.mark.parametrize(("bins", "shifts"), [(8, 1), (8, 2), (16, 5), (4, 9)])
def test_a_value_on_an_edge_is_in_the_bin_above(bins, shifts, run):
    x = np.r_[np.arange(65), np.random.default_rng(0).integers(0, 65, 200)] - 20
    assert_close(run(histogram(bins, shifts), x), shifted_histogram(x, bins, shifts), 1e-7)


def test_high_powers_and_zero_coefficients_have_their_weights(run):
    weights = run(lamella.grad(ops.simplex_integral), np.zeros((201, 121))).numpy()
    for a, b in (0, 0), (200, 0), (3, 120), (200, 120):
        assert weights[a, b] / Fraction(factorial(a) * factorial(b), factorial(a + b + 2)) == pytest.approx(1, 1e-10)
    big = run(ops.simplex_integral, polynomial((81, 81), {(80, 80): 1e38}))  # the weight alone is below float32
    assert float(big) / (1e38 * Fraction(factorial(80) ** 2, factorial(162))) == pytest.approx(1, 1e-6)


def test_close_angles_are_told_apart(run):
    near = boxes(*[(1000, -y) for y in (0.25, 0.0625, 0.125)])  # their cosines are equal in float32
    assert_close(run(ops.reorder_indices_by_phi, f32([1, 0]), near), clockwise([1, 0], near))


def test_a_long_fold_does_not_drift():
    assert_close(lamella.jit(partial(ops.map_reduce_sum, abs))(np.full(10**6, 0.1, "float32")), 1e5, 1e-6)


def test_a_streaming_accumulator(run):
    def moments(x):
        def summary(item):
            return {"count": 1.0, "total": item, "peak": item}

        def merge(a, item):
            b = summary(item)
            return {k: (ops.maximum if k == "peak" else ops.add)(a[k], b[k]) for k in a}

        result = ops.foldl(merge, x[1:], summary(x[0]))
        return result["total"] / result["count"], result["peak"]

    x = floats(7, 3)
    assert_close(run(moments, x), (x.mean(0), x.max(0)))


def test_a_draw_counts_the_entries_below_it(monkeypatch, run):
    def draws(cdf, u):
        monkeypatch.setattr(sampling, "uniform", lambda *_, **__: ops.array(1 - u))
        return run(lambda cdf: random.from_cdf(cdf, len(u)), cdf)

    assert_same(draws(f32([0.25, 0.75, 1]), np.array([0.1, 0.25, 0.5, 0.9])), i32([0, 0, 1, 2]))
    rng = np.random.default_rng(0)
    for classes in 2, 7, 16, 17:
        cdf, u = np.sort(rng.integers(0, 9, (2, 3, classes))) / 8, rng.integers(1, 17, (50, 2, 3)) / 16
        assert_close(draws(cdf, u), np.minimum((cdf < u[..., None]).sum(-1), classes - 1))


def test_draws_have_their_chances_and_follow_the_seed():
    chances = np.array([[0.2, 0, 0.5, 0.3], [0, 0.9, 0.1, 0]])
    draw = partial(random.from_cdf, n=20000, seed=3)
    classes = draw(chances.cumsum(1)).numpy()
    assert_close(np.eye(4)[classes].mean(0), chances, 0.01)
    assert_same(lamella.jit(draw)(chances.cumsum(1)), classes)
    fresh = lamella.jit(partial(random.from_cdf, n=50))
    assert (fresh(chances.cumsum(1)).numpy() != fresh(chances.cumsum(1)).numpy()).any()


def test_shapes(run):
    x = floats(3, 4)
    assert (ops.shape(x), ops.ndim(x), ops.size(x)) == ((3, 4), 2, 12)
    assert_close(run(lambda x: (*ops.shape(x), ops.ndim(x), ops.size(x)), x, batched=1), (3, 4, 2, 12))
    lamella.check_gradients(ops.shape, [x])


def test_shapes_in_a_layer_and_in_a_rule(run):
    class Noise(lamella.Layer):
        def call(self, x):
            return random.uniform(ops.shape(x))

    x = lamella.Input((3,))
    model = lamella.Model(x, Noise()(x))
    assert (x.shape, ops.ndim(x), model.output.shape) == ((None, 3), 2, (None, 3))
    assert model.predict(floats(5, 3), verbose=0).shape == (5, 3)

    @lamella.custom_gradient
    def counted(x):
        return x, lambda upstream: ops.ones(ops.shape(x)) * ops.size(upstream) + ops.ndim(x)

    assert_close(run(lamella.grad(lambda x: ops.sum(counted(x))), floats(5, 3), batched=1), np.full((5, 3), 17))
