"""Data sets from a folder that has a subfolder of images or texts for each class."""

import os
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from lamella.core.device import Array
from lamella.core.errors import DamagedFileError, require, require_count, unknown
from lamella.core.ops.convolution import as_data_format
from lamella.core.ops.image import check_resizing, resize
from lamella.core.random import new_seed
from lamella.models.datasets.dataset import Dataset
from lamella.models.datasets.images import MODES, decode, img_to_array

IMAGES = ".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"


def _composed(name: str) -> str:
    """macOS spells an accented letter as two characters, which sort and compare differently."""
    return unicodedata.normalize("NFC", name)


def _visible(names: Sequence[str]) -> list[str]:
    return sorted((name for name in names if not name.startswith(".") and name != "__MACOSX"), key=_composed)


def _raise(error: OSError) -> None:
    raise error


def _files(folder: Path, endings: tuple[str, ...], follow_links: bool) -> list[str]:
    found = {}
    for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=follow_links):
        folders[:] = _visible(folders)
        found[parent] = [os.path.join(parent, name) for name in _visible(names) if name.lower().endswith(endings)]
    return [path for parent in sorted(found, key=_composed) for path in found[parent]]


@dataclass
class _Folder:
    """The arguments that images and texts share."""

    who: str
    directory: str | os.PathLike[str]
    labels: Any
    label_mode: str | None
    class_names: Sequence[str] | None
    batch_size: int | None
    shuffle: bool
    seed: int | None
    validation_split: float | None
    subset: str | None
    follow_links: bool
    verbose: bool

    def __post_init__(self) -> None:
        self.inferred, split = isinstance(self.labels, str), self.validation_split
        self.check("labels", not self.inferred or self.labels == "inferred", "'inferred', None or a list of integers")
        self.check("class_names", self.inferred or self.class_names is None, "None, unless labels='inferred'")
        modes = "int", "categorical", "binary", None
        self.check("label_mode", self.label_mode in modes, f"one of {modes}")
        valid = 0 < split < 1 if split else not self.subset
        self.check("validation_split", valid, "a share from 0 to 1, with `subset`")
        if split:
            self.check("subset", self.subset in ("training", "validation", "both"), "training, validation or both")
            self.check("seed", self.seed is not None or not self.shuffle, "a number, so that subsets do not overlap")
        require_count(self.who, "batch_size", 1 if self.batch_size is None else self.batch_size)

    def check(self, name: str, holds: object, expected: str) -> None:
        require(holds, self.who, name, getattr(self, name), expected)

    def index(self, endings: tuple[str, ...]) -> tuple[list[str], Any, list[str] | None]:
        """The files, the number of each one's class, and the classes' names."""
        root = Path(self.directory).expanduser()
        if self.labels is None or self.label_mode is None:
            return _files(root, endings, self.follow_links), None, None
        if not self.inferred:
            paths, labels = _files(root, endings, self.follow_links), np.asarray(self.labels)
            require(len(labels) == len(paths), self.who, "len(labels)", len(labels), f"{len(paths)}, one for each file")
            labels = labels.astype("int32") if labels.dtype.kind == "i" else labels
            return paths, labels, list(map(str, np.unique(labels)))
        folders = {_composed(name): root / name for name in _visible(os.listdir(root)) if (root / name).is_dir()}
        names = list(folders if self.class_names is None else map(_composed, self.class_names))
        self.check("class_names", len(set(names)) == len(names), "each name once")
        for name in set(names) - folders.keys():
            raise ValueError(f"{self.who}: {unknown('class folder', name, folders)}")
        groups = [_files(folders[name], endings, self.follow_links) for name in names]
        labels = np.repeat(np.arange(len(names), dtype="int32"), np.array(list(map(len, groups)), int))
        return [path for group in groups for path in group], labels, names

    def datasets(self, endings: tuple[str, ...], load: Callable[[list[str]], Array]) -> Any:
        paths, labels, names = self.index(endings)
        if not paths:
            raise ValueError(
                f"{self.who} found no file in {self.directory}, but expected names ending in {', '.join(endings)}.\n"
                "Put each class's files in a subfolder, or pass labels=None."
            )
        if names and self.label_mode != "int":
            count = 2 if self.label_mode == "binary" else len(names)
            fits = len(names) == count and set(labels.tolist()) <= set(range(count))
            self.check("label_mode", fits, f"one that suits the classes {names}, which must be numbered from 0")
            column = labels[:, None]
            labels = (column if self.label_mode == "binary" else column == np.arange(count)).astype("float32")
        if self.verbose:
            print(f"Found {len(paths)} files" + (f" in {len(names)} classes." if names else "."))
        seed = new_seed() if self.seed is None else self.seed
        # The older generator, so that a seed holds out the same files as in Keras.
        order = np.random.RandomState(seed).permutation(len(paths)) if self.shuffle else np.arange(len(paths))
        training, validation = np.split(order, [len(paths) - int((self.validation_split or 0) * len(paths))])

        def dataset(chosen: Array, shuffle: bool) -> Dataset:
            def read(rows: Array) -> Any:
                x = load([paths[index] for index in chosen[rows]])
                return x if labels is None else (x, labels[chosen[rows]])

            self.check("validation_split", len(chosen), f"a share that holds out some of the {len(paths)} files")
            result = Dataset.indexed(read, len(chosen), self.batch_size, seed if shuffle else None)
            result.class_names, result.file_paths = names, [paths[index] for index in chosen]
            return result

        if self.subset == "both":
            return [dataset(training, self.shuffle), dataset(validation, False)]
        return dataset(validation if self.subset == "validation" else training, self.shuffle)


def image_dataset_from_directory(
    directory: str | os.PathLike[str],
    labels: Any = "inferred",
    label_mode: str | None = "int",
    class_names: Sequence[str] | None = None,
    color_mode: str = "rgb",
    batch_size: int | None = 32,
    image_size: Any = (256, 256),
    shuffle: bool = True,
    seed: int | None = None,
    validation_split: float | None = None,
    subset: str | None = None,
    interpolation: str = "bilinear",
    follow_links: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    data_format: str | None = None,
    *,
    verbose: bool = True,
) -> Any:
    """A `Dataset` of `(images, labels)` with pixels from 0 to 255, or two of them for `subset="both"`.

    Args:
        labels: "inferred" from the subfolders, None, or a list in the order of the files' paths.
        label_mode: "int", "categorical" for one-hot rows, "binary" for a column, or None for no labels.
        class_names: The subfolders to read, in the order of their numbers. By default all, sorted.
    """
    who = "image_dataset_from_directory"
    size = (image_size, image_size) if isinstance(image_size, Integral) else tuple(image_size)
    require(len(size) == 2 and min(size) > 0, who, "image_size", image_size, "(height, width)")
    require(color_mode in MODES, who, "color_mode", color_mode, f"one of {', '.join(MODES)}")
    data_format, interpolation = as_data_format(who, data_format), interpolation.lower()
    check_resizing(who, interpolation, crop_to_aspect_ratio, pad_to_aspect_ratio, "constant")

    def load(path: str) -> Array:
        x = img_to_array(decode(path, color_mode))
        # `resize` pads before it scales, which blurs the border; Keras's loader pads afterwards.
        inner = np.array(x.shape[:2]) / max(np.divide(x.shape[:2], size)) if pad_to_aspect_ratio else np.array(size)
        shape = [max(int(side + 1e-6), 1) for side in inner]
        x = resize(x, shape, interpolation, crop_to_aspect_ratio=crop_to_aspect_ratio).numpy()
        before = np.maximum((size - inner) // 2, 0).astype(int)
        return img_to_array(np.pad(x, [*zip(before, size - before - shape, strict=True), (0, 0)]), data_format)

    shared = labels, label_mode, class_names, batch_size, shuffle, seed, validation_split, subset, follow_links, verbose
    return _Folder(who, directory, *shared).datasets(IMAGES, lambda paths: np.stack(list(map(load, paths))))


def text_dataset_from_directory(
    directory: str | os.PathLike[str],
    labels: Any = "inferred",
    label_mode: str | None = "int",
    class_names: Sequence[str] | None = None,
    batch_size: int | None = 32,
    max_length: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    validation_split: float | None = None,
    subset: str | None = None,
    follow_links: bool = False,
    *,
    verbose: bool = True,
) -> Any:
    """As `image_dataset_from_directory`, for `.txt` files in UTF-8, cut to `max_length` characters."""
    who = "text_dataset_from_directory"
    require_count(who, "max_length", max_length or 0, 0)

    def load(path: str) -> str:
        try:
            if "\0" not in (text := Path(path).read_text("utf-8-sig")):  # UTF-16 can pass for UTF-8 with zeros
                return text[:max_length]
        except UnicodeDecodeError:
            pass
        raise DamagedFileError(f"{who} got {path}, which is not text in UTF-8.\nSave it as UTF-8, or remove it.")

    shared = labels, label_mode, class_names, batch_size, shuffle, seed, validation_split, subset, follow_links, verbose
    return _Folder(who, directory, *shared).datasets((".txt",), lambda paths: np.array(list(map(load, paths)), object))
