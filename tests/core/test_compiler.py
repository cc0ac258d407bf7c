"""What the CPU compiler makes of a graph: kernels, stages, memory and threads."""

import dataclasses
import os
import subprocess
import sys

import llvmlite.binding as llvm
import numpy as np
import pytest
from scipy import special

import lamella
from lamella import ops
from lamella.core.compiler import build
from lamella.core.compiler.cpu import machine, threads
from lamella.core.compiler.cpu.module import Module
from lamella.core.compiler.cpu.sparse import SparseContraction
from lamella.core.compiler.cpu.target import host
from lamella.core.compiler.cpu.teamwork import Teamwork
from lamella.core.compiler.kernel import Loop, kernels_in
from lamella.core.compiler.memory import APART
from lamella.core.compiler.stages import schedule
from tests.helpers import assert_close, assert_same, floats

pytestmark = pytest.mark.cpu


def convolution(x, kernel):
    return ops.conv(x, kernel, padding="same")


def recurrence(x, w):
    return ops.scan(lambda h, step: (ops.tanh(h @ w + step), None), x[:, 0], ops.swapaxes(x, 0, 1))[0]


def centred(x, w):
    return (x - ops.mean(x, 0)) @ w


GRAPHS = {
    "convolution": (convolution, (12, 12, 8), (3, 3, 8, 16), 1),
    "scan": (recurrence, (30, 24), (24, 24), 1),
    "batch mean": (centred, (40,), (40, 20), 3),
}


def with_gradients(function):
    return lamella.value_and_grad(lambda x, w: ops.mean(ops.tanh(function(x, w * 0.1))), (0, 1))


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize(("function", "sample", "weight", "stretches"), GRAPHS.values(), ids=GRAPHS)
def test_one_tiled_program_serves_every_row_count(function, sample, weight, stretches, count, compiled, monkeypatch):
    monkeypatch.setenv("LAMELLA_THREADS", str(count))
    eager = with_gradients(function)
    fast = lamella.jit(eager, batched=1)
    for rows in 200, 37, 2:
        inputs = floats(rows, *sample), floats(*weight)
        assert_close(fast(*inputs), eager(*inputs))
    (executable,) = compiled()
    assert sum(stage.tile is not None for stage in executable.stages) == stretches


def test_tiles_keep_scratch_from_growing_with_the_batch(compiled):
    gradient = lamella.grad(lambda x, k: ops.sum(ops.tanh(convolution(x, k))), 1)
    lamella.jit(gradient, batched=1)(floats(64, 16, 16, 8), floats(3, 3, 8, 16))
    small, large = (compiled()[0].plan((("batch", rows),)).size for rows in (64, 6400))
    assert large < 1.5 * small


def test_loops_are_not_unrolled(compiled):
    fast = lamella.jit(with_gradients(recurrence), batched=1)
    for length in 10, 1000, 77:
        inputs = floats(4, length, 8), floats(8, 8)
        assert_close(fast(*inputs), with_gradients(recurrence)(*inputs), 1e-4)
    fixed, symbolic = compiled()
    assert len(fixed.kernels) == len(symbolic.kernels)


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (lambda x, w: ops.tanh(x * 2 + 1) - x, 1),
        (lambda x, w: ops.relu(x @ w + w[0]) * 2, 1),
        (lambda x, w: (ops.exp(x), ops.exp(x) + 1), 1),
        (lambda x, w: ops.sum(ops.square(x.T), 0) + 1, 1),
        (lambda x, w: ops.softmax(x) * 2, 4),
        (lambda x, w: ops.tanh(ops.reshape(x[:, :, None] * w, (-1, 256))), 1),
        (lambda x, w: [x + 1, x @ w][0], 1),
    ],
)
def test_fusion(function, kernels, compiled):
    lamella.jit(function, batched=1)(floats(9, 16), floats(16, 16))
    assert len(compiled()[0].kernels) == kernels


def test_an_update_is_one_kernel_in_place(compiled):
    weight, optimizer = lamella.Variable(floats(50, 7)), lamella.optimizers.AdamW()
    lamella.jit(lambda gradient: optimizer.apply([gradient], [weight]))(floats(50, 7))
    assert [len(kernel.stores) for kernel in compiled()[0].lowered.commit if kernel.axes] == [3]


def test_buffers_share_memory(compiled):
    def chain(x, w):
        for _ in range(20):
            x = x @ w
        return x

    lamella.jit(chain)(floats(64, 64), floats(64, 64))
    assert compiled()[0].plan(()).threads_at == 2 * 64 * 64 * 4 + APART


def test_long_chains_need_no_deep_recursion():
    def chain(x):
        for _ in range(1500):
            x = x * 0.999 + 0.01
        return x

    assert_close(lamella.jit(chain)(floats(5)), chain(floats(5)), 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(130, 300, 37), (7, 1000, 129), (700, 900, 70), (1, 400, 300)])
def test_large_products(shape, dtype):
    m, k, n = shape
    a, b = floats(m, k, dtype=dtype), floats(k, n, seed=1, dtype=dtype)
    product = lamella.jit(lambda a, b, bt, at: (a @ b, a @ bt.T, at.T @ b), batched=1)(a, b, b.T.copy(), a.T.copy())
    assert_close(product, [a.astype("float64") @ b] * 3, 2e-4 if dtype == "float32" else 1e-12)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("poison", [None, np.inf, np.nan])
@pytest.mark.parametrize("kept", [0.0, 0.05, 0.9])
def test_skipping_zeros_changes_no_bit(kept, poison, count, monkeypatch):
    monkeypatch.setenv("LAMELLA_THREADS", str(count))
    x, w, dy, keep = floats(131, 203), floats(203, 415, seed=1), floats(131, 415, seed=2), floats(131, 415, seed=3)
    keep = (special.ndtr(keep) < kept).astype("int32")
    if poison:
        x[5, 150] = w[170, 9] = poison

    def gradients(x, dy, keep, w):
        masked = ops.where(keep == 1, dy, 0)
        return x.T @ masked + 1, masked @ w.T

    def compute(**patch):
        build._built.clear()
        with monkeypatch.context() as context:
            for name, value in patch.items():
                context.setattr(SparseContraction, name, value)
            return lamella.jit(gradients, batched=3)(x, dy, keep, w)

    emit, emitted = SparseContraction.emit, []
    sparse = compute(emit=lambda self: emitted.append(emit(self)))
    assert len(emitted) == 2
    assert_same(sparse, compute(fits=lambda self: False))
    assert_close(sparse, gradients(*map(ops.array, (x, dy, keep, w))), 1e-4)


REFERENCES = {"sin": np.sin, "cos": np.cos} | {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "erf": special.erf,
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", REFERENCES)
def test_functions_are_within_a_few_ulp(name, dtype):
    limits = np.finfo(dtype)
    sizes = np.concatenate(
        [np.geomspace(float(limits.tiny) * 64, limits.max / 2, 4000), np.linspace(0, 8, 4000), np.linspace(80, 90, 99)]
    )
    x = np.concatenate([sizes, -sizes, [np.inf, -np.inf, np.nan, 1, -1]]).astype(dtype)
    with np.errstate(all="ignore"):
        expected = REFERENCES[name](x.astype("float64")).astype(dtype)
    actual = lamella.jit(getattr(ops, name))(x).numpy()
    np.testing.assert_allclose(actual, expected, rtol=(12 if name == "erf" else 4) * limits.eps, atol=limits.tiny)


def test_functions_are_exact_at_zero():
    results = lamella.jit(lambda x: (ops.cos(x), ops.sin(x), 1 / ops.erf(x)))(np.float32(0))
    assert [x.item() for x in results] == [1, 0, np.inf]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_powers(dtype):
    values = np.array([0.0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, np.inf, -np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        expected = np.array([[np.power(a, [b, 1.25])[0] for b in values] for a in values])
    assert_close(lamella.jit(ops.power)(values[:, None], values), expected, 1e-6)


def test_the_floating_point_mode_is_restored():
    assert lamella.jit(lambda x: x * 1e-20)(np.float32([1e-20])).item() == 0
    assert np.float32(1e-20) * np.float32(1e-20) > 0


def test_results_do_not_depend_on_who_runs_the_chunks(monkeypatch):
    monkeypatch.setenv("LAMELLA_THREADS", "3")
    fast, inputs = lamella.jit(with_gradients(convolution), batched=1), (floats(50, 12, 12, 8), floats(3, 3, 8, 16))
    first = fast(*inputs)
    for _ in range(20):
        assert_same(fast(*inputs), first)
    with threads.shared_pool(host()).in_use:
        assert_same(fast(*inputs), first)


@pytest.mark.parametrize(("helped", "alone"), [(30e-6, 50e-6), (80e-6, 50e-6)])
def test_teamwork_settles_on_the_faster_way(helped, alone):
    teamwork, steps, seconds = Teamwork(), 0, 0
    while seconds < 2:
        count = teamwork.steps_to_take()
        taken = count * (helped if teamwork.together else alone)
        teamwork.note(count, taken)
        steps, seconds = steps + count, seconds + taken
    assert seconds / steps < 1.05 * min(helped, alone)


def test_the_disk_cache_is_used_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("LAMELLA_CACHE", str(tmp_path))
    compile_object, compiles = machine.compile_object, []
    monkeypatch.setattr(machine, "compile_object", lambda *args: compiles.append(1) or compile_object(*args))

    def compiles_so_far():
        build._built.clear()
        assert lamella.jit(lambda x: x + 41)(np.float32(1)).item() == 42
        return len(compiles)

    assert (compiles_so_far(), compiles_so_far()) == (1, 1)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-9] + b"123456789")
    assert (compiles_so_far(), compiles_so_far()) == (2, 2)
    monkeypatch.setenv("LAMELLA_CACHE", str(file / "not a folder"))
    assert compiles_so_far() == 3


@pytest.mark.parametrize(
    ("triple", "cpu", "bits", "registers"),
    [
        ("aarch64-unknown-linux-gnu", "neoverse-n1", 128, 32),
        ("arm64-apple-darwin", "apple-m1", 128, 32),
        ("x86_64-pc-windows-msvc", "haswell", 256, 16),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", 512, 32),
    ],
)
def test_code_for_other_machines_compiles_and_calls_nothing(triple, cpu, bits, registers, compiled):
    lamella.jit(with_gradients(lambda x, k: ops.erf(convolution(x, k))), batched=1)(
        floats(9, 8, 8, 8), floats(3, 3, 8, 40)
    )
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = dataclasses.replace(
        host(), triple=triple, cpu=cpu, features="", vector_bits=bits, registers=registers, threads=2
    )
    parts = [*Module(target, {"batch": 9}, set()).parts(*schedule(compiled()[0].lowered, {"batch": 9}, 2))]
    for source in *parts, threads.pool_module(target):
        code = machine.compile_object(source, target)
        assert b"run" in code or source in parts[:-1]
        assert not any(name in code for name in (b"memcpy", b"memset", b"chkstk", b"fmaf", b"rintf", b"__aarch64_"))


@pytest.mark.parametrize(
    ("level", "expected"), [("1", "compiled f for float32[3]"), ("2", "= exp %"), ("3", "clock ticks")]
)
def test_debug_levels(level, expected, monkeypatch, capsys, compiled):
    def f(x):
        return ops.exp(x)

    monkeypatch.setenv("LAMELLA_DEBUG", level)
    lamella.jit(f)(floats(3))
    printed = capsys.readouterr().err
    assert expected in printed
    assert ("define i64 @run" in printed) == (level == "3")


FORKING = """
import os, numpy as np, lamella
square, x = lamella.jit(lambda x: x @ x), np.ones((300, 300), "float32")
square(x)
if os.fork() == 0:
    os._exit(int(square(x).numpy().min() != 300))
assert os.wait()[1] == 0 and square(x).numpy().min() == 300
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_forked_child_goes_on():
    subprocess.run([sys.executable, "-c", FORKING], check=True, timeout=60, env=os.environ | {"LAMELLA_THREADS": "2"})


def lstm_on(length, features=16):
    model = lamella.Sequential([lamella.Input((length, features)), lamella.layers.LSTM(64), lamella.layers.Dense(1)])
    model.compile("adam", "mse")
    return model


def test_a_long_sequence_compiles_to_as_much_code_as_a_short_one(compiled):
    for length in 10, 10_000:
        lstm_on(length, 2).train_on_batch(floats(2, length, 2), floats(2, 1))
    short, long = ([len(x.stores) for x in kernels_in(each.lowered.compute)] for each in compiled())
    assert short == long


def test_one_compilation_serves_every_length(compiled):
    model = lstm_on(None)
    for length in range(20, 511, 70):
        model.train_on_batch(floats(32, length, 16), floats(32, 1))
    assert len(compiled()) == 1


@pytest.mark.parametrize("options", [{}, {"diagonal": True, "dropout": 0.1}])
def test_recomputing_halves_the_scratch_of_a_loop_that_is_one_tiled_stage(options, compiled):
    for recompute in False, True:
        model = lamella.models.NeuralGPUModel(5, 3, recompute=recompute, **options)
        model.compile("adamax", lamella.losses.SparseCategoricalCrossentropy(from_logits=True))
        model.train_on_batch(np.ones((4, 200), "int32"), np.ones((4, 200), "int32"))
    kept, recomputed = (each.plan((("batch", 32),)).size for each in compiled())
    assert recomputed <= kept / 2
    loops = [sum(isinstance(x, Loop) for x in stage.statements) for stage in compiled()[0].stages if stage.tile]
    assert max(loops) == 2  # forward and backward


@pytest.mark.parametrize("ids", [(40,), (40, 3)])
def test_a_large_tables_gradient_is_kept_only_for_the_rows_reached(ids, compiled):
    def step(ids, table):
        gradient = lamella.grad(lambda table: ops.sum(ops.tanh(ops.take(table, ids, 0))))(table)
        return table - gradient, ops.sum(gradient * gradient)

    table, ids = floats(5000, 20), np.random.default_rng(0).choice([0, 1, 77, 4999, *range(100, 130)], ids)
    fast = lamella.jit(step, batched=1)
    for rows in ids, ids[:7]:
        assert_close(fast(rows, table), step(rows, ops.array(table)))
    assert compiled()[0].plan((("batch", 40),)).size < table.nbytes / 4


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("rows", "products_a_step"), [(1, 1), (3, 1), (40, 2)])
def test_few_rows_take_their_input_products_before_the_loop(rows, products_a_step, reverse, compiled):
    def states(x, w):
        def step(h, x):
            return (ops.tanh(h @ w[0] + x @ w[1] + 0.1),) * 2

        return ops.scan(step, x[:, 0], ops.swapaxes(x, 0, 1), reverse=reverse)[1]

    x, w = floats(rows, 9, 128), floats(2, 128, 128) / 16
    assert_close(lamella.jit(states, batched=1)(x, w), states(*map(ops.array, (x, w))), 1e-4)
    in_loop = [x for x in compiled()[0].kernels if x.factors and "steps" not in x.axes]
    assert len(in_loop) == products_a_step
    assert_close(lamella.jit(with_gradients(states), batched=1)(x, w), with_gradients(states)(x, w), 1e-4)


@pytest.mark.parametrize("count", [2, 3])
def test_each_thread_keeps_its_block_of_a_large_weight(count, compiled, monkeypatch):
    monkeypatch.setenv("LAMELLA_THREADS", str(count))
    weights = [lamella.Variable(floats(391, 300) / 20) for _ in range(2)]

    def step(weight, x):
        loss, gradient = lamella.value_and_grad(lambda w: ops.mean(ops.tanh(x @ w + 0.5)))(weight.value)
        weight.assign_sub(gradient)
        return loss

    fast = lamella.jit(lambda x: step(weights[0], x), batched=1)
    for rows in 30, 9:
        assert_close(fast(floats(rows, 391)), step(weights[1], ops.array(floats(rows, 391))))
    assert_close(*(weight.numpy() for weight in weights))
    divided = [kernel for stage in compiled()[0].stages for kernel in stage.divided]
    assert [x.axes["part"] for x in divided if "part" in x.axes] == [count]


@pytest.mark.parametrize("name", ["sum", "max", "any"])
@pytest.mark.parametrize("shape", [(1, 1030), (61, 1030), (300, 4100)])
@pytest.mark.parametrize("batched", [0, 1])
def test_folds_down_wide_columns(name, shape, batched):
    x = floats(*shape) > 2 if name == "any" else floats(*shape)
    folded = lamella.jit(lambda x: getattr(ops, name)(x, 0), batched)(x)
    assert_close(folded, getattr(np, name)(x, 0), 1e-4)


@pytest.mark.parametrize("group", [2, 3, 4, 5, 6, 7])
def test_short_groups_are_folded_across_lanes(group):
    x = floats(3, 43, group)
    x[1, 20, -1] = np.nan
    assert_same(lamella.jit(lambda x: ops.max(x, -1), batched=1)(x), x.max(-1))
