"""Plain data and arrays that travel in a model's files, where Keras passes over them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from lamella.models.model import Model

GROUP, _ARRAY = "lamella_notes", "lamella array"


@contextmanager
def noting(model: Model, notes: Any) -> Iterator[None]:
    """Files that the model saves within the block hold the notes: what JSON can hold, and arrays of numbers."""
    vars(model)["_notes_to_save"] = notes
    try:
        yield
    finally:
        del vars(model)["_notes_to_save"]


def take_notes(model: Model) -> Any:
    """The notes in the file that the model last loaded, or None. They are given once, with lists for tuples."""
    return vars(model).pop("_loaded_notes", None)


def write_notes(model: Model, root: Any) -> None:
    if (notes := vars(model).get("_notes_to_save")) is None:
        return
    group = root.create_group(GROUP)

    def set_aside(value: Any) -> Any:
        group[name := str(len(group))] = np.asarray(value)
        return {_ARRAY: name}

    group["text"] = np.frombuffer(json.dumps(notes, default=set_aside).encode(), "uint8")


def decoded(arrays: dict[str, Any]) -> Any:
    return json.loads(arrays["text"].tobytes(), object_hook=lambda x: arrays[x[_ARRAY]][()] if _ARRAY in x else x)
