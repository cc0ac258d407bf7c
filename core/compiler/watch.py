"""Noticing that Python state which a trace may have read has changed since."""

import operator
import sys
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from lamella.core.config import Configurable
from lamella.core.state import Edits
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable

MAX_DEPTH = 8
MAX_ITEMS = 1024

Read: TypeAlias = Callable[[], Iterable[Any]]


def is_engine(module: object) -> bool:
    """Whether a module name is lamella's, or that of something which it calls while tracing."""
    return str(module).partition(".")[0] in ("lamella", "numpy", "builtins", "optree", "math")


@cache
def _is_installed(module: str | None) -> bool:
    """Whether it is a library, whose insides a user does not change."""
    file = str(getattr(sys.modules.get(module or ""), "__file__", ""))
    standard = str(module).partition(".")[0] in sys.stdlib_module_names
    return standard or is_engine(module) or "site-packages" in file or "dist-packages" in file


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


def _differ(snapshots: list[tuple[Read, list[Any]]]) -> bool:
    for read, before in snapshots:
        now = list(read())
        if len(now) != len(before) or not all(map(operator.is_, now, before)):
            return True
    return False


class Watch:
    """Snapshots of what a function can reach.

    The attributes of layers, optimizers and variables are compared only after one of them, anywhere,
    was set. Compared each time are the globals, closures, attributes, containers and small arrays
    that users' code mentions by name.

    Attributes:
        sees_user_code: Whether there is such code. It may read yet more, so it is worth tracing again.
        misses_data: Whether that code reaches data that is too large or too foreign to compare.
    """

    def __init__(self, function: object, arguments: Iterable[object] = ()) -> None:
        self.sees_user_code = self.misses_data = False
        self._edits = Edits.count
        self._names: set[str] = set()
        known = -1
        while known < len(self._names):  # one function may name an attribute of an object that another reaches
            known = len(self._names)
            self._walk([(function, 0), *((x, 1) for x in arguments)])

    def changed(self) -> bool:
        if self._edits != (edits := Edits.count):
            if _differ(self._reported):
                return True
            self._edits = edits
        return _differ(self._silent) or any(array.tobytes() != before for array, before in self._arrays)

    def _walk(self, roots: list[tuple[object, int]]) -> None:
        """Depth counts the steps taken through users' code. At 0, it is lamella that uses a value."""
        self._reported: list[tuple[Read, list[Any]]] = []
        self._silent: list[tuple[Read, list[Any]]] = []
        self._arrays: list[tuple[Any, bytes]] = []
        self._pending = deque(roots)
        seen: dict[tuple[int, bool], object] = {}
        while self._pending:
            value, depth = self._pending.popleft()
            if depth <= MAX_DEPTH and (id(value), depth > 0) not in seen:
                seen[id(value), depth > 0] = value
                self._visit(value, depth)

    def _reach(self, values: Iterable[Any], depth: int) -> None:
        self._pending += [(x, depth) for x in values if not isinstance(x, str | int | float | Tensor | None)]

    def _guard(self, read: Read, depth: int) -> None:
        self._silent.append((read, list(read())))
        self._reach(read(), depth + 1)

    def _guard_names(self, namespace: Any, names: set[str], depth: int) -> None:
        if present := names & namespace.keys():
            self._guard(lambda: map(namespace.get, present), depth)

    def _visit(self, value: Any, depth: int) -> None:
        if isinstance(value, list | tuple | set | dict | deque | UserDict | UserList):
            self._visit_container(value, depth)
        elif isinstance(value, np.ndarray):
            if depth and type(value) is np.ndarray and value.size <= MAX_ITEMS:
                self._arrays.append((value, value.tobytes()))
            elif depth:
                self.misses_data = True
        elif isinstance(value, MethodType | staticmethod | classmethod):
            self._reach([value.__func__, getattr(value, "__self__", None)], depth)
        elif isinstance(value, property):
            self._reach([value.fget], depth)
        elif isinstance(value, partial):
            self._reach([value.func, value.args, value.keywords], depth)
        elif isinstance(value, FunctionType):
            self._visit_function(value, depth)
        elif isinstance(value, ModuleType):
            if not _is_installed(value.__name__):
                self._guard_names(vars(value), self._names, depth)
        elif isinstance(value, Variable):
            read = partial(operator.attrgetter("trainable", "regularizer", "constraint"), value)
            self._reported.append((read, list(read())))
            self._reach(read(), 0)
        elif isinstance(value, Configurable):
            held = vars(value)
            self._reported.append((held.values, list(held.values())))
            self._reach([x for name, x in held.items() if name not in ("_arguments", "_filled", "_calls")], 0)
            self._reach([held[name] for name in self._names & held.keys()], 1)
            self._visit_classes(value, 0)
        elif depth or callable(value):
            if isinstance(own := getattr(value, "__dict__", None), dict) and len(own) <= MAX_ITEMS:
                self._guard(lambda: [x for name, x in list(own.items()) if name in self._names], depth)
            self.misses_data |= hasattr(type(value), "__getitem__") and _is_installed(type(value).__module__)
            self._visit_classes(value, depth)

    def _visit_container(self, value: Any, depth: int) -> None:
        if depth and len(value) > MAX_ITEMS:
            self.misses_data = True
            return
        items = value.values if isinstance(value, dict | UserDict) else partial(iter, value)
        if not isinstance(value, tuple) and (depth or any(isinstance(item, float | int) for item in items())):
            self._guard(items, depth)
        else:
            self._reach(items(), depth)

    def _visit_function(self, function: FunctionType, depth: int) -> None:
        module, closure = function.__globals__.get("__name__"), partial(_contents, function.__closure__ or ())
        if is_engine(module) or (depth and _is_installed(module)):
            self._reach([x for x in closure() if callable(x)], depth)  # it may wrap a user's function
            return
        self.sees_user_code, names = True, _mentions(function.__code__)
        self._names |= names
        self._guard_names(function.__globals__, names, depth)
        self._reach([function.__defaults__, function.__kwdefaults__], depth + 1)
        if function.__closure__:
            self._guard(closure, depth)

    def _visit_classes(self, value: Any, depth: int) -> None:
        for cls in (value if isinstance(value, type) else type(value)).__mro__:
            if is_engine(cls.__module__) or (depth and _is_installed(cls.__module__)):
                continue
            self._guard_names(vars(cls), self._names, depth)
            if slots := self._names.intersection(getattr(cls, "__slots__", ())):
                self._guard(partial(_attributes, value, slots), depth)
            # lamella may call any method, and Python calls the special ones, without their being named.
            unnamed = [name for name in vars(cls) if not depth or name in ("__call__", "__getitem__", "__getattr__")]
            members = [vars(cls)[name] for name in unnamed if name not in ("__init__", "build")]
            self._reach(
                [x for x in members if isinstance(x, FunctionType | property | staticmethod | classmethod)], depth
            )


def _attributes(value: object, names: Iterable[str]) -> list[Any]:
    return [getattr(value, name, None) for name in names]
