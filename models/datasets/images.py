"""Images as arrays: reading and writing them through pillow."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from lamella.core.device import Array
from lamella.core.dtypes import floatx
from lamella.core.errors import DamagedFileError, NonFiniteError, ShapeError, require
from lamella.core.extras import optional
from lamella.core.ops.convolution import as_data_format

MODES = {"grayscale": "L", "rgb": "RGB", "rgba": "RGBA"}
FILTERS = "nearest", "bilinear", "bicubic", "hamming", "box", "lanczos"


def decode(path: Any, color_mode: str, keep_depth: bool = False) -> Any:
    """The image upright, as a viewer shows it, with 8 bits for each channel unless it is grey and `keep_depth`."""
    pillow = optional("PIL.Image", "images")
    try:
        with pillow.open(path) as stored:
            image = optional("PIL.ImageOps", "images").exif_transpose(stored)
    except (OSError, SyntaxError) as error:
        if getattr(error, "errno", None):
            raise
        raise DamagedFileError(
            f"Cannot read {path} as an image: {error}.\nRemove the file, or save it as PNG."
        ) from error
    if image.mode.startswith("I"):
        if keep_depth and color_mode == "grayscale":
            return image
        if image.mode != "I":  # `convert` would clip 16 bits, not scale them
            image = pillow.fromarray((np.asarray(image) >> 8).astype("uint8"))
    return (image.convert("RGBA") if image.mode == "P" else image).convert(MODES[color_mode])


def central_box(size: tuple[int, int], target: tuple[int, int]) -> tuple[int, int, int, int]:
    """The largest central part of an image that has the target's proportions. Sizes are (width, height)."""
    width = max(min(size[0], size[1] * target[0] // target[1]), 1)
    height = max(min(size[1], size[0] * target[1] // target[0]), 1)
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    return left, top, left + width, top + height


def load_img(
    path: Any,
    color_mode: str = "rgb",
    target_size: tuple[int, ...] | None = None,
    interpolation: str = "nearest",
    keep_aspect_ratio: bool = False,
) -> Any:
    """A pillow image from a path or an open file.

    Args:
        color_mode: "rgb", "rgba", or "grayscale", which keeps all the bits of a 16-bit file.
        target_size: (height, width).
        keep_aspect_ratio: Crop to the target's proportions before resizing.
    """
    require(color_mode in MODES, "load_img", "color_mode", color_mode, f"one of {', '.join(MODES)}")
    require(interpolation in FILTERS, "load_img", "interpolation", interpolation, f"one of {', '.join(FILTERS)}")
    image = decode(path, color_mode, keep_depth=True)
    if target_size is None:
        return image
    size, method = (target_size[1], target_size[0]), optional("PIL.Image", "images").Resampling[interpolation.upper()]
    return image.resize(size, method, central_box(image.size, size) if keep_aspect_ratio else None)


def _channel_axis(who: str, data_format: str | None) -> int:
    return 0 if as_data_format(who, data_format) == "channels_first" else -1


def img_to_array(img: Any, data_format: str | None = None, dtype: Any = None) -> Array:
    """An array with three axes, for a grey image too."""
    x = np.asarray(img, dtype or floatx())
    if x.ndim not in (2, 3):
        raise ShapeError(f"img_to_array got shape {x.shape}, but expected one image.")
    return np.moveaxis(np.atleast_3d(x), -1, _channel_axis("img_to_array", data_format))


def array_to_img(x: Any, data_format: str | None = None, scale: bool = True, dtype: Any = None) -> Any:
    """A pillow image. With `scale`, the least value becomes 0 and the greatest 255."""
    x, axis = np.asarray(x, dtype or floatx()), _channel_axis("array_to_img", data_format)
    if x.ndim != 3 or x.shape[axis] not in (1, 3, 4):
        raise ShapeError(f"array_to_img got shape {x.shape}, but expected three axes, with 1, 3 or 4 channels.")
    if not np.isfinite(x).all():
        raise NonFiniteError("array_to_img got a NaN or an infinity, but expected finite numbers.")
    x = np.moveaxis(x, axis, -1)
    if scale:
        x = (x - x.min()) / (np.ptp(x) or 1) * 255
    deep = x.shape[-1] == 1 and x.max() > 255
    pixels = x.astype("int32") if deep else x.clip(0, 255).astype("uint8")
    return optional("PIL.Image", "images").fromarray(pixels[..., 0] if x.shape[-1] == 1 else pixels)


def save_img(
    path: Any, x: Any, data_format: str | None = None, file_format: str | None = None, scale: bool = True, **kwargs: Any
) -> None:
    """Writes `array_to_img(x)`. JPEG has no alpha channel. Other arguments go to pillow's `save`."""
    image = array_to_img(x, data_format, scale)
    ending = Path(path).suffix[1:] if isinstance(path, str | os.PathLike) else ""
    if (file_format or ending).lower() in ("jpg", "jpeg"):
        image, file_format = image.convert("RGB") if image.mode == "RGBA" else image, "jpeg"
    image.save(path, file_format, **kwargs)
