"""Drawing on images."""

from typing import Any

import numpy as np

from lamella.core.device import Array
from lamella.core.errors import ShapeError, require

PALETTE = (
    (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0), (255, 0, 255), (0, 255, 255), (255, 128, 0), (128, 0, 255),
)  # fmt: skip


def draw_masks(image: Any, masks: Any, colors: Any = None, alpha: float = 0.4) -> Array:
    """A uint8 copy of `image (H, W, 3)`, tinted in turn wherever each of `masks (N, H, W)` is above 0.

    Args:
        colors: Rows of red, green and blue from 0 to 255, which are used again if there are more masks.
        alpha: The colour's share of a tinted pixel.

    >>> draw_masks([[[100, 100, 100]]], [[[1]]]).tolist()
    [[[162, 60, 60]]]
    """
    pixels, masks, colors = np.asarray(image), np.asarray(masks), np.asarray(PALETTE if colors is None else colors)
    if pixels.shape[2:] != (3,) or (masks.shape != (0,) and masks.shape[1:] != pixels.shape[:2]):
        raise ShapeError(f"draw_masks got shapes {pixels.shape} and {masks.shape}, but expected (H, W, 3), (N, H, W).")
    require(colors.shape[1:] == (3,) and len(colors), "draw_masks", "colors.shape", colors.shape, "(at least 1, 3)")
    require(0 <= alpha <= 1, "draw_masks", "alpha", alpha, "a number from 0 to 1")
    for name, levels in ("image", pixels), ("colors", colors):
        if (wrong := levels != np.rint(levels).clip(0, 255)).any():
            raise ValueError(
                f"draw_masks got {levels[wrong][0]} in `{name}`, but expected whole numbers from 0 to 255.\n"
                "Scale and round them."
            )
    result = pixels.astype("uint8")
    for index, mask in enumerate(masks):
        inside = mask > 0
        result[inside] = np.rint((1 - alpha) * result[inside].astype(float) + alpha * colors[index % len(colors)])
    return result
