"""How weights start. An initializer's seed is fixed when it is made, so each call gives the same values."""

import math
from dataclasses import KW_ONLY
from typing import Any, ClassVar, TypeAlias

import numpy as np

from lamella.core.config import Configurable, Registry
from lamella.core.convert import as_tensor
from lamella.core.dtypes import standardize_dtype
from lamella.core.errors import require
from lamella.core.random import new_seed
from lamella.core.tensor import Tensor

InitializerLike: TypeAlias = Any
"""An initializer, its name, or a function of `(shape, dtype)`."""

registry = Registry("initializer")
get = registry.get

TRUNCATED_STDDEV = 0.87962566103423978
"""The spread of a standard normal that is cut off at two deviations."""


class Initializer(Configurable):
    """Subclasses define `__call__(shape, dtype=None)`."""

    def __call__(self, shape: Any, dtype: Any = None) -> Tensor:
        return Tensor.of(np.asarray(self._values(tuple(shape)), standardize_dtype(dtype)))

    def _values(self, shape: tuple[int, ...]) -> Any:
        raise NotImplementedError(f"{self} must define __call__(shape, dtype=None).")


@registry.add
class Constant(Initializer):
    """A number, or an array that broadcasts to the shape."""

    value: Any = 0.0

    def _values(self, shape: tuple[int, ...]) -> Any:
        return np.broadcast_to(self.value if np.isscalar(self.value) else as_tensor(self.value).numpy(), shape)


@registry.add
class Zeros(Initializer):
    """All 0."""

    def _values(self, shape: tuple[int, ...]) -> Any:
        return np.broadcast_to(np.float32(0), shape)


@registry.add
class Ones(Initializer):
    """All 1."""

    def _values(self, shape: tuple[int, ...]) -> Any:
        return np.broadcast_to(np.float32(1), shape)


@registry.add
class Identity(Initializer):
    """A matrix with `gain` on its diagonal."""

    gain: float = 1.0

    def _values(self, shape: tuple[int, ...]) -> Any:
        require(len(shape) == 2, self, "shape", shape, "two axes")
        return self.gain * np.eye(shape[0], shape[1])


class _Random(Initializer):
    _: KW_ONLY
    seed: int | None = None

    def __post_init__(self) -> None:
        require(self.seed is None or isinstance(self.seed, int | np.integer), self, "seed", self.seed, "an integer")
        self._seed = new_seed() if self.seed is None else self.seed % 2**64

    def _draw(self, distribution: str, shape: tuple[int, ...]) -> Any:
        """Uniform from -1 to 1, standard normal, or that normal within two deviations."""
        generator = np.random.default_rng(self._seed)
        if distribution == "uniform":
            return generator.uniform(-1, 1, shape)
        values = generator.standard_normal(shape)
        while distribution == "truncated_normal" and (outside := abs(values) > 2).any():
            values[outside] = generator.standard_normal(outside.sum())
        return values


@registry.add
class RandomUniform(_Random):
    """Uniform from `minval` to `maxval`."""

    minval: float = -0.05
    maxval: float = 0.05
    seed: int | None = None

    def _values(self, shape: tuple[int, ...]) -> Any:
        return self.minval + (self._draw("uniform", shape) + 1) * ((self.maxval - self.minval) / 2)


@registry.add
class RandomNormal(_Random):
    """Normally distributed."""

    mean: float = 0.0
    stddev: float = 0.05
    seed: int | None = None
    _distribution: ClassVar[str] = "normal"

    def _values(self, shape: tuple[int, ...]) -> Any:
        return self.mean + self.stddev * self._draw(self._distribution, shape)


@registry.add
class TruncatedNormal(RandomNormal):
    """Normally distributed, within two deviations of the mean."""

    _distribution = "truncated_normal"


class _Scaled(_Random):
    """`_recipe` holds the scale, the mode and the distribution of `VarianceScaling`."""

    _recipe = 1.0, "fan_in", "uniform"

    def _values(self, shape: tuple[int, ...]) -> Any:
        scale, mode, distribution = self._recipe
        *window, inputs, outputs = shape if len(shape) > 1 else shape * 2 or (1, 1)
        fan = math.prod(window) * {"fan_in": inputs, "fan_out": outputs, "fan_avg": (inputs + outputs) / 2}[mode]
        widen = {"uniform": math.sqrt(3), "truncated_normal": 1 / TRUNCATED_STDDEV}.get(distribution, 1)
        values = self._draw(distribution, shape)
        values *= widen * math.sqrt(scale / max(fan, 1))
        return values


@registry.add
class VarianceScaling(_Scaled):
    """Variance `scale / fan`. By `mode`, the fan counts a unit's inputs, its outputs, or their average."""

    scale: float = 1.0
    mode: str = "fan_in"
    distribution: str = "truncated_normal"
    seed: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        distribution = "truncated_normal" if self.distribution == "normal" else self.distribution
        modes, distributions = ("fan_in", "fan_out", "fan_avg"), ("uniform", "truncated_normal", "untruncated_normal")
        require(self.scale > 0, self, "scale", self.scale, "a positive number")
        require(self.mode in modes, self, "mode", self.mode, f"one of {modes}")
        require(distribution in distributions, self, "distribution", distribution, f"one of {distributions}")
        self._recipe = self.scale, self.mode, distribution


class _Preset(_Scaled):
    seed: int | None = None


@registry.add
class GlorotUniform(_Preset):
    """Uniform, with variance `2 / (inputs + outputs)` (Glorot and Bengio, 2010)."""

    _recipe = 1, "fan_avg", "uniform"


@registry.add
class GlorotNormal(_Preset):
    """Truncated normal, with variance `2 / (inputs + outputs)` (Glorot and Bengio, 2010)."""

    _recipe = 1, "fan_avg", "truncated_normal"


@registry.add
class HeUniform(_Preset):
    """Uniform, with variance `2 / inputs` (He et al., 2015)."""

    _recipe = 2, "fan_in", "uniform"


@registry.add
class HeNormal(_Preset):
    """Truncated normal, with variance `2 / inputs` (He et al., 2015)."""

    _recipe = 2, "fan_in", "truncated_normal"


@registry.add
class LecunUniform(_Preset):
    """Uniform, with variance `1 / inputs`."""

    _recipe = 1, "fan_in", "uniform"


@registry.add
class LecunNormal(_Preset):
    """Truncated normal, with variance `1 / inputs`."""

    _recipe = 1, "fan_in", "truncated_normal"


@registry.add
class Orthogonal(_Random):
    """Orthonormal rows or columns, with all axes but the last taken as one."""

    gain: float = 1.0
    seed: int | None = None

    def _values(self, shape: tuple[int, ...]) -> Any:
        require(len(shape) > 1, self, "shape", shape, "at least two axes")
        rows, columns = math.prod(shape[:-1]), shape[-1]
        q, r = np.linalg.qr(self._draw("normal", (max(rows, columns), min(rows, columns))))
        q *= self.gain * np.sign(np.diag(r))
        return (q if rows >= columns else q.T).reshape(shape)


registry.known |= {"uniform": RandomUniform, "normal": RandomNormal, "zero": Zeros, "one": Ones}
