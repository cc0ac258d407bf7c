"""Batches that are made on demand, by number, and the threads that make them ahead of time."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from numbers import Integral
from typing import Any

from lamella.core.device import follower
from lamella.core.errors import require


class PyDataset:
    """Define `__getitem__(index)`, which gives one batch, and `__len__` or `num_batches`.

    Args:
        workers: With more than one, that many threads make batches while the model works.
        use_multiprocessing: Refused if true.
        max_queue_size: How many batches are made ahead, at most.
    """

    workers, use_multiprocessing, max_queue_size = 1, False, 10  # for a subclass that does not call `__init__`

    def __init__(self, workers: int = 1, use_multiprocessing: bool = False, max_queue_size: int = 10) -> None:
        self.workers, self.use_multiprocessing, self.max_queue_size = workers, use_multiprocessing, max_queue_size
        _check(self)

    def __getitem__(self, index: int) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define `__getitem__(index)`, to give one batch.")

    @property
    def num_batches(self) -> int | None:
        """None if there is no end."""
        if not hasattr(self, "__len__"):
            raise NotImplementedError(f"{type(self).__name__} must define `__len__` or the property `num_batches`.")
        return int(self.__len__())

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in islice(count(), self.num_batches))

    def on_epoch_begin(self) -> None: ...
    def on_epoch_end(self) -> None: ...


def _check(dataset: PyDataset) -> None:
    who, processes = type(dataset).__name__, dataset.use_multiprocessing
    require(not processes, who, "use_multiprocessing", processes, "False: lamella's workers are threads")
    for name, least in ("workers", 0), ("max_queue_size", 1):
        value = getattr(dataset, name)
        require(isinstance(value, Integral) and int(value) >= least, who, name, value, f"an integer from {least} up")


def fetched(dataset: PyDataset, indices: Iterable[int]) -> Generator[tuple[int, Any], None, None]:
    """Each index with its batch, in order. Closing this waits for the workers."""
    _check(dataset)
    if dataset.workers <= 1:
        yield from ((index, dataset[index]) for index in indices)
        return
    pool = ThreadPoolExecutor(dataset.workers, "lamella-data", follower())
    try:
        jobs = ((index, pool.submit(dataset.__getitem__, index)) for index in indices)
        ahead = deque(islice(jobs, dataset.max_queue_size))
        while ahead:
            index, job = ahead.popleft()
            batch = job.result()
            ahead.extend(islice(jobs, 1))
            yield index, batch
    finally:
        pool.shutdown(cancel_futures=True)


Sequence = PyDataset
