"""Real MPI jobs against a single process. Starting one is dear, so each runs many of the cases in `on_ranks.py`."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lamella
from lamella import tree
from lamella.core.compiler.cpu.target import _cores
from tests.helpers import assert_close, assert_same
from tests.models import on_ranks

pytest.importorskip("mpi4py")
pytestmark = pytest.mark.cpu
LIKE_ONE = {
    2: "normalized recurrent contrastive mixed strided kalman stateful streams eager edited refused files forked",
    3: "normalized steered guarded reloaded",
}
ONLY_MANY = {2: "unseeded mistaken threads finishing", 3: ""}


def launch(count, folder, cases):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "LAMELLA_THREADS": ""}
    command = ["mpiexec", "-n", str(count), sys.executable, "-m", on_ranks.__name__, folder, *cases.split()]
    with subprocess.Popen(
        command,
        cwd=Path(__file__).parents[2],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        try:
            return job.communicate(timeout=400)[0], job.returncode
        finally:
            job.terminate()  # which mpiexec passes on to the ranks


def read(folder, name, count):
    return [pickle.loads((folder / f"{name}{rank}").read_bytes()) for rank in range(count)]


def assert_like_one(results, name, folder):
    folder.mkdir()
    expected = tree.flatten(on_ranks.found(name, folder))
    for a, b in zip(tree.flatten(results[0]), expected, strict=True):
        assert a == b if isinstance(b, str) else assert_close(a, b, 2e-5) is None, name
    for result in results[1:]:
        assert_same(result, results[0])


@pytest.mark.parametrize("count", [2, 3])
def test_ranks_give_what_one_process_does(count, tmp_path):
    output, code = launch(count, tmp_path, f"{LIKE_ONE[count]} {ONLY_MANY[count]}")
    assert code == 0, output
    for name in LIKE_ONE[count].split():
        results, divided, warned = zip(*read(tmp_path, name, count), strict=True)
        assert_like_one(results, name, tmp_path / name)
        assert all(divided) or name in ("kalman", "stateful", "eager", "forked"), name
        assert any("more ranks are no faster" in text for text in warned[0]) == (name in ("kalman", "stateful")), name
    if not ONLY_MANY[count]:
        return
    assert output.count("Epoch 1/2") == 1
    assert lamella.saving.load_model(tmp_path / "final.keras").built
    (first, *_), (second, *_) = read(tmp_path, "unseeded", count)
    assert_same(first, second)
    for (data, call, model), *_ in read(tmp_path, "mistaken", count):
        assert "Rank 1 got other data than rank 0" in data
        assert "Rank 0 is starting an epoch while rank 1 is saving a model" in call
        assert "Rank 1 got other model or step" in model
    assert [threads for threads, *_ in read(tmp_path, "threads", count)] == [max(_cores() // count, 1)] * count


def test_a_killed_job_resumes(tmp_path):
    assert launch(2, tmp_path, "killed")[1] != 0
    output, code = launch(2, tmp_path, "resumed leaving")
    assert "Resuming at step 3 of epoch 1." in output
    assert_like_one([result for result, *_ in read(tmp_path, "resumed", 2)], "resumed", tmp_path / "unbroken")
    assert code != 0
    assert "while rank 1 is ending" in output


@pytest.mark.parametrize(
    ("case", "error"), [("failing", "KeyError: 'no such key'"), ("interrupted", "KeyboardInterrupt")]
)
def test_an_error_on_one_rank_ends_the_job(case, error, tmp_path):
    output, code = launch(2, tmp_path, case)
    assert code != 0
    assert f"{error}\nThis was on rank 1 of 2." in output


def test_without_mpiexec_there_is_one_rank():
    script = (
        "import lamella; d = lamella.distribution; d.set_distribution(d.DataParallel()); print(d.distribution());"
        "from tests.models.on_ranks import *; print(np.shape(small().predict(X, verbose=0)))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True)
    assert output.splitlines() == ["<DataParallel rank=0, num_processes=1>", "(50, 3)"]


def test_names():
    lamella.distribution.set_distribution(None)
    assert lamella.distribution.distribution() is None
    assert lamella.distribution.list_devices("CPU") == ["cpu:0"]
    with pytest.raises(ValueError, match="a `DataParallel` or None"):
        lamella.distribution.set_distribution(np.zeros(1))
    with pytest.raises(AttributeError, match="Use `DataParallel`"):
        _ = lamella.distribution.ModelParallel
