"""Files that are replaced whole or not at all, and whose damage shows."""

import os
import re
import secrets
import shutil
import signal
import sys
import threading
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from numbers import Integral
from pathlib import Path
from typing import IO, Any

from lamella.core.errors import DamagedFileError

FORMAT_VERSION = 1
HEADER_BYTES = 512
"""The HDF5 user block at the start of a file, which other readers skip."""

_SEAL = re.compile(rb"lamella format ([1-9]\d{0,8}) crc32 ([0-9a-f]{8})\n")
_DRAFT = ".lamella.partial"


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C waits for the end of the block."""
    usual = signal.getsignal(signal.SIGINT)
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if held:
            usual(*held[0])


def _lock(descriptor: int) -> None:
    """Raises if another holds the file. Windows needs no lock: it will not delete a file that is open."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_abandoned_drafts(folder: Path) -> None:
    for draft in folder.glob(f".*{_DRAFT}"):
        with suppress(OSError):
            if draft.stat().st_size:  # an empty one may be about to be locked
                with draft.open("r+b") as file:
                    _lock(file.fileno())
                draft.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` once the block ends and its bytes are on the disk."""
    path = path.resolve()  # so that a link stays a link
    _remove_abandoned_drafts(path.parent)
    draft = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}{_DRAFT}")
    with ExitStack() as afterwards:
        with draft.open("x+b") as file:
            afterwards.callback(draft.unlink, missing_ok=True)
            if sys.platform != "win32":  # the lock must outlast the renaming
                afterwards.callback(os.close, os.dup(file.fileno()))
            with suppress(OSError):  # where there are no locks, no draft is removed either
                _lock(file.fileno())
            with suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    with suppress(OSError):  # not every system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def blocks(file: Any, start: int = 0, stop: int = sys.maxsize) -> Iterator[memoryview]:
    """The bytes in that range. Each block overwrites the one before."""
    buffer = memoryview(bytearray(1 << 18))
    file.seek(start)
    while start < stop and (count := file.readinto(buffer[: stop - start])):
        start += count
        yield buffer[:count]


def checksum(file: Any, start: int = 0, stop: int = sys.maxsize, total: int = 0) -> int:
    for block in blocks(file, start, stop):
        total = zlib.crc32(block, total)
    return total


def seal_for(total: int) -> bytes:
    return f"lamella format {FORMAT_VERSION} crc32 {total:08x}\n".encode()


def seal(file: IO[bytes]) -> None:
    """Writes the header: the format's version, and a checksum of all that follows."""
    header = seal_for(checksum(file, HEADER_BYTES))
    file.seek(0)
    file.write(header.ljust(HEADER_BYTES, b"\0"))


def check_version(version: object, path: Path) -> None:
    if not isinstance(version, Integral) or int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {version}, but this lamella reads up to {FORMAT_VERSION}.\nUpgrade lamella."
        )


def check_seal(text: bytes, total: int, path: Path) -> None:
    if parts := _SEAL.fullmatch(text):
        check_version(int(parts[1]), path)
    if not parts or int(parts[2], 16) != total:
        raise DamagedFileError(
            f"{path} does not match its checksum: it was cut short, damaged or edited after it was saved.\n"
            "Copy it again, or use an earlier file."
        )


def verify(file: IO[bytes], path: Path) -> bool:
    """Whether the file has lamella's header. Raises if it has one and does not match it."""
    start = file.read(HEADER_BYTES)
    if not (start.startswith(b"lamella ") or start[16:].startswith(b" crc32 ")):  # either may be damaged
        return False
    check_seal(start.rstrip(b"\0"), checksum(file, HEADER_BYTES), path)
    return True
