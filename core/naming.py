"""Default names, as Keras gives them: `dense`, `dense_1`, ..."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from lamella.core.errors import require

_used: Counter[str] = Counter()
_scope = ContextVar("scope", default="")


def snake_case(name: str) -> str:
    """Keras's rule, on which weight files depend: `Conv2DTranspose` is `conv2d_transpose`."""
    name = re.sub(r"(.)([A-Z][a-z]+)", r"\1_\2", re.sub(r"\W+", "", name))
    return re.sub(r"([a-z])([A-Z])", r"\1_\2", name).lower()


def numbered(name: str, used: Counter[str]) -> str:
    """`name` the first time, then with a count."""
    used[name] += 1
    return name if used[name] == 1 else f"{name}_{used[name] - 1}"


def auto_name(prefix: str) -> str:
    return numbered(snake_case(prefix), _used)


def scoped(name: str) -> str:
    return _scope.get() + name


@contextmanager
def name_scope(name: str) -> Iterator[None]:
    """Puts `name/` before the `path` of each variable that is made inside."""
    require(isinstance(name, str) and "/" not in name, "name_scope", "name", name, "a string with no '/'")
    token = _scope.set(scoped(name) + "/")
    try:
        yield
    finally:
        _scope.reset(token)


def clear_session() -> None:
    """Starts the default names afresh."""
    _used.clear()
