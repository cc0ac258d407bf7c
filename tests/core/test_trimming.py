"""Trimming leaves out work, and changes no value or gradient."""

import itertools
import math

import numpy as np
import pytest

import lamella
from lamella import ops
from lamella.core import primitives as p
from lamella.core.dims import BATCH, resolve, symbol
from lamella.core.graph.graph import Graph
from lamella.core.graph.rewrites import simplify
from lamella.core.graph.trace import Trace
from lamella.core.graph.trimming import trimmed
from lamella.core.state import using
from lamella.core.tensor import Tensor
from tests.helpers import assert_close, floats

pytestmark = pytest.mark.cpu


def with_gradients(function):
    return lamella.value_and_grad(lambda x, w: ops.sum(ops.tanh(function(x, w))), (0, 1))


def traced(function, *shapes):
    inputs = [Tensor(shape, "float64") for shape in shapes]
    with using(trace=Trace()):
        return simplify(Graph(inputs, lamella.tree.flatten(with_gradients(function)(*inputs))))


def multiplications(graph):
    products = [x for x in graph.operations if isinstance(x.op, p.Product)]
    return sum(resolve(math.prod((*x.shape, *x.op.summed(*x.inputs))), {"batch": 1}) for x in products)


@pytest.mark.parametrize("activation", [ops.relu, ops.tanh, ops.silu])
@pytest.mark.parametrize("pool", [ops.max_pool, ops.average_pool])
def test_a_row_that_pooling_drops_costs_nothing(pool, activation):
    def network(x, w):
        for _ in range(2):
            x = pool(activation(ops.conv(x, w) + w[0, 0, 0]), 2)
        return x

    wasteful, exact = (traced(network, (BATCH, side, side, 4), (3, 3, 4, 4)) for side in (28, 26))
    assert multiplications(trimmed(wasteful)) == multiplications(exact) < 0.9 * multiplications(wasteful)
    x, w = floats(3, 28, 28, 4), floats(3, 3, 4, 4) / 6
    assert_close(lamella.jit(with_gradients(network), batched=1)(x, w), with_gradients(network)(x, w), 1e-3)


def test_only_the_position_that_is_read_is_computed():
    graph = traced(lambda x, w: (ops.relu(x @ w) @ w)[:, 0], (BATCH, 50, 8), (8, 8))
    assert multiplications(trimmed(graph)) == 6 * 8 * 8


def test_a_value_that_is_also_read_whole_is_computed_once():
    graph = traced(lambda x, w: (y := x @ w)[:, :3] - ops.mean(y, 1, keepdims=True), (BATCH, 50, 8), (8, 8))
    assert trimmed(graph) is graph


def along(x, n, key):
    return x[(*[slice(None)] * (n % 4), key)]


def kernel(w, x, *window):
    return w[: window[0], : window[1], : x.shape[-1]]


STEPS = [
    lambda x, w, n: along(x, n, slice(None, -1)),
    lambda x, w, n: along(x, n % 3 + 1, slice(n // 8, 3)),
    lambda x, w, n: along(x, n, slice(None, None, [2, -1, 3][n % 3])),
    lambda x, w, n: ops.pad(x, [(0, 0), (n % 2, n % 3), (0, n % 4), (0, 0)]),
    lambda x, w, n: ops.conv(x, kernel(w, x, 3, n % 3 + 1), n % 2 + 1, "same"),
    lambda x, w, n: ops.conv(x, kernel(w, x, 2, n % 2 + 1), n % 3 + 1),
    lambda x, w, n: ops.conv(x, kernel(w, x, 2, 2), dilation_rate=2),
    lambda x, w, n: ops.conv_transpose(x, ops.swapaxes(kernel(w, x, 2, 3), 2, 3), 2),
    lambda x, w, n: ops.max_pool(ops.tanh(x), n % 2 + 2),
    lambda x, w, n: ops.average_pool(x, 2, n % 2 + 1),
    lambda x, w, n: x @ w[0, 0, : x.shape[-1]],
    lambda x, w, n: ops.relu(x) + x * ops.sigmoid(x),
    lambda x, w, n: x * ops.sum(x, n % 4, keepdims=True) / 9,
    lambda x, w, n: x - ops.max(ops.tanh(x), n % 4, keepdims=True),
    lambda x, w, n: ops.swapaxes(x, 1, 2),
    lambda x, w, n: ops.reshape(x, (x.shape[0], x.shape[1] * x.shape[2], 1, x.shape[3])),
    lambda x, w, n: ops.repeat(x, 2, 2),
]


def test_random_graphs_keep_their_values():
    rng, saved = np.random.default_rng(0), 0
    for _ in range(400):
        steps = [(STEPS[rng.integers(len(STEPS))], int(rng.integers(12))) for _ in range(rng.integers(2, 7))]

        def function(x, w, steps=steps):
            for step, n in steps:
                x = step(x, w, n)
            return x

        x, w = rng.normal(size=(3, *rng.integers(7, 14, 2), 4)), rng.normal(size=(3, 3, 4, 4)) / 4
        length = symbol("length") if rng.random() < 0.2 else x.shape[1]
        try:
            expected = lamella.tree.flatten(with_gradients(function)(x, w))
            graph = traced(function, (BATCH, length, *x.shape[2:]), w.shape)
        except (lamella.errors.ShapeError, lamella.core.errors.NeedsSize):
            continue
        short = trimmed(graph)
        saved += short is not graph
        assert_close(short.evaluate([x, w], {"batch": 3, "length": x.shape[1]}), expected, 1e-9)
    assert saved > 100


def padding(x):
    return ops.pad(x[:, :3], [(0, 0), (0, 2)])


gradient = lamella.grad(lambda x: ops.sum(ops.square(x[:, :3])))


@pytest.mark.parametrize(
    ("zeros", "formula"),
    [
        *itertools.product([padding, gradient], [lambda x: x / abs(x), lambda x: x * ops.log(x * x)]),
        (padding, lambda x: ops.tanh(1 / -x)),
    ],
)
def test_arithmetic_on_zeros_is_not_taken_for_zero(zeros, formula):
    def function(x, w):
        y = formula(zeros(x))
        return ops.where(ops.isnan(y), 1.0, y) @ w, zeros(x) @ w

    x, w = ops.array(floats(2, 5)), ops.array(floats(5, 2))
    assert_close(lamella.jit(function)(x, w), function(x, w))
