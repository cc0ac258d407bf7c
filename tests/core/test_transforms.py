"""`vmap` against a Python loop, and `jacobian` against finite differences."""

from contextlib import nullcontext

import numpy as np
import pytest

import lamella
from lamella import errors, grad, jacobian, ops, random, vmap
from lamella.core.compiler.kernel import Loop
from tests.core import test_control_flow as loops
from tests.core.op_table import CASES
from tests.helpers import assert_close, assert_same, floats

FLOAT_CASES = {name: case for name, case in CASES.items() if case.kind == "float"}


def total(function):
    return lambda *xs: sum(ops.sum(ops.tanh(ops.cast(y, "float64"))) for y in lamella.tree.flatten(function(*xs)))


@pytest.mark.parametrize("case", FLOAT_CASES.values(), ids=FLOAT_CASES)
def test_every_op_and_its_gradient_map_as_a_loop_does(case):
    first, *others = case.sample("float64")
    stack = np.stack([first, first * 0.9, first * 0.8])

    def both(*xs):
        return case.op(*xs), grad(total(case.op), range(len(xs)))(*xs)

    expected = lamella.tree.map_structure(
        lambda *ys: np.stack(ys), *(both(*map(ops.array, (x, *others))) for x in stack)
    )
    with pytest.warns(errors.EagerWarning, match="size depends on data") if case.ragged else nullcontext():
        assert_close(vmap(both, (0, *[None] * len(others)))(stack, *others), expected, 1e-10)


NESTED = [loops.while_in_scan, loops.scan_in_branch, loops.counted, loops.recomputed, loops.mapped_folds]


@pytest.mark.parametrize("function", [*NESTED, lambda x, w: ops.max_pool(ops.conv(x, w[None] * w[:2, :, None]), 2)])
def test_gradients_pass_through_a_map_and_are_mapped(function):
    xs, ws = floats(3, 2, 4, 3, dtype="float64"), floats(3, 3, 3, dtype="float64", seed=1) / 2
    each = grad(total(function), (0, 1))
    expected = [np.stack(column) for column in zip(*map(each, xs, ws), strict=True)]
    assert_close(vmap(each)(xs, ws), expected, 1e-10)
    assert_close(lamella.jit(grad(total(vmap(function)), (0, 1)))(xs, ws), expected, 1e-10)


@pytest.mark.cpu
def test_a_map_of_plain_operations_has_no_loop(compiled):
    w = lamella.Variable(floats(5, 4))
    gradients = vmap(lambda x: grad(lambda w: ops.sum(x @ w))(w))(floats(7, 5))
    assert_close(gradients, np.repeat(floats(7, 5)[..., None], 4, -1))
    assert not any(isinstance(statement, Loop) for statement in compiled()[0].lowered.compute)


def test_axes_and_nesting():
    x = floats(2, 3, 4)
    assert_close(vmap(vmap(ops.sum, 1), 1, out_axes=1)(x), x.sum(0).T)
    assert_close(vmap(lambda pair, k: {"y": pair[0] * k + pair[1]}, (0, None))((x, x), 2), {"y": 3 * x})
    with pytest.raises(ValueError, match="in_axes"):
        vmap(ops.add, (0,))(x, x)
    with pytest.raises(errors.ShapeError, match=r"lengths \[2, 3\]"):
        vmap(ops.add)(x, x[0])


def test_effects_are_those_of_a_loop():
    def run(mapping):
        seed, count = random.SeedGenerator(0), lamella.Variable(0)
        draws = mapping(lambda x: x * random.uniform((2,), seed=seed) + count.assign_add(1))(np.ones(4, "float32"))
        return draws, count

    assert_same(run(vmap), run(lambda function: lambda x: ops.map(function, x)))
    with pytest.raises(errors.OutOfRangeError, match="index 5"):
        vmap(lambda i: ops.arange(3)[i])(np.int32([0, 5]))


def test_a_jacobian_is_that_of_finite_differences():
    def function(x, w):
        return ops.tanh(x @ w), ops.sum(x)

    x, w = floats(2, 3, dtype="float64"), floats(3, 4, dtype="float64", seed=1)
    (by_x, by_w), (sum_by_x, sum_by_w) = jacobian(function, (0, 1))(x, w)
    steps = 1e-6 * np.eye(12).reshape(12, 3, 4)
    numeric = np.stack([np.tanh(x @ (w + step)) - np.tanh(x @ (w - step)) for step in steps], -1) / 2e-6
    assert_close(by_w, numeric.reshape(2, 4, 3, 4), 1e-8)
    assert by_x.shape == (2, 4, 2, 3)
    assert_close((sum_by_x, sum_by_w), (np.ones((2, 3)), np.zeros((3, 4))))
    assert_close(jacobian(grad(lambda x: ops.sum(x**3)))(x[0]), np.diag(6 * x[0]))


def test_no_gradient_passes_through_an_assignment(run):
    total = lamella.Variable(1.0, trainable=False)

    def function(x):
        y = total * x
        total.assign_add(x)
        return y

    assert_close(run(grad(lambda x: ops.sum(vmap(function)(x))), np.float32([1, 2, 3])), np.array([1, 2, 4]))
    with pytest.warns(errors.EagerWarning, match="which a loop assigns"):
        assert lamella.jit(lambda x: grad(lambda _: ops.sum(ops.map(function, x)))(total))(np.float32([1, 2])) == 3


def test_rules_that_a_step_cannot_hold_run_eagerly():
    def scaled(w, factor):
        return lamella.custom_gradient(lambda w: (w * 1, lambda dy: dy * factor()))(w)

    x, seed = np.float32([1, 2, 3]), random.SeedGenerator(0)
    with pytest.warns(errors.EagerWarning, match="gradient rule"):
        total = lamella.jit(lambda x: grad(lambda w: ops.sum(vmap(lambda s: scaled(w, lambda: s))(x)))(1.0))(x)
    with pytest.warns(errors.EagerWarning, match="gradient rule"):
        noise = lamella.jit(
            grad(lambda x: ops.sum(vmap(lambda s: scaled(s, lambda: random.uniform((), seed=seed)))(x)))
        )(x)
    assert (total.item(), len(set(noise.numpy()))) == (6, 3)


@pytest.mark.cpu
def test_what_slices_share_is_not_copied(compiled):
    def function(x, ws):
        def step(carry, w):
            return (ops.tanh(carry[1] @ carry[0]), carry[1] @ w), None

        return ops.scan(step, (x, ws[0]), ws)[0][0]

    x, ws = floats(300, 64), floats(3, 64, 64) / 8
    assert_close(
        vmap(function, (0, None))(x, ws)[:2], np.stack([function(ops.array(row), ops.array(ws)) for row in x[:2]])
    )
    assert compiled()[0].plan(()).size < 8 * x.nbytes


@pytest.mark.cpu
def test_a_tall_jacobian_takes_little_memory(compiled):
    t = np.linspace(0, 1, 3001, dtype="float32")
    assert_close(jacobian(lambda p: p[0] * ops.exp(p[1] * t))(np.float32([2, 0])), np.c_[np.ones(3001), 2 * t])
    assert compiled()[0].plan(()).size < t.nbytes * len(t) / 4
