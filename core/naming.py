"""Default names, as Keras gives them: `dense`, `dense_1`, ..."""

import re
from collections import Counter

_used: Counter[str] = Counter()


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


def clear_session() -> None:
    """Starts the default names afresh."""
    _used.clear()
