import csv
import math

import numpy as np
import pytest

import lamella
from lamella import callbacks as cb
from lamella.models.callbacks import CallbackList

X = np.ones((1, 1), "float32")
CURVE = [5, 4, 4.5, 3.95, 4.2, 3, 3.5, 3.4, 3.3, 3.2, 3.6, 3.7]


def linear(start=0.0, framework=lamella, rate=0.25, **options):
    model = framework.Sequential([framework.Input((1,)), framework.layers.Dense(1, use_bias=False)])
    model.set_weights([start * X])
    model.compile(framework.optimizers.SGD(rate), "mse", **options)
    return model


def fit(model, *callbacks, epochs=3, **options):
    options = {"validation_data": (X, 0 * X)} | options
    return model.fit(X, X, epochs=epochs, callbacks=list(callbacks), verbose=0, **options).history


def replay(framework, callback, values):
    """The epochs run, the rates and the last kernel, when the logs hold `values` and the kernel is the epoch."""
    model, rates = linear(framework=framework), []
    model.stop_training = False
    callback.set_model(model)
    callback.on_train_begin()
    for epoch, value in enumerate(values):
        callback.on_epoch_begin(epoch, {})
        model.set_weights([epoch * X])
        callback.on_epoch_end(epoch, logs := {"val_loss": value})
        rates.append(logs.get("learning_rate", 0))
        if model.stop_training:
            break
    callback.on_train_end()
    return [*rates, model.get_weights()[0].item()]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("EarlyStopping", {}),
        ("EarlyStopping", {"patience": 2, "restore_best_weights": True}),
        ("EarlyStopping", {"patience": 2, "min_delta": 0.1}),
        ("EarlyStopping", {"patience": 3, "baseline": 3.5, "restore_best_weights": True}),
        ("EarlyStopping", {"patience": 1, "start_from_epoch": 4}),
        ("EarlyStopping", {"patience": 3, "mode": "max", "restore_best_weights": True}),
        ("ReduceLROnPlateau", {"patience": 1, "factor": 0.5}),
        ("ReduceLROnPlateau", {"patience": 1, "cooldown": 2, "min_delta": 0.1}),
        ("ReduceLROnPlateau", {"patience": 2, "cooldown": 3, "min_lr": 0.01, "mode": "max"}),
        ("LearningRateScheduler", {"schedule": lambda epoch, rate: rate * 0.9}),
        ("LearningRateScheduler", {"schedule": lambda epoch: 1 / (epoch + 1)}),
    ],
)
def test_decisions_match_keras(keras, name, options):
    ours, theirs = (replay(x, getattr(x.callbacks, name)(**options), CURVE) for x in (lamella, keras))
    assert ours == pytest.approx(theirs)


def test_early_stopping_restores_without_firing_and_forgets_between_fits():
    stopper = cb.EarlyStopping(patience=9, restore_best_weights=True)
    for start, expected in (0, 0.5), (0.5, 0.75):
        fit(model := linear(start), stopper)
        assert model.get_weights()[0] == expected


def test_a_nan_is_never_the_best():
    assert replay(lamella, cb.EarlyStopping(patience=5, restore_best_weights=True), [math.nan, 2, 1, 3])[-1] == 2


@pytest.mark.parametrize(
    ("metric", "monitor", "expected"),
    [
        ("mae", "val_mae", "min"),
        ("acc", "acc", "max"),
        (lamella.metrics.Recall(name="lost"), "val_lost", "max"),
        (lamella.metrics.MeanAbsoluteError(name="score"), "score", "min"),
    ],
)
def test_the_direction_follows_from_the_metric(metric, monitor, expected):
    fit(linear(metrics=[metric], run_eagerly=True), stopper := cb.EarlyStopping(monitor), epochs=1)
    assert stopper._direction() == expected


def test_a_missing_monitor_is_an_error_but_a_skipped_validation_is_not():
    model = linear(metrics=[lamella.metrics.MeanMetricWrapper(lambda t, p: t - p, "gap")], run_eagerly=True)
    with pytest.raises(ValueError, match=r"'val_acc'.*: gap, loss, val_gap, val_loss"):
        fit(model, cb.EarlyStopping("val_acc"))
    with pytest.raises(ValueError, match="Pass `validation_data`"):
        fit(model, cb.ReduceLROnPlateau(), validation_data=None)
    with pytest.raises(ValueError, match="rise or fall"):
        fit(model, cb.EarlyStopping("gap"))
    assert len(fit(linear(), cb.EarlyStopping(), epochs=9, validation_freq=2)["loss"]) == 4


def test_built_in_callbacks_neither_retrace_nor_watch_batches(tmp_path):
    def traces(*callbacks):
        calls = []
        model = linear()
        model.compile("sgd", lambda t, p: calls.append(0) or (t - p) ** 2)
        fit(model, *callbacks, epochs=5)
        return len(calls)

    callbacks = [
        cb.EarlyStopping(patience=9, restore_best_weights=True),
        cb.ReduceLROnPlateau(patience=1),
        cb.LearningRateScheduler(lambda epoch, rate: rate / 2),
        cb.CSVLogger(tmp_path / "log.csv"),
        cb.ModelCheckpoint(tmp_path / "a.weights.h5", save_weights_only=True),
    ]
    assert traces(*callbacks) == traces()
    assert not CallbackList([*callbacks, cb.LambdaCallback(on_epoch_end=print)], None).watch_batches("train")


def test_a_new_rate_reaches_the_compiled_step():
    history = fit(model := linear(), cb.LearningRateScheduler(lambda epoch: [0.25, 0, 0.5][epoch]))
    assert (history["loss"], history["learning_rate"]) == ([1, 0.25, 0.25], [0.25, 0, 0.5])
    model.compile(lamella.optimizers.SGD(lambda step: 0.1), "mse")
    with pytest.raises(TypeError, match="not a schedule"):
        fit(model, cb.ReduceLROnPlateau())


def test_lambda_callback():
    seen = []
    hooks = {"on_batch_end": lambda batch, logs: seen.append(logs["loss"])}
    fit(linear(), cb.LambdaCallback(lambda epoch, logs: seen.append(str(epoch)), **hooks), epochs=2)
    assert seen == ["0", 1, "1", 0.25]


@pytest.mark.parametrize(
    ("pattern", "options", "kernels"),
    [
        ("{epoch:02d}-{val_loss:.2f}", {}, {"01-0.25": 0.5, "02-0.56": 0.75, "03-0.77": 0.875}),
        ("best", {"save_best_only": True}, {"best": 0.5}),
        ("{epoch}", {"save_best_only": True, "monitor": "loss", "initial_value_threshold": 0.1}, {"3": 0.875}),
        ("{epoch}-{batch}", {"save_freq": 2}, {"2-1": 0.75}),
    ],
)
def test_checkpoints(tmp_path, pattern, options, kernels):
    fit(
        model := linear(), cb.ModelCheckpoint(tmp_path / f"new/{pattern}.weights.h5", save_weights_only=True, **options)
    )
    found = {}
    for file in (tmp_path / "new").iterdir():
        model.load_weights(file)
        found[file.name.removesuffix(".weights.h5")] = model.get_weights()[0].item()
    assert found == kernels


def test_csv_columns_stay_aligned_and_names_stay_text(tmp_path):
    file = tmp_path / "log.csv"
    fit(linear(), cb.CSVLogger(file, ";"), epochs=2, validation_freq=2)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes())
    extra = cb.LambdaCallback(on_epoch_end=lambda _, logs: logs.update({"=é": -1.5, "note": "@x", "v": np.arange(2)}))
    fit(linear(), extra, cb.CSVLogger(file, ";", append=True), epochs=3, initial_epoch=2)
    assert list(csv.reader(file.read_text("utf-8").splitlines(), delimiter=";")) == [
        ["epoch", "loss", "val_loss", "'=é", "note", "v"],
        ["0", "1.0", "NA", "NA", "NA", "NA"],
        ["1", "0.25", "0.5625", "NA", "NA", "NA"],
        ["2", "1.0", "0.25", "-1.5", "'@x", "[0, 1]"],
    ]
    with pytest.raises(ValueError, match="separator"):
        fit(linear(), cb.CSVLogger(file, append=True))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cb.ModelCheckpoint("best.weights.h5"), "save_weights_only=False"),
        (lambda: cb.ModelCheckpoint("a.weights.h5", save_weights_only=True, save_freq=0), "save_freq=0"),
        (lambda: cb.EarlyStopping(mode="up"), "mode='up'"),
        (lambda: cb.ReduceLROnPlateau(factor=1), "factor=1"),
        (lambda: cb.LambdaCallback(on_epoch_ned=print), "Did you mean 'on_epoch_end'"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
