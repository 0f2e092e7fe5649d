"""Running a function ahead of its consumer on worker threads, in order."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_AHEAD_PER_WORKER = 2


def in_threads(
    function: Callable[[T], R], tasks: Iterable[T], workers: int
) -> Generator[R, None, None]:
    """`map(function, tasks)`. However the generator ends, no thread outlives it."""
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(workers, thread_name_prefix="singe-data")
    try:
        submitted = (pool.submit(function, task) for task in tasks)
        pending = collections.deque(itertools.islice(submitted, workers * _AHEAD_PER_WORKER))
        while pending:
            result = pending.popleft().result()
            pending.extend(itertools.islice(submitted, 1))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)
