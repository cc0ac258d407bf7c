"""Scripts written for Keras learn as well under `python -m lamella`: one gate serves both."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = sorted((Path(__file__).parents[2] / "examples" / "keras").glob("*.py"))
# Beside each gate, roughly the score of guessing.
GATES = {
    "addition_seq2seq": 0.9,  # 0.01
    "autoencoder": 0.63,  # 0
    "bidirectional_lstm": 0.93,  # 0.54
    "digits_convnet": 0.95,  # 0.1
    "forecasting": 0.9,  # 0
    "imbalanced_classification": 0.79,  # 0.5, and 0.62 without class weights
    "siamese_network": 0.93,  # 0.5
    "transfer_learning": 0.93,  # 0.2
    "transformer_classifier": 0.95,  # 0.5
    "vision_transformer": 0.93,  # 0.1
}
NEED_TENSORFLOW = {"forecasting", "transformer_classifier"}  # under Keras, for `tf.data` and `tf.strings`
each_script = pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)


def score(folder, *arguments):
    result = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, errors="replace")
    assert result.returncode == 0, result.stderr
    assert "EagerWarning" not in result.stderr, result.stderr
    return float(re.fullmatch(r"score: (\S+)", result.stdout.splitlines()[-1])[1])


def test_every_script_has_a_gate_and_knows_only_keras():
    assert [script.stem for script in SCRIPTS] == list(GATES)
    assert not [script.name for script in SCRIPTS if "lamella" in script.read_text("utf-8").lower()]


@pytest.mark.cpu
@each_script
def test_learns_under_lamella(script, tmp_path):
    assert score(tmp_path, "-m", "lamella", script) >= GATES[script.stem]


@pytest.mark.slow
@pytest.mark.cpu
@each_script
def test_learns_under_keras(script, tmp_path):
    for package in ["keras", "jax"] + ["tensorflow"] * (script.stem in NEED_TENSORFLOW):
        if not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")
    assert score(tmp_path, script) >= GATES[script.stem]
