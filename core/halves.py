"""16-bit floats in kernels: held as their bits, and converted by arithmetic that every processor and GPU has."""

from lamella.core.scalar import Scalar, select

_INFINITY = 0x7F800000
_REBIAS = (127 - 15) << 23
"""The difference between the exponents of one number in float32 and in float16."""


def widen(half: Scalar, dtype: str) -> Scalar:
    """The float32 that the bits of a `dtype` stand for."""
    bits = half.cast("uint32")
    if dtype == "bfloat16":
        return (bits << 16).bits_as("float32")
    size = bits & 0x7FFF
    subnormal = (size.cast("int32").cast("float32") * 2.0**-24).bits_as("uint32")
    normal = (size << 13) + select(size < 0x7C00, size.like(_REBIAS), 2 * _REBIAS)
    return (select(size < 0x0400, subnormal, normal) | ((bits ^ size) << 16)).bits_as("float32")


def narrow(x: Scalar, dtype: str) -> Scalar:
    """The bits of the `dtype` nearest to a float32."""
    bits = x.bits_as("uint32")
    size = bits & 0x7FFFFFFF
    if dtype == "bfloat16":
        return select(size > _INFINITY, 0x7FC0, _without_last(16, bits)).cast("uint16")
    subnormal = (abs(x) + 0.5).bits_as("uint32") - 0x3F000000  # from 0.5 on, float32 has their spacing of 2**-24
    half = select(size < _REBIAS + (1 << 23), subnormal, _without_last(13, size - _REBIAS))
    half = select(size > _INFINITY, 0x7E00, select(half > 0x7C00, 0x7C00, half))
    return (half | ((bits ^ size) >> 16)).cast("uint16")


def _without_last(count: int, bits: Scalar) -> Scalar:
    """Rounds to the nearest, and a tie to the even one."""
    return (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) >> count
