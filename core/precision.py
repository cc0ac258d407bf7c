"""Mixed precision: the policy that a layer follows, and the means to keep a formula in float32."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from lamella.core import primitives as p
from lamella.core.convert import TensorLike, as_tensor, with_mask
from lamella.core.dtypes import FLOATS, HALVES, floatx, set_floatx, standardize_dtype
from lamella.core.errors import require
from lamella.core.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Tensor])
MIXED = tuple(f"mixed_{dtype}" for dtype in HALVES)


class DTypePolicy(str):
    """The type in which a layer computes, and that of its weights. It is also the string that names it.

    >>> policy = DTypePolicy("mixed_float16")
    >>> policy.compute_dtype, policy.variable_dtype
    ('float16', 'float32')
    """

    def __new__(cls, name: Any = None) -> DTypePolicy:
        name = global_policy() if name is None else name
        if isinstance(name, str) and name.startswith("mixed"):
            require(name in MIXED, "The dtype policy", "name", name, f"one of {MIXED}, or a dtype")
            return super().__new__(cls, "mixed_" + standardize_dtype(name.removeprefix("mixed_")))
        name = standardize_dtype(name)
        expected = f"'mixed_{name}': weights in 16 bits would lose their small updates"
        require(name not in HALVES, "The dtype policy", "name", name, expected)
        return super().__new__(cls, name)

    @property
    def name(self) -> str:
        return str(self)

    @property
    def compute_dtype(self) -> str:
        return self.name.removeprefix("mixed_")

    @property
    def variable_dtype(self) -> str:
        return "float32" if self in MIXED else self.name


_mixed: str | None = None


def global_policy() -> DTypePolicy:
    """The policy of a layer that is given no `dtype`."""
    return DTypePolicy(_mixed if _mixed and floatx() == "float32" else floatx())


def set_global_policy(policy: str) -> None:
    """For the layers made from now on. It also sets `floatx`, to the type of their weights."""
    global _mixed
    require(policy in FLOATS + MIXED, "set_global_policy", "policy", policy, f"one of {FLOATS + MIXED}")
    found = DTypePolicy(policy)
    set_floatx(found.variable_dtype)
    _mixed = found.name if found in MIXED else None


def recast(x: Tensor, dtype: str) -> Tensor:
    """A cast that keeps the mask, and the logits behind a softmax or a sigmoid."""
    y = as_tensor(x, dtype)
    if y is not x and x._keras_logits:
        y._keras_logits = x._keras_logits[0], full_precision(x._keras_logits[1])
    return cast(Tensor, with_mask(y, x._keras_mask))


def full_precision(x: TensorLike) -> Any:
    """A 16-bit tensor or array as a float32 tensor, and anything else as it is."""
    is_half = str(getattr(x, "dtype", None)) in HALVES
    return recast(as_tensor(x), "float32") if is_half else x


def in_full_precision(function: F) -> F:
    """For a formula of `x` whose terms 16 bits could not hold: only its result is rounded."""

    @functools.wraps(function)
    def wrapper(x: TensorLike, *args: Any, **kwargs: Any) -> Tensor:
        if (x := as_tensor(x)).dtype not in HALVES:
            return function(x, *args, **kwargs)
        return recast(function(p.cast(x, "float32"), *args, **kwargs), x.dtype)

    return cast(F, wrapper)
