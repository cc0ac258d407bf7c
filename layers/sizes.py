"""Checks of the sizes that a layer is made with, and of the features that it is given."""

from typing import Any

from lamella.core.dims import same, static
from lamella.core.errors import ShapeError, require
from lamella.core.tensor import Tensor


def require_sizes(layer: object, *fields: str, optional: bool = False) -> None:
    """Refuses a field that is not a positive integer or, if `optional`, None."""
    for field in fields:
        size = getattr(layer, field)
        valid = (optional and size is None) or (hasattr(size, "__index__") and size > 0)
        require(valid, layer, field, size, "a positive integer" + " or None" * optional)


def features_of(who: object, shape: Any, what: str = "an input", axes: tuple[str, ...] = ("batch",)) -> int:
    """For `build`: the last size of a shape that must be `(*axes, features)`."""
    if not isinstance(shape, tuple | list) or len(shape) != len(axes) + 1 or not hasattr(shape[-1], "__index__"):
        whole = "sequences" if what == "steps" else "data"
        raise ShapeError(
            f"{who} got {what} of shape {shape}, but expected ({', '.join(axes)}, features) with a known number of "
            f"features.\nReshape the {whole} so that the features are one axis, and give its size in `Input`."
        )
    return int(shape[-1])


def check_features(
    who: object, x: Tensor, features: int, what: str = "an input", axes: tuple[str, ...] = ("batch",)
) -> None:
    """For `call`: that `x` is still `(*axes, features)`."""
    if x.ndim != len(axes) + 1 or not same(x.shape[-1], features):
        raise ShapeError(
            f"{who} got {what} of shape {static(x.shape)}, but expected ({', '.join(axes)}, {features}), the shape it "
            f"was built for.\nPass {features} features, or create a second layer for this input."
        )
