"""Eager calls are compiled when they have paid for it, and mean the same afterwards."""

import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lamella
from lamella import layers, ops
from lamella.core.compiler import hot
from lamella.core.compiler.cpu.target import host
from lamella.core.compiler.cpu.threads import Pool, shared_pool
from lamella.core.convert import with_mask
from lamella.core.errors import ShapeError

pytestmark = pytest.mark.cpu
COMPILING_WORK = hot.COMPILING_WORK
rng = np.random.default_rng(0)


def floats(*shape):
    return ops.array(rng.standard_normal(shape, "float32"))


@pytest.fixture
def usual(monkeypatch):
    monkeypatch.setattr(hot, "COMPILING_WORK", COMPILING_WORK)


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(hot, "COMPILING_WORK", 1)
    monkeypatch.setattr(hot, "CALL_WORK", 0)


KERNEL = floats(3, 3, 3, 2)
CALLS = {
    "subtract": lambda: lambda x: 1 - x,
    "less": lambda: lambda x: x < KERNEL.numpy()[0, 0, :, 0],
    "gelu": lambda: lambda x: ops.gelu(x, approximate=False),
    "softmax": lambda: lambda x: ops.softmax(x, 0),
    "max": lambda: lambda x: ops.max(x, (0, 2), keepdims=True, initial=2.0),
    "mean": lambda: ops.mean,
    "argmin": lambda: lambda x: ops.argmin(x, 1),
    "conv": lambda: lambda x: ops.conv(x, lamella.Variable(KERNEL), padding="same"),
    "MaxPooling2D": layers.MaxPooling2D,
    "Resizing": lambda: layers.Resizing(5, 7),
    "RandomCrop": lambda: layers.RandomCrop(4, 4, seed=1),
    "RandomRotation": lambda: layers.RandomRotation(0.2, seed=1),
    "Normalization": lambda: layers.Normalization(mean=[1, 2, 3], variance=[4, 5, 6]),
    "Discretization": lambda: layers.Discretization([0.1, 0.2, 0.5, 0.6, 0.9]),
}


@pytest.mark.parametrize("make", CALLS.values(), ids=CALLS)
def test_compiled_calls_give_what_eager_ones_do(make, at_once, compiled, monkeypatch):
    batches, plain, quick = [floats(3, 8, 9, 3), floats(3, 8, 9, 3), floats(2, 8, 9, 3)], make(), make()
    with monkeypatch.context() as patch:
        patch.setenv("LAMELLA_EAGER", "1")
        expected = [plain(x).numpy() for x in batches]
    assert not compiled()
    for got, wanted in zip([quick(x) for x in batches], expected, strict=True):
        np.testing.assert_allclose(got.numpy(), wanted, atol=2e-5, strict=True)
    assert compiled()


def test_a_seeded_run_changes_over_once_and_at_the_same_call(usual, compiled):
    x, runs = floats(32, 32), []
    for _ in range(2):
        lamella.utils.set_random_seed(1)
        runs.append([ops.softmax(x).numpy().tobytes() for _ in range(300)])
    assert runs[0] == runs[1]
    assert len(compiled()) == 1
    assert len(set(runs[0][:249])) == len(set(runs[0][249:])) == 1


def test_changing_shapes_and_light_ops_compile_nothing(usual, compiled):
    for size in range(1, 300):
        ops.softmax(floats(2, size))
    for size in range(700, 703):
        layers.Resizing(8, 8)(ops.array(np.ones((size, 800, 1), "float32")))
    x = floats(4)
    for _ in range(3000):
        x + x
    assert not compiled()
    assert hot._repeated.cache_info().currsize <= 128


def test_other_threads_compile_only_huge_batches(usual, compiled):
    layer, small, huge = layers.RandomFlip(), floats(2, 4, 4, 1), floats(2, 512, 512, 1)
    with ThreadPoolExecutor(1) as pool:
        list(pool.map(layer, [small] * 30))
        assert not compiled()
        pool.submit(layer, huge).result()
    assert compiled()


def test_a_tape_sees_every_primitive(at_once, compiled):
    x = np.float32([[1, 2], [3, 5]])
    with lamella.GradientTape() as tape:
        y = ops.softmax(source := ops.array(x))
    assert not compiled()
    np.testing.assert_allclose(tape.gradient(y, source, ops.array(x))[0], [-0.19661, 0.19661], atol=1e-5)


def test_run_eagerly_compiles_nothing(compiled, request):
    model = lamella.Sequential([lamella.Input((3,)), layers.Dense(2, "softmax")])
    model.compile("sgd", "mse", run_eagerly=True)
    x, y = np.ones((4, 3), "float32"), np.ones((4, 2), "float32")
    model.train_on_batch(x, y)
    request.getfixturevalue("at_once")
    model.train_on_batch(x, y)
    model.predict(x, verbose=0)
    assert not compiled()


def test_a_users_call_still_runs_each_time(at_once, compiled):
    seen = []

    class Spy(lamella.Layer):
        def call(self, x):
            seen.append(x.numpy().shape)
            return ops.gelu(x)

    spy = Spy()
    for _ in range(3):
        spy(floats(2, 3))
    assert seen == [(2, 3)] * 3
    assert compiled()


def test_what_compiled_code_cannot_take_stays_eager(at_once, compiled):
    x = floats(4, 6)
    np.testing.assert_allclose(ops.sum(x, [0]), x.numpy().sum(0), atol=1e-6)
    np.testing.assert_allclose(ops.sum(ops.broadcast_to(x, (5, 4, 6))), 5 * x.numpy().sum(), atol=1e-5)
    np.testing.assert_array_equal(-with_mask(x, np.ones(4, bool)), -x.numpy())
    assert ops.gelu(lamella.Input((3,))).shape == (None, 3)
    assert not compiled()


def test_errors_and_logits_are_kept(at_once):
    with pytest.raises(ShapeError, match=r"add got shapes \(2, 3\) and \(2, 4\)"):
        floats(2, 3) + floats(2, 4)
    with pytest.raises(ShapeError, match="axis=2 for a tensor with 2 axes"):
        ops.softmax(floats(2, 3), 2)
    confident = ops.softmax(ops.array([[0.0, 200.0]] * 2))
    np.testing.assert_allclose(ops.sparse_categorical_crossentropy([0, 0], confident), [200, 200])


def test_compiled_calls_follow_attributes_and_floatx(at_once):
    layer, x = layers.RandomCrop(4, 4), floats(2, 8, 8, 1)
    layer(x)
    layer.height = 2
    assert layer(x).shape == (2, 2, 4, 1)
    whole = ops.array([1, 2])
    assert ops.gelu(whole).dtype == "float32"
    try:
        lamella.config.set_floatx("float64")
        assert ops.gelu(whole).dtype == "float64"
    finally:
        lamella.config.set_floatx("float32")


def test_constants_that_are_equal_but_differ(at_once):
    x = -abs(floats(2, 3, 4))
    for zero in 0.0, -0.0, np.float32(0), -np.float32(0):
        assert (np.signbit(ops.max(x, 0, initial=zero)) == np.signbit(zero)).all()
        assert (np.signbit(ops.leaky_relu(x, negative_slope=zero)) != np.signbit(zero)).all()
    ops.sum(x, (1, 2))
    with pytest.raises(TypeError):
        ops.sum(x, (1.0, 2.0))


def test_a_tensor_as_a_setting_is_not_compiled_in(at_once, compiled):
    x = floats(2, 3)
    np.testing.assert_array_equal(ops.max(x, 0, initial=ops.array(0.5)), x.numpy().max(0, initial=0.5))
    assert not compiled()


def test_a_huge_call_keeps_no_scratch_memory(at_once, monkeypatch):
    x = floats(512, 2048)
    monkeypatch.setattr(hot, "MOST_KEPT", 512 * 2048 - 1)
    ops.softmax(floats(4, 8), 0)  # loads the compiler
    tracemalloc.start()
    try:
        ops.softmax(x, 0)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < x.array.nbytes / 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_afresh(at_once):
    x = floats(4, 6)
    expected = ops.gelu(x).numpy()
    if not (child := os.fork()):
        try:
            os._exit(hot._at_once.cache_info().currsize or not np.array_equal(ops.gelu(x), expected))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(("rows", "wakes"), [(256, False), (2048, True)])
def test_only_a_large_call_wakes_the_workers(rows, wakes, at_once, compiled, monkeypatch):
    monkeypatch.setenv("LAMELLA_THREADS", "2")
    woken, x = [], floats(rows, 1024)
    monkeypatch.setattr(Pool, "wake", lambda pool: woken.append(pool is shared_pool(host())))
    results = [ops.tanh(x) for _ in range(2)]
    np.testing.assert_allclose(results[-1], np.tanh(x.numpy()), atol=1e-6)
    assert compiled()[0].parallel
    assert any(woken) == wakes
