import itertools

import numpy as np
import pytest

import lamella
from lamella import Input, Model, Tensor, check_gradients, errors, grad, jit, ops
from lamella.ops import hmm_log_prob, permutohedral_blur, view_as_complex, view_as_real, wpe_filter
from tests.helpers import assert_close, floats

INIT, TRANS, OBS = np.log([0.6, 0.4]), np.log([[0.7, 0.3], [0.4, 0.6]]), np.log([[0.5, 0.1], [0.4, 0.3], [0.1, 0.6]])
NEIGHBORS = np.array([[[-1, 1], [2, -1]], [[0, 2], [-1, -1]], [[1, -1], [-1, 0]]])
MASK = np.array([[1, 1, 1, 1], [0, 1, 0, 1], [1, 1, 0, 0], [0, 0, 0, 0]], bool)


def over_all_paths(init, trans, obs):
    def score(path):
        return init[path[0]] + trans[path[:-1], path[1:]].sum() + obs[range(len(obs)), path].sum()

    paths = itertools.product(range(len(init)), repeat=len(obs))
    return np.logaddexp.reduce([score(path) for path in paths]) if len(obs) else 0.0


def test_hmm_example(run):
    assert_close(run(hmm_log_prob, INIT, TRANS, OBS), -3.316489)  # a transition before the first step gives -3.339801
    assert_close(run(hmm_log_prob, INIT, TRANS, OBS[:0]), 0)


def test_hmm_broadcasts_and_skips_masked_steps(run):
    init, trans, obs = floats(3), floats(2, 1, 3, 3), np.where(MASK[..., None], floats(4, 4, 3), np.nan)
    expected = [[over_all_paths(init, t[0], o[m]) for o, m in zip(obs, MASK, strict=True)] for t in trans]
    assert_close(run(hmm_log_prob, init, trans, obs, MASK), np.array(expected))
    gradients = run(grad(lambda *args: ops.sum(hmm_log_prob(*args, MASK)), (0, 1, 2)), init, trans, obs)
    assert all(np.isfinite(x).all() for x in gradients)
    assert_close(np.sum(gradients[2].numpy(), -1), 2.0 * MASK)  # a step's posteriors sum to 1


def test_hmm_with_impossible_states(run):
    with np.errstate(divide="ignore"):  # left to right; the second sequence cannot happen
        init, trans = np.log([1, 0, 0]), np.log([[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]])
        obs = np.log([[[0.5, 1, 1], [0, 0.25, 1]], [[1, 1, 1], [0, 0, 1]]])
    assert_close(run(hmm_log_prob, init, trans, obs), np.array([np.log(1 / 16), -np.inf]))
    gradients = run(grad(lambda *args: ops.sum(hmm_log_prob(*args)), (0, 1, 2)), init, trans, obs)
    assert_close(gradients, (np.eye(3)[0], np.outer([1, 0, 0], [0, 1, 0]), np.array([np.eye(2, 3), np.zeros((2, 3))])))


def test_hmm_agrees_with_hmmlearn_on_a_long_sequence():
    rng, model = np.random.default_rng(0), pytest.importorskip("hmmlearn.hmm").CategoricalHMM(4)
    tables = rng.dirichlet(np.ones(4)), rng.dirichlet(np.ones(4), 4), rng.dirichlet(np.ones(6), 4)
    model.startprob_, model.transmat_, model.emissionprob_ = tables
    symbols = rng.integers(6, size=20_000)
    init, trans, emission = (np.log(table).astype("float32") for table in tables)
    value, posteriors = jit(lamella.value_and_grad(hmm_log_prob, 2))(init, trans, emission.T[symbols])
    expected = model.score_samples(symbols[:, None])
    assert_close(value, expected[0])
    assert_close(posteriors, expected[1], 1e-4)


@pytest.mark.parametrize(
    ("delay", "expected"), [(1, [1, 0] + [-1] * 8), (0, [0] + [-1] * 9), (9, [1] * 9 + [0]), (10**9, [1] * 10)]
)
def test_wpe_example(delay, expected, run):
    assert_close(run(lambda y, g: wpe_filter(y, g, delay), np.ones((1, 10)), np.ones((2, 1, 1))), np.array([expected]))


def test_wpe_agrees_with_nara_wpe(run):
    wpe = pytest.importorskip("nara_wpe.wpe")
    y = floats(3, 2, 40, dtype="float64") + 1j * floats(3, 2, 40, seed=1)
    g = np.stack([wpe.get_filter_matrix_conj_v5(band, wpe.get_power_inverse(band), 4, 2) for band in y])
    expected = np.stack([wpe.wpe_v0(band, taps=4, delay=2, iterations=1) for band in y])
    actual = run(lambda y, g: view_as_real(wpe_filter(y, g, 2)), Tensor.of(y), Tensor.of(g))
    assert_close(actual, np.stack([expected.real, expected.imag], -1), 1e-8)


def test_blur_example(run):
    values = np.float32([[0], [1], [2], [4], [0]])
    for neighbors in NEIGHBORS, np.where(NEIGHBORS < 0, 3, NEIGHBORS):  # either sentinel stands for none
        assert_close(run(permutohedral_blur, values, neighbors), np.array([[0], [4.5], [4.5], [6], [0]]))


GRADIENTS = {
    "hmm": (lambda *args: hmm_log_prob(*args, MASK), [(3,), (4, 3, 3), (4, 4, 3)]),
    "wpe": (lambda y, g: wpe_filter(y, g, 1), [(2, 2, 4), (5, 2, 2)]),
    "wpe-complex": (
        lambda y, g: view_as_real(wpe_filter(view_as_complex(y), view_as_complex(g), 2)),
        [(2, 5, 2), (2, 2, 2, 2, 2)],
    ),
    "blur": (lambda values: permutohedral_blur(values, NEIGHBORS), [(5, 2)]),
}


@pytest.mark.parametrize(("function", "shapes"), GRADIENTS.values(), ids=GRADIENTS)
def test_gradients(function, shapes):
    inputs = [floats(*shape, seed=seed, dtype="float64") for seed, shape in enumerate(shapes)]
    check_gradients(function, inputs)


def test_blur_takes_the_last_index_of_a_narrow_type(run):
    values, neighbors = floats(202, 1), np.full((200, 1, 2), 127)
    assert_close(run(permutohedral_blur, values, neighbors.astype("int8")), permutohedral_blur(values, neighbors))


WIRED = {
    "hmm": (lambda x: hmm_log_prob(floats(2), floats(2, 2), x), (None, 2), (None,)),
    "wpe": (lambda x: wpe_filter(x, floats(3, 2, 2), 4), (2, None), (None, 2, None)),
    "blur": (lambda x: permutohedral_blur(ops.ones((5, 1)) * ops.sum(x, (1, 2)), NEIGHBORS).T, (None, 1), (None, 5)),
}


@pytest.mark.parametrize(("function", "shape", "result"), WIRED.values(), ids=WIRED)
def test_one_program_serves_every_length(function, shape, result, compiled):
    start = Input(shape)
    model = Model(start, function(start))
    assert model.output.shape == result
    for length in 5, 9, 4:
        x = floats(3, *(size or length for size in shape))
        assert_close(model.predict(x, verbose=0), function(ops.array(x)))
    assert len(compiled()) == 1


@pytest.mark.parametrize(
    ("function", "args", "error", "message"),
    [
        (hmm_log_prob, (INIT, np.eye(3), OBS), errors.ShapeError, r"\(3, 3\).*expected"),
        (hmm_log_prob, (INIT[:1], TRANS, OBS), errors.ShapeError, "same S"),
        (hmm_log_prob, (INIT, TRANS, OBS[0]), errors.ShapeError, "same S"),
        (hmm_log_prob, (INIT, TRANS, OBS, [True]), errors.ShapeError, "mask"),
        (lambda y, g: wpe_filter(y, g, -1), (floats(2, 5), floats(1, 2, 2)), ValueError, "delay=-1"),
        (lambda y, g: wpe_filter(y, g, 1), (floats(5, 2), floats(1, 2, 2)), errors.ShapeError, r"\(5, 2\)"),
        (permutohedral_blur, (floats(3, 1), NEIGHBORS), errors.ShapeError, r"M \+ 2"),
        (permutohedral_blur, (floats(5, 1), NEIGHBORS * 1.0), errors.DTypeError, "integers"),
        (permutohedral_blur, (floats(5, 1), NEIGHBORS + 2), errors.OutOfRangeError, "neighbour 4.*-1 to 3"),
        (permutohedral_blur, (floats(5, 1), NEIGHBORS - 1), errors.OutOfRangeError, "neighbour -2"),
    ],
)
def test_bad_input(function, args, error, message, run):
    with pytest.raises(error, match=message):
        run(function, *args)
