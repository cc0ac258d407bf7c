import re

from examples import multi_rnn_digits


def test_the_median_of_three_runs_meets_the_gate_in_both_modes(compiled, capsys):
    multi_rnn_digits.main()
    medians = dict(re.findall(r"state_is_tuple=(\w+): median held-out accuracy ([\d.]+)%", capsys.readouterr().out))
    assert medians.keys() == {"True", "False"}
    assert all(float(median) >= 92 for median in medians.values())
    assert any(executable.job.updated for executable in compiled())
