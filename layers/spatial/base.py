"""What the layers with spatial axes share: a rank, a data format, and checks of their arguments and inputs."""

from typing import Any, ClassVar

from lamella.core import ops
from lamella.core.dims import static
from lamella.core.errors import ShapeError, require
from lamella.core.tensor import Tensor
from lamella.layers.layer import Layer


class Spatial(Layer):
    """A layer on `(batch, *space, channels)` or, with "channels_first", on `(batch, channels, *space)`."""

    rank: ClassVar[int]
    """The number of spatial axes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.data_format: Any = ops.as_data_format(self, self.data_format)

    def _per_axis(self, *fields: str) -> None:
        """Makes each field a tuple of one positive integer for each spatial axis."""
        for field in fields:
            setattr(self, field, ops.per_axis(self, field, getattr(self, field), self.rank))

    def _check_rank(self, shape: Any) -> None:
        if not isinstance(shape, tuple | list) or len(shape) != self.rank + 2:
            space = ["steps", "height, width", "depth, height, width"][self.rank - 1]
            axes = f"{space}, channels" if self.data_format == "channels_last" else f"channels, {space}"
            raise ShapeError(
                f"{self} got an input of shape {shape}, but expected one tensor of (batch, {axes}).\n"
                "Add the missing axis, as in `x[..., None]` for one channel, or use the layer for this rank."
            )

    def _channels_last(self, inputs: Tensor) -> Tensor:
        self._check_rank(static(inputs.shape) if isinstance(inputs, Tensor) else type(inputs).__name__)
        return ops.to_channels_last(inputs, self.data_format)

    def _in_format(self, outputs: Tensor) -> Tensor:
        return ops.from_channels_last(outputs, self.data_format)


class Sliding(Spatial):
    """A layer that moves a window over space, with "valid" or "same" `padding`."""

    _paddings: ClassVar[tuple[str, ...]] = "valid", "same"

    def __post_init__(self) -> None:
        super().__post_init__()
        given: Any = self.padding
        self.padding: str = str(given).lower()
        require(self.padding in self._paddings, self, "padding", given, f"one of {self._paddings}")
