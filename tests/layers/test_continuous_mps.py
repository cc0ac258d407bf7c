import numpy as np
import pytest

import lamella
from lamella import Input, Sequential, errors, layers, ops
from lamella.core.compiler.segments import Segmented
from lamella.layers.continuous_mps import ContinuousMPS
from tests.helpers import assert_close, assert_same, floats

MASK = np.array([[1, 1, 1, 1, 1], [0, 1, 0, 1, 1], [1, 1, 1, 0, 0], [0, 0, 0, 0, 0]], bool)


def built(*args, **kwargs):
    layer = ContinuousMPS(*args, **kwargs)
    layer.build((None, None))
    return layer


def reference(layer, signal):
    a, r, psi = (pairs @ [1, 1j] for pairs in layer.get_weights())
    h, loss = (a + a.conj().T) / 2, 0.0
    for x in np.diff(signal) if layer.increments else signal:
        psi = psi / np.linalg.norm(psi)
        loss += (x - 2 * (psi.conj() @ r @ psi).real) ** 2 / 2
        psi = psi + layer.dt * (-1j * h - r.conj().T @ r / 2 + x * r) @ psi
    return loss


@pytest.mark.parametrize(("coupling", "expected"), [([[0, 1], [1, 0]], 1.804234), ([[0, 0], [0, 0]], 1.125)])
def test_example(coupling, expected, run):
    """Scoring a sample after the update that it drives would give another figure."""
    layer = built(2, dt=0.1)
    layer.hamiltonian.assign(np.multiply.outer(np.diag([0, 1]), [1, 0]))
    layer.coupling.assign(np.multiply.outer(coupling, [1, 0]))
    assert_close(run(layer, np.float32([[1, 0.5, -1]])), np.array([expected]))


@pytest.mark.parametrize("increments", [False, True])
def test_masked_samples_are_skipped(increments, run):
    layer, x = built(3, 0.2, increments, learn_initial=True), np.where(MASK, floats(4, 5), np.nan)
    layer.initial.assign(floats(3, 2))
    expected = np.array([reference(layer, row[valid]) for row, valid in zip(x, MASK, strict=True)])
    assert_close(run(lambda x, mask: (layer(x, mask), *layer.losses), x, MASK, batched=2), (expected, expected.mean()))


@pytest.mark.parametrize("increments", [False, True])
def test_gradients(increments):
    layer, x = built(2, 0.2, increments, learn_initial=True, dtype="float64"), floats(4, 5, dtype="float64")
    lamella.check_gradients(lambda x: layer(x, MASK), [x], layer.weights)


def test_the_first_state_is_fixed_unless_learned():
    assert [weight.name for weight in built(2).trainable_weights] == ["hamiltonian", "coupling"]


def tones(rows, seed):
    """One frequency, at random phases."""
    return np.sin(0.5 * np.arange(40) + np.random.default_rng(seed).uniform(0, 2 * np.pi, (rows, 1))).astype("float32")


def test_learns_a_tone_natively(compiled):
    model = Sequential([Input((None,)), ContinuousMPS(4, dt=0.2)])
    model.compile(lamella.optimizers.Adam(0.05))
    model.fit(tones(256, 0), epochs=40, verbose=0)
    assert not any(isinstance(executable, Segmented) for executable in compiled())
    x = tones(64, 1)
    assert model.evaluate(x, verbose=0) < 0.1 * np.mean(np.sum(x**2, 1) / 2)  # of the loss for predicting 0


def test_fits_with_a_mask_and_reloads(tmp_path):
    layer = ContinuousMPS(3, 0.1, increments=True, learn_initial=True)
    model, x = Sequential([Input((None, 1)), layers.Masking(), layer]), (floats(4, 5) * MASK)[..., None]
    model.compile("adam")
    expected = np.mean([reference(layer, row[valid, 0]) for row, valid in zip(x, MASK, strict=True)])
    assert_close(model.fit(x, verbose=0).history["loss"], [expected])
    model.save(tmp_path / "model.keras")
    loaded = lamella.models.load_model(tmp_path / "model.keras")
    assert loaded.layers[-1].get_config() == layer.get_config()
    assert_same(loaded.predict(x[:3, :4], verbose=0), model.predict(x[:3, :4], verbose=0))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ContinuousMPS(0), ValueError, "bond_dim=0"),
        (lambda: ContinuousMPS(2, dt=0), ValueError, "dt=0"),
        (lambda: ContinuousMPS(2)(floats(4, 5, 2)), errors.ShapeError, r"\(4, 5, 2\), but expected"),
        (lambda: ContinuousMPS(2)(floats(4, 5), MASK[:, 0]), errors.ShapeError, r"mask of \(4,\)"),
        (lambda: ContinuousMPS(2)(ops.ones((4, 5), "complex64")), errors.DTypeError, "complex64"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
