"""Where CuPy's functions differ from NumPy's, both devices give NumPy's result."""

import numpy as np
import pytest

import lamella
from lamella import ops
from tests.core import stand_in


@pytest.fixture(params=["cpu", "gpu"], autouse=True)
def each_device(request):
    with stand_in.installed(), lamella.device(request.param):
        yield


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["floor_divide", "mod"])
def test_float_division_gives_numpys_bits(name, dtype):
    sizes = [0, 0.1, 0.3, 1, 3, 6, 1e-30, 1e30, np.inf, np.nan, *np.exp(np.random.default_rng(0).uniform(-20, 20, 200))]
    x = np.array([*sizes, *np.negative(sizes)], dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x[:, None], x)
    actual = getattr(ops, name)(x[:, None], x).numpy()
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


def test_integers_have_no_negative_powers():
    assert ops.power(2, [0, 5]).numpy().tolist() == [1, 32]
    with pytest.raises(ValueError, match="negative exponent"):
        ops.power(2, [1, -1])
