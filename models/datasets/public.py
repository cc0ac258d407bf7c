"""Keras's small public data sets. Each loader gives `(x_train, y_train), (x_test, y_test)`."""

import gzip
import json
import math
import pickle
import tarfile
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from lamella.core.device import Array
from lamella.core.errors import require
from lamella.models.datasets.downloads import get_file

Pair: TypeAlias = tuple[Array, Array]
Splits: TypeAlias = tuple[Pair, Pair]

ORIGIN = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
HASHES = {
    "california_housing.npz": "1a2e3a52e0398de6463aebe6f4a8da34fb21fbb6b934cf88c3425e766f2a1a6f",
    "cifar-10-python.tar.gz": "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce",
    "cifar-100-python.tar.gz": "85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7",
    "imdb.npz": "69664113be75683a8fe16e3ed0ab59fda8886cb3cd7ada244f7d9544e4676b9f",
    "imdb_word_index.json": "bfafd718b763782e994055a2d397834f",
    "mnist.npz": "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1",
    "reuters.npz": "d6586e694ee56d7a4e65172e12b3e987c03096cb01eab99753921ef915959916",
    "reuters_word_index.json": "4d44cc38712099c9e383dc6e5f11a921",
    "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
}


def _verified(name: str, cached_as: str, folder: str = "datasets") -> Path:
    """The checksum is compared on every call, which is what makes it safe to unpickle the file."""
    return Path(get_file(cached_as, ORIGIN + name, file_hash=HASHES[name], cache_subdir=folder))


def _arrays(name: str, cached_as: str, keys: str) -> list[Array]:
    with np.load(_verified(name, cached_as), allow_pickle=True) as file:
        return [file[key] for key in keys.split()]


def _shuffled(x: Array, y: Array, generator: np.random.RandomState) -> Pair:
    order = generator.permutation(len(x))
    return x[order], y[order]


def _split(x: Array, y: Array, test_split: float) -> Splits:
    require(0 <= test_split < 1, "load_data", "test_split", test_split, "a share from 0 to under 1")
    cut = int(len(x) * (1 - test_split))
    return (x[:cut], y[:cut]), (x[cut:], y[cut:])


def mnist(path: str = "mnist.npz") -> Splits:
    """Grey 28 by 28 images of handwritten digits. `path` is the file's name in the cache."""
    x, y, x_test, y_test = _arrays("mnist.npz", path, "x_train y_train x_test y_test")
    return (x, y), (x_test, y_test)


def fashion_mnist() -> Splits:
    """Grey 28 by 28 images of ten kinds of clothing."""

    def read(name: str, header: int) -> Array:
        data = gzip.decompress(_verified(name, name, "datasets/fashion-mnist").read_bytes())
        return np.frombuffer(data, "uint8", offset=header).copy()

    def pair(part: str) -> Pair:
        return read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28), read(f"{part}-labels-idx1-ubyte.gz", 8)

    return pair("train"), pair("t10k")


def _cifar(name: str, cached_as: str, key: str, dtype: str) -> Splits:
    with tarfile.open(_verified(name, cached_as)) as tar:  # not extracted: no checksum would cover the copies
        parts = {
            part: pickle.load(tar.extractfile(member), encoding="bytes")  # type: ignore[arg-type]
            for member in tar
            if (part := Path(member.name).name).startswith(("data_batch", "train", "test"))
        }

    def pair(test: bool) -> Pair:
        chosen = [parts[part] for part in sorted(parts) if part.startswith("test") == test]
        x, y = (np.concatenate([part[field.encode()] for part in chosen]) for field in ("data", key))
        return x.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1).copy(), y.astype(dtype)[:, None]

    return pair(test=False), pair(test=True)


def cifar10() -> Splits:
    """Colour 32 by 32 photographs in ten classes. The labels are a column."""
    return _cifar("cifar-10-python.tar.gz", "cifar-10-batches-py-target_archive", "labels", "uint8")


def cifar100(label_mode: str = "fine") -> Splits:
    """Colour 32 by 32 photographs in 100 "fine" classes or 20 "coarse" ones. The labels are a column."""
    require(label_mode in ("fine", "coarse"), "load_data", "label_mode", label_mode, "'fine' or 'coarse'")
    return _cifar("cifar-100-python.tar.gz", "cifar-100-python-target_archive", f"{label_mode}_labels", "int64")


def california_housing(
    version: str = "large", path: str = "california_housing.npz", test_split: float = 0.2, seed: int = 113
) -> Splits:
    """Eight features and the median house value of each district. The "small" version has 600 districts."""
    require(version in ("large", "small"), "load_data", "version", version, "'large' or 'small'")
    x, y = (array[: 600 if version == "small" else None] for array in _arrays("california_housing.npz", path, "x y"))
    return _split(*_shuffled(x, y, np.random.RandomState(seed)), test_split)


def _texts(
    pair: Pair, limit: int | None, skip: int, maxlen: int | None, start: int | None, unknown: int | None, shift: int
) -> Pair:
    texts = [[start] * (start is not None) + [word + shift for word in text] for text in pair[0]]
    rows = [row for row, text in enumerate(texts) if not maxlen or len(text) < maxlen]
    require(rows, "load_data", "maxlen", maxlen, "a length that some text is under")
    end = limit or math.inf

    def known(text: list[Any]) -> list[int]:
        return [kept for word in text if (kept := word if skip <= word < end else unknown) is not None]

    return np.fromiter((known(texts[row]) for row in rows), object), pair[1][rows]


def imdb(
    path: str = "imdb.npz",
    num_words: int | None = None,
    skip_top: int = 0,
    maxlen: int | None = None,
    seed: int = 113,
    start_char: int | None = 1,
    oov_char: int | None = 2,
    index_from: int = 3,
) -> Splits:
    """Film reviews, labelled 1 if favourable, as `start_char` and then each word's rank plus `index_from`.

    Numbers under `skip_top`, or from `num_words` up, become `oov_char`. Texts of `maxlen` or more are dropped.
    """
    x, y, x_test, y_test = _arrays("imdb.npz", path, "x_train y_train x_test y_test")
    generator, options = np.random.RandomState(seed), (num_words, skip_top, maxlen, start_char, oov_char, index_from)
    return _texts(_shuffled(x, y, generator), *options), _texts(_shuffled(x_test, y_test, generator), *options)


def reuters(
    path: str = "reuters.npz",
    num_words: int | None = None,
    skip_top: int = 0,
    maxlen: int | None = None,
    test_split: float = 0.2,
    seed: int = 113,
    start_char: int | None = 1,
    oov_char: int | None = 2,
    index_from: int = 3,
) -> Splits:
    """News stories on 46 topics, encoded as by `imdb.load_data`."""
    x, y = _arrays("reuters.npz", path, "x y")
    options = num_words, skip_top, maxlen, start_char, oov_char, index_from
    return _split(*_texts(_shuffled(x, y, np.random.RandomState(seed)), *options), test_split)


def imdb_words(path: str = "imdb_word_index.json") -> dict[str, int]:
    """Each word's rank, from 1."""
    return dict(json.loads(_verified("imdb_word_index.json", path).read_bytes()))


def reuters_words(path: str = "reuters_word_index.json") -> dict[str, int]:
    """Each word's rank, from 1."""
    return dict(json.loads(_verified("reuters_word_index.json", path).read_bytes()))
