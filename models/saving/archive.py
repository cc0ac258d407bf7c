"""Whole models in `.keras` files: a zip of the config and the weights."""

import json
import os
import re
import shutil
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Any

from lamella.core.errors import DamagedFileError
from lamella.core.ranks import on_first
from lamella.models.model import Model
from lamella.models.saving.configs import as_json, serialize_keras_object
from lamella.models.saving.durable import FORMAT_VERSION, check_seal, check_version, checksum, replacing, seal_for
from lamella.models.saving.formats import open_file, unreadable
from lamella.models.saving.layout import layout
from lamella.models.saving.nodes import with_stand_in
from lamella.models.saving.weights import MOST_JSON_BYTES, destination, write_weights
from lamella.models.saving.window import Window

KERAS_VERSION = "3.16.0"
"""The version whose format is written."""
_WEIGHTS, _TEXTS = "model.weights.h5", ("config.json", "metadata.json")
_SEAL_BYTES = len(seal_for(0))
_FAULTS = zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, RuntimeError, TypeError, ValueError


@on_first("saving a model")
def save_model(model: Model, filepath: str | os.PathLike[str], overwrite: bool = True) -> None:
    """Writes the model, its weights, and what `compile` was given, to a `.keras` file."""
    path = destination("save", model, filepath, ".keras", overwrite)
    config = as_json(with_stand_in(model, serialize_keras_object(model)))
    saved = f"{datetime.now():%Y-%m-%d@%H:%M:%S}"
    metadata = {"keras_version": KERAS_VERSION, "date_saved": saved, "lamella_format": FORMAT_VERSION}
    with replacing(path) as file:
        with zipfile.ZipFile(file, "w") as archive:
            archive.comment = seal_for(0)
            archive.writestr("metadata.json", json.dumps(metadata))
            archive.writestr("config.json", config)
            _add_assets(model, archive)
            weights = _add_weights(model, archive, file)
        total = _checksum_around(weights)
        file.seek(-_SEAL_BYTES, os.SEEK_END)
        file.write(seal_for(total))


def _add_assets(model: Model, archive: zipfile.ZipFile) -> None:
    for name, holder in layout(model).items():
        if hasattr(holder, "save_assets"):
            with TemporaryDirectory() as folder:
                holder.save_assets(folder)
                for below, file in _files_in(Path(folder)).items():
                    archive.write(file, f"assets/{name.removesuffix('vars')}{below}")


def _files_in(folder: Path) -> dict[str, Path]:
    return {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}


def _add_weights(model: Model, archive: zipfile.ZipFile, file: IO[bytes]) -> Window:
    """HDF5 seeks as it writes, which `ZipFile.open` does not allow. So the member is entered afterwards."""
    member = zipfile.ZipInfo(_WEIGHTS, datetime.now().timetuple()[:6])
    member.header_offset, member.CRC, member.external_attr = file.tell(), 0, 0o644 << 16
    weights = Window(file, member.header_offset + len(member.FileHeader(zip64=True)))
    write_weights(model, weights)
    member.CRC, member.file_size, member.compress_size = checksum(weights), weights.size, weights.size
    file.seek(member.header_offset)
    file.write(member.FileHeader(zip64=True))
    archive.filelist.append(member)
    archive.start_dir = weights.start + weights.size
    return weights


def _checksum_around(weights: Window) -> int:
    """Of all but the weights and the seal. That includes the weights' own checksum, so they are summed only once."""
    file, end = weights.file, weights.file.seek(0, os.SEEK_END) - _SEAL_BYTES
    return checksum(file, weights.start + weights.size, end, checksum(file, 0, weights.start))


@contextmanager
def opened(path: Path) -> Iterator[tuple[Any, IO[bytes], dict[str, Any]]]:
    """The config, the weights file and the metadata, once their checksums have matched. The zip may be unpacked."""
    with ExitStack() as stack:
        unzipped = (path / _WEIGHTS).is_file()
        file = stack.enter_context(open_file(path / _WEIGHTS if unzipped else path))
        try:
            texts, weights = _unzipped(path, file) if unzipped else _members(path, file, stack)
            config, metadata = (dict(json.loads(text)) for text in texts)
        except DamagedFileError:
            raise
        except _FAULTS as error:
            raise unreadable(file, path, "a `.keras` file", error) from error
        check_version(metadata.get("lamella_format", 0), path)
        yield config, weights, metadata


def _unzipped(folder: Path, weights: Any) -> tuple[list[bytes], Any]:
    weights.assets = {name: file.read_bytes for name, file in _files_in(folder / "assets").items()}
    with open_file(folder / _TEXTS[0]) as config, open_file(folder / _TEXTS[1]) as metadata:
        return [config.read(MOST_JSON_BYTES), metadata.read(MOST_JSON_BYTES)], weights


def _members(path: Path, file: IO[bytes], stack: ExitStack) -> tuple[list[bytes], Any]:
    archive, size = stack.enter_context(zipfile.ZipFile(file)), file.seek(0, os.SEEK_END)
    members = _listing(archive, size)
    member = members[_WEIGHTS]
    archive.open(member).close()  # which checks the header before the data
    file.seek(member.header_offset + 26)
    start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))  # past its name and extra field
    weights = Window(file, start, member.compress_size)
    file.seek(-_SEAL_BYTES, os.SEEK_END)
    seal = file.read()
    comment = archive.comment
    cut = seal.endswith(struct.pack("<H", _SEAL_BYTES) + comment) and b"lamella ".startswith(comment[:8])
    if cut or seal.startswith(b"lamella ") or b" crc32 " in seal:  # a seal shows even if it is damaged
        check_seal(seal, _checksum_around(weights), path)
    if member.compress_type != zipfile.ZIP_STORED:
        weights = Window(stack.enter_context(TemporaryFile()), 0, member.file_size)  # noqa: SIM115
        with archive.open(member) as packed:
            shutil.copyfileobj(packed, weights.file)
    elif checksum(weights) != member.CRC or start + weights.size > size:
        raise ValueError("its weights do not match their checksum")

    def read(member: zipfile.ZipInfo) -> bytes:
        try:
            with archive.open(member) as packed:
                return packed.read(member.file_size + 1)  # with no bound, it would unpack more than it declares
        except _FAULTS as error:
            raise unreadable(file, path, "a `.keras` file", error) from error

    assets = {name.removeprefix("assets/"): x for name, x in members.items() if name.startswith("assets/")}
    weights.assets = {name: partial(read, member) for name, member in assets.items()}
    return [read(members[name]) for name in _TEXTS], weights


def _listing(archive: zipfile.ZipFile, size: int) -> dict[str, zipfile.ZipInfo]:
    """The members by their names within the model's folder, which a zip that was made by hand may have."""
    members: dict[str, zipfile.ZipInfo] = {}
    for member in archive.infolist():
        name = member.filename.replace("\\", "/")
        if re.search(r"^/|:|//|(^|/)\.\.(/|$)", name) or stat.S_ISLNK(member.external_attr >> 16):
            raise ValueError(f"its member {name!r} is a link, or leads out of its folder")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others unpack without bound
            raise ValueError(f"its member {name!r} is compressed by a method other than deflate")
        if not name.endswith("/") and members.setdefault(name, member) is not member:
            raise ValueError(f"it has two members named {name!r}")
    if sum(member.file_size for member in members.values()) > max(64 << 20, 100 * size):
        raise ValueError("it would unpack to over 100 times its size")
    folders = [name.removesuffix(_WEIGHTS) for name in members if name.rpartition("/")[2] == _WEIGHTS]
    folder = "" if "" in folders or len(folders) != 1 else folders[0]
    found = {name.removeprefix(folder): member for name, member in members.items() if name.startswith(folder)}
    if missing := [name for name in (*_TEXTS, _WEIGHTS) if name not in found]:
        raise ValueError(f"it has no {missing[0]}, but holds {list(members)[:5]}")
    if sum(found[name].file_size for name in _TEXTS) > MOST_JSON_BYTES:
        raise ValueError(f"its config has over {MOST_JSON_BYTES >> 20} MiB")
    return found
