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
@pytest.mark.parametrize(("draw", "law"), [(random.uniform, "uniform"), (random.normal, "norm")])
def test_distributions(draw, law, dtype, run):
    values = run(lambda: draw((200, 100), dtype=dtype)).numpy()
    assert values.dtype == dtype
    assert stats.kstest(values.ravel(), law).pvalue > 0.001
    assert abs(np.corrcoef(values[1:].ravel(), values[:-1].ravel())[0, 1]) < 0.03


def test_randint_covers_its_range(run):
    values, counts = np.unique(run(lambda: random.randint((6000,), -2, 4)), return_counts=True)
    assert list(values) == [-2, -1, 0, 1, 2, 3]
    assert stats.chisquare(counts).pvalue > 0.001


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
