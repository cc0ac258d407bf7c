"""Files that are replaced whole or not at all, and whose damage shows."""

import os
import re
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from lamella.core.errors import DamagedFileError

FORMAT_VERSION = 1
HEADER_BYTES = 512
"""The HDF5 user block at the start of a file, which other readers skip."""

_HEADER = re.compile(rb"lamella format (\d+) crc32 ([0-9a-f]{8})\n")


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` once the block ends and its bytes are on the disk."""
    path = path.resolve()  # so that a link stays a link
    draft = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        with draft.open("x+b") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    with suppress(OSError):  # not every system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _checksum(file: IO[bytes]) -> int:
    file.seek(HEADER_BYTES)
    total = 0
    while block := file.read(1 << 20):
        total = zlib.crc32(block, total)
    return total


def seal(file: IO[bytes]) -> None:
    """Writes the header: the format's version, and a checksum of all that follows."""
    header = f"lamella format {FORMAT_VERSION} crc32 {_checksum(file):08x}\n".encode()
    file.seek(0)
    file.write(header.ljust(HEADER_BYTES, b"\0"))


def check_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {version}, but this lamella reads up to {FORMAT_VERSION}.\nUpgrade lamella."
        )


def verify(file: IO[bytes], path: Path) -> bool:
    """Whether the file has lamella's header. Raises if it has one and does not match it."""
    start = file.read(HEADER_BYTES)
    if not (header := _HEADER.match(start)):
        return False
    check_version(int(header[1]), path)
    if (found := _checksum(file)) != int(header[2], 16):
        raise DamagedFileError(
            f"{path} has the checksum {found:08x}, but expected {header[2].decode()}: it was cut short, damaged or "
            "edited after it was saved.\nCopy it again, or use an earlier file."
        )
    return True
