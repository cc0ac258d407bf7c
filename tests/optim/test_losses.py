"""Losses and metrics against Keras."""

import numpy as np
import pytest
from scipy import special

import lamella
from lamella import errors, losses, metrics, ops
from lamella.core.convert import with_mask
from tests.helpers import assert_close, floats

SCORES = 2 * floats(6, 3, 4)
CLASSES = floats(6, 3, 4, seed=1).argmax(-1)
ONE_HOT = np.eye(4, dtype="float32")[CLASSES]
REAL = floats(6, 3, 4, seed=2), SCORES
SHARES = ONE_HOT, special.softmax(SCORES, -1)
BITS = ONE_HOT, special.expit(SCORES)

SHARED = [
    *((name, {}, REAL) for name in ("MeanSquaredError", "MeanAbsoluteError", "MeanAbsolutePercentageError")),
    ("CategoricalCrossentropy", {}, SHARES),
    ("CategoricalCrossentropy", {"from_logits": True, "label_smoothing": 0.1}, (ONE_HOT, SCORES)),
    ("SparseCategoricalCrossentropy", {}, (CLASSES, SHARES[1])),
    ("SparseCategoricalCrossentropy", {"from_logits": True}, (CLASSES[..., None], SCORES)),
    ("BinaryCrossentropy", {}, BITS),
    ("BinaryCrossentropy", {"from_logits": True, "label_smoothing": 0.2}, (ONE_HOT, SCORES)),
]
LOSSES = [
    *SHARED,
    *((name, {}, REAL) for name in ("MeanSquaredLogarithmicError", "LogCosh", "Huber")),
    *((name, {}, SHARES) for name in ("Poisson", "KLDivergence")),
    *(("Huber", {"delta": 0.3, "reduction": how}, REAL) for how in ("sum", None, "mean_with_sample_weight")),
    ("SparseCategoricalCrossentropy", {"ignore_class": -1}, (CLASSES - 1, SHARES[1])),
    *((name, {}, (ONE_HOT, SCORES)) for name in ("Hinge", "SquaredHinge", "CategoricalHinge")),
    ("Hinge", {"reduction": "sum"}, (2 * ONE_HOT - 1, SCORES)),
    ("CosineSimilarity", {}, REAL),
    ("BinaryFocalCrossentropy", {}, BITS),
    (
        "BinaryFocalCrossentropy",
        {"apply_class_balancing": True, "gamma": 0.5, "from_logits": True, "label_smoothing": 0.1},
        (ONE_HOT, SCORES),
    ),
    ("CategoricalFocalCrossentropy", {"gamma": 1.5}, SHARES),
    (
        "CategoricalFocalCrossentropy",
        {"alpha": np.float32([1, 2, 3, 4]), "from_logits": True, "label_smoothing": 0.1},
        (ONE_HOT, SCORES),
    ),
    ("Dice", {}, BITS),
    ("Dice", {"axis": -1}, BITS),
]
METRICS = [
    *SHARED,
    ("RootMeanSquaredError", {}, REAL),
    ("Accuracy", {}, (CLASSES, SCORES.argmax(-1))),
    ("BinaryAccuracy", {"threshold": 0.7}, BITS),
    ("CategoricalAccuracy", {}, SHARES),
    ("SparseCategoricalAccuracy", {}, (CLASSES, SCORES)),
    ("TopKCategoricalAccuracy", {"k": 2}, (ONE_HOT[:, 0], SCORES[:, 0])),
    ("SparseTopKCategoricalAccuracy", {"k": 2}, (CLASSES[:, 0], SCORES[:, 0])),
    ("Precision", {}, (ONE_HOT[:, 0, :1], BITS[1][:, 0, :1])),
    ("Recall", {"thresholds": [0.2, 0.6]}, (ONE_HOT[:, 0, 0], BITS[1][:, 0, 0])),
    ("CosineSimilarity", {}, REAL),
    ("Mean", {}, (SCORES,)),
    ("Sum", {}, (SCORES[:, 0, 0],)),
]


def name_of(case):
    return f"{case[0]}{case[1] or ''}"


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("case", LOSSES, ids=name_of)
def test_losses_match_keras(case, weighted, run, keras):
    (name, options, (y_true, y_pred)), jax = case, pytest.importorskip("jax")
    ours, theirs = (getattr(framework.losses, name)(**options) for framework in (lamella, keras))
    weights = abs(floats(6, 3)) if weighted else None
    assert ours.name == theirs.name
    value, gradient = run(
        lambda p, t: (ours(t, p, weights), lamella.grad(lambda p: ops.sum(ours(t, p, weights)))(p)), y_pred, y_true
    )
    assert_close(value, theirs(y_true, y_pred, weights))
    assert_close(gradient, jax.grad(lambda p: theirs(y_true, p, weights).sum())(y_pred), 1e-4)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("case", METRICS, ids=name_of)
def test_metrics_match_keras(case, weighted, run, keras):
    name, options, data = case
    ours, theirs = (getattr(framework.metrics, name)(**options) for framework in (lamella, keras))
    for rows in slice(4), slice(4, 6):
        batch = [part[rows] for part in data]
        weights = abs(floats(*data[-1].shape[: 1 + (data[-1].ndim > 2)]))[rows] if weighted else None
        assert_close(
            run(lambda *parts, w=weights: ours(*parts, sample_weight=w), *batch), theirs(*batch, sample_weight=weights)
        )
    ours.reset_state()
    assert not ours.result().numpy().any()


def test_masked_steps_do_not_count():
    y_pred = with_mask(ops.array([[[1.0], [3.0], [np.nan]]]), [[True, True, False]])
    assert_close([kind.MeanSquaredError()(np.zeros((1, 3, 1)), y_pred) for kind in (losses, metrics)], [5, 5])


def test_dice_leaves_out_masked_steps():
    y_pred = with_mask(ops.array([[[1.0], [0.5], [np.nan]]]), [[True, True, False]])
    assert_close([losses.Dice(axis=axis)(np.ones((1, 3, 1)), y_pred) for axis in (None, (1, 2))], [1 / 7] * 2)


@pytest.mark.parametrize("loss", [losses.BinaryFocalCrossentropy, losses.CategoricalFocalCrossentropy])
def test_focal_losses_learn_from_extreme_logits(loss, run):
    function = loss(alpha=1.0, gamma=0.5, from_logits=True, reduction="sum")
    gradient = run(lamella.grad(lambda z: function([[1, 0], [1, 0]], z)), np.float32([[200, -200], [-200, 200]]))
    assert_close(np.sign(np.round(gradient.numpy(), 3)), np.array([[0, 0], [-1, 1]]))


def test_crossentropy_uses_the_logits_behind_an_activation(run):
    def both(z):
        return losses.sparse_categorical_crossentropy([0], ops.softmax(z)), losses.binary_crossentropy(
            [0], ops.sigmoid(z[:, 1:])
        )

    assert_close(run(both, np.float32([[0, 200]])), [np.array([200])] * 2)


@pytest.mark.parametrize(
    ("loss", "y_true", "error", "message"),
    [
        ("sparse_categorical_crossentropy", [2], errors.OutOfRangeError, "label 2.* from 0 to 1"),
        ("sparse_categorical_crossentropy", [-1], errors.OutOfRangeError, "label -1"),
        ("sparse_categorical_crossentropy", [0.5], errors.OutOfRangeError, "label 0.5"),
        ("sparse_categorical_crossentropy", [[0, 1]], errors.ShapeError, "one-hot"),
        ("categorical_crossentropy", [1], errors.ShapeError, "use `sparse_categorical_crossentropy`"),
        ("binary_crossentropy", [[0, 2]], errors.OutOfRangeError, "label 2"),
        ("binary_focal_crossentropy", [[0, 2]], errors.OutOfRangeError, "focal_crossentropy got the label 2"),
        ("categorical_focal_crossentropy", [1], errors.ShapeError, "one-hot"),
        ("mse", [1], errors.ShapeError, "targets of shape"),
    ],
)
def test_bad_targets(loss, y_true, error, message, run):
    with pytest.raises(error, match=message):
        run(losses.get(loss), np.array(y_true), np.float32([[0.5, 0.5]]))
