"""Making batches ahead of their consumer on threads, in order."""

from __future__ import annotations

import atexit
import collections
import itertools
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, Protocol, TypeAlias

ItemCallback: TypeAlias = Callable[[int], None]
"""Called with an item's index just before the item is read."""

_Answer: TypeAlias = "queue.SimpleQueue[tuple[Any, BaseException | None]]"

_AHEAD_PER_WORKER = 2
_SECONDS_TO_FINISH_AN_ITEM = 5.0


class Worker(Protocol):
    def make(self, number: int) -> Any:
        """One batch."""

    def stop(self) -> None:
        """Called from another thread, to make `make` return or raise soon."""


class _Stopped(Exception):
    pass


class ThreadWorker:
    """A worker that makes its batches in this process, and can stop between items."""

    def __init__(self, make: Callable[[int, ItemCallback], Any]) -> None:
        self._make = make
        self._is_stopped = False

    def make(self, number: int) -> Any:
        return self._make(number, self._check)

    def stop(self) -> None:
        self._is_stopped = True

    def _check(self, _index: int) -> None:
        if self._is_stopped:
            raise _Stopped


def in_order(workers: Sequence[Worker], numbers: Iterable[int]) -> Generator[Any, None, None]:
    """The batches with these numbers. However the generator ends, it stops the workers."""
    requests: queue.SimpleQueue[tuple[int, _Answer] | None] = queue.SimpleQueue()
    # Daemons, so that an item that never returns cannot keep the program from exiting.
    threads = [
        threading.Thread(target=_serve, args=(worker, requests), name="singe-data", daemon=True)
        for worker in workers
    ]

    def request(number: int) -> _Answer:
        answer: _Answer = queue.SimpleQueue()
        requests.put((number, answer))
        return answer

    def stop() -> None:
        for worker in workers:
            worker.stop()
            requests.put(None)
        deadline = time.monotonic() + _SECONDS_TO_FINISH_AN_ITEM
        for thread in threads:
            # The garbage collector may close the generator from one of its own threads.
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    # A thread that is still in native code when the interpreter shuts down can crash it.
    atexit.register(stop)
    try:
        for thread in threads:
            thread.start()
        answers = map(request, numbers)
        pending = collections.deque(itertools.islice(answers, len(workers) * _AHEAD_PER_WORKER))
        while pending:
            batch, error = pending.popleft().get()
            if error is not None:
                raise error
            pending.extend(itertools.islice(answers, 1))
            yield batch
    finally:
        atexit.unregister(stop)
        stop()


def _serve(worker: Worker, requests: queue.SimpleQueue[tuple[int, _Answer] | None]) -> None:
    for number, answer in iter(requests.get, None):
        try:
            answer.put((worker.make(number), None))
        except BaseException as error:
            answer.put((None, error))
