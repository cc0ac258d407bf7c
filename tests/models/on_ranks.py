"""What `test_distribution.py` starts with mpiexec: `on_ranks.py FOLDER CASE...`. Each rank pickles what it finds."""

import os
import pickle
import signal
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np

import lamella
from lamella import callbacks, layers, ops
from lamella.core import ranks
from tests.helpers import floats, labelled

X, Y = labelled(50)  # in batches of 16, the last has fewer rows than three ranks


def rank():
    return lamella.distribution.distribution().rank if lamella.distribution.distribution() else 0


def small(optimizer="sgd", **options):
    model = lamella.Sequential([lamella.Input((6,)), layers.Dropout(0.2), layers.Dense(3, "softmax")])
    model.compile(optimizer, "sparse_categorical_crossentropy", **options)
    return model


def fitted(model, *data, **options):
    history = model.fit(*data, **{"epochs": 2, "verbose": 0} | options)
    return model.get_weights(), history.history


def raised(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


# These give what a single process gives.


def normalized(folder):
    stack = [
        layers.Dense(8),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.Dropout(0.3),
        layers.Dense(3, "softmax"),
    ]
    model = lamella.Sequential([lamella.Input((6,)), *stack])
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    trained = fitted(model, X, Y, batch_size=16, validation_data=(X[:23], Y[:23]))
    return trained, model.evaluate(X[:23], Y[:23], 16, verbose=0), model.predict(X[:23], 16, verbose=0)


def recurrent(folder):
    model = lamella.Sequential([layers.Embedding(300, 2, mask_zero=True), layers.SimpleRNN(3, recurrent_dropout=0.2)])
    model.compile("sgd", "mse")
    return fitted(model, (abs(X) * 3).astype("int32"), floats(50, 3), batch_size=25)


def contrastive(folder):
    def loss(y, z):
        return -ops.sum(ops.log_softmax(z @ ops.transpose(z)) * ops.cast(y[:, None] == y, "float32"), 1) / z.shape[0]

    model = small()
    model.compile("sgd", loss)
    return fitted(model, X, Y, batch_size=25)


def mixed(folder):
    """Only the last row overflows, and its rank alone could see that. The scale halves until it fits."""
    model = lamella.Sequential([lamella.Input((6,)), layers.Dense(2, dtype="mixed_float16")])
    model.compile(lamella.optimizers.LossScaleOptimizer("sgd", 2.0**15), "mse")
    y = np.where(np.arange(16)[:, None] == 15, 100, floats(16, 2) / 10)
    trained = fitted(model, X[:16], y, batch_size=16, epochs=6, shuffle=False)
    assert 0 < int(model.optimizer.iterations) < 6
    return trained, model.optimizer.dynamic_scale.numpy()


def strided(folder):
    stack = [layers.Conv2D(2, 3, 2, "same"), layers.Conv2DTranspose(1, 3, 2, "same")]
    model = lamella.Sequential([lamella.Input((3, 2, 1)), *stack])
    model.compile("sgd", "mse")
    return fitted(model, X.reshape(50, 3, 2, 1), floats(50, 4, 2, 1), batch_size=25)


def kalman(folder):
    model = lamella.Sequential([lamella.Input((6,)), layers.Dense(1, "tanh")])
    model.compile("ekf", "mse")
    return fitted(model, X, np.tanh(X[:, :1] + 0.3 * floats(50, 1, seed=1)), batch_size=25, epochs=1)


def stateful(folder):
    model = lamella.Sequential([lamella.Input((3, 2), batch_size=5), layers.SimpleRNN(2, stateful=True)])
    model.compile("sgd", "mse")
    return fitted(model, X.reshape(50, 3, 2), floats(50, 2), batch_size=5), model.layers[0].states[0].numpy()


def streams(folder):
    class Batches(lamella.utils.PyDataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return X[16 * index :][:16], Y[16 * index :][:16]

    return fitted(small(), Batches(workers=2)), fitted(small(), (batch for batch in Batches()), epochs=1)


def eager(folder):
    model = small(lamella.optimizers.Adam(), run_eagerly=True)
    if rank():
        model.set_weights([w + 1 for w in model.get_weights()])
    return fitted(model, X, Y, batch_size=16)


def steered(folder):
    """Rank 0 alone changes the rate, and the last alone stops, in the middle of an epoch."""
    model, last = small(), ranks.highest("testing", rank())

    def steer(batch, logs):
        if rank() == 0:
            model.optimizer.learning_rate = 0.5 / (1 + batch)
        model.stop_training = rank() == last and int(model.optimizer.iterations) == 5

    hooks = [callbacks.LambdaCallback(on_train_batch_end=steer)] * (rank() in (0, last))
    return fitted(model, X[:48], Y[:48], batch_size=16, epochs=3, callbacks=hooks), int(model.optimizer.iterations)


def edited(folder):
    """Between steps, rank 0 alone loads a file, and then changes one number."""
    model, x, y = lamella.Sequential([lamella.Input((6,)), layers.Dense(900)]), X[:16], floats(16, 900)
    model.compile("sgd", "mse")
    model.save_weights(folder / "first.weights.h5")
    losses = [model.train_on_batch(x, y)]
    if rank() == 0:
        model.load_weights(folder / "first.weights.h5")
    losses.append(model.train_on_batch(x, y))
    if rank() == 0:
        model.layers[0].kernel.assign_add(np.arange(5400).reshape(6, 900) == 4321)
    return losses, model.train_on_batch(x, y), model.get_weights()


def reloaded(folder):
    """Rank 0 alone loads a file that differs in one number, which is written in place and which no sample meets."""
    model = lamella.Sequential([lamella.Input((6,)), layers.Dense(900)])
    before = model.get_weights()
    model.layers[0].kernel.assign_add(np.arange(5400).reshape(6, 900) == 4321)
    model.save_weights(folder / "other.weights.h5")
    model.set_weights(before)
    model.predict(X[:16], verbose=0)
    if rank() == 0:
        model.load_weights(folder / "other.weights.h5")
    return model.predict(X[:16], verbose=0)


def refused(folder):
    model, errors = small(), []
    before, nan, label = model.get_weights(), X[:16].copy(), Y[:16].copy()
    nan[-1], label[-1] = np.nan, 7
    for batch in (nan, Y[:16]), (X[:16], label):
        errors.append(raised(model.fit, iter([batch]), verbose=0))
    assert all(errors) and all(map(np.array_equal, before, model.get_weights()))
    return errors, fitted(model, X[:48], Y[:48], batch_size=16)


def files(folder):
    model = small()
    hooks = [callbacks.CSVLogger(folder / "log.csv", append=True), callbacks.ModelCheckpoint(folder / "best.keras")]
    model.fit(X[:48], Y[:48], batch_size=16, epochs=2, verbose=2, callbacks=hooks)
    rows, best = (folder / "log.csv").read_text().splitlines(), lamella.saving.load_model(folder / "best.keras")
    model.save_weights(folder / "last.weights.h5")
    (last := small()).load_weights(folder / "last.weights.h5")
    again = raised(model.save, folder / "best.keras", overwrite=False).partition(":")[0]
    return len(rows), best.get_weights(), last.get_weights(), again


def guarded(folder):
    """Rank 0 alone asks for checkpoints and saves, as scripts for Horovod do."""
    model, first = small(), rank() == 0
    hooks = [callbacks.ModelCheckpoint(folder / "each.keras", save_freq=2)] * first
    fitted(model, X[:48], Y[:48], batch_size=16, callbacks=hooks)
    if first:
        model.save(folder / "own.keras")
        model.export(folder / "own.onnx")
    model.save_weights(folder / "joint.weights.h5")
    assert (folder / "own.onnx").exists()
    return [lamella.saving.load_model(folder / name).get_weights() for name in ("each.keras", "own.keras")]


def forked(folder):
    """A forked worker is no rank, so the one rank that has such a worker waits for nobody."""
    model = small(run_eagerly=True)
    if rank() == 0 and not (child := os.fork()):
        signal.alarm(20)
        os._exit(int(model.predict_on_batch(X).shape != (50, 3)))
    assert rank() or os.waitpid(child, 0)[1] == 0
    return ()


def resumed(folder, hook=None):
    hooks = [callbacks.BackupAndRestore(folder, 2, double_checkpoint=True), callbacks.LambdaCallback(hook)]
    return fitted(small(), X[:48], Y[:48], batch_size=16, epochs=3, callbacks=hooks, verbose=2)


# These need several ranks.


def unseeded(folder):
    """The model is made before the distribution is set, and the ranks' generators part again afterwards."""
    chosen = lamella.distribution.distribution()
    lamella.distribution.set_distribution(None)
    lamella.utils.set_random_seed(os.getpid())
    model = small()
    with chosen.scope():
        drawn = np.random.rand(), float(lamella.random.uniform(()))
        lamella.utils.set_random_seed(os.getpid())
        trained = fitted(model, X[:48], Y[:48], batch_size=16)
    lamella.distribution.set_distribution(chosen)
    return drawn, trained


def mistaken(folder):
    model = small()
    own_data = raised(model.fit, X[rank() :][:48], Y[:48], batch_size=16, verbose=0)
    other_call = raised(model.save, folder / "alone.keras") if rank() else raised(model.predict, X, verbose=0)
    model.layers[0].rate = 0.2 + rank() / 10
    return own_data, other_call, raised(model.fit, X[:48], Y[:48], batch_size=16, verbose=0)


def threads(folder):
    return int(os.environ["LAMELLA_THREADS"])


def killed(folder):
    resumed(folder, lambda epoch, _: epoch == rank() == 1 and os.kill(os.getpid(), signal.SIGKILL))


def failing(folder):
    resumed(folder, lambda epoch, _: epoch == rank() == 1 and {}["no such key"])


def interrupted(folder):
    """Ctrl-C reaches rank 1 while it waits, and the script would go on with a message still in the air."""
    os.sched_yield = lambda: signal.default_int_handler(signal.SIGINT, None)
    with suppress(KeyboardInterrupt):
        small().predict(X) if rank() else time.sleep(60)
    os._exit(0)


def finishing(folder):
    """The others have reached the end of the script when rank 0 saves."""
    if rank() == 0:
        small().save(folder / "final.keras")


def leaving(folder):
    resumed(folder, lambda epoch, _: epoch == rank() == 1 and sys.exit())


def found(name, folder):
    lamella.utils.clear_session()
    lamella.utils.set_random_seed(0)
    return globals()[name](folder)


if __name__ == "__main__":
    lamella.distribution.set_distribution(lamella.distribution.DataParallel())
    folder, sent, add_up = Path(sys.argv[1]), [], ranks.World.add_up
    ranks.World.add_up = lambda self, array: sent.append(array.dtype.kind == "f") or add_up(self, array)
    for name in sys.argv[2:]:
        sent.clear()
        with warnings.catch_warnings(record=True) as heard:
            result = found(name, folder)
        (folder / f"{name}{rank()}").write_bytes(pickle.dumps((result, any(sent), [str(x.message) for x in heard])))
