"""Resuming from a backup or a checkpoint, against the run that was never interrupted."""

import itertools
import os
import random
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import lamella
from lamella import callbacks as cb
from lamella import layers, optimizers
from lamella.core.errors import DamagedFileError

X = np.random.default_rng(0).normal(size=(12, 2, 1)).astype("float32")
Y = X.sum(1)


class Reshuffled(lamella.utils.PyDataset):
    """Draws from Python's generator, NumPy's and its own."""

    def __init__(self):
        self.order, self.noise = list(range(12)), np.random.default_rng(0)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        rows = self.order[4 * index : 4 * index + 4]
        return X[rows], Y[rows] + self.noise.normal() + np.random.normal()

    def on_epoch_end(self):
        random.shuffle(self.order)


class Threaded(Reshuffled):
    workers = 3

    def __getitem__(self, index):
        rows = self.order[4 * index : 4 * index + 4]
        return X[rows], Y[rows]


class Unseeded(layers.Layer):
    def call(self, x):
        return x * lamella.random.uniform((), 0.9, 1.1)


class Lazy(lamella.Model):
    def build(self, shape):
        self.parts = [layers.Flatten(), layers.Dense(2), layers.Dropout(0.3), layers.Dense(1)]

    def call(self, x):
        for part in self.parts:
            x = part(x)
        return x


class Crash(cb.Callback):
    def __init__(self, step, action=lambda: 1 / 0):
        self.left, self.action = step, action

    def on_train_batch_end(self, batch, logs=None):
        self.left -= 1
        if not self.left:
            self.action()


def make(seed=0, optimizer="adam", units=2, stateful=False, eager=True, lazy=False):
    lamella.utils.set_random_seed(seed)
    first = layers.SimpleRNN(2, stateful=True) if stateful else layers.Flatten()
    kalman = optimizer == "ekf" or isinstance(optimizer, optimizers.EKF)
    middle = [layers.Dense(units), layers.Dropout(0.3), *[Unseeded()] * (not kalman), layers.Dense(1)]
    inputs = lamella.Input((2, 1), batch_size=4 if stateful else None)
    model = Lazy() if lazy else lamella.Sequential([inputs, first, *middle])
    model.compile(optimizer, "mse", metrics=["mae"], run_eagerly=eager)
    return model


def load(path):
    return lamella.saving.load_model(path, {"Unseeded": Unseeded})


def fit(model, *callbacks, **options):
    data = {} if "x" in options else {"x": X, "y": Y, "batch_size": 4}
    history = model.fit(**data | {"epochs": 4} | options, callbacks=list(callbacks), verbose=0)
    variables = model.variables + model.optimizer.variables
    return history.epoch, history.history, [x.numpy().tobytes() for x in variables], random.random(), np.random.rand()


def interrupt(folder, model, *callbacks, step=8, backup=(), **options):
    with pytest.raises(ZeroDivisionError):
        fit(model, cb.BackupAndRestore(folder, *backup), *callbacks, Crash(step), **options)


CASES = {  # arguments for `make` and `fit`
    "arrays": lambda: ({}, {"validation_split": 0.3, "initial_epoch": 1, "epochs": 5}),
    "part-of-a-pass": lambda: ({}, {"steps_per_epoch": 2, "epochs": 7}),
    "stateful": lambda: ({"stateful": True}, {}),
    "averaged": lambda: ({"optimizer": lamella.optimizers.Nadam(use_ema=True, gradient_accumulation_steps=4)}, {}),
    "py-dataset": lambda: ({}, {"x": Reshuffled(), "validation_data": Reshuffled(), "validation_freq": 2}),
    "kalman": lambda: ({"optimizer": "ekf"}, {"x": Reshuffled()}),
    "unbuilt": lambda: ({"lazy": True}, {"x": Reshuffled()}),
    "generator": lambda: ({}, {"x": ((X + i, Y) for i in range(99)), "steps_per_epoch": 3}),
}


@pytest.mark.parametrize("save_freq", ["epoch", 7, pytest.param(6, marks=pytest.mark.slow)])  # 6 ends an epoch
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_resumed_run_ends_as_an_unbroken_one(case, save_freq, tmp_path):
    model, options = case()
    slower = [cb.LearningRateScheduler(lambda epoch, rate: 0.9 * rate)] * (model.get("optimizer") != "ekf")
    expected = fit(make(**model), *slower, **options)
    model, options = case()
    interrupt(tmp_path, make(**model), *slower, backup=[save_freq], **options)
    (model, options), steps = case(), Crash(-1)
    assert fit(make(1, **model), cb.BackupAndRestore(tmp_path, save_freq), *slower, steps, **options) == expected
    assert list(tmp_path.iterdir()) == []
    assert save_freq == "epoch" or -1 - steps.left == int(steps.model.optimizer._iterations) - save_freq


def watchers(folder, rate=True):
    scores = [3, 1, 2, 4, 2, 3, 2, 0]
    return [
        cb.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(score=scores[epoch])),
        *[cb.ReduceLROnPlateau("score", mode="min", patience=2, cooldown=2)] * rate,
        cb.EarlyStopping("score", mode="min", patience=5, restore_best_weights=True),
        cb.CSVLogger(folder / "log.csv", append=True),
    ]


OPTIMIZERS = {
    "adam": lambda: "adam",
    "averaged": lambda: optimizers.Adam(use_ema=True, gradient_accumulation_steps=2),
    **{x: lambda x=x: optimizers.EKF(covariance=x, rank=3) for x in ("full", "per_variable", "low_rank")},
}
DATA = {"arrays": dict, "py-dataset": lambda: {"x": Reshuffled()}, "workers": lambda: {"x": Threaded()}}


def script(folder, optimizer, data, saver, seed=0, kill=False):
    """What a user would run, and run again. Gives the result, with no history."""
    folder, model, options = Path(folder), make(seed, OPTIMIZERS[optimizer](), eager=False), DATA[data]()
    callbacks = watchers(folder, rate=optimizer in ("adam", "averaged"))
    if saver == "checkpoint":
        callbacks.insert(1, cb.ModelCheckpoint(folder / "{epoch}.keras"))
        if saved := sorted(folder.glob("*.keras")):
            model, options["initial_epoch"] = load(saved[-1]), int(saved[-1].stem)
    elif saver:
        callbacks.append(cb.BackupAndRestore(folder, 2 if saver == "steps" else "epoch"))
    callbacks += [Crash(14, lambda: os.kill(os.getpid(), signal.SIGKILL))] * kill  # in the middle of epoch 5
    return fit(model, *callbacks, epochs=8, **options)[2:], (folder / "log.csv").read_text()


QUICK = ("averaged", "py-dataset", "steps"), ("full", "arrays", "checkpoint")


@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(x, id="-".join(x), marks=() if x in QUICK else pytest.mark.slow)
        for x in itertools.product(OPTIMIZERS, DATA, ["epochs", "steps", "checkpoint"])
    ],
)
def test_a_killed_process_is_resumed_by_compiled_code(case, tmp_path):
    code = (
        "from test_backup import *\n"
        f"with lamella.device({lamella.core.state.current.device!r}):\n"
        "    script(*sys.argv[1:], kill=True)"
    )
    expected = script(tmp_path / "whole", *case[:2], None)
    command = [sys.executable, "-c", code, tmp_path / "broken", *case]
    assert subprocess.run(command, cwd=Path(__file__).parent, check=False).returncode == -signal.SIGKILL
    assert len((tmp_path / "broken" / "log.csv").read_text().splitlines()) == 5
    assert script(tmp_path / "broken", *case, seed=1) == expected


@pytest.mark.parametrize("hook", ["on_epoch_end", "on_train_end"])
def test_callbacks_go_on_from_where_they_were(hook, tmp_path):
    def watching(folder):
        return *watchers(folder), cb.ModelCheckpoint(folder / "{epoch}.weights.h5", "score", 0, True, True, "min")

    whole, broken = tmp_path / "whole", tmp_path / "broken"
    expected = fit(make(), *watching(whole), epochs=8)
    crash = {"on_epoch_end": lambda epoch, logs: 1 / (epoch - 4), "on_train_end": lambda logs: 1 / 0}[hook]
    with pytest.raises(ZeroDivisionError):
        fit(make(), cb.BackupAndRestore(broken), *watching(broken), cb.LambdaCallback(**{hook: crash}), epochs=8)
    assert fit(make(1), *watching(broken), cb.BackupAndRestore(broken), epochs=8) == expected
    assert expected[0] == list(range(7))
    assert sorted(os.listdir(broken)) == ["1.weights.h5", "2.weights.h5", "log.csv"]
    assert (broken / "log.csv").read_text() == (whole / "log.csv").read_text()


def test_a_backup_that_is_kept_can_be_taken_further(tmp_path):
    def run(seed, epochs):
        model = make(seed, lamella.optimizers.SGD(use_ema=True))
        return fit(model, cb.BackupAndRestore(tmp_path, delete_checkpoint=False), epochs=epochs)

    assert run(0, 2) == run(1, 2)
    assert run(2, 4) == fit(make(0, lamella.optimizers.SGD(use_ema=True)))


@pytest.mark.parametrize(
    ("edit", "epochs", "error", "message"),
    [
        (lambda x: x[:-1] + bytes([x[-1] ^ 1]), 4, DamagedFileError, "checksum"),
        (lambda x: x[:600], 4, DamagedFileError, "checksum"),
        (lambda x: b"", 4, DamagedFileError, "remove this backup"),
        (bytes, 1, ValueError, "from epoch 2"),
    ],
)
def test_a_damaged_or_later_backup_changes_nothing(edit, epochs, error, message, tmp_path):
    interrupt(tmp_path, make(), logger := cb.CSVLogger(tmp_path / "log.csv"))
    (backup,), model = tmp_path.glob("*.h5"), make(1)
    backup.write_bytes(edit(backup.read_bytes()))

    def state():
        return [x.read_bytes() for x in sorted(tmp_path.iterdir())], [x.numpy().tobytes() for x in model.variables]

    before = state()
    with pytest.raises(error, match=message):
        fit(model, logger, cb.BackupAndRestore(tmp_path), epochs=epochs)
    assert state() == before
    assert int(model.optimizer.iterations) == 0


def test_metrics_may_change_before_a_run_resumes_in_mid_epoch(tmp_path):
    expected = fit(make())
    interrupt(tmp_path, make(), backup=[7])
    (model := make(1)).compile("adam", "mse", metrics=["mape", "mse"], run_eagerly=True)
    found = fit(model, cb.BackupAndRestore(tmp_path, 7))
    assert (found[1]["loss"], found[2:]) == (expected[1]["loss"], expected[2:])


def test_a_double_checkpoint_outlives_damage(tmp_path):
    interrupt(tmp_path, make(), backup=["epoch", True])
    min(tmp_path.iterdir(), key=lambda path: len(path.name)).write_bytes(b"")
    with pytest.warns(UserWarning, match="damaged"):
        assert fit(make(1), cb.BackupAndRestore(tmp_path, double_checkpoint=True)) == fit(make())
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "other",
    [
        lambda: ({"units": 3}, {}),
        lambda: ({"optimizer": optimizers.Adam(0.1)}, {}),
        lambda: ({"optimizer": optimizers.Adam(amsgrad=True)}, {}),
        lambda: ({}, {"y": -Y}),
        lambda: ({}, {"batch_size": 3}),
    ],
)
def test_another_fit_in_the_folder_neither_takes_nor_harms_a_backup(other, tmp_path):
    interrupt(tmp_path, make())
    with pytest.warns(UserWarning, match="other fits"):
        found = fit(make(1, **other()[0]), cb.BackupAndRestore(tmp_path), **other()[1])
    assert found == fit(make(1, **other()[0]), **other()[1])
    assert fit(make(1), cb.BackupAndRestore(tmp_path)) == fit(make())


def test_the_second_of_two_equal_fits_finds_its_own_backup(tmp_path):
    fit(model := make())
    expected = fit(model)
    fit(model := make(), cb.BackupAndRestore(tmp_path))
    interrupt(tmp_path, model)
    with pytest.warns(UserWarning, match="other fits"):
        fit(model := make(1), cb.BackupAndRestore(tmp_path))
    assert fit(model, cb.BackupAndRestore(tmp_path)) == expected


@pytest.mark.parametrize("lazy", [False, True])
def test_the_same_objects_go_on_after_ctrl_c(lazy, tmp_path):
    expected = fit(make(eager=False, lazy=lazy))
    model, backup = make(eager=False, lazy=lazy), cb.BackupAndRestore(tmp_path, 2)
    with pytest.raises(KeyboardInterrupt):
        fit(model, backup, Crash(5, lambda: signal.raise_signal(signal.SIGINT)))
    assert backup._training is None  # and with it the data
    assert fit(model, backup) == expected


def test_a_stream_that_does_not_repeat_itself_resumes_with_a_warning(tmp_path):
    interrupt(tmp_path, make(), x=Reshuffled())
    (other := Reshuffled()).noise.normal()
    with pytest.warns(UserWarning, match="not exactly"):
        assert fit(make(), cb.BackupAndRestore(tmp_path), x=other)[0] == [0, 1, 2, 3]


@pytest.mark.parametrize("options", [{"backup_dir": ""}, {"save_freq": 0}, {"save_freq": "batch"}])
def test_bad_arguments_are_refused(options, tmp_path):
    with pytest.raises(ValueError, match=next(iter(options))):
        cb.BackupAndRestore(**{"backup_dir": tmp_path} | options)


@pytest.mark.parametrize(("name", "place"), [("{epoch}.keras", 4), ("{epoch}.weights.h5", 1)])
def test_a_checkpoint_goes_on_as_the_run_did(name, place, tmp_path):
    def run(model, **options):
        callbacks = watchers(tmp_path)
        callbacks.insert(place, cb.ModelCheckpoint(tmp_path / name, save_weights_only="h5" in name))
        return fit(model, *callbacks, epochs=8, **options), (tmp_path / "log.csv").read_text()

    (_, _, *expected), log = run(make())
    for epoch in 2, 4, 7:  # the best, one that lowers the rate, and the one that stops
        path, model = tmp_path / name.format(epoch=epoch), make(1)
        model.load_weights(path)
        with pytest.warns(UserWarning, match="stopped early") if epoch == 7 else nullcontext():
            (epochs, _, *found), rows = run(model if "h5" in name else load(path), initial_epoch=epoch)
        assert (epochs, found, rows) == (list(range(epoch, 7)), expected, log)


@pytest.mark.parametrize(("name", "epoch"), [("1-2", 0), ("2-1", 1), ("2-3", 1), ("2-3", 2)])
def test_a_checkpoint_between_batches_goes_on_from_there(name, epoch, tmp_path):
    def run(model, *callbacks, **options):
        return fit(model, *callbacks, cb.LearningRateScheduler(lambda epoch, rate: 0.9 * rate), **options)

    expected = run(make(), cb.ModelCheckpoint(tmp_path / "{epoch}-{batch}.keras", save_freq=2))
    _, history, *found = run(load(tmp_path / f"{name}.keras"), initial_epoch=epoch)
    assert found == list(expected[2:])
    assert history["mae"] == expected[1]["mae"][int(name[0]) - 1 :]


OTHER_USES = {  # a change to the loaded model, and arguments for `fit`
    "from-the-start": (id, lambda: {"initial_epoch": 0}),
    "another-epoch": (id, lambda: {"initial_epoch": 3}),
    "other-targets": (id, lambda: {"y": -Y}),
    "other-batches": (id, lambda: {"batch_size": 3}),
    "validated": (id, lambda: {"validation_data": (X, Y)}),
    "weighted": (id, lambda: {"sample_weight": np.full(12, 2.0)}),
    "a-stream": (id, lambda: {"x": Reshuffled()}),
    "frozen": (lambda model: setattr(model.layers[1], "trainable", False), dict),
    "compiled-anew": (lambda model: model.compile("adam", "mse", run_eagerly=True), dict),
    "another-loss": (lambda model: model.compile(model.optimizer, "mae", run_eagerly=True), dict),
    "another-rate": (lambda model: setattr(model.optimizer, "learning_rate", 0.5), dict),
    "edited": (lambda model: model.weights[0].assign_add(1), dict),
}


@pytest.mark.parametrize(("change", "options"), OTHER_USES.values(), ids=OTHER_USES)
def test_any_other_use_of_a_checkpoint_is_a_fresh_fit(change, options, tmp_path):
    fit(make(), *watchers(tmp_path)[:3], cb.ModelCheckpoint(tmp_path / "marked.keras"), epochs=2)
    load(tmp_path / "marked.keras").save(tmp_path / "plain.keras")

    def run(name):
        change(model := load(tmp_path / name))
        lamella.utils.set_random_seed(5)
        return fit(model, *watchers(tmp_path)[:3], **{"initial_epoch": 2} | options())

    assert run("marked.keras") == run("plain.keras")


def test_other_callbacks_start_afresh_and_other_runs_keep_their_rows(tmp_path):
    fit(make(), *watchers(tmp_path), cb.ModelCheckpoint(tmp_path / "{epoch}.keras"))
    fit(make(), watchers(tmp_path)[-1], epochs=1)
    stopper = cb.EarlyStopping("score", mode="max", patience=9)
    fit(load(tmp_path / "2.keras"), *watchers(tmp_path)[::3], stopper, initial_epoch=2, epochs=3)
    assert stopper.best == 2
    assert [row[0] for row in (tmp_path / "log.csv").read_text().splitlines()[1:]] == list("0102")


def test_the_last_checkpoint_ends_with_the_averages_and_anything_can_be_logged(tmp_path):
    odd = cb.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(odd=object(), ragged=[X, None], nan=np.nan))
    expected = fit(make(0, optimizers.SGD(use_ema=True)), odd, cb.ModelCheckpoint(tmp_path / "last.keras"))
    assert fit(load(tmp_path / "last.keras"), initial_epoch=4)[2:] == expected[2:]


def test_keras_opens_a_checkpoint(keras, tmp_path):
    model = lamella.Sequential([lamella.Input((2, 1)), layers.Flatten(), layers.Dropout(0.3), layers.Dense(1)])
    model.compile("adam", "mse", run_eagerly=True)
    fit(model, cb.ModelCheckpoint(tmp_path / "last.keras"), epochs=1)
    for found, expected in zip(keras.saving.load_model(tmp_path / "last.keras").weights, model.weights, strict=True):
        np.testing.assert_array_equal(found, expected)


def test_old_averages_do_not_overwrite_weights_that_were_set():
    fit(model := make(0, optimizers.SGD(0.0, use_ema=True)))
    model.set_weights(ones := [np.ones_like(x) for x in model.get_weights()])
    fit(model)
    for found, expected in zip(model.get_weights(), ones, strict=True):
        np.testing.assert_allclose(found, expected, 1e-6)
