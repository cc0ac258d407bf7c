"""Functions for which CuPy's own would not give NumPy's result."""

from lamella.core.device import Array, ArrayModule


def _remainder(xp: ArrayModule, a: Array, b: Array) -> tuple[Array, Array]:
    """C's remainder, which is exact, and where its quotient was rounded up. CuPy starts from the inexact `a / b`."""
    rest = xp.fmod(a, b)
    return rest, (rest != 0) & ((rest < 0) != (b < 0))


def floor_divide(xp: ArrayModule, a: Array, b: Array) -> Array:
    if a.dtype.kind != "f":
        return xp.floor_divide(a, b)
    rest, rounded_up = _remainder(xp, a, b)
    nearly = (a - rest) / b - rounded_up
    whole, ratio = xp.floor(nearly), a / b
    return xp.where(b == 0, ratio, xp.copysign(whole + (nearly - whole > 0.5), ratio))


def mod(xp: ArrayModule, a: Array, b: Array) -> Array:
    if a.dtype.kind != "f":
        return xp.mod(a, b)
    rest, rounded_up = _remainder(xp, a, b)
    return xp.copysign(xp.where(rounded_up, rest + b, rest), b)


def power(xp: ArrayModule, base: Array, exponent: Array) -> Array:
    if exponent.dtype.kind == "i" and (exponent < 0).any():  # CuPy would drop the fraction
        raise ValueError("power got a negative exponent for integers, but expected 0 or more.\nCast them to floats.")
    return xp.power(base, exponent)
