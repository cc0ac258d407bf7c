"""Making a model from a file, or filling one with a file's weights."""

import json
import os
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from graphlib import CycleError
from pathlib import Path
from typing import Any

from lamella.core.dtypes import floatx, set_floatx
from lamella.core.errors import require
from lamella.core.state import using
from lamella.layers import Masking, MultiHeadAttention
from lamella.models.model import Model
from lamella.models.saving.archive import opened
from lamella.models.saving.configs import deserialize_keras_object
from lamella.models.saving.names import custom_object_scope
from lamella.models.saving.settings import apply_settings, build_from_settings
from lamella.models.saving.weights import read_weights

_SPARE_VALUES = 1 << 26
"""How many numbers a model may hold beyond its file's, for such state as its metrics'."""


def load_model(
    filepath: str | os.PathLike[str],
    custom_objects: Mapping[str, Any] | None = None,
    compile: bool = True,
    safe_mode: bool = True,
) -> Model:
    """The model in a `.keras` file from lamella or Keras 3. No code in a file is run, whatever `safe_mode` says."""
    path = Path(filepath).expanduser()
    expected = "a `.keras` file. For one of weights, build the model and call `load_weights`"
    require(path.suffix not in (".h5", ".hdf5"), "load_model", "filepath", str(filepath), expected)
    with opened(path) as (config, weights, metadata):
        config = config if compile else config | {"compile_config": None}
        with using(allowance=[weights.seek(0, os.SEEK_END) + _SPARE_VALUES]):
            model = _model(config, custom_objects, path)
        read_weights(model, weights, path)
    if "lamella_format" not in metadata and _keras_loses_masks(model):
        warnings.warn(
            f"{path} has masks that Keras can lose at attention and recurrent layers. lamella keeps them, so "
            "predictions for padded inputs may differ from Keras's. Check them, or train on.",
            stacklevel=2,
        )
    return model


def _keras_loses_masks(model: Model) -> bool:
    parts = model._flatten_layers()
    masks = any(isinstance(x, Masking) or getattr(x, "mask_zero", False) for x in parts)
    return masks and any(isinstance(x, MultiHeadAttention) or getattr(x, "return_sequences", False) for x in parts)


def load_weights(model: Model, filepath: str | os.PathLike[str]) -> None:
    path = Path(filepath).expanduser()
    with ExitStack() as stack:
        file = stack.enter_context(opened(path))[1] if path.suffix == ".keras" else stack.enter_context(path.open("rb"))
        read_weights(model, file, path)


def model_from_json(json_string: str, custom_objects: Mapping[str, Any] | None = None) -> Model:
    """The model that `to_json` described, with new weights."""
    return _model(dict(json.loads(json_string)), custom_objects, "The JSON text")


def _model(config: Any, custom_objects: Mapping[str, Any] | None, source: object) -> Model:
    settings, usual = config.get("settings"), floatx()
    try:
        set_floatx(config.get("floatx", usual))  # for the layers that constructors make
        with custom_object_scope(custom_objects):
            model = deserialize_keras_object(config | {"build_config": None, "compile_config": None})
            if not isinstance(model, Model):
                raise ValueError(f"{source} describes a {type(model).__name__}, but expected a model.")
            own_way = type(model).build_from_config is not Model.build_from_config
            if (own_way or not settings or not build_from_settings(model, settings)) and config.get("build_config"):
                model.build_from_config(config["build_config"])
            if config.get("compile_config"):
                model.compile_from_config(config["compile_config"])
        apply_settings(model, settings or {})
    except (CycleError, LookupError, RecursionError) as error:
        raise ValueError(f"{source} has a config that is incomplete, circular or too deep: {error!r}.") from error
    finally:
        set_floatx(usual)
    return model
