import numpy as np
import pytest

import lamella
from lamella import Variable, errors, optimizers
from lamella.optimizers import schedules
from tests.helpers import assert_close, assert_same, classifier, labelled, line

SETTINGS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "clipvalue": 0.05}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "clipnorm": 0.1}),
    ("Adam", {}),
    ("Adam", {"learning_rate": 0.02, "amsgrad": True, "beta_2": 0.9, "global_clipnorm": 0.1}),
    ("AdamW", {}),
    ("AdamW", {"learning_rate": 0.01, "weight_decay": 0.5}),
    ("Adamax", {}),
    ("Adamax", {"learning_rate": 0.01, "beta_1": 0.5, "beta_2": 0.8, "epsilon": 1e-3, "global_clipnorm": 0.1}),
    ("Nadam", {}),
    ("Adagrad", {"learning_rate": 0.1, "use_ema": True, "ema_momentum": 0.8}),
]
RULES = [
    *((name, {}) for name in ("Adagrad", "Adadelta", "Lion")),
    ("Adagrad", {"initial_accumulator_value": 0.5, "epsilon": 0.1}),
    ("Adadelta", {"learning_rate": 1.0, "rho": 0.5, "epsilon": 0.01}),
    ("Lion", {"learning_rate": 0.1, "beta_1": 0.5, "beta_2": 0.7, "weight_decay": 0.1}),
    ("Nadam", {"learning_rate": 0.1, "beta_1": 0.7, "beta_2": 0.8, "gradient_accumulation_steps": 2}),
    ("SGD", {"use_ema": True, "ema_momentum": 0.7, "ema_overwrite_frequency": 3}),
    ("AdamW", {"learning_rate": "schedule", "gradient_accumulation_steps": 3, "clipnorm": 0.5}),
    ("Adam", {"use_ema": True, "ema_overwrite_frequency": 2, "gradient_accumulation_steps": 2}),
]
SCHEDULES = [
    *((name, (0.5, 7, 0.6, stairs)) for name in ("ExponentialDecay", "InverseTimeDecay") for stairs in (False, True)),
    ("PolynomialDecay", (0.5, 20)),
    ("PolynomialDecay", (0.5, 8, 0.1, 0.5, True)),
    ("PiecewiseConstantDecay", ([3, 10], [1.0, 0.5, 0.1])),
    ("CosineDecay", (0.5, 30)),
    ("CosineDecay", (0.1, 20, 0.2, "warm", 0.9, 6)),
    ("CosineDecayRestarts", (0.5, 4)),
    ("CosineDecayRestarts", (0.5, 8, 1.0, 0.7, 0.1)),
]


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(("name", "options"), SETTINGS, ids=str)
def test_twenty_steps_match_keras_which_loads_the_file(name, options, eager, keras, tmp_path):
    (x, y), ours, theirs, reloaded = labelled(37), classifier(), classifier(keras), classifier(keras)
    theirs.set_weights(ours.get_weights())
    for model, framework in (ours, lamella), (theirs, keras), (reloaded, keras):
        optimizer = getattr(framework.optimizers, name)(**options)
        model.compile(
            optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], run_eagerly=eager and model is ours
        )
    logs = [model.fit(x, y, 8, epochs=4, shuffle=False, verbose=0).history for model in (ours, theirs)]
    assert int(ours.optimizer.iterations) == 20
    assert_close(*logs)
    assert_close(ours.get_weights(), theirs.get_weights())
    assert_close(ours.optimizer.variables, [v.numpy() for v in theirs.optimizer.variables])

    ours.save_weights(tmp_path / "m.weights.h5")
    reloaded.optimizer.build(reloaded.trainable_variables)
    reloaded.load_weights(tmp_path / "m.weights.h5")
    assert_same(reloaded.get_weights(), ours.get_weights())
    assert_close([v.numpy() for v in reloaded.optimizer.variables], ours.optimizer.variables, 0)


@pytest.mark.parametrize(("name", "options"), RULES, ids=str)
def test_each_step_matches_keras(name, options, run, keras):
    gradients, found = np.random.default_rng(0).standard_normal((10, 2, 3), "float32"), []
    for framework in lamella, keras:
        schedule = framework.optimizers.schedules.CosineDecay(0.1, 12)
        optimizer = getattr(framework.optimizers, name)(
            **{key: schedule if value == "schedule" else value for key, value in options.items()}
        )
        weights, states = [framework.Variable(np.float32([0.1, -0.2, 0.3])) for _ in range(2)], []

        def step(g, optimizer=optimizer, weights=weights):
            optimizer.apply([g[0], g[1]], weights)

        for gradient in gradients:
            with pytest.importorskip("jax").disable_jit():  # or Keras compiles its branches at every step
                run(step, gradient) if framework is lamella else step(keras.ops.array(gradient))
            state = [*weights, *optimizer.variables, optimizer.iterations, optimizer.learning_rate]
            states.append([framework.ops.convert_to_numpy(x) for x in state])
        optimizer.finalize_variable_values(weights)
        found.append([states, [x.numpy() for x in weights]])
    assert_close(*found, 2e-6)


@pytest.mark.parametrize(("name", "arguments"), SCHEDULES, ids=str)
def test_schedules_match_keras(name, arguments, run, keras):
    ours, theirs = (getattr(framework.optimizers.schedules, name)(*arguments) for framework in (lamella, keras))
    expected = np.array(pytest.importorskip("jax").vmap(theirs)(np.arange(40)))
    assert_close(run(ours, np.arange(40)), expected, 1e-6)
    assert ours.get_config() == theirs.get_config()
    twin = optimizers.SGD.from_config(optimizers.SGD(ours).get_config())
    assert_close([twin.learning_rate, twin._learning_rate(9)], [expected[0], expected[9]], 1e-6)


@pytest.mark.cpu
@pytest.mark.parametrize(("name", "arguments"), dict(SCHEDULES).items(), ids=str)
def test_schedules_stay_in_native_code(name, arguments, compiled):
    rate, weight = getattr(schedules, name)(*arguments), Variable([1.0])
    optimizer = optimizers.Nadam(rate, use_ema=True, ema_overwrite_frequency=2, gradient_accumulation_steps=2)
    lamella.jit(lambda g: optimizer.apply([g], [weight]))(np.float32([1]))
    (executable,) = compiled()
    assert executable.job.updated


def test_restarts_and_stairs_come_on_time(run):
    starts = 10 * (3 ** np.arange(12) - 1) // 2
    assert_close(run(schedules.CosineDecayRestarts(1.0, 10, 3.0), starts), np.ones(12))
    assert_close(run(schedules.ExponentialDecay(1.0, 49, 0.5, True), 49 * np.arange(4)), 0.5 ** np.arange(4))
    assert_close(run(schedules.PolynomialDecay(1.0, 7, 0.0, cycle=True), 7 * np.arange(1, 9)), np.zeros(8))


def test_a_schedule_of_your_own_is_read_and_not_overwritten():
    class Halving(schedules.LearningRateSchedule):
        def __init__(self, first):
            self.first = first

        def __call__(self, step):
            return self.first * 0.5 ** lamella.ops.cast(step, "float32")

    model = line(0.0)
    model.compile(optimizers.SGD(Halving(1.0)), "mae")
    model.fit(np.ones((3, 1)), np.full(3, 9), 1, verbose=0)
    assert (model.get_weights()[0].item(), float(model.optimizer.learning_rate)) == (1.75, 0.125)
    with pytest.raises(TypeError, match="follows the schedule Halving"):
        model.optimizer.learning_rate = 0.1


def test_a_rate_that_is_not_finite_changes_nothing(run):
    weight, optimizer = Variable([1.0]), optimizers.SGD(lambda step: 1 / step)
    with pytest.raises(errors.NonFiniteError, match="learning rate is inf"):
        run(lambda g: optimizer.apply([g], [weight]), np.float32([1]))
    assert weight.item() == 1


def test_averages_keep_to_constraints_and_start_from_the_weight():
    early, late, optimizer = Variable([0.0]), Variable([5.0]), optimizers.SGD(1.0, use_ema=True, ema_momentum=0.5)
    early.constraint = lamella.ops.relu
    optimizer.apply([[1.0]], [early])
    optimizer.apply([[1.0], [1.0]], [early, late])
    optimizer.finalize_variable_values([early, late])
    assert (early.item(), late.item()) == (0, 4.5)


@pytest.mark.parametrize("name", ["Adagrad", "Nadam"])
def test_a_file_from_before_training_starts_the_optimizer_again(name, tmp_path):
    model, found = line(1.0), []
    model.compile(name, "mse")
    model.save_weights(tmp_path / "m.weights.h5")
    for _ in range(2):
        model.load_weights(tmp_path / "m.weights.h5")
        model.train_on_batch(np.ones((1, 1)), np.zeros(1))
        found.append([x.numpy() for x in model.weights + model.optimizer.variables])
    assert_same(*found)


def test_a_schedule_a_constraint_and_exclusion_from_decay(run):
    kept, decayed = Variable([1.0], name="bias"), Variable([1.0], name="kernel")
    kept.constraint = lambda w: lamella.ops.maximum(w, 0.85)
    optimizer = optimizers.SGD(lambda step: 0.1 / (step + 1), weight_decay=1.0)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    for expected in [0.9, 0.8], [0.85, 0.71], [0.85, 0.653]:
        run(lambda g: optimizer.apply_gradients([(g, kept), (g, decayed)]).value, np.float32([1]))
        assert_close([kept.item(), decayed.item()], expected)


def test_a_gradient_that_is_not_finite_changes_nothing(run):
    a, b, optimizer = Variable([1.0]), Variable([1.0], name="second"), optimizers.Adam()
    with pytest.raises(errors.NonFiniteError, match="gradient of 'second' is inf"):
        run(lambda g: optimizer.apply([g, g / 0], [a, b]), np.float32([1]))
    assert (a.item(), b.item(), int(optimizer.iterations)) == (1, 1, 0)


def test_config_and_names():
    optimizer = optimizers.get("AdamW")
    optimizer.learning_rate = 0.5
    twin = optimizers.AdamW.from_config(optimizer.get_config())
    assert (float(twin.learning_rate), twin.weight_decay) == (0.5, 0.004)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optimizers.get("Adamm"), "Did you mean 'Adam"),
        (lambda: optimizers.Adam(lr=0.1), "Adam: Unknown argument 'lr'"),
        (lambda: optimizers.Adam(-1), "learning_rate=-1"),
        (lambda: optimizers.Adam(beta_1=1), "beta_1=1"),
        (lambda: optimizers.Adamax(beta_2=-0.1), "beta_2=-0.1"),
        (lambda: optimizers.Adagrad(initial_accumulator_value=-1), "initial_accumulator_value=-1"),
        (lambda: optimizers.Lion(gradient_accumulation_steps=1), "at least 2"),
        (lambda: optimizers.SGD(use_ema=True, ema_momentum=2), "ema_momentum=2"),
        (lambda: optimizers.SGD(use_ema=True, ema_overwrite_frequency=1.5), "an integer"),
        (lambda: schedules.ExponentialDecay(0.1, 0, 0.5), "decay_steps=0"),
        (lambda: schedules.CosineDecay(0.1, 9, warmup_steps=3), "warmup_target=None"),
        (lambda: schedules.PiecewiseConstantDecay([1], [0.1]), "one more than"),
        (lambda: schedules.PiecewiseConstantDecay([2, 1], [3, 2, 1]), "rising steps"),
        (lambda: optimizers.SGD(clipnorm=1, clipvalue=1), "one positive limit"),
        (lambda: optimizers.SGD().apply([None], [Variable(1.0)]), "no gradient for any"),
        (lambda: optimizers.SGD().apply([[1.0]], [Variable(1.0)]), r"gradient of shape \(1,\)"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()
