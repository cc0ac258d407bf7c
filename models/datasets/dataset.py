"""A stream of NumPy batches that can be gone through many times, with the commonest methods of `tf.data`."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from lamella.core import tree
from lamella.core.device import follower
from lamella.core.errors import ShapeError, require_count
from lamella.core.random import new_seed

_END = object()


def _stack(*items: Any) -> Any:
    if len(shapes := {np.shape(item) for item in items}) > 1:
        raise ShapeError(f"Dataset.batch got items of shapes {sorted(shapes)}, but expected one.\nPad or resize them.")
    return np.array(items, object) if isinstance(items[0], str) else np.stack(items)


class Batch(np.ndarray[Any, Any]):
    """An array with the `numpy()` that scripts call on what `tf.data` yields. Its rows have it too."""

    def numpy(self) -> Any:
        return self.view(np.ndarray)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        # A subclass would otherwise reduce to an array with no axes, not to a number.
        return array[()] if return_scalar else array.view(Batch)


def _as_batch(x: Any) -> Any:
    return x.view(Batch) if type(x) is np.ndarray else x


def _as_numpy(x: Any) -> Any:
    return x.numpy() if hasattr(x, "numpy") else x


class Dataset:
    """Each pass calls `items` anew. Methods give new data sets, which keep `class_names`.

    >>> [x.tolist() for x in Dataset(lambda: range(5), 5).map(lambda x: x * x).batch(2)]
    [[0, 1], [4, 9], [16]]
    """

    file_paths: list[str]

    def __init__(
        self, items: Callable[[], Iterable[Any]], length: int | None = None, class_names: list[str] | None = None
    ) -> None:
        self._items, self._length, self.class_names = items, length, class_names

    @classmethod
    def indexed(cls, read: Callable[[Any], Any], count: int, batch_size: int | None, seed: int | None) -> Dataset:
        """`read(rows)` for each batch of rows, or its single items. With a seed, each pass has a new order."""
        generator, size = None if seed is None else np.random.default_rng(seed), batch_size or 1

        def items() -> Iterator[Any]:
            order = generator.permutation(count) if generator else np.arange(count)
            return (read(order[start : start + size]) for start in range(0, count, size))

        batches = cls(items, -(-count // size))
        return batches if batch_size else cls(batches.unbatch()._items, count)

    def __iter__(self) -> Iterator[Any]:
        return (tree.map_structure(_as_batch, item) for item in self._items())

    def as_numpy_iterator(self) -> Iterator[Any]:
        return (tree.map_structure(_as_numpy, item) for item in self._items())

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("This Dataset's length is unknown, after `unbatch`, or endless, after `repeat`.")
        return self._length

    def __bool__(self) -> bool:
        return True

    def _then(self, items: Callable[[], Iterable[Any]], length: Callable[[int], int | None] = int) -> Dataset:
        return Dataset(items, None if self._length is None else length(self._length), self.class_names)

    def map(
        self, map_func: Callable[..., Any], num_parallel_calls: int | None = None, deterministic: bool | None = None
    ) -> Dataset:
        """Applies a function to each item, or to its parts if it is a tuple. The last two arguments are only hints."""

        def apply(item: Any) -> Any:
            result = map_func(*item) if isinstance(item, tuple) else map_func(item)
            result = tuple(result) if isinstance(result, list) else result
            return tree.map_structure(_as_numpy, result)

        return self._then(lambda: map(apply, self))

    def take(self, count: int) -> Dataset:
        """The first `count` items, or all for -1."""
        require_count("Dataset.take", "count", count, -1)
        return self if count < 0 else self._then(lambda: itertools.islice(self, count), lambda n: min(n, count))

    def skip(self, count: int) -> Dataset:
        require_count("Dataset.skip", "count", count, 0)
        return self._then(lambda: itertools.islice(self, count, None), lambda n: max(n - count, 0))

    def repeat(self, count: int | None = None) -> Dataset:
        """`count` passes as one, or no end of them for None or -1."""
        passes = -1 if count is None else count
        require_count("Dataset.repeat", "count", passes, -1)

        def items() -> Iterator[Any]:
            for _ in itertools.count() if passes < 0 else range(passes):
                item = _END
                for item in self:
                    yield item
                if item is _END:
                    return

        return self._then(items, lambda n: None if passes < 0 else n * passes)

    def cache(self) -> Dataset:
        """Keeps the first whole pass in memory."""
        kept: list[Any] = []

        def first() -> Iterator[Any]:
            seen = []
            for item in self:
                seen.append(item)
                yield item
            kept[:] = seen

        def copy(x: Any) -> Any:  # so that a later `map` may work in place
            return x.copy() if isinstance(x, np.ndarray) else x

        return self._then(lambda: (tree.map_structure(copy, item) for item in kept or first()))

    def prefetch(self, buffer_size: int = -1) -> Dataset:
        """Makes the next items on another thread. -1, which is `tf.data.AUTOTUNE`, means two."""
        require_count("Dataset.prefetch", "buffer_size", buffer_size, -1)

        def items() -> Iterator[Any]:
            source, pool = iter(self), ThreadPoolExecutor(1, initializer=follower())
            try:
                ahead = deque(pool.submit(next, source, _END) for _ in range(2 if buffer_size < 0 else buffer_size))
                while ahead and (item := ahead.popleft().result()) is not _END:
                    ahead.append(pool.submit(next, source, _END))
                    yield item
            finally:
                pool.shutdown(wait=False, cancel_futures=True)

        return self._then(items) if buffer_size else self

    def shuffle(self, buffer_size: int, seed: int | None = None, reshuffle_each_iteration: bool = True) -> Dataset:
        """Draws each item at random from the next `buffer_size`."""
        require_count("Dataset.shuffle", "buffer_size", buffer_size)
        seed, passes = new_seed() if seed is None else seed, itertools.count(step=int(reshuffle_each_iteration))

        def items() -> Iterator[Any]:
            generator, source = np.random.default_rng([seed, next(passes)]), iter(self)
            buffer = list(itertools.islice(source, buffer_size))
            while buffer:
                index = generator.integers(len(buffer))
                buffer[index], buffer[-1] = buffer[-1], buffer[index]
                yield buffer.pop()
                buffer += itertools.islice(source, 1)

        return self._then(items)

    def batch(self, batch_size: int, drop_remainder: bool = False) -> Dataset:
        require_count("Dataset.batch", "batch_size", batch_size)
        least = batch_size if drop_remainder else 1

        def items() -> Iterator[Any]:
            source = iter(self)
            while len(group := list(itertools.islice(source, batch_size))) >= least:
                yield tree.map_structure(_stack, *group)

        return self._then(items, lambda n: (n + batch_size - least) // batch_size)

    def unbatch(self) -> Dataset:
        def items() -> Iterator[Any]:
            for batch in self:
                arrays, structure = tree.take_apart(batch)
                yield from map(structure.unflatten, zip(*arrays, strict=True))

        return self._then(items, lambda _: None)
