"""Times each route that a user takes through the API, in lamella and in Keras on JAX and on TensorFlow.

    python benchmarks/routes.py [--only PATTERN] [--frameworks lamella jax tensorflow] [--cpu]

Each framework gets one fresh process and its default settings. A time is the median of several calls, after half a
second of them to warm up, or two for `model(x)`, whose ops compile one by one. Only "200 layers"
includes compiling.
"""

import argparse
import contextlib
import importlib
import io
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import numpy as np
import workloads

LOSS = "sparse_categorical_crossentropy"
SIZES = {"small": (30, 32, 32, 512), "large": (784, 1024, 256, 12)}  # features, units, batch, steps
MANY_ROWS = {"lamella": 10_000_000, "keras": 50_000}
RATIOS = [
    ("predict, one row, small", "predict_on_batch, one row, small", 2),
    ("fit, accuracy, bar to a pipe, small", "fit, small", 1.15),
    ("fit, accuracy, bar to a terminal, small", "fit, small", 1.15),
    ("fit, accuracy, bar to a terminal, large", "fit, large", 1.15),
]
rng = np.random.default_rng(0)


def floats(*shape):
    return rng.random(shape, dtype=np.float32)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def printing(stream, function):
    with contextlib.redirect_stdout(stream()):
        function()


def dense(keras, features, units, *first, depth=2, kind=None, metrics=None):
    y = x = keras.Input(features if first else (features,))
    for layer in [*first, *(keras.layers.Dense(units, activation="relu") for _ in range(depth))]:
        y = layer(y)
    model = (kind or keras.Model)(x, keras.layers.Dense(10, activation="softmax")(y))
    model.compile("adam", LOSS, metrics=metrics)
    return model


def with_own_step(keras):
    """A step is the one thing that each backend spells in its own way."""
    backend = keras.backend.backend()

    class Taped(keras.Model):
        def train_step(self, data):
            with importlib.import_module(backend).GradientTape() as tape:
                loss = self.compute_loss(y=data[1], y_pred=self(data[0], training=True))
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {"loss": loss}

    class Stateless(keras.Model):
        def train_step(self, state, data):
            weights, fixed, slots, metrics = state

            def loss_of(weights):
                return self.loss_function(data[1], self.stateless_call(weights, fixed, data[0], training=True)[0])

            loss, gradients = sys.modules["jax"].value_and_grad(loss_of)(weights)
            weights, slots = self.optimizer.stateless_apply(slots, gradients, weights)
            return {"loss": loss}, (weights, fixed, slots, metrics)

        loss_function = keras.losses.SparseCategoricalCrossentropy()

    return Stateless if backend == "jax" else Taped


def loops(keras, size):
    """Each route is its name, a call, and the steps or other units that the call's time is divided by."""
    import pandas

    features, units, batch, steps = SIZES[size]
    x, y = floats(batch * steps, features), rng.integers(0, 10, batch * steps).astype("int32")
    bare, model = dense(keras, features, units), dense(keras, features, units, metrics=["accuracy"])
    own = dense(keras, features, units, kind=with_own_step(keras))

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return steps

        def __getitem__(self, i):
            return x[i * batch : (i + 1) * batch], y[i * batch : (i + 1) * batch]

    fit, batches = partial(model.fit, x, y, batch), Batches()
    hook = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: float(logs["loss"]))
    yield "fit", partial(bare.fit, x, y, batch, verbose=0), steps
    yield "fit, accuracy, bar to a pipe", partial(printing, io.StringIO, fit), steps
    yield "fit, accuracy, bar to a terminal", partial(printing, Terminal, fit), steps
    yield "fit, validation", partial(fit, verbose=0, validation_data=(x[: len(x) // 4], y[: len(x) // 4])), steps
    yield "fit, batch callback", partial(fit, verbose=0, callbacks=[hook]), steps
    endless = (batches[i % steps] for i in range(10**9))
    yield "fit, generator", partial(model.fit, endless, steps_per_epoch=steps, shuffle=False, verbose=0), steps
    yield "fit, PyDataset", partial(model.fit, batches, verbose=0), steps
    other = dense(keras, features, units, metrics=["accuracy"])  # on TensorFlow, targets of a second rank break a model
    yield "fit, pandas", partial(other.fit, pandas.DataFrame(x), pandas.Series(y), batch, verbose=0), steps
    yield "fit, own train_step", partial(own.fit, x, y, batch, verbose=0), steps
    yield "evaluate", partial(model.evaluate, x, y, batch, verbose=0), steps
    yield "predict, one row", partial(model.predict, x[:1], verbose=0), 1
    yield "predict_on_batch, one row", partial(model.predict_on_batch, x[:1]), 1
    yield "train_on_batch", partial(model.train_on_batch, *batches[0]), 1
    yield "train_on_batch, class_weight", partial(model.train_on_batch, *batches[0], class_weight={0: 2.0}), 1
    yield "model(x), dense", partial(model, x[:batch]), 1


def eager(keras, size):
    ops, L, tensor = keras.ops, keras.layers, keras.ops.convert_to_tensor
    n, images = {"small": (32, (1, 32, 32)), "large": (2048, (32, 128, 128))}[size]
    a, b, maps, kernel = map(tensor, (floats(n, n), floats(n, n), floats(*images, 16), floats(3, 3, 16, 32)))
    yield "a + b", lambda: a + b, 1
    yield "tanh(a * b + 1)", lambda: ops.tanh(a * b + 1), 1
    yield "gelu", partial(ops.gelu, a), 1
    yield "matmul", partial(ops.matmul, a, b), 1
    yield "conv", partial(ops.conv, maps, kernel, padding="same"), 1
    yield "max_pool", partial(ops.max_pool, maps, 2, 2), 1
    yield "softmax", partial(ops.softmax, a), 1
    yield "sum, rows", partial(ops.sum, a, -1), 1
    yield "mean, all", partial(ops.mean, a), 1
    yield "max, columns", partial(ops.max, a, 0), 1
    pixels, table, normalization = 255 * floats(*images, 3), floats(n * n // 16, 16), L.Normalization()
    for layer in [L.Rescaling(1 / 255), L.Resizing(96, 96), L.RandomCrop(24, 24), *augmentation(L)]:
        yield type(layer).__name__, partial(layer, pixels), 1
    yield "Normalization.adapt", partial(normalization.adapt, table), 1
    yield "Normalization", partial(normalization, table), 1
    yield "Discretization", partial(L.Discretization(np.linspace(0, 1, 20).tolist()), table), 1
    if keras.backend.backend() != "jax":  # Keras's text layers need TensorFlow
        texts, words = [" ".join(f"w{i}" for i in rng.zipf(1.3, 40)) for _ in range(n)], L.TextVectorization(5000)
        yield "TextVectorization.adapt", partial(words.adapt, texts), 1
        yield "TextVectorization", partial(words, texts), 1


def augmentation(L):
    return [L.RandomFlip(), L.RandomRotation(0.1), L.RandomZoom(0.1), L.RandomContrast(0.1)]


def others(keras):
    L = keras.layers
    for name in "convnet", "stacked_lstm":
        job = getattr(workloads, name)(keras)
        yield f"model(x), {name}", partial(job.model, job.x[: job.batch]), 1
    x, y = 255 * floats(512, 32, 32, 3), np.zeros(512, "int32")
    model = dense(keras, x.shape[1:], 32, *augmentation(L), L.Rescaling(1 / 255), L.Flatten())
    yield "fit, augmentation inside", partial(model.fit, x, y, 64, verbose=0), 8
    rows = floats(MANY_ROWS[keras.__name__], 8)
    yield "predict, ten million rows¹", partial(dense(keras, 8, 32).predict, rows, verbose=0), len(rows) / 1e7
    yield "200 layers, built", lambda: dense(keras, 8, 32, depth=200).built, 1
    yield (
        "200 layers, built and trained a step",
        lambda: dense(keras, 8, 32, depth=200).train_on_batch(rows[:32], y[:32]),
        1,
    )


def routes(keras):
    for group in loops, eager:
        for size in SIZES:
            yield from ((f"{name}, {size}", *rest) for name, *rest in group(keras, size))
    yield from others(keras)


def measure(framework, only, clock):
    if framework == "jax":
        sys.modules["tensorflow"] = None  # Keras would import it although a JAX user has none
    keras = importlib.import_module("lamella" if framework == "lamella" else "keras")

    def timed(call):
        start = clock()
        getattr(call(), "block_until_ready", bool)()  # JAX returns before it has computed
        return clock() - start

    def repeated(call, seconds):
        times = [timed(call)]
        while sum(times) < seconds:
            times.append(timed(call))
        return times

    for name, call, units in routes(keras):
        if re.search(only, name):
            times = [timed(call)]
            if not name.startswith("200"):
                repeated(call, 2 if name.startswith("model(x)") else 0.5)
                times = repeated(call, 0.2)
            print(json.dumps([name, statistics.median(times) / units]), flush=True)


def in_process(framework, arguments):
    with tempfile.TemporaryDirectory() as cache:
        settings = {"LAMELLA_CACHE": cache, "KERAS_BACKEND": framework, "TF_CPP_MIN_LOG_LEVEL": "3"}
        command = [sys.executable, __file__, *arguments, "--child", framework]
        done = subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True, check=False)
    print(done.stdout + f"{framework} failed after these routes.\n" * bool(done.returncode), file=sys.stderr)
    return dict(map(json.loads, done.stdout.splitlines()))


def duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="the routes whose names match this")
    parser.add_argument("--frameworks", nargs="+", default=["lamella", "jax", "tensorflow"])
    parser.add_argument("--cpu", action="store_true", help="processor time, for a machine that is not idle")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return measure(args.child, args.only, time.process_time if args.cpu else time.perf_counter)
    results = {framework: in_process(framework, sys.argv[1:]) for framework in args.frameworks}
    ours = results.pop("lamella")
    print("| Route | lamella | Keras | Backend | Keras / lamella |\n|---|---|---|---|---|")
    for name, seconds in ours.items():
        best, peer = min(((x[name], peer) for peer, x in results.items() if name in x), default=(np.nan, ""))
        print(f"| {name} | {duration(seconds)} | {duration(best)} | {peer} | {best / seconds:.2f} |")
    print(f"\n`fit` and `evaluate` are for each step. ¹ Keras's is scaled up from {MANY_ROWS['keras']:,} rows.\n")
    print("| Route | Against | Ratio | At most |\n|---|---|---|---|")
    for name, base, limit in RATIOS:
        if name in ours and base in ours:
            print(f"| {name} | {base} | {ours[name] / ours[base]:.2f} | {limit} |")


if __name__ == "__main__":
    main()
