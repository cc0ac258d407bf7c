import re

import numpy as np

from examples import segment_digits


def test_the_median_of_three_runs_meets_the_gate(capsys):
    segment_digits.main([])
    printed = float(re.search(r"([\d.]+)%", capsys.readouterr().out)[1]) / 100
    assert np.median([printed, segment_digits.train(1), segment_digits.train(2)]) >= 0.90
