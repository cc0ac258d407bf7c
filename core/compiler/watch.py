"""Noticing that Python state which a trace may have read has changed since."""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from lamella.core.config import Configurable
from lamella.core.state import Edits
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable

MAX_DEPTH = 8
MAX_ITEMS = 1024


def is_library(module: object) -> bool:
    """Whether a module name is one whose state no user changes."""
    return str(module).partition(".")[0] in ("lamella", "numpy", "builtins", "optree", "math")


def _mentions(code: CodeType) -> set[str]:
    """The globals and attributes that code names, and its strings, which `getattr` may take."""
    inner = [_mentions(x) if isinstance(x, CodeType) else {x} for x in code.co_consts if isinstance(x, CodeType | str)]
    return set(code.co_names).union(*inner)


def _contents(cells: Iterable[CellType]) -> list[Any]:
    found = []
    for cell in cells:
        with suppress(ValueError):  # not assigned yet
            found.append(cell.cell_contents)
    return found


class Watch:
    """Attributes of lamella's objects report their own changes. This also compares the globals, closures,
    attributes, containers and small arrays that users' code, reached from `root` and its `arguments`,
    mentions by name.

    Attributes:
        sees_user_code: Whether there is such code. It may read yet more, so it is worth tracing again.
    """

    def __init__(self, root: object, arguments: Iterable[object] = ()) -> None:
        self.sees_user_code = False
        self._edits = Edits.count
        self._names: set[str] = set()
        known = -1
        while known < len(self._names):  # one function may name an attribute of an object that another reaches
            known = len(self._names)
            self._walk([(root, 0), *((x, 1) for x in arguments)])

    def changed(self) -> bool:
        for read, before in self._snapshots:
            now = list(read())
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                return True
        return self._edits != Edits.count or any(array.tobytes() != before for array, before in self._arrays)

    def _walk(self, roots: list[tuple[object, int]]) -> None:
        """Depth counts the steps taken through users' code. At 0, only lamella's own code can reach a value."""
        self._snapshots: list[tuple[Callable[[], Iterable[Any]], list[Any]]] = []
        self._arrays: list[tuple[Any, bytes]] = []
        self._pending = deque(roots)
        seen: dict[tuple[int, bool], object] = {}
        while self._pending:
            value, depth = self._pending.popleft()
            if depth <= MAX_DEPTH and (id(value), depth > 0) not in seen:
                seen[id(value), depth > 0] = value
                self._visit(value, depth)

    def _reach(self, values: Iterable[Any], depth: int) -> None:
        self._pending += [(value, depth) for value in values]

    def _guard(self, read: Callable[[], Iterable[Any]], depth: int) -> None:
        self._snapshots.append((read, list(read())))
        self._reach(read(), depth + 1)

    def _guard_names(self, namespace: Mapping[str, Any], names: set[str], depth: int) -> None:
        if present := names & namespace.keys():
            self._guard(lambda: map(namespace.get, present), depth)

    def _visit(self, value: Any, depth: int) -> None:
        if isinstance(value, list | tuple | set | dict):
            items = value.values if isinstance(value, dict) else value.__iter__
            mutable = not isinstance(value, tuple)
            if depth and len(value) > MAX_ITEMS:
                return
            if mutable and (depth or any(isinstance(item, float | int) for item in items())):
                self._guard(items, depth)
            else:
                self._reach(items(), depth)
        elif isinstance(value, np.ndarray):
            if depth and value.size <= MAX_ITEMS:
                self._arrays.append((value, value.tobytes()))
        elif isinstance(value, MethodType | staticmethod | classmethod):
            self._reach([value.__func__, getattr(value, "__self__", None)], depth)
        elif isinstance(value, property):
            self._reach([value.fget], depth)
        elif isinstance(value, partial):
            self._reach([value.func, value.args, value.keywords], depth)
        elif isinstance(value, FunctionType):
            self._visit_function(value, depth)
        elif isinstance(value, Configurable | Variable):
            self._reach([x for name, x in vars(value).items() if name not in ("_arguments", "_filled")], 0)
            if not isinstance(value, Variable):
                self._visit_object(value, 0)
        elif (depth or callable(value)) and not isinstance(value, Tensor):
            self._visit_object(value, depth)

    def _visit_function(self, function: FunctionType, depth: int) -> None:
        closure = partial(_contents, function.__closure__ or ())
        if is_library(function.__globals__.get("__name__")):
            self._reach(closure(), 0)
            return
        self.sees_user_code, names = True, _mentions(function.__code__)
        self._names |= names
        self._guard_names(function.__globals__, names, depth)
        self._reach([function.__defaults__, function.__kwdefaults__], depth + 1)
        if function.__closure__:
            self._guard(closure, depth)

    def _visit_object(self, value: Any, depth: int) -> None:
        if isinstance(value, ModuleType) and is_library(value.__name__):
            return
        self._guard_names(getattr(value, "__dict__", {}), self._names, depth)
        for cls in (value if isinstance(value, type) else type(value)).__mro__:
            if not is_library(cls.__module__):
                self._guard_names(vars(cls), self._names, depth)
                if slots := self._names.intersection(getattr(cls, "__slots__", ())):
                    self._guard(partial(_attributes, value, slots), depth)
                if isinstance(value, Configurable) or callable(value):  # lamella may call any of its methods
                    self._reach([x for name, x in vars(cls).items() if name not in ("__init__", "build")], depth)


def _attributes(value: object, names: Iterable[str]) -> list[Any]:
    return [getattr(value, name, None) for name in names]
