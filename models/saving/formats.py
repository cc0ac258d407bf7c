"""Telling what a file is from its first bytes, since names mislead."""

from pathlib import Path
from typing import IO

from lamella.core.errors import DamagedFileError

_EMPTY = "is empty.\nSave or copy it again"
_MISTAKES = {
    b"version https://git-lfs": "is a Git LFS pointer, not the file that it stands for.\nRun `git lfs pull`",
    b"<": "is a web page or other markup, as a failed download leaves.\nDownload the raw file",
    b"\x1f\x8b": "is compressed with gzip.\nUnpack it first",
    b"\x80": "looks like a pickle, and lamella runs no code from a file.\nSave the model as a `.keras` file",
}


def open_file(path: Path) -> IO[bytes]:
    """Refuses a folder, and a pipe or a device, which might never end."""
    if path.exists() and not path.is_file():
        kind = "a TensorFlow SavedModel" if (path / "saved_model.pb").exists() else "a folder or a device"
        raise DamagedFileError(f"{path} is {kind}, but expected a file.\nPass the path of a `.keras` or `.h5` file.")
    return path.open("rb")


def _first_bytes(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read(64).removeprefix(b"\xef\xbb\xbf").lstrip()


def kind_of(path: Path) -> str:
    import h5py

    if path.is_dir():
        return "archive"
    with open_file(path) as file:  # HDF5 would also find a weights file that lies inside a zip
        return {b"P": "archive", b"{": "json"}.get(_first_bytes(file)[:1]) or ("hdf5" if h5py.is_hdf5(path) else "")


def unreadable(file: IO[bytes], path: Path, expected: str, error: Exception) -> DamagedFileError:
    """The error for a file that did not parse, with what it is instead, if that shows."""
    start = _first_bytes(file)
    causes = [cause for mark, cause in _MISTAKES.items() if start.startswith(mark)]
    usual = f"cannot be read as {expected}: {error}.\nCheck the path, or copy it again"
    return DamagedFileError(f"{path} {causes[0] if causes else usual if start else _EMPTY}.")
