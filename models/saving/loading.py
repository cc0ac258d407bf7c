"""Making a model from a file, or filling one with a file's weights. What a file is shows in it, not in its name."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from graphlib import CycleError
from pathlib import Path
from typing import Any

from lamella.core.precision import global_policy, set_global_policy
from lamella.core.state import using
from lamella.models.model import Model
from lamella.models.saving.archive import KERAS_VERSION, opened
from lamella.models.saving.configs import deserialize_keras_object
from lamella.models.saving.formats import kind_of, open_file
from lamella.models.saving.legacy import Version, keep_habits, upgraded, version_of
from lamella.models.saving.legacy_weights import read_keras2_h5, resume_from_archive, text_of
from lamella.models.saving.names import custom_object_scope
from lamella.models.saving.refusals import check_config
from lamella.models.saving.settings import apply_settings, build_from_settings
from lamella.models.saving.weights import hdf5, read_roots, read_shards, read_weights

_SPARE_VALUES = 1 << 26
"""How many numbers a model may hold beyond its file's, for such state as its metrics'."""


def load_model(
    filepath: str | os.PathLike[str],
    custom_objects: Mapping[str, Any] | None = None,
    compile: bool = True,
    safe_mode: bool = True,
) -> Model:
    """The model in a `.keras` file, or in Keras 2's `.h5`. No code in a file is run, whatever `safe_mode` says."""
    path = Path(filepath).expanduser()
    if kind_of(path) == "hdf5":
        return _from_h5(path, custom_objects, compile)
    with opened(path) as (config, weights, metadata):
        version = version_of(metadata.get("keras_version"))
        config = config if compile else config | {"compile_config": None}
        with using(allowance=[weights.seek(0, os.SEEK_END) + _SPARE_VALUES]):
            model = _model(config, version, custom_objects, path)
        if version >= (3,) or not model.optimizer:
            read_weights(model, weights, path)
            return model
        optimizer, model.optimizer = model.optimizer, None  # its state is in Keras 2's order
        read_weights(model, weights, path)
        model.optimizer = optimizer
        with hdf5(weights, path) as root:
            resume_from_archive(model, root, path)
    return model


def _from_h5(path: Path, custom_objects: Mapping[str, Any] | None, compile: bool) -> Model:
    with path.open("rb") as file, hdf5(file, path) as root:
        if "model_config" not in root.attrs:
            raise ValueError(f"{path} holds only weights, but expected a model.\nBuild it, and call `load_weights`.")
        with _reading(path):
            config = dict(json.loads(text_of(root.attrs["model_config"])))
            if compile and "training_config" in root.attrs:
                config["compile_config"] = json.loads(text_of(root.attrs["training_config"]))
        with using(allowance=[path.stat().st_size + _SPARE_VALUES]):
            model = _model(config, version_of(text_of(root.attrs.get("keras_version"))), custom_objects, path)
        read_keras2_h5(model, root, path, resume=True)
    return model


def load_weights(model: Model, filepath: str | os.PathLike[str], skip_mismatch: bool = False) -> None:
    path = Path(filepath).expanduser()
    if (kind := kind_of(path)) == "archive":
        with opened(path) as (_, weights, _):
            return read_weights(model, weights, path, skip_mismatch)
    with open_file(path) as file:
        if kind == "json":
            return read_shards(model, file, path, skip_mismatch)
        with hdf5(file, path) as root:
            if "model_weights" in root or root.attrs.keys() & {"layer_names", "layer_names0"}:
                return read_keras2_h5(model, root, path, skip_mismatch)
            return read_roots(model, [root], path, skip_mismatch, {})


def model_from_json(json_string: str, custom_objects: Mapping[str, Any] | None = None) -> Model:
    """The model that `to_json` described, here or in Keras 2 or 3, with new weights."""
    with _reading("The JSON text"):
        config = dict(json.loads(json_string))
    version = config.get("keras_version", KERAS_VERSION if "module" in config else "2")
    return _model(config, version_of(version), custom_objects, "The JSON text")


@contextmanager
def _reading(source: object) -> Iterator[None]:
    try:
        yield
    except (AttributeError, CycleError, LookupError, RecursionError, TypeError) as error:
        if type(error).__module__.startswith("lamella."):
            raise
        raise ValueError(f"{source} has a config that is incomplete, circular or too deep: {error!r}.") from error


def _model(config: Any, version: Version, custom_objects: Mapping[str, Any] | None, source: object) -> Model:
    settings, usual = config.get("settings"), global_policy()
    try:
        set_global_policy(config.get("floatx", usual))  # for the layers that constructors make
        with _reading(source), custom_object_scope(custom_objects):
            check_config(config)
            config = config | config.get("stands_for", {}) if settings else upgraded(config, version)
            model = deserialize_keras_object(config | {"build_config": None, "compile_config": None})
            if not isinstance(model, Model):
                raise ValueError(f"{source} describes a {type(model).__name__}, but expected a model.")
            own_way = type(model).build_from_config is not Model.build_from_config
            if (own_way or not settings or not build_from_settings(model, settings)) and config.get("build_config"):
                model.build_from_config(config["build_config"])
            if config.get("compile_config"):
                model.compile_from_config(config["compile_config"])
            if settings:
                apply_settings(model, settings)
            else:
                keep_habits(model, version)
    finally:
        set_global_policy(usual)
    return model
