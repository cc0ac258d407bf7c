"""`python -m lamella`, and the names that lamella leaves out."""

import importlib
import re
import subprocess
import sys

import pytest

import lamella
from lamella._left_out import REASONS

SCRIPT = """
import pickle, sys
import keras.optimizers, sibling
from keras.datasets.mnist import load_data
from tensorflow.keras.layers import Dense
from tensorflow import keras as inner
import tensorflow as tf, lamella

class Mine: ...
assert keras is inner is tf.keras is lamella and Dense is lamella.layers.Dense
assert keras.optimizers.__name__ == keras.optimizers.__spec__.name == "lamella.optimizers"
assert type(pickle.loads(pickle.dumps(Mine()))) is Mine
try:
    from keras.applications.vgg16 import VGG16
except ImportError as error:
    print(error)
try:
    print(next(iter(tf.data.Dataset.range(7, 9))).numpy())
except AttributeError as error:
    print(error)
print(__name__, sys.argv)
sys.exit(3)
"""
WITHOUT_TENSORFLOW = """
import runpy
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, path=None, target=None: None if name == "tensorflow" else find(name, path)
runpy.run_module("lamella", run_name="__main__")
"""


def python(folder, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("tensorflow", ["absent", "small", pytest.param("real", marks=pytest.mark.slow)])
def test_a_script_runs_with_keras_as_lamella(tmp_path, tensorflow):
    if tensorflow == "real" and not importlib.util.find_spec("tensorflow"):
        pytest.skip("TensorFlow is not installed")
    (folder := tmp_path / "my scripts").mkdir()
    (folder / "train.py").write_text(SCRIPT, "utf-8-sig")
    (folder / "sibling.py").touch()
    if tensorflow == "small":
        (folder / "tensorflow.py").write_text(
            "from unittest.mock import Mock\n__path__, keras, data = [], 0, Mock()\n"
            "data.Dataset.range = lambda a, b: [Mock(numpy=lambda: a)]"
        )
    start = ["-c", WITHOUT_TENSORFLOW] if tensorflow == "absent" else ["-m", "lamella"]
    result = python(tmp_path, *start, "my scripts/train.py", "-h", "a b")
    assert result.returncode == 3, result.stderr
    left_out, data, context = result.stdout.splitlines()
    assert "leaves out keras.applications" in left_out
    assert "TensorFlow, which is not installed" in data if tensorflow == "absent" else data == "7"
    assert context == "__main__ ['my scripts/train.py', '-h', 'a b']"


def test_a_missing_script(tmp_path):
    result = python(tmp_path, "-m", "lamella", "nothing.py")
    assert result.returncode == 2 and "no file 'nothing.py'" in result.stderr


def test_names_that_are_left_out_say_so():
    for full, reason in REASONS.items():
        namespace, _, name = full.rpartition(".")
        with pytest.raises(AttributeError, match=re.escape(reason)):
            getattr(importlib.import_module(namespace), name)
        for statement in f"from {namespace} import {name}", f"import {full}":
            with pytest.raises(ImportError, match=re.escape(reason)):
                exec(statement)
    with pytest.raises(ImportError, match="cannot import name 'typo'"):
        exec("from lamella.utils import typo")


def test_name_scope_matches_keras(keras):
    def paths(framework):
        with framework.name_scope("a"), framework.name_scope("b"):
            (dense := framework.layers.Dense(1, name="d")).build((None, 1))
            inside = framework.Variable(1.0, name="v")
        return dense.kernel.path, inside.path, framework.Variable(1.0, name="w").path

    assert paths(lamella) == paths(keras)
    assert (lamella.version(), lamella.backend.image_data_format()) == (lamella.__version__, "channels_last")
