"""What a layer declares about its inputs."""

from dataclasses import dataclass
from typing import Any

import optree

from lamella.core import tree
from lamella.core.dims import static
from lamella.core.dtypes import standardize_dtype
from lamella.core.errors import DTypeError, ShapeError


@dataclass(repr=False)
class InputSpec:
    """Set one as a layer's `input_spec`, or a list with one for each input, and every call is checked against it.

    Args:
        shape: With the batch axis. None is any size.
        axes: The sizes of some axes, as in `{-1: 64}`.
        allow_last_axis_squeeze: A last axis of size 1 may be missing from the input, or from the spec.
        name: The input's key, if the inputs are a dict.
        optional: The input may be None.
    """

    dtype: Any = None
    shape: Any = None
    ndim: int | None = None
    max_ndim: int | None = None
    min_ndim: int | None = None
    axes: Any = None
    allow_last_axis_squeeze: bool = False
    name: str | None = None
    optional: bool = False

    def __post_init__(self) -> None:
        self.dtype = self.dtype and standardize_dtype(self.dtype)
        self.axes = {int(axis): size for axis, size in (self.axes or {}).items()}
        if self.shape is not None:
            self.shape, self.ndim = tuple(self.shape), len(self.shape)

    def _fits(self, shape: tuple[Any, ...]) -> bool:
        rank, sizes = len(shape), [*enumerate(self.shape or ()), *self.axes.items()]
        return (
            self.ndim in (None, rank)
            and (self.min_ndim or 0) <= rank <= (rank if self.max_ndim is None else self.max_ndim)
            and all(size is None or (-rank <= axis < rank and shape[axis] in (None, size)) for axis, size in sizes)
        )

    def check(self, who: object, x: Any) -> None:
        if x is None and self.optional:
            return
        if not hasattr(x, "shape"):
            raise DTypeError(f"{who} got {x!r} as an input, but expected a tensor that fits {self}.")
        shapes = [shape := static(x.shape)]
        if self.allow_last_axis_squeeze:
            shapes += [shape[:-1]] * (shape[-1:] == (1,)) + [(*shape, 1)]
        if not any(map(self._fits, shapes)):
            raise ShapeError(
                f"{who} got an input of shape {shape}, but expected {self}.\n"
                "Reshape the input, counting the batch axis, or create another layer for it."
            )
        if self.dtype and self.dtype != x.dtype:
            raise DTypeError(f"{who} got an input of dtype {x.dtype}, but expected {self.dtype}.\nUse `ops.cast`.")

    def __repr__(self) -> str:
        return f"InputSpec({', '.join(f'{name}={value}' for name, value in vars(self).items() if value)})"


def check_inputs(who: object, specs: Any, inputs: Any) -> None:
    if isinstance(specs, InputSpec) and not isinstance(inputs, list | tuple | dict):
        return specs.check(who, inputs)
    if isinstance(inputs, dict) and all(names := [spec.name for spec in tree.flatten(specs)]):
        specs, inputs = tree.flatten(specs), [inputs.get(name) for name in names]
    specs, given = (optree.tree_leaves(x, none_is_leaf=True) for x in (specs, inputs))
    if len(specs) != len(given):
        raise ShapeError(f"{who} got {len(given)} inputs, but expected {len(specs)}: {specs}.")
    for spec, x in zip(specs, given, strict=True):
        if spec is not None:
            spec.check(who, x)
    return None
