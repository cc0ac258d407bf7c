"""Files from the web, checked and cached where Keras caches them."""

import os
import tarfile
import zipfile
from pathlib import Path
from urllib.parse import urlsplit

from lamella.core.errors import DamagedFileError, require
from lamella.core.extras import optional


def get_file(
    fname: str | os.PathLike[str] | None = None,
    origin: str | None = None,
    untar: bool = False,
    md5_hash: str | None = None,
    file_hash: str | None = None,
    cache_subdir: str | os.PathLike[str] = "datasets",
    hash_algorithm: str = "auto",
    extract: bool = False,
    archive_format: str = "auto",
    cache_dir: str | os.PathLike[str] | None = None,
    force_download: bool = False,
) -> str:
    """The path of a local copy of `origin`, or with `extract` that of a folder with the archive's contents.

    Args:
        file_hash: SHA-256 or MD5. A cached copy is checked too, and is downloaded again if it does not match.
        cache_dir: By default `$KERAS_HOME`, or `~/.keras`.
    """
    require(origin, "get_file", "origin", origin, "a URL")
    name = os.fspath(fname or Path(urlsplit(str(origin)).path).name)
    require(name not in ("", "..") and name == Path(name).name, "get_file", "fname", name, "a name with no folder")
    require(hash_algorithm in ("auto", "md5", "sha256"), "get_file", "hash_algorithm", hash_algorithm, "md5 or sha256")
    require(archive_format in ("auto", "tar", "zip"), "get_file", "archive_format", archive_format, "auto, tar or zip")
    if digest := file_hash or md5_hash:
        guess = "sha256" if len(digest) == 64 else "md5"
        digest = f"{guess if hash_algorithm == 'auto' else hash_algorithm}:{digest}"
    folder = Path(cache_dir or os.environ.get("KERAS_HOME", "~/.keras"), cache_subdir).expanduser()
    file = contents = folder / name
    if extract or untar:  # Keras's names, so that the two share their downloads
        if fname and "." in name:
            contents = folder / f"{name.partition('.')[0]}_extracted"
        else:
            file = folder / f"{name}_archive"
    if force_download:
        file.unlink(missing_ok=True)
    optional("pooch", "downloads").retrieve(origin, digest or None, file.name, folder)
    if extract or untar:
        _extract(file, contents, "tar" if untar else archive_format)
    return str(contents)


def _extract(file: Path, folder: Path, kind: str) -> None:
    """Nothing lands outside `folder`: tarfile's filter refuses such members, and zipfile rewrites their paths."""
    try:
        if kind == "tar" or (kind == "auto" and tarfile.is_tarfile(file)):
            with tarfile.open(file) as tar:
                tar.extractall(folder, filter="data")
        else:
            with zipfile.ZipFile(file) as archive:
                archive.extractall(folder)
    except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
        raise DamagedFileError(
            f"get_file cannot extract {file}: {error}.\nCheck `origin`, or drop `extract`."
        ) from error
