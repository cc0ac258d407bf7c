import numpy as np
import pytest
from scipy import stats

import lamella
from lamella import ops, random
from lamella.core import primitives
from tests.helpers import assert_close, assert_same


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([0] * 4, 0x9D1C5EC6),
        ([0xFFFFFFFF] * 4, 0xFD36D048),
        ([0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3], 0xBA3E4725),
    ],
)
def test_threefry_gives_the_published_answers(words, expected, run):
    assert run(lambda w: primitives.THREEFRY(*w), np.array(words, "uint32")).item() == expected


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("draw", "law"),
    [(random.uniform, "uniform"), (random.normal, "norm"), (random.truncated_normal, stats.truncnorm(-2, 2).cdf)],
)
def test_distributions(draw, law, dtype, run):
    values = run(lambda: draw((200, 100), dtype=dtype)).numpy()
    assert values.dtype == dtype
    assert stats.kstest(values.ravel(), law).pvalue > 0.001
    assert abs(np.corrcoef(values[1:].ravel(), values[:-1].ravel())[0, 1]) < 0.03


def test_randint_covers_its_range(run):
    values, counts = np.unique(run(lambda: random.randint((6000,), -2, 4)), return_counts=True)
    assert list(values) == [-2, -1, 0, 1, 2, 3]
    assert stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-13)])
def test_truncated_normal_inverts_its_distribution(dtype, tolerance):
    expected = stats.truncnorm(-2, 2, 1, 3).ppf(random.uniform((5000,), dtype=dtype, seed=1).numpy().astype("float64"))
    assert_close(random.truncated_normal((5000,), 1, 3, dtype, seed=1), expected, tolerance)


def test_categorical_follows_each_rows_chances(run):
    logits = np.float32([[0, np.log(3), -np.inf], [-np.inf, 1e6, 1e6]])
    draws = run(lambda x: random.categorical(x, 4000), logits, batched=1).numpy()
    assert (draws.shape, draws.dtype) == ((2, 4000), "int32")
    assert_close(np.eye(3)[draws].mean(1), np.array([[0.25, 0.75, 0], [0, 0.5, 0.5]]), 0.02)
    assert 2 not in draws[0]
    with pytest.raises(lamella.errors.NonFiniteError, match="greatest logit is nan"):
        run(lambda x: random.categorical(x, 1), logits * np.nan)


def test_shuffle_gives_every_order_equally_often(run):
    x = np.arange(6).reshape(2, 3)
    draws = run(lambda x: ops.scan(lambda c, _: (c, random.shuffle(x, -1)), 0, length=300)[1], x).numpy()
    orders, counts = np.unique(draws[:, 0], axis=0, return_counts=True)
    assert (np.sort(orders) == x[0]).all() and (draws[:, 1] == draws[:, 0] + 3).all()
    assert len(counts) == 6 and stats.chisquare(counts).pvalue > 0.001
    assert_same(run(lambda x: random.shuffle(x, seed=3), x.T, batched=1), random.shuffle(x.T, seed=3))


@pytest.mark.parametrize("threads", ["1", "3"])
def test_compiled_draws_what_eager_draws(threads, monkeypatch):
    monkeypatch.setenv("LAMELLA_THREADS", threads)

    def draws(compile):
        seed = random.SeedGenerator(7)
        function = compile(lambda x: (random.uniform(x.shape, seed=seed), random.normal(x.shape, seed=seed)))
        return [function(np.zeros((rows, 300))) for rows in (90, 90, 5)]

    eager, fast = draws(lambda f: f), draws(lambda f: lamella.jit(f, batched=1))
    assert_same([pair[0] for pair in fast], [pair[0] for pair in eager])
    assert_close(fast, eager)
    assert not np.array_equal(eager[0][0], eager[1][0])


def test_each_step_of_a_loop_draws_afresh_and_its_gradient_replays_it(run):
    def total(x):
        draws = ops.scan(lambda c, _: (c, x * random.uniform(())), 0, length=5)[1]
        return ops.sum(draws), draws

    gradient, draws = run(lamella.grad(total, has_aux=True), 1.0)
    assert len(set(draws.numpy())) == 5
    assert_close(gradient, draws.numpy().sum())


def test_seeds():
    assert_same(random.uniform((3,), seed=1), random.uniform((3,), seed=1))
    lamella.utils.set_random_seed(5)
    first, second = random.uniform((3,)), random.uniform((3,))
    lamella.utils.set_random_seed(5)
    assert_same(random.uniform((3,)), first)
    assert not np.array_equal(first, second)
