"""Compiled against eager on random graphs.

Values and gradients must agree to 2e-3 in float32 and 1e-9 in float64, relative and absolute, with
NaN and infinities in the same places.
"""

import os
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import lamella
from lamella import ops
from lamella.core.compiler.cpu.target import host
from tests.helpers import assert_close

TOLERANCE = {"float32": 2e-3, "float64": 1e-9}
SIZES = st.sampled_from([0, 1, 1, 2, 3, 3, 5, 7, 8, 9, 16, 17, 33])
WIDTHS = [bits for bits in (128, 256, 512) if bits <= host().vector_bits]


def weights(x, *shape):
    return ops.cast(np.random.default_rng(len(shape)).uniform(-0.5, 0.5, shape), x.dtype)


def axis_of(x, n):
    return n % x.ndim


def along(x, n, key):
    return x[(*[slice(None)] * axis_of(x, n), key)]


def extreme(reduce):
    return lambda x, y, n: x if 0 in x.shape else x - reduce(x, axis_of(x, n), keepdims=True) * 0.5


def paired(function):
    """Applies it to `x` and the latest value of the same shape."""
    return lambda x, earlier, n: function(x, next(y for y in [*earlier[-2::-1], x] if y.shape == x.shape))


def recurrent(x, earlier, n):
    w = weights(x, x.shape[-1], x.shape[-1])
    steps = ops.stack([x, -x, x * x])
    last, all_states = ops.scan(lambda h, s: (ops.tanh(h @ w + s),) * 2, x, steps, reverse=n % 2 == 0)
    return last + ops.mean(all_states, 0)


def gated(x, earlier, n):
    """A cell with a split, a bias, a counter and a step picked by index. Odd `n` recompute."""
    w = weights(x, x.shape[-1], 2 * x.shape[-1])

    def cell(w, state, step):
        a, b = ops.split(state[0] @ w + ops.sum(w[:1], 0), 2, -1)
        return (ops.sigmoid(a) * state[0] + ops.tanh(b + step) / state[1], state[1] + 1), None

    first, steps = (x, ops.ones((), x.dtype)), ops.stack([x, -x, x * x])
    if n % 2:
        states = ops.recurrent(cell, w, first, steps)[0]
    else:
        states = ops.scan(lambda state, step: (cell(w, state, step)[0],) * 2, first, steps)[1]
    return ops.take_along_axis(states[0], ops.where(x > 0.37, 2, 1)[None], 0)[0]


def halved(x, earlier, n):
    w = weights(x, x.shape[-1], x.shape[-1])
    limit = ops.sum(ops.cast(x > 0.37, "int32")) % 4
    return ops.while_loop(lambda i, _: i < limit, lambda i, h: (i + 1, ops.tanh(h @ w) / 2), (0, x))[1]


def windowed(function):
    """Applies it to `x` as images, made by repeating it along a new axis."""

    def step(x, earlier, n):
        if x.ndim != 3 or 0 in x.shape:
            return x
        images = x[:, :, None] * weights(x, n % 3 + 1, 1)
        return ops.mean(ops.tanh(function(images, x.shape[-1], n)), 2)

    return step


STEPS = {
    **{
        f.__name__: lambda x, _, n, f=f: f(x)
        for f in (ops.tanh, ops.sigmoid, ops.relu, ops.abs, ops.erf, ops.sin, ops.softplus, ops.square)
    },
    **{f.__name__: paired(f) for f in (ops.add, ops.subtract, ops.multiply)},
    "maximum": paired(lambda a, b: ops.maximum(a, b * 0.7 + 0.13)),
    "where": paired(lambda a, b: ops.where(a > 0.37, a, b * 2)),
    "divide": paired(lambda a, b: a / (abs(b) + 1)),
    "exp": lambda x, _, n: ops.exp(-x * x),
    "log": lambda x, _, n: ops.log(x * x + 0.5),
    "power": lambda x, _, n: (abs(x) + 0.5) ** -0.7,
    "bias": lambda x, _, n: x + weights(x, x.shape[-1]),
    "sum": lambda x, _, n: ops.sum(x, axis_of(x, n), keepdims=x.ndim == 1 or n > 4) * 0.3,
    "center": lambda x, _, n: x - ops.mean(x, axis_of(x, n), keepdims=True),
    "max": extreme(ops.max),
    "min": extreme(ops.min),
    "softmax": lambda x, _, n: x if 0 in x.shape else ops.softmax(x, axis_of(x, n)),
    "dense": lambda x, _, n: x @ weights(x, x.shape[-1], [1, 3, 4, 9, 16, 21, 40, 2][n]),
    "gram": paired(lambda a, b: ops.tanh(a @ ops.swapaxes(b, -1, -2) * 0.1) if a.ndim > 1 else a),
    "transpose": lambda x, _, n: ops.moveaxis(x, axis_of(x, n), 0 if n > 3 else -1),
    "merge": lambda x, _, n: ops.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:])) if x.ndim > 1 else x,
    "flatten": lambda x, _, n: ops.reshape(x, (x.shape[0], ops.size(ops.zeros(x.shape[1:])))),
    "broadcast": lambda x, _, n: x if x.ndim > 3 else ops.expand_dims(x, -1) * weights(x, n % 5 + 1),
    "slice": lambda x, _, n: along(
        x, n, [slice(1, None), slice(None, None, 2), slice(None, -1), slice(None, None, -1)][n // 2]
    ),
    "pad": lambda x, _, n: ops.pad(x, [(axis == axis_of(x, n), 2 * (axis == axis_of(x, n))) for axis in range(x.ndim)]),
    "concatenate": lambda x, _, n: ops.concatenate([x, -x], axis_of(x, n)),
    "take": lambda x, _, n: x if 0 in x.shape else ops.take(x, [0, -1, 0], axis_of(x, n)),
    "cumsum": lambda x, _, n: ops.cumsum(x, axis_of(x, n)) * 0.3,
    "dropout": lambda x, _, n: lamella.random.dropout(x, 0.3, seed=n),
    "conv": lambda x, _, n: (
        ops.conv(x, weights(x, 3, x.shape[-1], 5), n % 2 + 1, "same") if x.ndim == 3 and 0 not in x.shape else x
    ),
    "conv2d": windowed(lambda x, c, n: ops.conv(x, weights(x, 3, n % 3 + 1, c, 3 + 7 * n), n % 2 + 1, "same") * 0.3),
    "conv_transpose": windowed(lambda x, c, n: ops.conv_transpose(x, weights(x, 3, 2, 8, c), n % 3 + 1, "same") * 0.3),
    "scan": recurrent,
    "gated": gated,
    "while": halved,
    "cond": lambda x, _, n: ops.cond(ops.sum(ops.cast(x > 0.37, "int32")) % 2 == 0, lambda: gated(x, _, n), lambda: -x),
}


@st.composite
def problems(draw):
    shape, dtype = draw(st.lists(SIZES, min_size=1, max_size=3)), draw(st.sampled_from(list(TOLERANCE)))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    x = rng.standard_normal(shape).astype(dtype)
    for special in (
        draw(st.lists(st.sampled_from([np.nan, np.inf, -np.inf]), max_size=2)) if x.size and draw(st.booleans()) else ()
    ):
        x.flat[rng.integers(x.size)] = special
    steps = draw(st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 7)), min_size=2, max_size=8))
    return x, rng.uniform(0.5, 1.5, shape[-1:] if len(shape) > 1 else ()).astype(dtype), steps


def value_and_gradients(steps):
    def forward(x, scale):
        values = [x * scale]
        for name, n in steps:
            values.append(STEPS[name](values[-1], values, n))
        return ops.sum(ops.tanh(values[-1])), values[-1]

    return lamella.value_and_grad(forward, (0, 1), has_aux=True)


def check(problem, threads, bits):
    x, scale, steps = problem
    both = value_and_gradients(steps)
    environment = {"LAMELLA_THREADS": str(threads), "LAMELLA_VECTOR_BITS": str(bits)}
    # With no least amount of work, even these small graphs are divided among threads and cut into tiles.
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.multiple("lamella.core.compiler.stages", GRAIN=1, SMALL=8),
        mock.patch("lamella.core.compiler.memory.CACHE_BYTES", 2048),
        mock.patch("lamella.core.compiler.stages._Scheduler.fetches", return_value=0),
        mock.patch.multiple("lamella.core.compiler.cpu.contraction", SLAB=4, FIRST_LEVEL_BYTES=64),
    ):
        assert_close(lamella.jit(both, batched=1)(x, scale), both(x, scale), TOLERANCE[str(x.dtype)])


@pytest.mark.parametrize("examples", [30, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_compiled_equals_eager(threads, bits, examples, compiled):
    @seed(threads * bits + examples)
    @settings(max_examples=examples, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(problems())
    def each(problem):
        check(problem, threads, bits)

    each()
