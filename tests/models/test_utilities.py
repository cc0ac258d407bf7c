"""Counting words, greedy decoding and drawing masks."""

import numpy as np
import pytest

import lamella
from lamella import errors, layers, ops
from lamella.utils import build_vocab, draw_masks, greedy_decode, unique_with_counts
from tests.helpers import assert_same

BATCHES = [["ab", "c"], ["ac", "c"]]
GREY, FULL = np.full((1, 2, 3), 100, "uint8"), np.ones((1, 1, 2))


@pytest.mark.parametrize(
    ("batches", "limit", "expected"),
    [
        (BATCHES, None, {"ab": 1, "c": 2, "ac": 1}),
        (BATCHES, 1, {"a": 2, "c": 2}),
        (np.array(BATCHES), 9, {"ab": 1, "c": 2, "ac": 1}),
        ([[], np.array([])], None, {}),
        ([["aé", "aè", "éa", "日本"]], 2, {"a": 2, "é": 1, "": 1}),
        ([["aé".encode(), b"a\0", b"a"]], 2, {b"a\xc3": 1, b"a\0": 1, b"a": 1}),
    ],
)
def test_unique_with_counts(batches, limit, expected):
    elements, counts = unique_with_counts(iter(batches), limit)
    assert list(zip(elements, counts, strict=True)) == list(expected.items())
    assert counts.dtype == "int64"


def test_counts_match_numpy():
    words = np.random.default_rng(0).zipf(1.5, (5, 100)).astype(str)
    values, first, counts = np.unique(words, return_index=True, return_counts=True)
    assert [x.tolist() for x in unique_with_counts(words)] == [x[first.argsort()].tolist() for x in (values, counts)]
    assert build_vocab(words.ravel(), 30) == values[np.lexsort((first, -counts))[:30]].tolist()


def test_build_vocab():
    words = ["ab", "c", "ac", "c"]
    assert [build_vocab(iter(words), size) for size in (0, 2, 9)] == [[], ["c", "ab"], ["c", "ab", "ac"]]


def successor(tokens):
    return ops.one_hot((ops.roll(tokens, 1, 1) + 1) % 5, 5)


@pytest.mark.parametrize(
    ("fn", "prefix", "steps", "flag", "expected"),
    [
        (successor, [[2]], 4, False, [[2, 3, 4, 0, 1]]),
        (lambda t: successor(t)[:, -1], [[0, 2], [0, 4]], 2, True, [[0, 2, 3, 4], [0, 4, 0, 1]]),
        (successor, [[], []], 3, False, [[1, 2, 3]] * 2),
        (successor, [[2]], 0, False, [[2]]),
        (lambda t: ops.one_hot(t[:, -1] + 299, 300), np.uint8([[7]]), 2, True, [[7, 299, 299]]),
    ],
)
def test_greedy_decode(fn, prefix, steps, flag, expected, run):
    assert_same(run(lambda x: greedy_decode(fn, x, steps, flag), np.array(prefix)).numpy().tolist(), expected)


def test_decoding_compiles_no_more_for_more_steps(compiled):
    tokens = lamella.Input((None,), dtype="int32")
    model = lamella.Model(tokens, layers.Dense(9)(layers.GRU(8, return_sequences=True)(layers.Embedding(9, 8)(tokens))))
    model.set_weights([np.random.default_rng(0).normal(size=w.shape) for w in model.weights])
    expected = np.int32([[1, 2], [5, 3], [8, 8]])
    for _ in range(12):
        expected = np.c_[expected, model(np.pad(expected, [(0, 0), (0, 1)])).numpy()[:, -1].argmax(1)].astype("int32")
    for fn in lamella.jit(model), model.predict_on_batch:
        greedy_decode(fn, expected[:, :2], 3)
        count = len(compiled())
        assert_same(greedy_decode(fn, expected[:, :2], 12), expected)
        assert len(compiled()) == count
    decoder = lamella.Model(tokens, greedy_decode(model, tokens, 2))
    assert_same(decoder(expected[:, :2]), expected[:, :4])


def test_draw_masks():
    assert_same(draw_masks(GREY, [[[1, 0]]], [(255, 0, 0)]), np.uint8([[[162, 60, 60], [100] * 3]]))
    assert_same(draw_masks(GREY, [[[0.1, -1]]]), np.uint8([[[162, 60, 60], [100] * 3]]))
    assert_same(draw_masks(GREY.astype("float32"), []), GREY)
    assert (GREY == 100).all()


def test_masks_are_drawn_in_order_and_colours_return():
    rng = np.random.default_rng(0)
    image, masks, colors = rng.integers(0, 256, (4, 5, 3)), rng.random((5, 4, 5)) < 0.5, rng.integers(0, 256, (2, 3))
    expected = image.copy()
    for i, y, x in np.argwhere(masks):
        expected[y, x] = [round(0.75 * a + 0.25 * b) for a, b in zip(expected[y, x], colors[i % 2], strict=True)]
    assert_same(draw_masks(image, masks, colors, 0.25), expected.astype("uint8"))


@pytest.mark.parametrize(
    ("function", "args", "error", "message"),
    [
        (unique_with_counts, ["abc"], errors.ShapeError, "got 'abc'"),
        (unique_with_counts, [["abc", "d"]], errors.ShapeError, "got 'abc'"),
        (unique_with_counts, [[BATCHES]], errors.ShapeError, "Flatten"),
        (unique_with_counts, [[np.array(BATCHES)]], errors.ShapeError, "one axis"),
        (unique_with_counts, [[np.array("a")]], errors.ShapeError, "one axis"),
        (unique_with_counts, [BATCHES, 0], ValueError, "max_string_length=0"),
        (unique_with_counts, [[["a", None]]], TypeError, "NoneType"),
        (unique_with_counts, [[np.arange(3)]], TypeError, "the int 0"),
        (build_vocab, ["some words", 2], errors.ShapeError, "sequence of strings"),
        (build_vocab, [["a"], -1], ValueError, "vocab_size=-1"),
        (greedy_decode, [successor, [2], 1], ValueError, "prefix.shape"),
        (greedy_decode, [successor, [[2.5]], 1], errors.DTypeError, "integers"),
        (greedy_decode, [successor, [[2]], -1], ValueError, "steps=-1"),
        (greedy_decode, [successor, [[2]], 1, True], errors.ShapeError, "last_position_only"),
        (greedy_decode, [lambda t: successor(t)[:, 1:], [[2]], 1], errors.ShapeError, r"expected \(1, 2\)"),
        (greedy_decode, [lambda t: successor(t) * np.nan, [[2]], 1], errors.NonFiniteError, "NaN"),
        (draw_masks, [GREY[..., 0], FULL], errors.ShapeError, "H, W, 3"),
        (draw_masks, [GREY, FULL[0]], errors.ShapeError, "N, H, W"),
        (draw_masks, [GREY / 200, FULL], ValueError, "0.5 in `image`"),
        (draw_masks, [GREY, FULL, [(0, 0, 256)]], ValueError, "256 in `colors`"),
        (draw_masks, [GREY, FULL, []], ValueError, "colors.shape"),
        (draw_masks, [GREY, FULL, None, 1.5], ValueError, "alpha=1.5"),
    ],
)
def test_bad_input(function, args, error, message):
    with pytest.raises(error, match=message):
        function(*args)
