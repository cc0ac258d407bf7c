import numpy as np
import pytest

from examples import warp_rbf


def test_the_median_of_three_runs_meets_the_gate():
    assert np.median([warp_rbf.train(seed) for seed in range(3)]) <= 0.03


def test_the_script_reports_and_draws(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    warp_rbf.main(["--picture", str(tmp_path / "warp.png")])
    assert "Mean error" in capsys.readouterr().out
    assert (tmp_path / "warp.png").read_bytes().startswith(b"\x89PNG")
