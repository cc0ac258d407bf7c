import numpy as np
import pytest

import lamella
from lamella import Variable, errors, optimizers
from tests.helpers import assert_close, assert_same, classifier, labelled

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
        (lambda: optimizers.get("adamm"), "Did you mean 'Adam"),
        (lambda: optimizers.Adam(lr=0.1), "Adam: Unknown argument 'lr'"),
        (lambda: optimizers.Adam(-1), "learning_rate=-1"),
        (lambda: optimizers.Adam(beta_1=1), "beta_1=1"),
        (lambda: optimizers.Adamax(beta_2=-0.1), "beta_2=-0.1"),
        (lambda: optimizers.SGD(clipnorm=1, clipvalue=1), "one positive limit"),
        (lambda: optimizers.SGD().apply([None], [Variable(1.0)]), "no gradient for any"),
        (lambda: optimizers.SGD().apply([[1.0]], [Variable(1.0)]), r"gradient of shape \(1,\)"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()
