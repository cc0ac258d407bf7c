import os
import signal
from contextlib import nullcontext

import pytest

import lamella
from lamella.core.compiler import build
from tests.core import stand_in

os.environ["KERAS_BACKEND"] = "jax"
os.environ["JAX_PLATFORMS"] = "cpu"
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with Ctrl-C ignored


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "gpu", "emulated"], default="cpu", help="where the tests compute")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["LAMELLA_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded_on_device(request, monkeypatch):
    monkeypatch.setattr("lamella.core.compiler.hot.COMPILING_WORK", float("inf"))  # eager ops are the oracle
    device = request.config.getoption("--device")
    if device != "cpu" and request.node.get_closest_marker("cpu"):
        pytest.skip("about the CPU compiler")
    emulated = device == "emulated"
    with stand_in.installed() if emulated else nullcontext(), lamella.device("gpu" if emulated else device):
        lamella.utils.set_random_seed(0)
        lamella.utils.clear_session()
        yield


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    """`run(function, *args)`, one operation at a time or compiled."""

    def run(function, *args, batched=0):
        function = lamella.jit(function, batched) if request.param == "compiled" else function
        return function(*lamella.tree.map_structure(lamella.ops.array, args))

    return run


@pytest.fixture
def compiled():
    """The list of executables built so far in this test."""
    build._built.clear()
    return lambda: list(build._built.values())


@pytest.fixture(scope="session")
def keras():
    return pytest.importorskip("keras")
