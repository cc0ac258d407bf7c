"""Making complex tensors, and taking them apart."""

from lamella.core.convert import TensorLike, as_tensor, floating
from lamella.core.dims import same, static
from lamella.core.dtypes import COMPLEX
from lamella.core.errors import ShapeError
from lamella.core.graph.symbolic import deferrable
from lamella.core.ops.shapes import stack
from lamella.core.primitives.complex import JOIN, complex_parts
from lamella.core.tensor import Tensor

__all__ = ["conj", "conjugate", "imag", "real", "view_as_complex", "view_as_real"]


@deferrable
def real(x: TensorLike) -> Tensor:
    """The real part."""
    return complex_parts(as_tensor(x))[0]


@deferrable
def imag(x: TensorLike) -> Tensor:
    """The imaginary part, which is 0 for a real tensor."""
    return complex_parts(as_tensor(x))[1]


@deferrable
def conjugate(x: TensorLike) -> Tensor:
    """`x` with the sign of its imaginary part changed."""
    z = as_tensor(x)
    return JOIN(real(z), -imag(z)) if z.dtype in COMPLEX else z


conj = conjugate


@deferrable
def view_as_complex(x: TensorLike) -> Tensor:
    """Real pairs `(..., 2)` as complex numbers `(...)`. float64 gives complex128.

    >>> view_as_complex([[1.0, 2.0]]).numpy()
    array([1.+2.j], dtype=complex64)
    """
    (pairs,) = floating(x)
    if not (pairs.ndim and same(pairs.shape[-1], 2)):
        raise ShapeError(
            f"view_as_complex got shape {static(pairs.shape)}, but expected (..., 2).\n"
            "Stack the real and the imaginary part along the last axis."
        )
    return JOIN(pairs[..., 0], pairs[..., 1])


@deferrable
def view_as_real(x: TensorLike) -> Tensor:
    """Complex numbers `(...)` as real pairs `(..., 2)`."""
    return stack(complex_parts(as_tensor(x)), -1)
