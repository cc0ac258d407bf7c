"""Sharded graphs against eager execution. Threads stand in for ranks, so that many cases fit."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import lamella
from lamella import layers, ops, tree
from lamella.core import primitives as p
from lamella.core.compiler.build import build
from lamella.core.compiler.program import Program
from lamella.core.dims import BATCH
from lamella.core.errors import NeedsSize
from lamella.core.graph.sharding import sharded
from lamella.core.tensor import Spec
from tests.core.op_table import CASES
from tests.core.test_ops import projected
from tests.core.test_random_graphs import STEPS, value_and_gradients
from tests.helpers import assert_close, floats

pytestmark = pytest.mark.cpu


def traced(function, arrays):
    rows = len(arrays[0])
    specs = [Spec((BATCH, *x.shape[1:]) if x.shape[:1] == (rows,) else x.shape, str(x.dtype)) for x in arrays]
    return Program(lambda tensors: function(*tensors), specs, 1)


def on_ranks(program, arrays, ranks, compiled=False):
    """Each rank's results or error, and the sizes of the messages."""
    rows, barrier, sent, sizes = len(arrays[0]), threading.Barrier(ranks, timeout=60), {}, []
    graph = sharded(program.job.graph, ranks, {"batch": rows})
    state = [variable.numpy() for variable, _ in program.variables]

    def add_up(self, xp, x):
        sent[threading.get_ident()] = x
        if barrier.wait() == 0:
            sizes.append(x.size)
        total = sum(sent.values())
        barrier.wait()
        return total

    def run(rank):
        first, end = rows * rank // ranks, rows * (rank + 1) // ranks
        known = program._room | {"batch": end - first, "all_rows": rows, "first_row": first, "rank": rank}
        barrier.wait()  # so that each has a thread of its own
        if compiled:
            sizes = tuple(known.items())
            passed, stacks = build(replace(program.job, graph=graph), sizes, "").frame()(arrays, state, sizes, 1, False)
            assert passed
            return [stack[0] for stack in stacks]
        try:
            return graph.evaluate([*arrays, *state], known)[: len(program.job.results)]
        except ValueError as error:
            return error

    with mock.patch.object(p.AllReduce, "evaluate", add_up), ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(run, range(ranks))), sizes


def agrees(function, arrays, ranks, compiled=False):
    """False if the function needs a fixed number of rows, which is never divided."""
    try:
        program = traced(function, arrays)
    except NeedsSize:
        return False
    if not program.job.admits({"batch": len(arrays[0])}):
        return False
    expected = tree.flatten(function(*map(ops.array, arrays)))
    for results in on_ranks(program, arrays, ranks, compiled)[0]:
        assert_close(results, expected, 1e-6 if any(x.dtype == "float32" for x in expected) else 1e-9)
    return True


def test_every_op_and_its_gradient():
    divided = 0
    for name, case in CASES.items():
        arrays = case.sample("float64")
        if arrays and arrays[0].shape[:1] > (1,):

            def function(*xs, case=case):
                slopes = lamella.grad(projected(case), range(len(xs)))(*xs) if case.kind == "float" else ()
                return case.op(*xs), slopes

            try:
                divided += agrees(function, arrays, 2)
            except Exception as error:
                error.add_note(name)
                raise
    assert divided > len(CASES) / 2


@pytest.mark.parametrize(
    ("examples", "compiled"),
    [
        (50, False),
        (12, True),
        pytest.param(1000, False, marks=pytest.mark.slow),
        pytest.param(200, True, marks=pytest.mark.slow),
    ],
)
def test_random_graphs(examples, compiled):
    steps, divided = st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 7)), min_size=2, max_size=6), []

    @seed(examples)
    @settings(max_examples=examples, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from([(7,), (4, 3), (7, 2), (5, 3, 2), (8, 4, 3)]), steps, st.integers(2, 3))
    def each(shape, steps, ranks):
        both = value_and_gradients(steps)
        divided.append(agrees(both, [floats(*shape, dtype="float64"), np.array(0.8)], ranks, compiled))

    each()
    assert np.mean(divided) > 0.5


@pytest.mark.parametrize(
    ("stack", "messages"),
    [
        (lambda: [layers.Conv1D(4, 2), layers.Dropout(0.5), layers.LayerNormalization()], 1),
        (lambda: [layers.LSTM(4, recurrent_dropout=0.2, return_sequences=True), layers.GRU(3)], 1),
        (lambda: [layers.Dense(4), layers.BatchNormalization()], 4),
    ],
)
def test_only_sums_are_sent(stack, messages):
    model, x = lamella.Sequential([lamella.Input((5, 3)), *stack()]), floats(600, 5, 3)

    def gradients(x):
        with lamella.GradientTape() as tape:
            loss = ops.mean(ops.sin(model(x, training=True)))
        return tape.gradient(loss, model.trainable_weights)

    results, sizes = on_ranks(traced(gradients, [x]), [x], 3)
    assert_close(results[2], gradients(x))
    assert len(sizes) == messages
    assert sum(sizes) <= model.count_params() + 16


@pytest.mark.parametrize("in_loop", [False, True])
@pytest.mark.parametrize("bad", [False, True])
def test_a_check_on_one_ranks_rows_fails_on_all(in_loop, bad):
    def look_up(x):
        return ops.take(np.arange(3.0, dtype="float32"), ops.cast(ops.sum(x, 1), "int32"))[:, None]

    def function(x):
        x = ops.concatenate([x, x], 1) @ np.full((2, 1), 0.5, "float32")  # which only one rank knows
        return ops.sum(ops.scan(lambda h, _: (look_up(h), None), x, None, length=3)[0] if in_loop else look_up(x))

    x = np.array([[0], [1], [2], [2], [1], [9 if bad else 1]], "float32")
    results, sizes = on_ranks(traced(function, [x]), [x], 3)
    assert [isinstance(result, ValueError) for result in results] == [bad] * 3
    assert sizes == [2]
