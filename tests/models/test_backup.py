import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lamella
from lamella import callbacks as cb
from lamella import layers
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


class Crash(cb.Callback):
    def __init__(self, step, action=lambda: 1 / 0):
        self.left, self.action = step, action

    def on_train_batch_end(self, batch, logs=None):
        self.left -= 1
        if not self.left:
            self.action()


def make(seed=0, optimizer="adam", units=2, stateful=False, eager=True):
    lamella.utils.set_random_seed(seed)
    first = layers.SimpleRNN(2, stateful=True) if stateful else layers.Flatten()
    unseeded = layers.Lambda(lambda x: x * lamella.random.uniform((), 0.9, 1.1))
    middle = [layers.Dense(units), layers.Dropout(0.3), *[unseeded] * (optimizer != "ekf")]
    model = lamella.Sequential([lamella.Input((2, 1), batch_size=4 if stateful else None), first, *middle])
    model.add(layers.Dense(1))
    model.compile(optimizer, "mse", run_eagerly=eager)
    return model


def fit(model, *callbacks, **options):
    data = {} if "x" in options else {"x": X, "y": Y, "batch_size": 4}
    history = model.fit(**data | {"epochs": 4} | options, callbacks=list(callbacks), verbose=0)
    variables = model.variables + model.optimizer.variables
    return history.epoch, history.history, [x.numpy().tobytes() for x in variables], random.random(), np.random.rand()


def interrupt(folder, model, *callbacks, step=8, **options):
    with pytest.raises(ZeroDivisionError):
        fit(model, cb.BackupAndRestore(folder), *callbacks, Crash(step), **options)


CASES = {  # arguments for `make` and `fit`
    "arrays": lambda: ({}, {"validation_split": 0.3, "initial_epoch": 1, "epochs": 5}),
    "part-of-a-pass": lambda: ({}, {"steps_per_epoch": 2, "epochs": 7}),
    "stateful": lambda: ({"stateful": True}, {}),
    "averaged": lambda: ({"optimizer": lamella.optimizers.Nadam(use_ema=True, gradient_accumulation_steps=4)}, {}),
    "py-dataset": lambda: ({}, {"x": Reshuffled(), "validation_data": Reshuffled(), "validation_freq": 2}),
    "kalman": lambda: ({"optimizer": "ekf"}, {"x": Reshuffled()}),
    "generator": lambda: ({}, {"x": ((X + i, Y) for i in range(99)), "steps_per_epoch": 3}),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_resumed_run_ends_as_an_unbroken_one(case, tmp_path):
    model, options = case()
    expected = fit(make(**model), **options)
    model, options = case()
    interrupt(tmp_path, make(**model), **options)
    model, options = case()
    assert fit(make(1, **model), cb.BackupAndRestore(tmp_path), **options) == expected
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
def test_a_killed_process_is_resumed_by_compiled_code(tmp_path):
    script = (
        "from test_backup import *\n"
        "kill = Crash(8, lambda: os.kill(os.getpid(), signal.SIGKILL))\n"
        f"with lamella.device({lamella.core.state.current.device!r}):\n"
        "    fit(make(eager=False), cb.BackupAndRestore(sys.argv[1]), kill)"
    )
    expected = fit(make(eager=False))
    child = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parent, check=False)
    assert child.returncode == -signal.SIGKILL
    assert fit(make(1, eager=False), cb.BackupAndRestore(tmp_path)) == expected


@pytest.mark.parametrize("hook", ["on_epoch_end", "on_train_end"])
def test_callbacks_go_on_from_where_they_were(hook, tmp_path):
    def watchers(folder):
        return [
            cb.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(score=[3, 1, 2, 4, 2, 3, 2, 0][epoch])),
            cb.ReduceLROnPlateau("score", mode="min", patience=2, cooldown=2),
            cb.EarlyStopping("score", mode="min", patience=5, restore_best_weights=True),
            cb.ModelCheckpoint(folder / "{epoch}.weights.h5", "score", 0, True, True, "min"),
            cb.CSVLogger(folder / "log.csv"),
        ]

    whole, broken = tmp_path / "whole", tmp_path / "broken"
    expected = fit(make(), *watchers(whole), epochs=8)
    crash = {"on_epoch_end": lambda epoch, logs: 1 / (epoch - 4), "on_train_end": lambda logs: 1 / 0}[hook]
    with pytest.raises(ZeroDivisionError):
        fit(make(), cb.BackupAndRestore(broken), *watchers(broken), cb.LambdaCallback(**{hook: crash}), epochs=8)
    assert fit(make(1), *watchers(broken), cb.BackupAndRestore(broken), epochs=8) == expected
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
    ("edit", "model", "options", "error", "message"),
    [
        (lambda x: x[:-1] + bytes([x[-1] ^ 1]), {}, {}, DamagedFileError, "checksum"),
        (lambda x: x[:600], {}, {}, DamagedFileError, "checksum"),
        (lambda x: b"", {}, {}, DamagedFileError, "not a backup"),
        (bytes, {"units": 3}, {}, ValueError, r"float32\[2, 2\].*expected float32\[2, 3\]"),
        (bytes, {"optimizer": "sgd"}, {}, ValueError, "Adam.*expected SGD"),
        (bytes, {"optimizer": lamella.optimizers.Adam(amsgrad=True)}, {}, ValueError, "state of shapes"),
        (bytes, {}, {"epochs": 1}, ValueError, "epoch count of 2"),
        (bytes, {}, {"y": -Y}, ValueError, "data with the checksum"),
    ],
)
def test_a_damaged_or_unfitting_backup_changes_nothing(edit, model, options, error, message, tmp_path):
    interrupt(tmp_path, make(), logger := cb.CSVLogger(tmp_path / "log.csv"))
    backup, model = tmp_path / "training.backup", make(1, **model)
    backup.write_bytes(edit(backup.read_bytes()))

    def state():
        return [x.read_bytes() for x in sorted(tmp_path.iterdir())], [x.numpy().tobytes() for x in model.variables]

    before = state()
    with pytest.raises(error, match=message):
        fit(model, logger, cb.BackupAndRestore(tmp_path), **options)
    assert state() == before
    assert int(model.optimizer.iterations) == 0


def test_a_stream_that_does_not_repeat_itself_resumes_with_a_warning(tmp_path):
    interrupt(tmp_path, make(), x=Reshuffled())
    (other := Reshuffled()).noise.normal()
    with pytest.warns(UserWarning, match="not exactly"):
        assert fit(make(), cb.BackupAndRestore(tmp_path), x=other)[0] == [0, 1, 2, 3]


@pytest.mark.parametrize("options", [{"backup_dir": ""}, {"save_freq": 5}, {"double_checkpoint": True}])
def test_bad_arguments_are_refused(options, tmp_path):
    with pytest.raises(ValueError, match=next(iter(options))):
        cb.BackupAndRestore(**{"backup_dir": tmp_path} | options)


def test_an_unbuilt_model_is_refused_before_it_trains(tmp_path):
    model = lamella.Sequential([layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="unbuilt"):
        fit(model, cb.BackupAndRestore(tmp_path))
