import numpy as np
import pytest

import lamella
from lamella import Tensor, check_gradients, errors, grad, jit, layers, ops
from lamella.core.compiler.segments import Segmented
from lamella.ops import conj, imag, real, view_as_complex, view_as_real
from tests.helpers import assert_close, floats

MASK, ROWS = np.array([True, False, True]), np.array([2, 0, 2])


def complexes(*shape, **options):
    return view_as_complex(floats(*shape, 2, **options))


def assert_near(actual, expected, tolerance=1e-5):
    for a, b in zip(lamella.tree.flatten(actual), lamella.tree.flatten(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert_close((a.real, a.imag), (b.real, b.imag), tolerance)


def horner(a, b):
    return ops.scan(lambda total, row: (total * b[0] + row, total * row), b[1], a, reverse=True)


def horner_in_numpy(a, b):
    totals = [b[1]]
    for row in a[::-1]:
        totals.append(totals[-1] * b[0] + row)
    return totals[-1], np.array(totals[-2::-1]) * a


# Each takes the module, then two complex matrices.
SHARED = {
    "arithmetic": lambda m, a, b: (a + b, a - 2, -a * b, a / b, 1.5 / a, a**2, a**3, m.square(a), m.reciprocal(b)),
    "with-reals": lambda m, a, b: (a * abs(b), abs(b) - a, a / abs(b), a @ abs(b), m.exp(a)),
    "products": lambda m, a, b: (a @ b, m.outer(a[0], b[1]), m.einsum("ii,jk,kl->lj", a, b, a), m.tensordot(a, b)),
    "sums": lambda m, a, b: (m.sum(a), m.sum(b, 1), m.cumsum(a, 0), m.linalg.norm(a), m.linalg.norm(b, 1, 0)),
    "moments": lambda m, a, b: (m.mean(a), m.var(a, 0), m.std(b)),
    "literals": lambda m, a, b: (a * 1j, 2j + abs(b), abs(a) * np.array([1j, 2, 3])),
    "views": lambda m, a, b: (a.T, m.reshape(b, (9,)), m.broadcast_to(a[0], (2, 3)), m.tile(a, 2), a[::-1, 1:]),
    "joins": lambda m, a, b: (m.concatenate([a, abs(b)]), m.stack([a, b]), m.pad(a, 1), m.where(MASK, a, b)),
    "picks": lambda m, a, b: (a[ROWS], m.roll(b, 1, 0), m.triu(a), m.repeat(b, 2, 0), m.pad(a, 1, "reflect")),
}
CASES = {name: (lambda a, b, f=f: f(ops, a, b), lambda a, b, f=f: f(np, a, b)) for name, f in SHARED.items()} | {
    "parts": (
        lambda a, b: (real(a), imag(a), conj(b) * a, view_as_complex(view_as_real(a) * [2, 3]), imag(real(a))),
        lambda a, b: (a.real, a.imag, b.conj() * a, 2 * a.real + 3j * a.imag, 0 * a.real),
    ),
    "normalize": (lambda a, b: ops.normalize(a), lambda a, b: a / np.linalg.norm(a, axis=-1, keepdims=True)),
    "segment_sum": (lambda a, b: ops.segment_sum(a, ROWS, 3), lambda a, b: np.array([a[1], 0 * a[1], a[0] + a[2]])),
    "scan": (horner, horner_in_numpy),
    "nested-loops": (
        lambda a, b: ops.map(lambda row: ops.foldl(lambda p, z: p * z + row, b[0], 1.0 + 0 * row), a),
        lambda a, b: b[0].prod() + a * (b[0, 1] * b[0, 2] + b[0, 2] + 1),
    ),
    "while_loop": (
        lambda a, b: ops.while_loop(lambda z, n: n < 2, lambda z, n: (z * b, n + 1), (a, 0))[0],
        lambda a, b: a * b * b,
    ),
    "recurrent": (
        lambda a, b: ops.recurrent(
            lambda w, s, x: (w * s + x, None), b[0], b[1], a[:1], lambda w, s, x, _, d: (d * conj(s), d * conj(w), d)
        )[1],
        lambda a, b: b[0] * b[1] + a[0],
    ),
    "cond": (lambda a, b: ops.cond(abs(a[0, 0]) > 0, lambda: a * b, lambda: a / b), lambda a, b: a * b),
    "vmap": (
        lambda a, b: lamella.vmap(lambda x, y: conj(x) @ y * x)(a, b),
        lambda a, b: (a.conj() * b).sum(1)[:, None] * a,
    ),
    "custom_gradient": (
        lambda a, b: ops.custom_gradient(lambda z: (z * z, lambda dy: dy * conj(2 * z)))(a) * b,
        lambda a, b: a * a * b,
    ),
}
each_case = pytest.mark.parametrize(("function", "reference"), CASES.values(), ids=CASES)


@each_case
def test_values_and_gradients(function, reference):
    a, b = (complexes(3, 3, seed=seed, dtype="float64") for seed in (0, 1))
    assert_near(function(a, b), reference(a.numpy(), b.numpy()), 1e-9)
    check_gradients(function, [a, b], compiled=False)  # below, with complex arguments and results

    def loss(a, b):
        results = function(a, b)
        return sum(ops.sum(view_as_real(y) * floats(*y.shape, 2)) for y in lamella.tree.flatten(results)), results

    both = grad(loss, (0, 1), has_aux=True)
    assert_near(jit(both)(a, b), both(a, b), 1e-9)


def test_the_gradient_is_the_direction_of_steepest_ascent(run):
    z = complexes(4)
    assert_near(run(grad(lambda z: ops.sum(abs(z) ** 2)), z), 2 * z.numpy())
    assert_near(run(grad(lambda z: ops.sum(imag(z))), z), np.full(4, 1j))


def test_a_tape_watches_a_complex_intermediate():
    with lamella.GradientTape() as tape:
        z = conj(complexes(3))
        loss = real(z) + 2 * imag(z)
    assert_near(tape.gradient(loss, z), np.full(3, 1 + 2j))


def test_extremes(run):
    z = view_as_complex([[3e30, 4e30], [3e-30, -4e-30], [0, 0], [np.inf, 1], [np.nan, 1]])
    np.testing.assert_allclose(run(abs, z), [5e30, 5e-30, 0, np.inf, np.nan], 1e-6)
    assert_near(run(lambda z: z / z, z[:2]), np.ones(2))
    assert_near(run(grad(lambda z: ops.sum(abs(z))), z[:3]), np.array([0.6 + 0.8j, 0.6 - 0.8j, 0]))
    tests = run(lambda z: (ops.isnan(z), ops.isfinite(z), z == conj(z), ops.cast(z, "bool")), z)
    assert_close(np.array(tests), np.array([[0, 0, 0, 0, 1], [1, 1, 1, 0, 0], [0, 0, 1, 0, 0], [1, 1, 0, 1, 1]]))


@pytest.mark.parametrize(
    ("other", "result"),
    [("bool", "complex64"), ("int64", "complex64"), ("float32", "complex64"), ("float64", "complex128")],
)
def test_promotion(other, result):
    assert (complexes(2) * ops.ones(2, other)).dtype == result
    assert abs(ops.ones(2, result)).dtype == {"complex64": "float32", "complex128": "float64"}[result]


def test_creation_and_passing_through(run):
    def made(z, unused):
        n = z.shape[0]
        return (
            z,
            ops.ones_like(z),
            ops.eye(2, dtype="complex64"),
            ops.arange(n, dtype="complex64"),
            z / n,
            ops.sum(abs(z)),
        )

    z = complexes(3).numpy()
    results = run(made, Tensor.of(z), complexes(3), batched=1)
    assert [x.dtype for x in results] == ["complex64"] * 5 + ["float32"]
    assert_near(results, (z, np.ones(3), np.eye(2), np.arange(3), z / 3, abs(z).sum()))
    assert_near(run(lambda z: z, Tensor.of(z)), z)
    assert_near(run(lambda: ops.full(2, 3, "complex64") * 2), np.full(2, 6))
    assert_near(run(lambda z, x: x + 1, Tensor.of(z), 1.0), 2)
    assert complex(Tensor.of(z)[0]) == z[0]


@pytest.mark.cpu
def test_complex_values_inside_a_function_leave_it_native(compiled):
    jit(grad(lambda x: ops.sum(abs(horner(*view_as_complex(x))[1]))))(floats(2, 3, 3, 2))
    assert [isinstance(executable, Segmented) for executable in compiled()] == [False]


REFUSED = {
    **{name: getattr(ops, name) for name in "max argmin sort prod relu tanh sqrt log sign round softmax".split()},
    "less": lambda z: z < 1,
    "maximum": lambda z: ops.maximum(z, 0),
    "power": lambda z: z**0.5,
    "floor_divide": lambda z: z // 2,
    "data": lambda z: ops.array(np.array([1j]), "float32"),
    "cast": lambda z: ops.cast(z, "float32"),
    "cast-to-integer": lambda z: ops.cast(z, "int32"),
    "slice_update": lambda z: ops.slice_update(ops.zeros((2, 2)), (0, 0), z),
    "assign": lambda z: lamella.Variable(np.zeros((2, 2))).assign(z),
    "grad": grad(ops.sum),
    "jacobian": lamella.jacobian(conj),
    "loss": lambda z: lamella.losses.MeanSquaredError()(z, z),
    "layer": lambda z: layers.LayerNormalization()(z),
}


@pytest.mark.parametrize("function", REFUSED.values(), ids=REFUSED)
def test_what_needs_reals_refuses(function, run):
    with pytest.raises(errors.DTypeError, match=r"complex(.|\n)*ops\.real"):
        run(function, complexes(2, 2))


def test_a_complex_variable_cannot_be_trained():
    weight = lamella.Variable(complexes(2))
    with pytest.raises(errors.DTypeError, match="view_as_complex"):
        grad(lambda w: ops.sum(abs(w)))(weight)


def test_view_as_complex_needs_pairs():
    with pytest.raises(errors.ShapeError, match=r"\(2, 3\), but expected \(\.\.\., 2\)"):
        view_as_complex(floats(2, 3))


def test_data_keeps_its_imaginary_part():
    assert [ops.array(x).dtype for x in (1j, [1, 2j], np.array([1j]))] == ["complex64", "complex64", "complex128"]
    z, start = complexes(8, 2).numpy(), lamella.Input((2,), dtype="complex64")
    model = lamella.Model(start, layers.Dense(1)(imag(start)))
    model.compile(lamella.optimizers.SGD(0.3), "mse")
    assert model.fit(z, z.imag.sum(1), epochs=200, verbose=0).history["loss"][-1] < 1e-4
    turned = lamella.Model(start, start * 1j)
    assert_near([turned.predict(x, verbose=0) for x in (z, z.real)], [z * 1j, z.real * 1j])
