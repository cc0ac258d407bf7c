"""Layers that stand for a plain function."""

import inspect
from typing import Any

from lamella.core import tree
from lamella.core.errors import require
from lamella.layers.calling import shapes_of, symbolic_inputs
from lamella.layers.input_spec import InputSpec, check_inputs
from lamella.layers.layer import Layer


class Identity(Layer):
    """Returns its input, with its mask."""

    supports_masking = True

    def call(self, inputs: Any) -> Any:
        return inputs


class Lambda(Layer):
    """`function(inputs, **arguments)`. The function also gets `mask` and `training` if it names them.

    Args:
        output_shape: Without the batch axis, or a function from the input's whole shape to the output's. It is
            never needed, since tracing finds the shape; if given, it is checked.
        mask: The output's mask, or a function of `(inputs, mask)` that gives it.

    >>> Lambda(lambda x, k: x * k, arguments={"k": 3})([[1.0, 2.0]]).numpy()
    array([[3., 6.]], dtype=float32)
    """

    function: Any
    output_shape: Any = None
    mask: Any = None
    arguments: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(callable(self.function), self, "function", self.function, "a function of a tensor")
        self.arguments, self.supports_masking = self.arguments or {}, self.mask is not None

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"function": self.function}  # an activation's name would not be callable

    def _takes(self, name: str) -> bool:
        return name in inspect.signature(self.function).parameters

    def call(self, inputs: Any, mask: Any = None, training: Any = None) -> Any:
        context = {name: value for name, value in (("mask", mask), ("training", training)) if self._takes(name)}
        outputs = self.function(inputs, **(self.arguments | context))
        if (declared := self.output_shape) is not None:
            shapes, batch = (declared(shapes_of(inputs)), ()) if callable(declared) else (declared, (None,))
            specs = [InputSpec(shape=batch + x.shape) for x in tree.flatten(symbolic_inputs(shapes, self.dtype))]
            check_inputs(f"The `output_shape` of {self}", specs, tree.flatten(outputs))
        return outputs

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return self.mask(inputs, previous_mask) if callable(self.mask) else self.mask

    def _masked(self, inputs: Any, outputs: Any, mask: Any, consumed: bool) -> Any:
        return super()._masked(inputs, outputs, mask, self._takes("mask"))
