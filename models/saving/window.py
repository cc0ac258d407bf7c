"""Part of a file as a file of its own, so that HDF5 is read and written where it lies in a zip."""

import os
from collections.abc import Callable, Mapping
from io import RawIOBase
from typing import IO, Any


class Window(RawIOBase):
    """HDF5 cannot close a file after a failed write, so the failure is kept from it until `check`."""

    assets: Mapping[str, Callable[[], bytes]] = {}
    """The other files of its archive, by their paths below `assets/`."""

    def __init__(self, file: IO[bytes], start: int = 0, size: int = 0) -> None:
        self.file: Any = file
        self.start, self.size, self.at = start, size, 0
        self.failure: OSError | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.at = offset + (0, self.at, self.size)[whence]
        return self.at

    def tell(self) -> int:
        return self.at

    def readinto(self, buffer: Any) -> int:
        if self.at >= self.size:
            return 0
        self.file.seek(self.start + self.at)
        count: int = self.file.readinto(memoryview(buffer)[: self.size - self.at])
        self.at += count
        return count

    def write(self, data: Any) -> int:
        self._attempt(self.file.seek, self.start + self.at)
        self._attempt(self.file.write, data)
        self.at += len(data)
        self.size = max(self.size, self.at)
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        self.size = self.at if size is None else size
        self._attempt(self.file.truncate, self.start + self.size)
        return self.size

    def _attempt(self, action: Callable[[Any], object], argument: Any) -> None:
        try:
            if not self.failure:
                action(argument)
        except OSError as error:
            self.failure = error.with_traceback(None)  # its frames hold HDF5's buffers

    def check(self) -> None:
        if self.failure:
            raise self.failure
