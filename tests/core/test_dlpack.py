"""Tensors and other libraries' arrays, exchanged through DLPack."""

import numpy as np
import pytest

import lamella
from lamella import ops
from lamella.models.data import Data
from tests.helpers import assert_close, assert_same, classifier, floats

pytestmark = pytest.mark.cpu

VIEWS = {
    "whole": lambda xp, x: x,
    "reversed": lambda xp, x: x[::-1],
    "one-row-reversed": lambda xp, x: x[:1][::-1],
    "transposed": lambda xp, x: x.T,
    "broadcast": lambda xp, x: xp.broadcast_to(x[0], (2, 6)),
    "scalar": lambda xp, x: x[1, 2],
    "bool": lambda xp, x: x > 0,
}


class Foreign:
    """An array that offers nothing but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_others_read_tensors_and_tensors_read_others(library):
    other, x = pytest.importorskip(library), floats(4, 6)
    for view in VIEWS.values():
        theirs = other.from_dlpack(view(ops, ops.array(x)))
        assert_same((theirs, ops.array(theirs), ops.array(Foreign(theirs))), 3 * [view(np, x)])
    tensor = ops.array(x)
    assert np.shares_memory(np.asarray(other.from_dlpack(tensor)), tensor.array)


def test_a_view_cannot_be_exported_in_place():
    with pytest.raises(BufferError, match="copy=False"):
        ops.array(floats(4, 6)).T.__dlpack__(copy=False)


def test_an_exported_value_outlasts_a_compiled_update():
    weight = lamella.Variable([1.0, 2.0])
    exported = np.from_dlpack(weight.value)
    lamella.jit(lambda: weight.assign_add([1.0, 1.0]).value)()
    assert_close((exported, weight), (np.array([1, 2]), np.array([2, 3])))


def test_foreign_data_is_read_in_place():
    model, x = classifier(), floats(40, 6)
    assert np.shares_memory(Data.of("fit", Foreign(x)).x, x)
    assert_same(model.predict(Foreign(x), verbose=0), model.predict(x, verbose=0))
