"""Random numbers as a function of a seed, a counter and each element's position.

So eager and compiled code, any device and any number of threads all draw the same values.
"""

import math
import random as python_random
from typing import Any, TypeAlias

import numpy as np

from lamella.core import ops
from lamella.core import primitives as p
from lamella.core.compiler.hot import forget_calls
from lamella.core.convert import TensorLike, as_tensor, floating
from lamella.core.dims import Shape, product
from lamella.core.dtypes import HALVES, is_float, standardize_dtype
from lamella.core.errors import DTypeError, NonFiniteError, require
from lamella.core.graph.symbolic import deferrable
from lamella.core.precision import full_precision
from lamella.core.sparse import SparseTensor
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable


def new_seed() -> int:
    """A seed from Python's generator, so that `set_random_seed` and `random.seed` fix it."""
    return python_random.getrandbits(31)


class SeedGenerator:
    """A seed whose counter advances with each draw, inside compiled code too."""

    def __init__(self, seed: int | None = None, name: str | None = None) -> None:
        first = _state(new_seed() if seed is None else seed)
        self.state = Variable(first, trainable=False, name=name or "seed_generator_state")

    def next(self) -> Tensor:
        state = self.state.value
        self.state.assign(state + np.array([0, 1], "uint32"))
        return state


def _state(seed: int) -> Any:
    require(isinstance(seed, int | np.integer), "A random draw", "seed", seed, "an integer or a SeedGenerator")
    return np.array([int(seed) % 2**32, (int(seed) >> 32) % 2**32], "uint32")


Seed: TypeAlias = int | SeedGenerator | None
_global = SeedGenerator(python_random.SystemRandom().getrandbits(31))


def set_random_seed(seed: int) -> None:
    """Seeds lamella, Python's `random` and NumPy's global generator."""
    require(isinstance(seed, int | np.integer), "set_random_seed", "seed", seed, "an integer")
    python_random.seed(int(seed))
    np.random.seed(seed % 2**32)
    _global.state.assign(_state(new_seed()))
    forget_calls()


def _words(shape: Shape, seed: Seed, count: int, at: SparseTensor | None = None) -> list[Tensor]:
    """`count` independent tensors of 32 random bits. A row's values do not depend on the number of rows."""
    seed = _global if seed is None else seed
    key = seed.next() if isinstance(seed, SeedGenerator) else as_tensor(_state(seed))
    if at is not None:  # only those at its entries
        row, place = (p.cast(x, "uint32") for x in (at.indices[:, 0], at.places(range(1, at.ndim))))
        return [p.THREEFRY(key[0], key[1], row * count + word, place) for word in range(count)]
    rows, *rest = shape or (1,)
    row = ops.reshape(p.Iota(rows, "uint32")(), (rows, *[1] * len(rest)))
    place = ops.reshape(p.Iota(product(rest), "uint32")(), rest)
    return [ops.reshape(p.THREEFRY(key[0], key[1], row * count + word, place), shape) for word in range(count)]


def _unit(shape: Any, dtype: Any, seed: Seed, count: int = 1, at: SparseTensor | None = None) -> list[Tensor]:
    """`count` tensors uniform on [0, 1), with every bit of the type's precision random."""
    dtype = standardize_dtype(dtype)
    if not is_float(dtype):
        raise DTypeError(f"A random draw got dtype {dtype}, but expected a float type.\nUse `randint` for integers.")

    def top(word: Tensor, bits: int) -> Any:
        return ops.cast(ops.cast(word // 2 ** (32 - bits), "int32"), dtype) * 2.0**-bits

    if bits := {"float32": 24, "float16": 11, "bfloat16": 8}.get(dtype):
        return [top(word, bits) for word in _words(ops.as_shape(shape), seed, count, at)]
    words = _words(ops.as_shape(shape), seed, 2 * count, at)
    return [top(high, 26) + top(low, 27) * 2.0**-26 for high, low in zip(words[::2], words[1::2], strict=True)]


def uniform(
    shape: Any, minval: TensorLike = 0.0, maxval: TensorLike = 1.0, dtype: Any = None, seed: Seed = None
) -> Tensor:
    """Uniform from `minval` to `maxval`. An integer seed gives the same values on every call."""
    return ops.add(minval, _unit(shape, dtype, seed)[0] * (maxval - minval))


def normal(
    shape: Any, mean: TensorLike = 0.0, stddev: TensorLike = 1.0, dtype: Any = None, seed: Seed = None
) -> Tensor:
    """Normally distributed, by the Box-Muller transform."""
    if standardize_dtype(dtype) in HALVES:
        return ops.cast(normal(shape, mean, stddev, "float32", seed), dtype)
    radius, turn = _unit(shape, dtype, seed, 2)
    angle = (turn - 0.5) * math.pi
    sine: Any = 1.0  # on this range its series is quicker than `sin`, and compiles in float64 too
    for order in range(13 if angle.dtype == "float32" else 21, 1, -2):
        sine = 1 - sine * angle * angle * (1 / (order * (order - 1)))
    return ops.add(mean, stddev * ops.sqrt(-2 * ops.log(1 - radius)) * angle * sine)


def truncated_normal(
    shape: Any, mean: TensorLike = 0.0, stddev: TensorLike = 1.0, dtype: Any = None, seed: Seed = None
) -> Tensor:
    """Normally distributed, within two deviations of the mean."""
    if standardize_dtype(dtype) in HALVES:
        return ops.cast(truncated_normal(shape, mean, stddev, "float32", seed), dtype)
    target, slope = (2 * _unit(shape, dtype, seed)[0] - 1) * math.erf(math.sqrt(2)), 2 / math.sqrt(math.pi)
    z = target / slope
    for _ in range(3 if z.dtype == "float32" else 4):  # Halley's method inverts erf, so no draw is rejected
        step = (ops.erf(z) - target) * ops.exp(z * z) / slope
        z -= step / (1 + z * step)
    return ops.add(mean, stddev * ops.clip(z * math.sqrt(2), -2, 2))


@deferrable
def categorical(logits: TensorLike, num_samples: Any, dtype: Any = "int32", seed: Seed = None) -> Tensor:
    """For each row of `logits`, `num_samples` classes drawn with the chances `softmax(logits)`."""
    (scores,) = floating(full_precision(logits))
    require(scores.ndim > 1, "categorical", "logits.shape", scores.shape, "(rows, classes)")
    best = ops.max(scores, -1, keepdims=True)
    p.check(
        ops.isfinite(best),
        best,
        lambda x: NonFiniteError(f"categorical got a row whose greatest logit is {x}, but expected a finite one."),
    )
    unit = _unit((*scores.shape[:-1], num_samples, scores.shape[-1]), scores.dtype, seed)[0]
    gumbel = -ops.log(-ops.log(ops.maximum(unit, 1e-30)))
    return ops.cast(ops.argmax((scores - best)[..., None, :] + gumbel, -1), dtype)


@deferrable
def shuffle(x: TensorLike, axis: int = 0, seed: Seed = None) -> Tensor:
    """The slices of `x` along `axis`, in a random order."""
    x = as_tensor(x)
    axis = ops.as_axis(axis, x.ndim)
    return x if x.shape[axis] == 0 else ops.gather(x, ops.argsort(_unit(x.shape[axis], "float64", seed)[0]), axis)


def randint(shape: Any, minval: TensorLike, maxval: TensorLike, dtype: Any = "int32", seed: Seed = None) -> Tensor:
    """Integers from `minval` up to, and not including, `maxval`."""
    span = ops.cast(maxval, "int64") - ops.cast(minval, "int64")
    p.check(span > 0, span, lambda size: ValueError(f"randint got maxval - minval = {size}, but expected at least 1."))
    return ops.cast(ops.cast(_unit(shape, "float64", seed)[0] * span, "int64") + minval, dtype)


@deferrable
def dropout(inputs: TensorLike, rate: TensorLike, noise_shape: Any = None, seed: Seed = None) -> Tensor:
    """Zeroes each element with probability `rate`, and scales the rest to keep the mean.

    `noise_shape` shares a draw along its axes of size 1; None in it stands for the input's size.
    """
    x = as_tensor(inputs)
    if isinstance(rate, int | float):
        require(0 <= rate <= 1, "dropout", "rate", rate, "a number from 0 to 1")
    wanted = x.shape if noise_shape is None else tuple(noise_shape)
    shape = tuple(x.shape[axis - len(wanted)] if size is None else size for axis, size in enumerate(wanted))
    scale = ops.divide_no_nan(ops.cast(1, x.dtype), 1 - rate)
    if isinstance(x, SparseTensor) and noise_shape is None and not scale.ndim:
        return x.with_values(ops.where(_unit(shape, "float32", seed, at=x)[0] >= rate, x.values * scale, 0))
    return ops.where(ops.broadcast_to(_unit(shape, "float32", seed)[0] >= rate, x.shape), x * scale, 0)
