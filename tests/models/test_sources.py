import itertools
import threading
import tracemalloc
import warnings

import h5py
import numpy as np
import pandas as pd
import pytest

import lamella
from lamella import Input, Model, Sequential, errors, layers, ops
from lamella.callbacks import Callback
from lamella.models import data, progress, sources
from lamella.utils import Progbar, PyDataset
from tests.helpers import assert_close, assert_same, classifier, floats, labelled, line

X, Y = labelled(70)


def batches(*arrays, size=16):
    return [tuple(array[start : start + size] for array in arrays) for start in range(0, len(arrays[0]), size)]


class Again:
    """Iterable many times, with no length."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Foreign:
    def __init__(self, array):
        self.array, self.dtype = array, "their own"

    def __array__(self, dtype=None, copy=None):
        return self.array


class Loader(Again):
    """As other libraries' are: lists of their own tensors, and a length that may be refused."""

    def __iter__(self):
        return ([Foreign(part) for part in item] for item in self.items)

    def __len__(self):
        raise TypeError("The length is unknown.")


class Listed(PyDataset):
    def __init__(self, items, **options):
        super().__init__(**options)
        self.items, self.events = items, []

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        self.events.append(index)
        return self.items[index]

    def on_epoch_begin(self):
        self.events.append("begin")

    def on_epoch_end(self):
        self.events.append("end")


class Endless(Listed):
    num_batches = None

    def __getitem__(self, index):
        return self.items[index % len(self.items)]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(data, "BLOCK_BYTES", 200)


def mapped(folder, array):
    np.save(path := folder / f"{len(list(folder.iterdir()))}.npy", array)
    return np.load(path, mmap_mode="r")


def in_hdf5(folder, array):
    return h5py.File(folder / f"{len(list(folder.iterdir()))}.h5", "w").create_dataset("a", data=array, chunks=True)


def trained(x, y=None, **options):
    lamella.utils.set_random_seed(1)
    model = classifier(dropout=0.2)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    options = {"epochs": 2, "shuffle": False, "class_weight": {0: 3.0}, "verbose": 0} | options
    return model, (model.fit(x, y, **options).history, model.get_weights())


STREAMS = {
    "iterable": (Again, None),
    "loader": (Loader, None),
    "dataset": (Listed, None),
    "threads": (lambda items: Listed(items, workers=3, max_queue_size=2), None),
    "endless dataset": (lambda items: Endless(items, workers=2), 5),
    "endless generator": (lambda items: (item for item in itertools.cycle(items)), 5),
    "finite generator": (lambda items: (item for item in items * 2), 5),
    "iterable, with steps": (Again, 5),
}


@pytest.mark.parametrize(("make", "steps"), STREAMS.values(), ids=STREAMS)
def test_streams_give_what_arrays_give_with_the_same_code(make, steps, compiled):
    weights = abs(X[:, 0])
    model, expected = trained(X, Y, sample_weight=weights, batch_size=16, validation_data=(X, Y))
    scores, outputs = model.evaluate(X, Y, 16, verbose=0), model.predict(X, 16, verbose=0)
    programs, plain = len(compiled()), batches(X, Y)
    options = {"steps_per_epoch": steps, "validation_steps": steps, "validation_data": make(plain)}
    model, actual = trained(make(batches(X, Y, weights)), **options)
    assert_close(actual, expected, 1e-6)
    assert_close(model.evaluate(make(plain), steps=steps, verbose=0), scores, 1e-6)
    assert_close(model.predict(make(plain), steps=steps, verbose=0), outputs, 1e-6)
    assert len(compiled()) == programs


@pytest.mark.parametrize("store", [mapped, in_hdf5])
@pytest.mark.parametrize("options", [{"validation_split": 0.3}, {"steps_per_epoch": 4, "epochs": 4}])
def test_data_on_disk_gives_what_arrays_give(store, options, tmp_path, monkeypatch):
    monkeypatch.setattr(data, "BLOCK_BYTES", 1600)  # x is on disk, in blocks of three batches, and y is not
    x, y = store(tmp_path, X), store(tmp_path, Y)
    model, expected = trained(X, Y, batch_size=8, **options)
    assert_close(trained(x, y, batch_size=8, **options)[1], expected, 1e-6)
    assert_close(model.evaluate(x, y, 8, verbose=0), model.evaluate(X, Y, 8, verbose=0), 1e-6)
    assert_close(model.predict(x, 8, verbose=0), model.predict(X, 8, verbose=0), 1e-6)


@pytest.mark.parametrize("store", [mapped, in_hdf5])
def test_sorted_rows_on_disk_are_mixed_and_each_is_used_once(store, tmp_path, monkeypatch):
    monkeypatch.setattr(data, "BLOCK_BYTES", 10_000)
    monkeypatch.setattr(sources, "RUNS", 32)
    seen = []

    class Echo(Model):
        def train_step(self, data):
            return {"x": data[0], "y": data[1]}

    class Collect(Callback):
        def on_batch_end(self, batch, logs):
            assert_same(logs["x"], -logs["y"])
            seen.append(logs["x"])

    model, rows = Echo(), np.arange(3001)
    model.compile()
    options = {"epochs": 4, "steps_per_epoch": 31, "callbacks": [Collect()], "verbose": 0}
    model.fit(store(tmp_path, rows), store(tmp_path, -rows), 50, **options)
    first, second = np.concatenate(seen).reshape(2, -1)
    assert_same([np.sort(first), np.sort(second)], [rows, rows])
    assert (first != second).mean() > 0.9
    assert min(batch.std() for batch in seen if len(batch) == 50) > rows.std() / 2


def test_memory_is_bounded_for_a_large_memory_map(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "BLOCK_BYTES", 1 << 20)
    x, y = np.memmap(tmp_path / "x", "float16", "w+", shape=(40_000, 512)), np.zeros(40_000, "float32")
    model = Sequential([Input((512,)), layers.Dense(1)])
    model.compile("sgd", "mse")

    def use(rows):
        model.fit(x[:rows], y[:rows], 250, validation_split=0.5, verbose=0)
        model.predict(x[:rows], 250, verbose=0)

    use(4000)
    tracemalloc.start()
    try:
        use(None)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 5
    finally:
        tracemalloc.stop()


def test_arrays_take_many_steps_in_a_call(monkeypatch):
    model, counts = line(1), []
    model.compile("sgd", "mse")
    steps = model._function("train").steps
    monkeypatch.setattr(model._function("train"), "steps", lambda n, *args: counts.append(n) or steps(n, *args))
    model.fit(floats(4000, 1), floats(4000), 2, verbose=0)
    assert sum(counts) == 2000 and len(counts) < 200


def test_batches_of_new_sizes_and_lengths_need_no_new_code(compiled):
    model = Sequential([Input((None, 2)), layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(((floats(n, n + 9, 2), floats(n, n + 9, 1)) for n in range(2, 9)), verbose=0)
    assert (len(compiled()), int(model.optimizer.iterations)) == (1, 7)
    with pytest.raises(errors.ShapeError, match="Pad the batches"):
        model.predict((floats(2, n, 2) for n in (3, 4)), verbose=0)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("steps", [None, 4])
def test_a_dataset_is_shuffled_and_read_only_between_its_hooks(workers, steps):
    dataset = Listed(batches(X[:64], Y[:64], size=8), workers=workers)
    trained(dataset, shuffle=None, steps_per_epoch=steps, epochs=4 if steps else 2)
    epochs = np.array(dataset.events, object).reshape(-1, (steps or 8) + 2)
    assert set(epochs[:, 0]) == {"begin"} and set(epochs[:, -1]) == {"end"}
    first, second = epochs[:, 1:-1].reshape(2, 8).tolist()
    assert sorted(first) == sorted(second) == list(range(8)) and first != second


class Stop(Callback):
    def on_batch_end(self, batch, logs):
        self.model.stop_training = True


def test_workers_run_ahead_report_errors_and_are_not_left_behind():
    together = threading.Barrier(2, timeout=20)

    class Failing(Listed):
        def __getitem__(self, index):
            if index < 2:
                together.wait()
            return self.items[index] if index != 3 else {}["no such file"]

    def workers():
        return [thread for thread in threading.enumerate() if thread.name.startswith("lamella-data")]

    with pytest.raises(KeyError, match="no such file"):
        trained(Failing(batches(X, Y), workers=2))
    assert not workers()
    with pytest.raises(errors.ShapeError):
        trained(Listed(batches(X[:, :5], Y), workers=2))
    assert not workers()
    trained(dataset := Listed(batches(X, Y) * 9, workers=2, max_queue_size=3), callbacks=[Stop()])
    assert not workers() and len(dataset.events) <= 6 and dataset.events[-1] == "end"


def test_a_generator_loses_no_batch_between_calls():
    model, numbers = line(1), (np.float32([[n]]) for n in itertools.count())
    assert [model.predict(numbers, steps=2, verbose=0).ravel().tolist() for _ in range(2)] == [[0, 1], [2, 3]]


def spoiled(array, value):
    array = array.copy()
    array[50] = value
    return array


GOOD = batches(X, Y)
REFUSED = {
    "y": (Again(GOOD), {"y": Y}, "`y` beside"),
    "sample_weight": (Listed(GOOD), {"sample_weight": Y}, "`sample_weight` beside"),
    "split": (Again(GOOD), {"validation_split": 0.2}, "cannot be split"),
    "smaller batch_size": (Again(GOOD), {"batch_size": 8}, "expected the batch_size, 8"),
    "larger batch_size": (Again(GOOD), {"batch_size": 32}, "expected the batch_size, 32"),
    "generator twice": ((x for x in GOOD), {}, "only once"),
    "validation twice": (Again(GOOD), {"validation_data": (x for x in GOOD)}, "validation got a generator"),
    "iterator twice": (iter(GOOD), {}, "0 batches from a list_iterator"),
    "too few": ((x for x in GOOD), {"steps_per_epoch": 3}, "2 batches .* expected 3"),
    "empty": (Again([]), {}, "0 batches"),
    "empty dataset": (Listed([]), {}, "0 batches"),
    "empty batch": (Again([(X[:0], Y[:0])]), {}, "0 rows"),
    "four parts": (Again([(X, Y, Y, Y)]), {}, "4 parts"),
    "rows": (Again([(X, Y[1:])]), {}, r"\(batch 0\) got 70 rows in x, 69 rows in y"),
}


@pytest.mark.parametrize(("x", "options", "message"), REFUSED.values(), ids=REFUSED)
def test_refusals(x, options, message):
    with pytest.raises(ValueError, match=message):
        trained(x, **options)


def test_options_that_a_stream_can_and_cannot_honour():
    assert_same(trained(Again(GOOD), batch_size=16)[1], trained(Again(GOOD))[1])
    with pytest.warns(UserWarning, match="cannot shuffle"):
        trained(Again(GOOD), shuffle=True)
    with pytest.raises(ValueError, match="use_multiprocessing"):
        Listed(GOOD, use_multiprocessing=True)


def test_bad_data_in_any_source_is_named_and_changes_nothing(tmp_path, small_blocks):
    model, (_, before) = trained(X, Y)
    nan, label = spoiled(X, np.nan), spoiled(Y, 3)
    for given, message in [
        ((mapped(tmp_path, nan), Y), r"nan in x, at \[50, 0\]"),
        ((Listed(batches(nan, Y)),), r"\(batch 3\) got nan in x, at \[2, 0\]"),
        ((Again(batches(X, label)),), r"(?s)label 3.*\(batch 3\)"),
    ]:
        for call in model.fit, model.evaluate:
            with pytest.raises(ValueError, match=message):
                call(*given, verbose=0)
            assert_same(model.get_weights(), before)


SORTED = np.array([0] * 8 + [1] * 2)
TARGETS = {
    "sorted": (SORTED, True),
    "floats": (SORTED[:, None] + 1.0, True),
    "booleans": (SORTED > 0, True),
    "one-hot": (np.eye(2)[SORTED], True),
    "mixed": (np.arange(10) % 2, False),
    "counts": (np.arange(10), False),
    "fractions": (SORTED / 2, False),
}


@pytest.mark.parametrize(("y", "warns"), TARGETS.values(), ids=TARGETS)
def test_a_class_only_in_the_validation_split_is_reported(y, warns):
    model = Sequential([layers.Dense(y.size // 10, kernel_initializer="zeros")])
    model.compile(lamella.optimizers.SGD(0.0), "mae")
    with warnings.catch_warnings(record=True, action="always") as caught:
        history = model.fit(np.ones((10, 1)), y, validation_split=0.2, verbose=0).history
    assert [w.filename for w in caught if "only in the last 2 rows" in str(w.message)] == [__file__] * warns
    assert_close(history, {"loss": [y[:8].mean()], "val_loss": [y[8:].mean()]})


def test_tables_are_converted_alike_everywhere():
    table = pd.DataFrame({"a": [True, False], "b": pd.array([1, None], "Int64")}, index=[7, 3])
    model = Sequential([layers.Activation("linear")])
    for use in model, model.predict_on_batch, ops.convert_to_tensor, lambda x: model.predict(iter([x]), verbose=0):
        assert_close(use(table), np.array([[1, 1], [0, np.nan]]))
        with pytest.raises(errors.DTypeError, match="column 'b'"):
            use(table.assign(b=["1", "2"]))


def test_progress_learns_an_unknown_number_of_steps(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setattr(progress, "REDRAW_SECONDS", 0)
    trained(Again(GOOD), verbose=1)
    first, second = capsys.readouterr().out.split("Epoch 2/2")
    assert "2/Unknown" in first and "5/5 [====================]" in first
    assert "2/5 [========  " in second and "Unknown" not in second


@pytest.mark.parametrize("options", [{"stateful_metrics": ["last"]}, {"stateless_metrics": ["mean"]}])
def test_progbar_averages_by_steps(options, capsys):
    bar = Progbar(4, unit_name="file", **options)
    bar.add(3, [("mean", 1.0), ("last", 1.0)])
    bar.update(4, [("mean", ops.array(5.0)), ("last", 5.0)])
    text = capsys.readouterr().out
    assert text.startswith("4/4") and text.endswith("/file - mean: 2.0000 - last: 5.0000\n")
