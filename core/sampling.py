"""Drawing classes from a cumulative distribution."""

from typing import Any

from lamella.core import ops
from lamella.core import primitives as p
from lamella.core.convert import TensorLike, floating
from lamella.core.dims import assume_nonnegative
from lamella.core.errors import require
from lamella.core.graph.symbolic import deferrable
from lamella.core.random import Seed, uniform
from lamella.core.tensor import Tensor

SLACK = 0.01
"""How far past 1 a long cumulative sum of probabilities may have drifted in float32."""


@deferrable
def from_cdf(cdf: TensorLike, n: Any, seed: Seed = None) -> Tensor:
    """`n` draws from each distribution of `cdf (..., K)`, as `(n, ...)`: how many of its first K - 1 are below `u`.

    >>> from_cdf([0.0, 1.0, 1.0], 3).numpy()
    array([1, 1, 1], dtype=int32)
    """
    table, n = ops.stop_gradient(floating(cdf)[0]), ops.as_size(n)
    require(
        table.ndim and assume_nonnegative(table.shape[-1] - 1), "from_cdf", "cdf.shape", table.shape, "(..., K > 0)"
    )
    require(assume_nonnegative(n), "from_cdf", "n", n, "at least 0")
    before = ops.pad(table, [(0, 0)] * (table.ndim - 1) + [(1, 0)])[..., :-1]
    p.check(
        (table >= before) & (table <= 1 + SLACK),
        table,
        lambda x: ValueError(
            f"from_cdf got {x} in a cdf, but expected values that rise from 0 to 1.\n"
            "Pass `ops.cumsum(probabilities, -1)`."
        ),
    )
    u = 1 - uniform((n, *table.shape[:-1]), dtype="float64", seed=seed)  # never 0, which would draw a class of chance 0

    def halve(width: Tensor, low: Tensor) -> tuple[Tensor, Tensor]:
        """The class is one of the `width` that begin at `low`."""
        middle = low + width // 2
        edge = p.Gather(table.ndim)(table[None], middle[..., None] - 1)[..., 0]
        return width - width // 2, ops.where(edge < u, middle, low)

    classes: Tensor = ops.while_loop(lambda k, _: k > 1, halve, (table.shape[-1], ops.zeros(u.shape, "int32")))[1]
    return classes
