"""The groups and data sets of an HDF5 file, kept closed until they are read: each open one takes some 15 KiB."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import h5py
import numpy as np


class Handle:
    """Stands for an `h5py.Group` or an `h5py.Dataset`."""

    def __init__(self, opener: Callable[[bytes], Any], name: bytes) -> None:
        self._open = partial(opener, name)
        if isinstance(self.id, h5py.h5d.DatasetID):
            self.shape, self.dtype = self.id.shape, self.id.dtype

    @property
    def id(self) -> Any:
        return self._open()

    def _whole(self) -> Any:
        return h5py.Dataset(self.id, readonly=True) if "dtype" in vars(self) else h5py.Group(self.id)

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "dtype") or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._whole(), name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self._whole(), dtype)


def opener_for(root: Any) -> Callable[[bytes], Any]:
    """Opens the object at a path. Only the last few stay open."""
    return lru_cache(16)(partial(h5py.h5o.open, root.id))


def bound_cache(root: Any) -> None:
    """HDF5 would keep up to 32 MiB of the file's structure, which takes many times that in memory."""
    config = root.id.get_mdc_config()
    config.set_initial_size, config.initial_size = True, 1 << 17
    config.min_size = config.max_size = config.initial_size
    root.id.set_mdc_config(config)
