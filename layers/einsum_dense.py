"""A fully connected layer over any axes."""

import math
import re
import string
from typing import Any

from lamella.core import ops
from lamella.core.errors import ShapeError, require
from lamella.core.tensor import Tensor
from lamella.layers import initializers
from lamella.layers.activations import ActivationLike
from lamella.layers.constraints import ConstraintLike
from lamella.layers.initializers import InitializerLike
from lamella.layers.input_spec import InputSpec
from lamella.layers.layer import Layer
from lamella.layers.regularizers import RegularizerLike

_FORMS = re.compile(r"X,X->X|\.{3}X,X->\.{3}X|X\.{3},X->X\.{3}".replace("X", "[a-zA-Z]+"))


class EinsumDense(Layer):
    """`activation(einsum(equation, x, kernel) + bias)`.

    Args:
        equation: Like "ab,bc->ac", "...b,bc->...c" or "ab...,bc->ac...".
        output_shape: Without the batch axis and those under "...". None is a size that the input sets.
        bias_axes: The letters of the output's axes that the bias spans. With None there is no bias.

    >>> EinsumDense("abc,cde->abde", (None, 4, 8), bias_axes="de")(ops.ones((2, 5, 3))).shape
    (2, 5, 4, 8)
    """

    equation: str
    output_shape: Any
    activation: ActivationLike = None
    bias_axes: str | None = None
    kernel_initializer: InitializerLike = "glorot_uniform"
    bias_initializer: InitializerLike = "zeros"
    kernel_regularizer: RegularizerLike = None
    bias_regularizer: RegularizerLike = None
    kernel_constraint: ConstraintLike = None
    bias_constraint: ConstraintLike = None

    def __post_init__(self) -> None:
        super().__post_init__()
        forms = "one like 'ab,bc->ac', '...b,bc->...c' or 'ab...,bc->ac...'"
        require(_FORMS.fullmatch(str(self.equation)), self, "equation", self.equation, forms)
        left, kernel, right = map(set, re.split(",|->", self.equation))
        valid = kernel <= left | right and right <= left | kernel
        require(valid, self, "equation", self.equation, "each letter of the kernel and the output to appear twice")
        require(set(self.bias_axes or "") <= right - {"."}, self, "bias_axes", self.bias_axes, "letters of the output")
        given = self.output_shape
        self.output_shape = tuple(given) if isinstance(given, list | tuple) else (given,)
        valid = all(n is None or (hasattr(n, "__index__") and n > 0) for n in self.output_shape)
        require(valid, self, "output_shape", given, "positive integers or None")

    def build(self, input_shape: Any) -> None:
        spare = "".join(letter for letter in string.ascii_letters if letter not in self.equation)
        elided = spare[: max(len(input_shape) - self.equation.replace(".", "").index(","), 0)]
        left, kernel, right = re.split(",|->", self.equation.replace("...", elided))
        sizes = dict(zip(left, input_shape, strict=False))
        named = [letter for letter in right[1:] if letter not in elided]
        declared = {letter: n for letter, n in zip(named, self.output_shape, strict=False) if n is not None}
        if (
            (len(left), len(named)) != (len(input_shape), len(self.output_shape))
            or any(sizes.get(letter) not in (None, n) for letter, n in declared.items())
            or any((sizes | declared).get(letter) is None for letter in kernel + (self.bias_axes or ""))
        ):
            raise ShapeError(
                f"{self} got an input of shape {input_shape} and output_shape={self.output_shape}, but expected them "
                f"to fit {self.equation!r}.\nGive each letter one size, and a known one to those of the weights."
            )
        sizes |= declared
        self.input_spec = InputSpec(ndim=len(left), axes={i: sizes[a] for i, a in enumerate(left) if a in kernel})
        fans = tuple(math.prod(sizes[a] for a in kernel if (a in right) == out) for out in (False, True))

        def by_fans(shape: Any, dtype: Any) -> Tensor:  # its axes are not a convolution's window and channels
            return ops.reshape(self.kernel_initializer(fans, dtype=dtype), shape)

        start = by_fans if isinstance(self.kernel_initializer, initializers._Scaled) else self.kernel_initializer
        self.kernel = self._add_named("kernel", [sizes[letter] for letter in kernel], initializer=start)
        self.bias = None
        if spanned := self.bias_axes:
            trailing = right[min(map(right.index, spanned)) :]
            self.bias = self._add_named("bias", [sizes[letter] if letter in spanned else 1 for letter in trailing])

    def call(self, inputs: Tensor) -> Any:
        y = ops.einsum(self.equation, inputs, self.kernel)
        return self.activation(y if self.bias is None else y + self.bias)
