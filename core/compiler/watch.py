"""Noticing that Python state which a trace may have read has changed since."""

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from lamella.core.config import Configurable
from lamella.core.state import Edits
from lamella.core.variable import Variable

MAX_DEPTH = 6
MAX_ITEMS = 1024


def is_library(module: object) -> bool:
    """Whether a module name is one whose state no user changes."""
    return str(module).partition(".")[0] in ("lamella", "numpy", "builtins", "optree", "math")


def _names(code: CodeType) -> frozenset[str]:
    return frozenset(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


class Watch:
    """Attributes of lamella's objects report their own changes. This also compares the globals, closures,
    attributes, lists and small arrays that users' code, reached from `root`, mentions by name.

    Attributes:
        sees_user_code: Whether there is such code. It may read yet more, so it is worth tracing again.
    """

    def __init__(self, root: object) -> None:
        self.sees_user_code = False
        self._edits = Edits.count
        self._snapshots: list[tuple[Callable[[], Iterable[Any]], list[Any]]] = []
        self._arrays: list[tuple[Any, bytes]] = []
        seen: dict[tuple[int, frozenset[str]], object] = {}
        self._pending: list[tuple[Any, frozenset[str], int]] = [(root, frozenset(), 0)]
        while self._pending:
            value, names, depth = self._pending.pop()
            if depth <= MAX_DEPTH and (id(value), names) not in seen:
                seen[id(value), names] = value
                self._visit(value, names, depth)

    def changed(self) -> bool:
        for read, before in self._snapshots:
            now = list(read())
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                return True
        return self._edits != Edits.count or any(array.tobytes() != before for array, before in self._arrays)

    def _reach(self, values: Iterable[Any], names: frozenset[str], depth: int) -> None:
        self._pending += [(value, names, depth + bool(names)) for value in values]

    def _guard(self, read: Callable[[], Iterable[Any]], names: frozenset[str], depth: int) -> None:
        self._snapshots.append((read, list(read())))
        self._reach(read(), names, depth)

    def _guard_names(self, namespace: Mapping[str, Any], names: frozenset[str], depth: int) -> None:
        if present := [name for name in names if name in namespace]:
            self._guard(lambda: map(namespace.get, present), names, depth)

    def _visit(self, value: Any, names: frozenset[str], depth: int) -> None:
        """`names` are those in the user's code that can reach the value; none if only lamella's can."""
        if isinstance(value, list | tuple | dict):
            items = value.values if isinstance(value, dict) else value.__iter__
            numbers = not isinstance(value, tuple) and any(isinstance(item, float | int) for item in items())
            if (names or numbers) and len(value) <= MAX_ITEMS:
                self._guard(items, names, depth)
            elif not names:
                self._reach(items(), names, depth)
        elif isinstance(value, np.ndarray):
            if names and value.size <= MAX_ITEMS:
                self._arrays.append((value, value.tobytes()))
        elif isinstance(value, MethodType):
            self._reach([value.__func__, value.__self__], names, depth)
        elif isinstance(value, partial):
            self._reach([value.func, value.args, value.keywords], names, depth)
        elif isinstance(value, FunctionType):
            self._visit_function(value, depth)
        elif hasattr(value, "__dict__"):
            self._visit_object(value, names, depth)

    def _visit_function(self, function: FunctionType, depth: int) -> None:
        cells = [cell for cell in function.__closure__ or () if "empty" not in repr(cell)]
        if is_library(function.__globals__.get("__name__")):
            self._reach([cell.cell_contents for cell in cells], frozenset(), depth)
            return
        self.sees_user_code, names = True, _names(function.__code__) | {""}
        self._guard_names(function.__globals__, names, depth)
        if cells:
            self._guard(lambda: [cell.cell_contents for cell in cells], names, depth)

    def _visit_object(self, value: Any, names: frozenset[str], depth: int) -> None:
        if is_library(getattr(value, "__name__", None)):
            return
        if not isinstance(value, Variable):
            self._guard_names(vars(value), names, depth)
        if isinstance(value, Configurable | Variable):
            self._reach(
                [item for key, item in vars(value).items() if key not in ("_arguments", "_filled")], frozenset(), 0
            )
        elif not callable(value) and not names:
            return
        for cls in type(value).__mro__:
            if not is_library(cls.__module__):
                members = [
                    x.fget if isinstance(x, property) else x
                    for key, x in vars(cls).items()
                    if key not in ("__init__", "build")
                ]
                methods = [x for x in members if isinstance(x, FunctionType)]
                own = frozenset().union(*(_names(method.__code__) for method in methods))
                self._guard_names(vars(cls), own | names, depth)
                self._reach(methods, frozenset(), depth + 1)
                self._pending.append((value, own | names, depth))
