"""16-bit floats in the engine, against NumPy's and ml_dtypes's own."""

import numpy as np
import pytest

import lamella
from lamella import ops, tree
from lamella.core.compiler import hot
from tests.core.op_table import CASES
from tests.helpers import assert_close, floats

pytest.importorskip("ml_dtypes")
each_half = pytest.mark.parametrize("half", ["float16", "bfloat16"])
FLOAT_CASES = {name: case for name, case in CASES.items() if case.kind == "float"}


@each_half
def test_compiled_casts_are_exact_for_every_value_and_tie(half):
    every = np.arange(1 << 16, dtype="uint16").view(half)
    with np.errstate(all="ignore"):
        exact = every.astype("float32")
        ties = ((exact[1:].astype("float64") + exact[:-1]) / 2).astype("float32")
        anything = np.random.default_rng(0).integers(1 << 32, size=1 << 16, dtype="uint32").view("float32")
        edges = np.float32([65519.996, 65520, 3.4e38])
        singles = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), anything, edges])
        expected = exact, singles.astype(half)
    found = lamella.jit(lambda a, b: (ops.cast(a, "float32"), ops.cast(b, half)))(every, singles)
    for ours, theirs in zip(map(np.asarray, found), expected, strict=True):
        numbers = theirs == theirs
        np.testing.assert_array_equal(ours == ours, numbers)
        assert ours[numbers].tobytes() == theirs[numbers].tobytes()


@each_half
def test_each_result_is_rounded_and_sums_are_not(half, run):
    x, ones = floats(5, 9).astype(half), np.ones((2, 4096), half)
    np.testing.assert_array_equal(np.asarray(run(lambda x: (x + 7) * x - 0.5, x)), (x + 7) * x - x.dtype.type(0.5))
    sums = run(lambda x: [ops.sum(x, 1), (x @ x.T)[0]], ones)  # one by one, 16 bits would stop at 2048 or 256
    assert [(y.dtype, *y.numpy().tolist()) for y in sums] == [(half, 4096, 4096)] * 2


def test_formulas_with_large_terms_do_not_overflow(run):
    x = np.tile(np.float16([300, 302]), 40_000)
    found = run(lambda x: [ops.mean(x), ops.var(x), ops.norm(x[:2]), ops.logsumexp(0 * x), ops.softmax(0 * x)[0]], x)
    assert {y.dtype for y in found} == {"float16"}
    np.testing.assert_allclose(np.float32(found), [301, 1, np.hypot(300, 302), np.log(8e4), 1 / 8e4], 2e-3)


def test_windows_cubes_and_positions_are_taken_in_float32(run):
    assert_close(run(lambda x: ops.average_pool(x, 2), np.full((1, 2, 1), 6e4, "float16")), np.full((1, 1, 1), 6e4))
    assert_close(run(lamella.grad(lambda x: ops.sum(ops.gelu(x))), np.float16([300, -300])), np.array([1, 0]))
    assert_close(run(lambda x: ops.sum(ops.one_hot(x, 3000)), np.float16([2048])), 1)
    image, identity = floats(1, 3000, 1), np.float16([1, 0, 0, 0, 1, 0, 0, 0])
    assert_close(run(ops.image.affine_transform, image, identity), image)


def test_attention_takes_a_bias_beyond_float16(run):
    x, bias = floats(1, 2, 1, 4).astype("float16"), np.float32([[0, -1e9], [-1e9, -1e9]])
    found = run(lambda x, bias: ops.dot_product_attention(x, x, x, bias), x, bias)
    assert_close(found[0], np.stack([x[0, 0], x[0].mean(0)]), 1e-3)


@each_half
def test_eager_calls_that_compile_keep_their_type_and_values(half, monkeypatch):
    x, kernel = ops.array(floats(2, 4, 4, 3), half), ops.array(floats(3, 3, 3, 2), half)
    expected = ops.silu(x), ops.var(x), ops.conv(x, kernel)
    monkeypatch.setattr(hot, "COMPILING_WORK", 0)
    found = ops.silu(x), ops.var(x), ops.conv(x, kernel)
    assert {y.dtype for y in found} == {half}
    assert_close(found, expected, 1e-2)


def test_promotion():
    pairs = [("float16", "bfloat16"), ("bfloat16", "float64"), ("bfloat16", "int64"), ("bfloat16", "complex64")]
    found = [(ops.ones(1, a) + ops.ones(1, b)).dtype for a, b in pairs]
    assert found == ["float32", "float64", "bfloat16", "complex64"]


@each_half
def test_random_draws(half):
    uniform, normal = (draw((20_000,), dtype=half) for draw in (lamella.random.uniform, lamella.random.normal))
    assert uniform.dtype == normal.dtype == half
    assert 0.99 < float(ops.max(uniform)) < 1
    assert_close([ops.mean(uniform), ops.mean(normal), ops.std(normal)], [0.5, 0, 1], 0.02)


@pytest.mark.parametrize("case", FLOAT_CASES.values(), ids=FLOAT_CASES)
def test_every_op_takes_float16(case):
    inputs = case.sample("float16")
    assert_close(case.op(*inputs), case.op(*(x.astype("float32") for x in inputs)), 2e-2)


@pytest.mark.slow
@each_half
@pytest.mark.parametrize("case", FLOAT_CASES.values(), ids=FLOAT_CASES)
def test_every_op_compiles_with_its_gradient(case, half):
    inputs = case.sample(half)
    both = lamella.value_and_grad(
        lambda *xs: sum(ops.sum(ops.tanh(ops.cast(y, "float32"))) for y in tree.flatten(case.op(*xs))),
        range(len(inputs)),
    )
    assert_close(lamella.jit(both, batched=1)(*inputs), both(*inputs), 2e-2)
