import numpy as np
import pytest

import lamella
from lamella import GradientTape, Variable, check_gradients, custom_gradient, errors, grad, ops
from tests.helpers import assert_close, floats


def test_gradients_nest(run):
    assert_close(run(grad(grad(grad(ops.sin))), 0.3), -np.cos(0.3))


def test_higher_derivatives_through_a_loop(run):
    def fourth_power(x):
        return ops.scan(lambda total, _: (total * x, None), 1.0, length=4)[0]

    assert_close(run(lambda x: (grad(grad(fourth_power))(x), grad(grad(grad(fourth_power)))(x)), 3.0), [108, 72])


def test_an_unused_carry_does_not_spoil_the_gradient(run):
    def total(xs):
        return ops.scan(lambda c, x: ((c[0] + ops.sum(x), c[1] + ops.sqrt(ops.sum(x * x))), None), (0.0, 0.0), xs)[0][0]

    assert_close(run(grad(total), np.float32([[1, 2], [0, 0]])), np.ones((2, 2)))


def test_a_weight_assigned_inside_a_loop_keeps_its_gradient():
    def step(total, x):
        total += x * w
        w.assign(w * 0.5)
        return total, None

    w = Variable(1.0)
    with pytest.warns(errors.EagerWarning, match="inside a loop"):
        assert lamella.jit(lambda xs: grad(lambda w: ops.scan(step, 0.0, xs)[0])(w))(np.float32([1, 2])).item() == 3


def test_structures_aux_and_unused_arguments(run):
    function = grad(lambda p, q: (p["a"] * p["b"], p["a"] + q), (0, 1), has_aux=True)
    assert_close(run(function, {"a": 2.0, "b": 5.0}, 1.0), (({"a": 5, "b": 2}, 0), 3))


def test_one_tensor_as_two_arguments(run):
    assert_close(run(lambda x: grad(lambda a, b: a * b * b)(x, x), 3.0), 9)


def test_a_tape_sees_only_what_happens_inside_it(run):
    w, unused = Variable(3.0), Variable(1.0)

    def gradients():
        target = w * 10
        with GradientTape() as tape:
            hidden = w * w
            loss = hidden * target
        return tape.gradient(loss, [w, hidden, unused])

    dw, dhidden, dunused = run(gradients)
    assert (float(dw), float(dhidden), dunused) == (180, 30, None)


def test_a_gradient_penalty(run):
    w = Variable([1.0, 2.0])

    def penalty_gradient(x):
        with GradientTape() as outer:
            with GradientTape() as inner:
                inner.watch(x)
                y = ops.sum(w * x * x)
            penalty = ops.sum(inner.gradient(y, x) ** 2)
        return outer.gradient(penalty, w)

    assert_close(run(penalty_gradient, np.float32([1, 3])), np.array([8, 144]))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (ops.relu, [0, 0, 1]),
        (ops.abs, [0, 0, 1]),
        (ops.min, [0.5, 0.5, 0]),
        (lambda x: ops.maximum(x, 0), [0.5, 0.5, 1]),
    ],
)
def test_ties(function, expected, run):
    assert_close(run(grad(lambda x: ops.sum(function(x))), np.float32([0, 0, 1])), np.array(expected))


@pytest.mark.parametrize("by_name", [False, True])
def test_custom_gradient(by_name, run):
    @custom_gradient
    def log1pexp(x):
        rules = lambda upstream: upstream * ops.sigmoid(x), lambda *args, upstream=None: upstream * ops.sigmoid(*args)
        return ops.log(1 + ops.exp(x)), rules[by_name]

    assert run(grad(log1pexp), 100.0).item() == 1


def test_custom_gradient_with_variables_in_a_loop(run):
    w = Variable(2.0)

    @custom_gradient
    def scale(x):
        return x * w, lambda upstream, variables: (upstream, [upstream * x * 10])

    assert_close(
        run(lambda xs: grad(lambda w: ops.sum(ops.scan(lambda c, x: (c, scale(x)), 0, xs)[1]))(w), np.float32([1, 2])),
        30,
    )


@pytest.mark.parametrize(
    ("rule", "message"), [(lambda dy: (dy, dy), "2 gradients"), (lambda dy: dy[:1], r"shape \(1,\)")]
)
def test_a_wrong_rule_is_refused(rule, message):
    with pytest.raises(ValueError, match=message):
        grad(lambda x: ops.sum(custom_gradient(lambda x: (x, rule))(x)))(floats(3))


def test_check_gradients_names_the_worst_entry():
    check_gradients(ops.shape, [floats(3)])
    with pytest.raises(AssertionError, match=r"input 0 at \(1,\)"):
        check_gradients(custom_gradient(lambda x: (x, lambda dy: dy * [1, 2, 1])), [floats(3)])


def test_check_gradients_covers_variables():
    layer = lamella.layers.Dense(2, "tanh", dtype="float64")
    layer.build((None, 3))
    check_gradients(layer, [floats(4, 3)], layer.weights)
    with pytest.raises(AssertionError, match="kernel"):
        check_gradients(lambda: ops.stop_gradient(layer.kernel), [], [layer.kernel])


def test_bad_arguments():
    with pytest.raises(errors.ShapeError, match="expected a scalar"):
        grad(ops.tanh)(floats(2))
    with pytest.raises(errors.DTypeError, match="expected floats"):
        grad(ops.square)(2)
