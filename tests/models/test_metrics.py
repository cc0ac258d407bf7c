"""The metrics that keep counts, against Keras. Those that are means are tested with the losses."""

import numpy as np
import pytest
from scipy import special

import lamella
from lamella import errors, layers, metrics, ops
from lamella.core.convert import with_mask
from tests.helpers import assert_close, classifier, floats, labelled

LOGITS = 2 * floats(40, 4)
CLASSES = (LOGITS + 2 * floats(40, 4, seed=1)).argmax(-1)
HOT = np.eye(4, dtype="float32")[CLASSES]
BITS = HOT, special.expit(LOGITS)
ROUND = HOT, np.round(BITS[1] * 4) / 4  # on the thresholds, and at 0 and 1
REAL = LOGITS + 1, LOGITS + floats(40, 4, seed=2)
CASES = [
    ("AUC", {}, (HOT[:, 0], BITS[1][:, :1])),
    ("AUC", {"curve": "PR", "from_logits": True}, (HOT, LOGITS)),
    ("AUC", {"num_thresholds": 5, "summation_method": "minoring", "label_weights": [1, 2, 3, 4]}, ROUND),
    ("AUC", {"thresholds": [0.75, 0.1, 0.25, 0.6], "curve": "PR", "summation_method": "majoring"}, ROUND),
    ("AUC", {"num_thresholds": 9, "multi_label": True, "label_weights": [1, 2, 3, 4]}, BITS),
    ("TruePositives", {}, ROUND),
    ("TrueNegatives", {"thresholds": 0.3}, BITS),
    ("FalsePositives", {"thresholds": [0.7, 0.2]}, BITS),
    ("FalseNegatives", {}, BITS),
    ("Precision", {"top_k": 2}, ROUND),
    ("Recall", {"top_k": 2, "class_id": 1, "thresholds": [0.3, 0.8]}, BITS),
    ("F1Score", {}, BITS),
    ("F1Score", {"average": "micro", "threshold": 0.5}, ROUND),
    *(("F1Score", {"average": how}, BITS) for how in ("macro", "weighted")),
    ("R2Score", {"num_regressors": 3}, REAL),
    *(("R2Score", {"class_aggregation": how}, REAL) for how in (None, "variance_weighted_average")),
    ("MeanIoU", {"num_classes": 5}, (CLASSES, LOGITS.argmax(-1))),
    ("MeanIoU", {"num_classes": 4, "ignore_class": -1, "sparse_y_pred": False}, (CLASSES - 1, LOGITS)),
    ("IoU", {"num_classes": 4, "target_class_ids": [0, 2], "sparse_y_true": False}, (HOT, LOGITS.argmax(-1))),
]
each_case = pytest.mark.parametrize(("name", "options", "data"), CASES, ids=[f"{x[0]}{x[1]}" for x in CASES])


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
@each_case
def test_updates_match_keras(name, options, data, run, keras):
    keras.utils.clear_session(free_memory=False)
    ours, theirs = (getattr(framework.metrics, name)(**options) for framework in (lamella, keras))
    assert ours.name == theirs.name
    weights = np.arange(20) % 3 + 1  # whole, since Keras's IoU cuts off fractions
    for batch in [part[:20] for part in data], [*(part[20:] for part in data), weights]:
        expected = theirs(*batch[:2], *(w[:, None] if "class_id" in options else w for w in batch[2:]))
        assert_close(run(ours, *batch, batched=len(batch)), expected)
    ours.reset_state()
    assert not ours.result().numpy().any()
    assert_close(type(ours).from_config(ours.get_config())(*data), ours(*data))


@each_case
def test_masked_steps_do_not_count(name, options, data):
    if data[0].ndim < data[1].ndim and name == "AUC":
        data = data[0][:, None], data[1]
    kind, mask = getattr(metrics, name), np.arange(40) % 3 > 0
    true, pred = (part.astype("float32") for part in data)
    pred[~mask] = np.nan
    true, pred, steps = (x.reshape(8, 5, *x.shape[1:]) for x in (true, pred, mask))
    assert_close(kind(**options)(true, with_mask(ops.array(pred), steps)), kind(**options)(*(x[mask] for x in data)))


def test_fit_is_one_compiled_step(compiled):
    (x, y), model, weights = labelled(37), classifier(), abs(floats(37))
    y, scores = np.eye(3)[y], model.predict(x, verbose=0)
    plain = {
        "auc": lambda: metrics.AUC(name="auc", multi_label=True),
        "iou": lambda: metrics.MeanIoU(3, "iou", sparse_y_true=False, sparse_y_pred=False),
    }
    chosen = [*(make() for make in plain.values()), "f1_score", "cosine_similarity"]
    model.compile(lamella.optimizers.SGD(0.0), "categorical_focal_crossentropy", None, chosen, ["AUC", "r2_score"])
    before = len(compiled())
    logs = model.fit(x, y, 8, 2, 0, sample_weight=weights).history
    assert len(compiled()) == before + 1
    plain |= {"f1_score": metrics.F1Score, "cosine_similarity": metrics.CosineSimilarity}
    expected = {name: make()(y, scores) for name, make in plain.items()}
    expected |= {"AUC": metrics.AUC()(y, scores, weights), "r2_score": metrics.R2Score()(y, scores, weights)}
    assert_close({name: logs[name][-1] for name in expected}, expected)


def test_any_number_of_time_steps():
    model = lamella.Sequential([lamella.Input((None, 2)), layers.Dense(1, "sigmoid")])
    model.compile("sgd", "dice", metrics=["AUC", "r2_score"])
    for steps in 3, 7:
        x, y = floats(9, steps, 2), floats(9, steps, seed=1) > 0
        flat = y.ravel(), model.predict(x, verbose=0).ravel()
        assert_close(model.evaluate(x, y, 4, verbose=0)[1:], [metrics.AUC()(*flat), metrics.R2Score()(*flat)])


@pytest.mark.parametrize(
    ("make", "data", "expected"),
    [
        (metrics.R2Score, ([1e4, 1e4 + 1, 1e4 + 2], [1e4, 1e4 + 1, 1e4 + 3]), 0.5),
        (metrics.R2Score, ([0.1] * 7, [0.2] * 7), 0),
        (metrics.R2Score, ([0.1] * 7, [0.1] * 7), 1),
        (lambda: metrics.IoU(2, [1]), ([1, 1], [1, 0], [0.5, 1.5]), 0.25),
        (metrics.AUC, ([0, 1], [0.2, np.nan]), np.nan),
    ],
)
def test_hard_numbers(make, data, expected, run):
    assert_close(run(make(), *map(np.float32, data)), expected)


@pytest.mark.parametrize(
    ("make", "data", "error", "message"),
    [
        (metrics.AUC, ([0, 1], [-2, 0.5]), errors.OutOfRangeError, "from_logits"),
        (lambda: metrics.AUC(multi_label=True, num_labels=3), BITS, errors.ShapeError, "4 columns, but expected 3"),
        (lambda: metrics.AUC(label_weights=[1, 2]), BITS, ValueError, "each of 4 labels"),
        (lambda: metrics.AUC(curve="DET"), (), ValueError, "'ROC' or 'PR'"),
        (lambda: metrics.AUC(1), (), ValueError, "num_thresholds=1"),
        (lambda: metrics.TruePositives(2), (), ValueError, "thresholds=2"),
        (metrics.F1Score, ([[0], [1]], [[0.1], [0.9]]), ValueError, "one column"),
        (lambda: metrics.F1Score("binary"), (), ValueError, "average='binary'"),
        (lambda: metrics.MeanIoU(2), ([0, 255], [0, 1]), errors.OutOfRangeError, "label 255"),
        (lambda: metrics.MeanIoU(2), ([0, 1], [0, 0.75]), errors.OutOfRangeError, "prediction 0.75"),
        (lambda: metrics.MeanIoU(4), (CLASSES, LOGITS), errors.ShapeError, "sparse_y_pred=False"),
        (lambda: metrics.IoU(2, [2]), (), ValueError, "from 0 to 1"),
    ],
)
def test_bad_input(make, data, error, message, run):
    with pytest.raises(error, match=message):
        run(make(), *map(np.float32, data))
