"""Convolution over the neighbours of points."""

import math
from dataclasses import KW_ONLY
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from lamella.core import ops
from lamella.core import primitives as p
from lamella.core.convert import as_tensor
from lamella.core.dims import Size, same_shape, static
from lamella.core.errors import DTypeError, ShapeError, require, require_count
from lamella.core.ops.indexing import gather
from lamella.core.sparse import SparseTensor
from lamella.core.tensor import Tensor
from lamella.layers.activations import ActivationLike
from lamella.layers.calling import listed_inputs
from lamella.layers.constraints import ConstraintLike
from lamella.layers.initializers import InitializerLike
from lamella.layers.layer import Layer
from lamella.layers.regularizers import RegularizerLike


def _terms(dimensions: int, order: int) -> list[tuple[int, ...]]:
    """Each monomial as the coordinates that it multiplies: (), (0,), (1,), (0, 0), (0, 1), ..."""
    return [term for degree in range(order + 1) for term in combinations_with_replacement(range(dimensions), degree)]


def _monomials(x: Tensor, order: int) -> Tensor:
    """From `(N, D)` to `(N, M)`."""
    columns: dict[tuple[int, ...], Tensor] = {}
    for term in _terms(int(x.shape[1]), order):
        columns[term] = columns[term[:-1]] * x[:, term[-1]] if term else ops.ones(x.shape[:1], x.dtype)
    return ops.stack(list(columns.values()), 1)


def _shifts(x: Tensor, order: int) -> Tensor:
    """For each point, the `(M, M)` matrix from the monomials of any `v` to those of `v + x`: the binomial theorem."""
    powers = [tuple(map(term.count, range(x.shape[1]))) for term in _terms(int(x.shape[1]), order)]
    position = {power: index for index, power in enumerate(powers)}
    ways = [[math.prod(map(math.comb, whole, part)) for part in powers] for whole in powers]
    rest = [[position.get(tuple(np.subtract(whole, part)), 0) for part in powers] for whole in powers]
    return gather(_monomials(x, order), as_tensor(rest), 1) * ways  # type: ignore[no-any-return]


class PointCloudConv(Layer):
    """`y[i] = activation(sum over j, m of n[i, j] * phi_m(x_out[i] - x_in[j]) * f[j] @ kernel[m])`.

    Maps `[n, x_in, x_out, f]`, of shapes `(N_out, N_in)`, `(N_in, D)`, `(N_out, D)` and `(N_in, F)`, to
    `(N_out, filters)`. The neighbour weights `n` are sparse, and are used as they are.

    Args:
        order: The highest degree of the monomials `phi`, which go by degree: 1, x, y, xx, xy, yy, ...
        form: "edges" finds `phi` for each entry of `n`. "factorized" finds it for each point, in float64,
            and its sparse product is narrower if `filters` is below `F`.

    >>> n = SparseTensor([[0, 0], [0, 1]], [0.5, 0.5], (1, 2))
    >>> PointCloudConv(8)([n, ops.ones((2, 3)), ops.ones((1, 3)), ops.ones((2, 5))]).shape
    (1, 8)
    """

    filters: int
    order: int = 1
    activation: ActivationLike = None
    _: KW_ONLY
    form: str = "edges"
    kernel_initializer: InitializerLike = "glorot_uniform"
    kernel_regularizer: RegularizerLike = None
    kernel_constraint: ConstraintLike = None

    _precise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(self, "filters", self.filters)
        require_count(self, "order", self.order, 0)
        require(self.form in ("edges", "factorized"), self, "form", self.form, "'edges' or 'factorized'")

    def build(self, input_shape: Any) -> None:
        ranks = [len(shape) if isinstance(shape, list | tuple) else None for shape in input_shape]
        if ranks != [2] * 4 or None in (input_shape[1][1], input_shape[3][1]):
            raise self._misfit(input_shape)
        self.dimensions, features = input_shape[1][1], input_shape[3][1]
        self.kernel = self._add_named("kernel", (len(_terms(self.dimensions, self.order)), features, self.filters))

    def _misfit(self, shapes: Any) -> Exception:
        d, f = (self.dimensions, self.kernel.shape[1]) if self.built else "DF"
        return ShapeError(
            f"{self} got inputs of shapes {shapes}, but expected [(N_out, N_in), (N_in, {d}), (N_out, {d}), "
            f"(N_in, {f})].\nA cloud has no batch axis, and cannot be cut into rows: yield each as one batch "
            "from a generator, or pass it to `train_on_batch`."
        )

    def _checked(self, inputs: Any) -> tuple[SparseTensor, Tensor, Tensor, Tensor]:
        given = listed_inputs(self, inputs, 4, 4)
        n, x_in, x_out, f = (as_tensor(x, self.dtype) for x in given)
        shapes = [static(x.shape) for x in given]
        if n.ndim != 2 or not all(
            same_shape(x.shape[1:], (size,))
            for x, size in ((x_in, self.dimensions), (x_out, self.dimensions), (f, self.kernel.shape[1]))
        ):
            raise self._misfit(shapes)
        # Checked when it runs: a symbolic `Input` cannot say which sizes are equal, nor a build config what is sparse.
        for x, size in (x_out, n.shape[0]), (x_in, n.shape[1]), (f, n.shape[1]):
            if x.shape[0] != size:
                p.check(as_tensor(x.shape[0]) == size, as_tensor(size), lambda _: self._misfit(shapes))
        if not isinstance(n, SparseTensor):
            fix = "Pass a SciPy matrix or a `SparseTensor`, and declare it with `Input((None,), sparse=True)`."
            p.check(n < n, n, lambda _: DTypeError(f"{self} got dense neighbours, but expected sparse ones.\n{fix}"))
            n = SparseTensor([], ops.zeros(0, self.dtype), n.shape)
        return n, x_in, x_out, f

    def call(self, inputs: Any) -> Any:
        n, x_in, x_out, f = self._checked(inputs)
        if 0 in n.shape:
            return self.activation(ops.zeros((x_out.shape[0], self.filters), self.dtype))
        form = self._by_edges if self.form == "edges" else self._factorized
        return self.activation(form(n, x_in, x_out, f))

    def _by_edges(self, n: SparseTensor, x_in: Tensor, x_out: Tensor, f: Tensor) -> Tensor:
        rows, columns = n.indices[:, 0], n.indices[:, 1]
        phi = n.values[:, None] * _monomials(gather(x_out, rows, 0) - gather(x_in, columns, 0), self.order)
        terms = phi[:, :, None] * gather(f, columns, 0)[:, None]
        sums = p.ScatterAdd(0, (x_out.shape[0], *terms.shape[1:]))(terms, rows[:, None, None])
        return ops.tensordot(sums, self.kernel)

    def _factorized(self, n: SparseTensor, x_in: Tensor, x_out: Tensor, f: Tensor) -> Tensor:
        # Its terms grow with the distance from the origin, and cancel. So it works about the centre, in float64.
        centre = ops.stop_gradient(ops.mean(ops.cast(x_in, "float64"), 0))
        here, there = x_out - centre, centre - x_in
        n = SparseTensor.unchecked(n.indices, as_tensor(n.values, "float64"), (x_out.shape[0], x_in.shape[0]))

        def summed(x: Tensor) -> Tensor:
            width: Size = x.shape[1] * x.shape[2]
            return ops.reshape(n @ ops.reshape(x, (x.shape[0], width)), (n.shape[0], *x.shape[1:]))

        if self.filters < self.kernel.shape[1]:
            sums = summed(ops.swapaxes(_shifts(there, self.order), 1, 2) @ ops.tensordot(f, self.kernel, (1, 1)))
            return ops.cast(ops.sum(_monomials(here, self.order)[:, :, None] * sums, 1), self.dtype)
        sums = _shifts(here, self.order) @ summed(_monomials(there, self.order)[:, :, None] * f[:, None])
        return ops.tensordot(ops.cast(sums, self.dtype), self.kernel)
