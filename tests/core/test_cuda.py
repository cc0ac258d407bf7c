"""The GPU path without a GPU: NVRTC compiles its kernels, and they run on the host under a stand-in for CuPy."""

import gc
import inspect
import re
import runpy
import shutil
import sys
from importlib import import_module
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import lamella
from lamella import errors, layers, ops
from lamella.core.compiler.cuda import cublas, executable, module, resident
from lamella.core.compiler.segments import Segmented
from lamella.core.device import to_device
from lamella.core.ops.ragged import flatnonzero
from lamella.models.datasets.dataset import Dataset
from lamella.models.py_dataset import fetched
from tests.core import stand_in
from tests.core import test_control_flow as loops
from tests.core.op_table import CASES
from tests.core.test_ops import projected
from tests.helpers import assert_close, assert_same, classifier, floats, labelled

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++"),
]


def check_with_nvrtc(source, quickly=True):
    """With lamella's options and the one that CuPy adds. Unless `quickly`, optimized and down to machine code."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    own = ["-arch=compute_75", "-Ofc=max"] if quickly else ["-arch=sm_90"]
    options = [option.encode() for option in (*executable.OPTIONS, "-ftz=true", *own)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"step.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()


@pytest.fixture(params=[True, pytest.param(False, marks=pytest.mark.slow)], ids=["quickly", "optimized"])
def quickly(request):
    return request.param


@pytest.fixture
def gpu(compiled):
    with stand_in.installed() as machine:
        yield machine


def on_gpu(function, *args):
    with lamella.device("gpu"):
        return function(*args)


@pytest.fixture
def small_products(monkeypatch):
    """Sends them to cuBLAS too."""
    monkeypatch.setattr(cublas, "LEAST_TERMS", 1)
    monkeypatch.setattr(cublas, "LEAST_SIDE", 2)
    monkeypatch.setattr(cublas, "WORKSPACE", 1024)


# Every kernel

WORKLOADS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "workloads.py"))
JOBS = "tabular maxout convnet resnet stacked_lstm forecaster neural_gpu transformer".split()


class Compiled(Exception):
    """Stops a step that would be too slow on the host."""


@pytest.mark.parametrize("name", JOBS)
def test_nvrtc_compiles_the_benchmarks(name, quickly, gpu, monkeypatch, compiled):
    def stop(*args):
        raise Compiled

    monkeypatch.setattr(executable.Frame, "__call__", stop)
    job = WORKLOADS[name](lamella)
    job.model.compile("adam", job.loss)
    x, y = job.x[: 2 * job.batch], job.y[: 2 * job.batch]
    for step in lambda: job.model.fit(x, y, job.batch, verbose=0), lambda: job.model.predict(x, job.batch, verbose=0):
        with pytest.raises(Compiled):
            on_gpu(step)
    assert len(gpu.sources) == 2 and not any(isinstance(each, Segmented) for each in compiled())
    for source in gpu.sources:
        check_with_nvrtc(source, quickly)


def _rows(name):
    return CASES[name].shapes[0][:1]


BATCHES = [list(names) for _, names in groupby(sorted(CASES, key=_rows), _rows)]
BATCHES = [names[start : start + 40] for names in BATCHES for start in range(0, len(names), 40)]


@pytest.mark.parametrize("names", BATCHES, ids=lambda names: names[0])
def test_the_op_table_compiles_and_matches_eager(names, quickly, gpu):
    """Many rows make one function, with their gradients, since each compile has a fixed cost."""

    def results(*given):
        found = {}
        for name, first, rest in zip(names, *given, strict=True):
            case, inputs = CASES[name], [ops.array(x) for x in (first, *rest)]
            gradient = lamella.grad(projected(case), range(len(inputs))) if case.kind == "float" else lambda *_: ()
            found[name] = case.op(*inputs), gradient(*inputs)
        return found

    samples = [CASES[name].sample("float32") for name in names]
    given = [inputs[0] for inputs in samples], [inputs[1:] for inputs in samples]
    expected = results(*given)
    for actual in on_gpu(results, *given), on_gpu(lamella.jit(results, batched=1), *given):
        for name in names:
            try:
                assert_close(actual[name], expected[name], 2e-5)
            except AssertionError as error:
                error.add_note(f"This was {name}.")
                raise
    assert gpu.sources
    for source in gpu.sources:
        check_with_nvrtc(source, quickly)


def test_nvrtc_refuses_bad_code():
    with pytest.raises(AssertionError, match="atomicAdd"):
        check_with_nvrtc("__global__ void add(short* to) { atomicAdd(to, *to); }")


def test_scatters_add_integers_of_every_width(gpu):
    dtypes, places = "int8 uint8 int16 uint16 int32 uint32 int64 uint64".split(), np.int32([4, 1, 1, 2, 4, 4, 0])
    values = [np.array([100, -3, 120, -1, 100, 100, 7]).astype(dtype) for dtype in dtypes]
    expected = [np.bincount(places, x.view(x.dtype.name.removeprefix("u"))).astype(int).astype(x.dtype) for x in values]

    def sums(values, places):
        return [ops.segment_sum(x, places, 5) for x in values]

    for function in sums, lamella.jit(sums):
        assert_same(on_gpu(function, values, places), expected)
    check_with_nvrtc(*gpu.sources)


def test_wide_indices_give_the_same(gpu, monkeypatch):
    monkeypatch.setattr(executable.Executable, "code", lambda self, sizes: self._compiled("long long"))
    both = lamella.value_and_grad(lambda x, w: ops.sum(ops.max(ops.conv(x, w, 2, "same"), 1)), (0, 1))
    inputs = floats(3, 9, 9, 2), floats(3, 3, 2, 9)
    assert_close(on_gpu(lamella.jit(both, 1), *inputs), both(*inputs), 1e-4)
    check_with_nvrtc(*gpu.sources)


# Models

MODELS = {
    "dense": ((20,), lambda: [layers.Dense(40, "gelu"), layers.Dropout(0.3), layers.Maxout(10)]),
    "convolution": (
        (6, 7, 3),
        lambda: [layers.Conv2D(9, 3, 2, "same"), layers.BatchNormalization(), layers.MaxPool2D()],
    ),
    "recurrent": ((5, 3), lambda: [layers.Masking(), layers.Bidirectional(layers.LSTM(70, dropout=0.2))]),
    "neural-gpu": ((4, 6), lambda: [layers.NeuralGPU(6, dropout=0.1, diagonal=True, recompute=True), layers.GRU(3)]),
}


def trained(shape, parts, eagerly=False):
    lamella.utils.set_random_seed(0)
    model = lamella.Sequential([lamella.Input(shape), *parts(), layers.Flatten(), layers.Dense(3, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy", run_eagerly=eagerly)
    return model.fit(floats(19, *shape), np.arange(19) % 3, 16, verbose=0).history, model.get_weights()


@pytest.mark.parametrize(("shape", "parts"), MODELS.values(), ids=MODELS)
def test_training_matches_eager(shape, parts, gpu):
    assert_close(on_gpu(trained, shape, parts), trained(shape, parts, eagerly=True), 1e-4)


def test_training_through_cublas_matches_eager(gpu, small_products, monkeypatch):
    monkeypatch.setattr(resident, "TERMS_A_LAUNCH", 0)

    def parts():
        return [layers.Conv1D(4, 3, 2, "same"), layers.SimpleRNN(5, return_sequences=True), layers.Dense(6, "relu")]

    assert_close(on_gpu(trained, (7, 3), parts), trained((7, 3), parts, eagerly=True), 1e-4)
    assert {(1, 16 * 4, 4, 9), (1, 3 * 4, 4, 9), (1, 16, 5, 5)} <= set(gpu.products)  # patches, and a loop's product


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cublas_takes_every_layout(dtype, gpu, small_products):
    specs = "mk,kn->mn km,kn->mn mk,nk->nm km,nk->mn bmk,bkn->bmn mbk,nkb->bnm bmk,kn->bmn bkm,kbn->mn".split()
    sizes = {"b": 2, "m": 3, "k": 4, "n": 5}
    pairs = [[floats(*map(sizes.get, term), dtype=dtype) for term in re.split(",|->", spec)[:2]] for spec in specs]

    def products(xp, pairs):  # the first factor is copied, and the second is read where it was computed
        return [xp.tanh(xp.einsum(spec, a, xp.exp(b))) for spec, (a, b) in zip(specs, pairs, strict=True)]

    assert_close(on_gpu(lamella.jit(lambda pairs: products(ops, pairs)), pairs), products(np, pairs))
    assert len(gpu.products) == len(specs)


def test_recordings_follow_the_arena_and_empty_sums_are_zero(gpu, small_products):
    gram = lamella.jit(lambda x: ops.exp(rows := x[flatnonzero(x[:, 0] > 0)]).T @ rows, batched=1)
    for rows, shift in (4, 9), (4, -9), (12, 9), (4, 9):
        kept = (x := floats(rows, 3) + np.float32([shift, 0, 0]))[x[:, 0] > 0]
        assert_close(on_gpu(gram, x), np.exp(kept).T @ kept, 1e-4)
    assert gpu.products


def test_the_kalman_filter_sparse_data_and_files_match_the_cpu(gpu, tmp_path):
    x = scipy.sparse.random_array((8, 4), density=0.5, dtype="float32", rng=0).tocsr()

    def filtered(eagerly):
        lamella.utils.set_random_seed(0)
        model = lamella.Sequential([lamella.Input((4,)), layers.Dense(1)])
        model.compile("ekf", "mse", run_eagerly=eagerly)
        model.fit(x.toarray(), floats(8, 1), 4, verbose=0)
        model.save(tmp_path / "model.keras")
        return lamella.saving.load_model(tmp_path / "model.keras").predict(x, verbose=0)

    assert_close(on_gpu(filtered, False), filtered(True), 1e-4)


# Loops and branches


@pytest.mark.parametrize("function", [loops.counted, loops.recomputed, loops.mapped_folds, loops.sliced_weights])
def test_loops_match_eager(function, gpu):
    both = lamella.value_and_grad(
        lambda *xs: sum(ops.sum(ops.tanh(y)) for y in lamella.tree.flatten(function(*xs))), (0, 1)
    )
    inputs = floats(5, 4, 3, dtype="float64"), floats(3, 3, seed=1, dtype="float64") / 2
    assert_close(on_gpu(lamella.jit(both, batched=1), *inputs), both(*inputs), 1e-10)


def test_a_small_recurrence_takes_as_many_launches_at_any_length(gpu, compiled):
    for length in 3, 30:
        model = lamella.Sequential([lamella.Input((length, 3)), layers.GRU(4)])
        on_gpu(model.predict_on_batch, floats(2, length, 3))
    short, long = (len(list(each.module.launches({"batch": 2}))) for each in compiled())
    assert short == long


def grown(x, limit, most=None):
    """Each step is a branch, and the number of steps depends on the data."""

    def step(x):
        return ops.cond(ops.sum(x) < limit / 2, lambda: 1.1 * x, lambda: x + ops.mean(x) / 8)

    return ops.while_loop(lambda x: ops.sum(x) < limit, step, x, most)


@pytest.mark.parametrize("one_launch", [True, False])
def test_branches_and_bounded_loops_do_not_return_to_the_host(one_launch, gpu, monkeypatch):
    monkeypatch.setattr(resident, "TERMS_A_LAUNCH", 10**6 * one_launch)
    both = lamella.value_and_grad(lambda x, limit: ops.sum(ops.square(grown(x, limit, 7))))
    jitted, x = lamella.jit(both), 1 + floats(3, 2) / 9
    on_gpu(jitted, x, np.float32(0))
    for limit in np.float32([0, 7, 10, 999]):
        waits, actual = gpu.waits, on_gpu(jitted, x, limit)
        assert gpu.waits - waits == 1
        assert_close(actual, both(x, limit))
    check_with_nvrtc(*gpu.sources)


@pytest.mark.parametrize(("one_launch", "most_waits"), [(True, 1), (False, 1 + 2 * (1 + 45 // module.STEPS_A_ROUND))])
def test_a_loop_without_a_bound_is_seldom_waited_for(one_launch, most_waits, gpu, monkeypatch):
    monkeypatch.setattr(resident, "TERMS_A_LAUNCH", 10**6 * one_launch)

    def function(x, limit):
        return ops.cond(limit > 1, lambda: grown(x, limit), lambda: -x)

    jitted, x = lamella.jit(function), 1 + floats(3, 2) / 9
    on_gpu(jitted, x, np.float32(0))
    for limit in np.float32([0, 2, 400, 0]):  # 400 takes 45 steps
        waits, actual = gpu.waits, on_gpu(jitted, x, limit)
        assert gpu.waits - waits <= most_waits
        assert_close(actual, function(ops.array(x), limit))
    with pytest.raises(errors.OutOfRangeError):  # only the failed check ends this one
        on_gpu(lamella.jit(lambda x: ops.while_loop(lambda i: ops.take(x, i) > 0, lambda i: i + 1, 0)), x[0])


# Data, memory and checks


def fitted(x, y, **options):
    lamella.utils.set_random_seed(0)
    model = classifier()
    model.compile("sgd", "sparse_categorical_crossentropy")
    history = model.fit(x, y, 10, 2, verbose=0, **options).history
    return history, model.get_weights(), model.predict(x, 10, verbose=0)


def test_data_that_fits_is_sent_once_and_the_rest_in_pieces(gpu, monkeypatch):
    (x, y), options, sent = labelled(200), {"validation_split": 0.2, "class_weight": {1: 2.0}}, []
    monkeypatch.setattr(stand_in.cupy, "asarray", lambda a: (sent.append(a), stand_in.asarray(a))[1])
    monkeypatch.setattr("lamella.models.data.BLOCK_BYTES", 2000)

    def inputs_sent():
        return [len(a) for a in sent if isinstance(a, np.ndarray) and a.shape[1:] == (6,)]

    whole = on_gpu(lambda: fitted(x, y, **options))
    assert inputs_sent() == [200, 200]  # for fit and for predict
    sent.clear()
    monkeypatch.setattr("lamella.models.data.free_gpu_bytes", lambda: x.nbytes)
    assert_same(on_gpu(lambda: fitted(x, y, **options)), whole)
    assert max(inputs_sent()) <= 30
    x[77, 2] = np.nan
    with pytest.raises(errors.NonFiniteError, match=r"\[77, 2\]"):
        on_gpu(fitted, x, y)


def test_device_arrays_go_in_without_a_copy(gpu, monkeypatch):
    class Foreign:
        def __init__(self, array):
            self.__dlpack_device__, self.array = array.__dlpack_device__, array

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

    seen, call, (x, y) = set(), executable.Frame.__call__, map(stand_in.asarray, labelled())
    monkeypatch.setattr(
        executable.Frame, "__call__", lambda *args: (seen.update(a.data.ptr for a in args[1]), call(*args))[1]
    )
    assert_close(on_gpu(fitted, x, Foreign(y)), fitted(*labelled()))
    assert {x.data.ptr, y.data.ptr} <= seen
    assert ops.is_tensor(on_gpu(lambda: x * ops.ones(6)))


def test_device_arrays_can_be_listed_and_adapted_to(gpu):
    def results(x, y):
        scale, lookup = layers.Normalization(), layers.IntegerLookup()
        scale.adapt(x)
        lookup.adapt([y, y])
        return ops.array([x, x]), scale(x), lookup(y), layers.Hashing(5)(y)

    assert_close(on_gpu(results, *map(stand_in.asarray, labelled())), results(*labelled()))


def test_a_failed_check_stops_updates_with_no_wait_at_each_step(gpu):
    total, table = lamella.Variable(0.0), ops.array([1.0, 2.0, np.inf])
    add = lamella.core.compiler.function.Function(lambda i: total.assign_add(ops.sum(ops.take(table, i))).value, 1)
    on_gpu(add.steps, 1, np.int32([0]))
    waits = gpu.waits
    on_gpu(add.steps, 20, np.zeros(20, "int32"))
    assert gpu.waits - waits == 1
    with pytest.raises(errors.OutOfRangeError, match="index 3"):
        on_gpu(add.steps, 4, np.int32([1, 1, 3, 1]))
    assert total.numpy() == 25


def test_a_step_that_passes_when_taken_again_may_give_a_constant(gpu, monkeypatch):
    call, x = executable.Frame.__call__, floats(2)
    monkeypatch.setattr(executable.Frame, "__call__", lambda *args: (0, call(*args)[1]))  # as if by rounding
    assert_close(on_gpu(lamella.jit(lambda y: (2 * y, ops.array(x))), x), (2 * x, x))


def test_running_out_of_memory_states_the_need_and_changes_nothing(gpu):
    model, (x, y) = classifier(), labelled(2000)
    model.compile("adam", "sparse_categorical_crossentropy")
    with lamella.device("gpu"):
        model.train_on_batch(x[:600], y[:600])
        before, _ = [v.numpy() for v in model.weights + model.optimizer.variables], gc.collect()
        gpu.memory = gpu.used + x.nbytes + y.nbytes + 1000
        with pytest.raises(MemoryError, match=r"needs [\d,]+ bytes .* only [\d,]+ are free") as raised:
            model.train_on_batch(x, y)
        assert_same([v.numpy() for v in model.weights + model.optimizer.variables], before)
        need, free = (int(n.replace(",", "")) for n in re.findall(r"\d[\d,]+", str(raised.value)))
        del raised
        gc.collect()
        assert np.isfinite(model.train_on_batch(x[:600], y[:600]))
        gpu.memory += need - free + 1000
        assert np.isfinite(model.train_on_batch(x, y))


def test_a_model_runs_on_the_current_gpu_and_no_other(gpu):
    x, double = labelled()[0], lamella.jit(lambda x: 2 * x)
    stand_in.Device(1).use()
    on_gpu(double, x)
    model = on_gpu(classifier)
    assert_close(on_gpu(model.predict_on_batch, x), on_gpu(model, x))
    stand_in.Device(0).use()
    assert_close(on_gpu(double, x), 2 * x)  # with no weights, it can follow
    with pytest.raises(RuntimeError, match="called on GPU 0, but its weights are on GPU 1"):
        on_gpu(model.predict_on_batch, x)


def test_the_threads_that_make_data_follow_the_caller(gpu):
    def place(*_):
        return np.int64([[stand_in.local.gpu, stand_in.local.stream, hasattr(ops.exp(1.0).array, "get")]])

    class Places(lamella.utils.PyDataset):
        __getitem__ = place

    stand_in.Device(1).use()
    with lamella.device("gpu"), stand_in.Stream(non_blocking=True) as stream:
        (prefetched,) = Dataset(lambda: map(place, [0])).prefetch()
        ((_, made),) = fetched(Places(workers=2), [0])
    assert prefetched.tolist() == made.tolist() == [[1, stream.ptr, 1]]


def test_a_large_copy_ends_before_its_source_can_change(gpu, monkeypatch):
    monkeypatch.setattr(sys.modules[to_device.__module__], "MOST_PINNED", 8)
    copy = on_gpu(to_device, x := floats(3, 2).T)
    assert not gpu.copies
    assert_same(copy.get(), x)


def test_a_scalar_keeps_the_sign_of_its_zero(gpu):
    assert on_gpu(ops.divide, 1.0, -0.0).numpy() == -np.inf


def test_tensors_are_exported_on_the_gpu_and_copied_if_asked(gpu):
    with lamella.device("gpu"):
        given, computed = ops.array([0, 1, 2]), ops.abs([0, -1, 2])
        for tensor in given, computed:  # NumPy can read the stand-in's memory
            assert tensor.__dlpack_device__() == (2, 0) and np.from_dlpack(tensor).tolist() == [0, 1, 2]
        with pytest.raises(BufferError, match="copy=False"):
            given.__dlpack__(copy=False)
    shared = [np.from_dlpack(computed, copy=copy).ctypes.data == computed.array.data.ptr for copy in (False, True)]
    assert shared == [True, False]


@pytest.mark.slow
def test_the_stand_in_offers_only_what_the_libraries_have():
    def compare(fake, real):
        for name, value in vars(fake).items():
            if name[0] != "_" or (inspect.isclass(fake) and callable(value)):
                assert hasattr(real, name), name
                if isinstance(value, stand_in.SimpleNamespace | type):
                    compare(value, getattr(real, name))

    pytest.importorskip("cupy")
    for fake in stand_in.MODULES:
        compare(fake, import_module(fake.__name__))
