"""The TensorBoard callback, read back by TensorBoard's own reader."""

import sys
import types

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lamella import Input, Sequential, layers, optimizers
from lamella.callbacks import BackupAndRestore, LambdaCallback, TensorBoard
from lamella.models.callbacks import CallbackList

X = np.random.default_rng(0).normal(size=(12, 3)).astype("float32")
DATA = X, X.sum(1)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.notf", types.ModuleType("notf"))  # TensorFlow loads slowly
    monkeypatch.setattr("tensorboard.compat.notf", sys.modules["tensorboard.compat.notf"], raising=False)
    return lambda folder: EventAccumulator(str(tmp_path / folder), {"histograms": 0}).Reload()


def scalars(events):
    return {tag: [(x.step, pytest.approx(x.value)) for x in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def line(*first, rate=0.125):
    model = Sequential([*first, layers.Dense(1, name="head")], name="line")
    model.compile(optimizers.SGD(rate), "mse")
    return model


def test_epochs_histograms_and_graph(tmp_path, read):
    model = line(layers.Identity(name="same"), rate=optimizers.schedules.ExponentialDecay(0.125, 3, 0.5))
    board = TensorBoard(tmp_path, histogram_freq=2)
    history = model.fit(*DATA, 4, 3, 0, [board], validation_data=DATA).history
    train = read("train")
    assert scalars(train) == {
        "epoch_loss": list(enumerate(history["loss"])),
        "epoch_learning_rate": [(0, 1 / 16), (1, 1 / 32), (2, 1 / 64)],
    }
    assert scalars(read("validation")) == {
        "epoch_loss": list(enumerate(history["val_loss"])),
        "evaluation_loss_vs_iterations": list(zip([3, 6, 9], history["val_loss"], strict=True)),
    }
    assert train.Tags()["histograms"] == [f"{weight.path}/histogram" for weight in model.weights]
    for weight in model.weights:
        first, last = train.Histograms(f"{weight.path}/histogram")
        assert (first.step, last.step, sum(last.histogram_value.bucket)) == (0, 2, weight.numpy().size)
        assert last.histogram_value.sum == pytest.approx(weight.numpy().sum())
    assert [(x.name, x.op, x.input) for x in train.Graph().node][-1] == ("head", "Dense", ["same"])
    assert not CallbackList([board], model).watch_batches("train")


@pytest.mark.parametrize(("update_freq", "steps"), [("batch", [1, 2, 3, 4, 5, 6]), (2, [2, 4, 6])])
def test_batches_are_counted_across_epochs(update_freq, steps, tmp_path, read):
    losses = []
    watch = LambdaCallback(on_train_batch_end=lambda batch, logs: losses.append(logs["loss"]))
    line(Input((3,))).fit(*DATA, 4, 2, 0, [watch, TensorBoard(tmp_path, write_graph=False, update_freq=update_freq)])
    assert scalars(read("train"))["batch_loss"] == [(step, losses[step - 1]) for step in steps]
    assert not read("train").Tags()["graph"] and not (tmp_path / "validation").exists()


def test_later_calls_add_to_the_folder_and_logs_need_not_be_scalars(tmp_path, read):
    model, board = line(Input((3,))), TensorBoard(tmp_path)
    more = LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(note="text", f1=np.array([0.25, 0.5])))
    for epoch in range(3):
        model.fit(*DATA, 4, epoch + 1, 0, [more, board], initial_epoch=epoch)
    loss = model.evaluate(*DATA, verbose=0, callbacks=[board])
    found = scalars(read("train"))
    assert found.keys() == {"epoch_loss", "epoch_learning_rate", "epoch_f1/0", "epoch_f1/1"}
    assert found["epoch_f1/1"] == [(0, 0.5), (1, 0.5), (2, 0.5)]
    assert scalars(read("validation")) == {"evaluation_loss_vs_iterations": [(9, loss)]}


def test_an_interrupted_run_loses_no_event_and_its_steps_go_on(tmp_path, read):
    def fit(*others):
        board = TensorBoard(tmp_path, update_freq=2)
        line(Input((3,))).fit(*DATA, 4, 3, 0, [board, BackupAndRestore(tmp_path / "backup"), *others])

    def crash(epoch, logs):
        if epoch == 1:
            assert [x.step for x in read("train").Scalars("epoch_loss")] == [0]  # as a kill would find it
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(LambdaCallback(on_epoch_begin=crash))
    fit()
    assert [x.step for x in read("train").Scalars("epoch_loss")] == [0, 1, 2]
    assert [x.step for x in read("train").Scalars("batch_loss")] == [2, 4, 6, 8]


def test_layers_with_one_name_keep_their_histograms_apart(tmp_path, read):
    model = line(Input((3,)), Sequential([layers.Dense(2, name="head")]))
    model.fit(*DATA, verbose=0, callbacks=[TensorBoard(tmp_path, histogram_freq=1)])
    assert len(read("train").Tags()["histograms"]) == 4


REFUSED = {
    "log_dir": "scheme://folder",
    "histogram_freq": -1,
    "write_images": True,
    "write_steps_per_second": True,
    "update_freq": 0,
    "profile_batch": (2, 4),
    "embeddings_freq": 1,
    "embeddings_metadata": "words.tsv",
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    with pytest.raises(ValueError, match=f"TensorBoard got {name}="):
        TensorBoard(**{name: REFUSED[name]})


def test_the_missing_extra_is_named_before_training(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(ModuleNotFoundError, match=r"lamella\[tensorboard\]"):
        TensorBoard()
