import json
import pickle

import numpy as np
import pandas as pd
import pytest

import lamella
from lamella import layers, ops
from tests.helpers import assert_close, assert_same, floats
from tests.layers.parity import assert_like_keras

pytestmark = pytest.mark.filterwarnings("error::lamella.errors.EagerWarning")

IMAGES = floats(2, 7, 10, 3)
FIRST = {"data_format": "channels_first"}
TEXTS = ["The cat, the HAT.", "a\tcat's  hat\n", "", "École école\u00a0x zoo", "b a", "[UNK] one"]
NEW_TEXTS = ["the hat unseen école", "!", "a a b"]
WORDS = [["b", "é", "a"], ["z", "b", ""], ["B", "c", "c"]]
NUMBERS = np.array([[12, -5, 7], [7, 0, 900], [3, 12, 12]])


def case(name, *args, **kwargs):
    label = "-".join([name, *map(str, args), *(f"{key}={value}" for key, value in kwargs.items())])
    return pytest.param(lambda k: getattr(k.layers, name)(*args, **kwargs), id=label[:70])


@pytest.mark.parametrize(
    "make",
    [
        case("Rescaling", [1.0, 2.0, 3.0], -1),
        case("Normalization", -1, [1.0, 2.0, 3.0], [4.0, 1.0, 2.0], True),
        case("Resizing", 4, 13),
        case("Resizing", 4, 13, "nearest", **FIRST),
        case("Resizing", 3, 13, "bicubic", antialias=True),
        case("Resizing", 4, 4, crop_to_aspect_ratio=True),
        case("Resizing", 4, 4, pad_to_aspect_ratio=True, fill_value=2.0),
        case("UpSampling2D", (2, 3), interpolation="bilinear"),
        case("CenterCrop", 4, 5),
        case("CenterCrop", 9, 5),
        case("RandomRotation", (0.4, 0.4)),
        case("RandomRotation", (-0.93, -0.93), "constant", "nearest", 1, 3.0),
        case("RandomZoom", (0.7, 0.7), (-0.2, -0.2), "wrap"),
        case("RandomZoom", (0.3, 0.3), fill_mode="constant", **FIRST),
        case("RandomTranslation", (0.3, 0.3), (-0.25, -0.25), "nearest"),
        case("RandomBrightness", (0.2, 0.2), (-1, 1)),
    ],
)
def test_image_layer_is_like_keras(make):
    assert_like_keras(make, IMAGES, training=True)


@pytest.mark.parametrize(
    ("name", "x", "args"),
    [
        ("resize", (np.abs(IMAGES[0]) * 80).clip(0, 255).astype("uint8"), ((9, 4), "bicubic")),
        ("extract_patches", IMAGES, (3,)),
        ("extract_patches", IMAGES[0], ((2, 3), (3, 2), 1, "same")),
        ("extract_patches", IMAGES, (2, 1, 2, "valid", "channels_first")),
        ("extract_patches", floats(1, 4, 5, 4, 2), ((2, 2, 3),)),
        ("affine_transform", IMAGES, (floats(2, 8) * np.float32([1] * 6 + [0, 0]), "bilinear", "mirror")),
    ],
)
def test_image_op_is_like_keras(keras, run, name, x, args):
    actual = run(lambda x: getattr(ops.image, name)(x, *args), x)
    assert actual.dtype == x.dtype.name
    assert_close(actual, getattr(keras.ops.image, name)(x, *args), 1e-4)


def augmenter():
    warps = [layers.RandomRotation(0.1), layers.RandomZoom(0.2), layers.RandomTranslation(0.1, 0.1)]
    return [layers.RandomFlip(), *warps, layers.RandomContrast(0.2), layers.RandomBrightness(0.001)]


def test_augmentation_compiles_natively_for_any_size_and_rests_in_predict(compiled):
    model = lamella.Sequential([lamella.Input((None, None, 3)), *augmenter(), layers.Resizing(4, 4)])
    twin, step = pickle.loads(pickle.dumps(model)), lamella.jit(lambda x: model(x, training=True), 1)
    for x in np.abs(IMAGES), np.abs(floats(3, 6, 5, 3)), np.abs(floats(4, 8, 9, 3)):
        assert_close(step(x), twin(x, training=True), 1e-4)
    assert len(compiled()) == 2  # for the first size, then for any; a step on the host would split each
    assert_close(model.predict(x, verbose=0), ops.image.resize(x, (4, 4)))


RAMP = np.broadcast_to(np.arange(81, dtype="float32").reshape(9, 9, 1), (2000, 9, 9, 1))


@pytest.mark.parametrize(
    ("make", "measure", "low", "high"),
    [
        (lambda: layers.RandomBrightness(0.1, (-100, 100)), lambda y: y[:, 4, 4] - 40, -20, 20),
        (lambda: layers.RandomContrast(0.3), lambda y: y[:, 4, 5] - 40, 0.7, 1.3),
        (lambda: layers.RandomContrast((0.1, 0.5)), lambda y: y[:, 4, 5] - 40, 0.9, 1.5),
        (lambda: layers.RandomZoom(0.5), lambda y: y[:, 4, 5] - 40, 0.5, 1.5),
        (lambda: layers.RandomTranslation(0, (0.1, 0.3)), lambda y: 40 - y[:, 4, 4], 0.9, 2.7),
        (
            lambda: layers.RandomRotation(0.1),
            lambda y: (np.arctan2(y[:, 4, 5] - 40, y[:, 5, 4] - 40) - np.arctan2(1, 9)) / (2 * np.pi),
            -0.1,
            0.1,
        ),
    ],
)
def test_each_image_draws_uniformly_from_the_range(make, measure, low, high):
    drawn = np.sort(measure(make()(RAMP).numpy()), None)
    assert np.abs((drawn - low) / (high - low) - np.linspace(0, 1, len(drawn))).max() < 0.04


@pytest.mark.parametrize(
    ("make", "windows"),
    [
        (lambda: layers.RandomFlip("horizontal"), lambda x: [x, x[:, ::-1]]),
        (lambda: layers.RandomFlip(), lambda x: [x, x[::-1], x[:, ::-1], x[::-1, ::-1]]),
        (lambda: layers.RandomCrop(8, 7), lambda x: [x[i : i + 8, j : j + 7] for i in range(2) for j in range(3)]),
        (lambda: layers.RandomCrop(9, 8), lambda x: [x[:, :8], x[:, 1:]]),
    ],
)
def test_flips_and_crops_are_equally_likely(run, make, windows):
    y = run(make(), RAMP).numpy()
    counts = [(y == window).all((1, 2, 3)).sum() for window in windows(RAMP[0])]
    assert sum(counts) == len(y)
    assert min(counts) > 0.85 * len(y) / len(counts)


def test_random_crop_takes_the_middle_outside_training():
    assert_same(layers.RandomCrop(3, 4)(IMAGES, training=False), IMAGES[:, 2:5, 3:7])


@pytest.mark.parametrize(
    "form", [np.asarray, np.ndarray.tolist, pd.DataFrame, iter, lambda x: ((b, None) for b in np.split(x, [1, 1, 30]))]
)
def test_normalization_adapts_stably(form):
    x, layer = floats(50, 3, dtype="float64") + 1e8, layers.Normalization(dtype="float64")
    layer.adapt(form(x))
    assert_close(layer.get_weights()[:2], [x.mean(0), x.var(0)], 1e-7)


@pytest.mark.parametrize(
    ("make", "data", "x"),
    [
        *(
            pytest.param(*made.values, data, x, id=made.id)
            for data, x, cases in [
                (floats(30, 2, 3), floats(4, 2, 3), [case("Normalization", a) for a in (-1, None, (2, 1))]),
                (floats(777, 1), floats(40, 1), [case("Discretization", None, 7, 0.01, m) for m in ("int", "one_hot")]),
                (floats(9), floats(40), [case("Discretization", num_bins=3)]),
                (None, np.float32([[-1, 0, 2, np.nan]]), [case("Discretization", [0, 1, 2], output_mode="count")]),
                (None, NUMBERS % 4, [case("CategoryEncoding", 5, m) for m in ("one_hot", "multi_hot", "count")]),
                (
                    NUMBERS,
                    np.array([[12, 12, 0, -4], [8, 900, -5, 1000]]),
                    [
                        case("IntegerLookup"),
                        case("IntegerLookup", 7, 3, 0),
                        case("IntegerLookup", mask_token=0, output_mode="one_hot"),
                        case("IntegerLookup", 9, mask_token=0, output_mode="tf_idf", pad_to_max_tokens=True),
                    ],
                ),
                (NUMBERS, np.arange(-1, 9), [case("IntegerLookup", mask_token=0, invert=True)]),
            ]
            for made in cases
        )
    ],
)
def test_numeric_layer_is_like_keras(keras, make, data, x):
    pytest.importorskip("tensorflow")  # Keras adapts and looks up with it
    ours, theirs = make(lamella), make(keras)
    if data is not None:
        ours.adapt(data)
        theirs.adapt(data)
    expected = theirs(x)
    for layer in ours, lamella.jit(ours, 1), *copies(ours):
        assert_close(layer(x), expected)


def copies(layer):
    return pickle.loads(pickle.dumps(layer)), type(layer).from_config(json.loads(json.dumps(layer.get_config())))


@pytest.mark.parametrize(
    ("make", "data", "x"),
    [
        pytest.param(*made.values, data, x, id=made.id)
        for data, x, cases in [
            (
                TEXTS,
                NEW_TEXTS,
                [
                    case("TextVectorization"),
                    case("TextVectorization", 6, output_sequence_length=3),
                    case("TextVectorization", None, None, "character", output_sequence_length=30),
                    case("TextVectorization", None, "lower", ngrams=(3, 1)),
                    case("TextVectorization", ngrams=2, output_mode="tf_idf"),
                    case("TextVectorization", 20, output_mode="multi_hot", pad_to_max_tokens=True),
                    case("TextVectorization", None, "strip_punctuation", output_mode="count"),
                ],
            ),
            (TEXTS, "the cat", [case("TextVectorization"), case("TextVectorization", output_mode="count")]),
            (TEXTS, ["b a", "x"], [case("TextVectorization", split=None)]),
            (
                WORDS,
                [["c", "", "q", "é"], ["r", "s", "c", "c"]],
                [
                    case("TextVectorization", split=None, ngrams=2, output_sequence_length=9),
                    case("StringLookup"),
                    case("StringLookup", 8, 3, ""),
                    *(case("StringLookup", mask_token="", output_mode=m) for m in ("one_hot", "multi_hot", "tf_idf")),
                ],
            ),
            (None, [["é" * n, ""] for n in (1, 5, 12, 20, 90)], [case("Hashing", 999), case("Hashing", 5, "")]),
            (None, NUMBERS, [case("Hashing", 7, 0, output_mode="count")]),
        ]
        for made in cases
    ],
)
def test_text_layer_is_like_keras(keras, make, data, x):
    pytest.importorskip("tensorflow")
    ours, theirs = make(lamella), make(keras)
    if data is not None:
        ours.adapt(data)
        theirs.adapt(data)
        assert ours.get_vocabulary() == theirs.get_vocabulary()
        assert ours.vocabulary_size() == theirs.vocabulary_size()
    for layer in ours, *copies(ours):
        assert_close(layer(x), theirs(x))


@pytest.mark.parametrize(
    "form", [np.array, pd.Series, pd.DataFrame, tuple, lambda texts: np.array([text.encode() for text in texts])]
)
def test_text_comes_in_any_form(form):
    plain, whole, batched = (layers.TextVectorization() for _ in range(3))
    plain.adapt(TEXTS)
    whole.adapt(form(TEXTS))
    batched.adapt((form(TEXTS[i : i + 4]), [0]) for i in (0, 4))
    assert whole.get_vocabulary() == batched.get_vocabulary() == plain.get_vocabulary()
    assert_same(whole(form(NEW_TEXTS)), plain(NEW_TEXTS))


def test_text_functions_and_inversion():
    layer = layers.TextVectorization(standardize=np.char.upper, split=lambda x: np.char.split(x, "-"))
    layer.adapt(["é-b-É"])
    inverse = layers.StringLookup(vocabulary=layer.get_vocabulary(), mask_token="", invert=True)
    assert inverse(layer(["b-é", "q"])).tolist() == [["B", "É"], ["[UNK]", ""]]


def test_large_ids_in_a_table_stay_apart():
    assert layers.IntegerLookup(vocabulary=[2**40, 2**40 + 1])(pd.Series([2**40 + 1])).item() == 2


@pytest.mark.parametrize("text", ["12\n7", "12\n7\n", "\ufeff12\r\n7\r\n"])
def test_vocabulary_file(tmp_path, text):
    (path := tmp_path / "vocabulary.txt").write_bytes(text.encode())
    assert layers.StringLookup(vocabulary=str(path)).get_vocabulary() == ["[UNK]", "12", "7"]
    assert layers.IntegerLookup(vocabulary=path).get_vocabulary() == [-1, 12, 7]


def test_weights_file_keeps_what_was_adapted(tmp_path):
    def adapted(data, **options):
        parts = [layers.IntegerLookup(**options), layers.Normalization(), layers.Discretization(num_bins=3)]
        x = data
        for layer in parts:
            layer.adapt(x)
            x = layer(x)
        return lamella.Sequential([lamella.Input((3,), dtype="int64"), *parts, layers.Dense(1)])

    saved, other, masked = adapted(NUMBERS), adapted(NUMBERS[:2] + 1), adapted(NUMBERS, mask_token=0)
    saved.compile("sgd", "mse")
    saved.fit(NUMBERS, np.ones(3), verbose=0)
    saved.save_weights(path := tmp_path / "model.weights.h5")
    other.predict(NUMBERS, verbose=0)
    other.load_weights(path)
    assert_close(other.predict(NUMBERS, verbose=0), saved(NUMBERS))
    before = masked(NUMBERS)
    with pytest.raises(ValueError, match="as in the weights file"):
        masked.load_weights(path)
    assert_same(masked(NUMBERS), before)


def fitted_on_text():
    model = lamella.Sequential([layers.TextVectorization(vocabulary=["a"]), layers.Embedding(3, 1)])
    model.compile("sgd", "mse")
    model.fit(np.array(["a", "b"]), np.ones(2), verbose=0)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: layers.StringLookup(vocabulary=["a"])(lamella.Input((1,))), "to the data first"),
        (lambda: lamella.Input((1,), dtype="string"), "to the data first"),
        (fitted_on_text, "to the data first"),
        (lambda: layers.TextVectorization()(["a"]), "no vocabulary yet"),
        (lambda: layers.TextVectorization().adapt(pd.Series(["a", None])), "missing values"),
        (lambda: layers.TextVectorization().adapt([["a", "b"]]), r"\(batch, 1\)"),
        (lambda: layers.TextVectorization(ragged=True), "ragged"),
        (lambda: layers.StringLookup(vocabulary=["a", "b", "a"]), "each token once"),
        (lambda: layers.StringLookup(num_oov_indices=0, vocabulary=["a"])(["b"]), "got 'b'"),
        (lambda: layers.StringLookup(vocabulary=["a"], output_mode="tf_idf"), "idf_weights"),
        (lambda: lamella.jit(layers.IntegerLookup(None, 0, vocabulary=[1]))(np.array([1, 5])), "got 5"),
        (lambda: layers.IntegerLookup(vocabulary=[1])([1.5]), "whole numbers"),
        (lambda: layers.Hashing(3, salt=1), "salt"),
        (lambda: layers.CategoryEncoding(3)([3]), "from 0 to 2"),
        (lambda: layers.Discretization([1, 0]), "sorted"),
        (lambda: layers.Discretization(num_bins=2)([1.0]), "no bins yet"),
        (lambda: layers.Normalization().adapt(np.ones(5)), "axis=None"),
        (lambda: layers.Normalization().adapt([[np.nan]]), "NaN"),
        (lambda: layers.Normalization().adapt(iter([])), "nothing to learn"),
        (lambda: layers.Normalization().adapt([np.ones((2, 3)), np.ones((2, 1))]), r"expected \(3,\)"),
        (lambda: layers.RandomFlip("sideways"), "mode"),
        (lambda: layers.RandomRotation(20), "from -1 to 1"),
        (lambda: layers.RandomContrast(-0.1), "from 0 to 1"),
        (lambda: layers.Resizing(2, 2)(np.ones((4, 4))), "2 spatial axes"),
        (lambda: ops.image.resize(IMAGES, (2, 2), "lanczos3"), "interpolation"),
        (lambda: ops.image.extract_patches(IMAGES, 8), "at least 8"),
    ],
)
def test_refusal(act, message):
    with pytest.raises(ValueError, match=message):
        act()


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.IntegerLookup(),
        lambda: layers.IntegerLookup(mask_token=np.int64(0), oov_token=np.int64(-1)),
        lambda: layers.IntegerLookup(6, output_mode="multi_hot", pad_to_max_tokens=True),
        lambda: layers.IntegerLookup(6, output_mode="tf_idf", pad_to_max_tokens=True),
        lambda: layers.Discretization(num_bins=3),
        lambda: layers.Discretization(num_bins=3, output_mode="one_hot"),
    ],
)
def test_a_model_is_wired_before_it_is_adapted_or_loaded(make, tmp_path):
    x, path = np.array([[4], [9], [9], [0], [7], [2]]), tmp_path / "a.weights.h5"
    adapted, loaded = (lamella.Sequential([lamella.Input((1,), dtype="int64"), make()]) for _ in range(2))
    for run in loaded, loaded.predict_on_batch:
        with pytest.raises(ValueError, match=r"has no \w+ yet"):
            run(x)
    adapted.layers[0].adapt(x)
    adapted.save_weights(path)
    loaded.load_weights(path)
    expected = adapted.layers[0](x)
    assert (loaded.output.shape[1:], loaded.output.dtype) == (expected.shape[1:], expected.dtype)
    np.testing.assert_allclose(loaded.predict_on_batch(x), expected.numpy(), rtol=1e-6)


@pytest.mark.parametrize("kind", [layers.RandomRotation, layers.RandomZoom, layers.RandomContrast])
def test_a_factor_may_be_a_numpy_number(kind):
    x = np.arange(32.0).reshape(2, 4, 4, 1)
    np.testing.assert_allclose(kind(np.float32(0.25), seed=1)(x).numpy(), kind(0.25, seed=1)(x).numpy(), atol=1e-4)
