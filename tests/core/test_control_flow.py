"""Folds, maps, branches and loops: the worked examples, then gradients, nesting and effects."""

import tracemalloc

import numpy as np
import pytest

import lamella
from lamella import errors, grad, layers, ops, random, value_and_grad
from tests.helpers import assert_close, assert_same, floats

ONE_TO_SIX = np.arange(1.0, 7, dtype="float32")


def doubled_sum(a, x):
    return 2 * (a + x)


def doubling(x):
    return ops.while_loop(lambda x: x < 10, lambda x: 2 * x, x)


def kinked(x):
    return ops.cond(x > 0, lambda: 2 * x, lambda: 3 * x + 1)


def sum_above_two(xs):
    return ops.foldl(lambda a, x: ops.cond(x > 2, lambda: a + x, lambda: a), xs, 0.0)


def nested_product(xs):
    return ops.foldl(lambda a, x: ops.foldl(lambda b, y: b * y * x, xs[:2], a), xs, 1.0)


def decaying(theta, xs, **options):
    return ops.recurrent(lambda theta, s, x: (theta * s + x, s), theta, 0.0, xs, **options)


EXAMPLES = {
    "foldl": (lambda x: ops.foldl(doubled_sum, x), ONE_TO_SIX, 208),
    "foldl-from-10": (lambda x: ops.foldl(doubled_sum, x, 10.0), ONE_TO_SIX, 880),
    "foldr": (lambda x: ops.foldr(doubled_sum, x), ONE_TO_SIX, 450),
    "foldr-from-10": (lambda x: ops.foldr(doubled_sum, x, 10), ONE_TO_SIX, 1282),
    "foldl-gradient": (lambda x: grad(lambda v: ops.foldl(ops.multiply, x, v))(2.0), ONE_TO_SIX, 720),
    "foldr-gradient": (lambda x: grad(lambda v: ops.foldr(ops.multiply, x, v))(2.0), ONE_TO_SIX, 720),
    "fold-sum": (lambda x: ops.foldl(ops.add, x), np.arange(10), 45),
    "fold-reshapes": (lambda x: ops.foldl(lambda a, x: x, x, 0.0), ONE_TO_SIX.reshape(2, 3), np.array([4, 5, 6])),
    "fold-grows": (lambda x: ops.foldr(lambda a, x: ops.concatenate([a, x]), x[:, None]), ONE_TO_SIX, ONE_TO_SIX[::-1]),
    "fold-of-nothing": (lambda x: ops.foldl(ops.add, x, 3.0), ONE_TO_SIX[:0], 3),
    "fold-of-one": (lambda x: ops.foldr(ops.add, x), ONE_TO_SIX[:1], 1),
    "fold-nested": (nested_product, ONE_TO_SIX[:3], 288),
    "scan": (lambda x: ops.scan(lambda c, x: (c + x,) * 2, 0.0, x), ONE_TO_SIX[:3], (6, np.array([1, 3, 6]))),
    "map": (lambda x: ops.map(ops.square, x), ONE_TO_SIX[:3], np.array([1, 4, 9])),
    "vectorized-map": (lambda x: ops.vectorized_map(ops.square, x), ONE_TO_SIX[:3], np.array([1, 4, 9])),
    "map-gradient": (grad(lambda x: ops.sum(ops.map(ops.square, x))), ONE_TO_SIX[:3], np.array([2, 4, 6])),
    "while": (value_and_grad(doubling), 1.5, (12, 8)),
    "while-never": (value_and_grad(doubling), 11.0, (11, 1)),
    "while-limited": (value_and_grad(lambda x: ops.while_loop(lambda x: True, lambda x: 2 * x, x, 3)), 1.0, (8, 8)),
    "while-second-order": (grad(grad(lambda x: ops.while_loop(lambda y: y < 10, lambda y: y * x, x))), 2.0, 48),
    "cond-true": (value_and_grad(kinked), 9.0, (18, 2)),
    "cond-false": (value_and_grad(kinked), -8.0, (-23, 3)),
    "cond-zero": (value_and_grad(kinked), 0.0, (1, 3)),
    "cond-constant": (lambda x: ops.cond(False, lambda x: x + 1, lambda x: x - 1, x), 10, 9),
    "cond-in-fold": (value_and_grad(sum_above_two), np.float32([1, 5, 3]), (8, np.array([0, 1, 1]))),
    "fori": (lambda x: ops.fori_loop(2, 5, lambda i, a: a + i * x, 0), 1.5, 13.5),
    "fori-backwards": (lambda x: ops.fori_loop(5, 2, lambda i, a: a + 1, x), 1.5, 1.5),
    "fori-to-a-tensor": (lambda n: ops.fori_loop(1, n, lambda i, a: a * i, 1), 6, 120),
    "fori-widens": (lambda x: ops.fori_loop(0, ops.sum(x < 3), lambda i, a: a + x[i], 0), ONE_TO_SIX, 3),
    "fori-indexes": (
        grad(lambda x: ops.fori_loop(1, 3, lambda i, a: a + x[i] ** 2, 0)),
        ONE_TO_SIX[:4],
        np.array([0, 4, 6, 0]),
    ),
    "while-once": (value_and_grad(lambda x: ops.while_loop(lambda x: True, lambda x: 2 * x, x, 1)), 1.0, (2, 2)),
    "while-hoists-nothing": (grad(lambda x: ops.while_loop(lambda y: y > 0, lambda y: y - ops.sqrt(x), x)), 0.0, 1),
    "cond-on-a-constant-slice": (
        lambda x: ops.map(lambda a: ops.cond(a[1], lambda: a[0], lambda: -a[0]), (x, ops.ones(x.shape, "bool"))),
        ONE_TO_SIX,
        ONE_TO_SIX,
    ),
    "size-alone": (lambda x: ops.sum(x) / ops.flatnonzero(x > 3).shape[0], ONE_TO_SIX, 7),
    "size-too-small": (lambda x: ops.flatnonzero(x > 4)[:3], ONE_TO_SIX, np.array([4, 5])),
    "recurrent": (lambda x: decaying(0.5, x), ONE_TO_SIX[:3], (np.array([1, 2.5, 4.25]), 4.25)),
    "recurrent-gradient": (lambda x: grad(lambda theta: ops.sum(decaying(theta, x)[0]))(0.5), ONE_TO_SIX[:3], 4),
}


@pytest.mark.parametrize(("function", "x", "expected"), EXAMPLES.values(), ids=EXAMPLES)
@pytest.mark.parametrize("batched", [False, True])
def test_worked_examples(function, x, expected, batched, run):
    assert_close(run(function, x, batched=int(batched and np.ndim(x) > 0)), expected)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.foldl(ops.add, x[:0]), "at least one, or an initializer"),
        (lambda x: ops.foldr(lambda a, x: a, (x, x[1:]), 0.0), r"lengths \[6, 5\]"),
        (lambda x: ops.map(ops.square, x[0]), "lengths"),
        (lambda x: ops.cond(x > 0, lambda: x, lambda: x), "one value"),
        (lambda x: ops.while_loop(lambda x: x[0] < 9, lambda x: x[1:], x), "carry"),
        (lambda x: ops.scan(lambda c, _: ({"b": c["a"]}, None), {"a": 0}, x), "carry"),
        (lambda x: ops.scan(lambda c, x: c + x, 0.0, x), "pair"),
        (lambda x: (ops.map(lambda i: x[ops.cast(i, "int32")], x), x)[1], "index 6"),
        (lambda x: ops.recurrent(lambda _, s, x: (x[None], None), None, 0.0, x), "carry"),
    ],
)
def test_bad_arguments_are_refused(function, message, run):
    with pytest.raises(ValueError, match=message):
        run(function, ONE_TO_SIX)


def test_traced_branches_must_match():
    for other in (lambda x: (x, x)), (lambda x: x[1:]):
        with pytest.raises(errors.ShapeError, match="from the other"):
            lamella.jit(lambda x, other=other: ops.cond(x[0] > 0, lambda x: x, other, x))(ONE_TO_SIX)


def test_only_the_chosen_branch_runs(run):
    table, calls = ops.array([1.0, 2.0]), lamella.Variable([0, 0], trainable=False)

    def branch(which, value):
        calls.assign_add(np.eye(2, dtype="int32")[which])
        return {"y": value}

    def function(x, i):
        return ops.cond(x > 0, lambda: branch(0, ops.sqrt(x) * table[i]), lambda: branch(1, -x))["y"]

    assert_close(run(value_and_grad(function), -4.0, 7), (4, -1))  # neither the bad index nor the NaN is met
    assert_close(run(value_and_grad(function), 4.0, 1), (4, 0.5))
    with pytest.raises(errors.OutOfRangeError):
        run(function, 4.0, 7)
    assert_same(calls, np.int32([1, 1]))


def tanh_step(w, h, x):
    return ops.tanh(h @ w + x)


def while_in_scan(xs, w):
    def halve(h, x):
        _, h = ops.while_loop(lambda n, h: ops.max(abs(h)) > 0.3, lambda n, h: (n + 1, ops.tanh(h @ w) / 2), (0, h + x))
        return h, h

    return ops.scan(halve, xs[:, 0], ops.swapaxes(xs, 0, 1))


def scan_in_branch(xs, w):
    def folded(xs):
        return ops.foldr(lambda h, x: tanh_step(w, h, x), ops.swapaxes(xs, 0, 1))

    return [ops.cond(ops.sum(w * w) > limit, folded, lambda xs: xs[:, 0] @ w, xs) for limit in (0, 1e9)]


def counted(xs, w):
    def step(carry, x):
        count, h = carry
        return (count + 1, tanh_step(w, h, x) / ops.cast(count, "float64") + w[0] + w[0]), ops.sum(h)

    (_, last), sums = ops.scan(step, (1, xs[:, 0]), ops.swapaxes(xs, 0, 1))
    return last, sums


def recomputed(xs, w):
    def cell(theta, state, x):
        h = tanh_step(theta["w"], state["h"], x) * w[1]
        return {"h": h, "total": state["total"] + h}, None

    return ops.recurrent(cell, {"w": w}, {"h": xs[:, 0], "total": xs[:, 1]}, ops.swapaxes(xs, 0, 1))


def mapped_folds(xs, w):
    return ops.map(lambda row: ops.fori_loop(0, 4, lambda i, h: tanh_step(w, h, row[i]), row[0]), xs)


def sliced_weights(xs, w):
    return ops.scan(lambda v, row: (v + ops.exp(-ops.square(v - row)) * row, None), xs, w)[0]


@pytest.mark.parametrize("function", [while_in_scan, scan_in_branch, counted, recomputed, mapped_folds, sliced_weights])
def test_nested_loops_have_the_gradients_of_finite_differences(function):
    lamella.check_gradients(function, [floats(2, 4, 3), floats(3, 3, seed=1) / 2])

    def total(xs, w):
        return sum(ops.sum(ops.tanh(y)) for y in lamella.tree.flatten(function(xs, w)))

    both = value_and_grad(total, (0, 1))
    fast = lamella.jit(both, batched=1)
    for rows in 1, 5, 70:
        inputs = floats(rows, 4, 3, dtype="float64"), floats(3, 3, seed=1, dtype="float64") / 2
        assert_close(fast(*inputs), both(*inputs), 1e-10)


def test_a_while_loop_gets_as_much_room_as_its_gradient_needs():
    total = lamella.Variable(0.0)

    def grow(x):
        total.assign_add(1.0)
        return value_and_grad(lambda x: ops.while_loop(lambda y: y < 1000, lambda y: y + x, 0.0))(x)

    fast = lamella.jit(grow)
    for step in 100, 1, 250, 0.5:
        assert_close(fast(np.float32(step)), (1000, 1000 / step))
    assert total.numpy() == 4


def test_a_loop_that_carries_nothing_still_has_its_effects(run):
    layer, steps = layers.Layer(), lamella.Variable(0)

    def step(i, nothing):
        steps.assign_add(1)
        layer.add_loss(ops.cast(i, "float32"))

    def function(n):
        ops.fori_loop(0, 3, step, None)
        ops.fori_loop(0, n, step, None)
        return sum(layer.losses)

    assert_close((run(function, 5), steps), (13, 8))


def test_a_gradient_rule_with_effects_runs_eagerly_in_a_loop():
    seen = lamella.Variable(0.0)

    @lamella.custom_gradient
    def noted(x):
        return x, lambda dy: dy + 0 * seen.assign_add(dy)

    with pytest.warns(errors.EagerWarning, match="gradient rule"):
        lamella.jit(grad(lambda x: ops.sum(ops.map(noted, x))))(ONE_TO_SIX)
    assert seen.numpy() == 6


@pytest.mark.cpu
def test_a_while_loop_keeps_only_its_own_steps_and_what_changes():
    def total(x, w):
        long = ops.while_loop(lambda y: y < 1000, lambda y: y + x[0, 0], 0.0)
        h, _ = ops.while_loop(lambda h, w: ops.sum(h) > 10, lambda h, w: (h @ w, w), (x, w))
        return long + ops.sum(h)

    fast = lamella.jit(grad(total, (0, 1)))
    inputs = np.ones((2, 256), "float32"), np.eye(256, dtype="float32") / 2
    tracemalloc.start()
    try:
        gradients, peak = fast(*inputs), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_close(gradients, grad(total, (0, 1))(*map(ops.array, inputs)))
    assert peak < 64 * inputs[1].nbytes


def test_a_rule_replaces_the_repeated_step(run):
    def rule(theta, state, x, extras, upstream):
        return 10 * upstream * extras, upstream * theta, None

    gradients = grad(lambda theta, xs: ops.sum(decaying(theta, xs, cell_grad=rule)[0]), (0, 1))
    assert_close(run(gradients, 0.5, ONE_TO_SIX[:3]), (40, np.zeros(3)))


def test_a_repeated_step_replays_its_draws_and_not_its_effects(run):
    def results(loop):
        seed, steps = random.SeedGenerator(1), lamella.Variable(0, trainable=False)

        def step(w, h, x):
            steps.assign_add(1)
            return random.dropout(tanh_step(w, h, x), 0.3, seed=seed), None

        def total(xs, w):
            return ops.sum(loop(step, w, xs[:, 0], ops.swapaxes(xs, 0, 1)))

        return run(value_and_grad(total, (0, 1)), floats(9, 5, 3), floats(3, 3), batched=1), steps, seed.state

    expected = results(lambda step, w, h, xs: ops.scan(lambda h, x: step(w, h, x), h, xs)[0])
    assert_close(results(lambda *arguments: ops.recurrent(*arguments)[1]), expected)
    assert expected[1].numpy() == 5


LOOPS = {
    "map": lambda draw: ops.map(lambda _: draw(), ops.zeros(4)),
    "fori": lambda draw: ops.fori_loop(0, 4, lambda i, a: a + draw() * ops.one_hot(i, 4), ops.zeros(4)),
    "while": lambda draw: ops.while_loop(
        lambda i, a: i < 4, lambda i, a: (i + 1, a + draw() * ops.one_hot(i, 4)), (0, ops.zeros(4))
    )[1],
    "cond": lambda draw: ops.map(lambda x: ops.cond(x > 0, draw, lambda: -draw()), ops.array([1, 0, 1, 0])),
}


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_each_step_draws_afresh_and_as_it_does_eagerly(loop):
    def draws(wrap):
        seed = random.SeedGenerator(3)
        function = wrap(lambda: loop(lambda: random.uniform((), seed=seed)))
        return np.concatenate([function(), function()])

    assert len(set(draws(lamella.jit))) == 8
    assert_same(draws(lamella.jit), draws(lambda function: function))


def test_a_layer_in_a_fold_has_one_set_of_weights_and_adds_its_losses():
    class Folded(lamella.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(3, "tanh", activity_regularizer="l2")

        def call(self, x):
            return ops.foldl(lambda h, x: self.dense(h + x), ops.swapaxes(x, 0, 1))

    def trained(**options):
        lamella.utils.set_random_seed(0)
        model = Folded()
        model.compile("sgd", "mse", **options)
        history = model.fit(floats(20, 4, 3), floats(20, 3), batch_size=8, epochs=2, verbose=0)
        return history.history, model.get_weights()

    assert len(trained()[1]) == 2
    assert_close(trained(), trained(run_eagerly=True))


def test_a_size_that_depends_on_data_needs_no_new_code(compiled):
    def positive_mean(x):
        kept = ops.take(ops.ravel(x), ops.flatnonzero(x > 0)) + ops.zeros(ops.flatnonzero(x > 0).shape)
        return ops.mean(kept), kept

    fast = lamella.jit(grad(positive_mean, has_aux=True))
    for seed in range(4):
        x = floats(4, 5, seed=seed)
        assert_close(fast(x), ((x > 0) / (x > 0).sum(), x[x > 0]))
    assert len(compiled()) == 1
    with pytest.raises(errors.ShapeError, match="max"):
        lamella.jit(lambda x: ops.max(ops.flatnonzero(x)))(np.zeros(3))
    with pytest.warns(errors.EagerWarning, match="depends on data"):
        assert lamella.jit(lambda x: len(ops.flatnonzero(x)))(np.float32([1, 0, 2])).item() == 2


def scanned_logarithm(w, xs):
    return ops.scan(lambda total, x: (total + x * ops.log(w), None), 3 * w, xs)[0]


def mapped_logarithm(w, xs):
    return 3 * w + ops.sum(ops.vectorized_map(lambda x: x * ops.log(w), xs))


@pytest.mark.parametrize("function", [scanned_logarithm, mapped_logarithm])
@pytest.mark.parametrize("lengths", [[0], [2, 3, 0, 4]], ids=["fixed", "varying"])
def test_a_loop_of_no_steps_adds_nothing_to_a_gradient(function, lengths):
    slope = lamella.jit(grad(function))
    for length in lengths:
        w = ops.array(2.0 if length else 0.0)
        assert_close(slope(w, ops.ones(length)), 3 + length / 2)
