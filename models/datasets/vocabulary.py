"""Counting strings, and choosing the commonest."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from lamella.core.device import Array
from lamella.core.errors import ShapeError, require_count


def _counted(who: str, strings: Any) -> Counter[Any]:
    """How often each string occurs, in the order first seen."""
    if isinstance(strings, str | bytes) or not np.iterable(strings) or getattr(strings, "ndim", 1) != 1:
        raise ShapeError(f"{who} got {strings!r:.60}, but expected a sequence of strings, with one axis.")
    counts: Counter[Any] = Counter()
    for item in strings.tolist() if isinstance(strings, np.ndarray) else strings:
        if isinstance(item, str | bytes):
            counts[item] += 1
        elif np.iterable(item):
            raise ShapeError(f"{who} got {item!r:.60} in a sequence, but expected a string.\nFlatten the sequence.")
        else:
            raise TypeError(f"{who} got the {type(item).__name__} {item!r}, but expected a string.")
    return counts


def unique_with_counts(batches: Iterable[Any], max_string_length: int | None = None) -> tuple[Array, Array]:
    """The distinct strings of all the batches, in the order first seen, and how often each occurs.

    Args:
        max_string_length: Strings are first cut to this many bytes of UTF-8. Text loses a character that is cut.

    >>> [x.tolist() for x in unique_with_counts([["ab", "c"], ["ac", "c"]], 1)]
    [['a', 'c'], [2, 2]]
    """
    who, limit = "unique_with_counts", max_string_length
    if limit is not None:
        require_count(who, "max_string_length", limit)
    totals: Counter[Any] = Counter()
    for batch in [batches] if isinstance(batches, str | bytes) else batches:  # which `_counted` refuses whole
        for item, count in _counted(who, batch).items():
            if limit is not None:
                item = item[:limit] if isinstance(item, bytes) else item.encode()[:limit].decode(errors="ignore")
            totals[item] += count
    # Objects, since an array of text pads every string to the longest, and drops zero bytes at the end.
    return np.array(list(totals), object), np.array(list(totals.values()), "int64")


def build_vocab(words: Iterable[Any], vocab_size: int) -> list[Any]:
    """Up to `vocab_size` distinct words: the commonest first, and equally common ones in the order first seen.

    >>> build_vocab(["ab", "c", "ac", "c"], 2)
    ['c', 'ab']
    """
    require_count("build_vocab", "vocab_size", vocab_size, 0)
    return [word for word, _ in _counted("build_vocab", words).most_common(vocab_size)]
