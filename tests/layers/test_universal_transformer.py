"""The Universal Transformer, against worked examples of halting and a loop in NumPy."""

import tracemalloc

import numpy as np
import pytest
from scipy.special import expit, logit, softmax

import lamella
from lamella import Input, layers, ops
from lamella.core.compiler.segments import Segmented
from lamella.layers import UniversalTransformer
from tests.helpers import assert_close, floats
from tests.layers.research import each_seed, randomized, reloaded, trained

MASK = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [0, 1, 0, 1]], bool)
ACT = {"recurrence": "act", "return_ponder": True}


def norm(layer, s):
    gamma, beta = layer.get_weights()
    return (s - s.mean(-1, keepdims=True)) / np.sqrt(s.var(-1, keepdims=True) + 1e-3) * gamma + beta


def affine(layer, x):
    kernel, bias = layer.get_weights()
    return np.tensordot(x, kernel, x.ndim - 1) + bias


def attend(layer, s, memory, causal=False):
    q, k, v = affine(layer.query_dense, s), affine(layer.key_dense, memory), affine(layer.value_dense, memory)
    scores = np.einsum("thd,shd->hts", q, k) / np.sqrt(q.shape[-1])
    scores = np.where(np.tri(len(s), dtype=bool), scores, -np.inf) if causal else scores
    return affine(layer.output_dense, np.einsum("hts,shd->thd", softmax(scores, -1), v))


def reference(layer, s, context):
    """The output, the steps and the remainders of one sequence with no padding."""
    time, width = s.shape
    angles = np.arange(20)[:, None] * 10000 ** (-2 * np.arange(width // 2) / width)
    signal, y, (total, used, remainder) = np.c_[np.sin(angles), np.cos(angles)], 0 * s, np.zeros((3, time))
    for n in range(layer.num_steps):
        s = before = s + signal[:time] + signal[n]
        s = s + attend(layer.self_attention, *[norm(layer.self_norm, s)] * 2, layer.causal)
        if context is not None:
            s = s + attend(layer.context_attention, norm(layer.context_norm, s), context)
        s = s + affine(layer.ff_output, np.maximum(affine(layer.ff_hidden, norm(layer.ff_norm, s)), 0))
        for t in np.flatnonzero(remainder == 0) if layer.recurrence == "act" else ():
            w = expit(affine(layer.halting, before)[t, 0])
            if total[t] + w > 1 - layer.act_epsilon or n == layer.num_steps - 1:
                w = remainder[t] = 1 - total[t]
            total[t], used[t] = total[t] + w, used[t] + 1
            y[t] = w * s[t] + (1 if layer.act_accumulate else 1 - w) * y[t]
    return norm(layer.output_norm, y if layer.recurrence == "act" else s), used, remainder


@pytest.mark.parametrize(
    ("p", "steps", "accumulate", "y", "remainder"),
    [(0.4, 6, False, 1.432, 0.2), (0.4, 6, True, 1.8, 0.2), (0.1, 3, False, 2.458, 0.8)],
)
def test_worked_examples_of_halting(p, steps, accumulate, y, remainder, run):
    layer, x = UniversalTransformer(1, 1, steps, act_accumulate=accumulate, **ACT), np.zeros((1, 1, 2), "float32")
    layer.build(x.shape)
    layer.set_weights([0 * w for w in layer.get_weights()])
    layer.halting.bias.assign([logit(p)])
    layer.ff_output.bias.assign([1, 1])  # the states are 1, 2, 3, without the signal and the last normalization
    layer._signal, layer.output_norm = lambda counts: ops.zeros((*counts.shape, 2)), layers.Identity()
    expected = np.full((1, 1, 2), y), np.array([[3]]), np.array([[remainder]]), 0.01 * (3 + remainder)
    assert_close(run(lambda x: (layer(x), layer.losses), x), expected)


@pytest.mark.parametrize(
    ("options", "with_context"),
    [
        ({"causal": True}, True),
        (ACT, False),
        (ACT | {"act_accumulate": True, "act_epsilon": 0.2, "act_weight": 2}, True),
    ],
    ids=["basic", "act", "accumulated"],
)
def test_matches_numpy_wherever_the_padding_is(options, with_context, run):
    x, context = np.where(MASK[..., None], floats(3, 4, 6), np.nan), floats(3, 3, 5, seed=1)
    context[~(known := MASK[::-1, 1:])] = np.nan
    layer = randomized(UniversalTransformer(2, 7, 4, **options), x.shape, context.shape if with_context else None)
    if layer.recurrence == "act":
        layer.halting.set_weights([0.5 * layer.halting.kernel.numpy(), [-0.5]])

    def call(x, context, mask, known):
        return layer(x, context if with_context else None, mask=mask, context_mask=known), layer.losses

    results, losses = run(call, x, context, MASK, known, batched=4)
    rows = [reference(layer, x[i, MASK[i]], context[i, known[i]] if with_context else None) for i in range(3)]
    y, used, remainders = map(np.concatenate, zip(*rows, strict=True))
    if layer.recurrence == "act":
        assert len(set(used)) > 1 and not results[1].numpy()[~MASK].any()
        assert_close([part.numpy()[MASK] for part in results], (y, used, remainders), 1e-4)
        assert_close(losses, [layer.act_weight * np.mean(used + remainders)])
    else:
        assert_close((results.numpy()[MASK], losses), (y, []), 1e-4)


@pytest.mark.parametrize("options", [{}, ACT | {"act_weight": 1}], ids=["basic", "act"])
def test_gradients(options):
    x, context = floats(1, 3, 2, dtype="float64"), floats(1, 2, 1, dtype="float64")
    layer = randomized(UniversalTransformer(1, 2, 2, dtype="float64", **options), x.shape, context.shape, spread=0.3)
    lamella.check_gradients(lambda *xs: (layer(*xs, mask=MASK[1:2, :3]), layer.losses), [x, context], layer.weights)


def test_the_loop_ends_when_every_position_has_halted(run):
    layer, x = UniversalTransformer(1, 2, 100, dropout=0.1, **ACT), floats(3, 4, 2)
    layer.build(x.shape)
    assert layer.halting.bias.numpy() == [1]
    layer.halting.kernel.assign(np.zeros((2, 1)))
    used = run(lambda x, mask: layer(x, mask=mask, training=True), x, MASK, batched=2)[1]
    draws = layer.residual_dropout.seed_generator.state.numpy()[1]
    assert_close((used, draws), (2 * MASK, 2 * 2))


@pytest.mark.slow
@pytest.mark.cpu
def test_steps_that_are_allowed_but_not_taken_need_no_memory():
    def peak(num_steps):
        layer, x = UniversalTransformer(1, 2, num_steps, "act"), floats(64, 32, 2)
        layer.build(x.shape)
        layer.halting.kernel.assign(np.zeros((2, 1)))
        step = lamella.jit(lamella.grad(lambda x: ops.sum(layer(x) ** 3)), 1)
        step(x[:32])
        tracemalloc.start()
        step(x)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(60) < 2 * peak(6)


@pytest.mark.cpu
@pytest.mark.parametrize("recurrence", ["basic", "act"])
def test_it_is_one_native_program(recurrence, compiled):
    layer = randomized(UniversalTransformer(1, 2, 2, recurrence), (3, 4, 2))
    lamella.jit(lambda x, mask: layer(x, mask=mask), 2)(floats(3, 4, 2), MASK)
    (executable,) = compiled()
    assert not isinstance(executable, Segmented)


def test_a_batch_of_padding_alone_costs_nothing():
    layer = UniversalTransformer(1, 2, recurrence="act")
    assert np.isfinite(layer(floats(3, 4, 2), mask=np.zeros_like(MASK))).all()
    assert_close(layer.losses, [0])


def test_dropout_acts_in_training_alone():
    layer, x = UniversalTransformer(1, 2, 2, dropout=0.5), floats(3, 4, 4)
    assert np.array_equal(layer(x), layer(x)) and not np.allclose(layer(x, training=True), layer(x))


@pytest.mark.slow
def test_an_encoder_and_a_decoder_train_ignore_padding_and_reload(tmp_path):
    source, target, embed = (
        Input((None,), dtype="int32"),
        Input((None,), dtype="int32"),
        layers.Embedding(9, 4, mask_zero=True),
    )
    encoded = UniversalTransformer(2, 4, 2, dropout=0.1)(embed(source))
    decoded, used, _ = UniversalTransformer(1, 4, 3, causal=True, act_accumulate=True, **ACT)(embed(target), encoded)
    model = lamella.Model([source, target], layers.GlobalAveragePooling1D()(decoded))
    a, b = np.int32([[1, 2, 3], [4, 5, 6]]), np.int32([[7, 8], [2, 1]])
    padded = [np.pad(a, [(0, 0), (2, 1)]), np.pad(b, [(0, 0), (1, 1)])]
    twin = reloaded(trained(model, padded, floats(2, 4), epochs=2), tmp_path)
    assert used.shape == (None, None)
    assert_close(twin(padded), model([a, b]))


@each_seed
def test_ponders_longer_on_harder_inputs(seed, tmp_path):
    """Each position has a value and a link, and must fetch the value 0, 1 or 2 links away. Two links need two steps."""
    lamella.utils.set_random_seed(seed)
    generator, shape = np.random.default_rng(seed), (3700, 6)
    links, hops, values = (
        generator.integers(6, size=shape),
        generator.integers(3, size=shape),
        generator.normal(size=shape),
    )
    near = np.take_along_axis(values, links, 1)
    y = np.choose(hops, [values, near, np.take_along_axis(near, links, 1)])[..., None]
    x = np.concatenate([np.eye(6)[links], np.eye(3)[hops], values[..., None]], -1)

    inputs, layer = Input(x.shape[1:]), UniversalTransformer(4, 32, 4, act_epsilon=0.1, act_weight=0.1, **ACT)
    states, used, _ = layer(layers.Dense(32)(inputs))
    model = lamella.Model(inputs, layers.Dense(1)(states))
    layer.halting.kernel.assign(np.zeros((32, 1)))  # all start alike, and halting waits until a second step is of use
    settling = lamella.optimizers.schedules.CosineDecay(0.003, 1000)  # halting is discrete, so a fixed rate never rests
    for learns_to_halt, epochs, rate in (False, 12, 0.003), (True, 10, settling):
        layer.halting.trainable = learns_to_halt
        trained(model, x[500:], y[500:], epochs, rate=rate)
    twin = reloaded(lamella.Model(inputs, [model.output, used]), tmp_path)
    answers, steps = (part.numpy() for part in twin(x[:500]))
    assert np.mean((answers - y[:500]) ** 2) < 0.05  # one step alone leaves 0.27
    assert steps[hops[:500] == 2].mean() > steps[hops[:500] == 0].mean() + 0.5


ERRORS = {
    "num_heads=0": lambda: UniversalTransformer(0, 2),
    "ff_dim=0": lambda: UniversalTransformer(1, 0),
    "num_steps=0": lambda: UniversalTransformer(1, 2, 0),
    "recurrence='gru'": lambda: UniversalTransformer(1, 2, recurrence="gru"),
    "dropout=1": lambda: UniversalTransformer(1, 2, dropout=1),
    "act_epsilon=1": lambda: UniversalTransformer(1, 2, act_epsilon=1, **ACT),
    "act_weight=-1": lambda: UniversalTransformer(1, 2, act_weight=-1, **ACT),
    "return_ponder=True, but expected False, or recurrence='act'": lambda: UniversalTransformer(
        1, 2, return_ponder=True
    ),
    "3 features, but expected an even": lambda: UniversalTransformer(3, 2)(floats(1, 2, 3)),
    "6 features, .* num_heads=4": lambda: UniversalTransformer(4, 2)(floats(1, 2, 6)),
    r"expected \(batch, time, features\)": lambda: UniversalTransformer(1, 2)(floats(2, 4)),
    "a context of shape": lambda: UniversalTransformer(1, 2)(floats(1, 2, 4), floats(1, 4)),
    "built without one": lambda: randomized(UniversalTransformer(1, 2), (1, 2, 4))(*floats(2, 1, 2, 4)),
    "mask of shape": lambda: UniversalTransformer(1, 2)(floats(3, 2, 4), mask=MASK),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises(ValueError, match=message):
        ERRORS[message]()
