"""Merging, attention, and the other layers of docs/layers.md, against Keras."""

import inspect
import pickle

import numpy as np
import pytest

import lamella
from lamella import Input, InputSpec, errors, layers, ops
from lamella.core.convert import with_mask
from tests.helpers import assert_close, assert_same, floats
from tests.layers.parity import assert_like_keras, twins

A, B, C = (floats(2, 4, 6, seed=seed) for seed in range(3))
LONG, ROWS, FILM = floats(2, 5, 3, seed=3), floats(2, 6, seed=4), floats(2, 3, 5, 4, 2, seed=5)
M, N = np.array([[[1, 1, 0, 0], [1, 0, 1, 1]], [[1, 0, 1, 0], [0, 0, 1, 1]]], bool)
LONG_MASK, PAIRS = floats(2, 5, seed=6) > 0, floats(2, 4, 5, seed=7) > -0.5
SCORES = {"return_attention_scores": True}

pytestmark = pytest.mark.filterwarnings("ignore:Argument `alpha`", "ignore:Layer .* was passed an input with a mask")


def case(name, *args, x=A, masks=None, call=None, **kwargs):
    return pytest.param(name, args, kwargs, x, masks, call or {}, id=name)


def cross(query, value):
    return {"query": query, "value": value}


CASES = [
    case("Add", x=[A, B, C], masks=[M, N, M]),
    case("Add", x=[A, ROWS], masks=[M, None]),
    case("Subtract", x=[A, B[:, :1]]),
    case("Average", x=[A, B, C], masks=[M, N, None]),
    case("Multiply", x=[A, B], masks=[M, N]),
    case("Multiply", x=[A, B], masks=[None, N]),
    case("Maximum", x=[A, B, C], masks=[M, N, M]),
    case("Minimum", x=[A, B, C], masks=[M, None, N]),
    case("Concatenate", x=[A, B], masks=[M, N]),
    case("Concatenate", 1, x=[A, B], masks=[M, None]),
    case("Dot", -1, True, x=[ROWS, A[:, 0]]),
    case("Dot", (2, 1), x=[A, ROWS], masks=[M, None]),
    case("Dot", (3, 1), x=[FILM, A]),
    case("Permute", (3, 1, 4, 2), x=FILM),
    case("RepeatVector", 3, x=ROWS),
    case("Identity", masks=M),
    case("Lambda", lambda x, k: x[:, 1:] * k, (3, 6), lambda x, m: m if m is None else m[:, 1:], {"k": 2}, masks=M),
    case("ReLU", 1.0, 0.2, 0.3, masks=M),
    case("LeakyReLU", alpha=0.1, masks=M),
    case("PReLU", shared_axes=[1], masks=M),
    case("ELU", 0.5, masks=M),
    case("Softmax", (1, 2)),
    case("Softmax", x=A[..., 0], masks=M),
    case("Softmax", x={"inputs": A, "mask": (B > 0) & M[..., None]}),
    case("SpatialDropout1D", 0.5, masks=M),
    case("SpatialDropout2D", 0.5, "channels_first", x=FILM[0:, 0]),
    case("GaussianNoise", 0.5, masks=M),
    case("GaussianDropout", 0.5, masks=M),
    case("AlphaDropout", 0.5, masks=M),
    case("ActivityRegularization", 0.1, 0.2, masks=M),
    case("GroupNormalization", 2, masks=M),
    case("GroupNormalization", -1, 1, scale=False, x=FILM),
    case("RMSNormalization", [1, 2], 0.1),
    case("UnitNormalization", 1, masks=M),
    case("EinsumDense", "abc,cde->abde", (4, 2, 3), "tanh", "d"),
    case("EinsumDense", "...bc,bcd->...bd", (4, 3), bias_axes="bd", x=FILM[:, 0]),
    case("EinsumDense", "ab...,bc->ac...", 2, bias_axes="c", x=FILM),
    # With dropout, Keras too gives zero weights to a query that sees nothing.
    case("MultiHeadAttention", 2, 3, 4, 0.1, x={"query": A, "value": LONG, "key": -LONG, "attention_mask": PAIRS}),
    case("MultiHeadAttention", 2, 3, output_shape=(2, 2), use_gate=True, sliding_window=2, x=cross(A, B)),
    case("MultiHeadAttention", 2, 3, dropout=0.1, x=cross(A, B), masks=cross(M, N), call={"use_causal_mask": True}),
    case("MultiHeadAttention", 2, 2, use_bias=False, attention_axes=(1, 3), x=cross(FILM, -FILM), call=SCORES),
    case("GroupQueryAttention", 3, 4, 2, 0.1, x=cross(A, LONG) | {"key_mask": LONG_MASK}),
    case("Attention", True, x=[A, B, C], masks=[M, N, None], call={"use_causal_mask": True} | SCORES),
    case("Attention", True, "concat", x=[A, B[:, :3]]),
    case("AdditiveAttention", x=[A, B], masks=[M, N], call=SCORES),
    case("ConvLSTM2D", 2, (3, 2), 2, "same", return_state=True, x=FILM),
    case("ConvLSTM2D", 2, 2, data_format="channels_first", go_backwards=True, return_sequences=True, x=FILM),
]


def by_name(k, layer):
    """A layer that passes the entries of a dict to `layer` as its arguments."""

    class ByName(k.Layer):
        def call(self, inputs, **kwargs):
            return self.layer(**inputs, **kwargs)

    outer = ByName()
    outer.layer = layer
    return outer


@pytest.mark.parametrize(("name", "args", "kwargs", "x", "masks", "call"), CASES)
def test_like_keras(name, args, kwargs, x, masks, call):
    def make(k, config=None):
        kind = getattr(k.layers, name)
        layer = kind.from_config(config) if config else kind(*args, **kwargs)
        return by_name(k, layer) if isinstance(x, dict) else layer

    ours, theirs = assert_like_keras(make, x, masks, **call)
    assert [w.name for w in ours.weights] == [w.name for w in theirs.weights]
    again = make(lamella, getattr(ours, "layer", ours).get_config())
    again(x, **call)
    again.set_weights(ours.get_weights())
    assert_same(again(x, **call), ours(x, **call))


@pytest.mark.parametrize("name", sorted({row.id for row in CASES}))
def test_arguments_have_the_order_and_defaults_of_keras(name, keras):
    def positional(parameters):
        found = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "self"]
        return [(p.name, str(p.default).lower()) for p in found]

    ours, theirs = getattr(layers, name), positional(inspect.signature(getattr(keras.layers, name)).parameters.values())
    declared = ours._signature.parameters if name == "ConvLSTM2D" else ours._parameters
    declared = inspect.signature(ours.__init__).parameters if "Spatial" in name else declared
    assert positional(declared.values()) == [p for p in theirs if not p[0].startswith(("lora", "quantization"))]


@pytest.mark.parametrize("name", "Add Subtract Multiply Average Maximum Minimum Concatenate Dot".split())
def test_merging_functions(name):
    layer = layers.Dot(-1) if name == "Dot" else getattr(layers, name)()
    assert_same(getattr(layers, name.lower())([A, B], name="merged"), layer([A, B]))


def translator(k):
    L, source, target = k.layers, k.Input((None,), dtype="int32"), k.Input((None,), dtype="int32")
    x, y = L.Embedding(5, 4, mask_zero=True)(source), L.Embedding(5, 4, mask_zero=True)(target)
    y = L.Add()([y, L.MultiHeadAttention(2, 2, use_gate=True)(y, y, use_causal_mask=True)])
    y = L.GroupQueryAttention(2, 2, 1)(L.PReLU("ones", shared_axes=[1])(y), x)
    y = L.GlobalAveragePooling1D()(L.Concatenate()([y, L.AdditiveAttention()([y, x])]))
    return k.Model([source, target], y)


def test_attention_crosses_files_and_ignores_padding(tmp_path):
    ids = [np.int32([[1, 2, 3]]), np.int32([[4, 1]])]
    ours, theirs = twins(translator, ids)
    for source, target in (ours, theirs), (theirs, ours):
        target.set_weights([np.zeros(w.shape) for w in target.weights])
        source.save_weights(tmp_path / "a.weights.h5")
        target.load_weights(tmp_path / "a.weights.h5")
        assert_same(ours.get_weights(), theirs.get_weights())
    expected = theirs.predict(ids, verbose=0)
    for padding in 0, 2:
        assert_close(ours.predict([np.pad(x, [(0, 0), (0, padding)]) for x in ids], verbose=0), expected, 1e-4)
    assert_close(pickle.loads(pickle.dumps(ours))(ids), expected, 1e-4)


def test_a_query_that_sees_nothing_gives_the_bias(run):
    layer = layers.MultiHeadAttention(2, 3, bias_initializer="ones")
    layer.build(A.shape, A.shape)
    y, dx = run(lambda x: (layer(x, x, query_mask=M), lamella.grad(lambda x: ops.sum(layer(x, x, x, M, M)))(x)), A)
    assert (y.numpy()[~M] == 1).all()
    assert (dx.numpy()[~M] == 0).all()
    assert np.isfinite(dx.numpy()).all()


def test_attention_heeds_the_mask_of_the_key():
    assert_same(layers.Attention()([A, B, C], mask=[None, None, N]), layers.Attention()([A, B, C], mask=[None, N]))


def test_projections_start_apart_and_with_the_fans_of_their_matrices():
    layer = layers.MultiHeadAttention(8, 16)
    layer.build((None, None, 64), (None, None, 64))
    assert not np.allclose(layer.query_dense.kernel, layer.key_dense.kernel)
    for dense in layer.query_dense, layer.output_dense:
        assert_close(abs(dense.kernel.numpy()).max() / (6 / (64 + 128)) ** 0.5, 1, 0.01)


@pytest.mark.parametrize(
    ("name", "args", "kwargs", "x", "masks", "call"),
    [
        case("ActivityRegularization", 0.1, 0.2, x={"inputs": A}),
        case("MultiHeadAttention", 2, 3, activity_regularizer="l2", kernel_regularizer="l1", x=cross(A, B)),
        case("GroupQueryAttention", 3, 2, 1, activity_regularizer="l2", x=cross(A, B)),
    ],
)
def test_losses(name, args, kwargs, x, masks, call):
    ours, theirs = twins(lambda k: by_name(k, getattr(k.layers, name)(*args, **kwargs)), x)
    ours(x), theirs(x)
    assert_close(sum(ours.losses), sum(theirs.losses))


@pytest.mark.parametrize(
    ("make", "fill", "mean", "variance", "shared"),
    [
        (lambda: layers.GaussianNoise(2.0), 1, 1, 4, ()),
        (lambda: layers.GaussianDropout(0.2), 2, 2, 1, ()),
        (lambda: layers.AlphaDropout(0.3), floats(100, 2, 2, 100), 0, 1, ()),
        (lambda: layers.SpatialDropout2D(0.2), 2, 2, 1, (1, 2)),
        (lambda: layers.SpatialDropout2D(0.2, "channels_first"), 2, 2, 1, (2, 3)),
        (lambda: layers.TimeDistributed(layers.SpatialDropout1D(0.2)), 2, 2, 1, (2,)),
    ],
)
def test_noise_in_training(make, fill, mean, variance, shared, run):
    layer, x = make(), np.zeros((100, 2, 2, 100), "float32") + fill
    x = x.swapaxes(1, 3) if shared == (2, 3) else x
    layer(x)
    first, second = (y.numpy() for y in run(lambda x: (layer(x, training=True), layer(x, training=True)), x))
    assert_close([first.mean(), first.var()], [mean, variance], 0.04)
    assert tuple(axis for axis in range(4) if not np.ptp(first, axis).any()) == shared
    assert (first != second).any()


@pytest.mark.parametrize(
    ("make", "args"),
    [
        (lambda: layers.MultiHeadAttention(2, 3, dropout=0.5), (A, B)),
        (lambda: layers.Attention(dropout=0.5), ([A, B],)),
        (lambda: layers.ConvLSTM2D(2, 2, dropout=0.5), (FILM,)),
        (lambda: layers.ConvLSTM2D(2, 2, recurrent_dropout=0.5), (FILM,)),
    ],
)
def test_dropout_inside_acts_only_in_training(make, args):
    layer = make()
    assert_same(layer(*args), layer(*args))
    assert not np.allclose(layer(*args, training=True), layer(*args))


def test_masks_that_keras_loses_or_misreads():
    x = with_mask(ops.array(A[..., :4]), M)
    for layer in layers.Softmax(), layers.RMSNormalization():
        assert_same([layer(x), layer(x)._keras_mask], [layer(A[..., :4]), M])
    assert_close(ops.sum(layers.Softmax(1)(x) * M[..., None], 1), np.ones((2, 4)))
    with pytest.warns(UserWarning, match="Lambda 'twice' drops the mask"):
        layers.Lambda(lambda x: 2 * x, name="twice")(x)
    assert_same(layers.Lambda(lambda x, mask, training: mask & training)(x, training=True), M)


def test_conv_lstm_skips_masked_frames(run):
    layer, mask = layers.ConvLSTM2D(2, 2, return_sequences=True), M[:, 1:]
    expected = [layer(film[keep][None])[0] for film, keep in zip(FILM, mask, strict=True)]
    y, kept = run(lambda x, mask: (y := layer(x, mask=mask), y._keras_mask), FILM, mask)
    assert_close(kept, mask)
    assert_close([row[keep] for row, keep in zip(y.numpy(), mask, strict=True)], expected)


def checked(spec):
    layer = layers.Identity()
    layer.input_spec = spec
    return layer


@pytest.mark.parametrize(
    ("spec", "good", "bad"),
    [
        (InputSpec(ndim=3), A, ROWS),
        (InputSpec(min_ndim=3), FILM, ROWS),
        (InputSpec(max_ndim=3), A, FILM),
        (InputSpec(axes={-1: 6}), ROWS, LONG),
        (InputSpec(shape=(None, 4, None)), Input((None, 2)), LONG),
        (InputSpec(shape=(None, 4), allow_last_axis_squeeze=True), A[..., :1], A),
        (InputSpec("int32"), np.int32([1]), A),
        ([InputSpec(ndim=3), InputSpec(ndim=2, optional=True)], [A, None], [A]),
        ([InputSpec(ndim=3, name="b"), InputSpec(ndim=2, name="a")], {"a": ROWS, "b": A}, {"a": A, "b": ROWS}),
    ],
)
def test_input_spec(spec, good, bad):
    checked(spec)(good)
    with pytest.raises((errors.ShapeError, errors.DTypeError), match=r"Identity 'identity_1' got .* but expected"):
        checked(spec)(bad)


def test_stateless_call(run):
    model = lamella.Sequential([Input((4, 6)), layers.BatchNormalization(), layers.GRU(2, kernel_regularizer="l2")])
    before = [variable.numpy() for variable in model.variables]
    values, state = [w.numpy() + 0.1 for w in model.trainable_variables], before[2:4] + before[7:]

    def stateless(values):
        y, _, losses = model.stateless_call(values, state, A, training=True, return_losses=True)
        return ops.sum(y) + sum(losses)

    actual = run(
        lambda v: (lamella.value_and_grad(stateless)(v), model.stateless_call(v, state, A, training=True)[1]), values
    )
    assert_same([variable.numpy() for variable in model.variables], before)
    lamella.tree.map_structure(lamella.Variable.assign, model.trainable_variables, values)
    with lamella.GradientTape() as tape:
        total = ops.sum(model(A, training=True)) + sum(model.losses)
    assert_close(actual, [total, tape.gradient(total, model.trainable_variables), model.non_trainable_variables])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: layers.Add()(A), "a list of tensors"),
        (lambda: layers.Subtract()([A, B, C]), "a list of tensors: 2"),
        (lambda: layers.Add()([A, LONG]), "Add 'add'.*broadcast"),
        (lambda: layers.Dot(1)([A, LONG]), "equal sizes"),
        (lambda: layers.Permute((0, 1)), "dims"),
        (lambda: layers.RepeatVector(2)(A), "ndim=2"),
        (lambda: layers.Lambda(abs, (6,))(A), "output_shape"),
        (lambda: layers.ReLU(-1), "max_value"),
        (lambda: layers.LeakyReLU(0.1, alpha=0.2), "not both"),
        (lambda: layers.PReLU()(Input((None, 3))), "shared_axes"),
        (lambda: layers.GaussianDropout(1), "below 1"),
        (lambda: layers.SpatialDropout2D(0.1)(A), "ndim=4"),
        (lambda: layers.GroupNormalization(4)(A), "a divisor of its 6"),
        (lambda: layers.EinsumDense("ab,bc", 2), "equation"),
        (lambda: layers.EinsumDense("abc,cd->abd", (5, 2))(A), "to fit"),
        (lambda: layers.MultiHeadAttention(2, 3)(A, B, LONG), "a key for each value"),
        (lambda: layers.MultiHeadAttention(2, 3)(A, B, attention_mask=M), "attention_mask"),
        (lambda: layers.MultiHeadAttention(2, 3)(FILM, FILM, use_causal_mask=True), "attention_axes"),
        (lambda: layers.GroupQueryAttention(2, 3, 2), "a multiple"),
        (lambda: layers.Attention()([A, LONG]), "as many"),
        (lambda: layers.Attention()([ROWS, ROWS]), "batch, steps, features"),
        (lambda: layers.ConvLSTM2D(2, 2)(A), "height, width"),
        (lambda: layers.ConvLSTM2D(0, 2), "filters"),
        (lambda: layers.Dense(2).stateless_call([], [], A), "no variables"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
