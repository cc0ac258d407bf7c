"""Ops beside Keras's: signatures, values, types and gradients, and what differs on purpose."""

import importlib
import inspect

import numpy as np
import pytest

import lamella
from lamella import errors, ops, tree
from tests.helpers import assert_close, assert_same, floats

X, Y, CUBE = floats(3, 4), floats(3, 4, seed=1), floats(2, 3, 4)
WHOLE, CHANCES = np.int32(X * 3), np.float32(0.5 + 0.45 * np.tanh(X))
QUERY, KEY, VALUE = floats(2, 3, 4, 2), floats(2, 5, 2, 2, seed=1), floats(2, 5, 2, 2, seed=2)
LABELS = np.int32([3, 0, 1])


def row(name, *args, **options):
    return name, args, options


ROWS = [
    *(row(name, X) for name in ["tan", "arctan", "gelu", "selu", "softplus", "log_softmax", "hard_sigmoid", "tril"]),
    *(row(name, CHANCES) for name in ["arccos", "arcsin", "rsqrt"]),
    *(row(name, WHOLE) for name in ["sqrt", "ceil", "mean", "std", "cumsum", "argmax", "argsort", "norm", "triu"]),
    *(row(name, WHOLE, Y) for name in ["add", "divide", "maximum", "less", "divide_no_nan", "outer"]),
    row("bitwise_xor", x=WHOLE, y=WHOLE[::-1]),
    row("max", X, 0, initial=0.3),
    row("min", X[:0], 0, True, initial=2),
    row("prod", WHOLE, 1, dtype="float32"),
    row("one_hot", LABELS, 4, 0, sparse=False),
    row("einsum", "...ij,kj", CUBE, WHOLE),
    row("einsum", "ij,kj,ik->k", X, Y, X[:, :3]),
    row("einsum", "ij,kj", np.int8(WHOLE * 9), np.int8(WHOLE * 9)),
    row("matmul", np.int8(WHOLE * 9), np.int8(WHOLE.T * 9)),
    row("tril", X > 0, 1),
    row("repeat", X, np.int32([2, 0, 1]), 0),
    row("linspace", 0, 1, 7),
    row("linspace", -3, 7, 4, dtype="int32"),
    row("linspace", X[0], Y[0], 3, False, True, axis=-1),
    row("linspace", 2, 5, 1),
    row("meshgrid", X[0], LABELS),
    row("meshgrid", X[0], Y[:, 0], indexing="ij"),
    row("top_k", X, 2),
    row("top_k", WHOLE // 3, 4),
    row("roll", X, 5),
    row("roll", X, -1, (0, 1)),
    *(row("norm", X, order, 1, True) for order in [0, 1, 3, -1, np.inf, -np.inf]),
    *(row("norm", CUBE, order, (2, 0)) for order in ["fro", 1, -1, np.inf, -np.inf]),
    row("normalize", X, 0, 1),
    row("normalize", X, epsilon=1.5),
    row("pad", X, ((0, 5), (2, 1)), "reflect"),
    row("pad", X[:1], ((2, 1), (9, 0)), "symmetric"),
    row("pad", X[:1], ((2, 1), (0, 0)), "reflect"),
    row("where", WHOLE),
    row("slice", X, np.int32([1, 2]), (2, 1)),
    row("slice_update", X, np.int32([1, 2]), Y[:2, :1]),
    row("scatter_update", X, np.int32([[2, -1], [0, 1]]), Y[0, :2]),
    row("scatter_update", X, np.int32([[2], [2]]), Y[:2], "add"),
    row("scatter_update", X > 0, np.int32([[2], [0]]), Y[:2] > 0),
    row("segment_sum", X, np.int32([2, -1, 2]), 4),
    row("dot_product_attention", QUERY, KEY, VALUE, is_causal=True),
    row("dot_product_attention", QUERY, KEY, VALUE, floats(2, 4, 3, 5), floats(2, 1, 3, 5) > -0.5, 0.3),
    row("binary_crossentropy", CHANCES[::-1], CHANCES),
    row("binary_crossentropy", CHANCES, X, True),
    row("categorical_crossentropy", np.eye(3, 4, dtype="float32"), CHANCES),
    row("categorical_crossentropy", CHANCES, X, True, 0),
    row("sparse_categorical_crossentropy", LABELS[:, None], CHANCES),
    row("sparse_categorical_crossentropy", LABELS, X, True),
]


@pytest.mark.parametrize(("name", "args", "options"), ROWS, ids=[f"{r[0]}-{i}" for i, r in enumerate(ROWS)])
def test_matches_keras(name, args, options, keras):
    jax = pytest.importorskip("jax")
    inputs = {i: x for i, x in enumerate(args) if getattr(x, "dtype", None) == "float32"}

    def apply(module, xs):
        given = dict(zip(inputs, xs, strict=True))
        return tree.flatten(getattr(module, name)(*(given.get(i, x) for i, x in enumerate(args)), **options))

    def total(module):
        return lambda xs: sum(module.sum(module.cast(y, "float32") * floats(*y.shape)) for y in apply(module, xs))

    xs = list(inputs.values())
    both = lambda xs: (apply(keras.ops, xs), jax.grad(total(keras.ops))(xs))  # noqa: E731
    expected, gradients = jax.jit(both)(xs) if xs else (apply(keras.ops, xs), [])
    actual = apply(ops, xs)
    assert_close(actual, expected)
    assert [y.dtype for y in actual] == [str(y.dtype) for y in expected]
    if xs:
        assert_close(lamella.grad(total(ops))(list(map(ops.array, xs))), gradients, 1e-4)
        wired = apply(ops, [lamella.Input(batch_shape=x.shape) for x in xs])
        assert [(y.shape, y.dtype) for y in wired] == [(y.shape, y.dtype) for y in actual]


@pytest.mark.parametrize("path", ["ops", "ops.nn", "ops.linalg", "random"])
def test_signatures_begin_with_those_of_keras(path, keras):
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values() if p.kind != p.VAR_KEYWORD]

    ours, theirs = (importlib.import_module(f"{package}.{path}") for package in ("lamella", "keras"))
    for name in set(ours.__all__) - {"custom_gradient"}:
        if inspect.isfunction(original := getattr(theirs, name, None)):
            assert parameters(getattr(ours, name))[: len(parameters(original))] == parameters(original), name


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: ops.linspace(-3, 7, 11, dtype="int32"), np.arange(-3, 8)),
        (lambda x: lamella.grad(ops.norm)(x * 0), X * 0),
        (lambda x: ops.dot_product_attention(*[x[:, :, None, None]] * 3, mask=False), np.zeros((3, 4, 1, 1))),
        (lambda x: ops.scatter_update(x, ops.isnan(x[:, :1]) + 1, x), X[[0, 2, 2]]),
        (lambda x: ops.scatter_update(x, np.zeros((0, 1), "int32"), x[:0]), X),
        (lambda x: ops.sparse_categorical_crossentropy([0] * 4, x * 0, True, 0), np.log([3] * 4)),
        (lambda x: ops.categorical_crossentropy(x[0, :2] * 0 + [1, 0], [0, -np.inf], True), 0),
    ],
)
def test_edges(function, expected, run):
    assert_close(run(function, X, batched=1), expected)


def test_segment_sum_counts_its_segments():
    assert_close(ops.segment_sum([1, 2, 4], [2, 0, 2]), np.array([2, 0, 5]))


def test_the_identity_initializer(keras):
    assert_same(lamella.initializers.Identity(2)((2, 3)), keras.initializers.Identity(2)((2, 3)))
    assert_same(lamella.initializers.get("identity")((2, 2)), np.eye(2, dtype="float32"))
    with pytest.raises(ValueError, match="two axes"):
        lamella.initializers.Identity()((2, 2, 2))


def test_sizes_may_vary():
    def formula(x):
        heads = ops.reshape(ops.pad(ops.roll(x, 1, 1), [(0, 0), (1, 2), (0, 0)], "reflect"), (x.shape[0], -1, 2, 2))
        y = ops.repeat(ops.dot_product_attention(heads, heads, heads, is_causal=True), 2, 1)
        return ops.top_k(ops.tril(ops.einsum("bthd,bshd->bts", y, y)) * ops.linspace(1, 2, y.shape[1]), 2)[0]

    x = lamella.Input((None, 4))
    model = lamella.Model(x, lamella.layers.Activation(formula)(x))
    assert model.output.shape == (None, None, 2)
    for data in CUBE, floats(3, 6, 4), floats(1, 1, 4):
        assert_close(model.predict(data, verbose=0), formula(ops.array(data)), 1e-4)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: ops.einsum("ij,jk", x, x), errors.ShapeError, r"einsum got an operand of shape \(3, 4\)"),
        (lambda x: ops.einsum("ijk", x), errors.ShapeError, "a letter for each axis"),
        (lambda x: ops.einsum("ij->ii", x), ValueError, "output once"),
        (lambda x: ops.einsum("ij,jk", x), ValueError, "each of 1 operands"),
        (lambda x: ops.einsum("i..j", x), ValueError, "letters and"),
        (lambda x: ops.tril(x[0]), errors.ShapeError, "two axes"),
        (lambda x: ops.repeat(x, [1, 2], 1), ValueError, "one count or 4"),
        (lambda x: ops.top_k(x, 5), ValueError, "k=5"),
        (lambda x: ops.norm(x, "nuc"), ValueError, "ord='nuc'"),
        (lambda x: ops.pad(x, 1, "reflect", 2), ValueError, "constant_values=2"),
        (lambda x: ops.where(x > 0, x), errors.ArgumentError, "both or neither"),
        (lambda x: ops.one_hot(x, 3, sparse=True), ValueError, "sparse=True"),
        (lambda x: ops.slice(x, (0, ops.argmax(x) * 0 + 3), (1, 2)), errors.OutOfRangeError, "slice got the start 3"),
        (lambda x: ops.slice_update(x, (0, 1), x), errors.OutOfRangeError, "slice_update got the start 1"),
        (lambda x: ops.scatter_update(x, [[0, 4]], [1]), errors.OutOfRangeError, "scatter_update got the index 4"),
        (lambda x: ops.scatter_update(x, [[0]], x[:1], "max"), ValueError, "reduction='max'"),
        (lambda x: ops.segment_sum(x, [0, 1, 2], 2), errors.OutOfRangeError, "got the id 2"),
        (lambda x: ops.dot_product_attention(x, x, x), errors.ShapeError, r"expected \(B, T, N, H\)"),
        (lambda x: ops.binary_crossentropy(x, x), errors.OutOfRangeError, "from 0 to 1"),
        (lambda x: ops.categorical_crossentropy(x[:1], x), errors.ShapeError, "target of shape"),
        (lambda x: ops.sparse_categorical_crossentropy([0, 1, 4], x), errors.OutOfRangeError, "label 4"),
    ],
)
def test_bad_input(function, error, message, run):
    with pytest.raises(error, match=message):
        run(function, X, batched=1)
