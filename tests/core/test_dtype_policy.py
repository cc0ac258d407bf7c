"""The dtype policy, under both of its names."""

import numpy as np
import pytest

from lamella import config, mixed_precision
from lamella.layers import Dense


def test_layers_made_afterwards_follow_the_policy():
    before, saved = Dense(1), mixed_precision.global_policy()
    try:
        mixed_precision.set_global_policy("float64")
        policy, after = config.dtype_policy(), Dense(1)
    finally:
        config.set_dtype_policy(saved)
    assert (policy.name, policy.compute_dtype, policy.variable_dtype) == ("float64",) * 3
    made = before, after, Dense(1), Dense(1, dtype=policy)
    assert [layer(np.ones((1, 2))).dtype for layer in made] == ["float32", "float64", "float32", "float64"]


@pytest.mark.parametrize("policy", ["mixed_float32", "int32", "float16", "bfloat16", None])
def test_other_policies_are_refused(policy):
    with pytest.raises(ValueError, match=r"one of .*mixed_float16"):
        config.set_dtype_policy(policy)
    assert config.floatx() == "float32"
