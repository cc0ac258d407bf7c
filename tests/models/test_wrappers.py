"""Models as scikit-learn estimators."""

import random
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import estimator_checks_generator

from lamella import Input, Model, Sequential, errors, losses, optimizers
from lamella.layers import Dense, Dropout
from lamella.wrappers import SKLearnClassifier, SKLearnRegressor, SKLearnTransformer
from tests.helpers import assert_close, assert_same, floats

X = floats(120, 3)
NAMES = np.array(["wren", "auk", "owl"])[X.argmax(1)]
QUICK = {"epochs": 20, "batch_size": 60}


def linear(X, y, loss="categorical_crossentropy", activation="softmax", units=None, rate=0.1, eager=False):
    model = Sequential([Input(X.shape[1:]), Dense(units or y.shape[1], activation)])
    model.compile(optimizers.Adam(rate), loss, run_eagerly=eager)
    return model


def classifier(**options):
    return SKLearnClassifier(linear, model_kwargs=options, fit_kwargs=QUICK, random_state=0)


NUMBERS = {"loss": "mse", "activation": None}
ESTIMATORS = [
    SKLearnClassifier(linear, model_kwargs={"rate": 0.3}),
    SKLearnRegressor(linear, model_kwargs=NUMBERS),
    SKLearnTransformer(linear, model_kwargs=NUMBERS),
]
INAPPLICABLE = dict.fromkeys(
    [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")],
    "a row with a weight of 2 is in one batch, and counts as one row of its mean",
)
CHECKS = [
    case
    for estimator in ESTIMATORS
    for case in estimator_checks_generator(estimator, expected_failed_checks=INAPPLICABLE, mark="xfail")
]


def named(x):
    """scikit-learn's own ids hold addresses, which differ between parallel workers."""
    return getattr(getattr(x, "func", x), "__name__", type(x).__name__)


@pytest.mark.parametrize(("estimator", "check"), CHECKS, ids=named)
def test_estimator_checks(estimator, check, request):
    """Most need no skill, and one eager step is quicker than compiling."""
    learns = re.search("_train|_classes|_one_label", request.node.name)
    steps = {"epochs": 15 if learns else 1, "batch_size": 200}
    check(clone(estimator).set_params(model_kwargs=estimator.model_kwargs | {"eager": not learns}, fit_kwargs=steps))


def test_a_parallel_search_over_a_pipeline_with_a_table_and_text_labels():
    def network(X, y, rate):  # local, so that the workers get it by value
        model = Sequential([Input(X.shape[1:]), Dense(y.shape[1], "softmax")])
        model.compile(optimizers.Adam(rate), "categorical_crossentropy")
        return model

    table, labels = pd.DataFrame(100 * X, columns=list("abc")), pd.Series(NAMES, dtype="category")
    pipeline = make_pipeline(StandardScaler(), SKLearnClassifier(network, fit_kwargs=QUICK, random_state=0))
    grid = {"sklearnclassifier__model_kwargs": [{"rate": 1e-6}, {"rate": 0.1}]}
    search = GridSearchCV(pipeline.set_output(transform="pandas"), grid, cv=2, n_jobs=2, error_score="raise")
    assert search.fit(table, labels).best_index_ == 1
    assert search.best_score_ > 0.85 and (search.predict(table) == NAMES).mean() > 0.9
    assert list(search.best_estimator_[-1].feature_names_in_) == ["a", "b", "c"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": "sparse_categorical_crossentropy"},
        {"loss": losses.SparseCategoricalCrossentropy(from_logits=True), "activation": None},
        {"loss": "binary_crossentropy", "activation": "sigmoid", "units": 1},
        {"loss": losses.BinaryCrossentropy(from_logits=True), "activation": None, "units": 1},
        {"loss": losses.CategoricalCrossentropy(from_logits=True)},
        {"loss": losses.BinaryCrossentropy(from_logits=True), "activation": "sigmoid", "units": 1},
    ],
)
def test_probabilities_are_those_that_the_loss_sees(options):
    labels = np.where(X[:, 0] > 0.3, "yes", "no")
    estimator = classifier(**options).fit(X, labels, validation_data=(X, labels))
    assert_close(log_loss(labels, estimator.predict_proba(X)), estimator.history_.history["val_loss"][-1])
    assert estimator.score(X, labels) > 0.9 and roc_auc_score(labels, estimator.decision_function(X)) > 0.98
    assert_same(estimator.decision_function(X) > 0, estimator.predict(X) == "yes")


def test_logits_of_a_binary_loss_each_get_a_sigmoid():
    raw = classifier(loss=losses.BinaryCrossentropy(from_logits=True), activation=None).fit(X, NAMES)
    squashed = classifier(loss="binary_crossentropy", activation="sigmoid").fit(X, NAMES)
    assert_close(raw.predict_proba(X), squashed.predict_proba(X), 1e-4)


@pytest.mark.parametrize("end", [lambda y: y[:, 0], lambda y: {"odds": y}])
def test_the_output_may_be_a_vector_or_in_a_dict(end):
    model = Model(x := Input((3,)), end(Dense(1)(x)))
    model.compile(optimizers.Adam(0.1), losses.BinaryCrossentropy(from_logits=True), run_eagerly=True)
    assert SKLearnClassifier(model, fit_kwargs=QUICK, random_state=0).fit(X, X[:, 0] > 0).score(X, X[:, 0] > 0) > 0.9


@pytest.mark.parametrize("options", [{"loss": "hinge", "units": 1}, {"loss": "mse"}])
def test_other_scores_classify_but_are_no_probabilities(options):
    estimator = classifier(activation=None, **options).fit(X, X[:, 0] > 0)
    assert estimator.score(X, X[:, 0] > 0) > 0.9
    with pytest.raises(ValueError, match="not probabilities"):
        estimator.predict_proba(X)


def test_weights_go_by_label_and_by_row():
    labels = X.argmax(1) + 1
    by_label = classifier().fit(X, labels, class_weight={1: 5.0, 2: 1.0, 3: 0.5}).predict_proba(X)
    assert_close(by_label, classifier().fit(X, labels, np.array([0, 5, 1, 0.5])[labels]).predict_proba(X))
    assert abs(by_label - classifier().fit(X, labels).predict_proba(X)).max() > 0.1
    with pytest.raises(ValueError, match=r"class_weight=\{0\}, but expected labels among \[1, 2, 3\]"):
        classifier().fit(X, labels, class_weight={0: 2.0})


def test_balanced_classes():
    labels = np.where(np.arange(120) < 20, "rare", "usual")
    balanced, by_hand = (classifier().fit(X, labels, class_weight=x) for x in ("balanced", {"rare": 3, "usual": 0.6}))
    assert_close(balanced.predict_proba(X), by_hand.predict_proba(X))


@pytest.mark.parametrize("option", [{"class_weight": "even"}, {"validation_data": iter([(X, NAMES)] * 2)}])
def test_bad_options(option):
    with pytest.raises(ValueError, match=f"SKLearnClassifier got {next(iter(option))}=.*(balanced|X, y)"):
        classifier().fit(X, NAMES, **option)


def test_a_copy_keeps_frozen_layers_and_what_is_spared_from_decay():
    model = Sequential([Input((3,)), Sequential([Dense(2)], trainable=False), Dense(1, bias_initializer="ones")])
    model.compile(optimizers.SGD(0.1, weight_decay=1.0), lambda y, guess: 0 * guess, run_eagerly=True)
    model.optimizer.exclude_from_weight_decay([model.weights[-1]])
    *frozen, _, bias = SKLearnRegressor(model).fit(X, X[:, 0]).model_.get_weights()
    assert_same(frozen, model.get_weights()[:2])
    assert bias == 1


def test_a_given_model_is_copied_and_a_warm_start_goes_on():
    model = linear(X, X, lambda y, guess: (y - guess) ** 2, None, rate=1e-4)
    before, options = model.get_weights(), {"epochs": 1}
    cold, warm = (SKLearnRegressor(model, start, fit_kwargs=options).fit(X, X).fit(X, X) for start in (False, True))
    assert [int(x.optimizer.iterations) for x in (model, cold.model_, warm.model_)] == [0, 4, 8]
    assert_close(warm.model_.get_weights(), before, 1e-3)
    assert abs(cold.model_.get_weights()[0] - before[0]).max() > 0.1
    assert_close(cold.model_.optimizer.learning_rate, 1e-4, 1e-9)
    assert_same(model.get_weights(), before)
    assert len(cold.fit(X, X, epochs=2).history_.epoch) == 2 and options == {"epochs": 1}


def test_a_warm_start_keeps_the_classes():
    estimator = classifier().set_params(warm_start=True).fit(X, NAMES)
    assert list(estimator.fit(X[NAMES == "owl"], NAMES[NAMES == "owl"]).classes_) == ["auk", "owl", "wren"]
    with pytest.raises(ValueError, match="emu"):
        estimator.fit(X[:2], ["owl", "emu"])


def test_random_state_fixes_a_fit_and_leaves_the_global_generators_alone():
    model = Sequential([Input((3,)), Dropout(0.5), Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    before = random.getstate(), np.random.get_state()[1].tolist()
    a, b, c = (SKLearnRegressor(model, random_state=seed).fit(X, X[:, 0]).predict(X) for seed in (1, 1, 2))
    assert (a == b).all() and (a != c).all()
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_a_transformer_names_its_columns():
    step = SKLearnTransformer(linear, model_kwargs={"loss": "mse"}).set_output(transform="pandas")
    assert list(step.fit_transform(X, X[:, :2])) == ["sklearntransformer0", "sklearntransformer1"]


def test_bad_models():
    for model in Sequential([Input((3,)), Dense(3)]), lambda X, y: None, "mlp":
        with pytest.raises(ValueError, match="expected a compiled model"):
            SKLearnClassifier(model).fit(X, NAMES)
    with pytest.raises(ValueError, match="unless `model` is a function"):
        SKLearnClassifier(linear(X, X), model_kwargs={"units": 3}).fit(X, NAMES)
    estimator = classifier(units=2).fit(X, X[:, 0] > 0)
    with pytest.raises(errors.ShapeError, match="2 outputs, but expected one for each of 3 classes"):
        estimator.fit(X, NAMES)
    with pytest.raises(NotFittedError):
        estimator.predict(X)


def test_the_extras_load_only_when_asked_for():
    script = """
import sys, lamella
assert not {"sklearn", "onnx", "matplotlib"} & sys.modules.keys()
sys.modules["sklearn"] = None
lamella.wrappers.SKLearnClassifier
"""
    assert "[sklearn]" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
