"""Whole models in `.keras` files: a zip of the config and the weights."""

import json
import os
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from lamella.core.dtypes import floatx
from lamella.core.errors import DamagedFileError
from lamella.models.model import Model
from lamella.models.saving.configs import as_json, serialize_keras_object
from lamella.models.saving.durable import FORMAT_VERSION, check_version, replacing
from lamella.models.saving.settings import settings_of
from lamella.models.saving.weights import destination, read_weights, write_weights

KERAS_VERSION = "3.16.0"
"""The version whose format is written."""
MOST_CONFIG_BYTES = 256 << 20
_WEIGHTS = "model.weights.h5"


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
def opened(path: Path) -> Iterator[tuple[Any, IO[bytes], dict[str, Any]]]:
    """The config, the weights file and the metadata, once their checksums have matched."""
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
        yield config, weights, metadata


def read_any_weights(model: Model, path: Path, skip_mismatch: bool = False) -> None:
    """Loads the weights in any of Keras 3's containers: a `.weights.h5` file, shards or a `.keras` file."""
    with ExitStack() as stack:
        file = stack.enter_context(opened(path))[1] if path.suffix == ".keras" else stack.enter_context(path.open("rb"))
        read_weights(model, file, path, skip_mismatch)
