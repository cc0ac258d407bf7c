"""Sparse matrices as data: held by rows, and handed to a compiled step one whole batch at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lamella.core import ops, tree
from lamella.core.convert import as_array
from lamella.core.device import Array
from lamella.core.operand import Operand
from lamella.core.sparse import Parts, SparseTensor, scipy_entries


class SparseRows(Operand):
    """Entries in the order of their rows, so that any rows are taken at the cost of their own entries."""

    def __init__(self, indices: Array, values: Array, shape: tuple[int, ...], counts: Array) -> None:
        self.indices, self.values, self.shape, self.dtype = indices, values, shape, values.dtype.name
        self.counts, self.starts = counts, counts.cumsum() - counts
        self.nbytes = indices.nbytes + values.nbytes

    @classmethod
    def of(cls, x: Any) -> "SparseRows":
        """From a `SparseTensor` or a SciPy matrix."""
        indices, values = (x.indices.numpy(), x.values.numpy()) if isinstance(x, SparseTensor) else scipy_entries(x)
        order = np.argsort(indices[:, 0], kind="stable")
        return cls(indices[order], as_array(values)[order], x.shape, np.bincount(indices[:, 0], minlength=x.shape[0]))

    def __getitem__(self, rows: Any) -> "SparseRows":
        counts = self.counts[rows]
        entries = np.repeat(self.starts[rows] - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        indices = self.indices[entries]
        indices[:, 0] = np.repeat(np.arange(len(counts)), counts)
        return SparseRows(indices, self.values[entries], (len(counts), *self.shape[1:]), counts)

    @property
    def value(self) -> SparseTensor:
        return SparseTensor(self.indices, self.values, self.shape)


@dataclass
class Whole:
    """Inputs or targets that are one batch, whose arrays need not have equally many rows. `map_structure` drops it."""

    content: Any


@dataclass
class Boxed:
    """A `Whole` inside a step. Each array has one more axis, of size 1: to the compiler the batch is a single row."""

    structure: Any
    leaves: Any

    def opened(self) -> Any:
        return self.structure.unflatten(ops.reshape(x, x.shape[1:]) for x in self.leaves)


def unboxed(structure: Any) -> Any:
    return tree.map_structure(
        lambda x: x.opened() if isinstance(x, Boxed) else x, structure, is_leaf=lambda x: isinstance(x, Boxed)
    )


def _boxed(whole: Whole) -> tuple[list[Array], Any]:
    def parts(x: Any) -> Any:
        return Parts((np.empty((0, *x.shape), bool), x.indices, x.values)) if isinstance(x, SparseRows) else x

    leaves, structure = tree.take_apart(tree.map_structure(parts, whole.content))
    return [x[None] for x in leaves], structure


tree.register(Whole, lambda x: ([x.content], None), lambda _, children: children[0], tree.NESTED)
tree.register(Whole, _boxed, Boxed, tree.PARTS)
tree.register(Boxed, lambda x: (x.leaves, x.structure), Boxed, tree.NESTED, tree.PARTS)
