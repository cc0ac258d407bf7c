"""Kills, full disks, damage and memory, for both kinds of file."""

import os
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import lamella
from lamella import Input, Sequential, errors, layers
from lamella.models.saving import assigning, durable
from lamella.saving import load_model
from tests.helpers import assert_same, classifier

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals, locks and limits")


@pytest.fixture(params=["model.keras", "model.weights.h5"])
def path(request, tmp_path):
    return tmp_path / request.param


def save(model, path):
    (model.save if path.suffix == ".keras" else model.save_weights)(path)


def filled(value, width=256, depth=4):
    start = dict.fromkeys(["kernel_initializer", "bias_initializer"], lamella.initializers.Constant(value))
    return Sequential([Input((width,)), *(layers.Dense(width, **start) for _ in range(depth))])


def values(model):
    return {value for weight in model.get_weights() for value in (weight.min(), weight.max())}


def kill_saves(path, count):
    """Runs in a process of its own, since it forks."""
    import time

    models, reader, rng = [filled(1.0), filled(2.0)], filled(0.0), np.random.default_rng(0)
    save(models[0], path)
    began = time.perf_counter()
    save(models[0], path)
    span, seen, drafts = time.perf_counter() - began, [], []
    for _ in range(count):
        old, (ready, tell) = 1.0 if not seen else seen[-1], os.pipe()
        if not (child := os.fork()):
            try:
                os.write(tell, b".")
                for index in range(int(old), 1000):
                    save(models[index % 2], path)
            finally:
                os._exit(1)
        os.read(ready, 1)
        time.sleep(rng.uniform(0, 3 * span))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        os.close(ready), os.close(tell)
        reader.load_weights(path)
        (value,) = values(reader)
        seen.append(value)
        drafts.append(sum(x.stat().st_size > 0 for x in path.parent.glob(".*")))
    assert set(seen) <= {1, 2} and max(drafts) <= 1
    assert count < 100 or (set(seen) == {1, 2} and sum(drafts) > 10)  # the kills did fall within saves
    print(f"{count} kills: {sum(drafts)} left a draft")


@posix
@pytest.mark.cpu
@pytest.mark.parametrize("count", [8, pytest.param(100, marks=pytest.mark.slow)])
def test_a_killed_save_leaves_the_old_model_or_the_new(count, path):
    script = f"import pathlib, sys, {__name__} as tests; tests.kill_saves(pathlib.Path(sys.argv[1]), {count})"
    subprocess.run([sys.executable, "-c", script, path], check=True, cwd=__file__.rpartition("tests")[0], timeout=300)


@posix
def test_a_full_disk_leaves_the_old_model(path):
    import resource

    save(filled(1.0, 64), path)
    old, new, usual = path.read_bytes(), filled(2.0, 64), resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in 0, 100, len(old) - 100, *np.random.default_rng(0).integers(len(old) - 100, size=12):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
        try:
            with pytest.raises(OSError, match="File too large"):
                save(new, path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        assert path.read_bytes() == old and list(path.parent.iterdir()) == [path]


@posix
def test_only_abandoned_drafts_are_removed(path):
    (abandoned := path.with_name(".epoch 3.keras.0123abcd.lamella.partial")).write_text("x")
    (foreign := path.with_name(".movie.partial")).write_text("x")
    with durable.replacing(other := path.with_name("other")) as file:
        file.write(b"under way")
        file.flush()
        save(filled(1.0, 2), path)
    assert other.read_text() == "under way" and foreign.exists() and not abandoned.exists()


@pytest.mark.parametrize("count", [150, pytest.param(1000, marks=pytest.mark.slow)])
def test_damage_never_loads(count, path):
    save(classifier(), path)
    good, model, rng = path.read_bytes(), classifier(), np.random.default_rng(0)
    before, size = model.get_weights(), len(good)
    ends = [*range(40), *range(size - 40, size)] if count < 1000 else [*range(600), *range(size - 300, size)]
    for at in [*ends, *rng.integers(size, size=count)]:
        flip = rng.choice([1 << rng.integers(8), rng.integers(1, 256)])
        for damaged in good[:at], good[:at] + bytes([good[at] ^ flip]) + good[at + 1 :]:
            path.write_bytes(damaged)
            with pytest.raises(ValueError) as caught:
                load_model(path) if path.suffix == ".keras" and at % 2 else model.load_weights(path)
            assert caught.type is errors.DamagedFileError or "Upgrade" in str(caught.value)  # a digit of the version
    assert_same(model.get_weights(), before)


def test_ctrl_c_waits_for_the_end_of_a_load(path, monkeypatch):
    save(filled(1.0, 2), path)
    model, fill = filled(0.0, 2), assigning.fill
    monkeypatch.setattr(assigning, "fill", lambda *args: (fill(*args), signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        model.load_weights(path)
    assert values(model) == {1}


def test_a_load_spares_earlier_tensors_and_reaches_compiled_code(path):
    save(filled(1.0, 2, 1), path)
    model = filled(0.0, 2, 1)
    held, before = model.weights[0].value, model.predict(np.ones((1, 2)), verbose=0)
    model.load_weights(path)
    assert not held.numpy().any() and not before.any()
    assert_same(model.predict(np.ones((1, 2)), verbose=0), np.float32([[3, 3]]))


def peak(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.cpu
def test_memory_stays_within_the_weights_and_the_largest_array(path):
    model, largest = Sequential([Input((1024,)), *(layers.Dense(1024) for _ in range(3))]), 4 << 20
    model.compile("adam", "mse")
    model.optimizer.build(model.weights)
    save(classifier(), path)  # for the imports
    assert peak(lambda: save(model, path)) < largest / 2
    assert peak(lambda: model.load_weights(path)) < largest / 2
    if path.suffix == ".keras":
        assert peak(lambda: load_model(path, compile=False)) < 3.5 * largest
        assert peak(lambda: load_model(path)) < 10 * largest


def test_load_model_draws_only_the_first_values_that_are_used(tmp_path):
    drawn = []

    class Noted(lamella.initializers.Initializer):
        def __call__(self, shape, dtype=None):
            drawn.append(shape)
            return lamella.ops.ones(shape, dtype)

    class Peeking(layers.Layer):
        def build(self, input_shape):
            self.used, self.unused = self.add_weight((2,), Noted()), self.add_weight((3,), Noted())
            self.total = self.used.numpy().sum()

        def call(self, x):
            return x

    model = Sequential([Input((1,)), Peeking()])
    model.set_weights([[4, 5], [6, 7, 8]])
    model.save(tmp_path / "model.keras")
    drawn.clear()
    loaded = load_model(tmp_path / "model.keras", {"Peeking": Peeking})
    assert_same(loaded.get_weights(), model.get_weights())
    assert drawn == [(2,)] and loaded.layers[0].total == 2


def test_saves_into_one_folder_spare_each_others_drafts(path):
    def write(number):
        for _ in range(50):
            with durable.replacing(path) as file:
                file.write(bytes([number]) * 10_000)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert len(set(path.read_bytes())) == 1
    assert list(path.parent.iterdir()) == [path]


def test_importing_loads_no_code_for_files():
    code = "import sys, lamella; assert not sys.modules.keys() & {f'lamella.models.saving.{x}' for x in sys.argv}"
    subprocess.run([sys.executable, "-c", code, "arrays", "durable", "formats", "weights"], check=True)


@pytest.mark.cpu
def test_a_load_keeps_few_of_the_files_objects_open(path, monkeypatch):
    """Each takes HDF5 some 15 KiB, which tracemalloc does not see."""
    x, counts, fill = Input((2,)), [], assigning.fill
    save(model := lamella.Model(x, [layers.Dense(2)(x) for _ in range(100)]), path)
    monkeypatch.setattr(assigning, "fill", lambda *args: counts.append(h5py.h5f.get_obj_count()) or fill(*args))
    before = h5py.h5f.get_obj_count()
    model.load_weights(path)
    assert len(counts) == 200 and max(counts) - before < 50
