import numpy as np
import pytest

import lamella
from lamella import Variable, check_gradients, grad, ops
from tests.helpers import assert_close, floats


def test_shapes_work_inside_a_rule(run):
    @ops.custom_gradient
    def blocked(x):
        return x, lambda upstream: ops.zeros(ops.shape(x))

    @ops.custom_gradient
    def counted(x):
        return x, lambda upstream: upstream * ops.size(upstream) + ops.ndim(x)

    x = floats(3, 4)
    assert_close(run(grad(lambda x: ops.sum(blocked(x))), x, batched=1), np.zeros((3, 4)))
    assert_close(run(grad(lambda x: ops.sum(counted(x))), x, batched=1), np.full((3, 4), 14))


def either(*args, upstream=None):
    """The form that Keras recommends."""
    (dy,) = args if upstream is None else (upstream,)
    return 5 * dy, 7 * dy


FORMS = {
    "any-name": lambda dy: (5 * dy, 7 * dy),
    "upstream": lambda upstream: [5 * upstream, 7 * upstream],
    "keyword-only": lambda *, upstream: (5 * upstream, 7 * upstream),
    "with-a-default": lambda upstream, scale=5: (scale * upstream, 7 * upstream),
    "named-arguments": lambda a, b, upstream=None: ((a + b) * upstream, (2 * a + b) * upstream),
    "either": either,
    "no-variables": lambda upstream, variables=None: ((5 * upstream, 7 * upstream), variables),
}


@pytest.mark.parametrize("rule", FORMS.values(), ids=FORMS)
def test_forms_of_a_rule(rule, run):
    function = ops.custom_gradient(lambda a, b: (a * b, rule))
    assert_close(run(grad(lambda a, b: 10 * function(a, b), (0, 1)), 2.0, 3.0), (50, 70))


def test_variables_come_oldest_first_and_frozen_ones_not_at_all(run):
    old, frozen, new = Variable(2.0), Variable(3.0, trainable=False), Variable(4.0)

    def rule(*args, upstream=None, variables=None):
        assert [id(x) for x in variables] == [id(old), id(new)]
        return upstream * 5, [upstream * args[0], None]

    function = ops.custom_gradient(lambda x: (new * x * frozen + old, rule))
    assert_close(run(lambda x: grad(lambda x, _: function(x), (0, 1))(x, [old, new]), 7.0), (5, [7, 0]))


def test_variables_in_a_stateless_call(run):
    class Scale(lamella.layers.Layer):
        def build(self, input_shape):
            self.gain = self.add_weight((), "ones")

        def call(self, x):
            return ops.custom_gradient(lambda x: (x * self.gain, lambda dy, variables: (dy, [9 * dy])))(x)

    layer = Scale()
    layer.build(())
    assert_close(run(grad(lambda gain, x: layer.stateless_call([gain], [], x)[0]), 2.0, 3.0), 9)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x, w: (x, lambda dy: (dy, dy)), ValueError, "2 gradients, but expected 1"),
        (lambda x, w: (x, lambda dy: ops.sum(dy)), ValueError, r"shape \(\), but expected \(3,\)"),
        (lambda x, w: (x * w, lambda dy: dy), TypeError, "must take `variables`"),
        (lambda x, w: (x * w, lambda dy, variables: dy), ValueError, "1 values, but expected"),
        (lambda x, w: (x * w, lambda dy, variables: ([dy, dy], [])), ValueError, "2 gradients, but expected 1"),
        (lambda x, w: (x * w, lambda dy, variables: (dy, [])), ValueError, "variables gave 0 gradients"),
        (lambda x, w: (x * w, lambda dy, variables: (dy, [dy[:2]])), ValueError, r"variables gave shape \(2,\)"),
        (lambda x, w: ((x, x), lambda dy: dy), ValueError, "one tensor"),
        (lambda x, w: x, ValueError, "one tensor"),
    ],
)
def test_a_wrong_rule_is_refused(function, error, message, run):
    w = Variable(floats(3))
    with pytest.raises(error, match=message):
        run(grad(lambda x: ops.sum(ops.custom_gradient(function)(x, w=w))), floats(3))


def test_check_gradients_passes_right_rules_and_fails_a_doubled_one():
    lamella.utils.check_gradients(ops.tanh, [floats(2, 3)])
    check_gradients(ops.shape, [floats(2, 3)])
    with pytest.raises(AssertionError, match="input 0"):
        check_gradients(ops.custom_gradient(lambda x: (x, lambda dy: 2 * dy)), [floats(3)])


def test_check_gradients_names_the_worst_entry_of_all_inputs():
    function = ops.custom_gradient(lambda a, b, c: (a + b + c, lambda dy: (2 * dy, dy * [1, 1, 9], 2 * dy)))
    with pytest.raises(AssertionError, match=r"input 1 at \(2,\)"):
        check_gradients(function, [floats(3)] * 3)


def test_check_gradients_notices_a_conjugated_gradient():
    function = ops.custom_gradient(lambda z: (z * z, lambda dy: dy * 2 * z))
    with pytest.raises(AssertionError, match="input 0"):
        check_gradients(function, [lamella.Tensor.of(np.array([1 + 2j]))])


def test_check_gradients_checks_compiled_code_too():
    wrong_when_compiled = ops.custom_gradient(lambda x: (x, lambda dy: dy * (2 if x.array is None else 1)))
    check_gradients(wrong_when_compiled, [floats(3)], compiled=False)
    for function in wrong_when_compiled, lamella.jit(wrong_when_compiled):
        with pytest.raises(AssertionError, match="The compiled gradient of input 0"):
            check_gradients(function, [floats(3)])
