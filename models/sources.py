"""Where batches come from. Each kind of source hands the loop an epoch as blocks of rows in memory."""

import math
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Set
from contextlib import closing, suppress
from itertools import count, islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lamella.core import tree
from lamella.core.device import Array, to_host
from lamella.core.errors import ArgumentError, require, require_count
from lamella.core.state import current
from lamella.models import data as arrays
from lamella.models.data import Data, is_arraylike, is_plain, is_stored
from lamella.models.py_dataset import PyDataset, fetched
from lamella.models.sparse_data import SparseRows

BATCH_SIZE = 32
RUNS = 1024
"""A shuffled block from disk is drawn from this many places, since reading single rows is slow."""


class Block(NamedTuple):
    """The `rows` of `data`, in batches of `size`. Errors name `who`, and a row by its entry in `numbers`."""

    who: str
    data: Data
    rows: Any
    size: int
    numbers: Any = None

    def indices(self) -> Array:
        rows = range(1) if self.data.is_whole else self.rows
        return np.arange(rows.start, rows.stop, dtype=_index_type(rows.stop)) if isinstance(rows, range) else rows

    def taken(self) -> Data:
        if self.data.is_whole:
            return self.data
        return self.data.take(slice(self.rows.start, self.rows.stop) if isinstance(self.rows, range) else self.rows)

    def check_finite(self) -> None:
        self.data.check_finite(self.who, self.indices(), self.numbers)


Blocks: TypeAlias = Generator[Block, None, None]


def _index_type(rows: int) -> str:
    return "int32" if rows < 2**31 else "int64"


class Source:
    """Epochs of at most `limit` steps. `steps` is the length of the latest, or None if that is unknown."""

    steps: int | None
    seconds_per_step = math.inf
    resumes = False
    """Whether an epoch goes on from where `limit` stopped the last one, as in training."""
    shuffler: np.random.Generator | None = None
    weigh: Callable[[Data], Data] | None = None

    def __init__(self, who: str, size: int | None, limit: int | None) -> None:
        for name, value in ("batch_size", size), ("steps", limit):
            if value is not None:
                require_count(who, name, value)
        self.who, self.limit = who, limit

    def begin(self) -> Blocks:
        """Starts an epoch."""
        raise NotImplementedError

    def end(self) -> None:
        """Follows an epoch that raised no error."""

    def suspects(self) -> Block | None:
        """The rows likeliest to be refused, if all can be seen beforehand."""
        return None

    def _weighed(self, data: Data) -> Data:
        return self.weigh(data) if self.weigh else data

    def _order(self, length: int) -> Any:
        if self.shuffler is None:
            return range(length)
        order = np.arange(length, dtype=_index_type(length))
        self.shuffler.shuffle(order)
        return order


class Rows(Source):
    """The rows `span` of arrays. Those in memory are one block. As in Keras, a limit alone sets the batch size."""

    def __init__(self, who: str, data: Data, size: int | None, limit: int | None, span: range | None = None) -> None:
        super().__init__(who, size, limit)
        leaves = tree.flatten(data)
        self.stored, self.sparse = any(map(is_stored, leaves)), data.is_sparse
        left_on_host = current.device != "cpu" and any(isinstance(x, np.ndarray) for x in leaves)
        self.streamed = left_on_host and not (self.stored or self.sparse)
        self.data = data if self.stored or span is None else data.take(slice(span.start, span.stop))
        self.first, self.rows = (span.start, len(span)) if span else (0, len(leaves[0]))
        self.size = min(int(size or (math.ceil(self.rows / limit) if limit else BATCH_SIZE)), self.rows)
        self.block_rows, self.at, self.loaded = max(self.rows, 1), 0, -1
        if self.stored or self.streamed:
            row_bytes = sum(x.nbytes // len(x) for x in leaves) + 32  # with the indices that shuffle it
            self.piece_rows = max(arrays.BLOCK_BYTES // row_bytes // self.size, 1) * self.size
            self.block_rows = self.piece_rows if self.stored else self.block_rows
        self.steps = self._steps_left()

    def _steps_left(self) -> int:
        whole = math.ceil((self.rows - self.at) / self.size) if self.rows else 1
        return min(int(self.limit or whole), whole)

    def suspects(self) -> Block | None:
        if self.stored or self.sparse:
            return None
        self.data, self.weigh = self._weighed(self.data), None
        rows = self.data.extreme_rows(self.size)
        return self._sent(self.data, rows) if self.streamed else Block(self.who, self.data, rows, self.size)

    def _sent(self, data: Data, rows: Any) -> Block:
        """Some rows of data that is too large for the GPU, copied there."""
        rows = np.asarray(rows)
        return Block(self.who, data.take(rows).on_device(), np.arange(len(rows), dtype="int32"), self.size, rows)

    def begin(self) -> Blocks:
        if not (self.resumes and 0 < self.at < self.rows):
            self.at, self.loaded = 0, -1
            if self.stored and self.shuffler:
                self.run = max(self.block_rows // RUNS, 1)
                self.runs, self.shift = self._order(self.rows // self.run), self.shuffler.integers(self.rows)
        self.steps = self._steps_left()
        start, self.at = self.at, min(self.at + self.steps * self.size, self.rows)
        return self._blocks(start, self.at)

    def _blocks(self, start: int, stop: int) -> Blocks:
        for index in range(start // self.block_rows, max(math.ceil(stop / self.block_rows), 1)):
            first = index * self.block_rows
            if index != self.loaded:
                self.block, self.loaded = self._load(first, min(first + self.block_rows, self.rows)), index
            block = self.block._replace(rows=self.block.rows[max(start - first, 0) : stop - first])
            if self.streamed:  # in the order that they would have on the device, so the results are the same
                for at in range(0, len(block.rows), self.piece_rows):
                    yield self._sent(block.data, block.rows[at : at + self.piece_rows])
            else:
                yield from self._batches(block) if self.sparse else [block]

    def _batches(self, block: Block) -> Blocks:
        """Each as a block of its own, since they differ in their numbers of entries."""
        for start in range(0, max(len(block.rows), 1), max(self.size, 1)):
            rows = np.asarray(block.rows[start : start + self.size], "int64")
            if any(isinstance(x, SparseRows) and x.shape == (len(rows),) * 2 for x in tree.flatten(block.data.x)):
                rows = np.sort(rows)  # it may be a whole graph, whose columns would not follow a shuffle
            data = super()._weighed(block.data.take(rows)).whole()
            numbers = rows if block.numbers is None else block.numbers[rows]
            yield Block(self.who, data, range(len(rows)), len(rows), numbers)

    def _weighed(self, data: Data) -> Data:
        return data if self.sparse else super()._weighed(data)  # sparse targets are written out a batch at a time

    def _load(self, start: int, stop: int) -> Block:
        if not self.stored:
            return Block(self.who, self._weighed(self.data), self._order(self.rows), self.size)
        numbers = np.arange(start, stop)
        if self.shuffler:  # whole runs trade places, and the shift moves their edges from one pass to the next
            runs, within = np.divmod(numbers[: max(len(self.runs) * self.run - start, 0)], self.run)
            numbers[: len(runs)] = self.runs[runs].astype("int64") * self.run + within
            numbers = np.sort((numbers + self.shift) % self.rows)
        numbers += self.first
        stretches = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)

        def read(array: Any) -> Array:
            if isinstance(array, SparseRows):
                return array[numbers]
            pieces = [array[run[0] : run[-1] + 1] for run in stretches]
            return np.concatenate([piece if is_stored(array) else to_host(piece) for piece in pieces])

        data = self._weighed(Data.of(self.who, *tree.map_structure(read, self.data), lazily=self.sparse))
        return Block(self.who, data, self._order(len(numbers)), self.size, numbers)


class Stream(Source):
    """An iterable of batches, each `x`, `(x, y)` or `(x, y, sample_weight)`. Nothing is read ahead."""

    def __init__(self, who: str, batches: Any, size: int | None, limit: int | None) -> None:
        super().__init__(who, size, limit)
        self.batches, self.size, self.sizes = batches, size, list[int]()
        self.rest: Iterator[Any] | None = None
        self.position, self.length = 0, self._length()
        self.steps = self._steps_left()

    def _length(self) -> int | None:
        with suppress(TypeError, NotImplementedError):  # how tf.data and PyTorch say that they do not know
            return len(self.batches)
        return None

    def _steps_left(self) -> int | None:
        known = [self.limit, self.length and max(self.length - self.position, 0)]
        return min((int(steps) for steps in known if steps), default=None)

    def begin(self) -> Blocks:
        if not (self.resumes and self.limit) or self.position == self._length():
            self.rest, self.position, self.length = None, 0, self._length() or self.length
        self.steps = self._steps_left()
        return self._blocks()

    def _blocks(self) -> Blocks:
        done, resumed = 0, self.rest is not None
        with closing(self._numbered()) as batches:
            for number, batch in batches:
                done, self.position = done + 1, self.position + 1
                yield self._block(f"{self.who} (batch {number})", batch)
        if done == self.limit:
            return
        if (self.limit and self.rest is self.batches) or not (done or resumed):
            raise ValueError(
                f"{self.who} got {done} batches from a {type(self.batches).__name__} before it ran out, but expected "
                f"{self.limit or 'at least one'}.\nA generator can be read only once: make it endless and pass the "
                "number of steps, or pass an object whose `__iter__` starts afresh. Check too that there is any data."
            )
        self.rest, self.position, self.length = None, 0, self.position
        if not done:  # the last epoch took the last batch
            yield from self._blocks()

    def _numbered(self) -> Generator[tuple[int, Any], None, None]:
        self.rest = iter(self.batches) if self.rest is None else self.rest
        yield from enumerate(islice(self.rest, self.limit), self.position)

    def _block(self, who: str, batch: Any) -> Block:
        parts = batch if isinstance(batch, tuple | list) and not tree.is_numbers(batch) else (batch,)
        require(1 <= len(parts) <= 3, who, "a batch", f"{len(parts)} parts", "x, (x, y) or (x, y, sample_weight)")
        data = Data.of(who, *(parts[:1] if self.who == "predict" else parts))
        rows = data.rows
        self.sizes = [*self.sizes, rows][:2]
        if self.size and (
            rows > self.size or (len(self.sizes) == 2 and self.size not in self.sizes)
        ):  # one may be short
            raise ArgumentError(
                f"{who} got {rows} rows, but expected the batch_size, {self.size}.\n"
                "Leave `batch_size` out: data that comes in batches sets its own."
            )
        return Block(who, self._weighed(data), range(rows), rows)


class Indexed(Stream):
    """A `PyDataset`. Only this epoch's batches are fetched, so no worker runs beside its hooks."""

    def _length(self) -> int | None:
        return self.batches.num_batches  # type: ignore[no-any-return]

    def begin(self) -> Blocks:
        self.batches.on_epoch_begin()
        return super().begin()

    def end(self) -> None:
        self.batches.on_epoch_end()

    def _numbered(self) -> Generator[tuple[int, Any], None, None]:
        if self.rest is None:
            length = self._length()
            self.rest = count() if length is None else map(int, self._order(length))
        return fetched(self.batches, islice(self.rest, self.limit))


def is_stream(x: Any) -> bool:
    """Lists and dicts are several inputs, not several batches."""
    plain = list, tuple, range, str, bytes, Mapping, Set
    if isinstance(x, PyDataset):
        return True
    return not (is_arraylike(x) or hasattr(x, "shape") or isinstance(x, plain)) and isinstance(x, Iterable)


def is_one_batch(x: Any, size: Any) -> bool:
    """Whether it is arrays, or a list or dict of them, that are ready as they are and need no cutting."""
    parts = x.values() if type(x) is dict else x if type(x) in (list, tuple) else [x]
    rows, size = {len(part) if is_plain(part) else 0 for part in parts}, BATCH_SIZE if size is None else size
    return len(rows) == 1 and type(size) is int and 0 < rows.pop() <= size


def source_of(who: str, x: Any, y: Any, sample_weight: Any, size: int | None, limit: int | None) -> Source:
    if not is_stream(x):
        return Rows(who, Data.of(who, x, y, sample_weight, lazily=True), size, limit)
    for name, value in ("y", y), ("sample_weight", sample_weight):
        if value is not None:
            raise ArgumentError(
                f"{who} got `{name}` beside a {type(x).__name__}, but expected it in the batches.\n"
                "Make each batch (x, y) or (x, y, sample_weight)."
            )
    return (Indexed if isinstance(x, PyDataset) else Stream)(who, x, size, limit)


def check_stream(source: Source, shuffle: bool | None, epochs: int) -> None:
    """What `fit` cannot do with batches that come in an order of their own."""
    if not isinstance(source, Stream) or (isinstance(source, Indexed) and source.length is not None):
        return
    if isinstance(source.batches, Generator) and epochs > 1 and not source.limit:
        raise ValueError(
            f"{source.who} got a generator for several epochs, but it can be read only once.\nMake it endless and "
            "pass `steps_per_epoch` or `validation_steps`, or pass an object whose `__iter__` starts afresh."
        )
    if shuffle:
        name = type(source.batches).__name__
        warnings.warn(f"fit cannot shuffle a {name}. Shuffle it yourself, and leave `shuffle` out.", stacklevel=3)
