"""Cutting logits into heads."""

import numpy as np
import pytest

import lamella
from lamella import Input, layers, ops
from lamella.core.convert import with_mask
from lamella.layers import SplitLogits
from tests.helpers import assert_close, assert_same, floats
from tests.layers.research import reloaded, trained


def test_worked_example(run):
    assert_same(run(SplitLogits((2, 3)), np.float32([1, 2, 3, 4, 5])), [np.float32([1, 2]), np.float32([3, 4, 5])])


def test_a_dict_is_cut_in_its_own_order(run):
    x = floats(2, 3, 6)
    heads = run(SplitLogits({"z": 1, "a": 3, "m": 2}), x, batched=1)
    assert_same([heads[name] for name in "zam"], np.split(x, [1, 4], -1))


def test_gradients():
    lamella.check_gradients(SplitLogits([2, 1], dtype="float64"), [floats(2, 3, dtype="float64")], [])


def test_each_head_has_the_mask_or_its_part_of_it():
    layer, x = SplitLogits({"z": 1, "a": 2}), ops.ones((2, 4, 3))
    steps, elements = floats(2, 4) > 0, floats(2, 4, 3) > 0
    assert_same([head._keras_mask for head in layer(with_mask(x, steps)).values()], [steps, steps])
    assert_same([head._keras_mask for head in layer(with_mask(x, elements)).values()], np.split(elements, [1], -1))


def test_heads_train_without_their_padding_and_reload(tmp_path):
    frames, x = Input((None, 4)), floats(8, 3, 4)
    model = lamella.Model(frames, SplitLogits({"z": 1, "a": 3})(layers.Dense(4)(layers.Masking()(frames))))
    y = {"z": x[..., 3:], "a": -x[..., :3]}
    padded = lamella.tree.map_structure(
        lambda a: np.pad(a, [(0, 0), (0, 2), (0, 0)], constant_values=a is not x), (x, y)
    )
    twin = reloaded(trained(model, *padded, epochs=150, rate=0.05), tmp_path)
    assert_close(twin(x), y, 0.02)


@pytest.mark.parametrize("sizes", [3, [], [2, 0], [1.5], {1: 2}, {"a": -1}], ids=str)
def test_bad_sizes(sizes):
    with pytest.raises(ValueError, match="sizes="):
        SplitLogits(sizes)


def test_the_sizes_must_add_up(run):
    with pytest.raises(ValueError, match=r", 6\), but expected \(..., 5\)"):
        run(SplitLogits([2, 3]), floats(2, 6))
