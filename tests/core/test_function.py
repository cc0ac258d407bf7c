"""Compiled means the same as eager: state, staleness, sizes and the fall back."""

import collections
import dataclasses
import logging
import random
import sys
import types

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import lamella
from lamella import Variable, errors, jit, ops
from lamella.core.compiler.watch import Watch
from tests.helpers import assert_close, assert_same, floats

FACTOR = 1.0
ONE, TWO = np.float32([1, 2])


def test_variables_are_read_and_assigned(run):
    a, b = Variable([[1.0, 2.0], [3.0, 4.0]]), Variable(np.zeros((2, 2)))

    def step():
        before = a.value
        a.assign(a.T + b)
        b.assign(before)
        return a + before

    held = a.value
    assert_close(run(step), np.array([[2, 5], [5, 8]]))
    assert_close(run(step), np.array([[3, 7], [8, 12]]))
    assert_close([a, b, held], [np.array(x) for x in ([[2, 4], [6, 8]], [[1, 3], [2, 4]], [[1, 2], [3, 4]])])


def test_a_failed_check_assigns_nothing():
    count, table = Variable(0), ops.arange(3.0)
    lookup = jit(lambda index: (count.assign_add(1), ops.take(table, index))[1])
    with pytest.raises(errors.OutOfRangeError, match="index 3"):
        lookup(np.int32([0, 3]))
    assert int(count) == 0
    assert_close(lookup(np.int32([0, -1])), np.array([0, 2]))
    assert int(count) == 1


def test_a_loop_may_assign_and_check(run):
    total = Variable(0.0)

    def add_up(indices):
        return ops.scan(lambda _, i: (None, total.assign_add(ops.take([1.0, 10.0], i)).value), None, indices)[1]

    assert_close(run(add_up, np.int32([0, 1, 1])), np.array([1, 11, 21]))
    with pytest.raises(errors.OutOfRangeError):
        run(add_up, np.int32([2, 0]))
    assert float(total) == 21


def test_python_state_is_never_stale(monkeypatch):
    offset, settings, scales, table = 0.0, types.SimpleNamespace(power=1), [1.0], np.zeros(1)
    fast = jit(lambda x: (x * FACTOR * scales[0] + offset + table) ** settings.power)
    results = [fast(TWO).item()]
    monkeypatch.setitem(globals(), "FACTOR", 2.0)
    results.append(fast(TWO).item())
    offset = 1.0
    results.append(fast(TWO).item())
    scales[0] = 2.0
    results.append(fast(TWO).item())
    table[0] = 1
    results.append(fast(TWO).item())
    settings.power = 2
    assert [*results, fast(TWO).item()] == [2, 4, 5, 9, 10, 100]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (2 if x.shape[0] == 4 else 3),
        lambda x: x * (2 if x.shape[0] > 4 else 3),
        lambda x: x + np.arange(len(x))[:, None],
        lambda x: x / x.shape[0] ** 0.5,
        lambda x: x + np.ones(x.shape),
        lambda x: ops.stack(list(x)),
        lambda x: x[:5],
        lambda x: x * (2 if x.shape[0] == np.int64(4) else 3),
        lambda x: x * {4: 2.0}.get(x.shape[0], 3.0),
        lambda x: x[(x.shape[0] - 4) // 2],
        lambda x: ops.sum(ops.exp(ops.arange(x.shape[0] - 5, dtype="float32"))),
        lambda x: ops.cast(abs(x) * 40, "uint8") * x.shape[0],
        lambda x: x[3:],
        lambda x: ops.reshape(x, (-1, 4)),
        lambda x: ops.reshape(x, (x.shape[0], -1)) / ops.shape(x)[0],
    ],
)
def test_any_use_of_a_size_means_what_it_does_eagerly(function):
    fast = jit(function, batched=1)
    for rows in 6, 4, 2, 8:
        assert_close(fast(floats(rows, 2)), function(ops.array(floats(rows, 2))))


def branches(x):
    return x * 2 if ops.sum(x) > 0 else x * 3


def draws_from_numpy(x):
    return x + np.random.rand()


def draws_from_python(x):
    return x + random.random()


@pytest.mark.parametrize("function", [branches, draws_from_numpy, draws_from_python])
def test_what_cannot_be_traced_runs_eagerly_with_one_warning(function):
    fast = jit(function)
    with pytest.warns(errors.EagerWarning, match=f"test_function.py:{function.__code__.co_firstlineno + 1}") as caught:
        results = [fast(x).item() for x in (ONE, -ONE, -ONE)]
    assert len(caught) == 1
    assert results == [2, -3, -3] if function is branches else results[1] != results[2]


def test_a_generator_of_its_own_is_not_frozen():
    generator = np.random.default_rng(0)
    fast = jit(lambda x: x + generator.random())
    with pytest.warns(errors.EagerWarning, match="each time"):
        assert fast(ONE).item() != fast(ONE).item()


def test_lamella_eager_skips_the_compiler(monkeypatch, compiled):
    monkeypatch.setenv("LAMELLA_EAGER", "1")
    assert jit(branches)(ONE).item() == 2
    assert not compiled()


def test_structures_and_plain_arguments():
    fast = jit(lambda parts, mode, scale=1.0: {"y": getattr(ops, mode)(*parts["pair"]) * scale, "none": None})
    pair = floats(4, 3).T, floats(4)
    assert_same(fast({"pair": pair}, "add"), pair[0] + pair[1])
    assert_same(fast({"pair": pair}, "subtract", scale=2.0), (pair[0] - pair[1]) * 2)


def test_a_traced_tensor_cannot_be_used_later():
    kept = []
    jit(lambda x: kept.append(x))(ONE)
    with pytest.raises(Exception, match="kept after its trace"):
        kept[0] + 1


def test_caches_are_bounded():
    function = lamella.core.compiler.function.Function(lambda x, n: x + n % 2)
    assert [function.steps(1, ONE, n).item() for n in range(40)] == [1, 2] * 20
    assert len(function._programs) == lamella.core.compiler.function.MAX_PROGRAMS


def test_a_size_that_turns_negative_is_an_error():
    fill = jit(lambda x: ops.concatenate([x, ops.zeros((8 - x.shape[0], 64))]), batched=1)
    assert fill(floats(4, 64)).shape == (8, 64)
    with pytest.raises(ValueError, match="no negative size"):
        fill(floats(12, 64))


@dataclasses.dataclass(slots=True)
class Settings:
    factor: float = 1.0


def scaled(x, settings):
    return x * settings.factor


@pytest.mark.parametrize("way", ["argument", "helper", "default", "getattr"])
def test_an_object_is_watched_however_it_is_reached(way):
    settings = Settings()
    functions = {
        "argument": scaled,
        "helper": lambda x: scaled(x, settings),
        "default": lambda x, s=settings: x * s.factor,
        "getattr": lambda x: x * getattr(settings, "factor", 0),
    }
    fast, args = jit(functions[way]), (TWO, settings) if way == "argument" else (TWO,)
    assert fast(*args).item() == 2
    settings.factor = 5.0
    assert fast(*args).item() == 10


def test_python_floats_are_exact():
    assert jit(lambda x, a: x * a)(np.float64([1]), 0.1).item() == 0.1


def test_logits_cross_the_boundary():
    loss, z = lamella.losses.sparse_categorical_crossentropy, np.float32([[100, -100]])
    assert loss([1], jit(ops.softmax)(z)).item() == jit(loss)([1], ops.softmax(z)).item() == 200


def test_long_sums_do_not_drift(run):
    x = np.full((3_000_000, 4), 0.1, "float32")
    assert_close(run(lambda x: (ops.mean(x[:, :3]), ops.mean(x, 0)[0], ops.mean(x)), x, batched=1), [0.1] * 3, 1e-6)


def test_asking_for_a_device_that_is_not_there(monkeypatch):
    with pytest.raises(ValueError, match="Unknown device 'tpu'"):
        lamella.device("tpu")
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match="CuPy cannot reach one"):
        lamella.core.device.array_module.__wrapped__("gpu")


def test_libraries_are_not_walked_into():
    log, table = logging.getLogger(__name__), pd.DataFrame({"w": [2.0]})

    def function(x):
        log.debug("tracing")
        return x * table["w"].to_numpy() * float(stats.norm.cdf(0))

    assert jit(function)(TWO).item() == 2
    assert len(Watch(function)._silent) < 20


def test_defaults_that_are_shadowed_and_other_containers_are_watched():
    class Config:
        factor = 1.0

        def __getitem__(self, key):
            return self.entries[key]

    config, queue = Config(), collections.deque([1.0])
    config.entries = {"k": 1.0}
    fast = jit(lambda x: x * config.factor * config["k"] * queue[0])
    results = [fast(ONE).item()]
    config.factor = 2.0
    results.append(fast(ONE).item())
    config.entries["k"] = 3.0
    results.append(fast(ONE).item())
    queue[0] = 5.0
    assert [*results, fast(ONE).item()] == [1, 2, 6, 30]
