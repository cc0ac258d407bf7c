"""Convolutions with fewer multiplications, against plain ones in float64."""

import random

import numpy as np
import pytest

import lamella
from lamella import ops
from lamella.core.compiler import stages
from lamella.core.compiler.cpu import winograd
from lamella.core.compiler.cpu.winograd import Winograd
from tests.helpers import assert_close, floats

pytestmark = pytest.mark.cpu

CASES = {  # the input, the kernel, the padding, and the threads
    "even": ((9, 8, 12, 32), (3, 3, 32, 32), "same", 1),
    "odd": ((5, 13, 11, 36), (3, 3, 36, 45), "valid", 2),
    "several bands": ((2, 41, 70, 32), (3, 3, 32, 32), "same", 2),
    "one row": ((1, 33, 40, 48), (3, 3, 48, 40), "same", 3),
    "large weights": ((6, 9, 8, 96), (3, 3, 96, 100), "same", 2),
    "groups": ((4, 17, 12, 96), (3, 3, 48, 96), "valid", 2),
    "windows of 2": ((4, 16, 17, 80), (2, 2, 80, 80), "valid", 1),
    "one axis": ((4, 101, 128), (3, 128, 128), "valid", 2),
    "windows of 5": ((4, 17, 14, 32), (5, 5, 32, 48), "same", 2),
    "a long window": ((4, 101, 128), (7, 128, 128), "valid", 2),
    "three axes": ((2, 5, 8, 9, 32), (3, 3, 3, 32, 48), "same", 2),
}


@pytest.fixture
def taken(monkeypatch, compiled):
    """For each kernel that went this way, whether it was a forward convolution."""
    found, emit = [], Winograd.emit
    monkeypatch.setattr(Winograd, "emit", lambda self: (found.append(self.forward), emit(self)))
    monkeypatch.setenv("LAMELLA_VECTOR_BITS", "256")
    return found


def results(x, kernel, padding):
    def loss(x, kernel):
        return ops.sum(ops.tanh(0.02 * ops.conv(x, kernel, 1, padding) + 0.5))

    return ops.conv(x, kernel, 1, padding), *lamella.grad(loss, (0, 1))(x, kernel)


@pytest.mark.parametrize(("shape", "kernel", "padding", "threads"), CASES.values(), ids=CASES)
def test_values_and_gradients_keep_float32s_precision(shape, kernel, padding, threads, taken, monkeypatch):
    monkeypatch.setenv("LAMELLA_THREADS", str(threads))
    fast, kernel = lamella.jit(lambda x, k: results(x, k, padding), batched=1), floats(*kernel)
    for rows in dict.fromkeys([shape[0], min(shape[0], 2)]):
        x = floats(rows, *shape[1:])
        exact = results(ops.array(x, "float64"), ops.array(kernel, "float64"), padding)
        for actual, expected in zip(fast(x, kernel), exact, strict=True):
            assert np.linalg.norm(actual.numpy() - expected.numpy()) < 1e-6 * np.linalg.norm(expected.numpy())
    assert set(taken) == {True, False}


def test_a_nan_reaches_only_the_windows_that_hold_it(taken):
    x, kernel = floats(4, 13, 13, 32), floats(3, 3, 32, 32)
    x[0, 5, 6, 1] = x[1, 12, 12, 0] = x[3, 0, 0, 0] = np.nan
    assert_close(lamella.jit(ops.conv, batched=1)(x, kernel), ops.conv(x, kernel), 1e-4)
    assert taken


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 200))])
def test_random_convolutions_whether_or_not_it_pays(seed, monkeypatch):
    pick = random.Random(seed).choice
    monkeypatch.setattr(winograd, "GAIN", 1000)
    monkeypatch.setattr(winograd, "LEAST_TILES", pick([1, 5, 24]))
    monkeypatch.setattr(winograd, "CACHE_BYTES", pick([1, 1 << 18]))
    monkeypatch.setattr(stages, "CACHE_BYTES", pick([64, 1 << 18]))  # so that small weights count as large
    monkeypatch.setattr(stages, "GRAIN", 1)
    monkeypatch.setenv("LAMELLA_THREADS", pick("123"))
    monkeypatch.setenv("LAMELLA_VECTOR_BITS", pick(["128", "256", "512"]))
    rank, groups, channels, steps = pick([1, 2, 2, 3]), pick([1, 1, 2]), pick([1, 3, 8, 13, 20]), pick([1, 1, 3])
    stride, dilation = pick([(1, 1), (1, 1), (2, 1), (1, 2)])
    space, window = ([pick(sizes) for _ in range(rank)] for sizes in (range(9, 16), [1, 2, 3, 3, 4, 5]))
    kernel, padding = 0.2 * floats(*window, channels, groups * pick([2, 7, 16, 19])), pick(["same", "valid"])

    def loss(x, kernel):
        def step(total, factor):
            return total + ops.sum(ops.tanh(ops.conv(x * factor, kernel, stride, padding, None, dilation)), -1), None

        start = ops.zeros_like(ops.conv(x, kernel, stride, padding, None, dilation)[..., 0])
        y = step(start, 1)[0] if steps == 1 else ops.scan(step, start, ops.linspace(0.5, 1, steps))[0]
        return ops.mean(y * y)

    eager = lamella.value_and_grad(loss, (0, 1))
    fast = lamella.jit(eager, batched=1)
    for rows in pick([1, 4, 9]), 2, 11:
        x = floats(rows, *space, groups * channels)
        assert_close(fast(x, kernel), eager(ops.array(x), ops.array(kernel)), 2e-5)


@pytest.mark.parametrize("pooled", [(1, 2), (1,), (0,), (0, 1, 2)])
@pytest.mark.parametrize("repeated", [(), (0,), (3,)])
def test_operands_that_are_broadcast(pooled, repeated, compiled, monkeypatch):
    def loss(x, kernel):
        return ops.sum(ops.tanh(ops.mean(ops.conv(ops.broadcast_to(x, shape), kernel), pooled)))

    monkeypatch.setattr(winograd, "GAIN", 1000)
    shape, eager = (3, 8, 9, 4), lamella.value_and_grad(loss, 1)
    x, kernel = floats(*(1 if axis in repeated else n for axis, n in enumerate(shape))), 0.2 * floats(3, 3, 4, 8)
    assert_close(lamella.jit(eager)(x, kernel), eager(ops.array(x), ops.array(kernel)))


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 100))])
def test_random_depthwise_convolutions(seed, monkeypatch):
    pick = random.Random(seed).choice
    monkeypatch.setattr(stages, "GRAIN", 1)
    monkeypatch.setenv("LAMELLA_THREADS", pick("123"))
    monkeypatch.setenv("LAMELLA_VECTOR_BITS", pick(["128", "256", "512"]))
    rank, channels, stride, padding = pick([1, 2]), pick([3, 8, 21, 72]), pick([1, 2]), pick(["same", "valid"])
    space, window = ([pick(sizes) for _ in range(rank)] for sizes in (range(7, 34), [1, 2, 3, 5]))
    kernel = 0.2 * floats(*window, channels, pick([1, 1, 2]))
    eager = lamella.value_and_grad(lambda x, k: ops.mean(ops.tanh(ops.depthwise_conv(x, k, stride, padding))), (0, 1))
    fast = lamella.jit(eager, batched=1)
    for rows in 5, 2:
        x = floats(rows, *space, channels)
        assert_close(fast(x, kernel), eager(ops.array(x), ops.array(kernel)), 2e-5)


def test_a_long_sum_of_products_by_lane_keeps_its_digits():
    x, weights = np.full((1 << 17, 3, 8), 0.1, "float32"), np.ones((1 << 17, 1, 8), "float32")
    total = lamella.jit(lambda x, weights: ops.sum(x * weights, 0))(x, weights)
    np.testing.assert_allclose(total, 0.1 * len(x), rtol=1e-6)
