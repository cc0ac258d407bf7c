"""Einstein summation, as transposes and contractions."""

import re
from collections import Counter
from typing import NamedTuple

from lamella.core import primitives as p
from lamella.core.convert import TensorLike, promoted
from lamella.core.dims import Size, same
from lamella.core.errors import ShapeError, require
from lamella.core.graph.symbolic import deferrable
from lamella.core.ops.creation import arange
from lamella.core.ops.indexing import gather
from lamella.core.tensor import Tensor

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


class _Term(NamedTuple):
    """A tensor with a label for each axis. Those of an ellipsis are "-1", "-2" and so on, from its end."""

    x: Tensor
    labels: list[str]

    def arranged(self, labels: list[str]) -> Tensor:
        return self.x if labels == self.labels else p.Transpose(tuple(map(self.labels.index, labels)))(self.x)

    def summed(self, needed: list[str]) -> "_Term":
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in needed)
        x = p.Reduce(p.ADD, axes)(self.x) if axes else self.x
        return _Term(x, [label for label in self.labels if label in needed])


def _labels(term: str, count: int) -> list[str]:
    before, dots, after = term.partition("...")
    return [*before, *map(str, range(-count, 0) if dots else ()), *after]


def _parse(subscripts: str, xs: list[Tensor]) -> tuple[list[_Term], list[str]]:
    text = str(subscripts).replace(" ", "")
    valid = re.fullmatch(f"{_TERM}(,{_TERM})*(->{_TERM})?", text)
    require(valid, "einsum", "subscripts", subscripts, "letters and '...', as in '...ij,jk->...ik'")
    inputs, arrow, output = text.partition("->")
    parts = inputs.split(",")
    require(len(parts) == len(xs), "einsum", "subscripts", subscripts, f"a term for each of {len(xs)} operands")
    counts = [x.ndim - len(part.replace(".", "")) for x, part in zip(xs, parts, strict=True)]
    terms = [_Term(x, _labels(part, count)) for x, part, count in zip(xs, parts, counts, strict=True)]
    for (x, labels), part in zip(terms, parts, strict=True):
        if len(labels) != x.ndim:
            raise ShapeError(f"einsum got shape {x.shape} for {part!r}, but expected a letter for each axis.")
    uses = Counter(filter(str.isalpha, inputs))
    result = _labels(output if arrow else "..." + "".join(sorted(c for c in uses if uses[c] == 1)), max(counts))
    valid_output = all(c in uses and output.count(c) == 1 for c in output.replace(".", ""))
    require(valid_output, "einsum", "subscripts", subscripts, "each letter of the output once, and in an input")
    return terms, result


def _distinct(term: _Term, sizes: dict[str, Size]) -> _Term:
    """The term without its broadcast axes, and with only the diagonal of axes that share a label."""
    if not all(size == 1 or same(size, sizes[label]) for label, size in zip(term.labels, term.x.shape, strict=True)):
        expected = tuple(sizes[label] for label in term.labels)
        raise ShapeError(f"einsum got an operand of shape {term.x.shape}, but expected {expected} from its labels.")
    labels = [label for label, size in zip(term.labels, term.x.shape, strict=True) if size == sizes[label]]
    x = term.x if labels == term.labels else p.Reshape(tuple(sizes[label] for label in labels))(term.x)
    while twice := [axis for axis, label in enumerate(labels) if label in labels[:axis]]:
        axis = labels.index(labels.pop(twice[0]))
        x, n = p.move_axis(x, twice[0], axis + 1), x.shape[axis]
        x = gather(p.Reshape((*x.shape[:axis], n * n, *x.shape[axis + 2 :]))(x), arange(n) * (n + 1), axis)
    return _Term(x, labels)


def _contracted(a: _Term, b: _Term, needed: list[str]) -> _Term:
    """The product of two terms, with its axes as near to the order of `needed` as a contraction gives them."""
    a, b = a.summed(needed + b.labels), b.summed(needed + a.labels)
    if next((label for label in needed if (label in a.labels) != (label in b.labels)), None) in b.labels:
        a, b = b, a  # the operand that has the rows goes first, since programs are tiled along the outermost axis
    batch = [label for label in dict.fromkeys(needed) if label in a.labels and label in b.labels]
    inner = [label for label in a.labels if label not in needed]
    m, n = ([label for label in own.labels if label not in batch + inner] for own in (a, b))
    x = p.Contract(len(batch), len(inner))(a.arranged(batch + m + inner), b.arranged(batch + inner + n))
    return _Term(x, batch + m + n)


@deferrable
def einsum(subscripts: str, *operands: TensorLike) -> Tensor:
    """Sums products over the labelled axes that the output leaves out. Operands are joined from left to right.

    >>> einsum("ij,j", [[1, 2], [3, 4]], [1, 10]).numpy()
    array([21, 43], dtype=int32)
    """
    xs = promoted(*operands)
    terms, output = _parse(subscripts, [p.cast(x, "int32") if x.dtype in ("bool", "int8") else x for x in xs])
    sizes: dict[str, Size] = {}
    for x, labels in terms:
        sizes |= {label: size for label, size in zip(labels, x.shape, strict=True) if sizes.get(label, 1) == 1}
    total, *rest = (_distinct(term, sizes) for term in terms)
    while rest:
        # An operand that shares no label waits, since an outer product is large.
        other = rest.pop(next((i for i, term in enumerate(rest) if set(term.labels) & set(total.labels)), 0))
        total = _contracted(total, other, output + [label for term in rest for label in term.labels])
    result = total.summed(output).arranged(output)
    return p.cast(result, "bool") if xs[0].dtype == "bool" else result
