import numpy as np
import pytest

from examples import neural_gpu_addition as addition


def test_the_targets_are_the_sums():
    tokens, targets = addition.sums(np.random.default_rng(0), 100, 12)
    values = 2 ** np.arange(13)
    assert ((tokens - 1) % 2 @ values + (tokens - 1) // 2 @ values == (targets - 1) @ values).all()
    assert set(tokens[:, :-1].flat) == {1, 2, 3, 4}
    assert set(tokens[:, -1]) == {1}


@pytest.mark.parametrize("variant", addition.VARIANTS)
def test_the_median_of_three_runs_meets_the_gates_and_the_tape_ends_in_the_answer(variant):
    models = [addition.train(variant, seed) for seed in range(3)]
    assert np.median([addition.accuracy(model, 20) for model in models]) >= 0.99
    assert np.median([addition.accuracy(model, 200) for model in models]) >= 0.90
    tokens, targets = addition.sums(np.random.default_rng(0), 1, 15)
    assert ((addition.tape(models[0], tokens[0])[-1] > 0.5) == (targets[0] == 2)).all()


@pytest.mark.slow
def test_the_script_reports_and_draws(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    addition.main(["--picture", str(tmp_path / "tape.png")])
    assert capsys.readouterr().out.count("2,000 bits") == 2
    assert (tmp_path / "tape.png").read_bytes().startswith(b"\x89PNG")
