"""16-bit floats on the GPU path, under the stand-in for CuPy."""

import shutil
import sys

import pytest

import lamella
from tests.core import stand_in, test_halves
from tests.models import test_mixed_precision

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++"),
]


@pytest.fixture(autouse=True)
def on_gpu(compiled):
    with stand_in.installed(), lamella.device("gpu"):
        yield


@test_halves.each_half
def test_casts(half):
    test_halves.test_compiled_casts_are_exact_for_every_value_and_tie(half)


@pytest.mark.slow
@test_halves.each_half
@pytest.mark.parametrize("family", ["dense", "recurrent"])
def test_training(family, half):
    test_mixed_precision.test_compiled_training_matches_eager_and_learns(family, half)
