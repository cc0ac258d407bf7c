"""Whole models in `.keras` files: a zip of the config and the weights."""

import json
import os
import shutil
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import datetime
from graphlib import CycleError
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from lamella.core.dtypes import floatx, set_floatx
from lamella.core.errors import DamagedFileError, require
from lamella.core.state import using
from lamella.layers import Masking, MultiHeadAttention
from lamella.models.model import Model
from lamella.models.saving.configs import as_json, deserialize_keras_object, serialize_keras_object
from lamella.models.saving.durable import FORMAT_VERSION, check_version, replacing
from lamella.models.saving.names import custom_object_scope
from lamella.models.saving.settings import apply_settings, build_from_settings, settings_of
from lamella.models.saving.weights import destination, read_weights, write_weights

KERAS_VERSION = "3.16.0"
"""The version whose format is written."""
MOST_CONFIG_BYTES = 256 << 20
_WEIGHTS = "model.weights.h5"
_SPARE_VALUES = 1 << 26
"""How many numbers a model may hold beyond its file's, for such state as its metrics'."""


def save_model(model: Model, filepath: str | os.PathLike[str], overwrite: bool = True) -> None:
    """Writes the model, its weights, and what `compile` was given, to a `.keras` file."""
    path = destination("save", model, filepath, ".keras", overwrite)
    settings = serialize_keras_object(settings_of(model))
    config = as_json(serialize_keras_object(model) | {"settings": settings, "floatx": floatx()})
    saved = f"{datetime.now():%Y-%m-%d@%H:%M:%S}"
    metadata = {"keras_version": KERAS_VERSION, "date_saved": saved, "lamella_format": FORMAT_VERSION}
    with replacing(path) as file, TemporaryFile(dir=path.parent) as weights, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("metadata.json", json.dumps(metadata))
        archive.writestr("config.json", config)
        write_weights(model, weights)
        weights.seek(0)
        with archive.open(_WEIGHTS, "w", force_zip64=True) as member:
            shutil.copyfileobj(weights, member, 1 << 20)


@contextmanager
def opened(path: Path) -> Iterator[tuple[Any, IO[bytes], bool]]:
    """The config, the weights file and whether Keras wrote them, once their checksums have matched."""
    with path.open("rb") as file, TemporaryFile() as weights:
        try:
            with zipfile.ZipFile(file) as archive:
                sizes = {name: archive.getinfo(name).file_size for name in ("metadata.json", "config.json", _WEIGHTS)}
                if sum(sizes.values()) > max(64 << 20, 100 * path.stat().st_size):
                    raise ValueError("it would unpack to over 100 times its size")
                if sizes["metadata.json"] + sizes["config.json"] > MOST_CONFIG_BYTES:
                    raise ValueError(f"its config has over {MOST_CONFIG_BYTES >> 20} MiB")
                metadata, config = (dict(json.loads(archive.read(name))) for name in ("metadata.json", "config.json"))
                with archive.open(_WEIGHTS) as member:
                    shutil.copyfileobj(member, weights, 1 << 20)
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, TypeError, ValueError) as e:
            raise DamagedFileError(
                f"{path} cannot be read as a `.keras` file: {e}.\nCheck the path, or copy it again."
            ) from e
        check_version(metadata.get("lamella_format", 0), path)
        if not str(metadata.get("keras_version")).startswith("3."):
            raise ValueError(f"{path} is not from Keras 3 or lamella.\nLoad and save it with Keras 3.")
        yield config, weights, "lamella_format" not in metadata


def load_model(
    filepath: str | os.PathLike[str],
    custom_objects: Mapping[str, Any] | None = None,
    compile: bool = True,
    safe_mode: bool = True,
) -> Model:
    """The model in a `.keras` file from lamella or Keras 3. No code in a file is run, whatever `safe_mode` says."""
    path = Path(filepath).expanduser()
    expected = "a `.keras` file. For one of weights, build the model and call `load_weights`"
    require(path.suffix not in (".h5", ".hdf5"), "load_model", "filepath", str(filepath), expected)
    with opened(path) as (config, weights, by_keras):
        config = config if compile else config | {"compile_config": None}
        with using(allowance=[weights.seek(0, os.SEEK_END) + _SPARE_VALUES]):
            model = _model(config, custom_objects, path)
        read_weights(model, weights, path)
    if by_keras and _keras_loses_masks(model):
        warnings.warn(
            f"{path} has masks that Keras can lose at attention and recurrent layers. lamella keeps them, so "
            "predictions for padded inputs may differ from Keras's. Check them, or train on.",
            stacklevel=2,
        )
    return model


def _keras_loses_masks(model: Model) -> bool:
    parts = model._flatten_layers()
    masks = any(isinstance(x, Masking) or getattr(x, "mask_zero", False) for x in parts)
    return masks and any(isinstance(x, MultiHeadAttention) or getattr(x, "return_sequences", False) for x in parts)


def load_weights(model: Model, filepath: str | os.PathLike[str]) -> None:
    path = Path(filepath).expanduser()
    with ExitStack() as stack:
        file = stack.enter_context(opened(path))[1] if path.suffix == ".keras" else stack.enter_context(path.open("rb"))
        read_weights(model, file, path)


def model_from_json(json_string: str, custom_objects: Mapping[str, Any] | None = None) -> Model:
    """The model that `to_json` described, with new weights."""
    return _model(dict(json.loads(json_string)), custom_objects, "The JSON text")


def _model(config: Any, custom_objects: Mapping[str, Any] | None, source: object) -> Model:
    settings, usual = config.get("settings"), floatx()
    try:
        set_floatx(config.get("floatx", usual))  # for the layers that constructors make
        with custom_object_scope(custom_objects):
            model = deserialize_keras_object(config | {"build_config": None, "compile_config": None})
            if not isinstance(model, Model):
                raise ValueError(f"{source} describes a {type(model).__name__}, but expected a model.")
            own_way = type(model).build_from_config is not Model.build_from_config
            if (own_way or not settings or not build_from_settings(model, settings)) and config.get("build_config"):
                model.build_from_config(config["build_config"])
            if config.get("compile_config"):
                model.compile_from_config(config["compile_config"])
        apply_settings(model, settings or {})
    except (CycleError, LookupError, RecursionError) as error:
        raise ValueError(f"{source} has a config that is incomplete, circular or too deep: {error!r}.") from error
    finally:
        set_floatx(usual)
    return model
