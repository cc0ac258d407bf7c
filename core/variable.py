"""Variables: the only state, read as tensors and changed by assignment."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from lamella.core import primitives as p
from lamella.core.config import Configurable
from lamella.core.convert import TensorLike, as_tensor
from lamella.core.device import Array, allocate, to_device
from lamella.core.dims import same_shape
from lamella.core.dtypes import floatx, is_float, standardize_dtype
from lamella.core.errors import ShapeError
from lamella.core.naming import auto_name, scoped
from lamella.core.operand import Concrete
from lamella.core.state import Edits, arrivals, current, using
from lamella.core.tensor import Tensor


class Reading(threading.local):
    dtype: str | None = None
    """Inside a layer with a mixed policy: the type to which float variables are cast."""


reading = Reading()


class Variable(Concrete):
    """A tensor whose value can be assigned. In a trace, an assignment is an output of the graph.

    Args:
        initializer: The first value, or a function of `(shape, dtype)` that makes it.
        shape: Needed with a function.
        dtype: Defaults to the value's, with `floatx()` for any float.
        trainable: Whether optimizers update it.
        autocast: Whether a layer with a mixed policy reads it in 16 bits.

    >>> total = Variable([1.0, 2.0])
    >>> total.assign_add([1.0, 1.0]).numpy()
    array([2., 3.], dtype=float32)
    """

    made = 0
    """How many there have been."""
    _pending: Any = None
    _device, _lent = "", False

    def __init__(
        self,
        initializer: TensorLike,
        shape: Any = None,
        dtype: Any = None,
        trainable: bool = True,
        name: str | None = None,
        autocast: bool = True,
    ) -> None:
        Variable.made += 1
        self.autocast = autocast
        self.name = name or auto_name("variable")
        self.path = scoped(self.name)
        if callable(initializer):
            if shape is None or None in tuple(shape):
                raise ShapeError(f"Variable {self.name!r} got shape={shape}, but expected every size to be known.")
            shape = tuple(map(int, shape))
            if current.allowance and dtype is not None and isinstance(initializer, Configurable):
                self._pending = initializer  # a file is about to give the value
            else:
                initializer = _first_value(initializer, shape, dtype)
        if self._pending:
            self.shape, self.dtype = shape, standardize_dtype(dtype)
        else:
            first = as_tensor(initializer, dtype)
            self.shape = first.shape if shape is None else tuple(shape)
            self.dtype = floatx() if dtype is None and is_float(first.dtype) else first.dtype
            self._take(self._checked(first))
        self._arrival = next(arrivals)
        self.trainable = self.made_trainable = bool(trainable)
        self.regularizer: Callable[[Any], Tensor] | None = None
        self.constraint: Callable[[Any], Tensor] | None = None

    @cached_property
    def _storage(self) -> Array:
        """Reached only if the first value was put off, and is needed after all."""
        self._take(self._checked(_first_value(self._pending, self.shape, self.dtype)))
        return self._storage

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("trainable", "regularizer", "constraint") and vars(self).get(name, value) is not value:
            Edits.note()
        super().__setattr__(name, value)

    @property
    def value(self) -> Tensor:
        """The value now. Later assignments do not change the tensor."""
        value = self._exact()
        return as_tensor(value, reading.dtype) if reading.dtype and self.autocast and is_float(self.dtype) else value

    def _exact(self) -> Tensor:
        given: Tensor | None = current.stand_ins.get(self) if current.stand_ins else None
        if given is not None and (not current.trace or current.trace.assigned.get(self) is given):
            return given
        value = current.trace.read(self) if current.trace else Tensor.of(self._lend())
        return p.Read(self)(value) if current.trace or current.tapes else value

    def numpy(self) -> Array:
        return (self._exact() if current.trace else Tensor.of(self._storage)).numpy()

    def assign(self, value: TensorLike) -> Variable:
        tensor = self._checked(value)
        if current.trace:
            current.trace.assigned[self] = tensor
            return self
        if current.stand_ins:
            current.stand_ins.pop(self, None)
        self._note_in_journal()
        self._take(tensor)
        return self

    def assign_add(self, value: TensorLike) -> Variable:
        return self.assign(self._exact() + value)

    def assign_sub(self, value: TensorLike) -> Variable:
        return self.assign(self._exact() - value)

    def storage(self, writable: bool = False) -> Array:
        """The array itself, on the current device. It is copied before a write if tensors share it."""
        if (writable and (self._note_in_journal() or self._lent)) or self._device != current.device:
            self._replace(self._storage)
        return self._storage

    def _blank(self) -> Array:
        """Storage of its own, for a caller that will overwrite all of it."""
        if self._note_in_journal() or self._lent or self._device != current.device:
            self._storage, self._device, self._lent = allocate(self.shape, self.dtype), current.device, False
        return self._storage

    def _checked(self, value: TensorLike) -> Tensor:
        tensor = as_tensor(value, self.dtype)
        if not same_shape(tensor.shape, self.shape):
            raise ShapeError(
                f"Variable {self.path!r} got a value of shape {tensor.shape}, but expected {self.shape}.\n"
                "Reshape the value: a variable's shape never changes."
            )
        return tensor

    def _note_in_journal(self) -> bool:
        """Whether an open transaction has just taken the storage, to put it back if need be."""
        if current.journal is None or self in current.journal:
            return False
        current.journal[self] = self._storage, self._device, self._lent
        return True

    def _lend(self) -> Array:
        storage = self.storage()
        self._lent = True
        return storage

    def _take(self, tensor: Tensor) -> None:
        self._replace(tensor.numpy() if tensor.array is None else tensor.array)

    def _replace(self, array: Array) -> None:
        storage = allocate(self.shape, self.dtype)
        storage[...] = to_device(array)
        self._storage, self._device = storage, current.device
        self._lent = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_storage": self.numpy(), "_pending": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._replace(np.asarray(self._storage))

    def __repr__(self) -> str:
        return f"<Variable path={self.path}, shape={self.shape}, dtype={self.dtype}>"


def _first_value(initializer: Any, shape: Any, dtype: Any) -> TensorLike:
    with using(trace=None, tapes=0):
        return initializer(shape, dtype=standardize_dtype(dtype))


@contextmanager
def transaction(undo: Callable[[BaseException | None], object] = bool) -> Iterator[None]:
    """Undoes the block's assignments if it raises, Ctrl-C included, or else as `undo(error or None)` says."""
    outer, raised = current.journal, None
    journal: dict[Variable, tuple[Array, str, bool]] = {}
    try:
        with using(journal=journal):
            yield
    except BaseException as error:
        raised = error
        raise
    finally:
        if undo(raised):
            for variable, before in journal.items():
                variable._storage, variable._device, variable._lent = before
        elif outer is not None:
            outer.update(journal | outer)


@contextmanager
def trial() -> Iterator[None]:
    """Always undoes the block's assignments, in a trace too."""
    assigned = current.trace.assigned if current.trace else {}
    before = dict(assigned)
    try:
        with transaction(undo=lambda _: True):
            yield
    finally:
        assigned.clear()
        assigned.update(before)
