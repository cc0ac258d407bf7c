"""The quick ways in which large or awkward eager work is done give what the plain ways do."""

import numpy as np
import pytest

from lamella import ops
from lamella.core import parallel
from lamella.core import primitives as p
from lamella.core.primitives import products

rng = np.random.default_rng(0)

ROW_WISE = {
    "ufunc": (np.add, [(37, 9), (37, 9)]),
    "broadcast": (np.less, [(9,), (37, 9)]),
    "one-row": (np.multiply, [(37, 1, 9), (1, 5, 9)]),
    "higher-rank": (np.add, [(37, 9), (37, 1, 1)]),
    "single-row": (np.add, [(1, 300), (4, 1)]),
    "formula": (lambda a, b: np.log(a) * b, [(37, 9), ()]),
    "reduction": (lambda a: a.max(1), [(37, 9, 2)]),
}


@pytest.mark.parametrize(("function", "shapes"), ROW_WISE.values(), ids=ROW_WISE)
def test_blocks_of_rows(function, shapes, monkeypatch):
    monkeypatch.setattr(parallel, "BLOCK", 20)
    arrays = [np.asarray(rng.standard_normal(shape)) for shape in shapes]
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(parallel.by_rows(function, *arrays), function(*arrays), strict=True)


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "all", "any"])
@pytest.mark.parametrize("axes", [(0,), (2,), (2, 4), (1,)])
def test_reductions_by_slices_and_blocks(name, axes, monkeypatch):
    monkeypatch.setattr(parallel, "BLOCK", 500)
    x = rng.standard_normal((6, 20, 2, 11, 3))
    x[1, 2, 1, 3, 0] = np.nan
    x = x > 0 if name in ("all", "any") else x
    np.testing.assert_allclose(getattr(ops, name)(x, axes), getattr(np, name)(x, axes), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("shape", [(4, 5, 6), (4, 1, 1), (1, 5, 1), (1, 1, 6), (4, 5, 1), (1, 1, 1)])
def test_gather_by_rows(axis, shape):
    x, indices = rng.standard_normal((4, 5, 6)), rng.integers(-2, 8, shape)
    expected = np.take_along_axis(x, indices.clip(0, x.shape[axis] - 1), axis)
    for given in x, np.asfortranarray(x):
        np.testing.assert_array_equal(p.Gather(axis).evaluate(np, given, indices), expected, strict=True)


@pytest.mark.parametrize("most", [1, 3, 9, 50])
@pytest.mark.parametrize(("groups", "channels"), [(1, 3), (2, 3), (4, 1)])
def test_convolution_in_blocks(most, groups, channels, monkeypatch):
    monkeypatch.setattr(products, "PATCH_ELEMENTS", 0)
    monkeypatch.setattr(products, "LEAST_PATCHES", most)
    x, kernel = rng.standard_normal((3, 11, 8, groups, channels)), rng.standard_normal((3, 2, groups, channels, 2))
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 4), (1, 2))[:, ::2, :, :, :, :, ::3]
    expected = np.einsum("rhwgiab,abgio->rhwgo", windows, kernel)
    np.testing.assert_allclose(p.Convolve((2, 1), (1, 3)).evaluate(np, x, kernel), expected, atol=1e-12)
