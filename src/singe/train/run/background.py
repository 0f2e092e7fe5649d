"""The thread that writes a run's files, in the order in which they were asked for."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from typing import NamedTuple

Work = Callable[[], object]

QUEUE_LIMIT = 4096


class _Job(NamedTuple):
    work: Work | None
    done: threading.Event | None = None


class Background:
    """After a failure nothing more is written, so no file gets ahead of one that it relies on."""

    def __init__(self, at_end: Work) -> None:
        """`at_end` is the thread's last act, whatever has failed."""
        self.error: BaseException | None = None
        self._at_end = at_end
        self._jobs = queue.SimpleQueue[_Job]()
        self._last_put: threading.Event | None = None
        # A daemon, so that a second Ctrl-C can end a program whose disk does not answer.
        self._thread = threading.Thread(target=self._serve, name="singe-writer", daemon=True)
        self._thread.start()

    def offer(self, work: Work) -> bool:
        """Queue a small job unless the queue is full. This never waits."""
        has_room = self._jobs.qsize() < QUEUE_LIMIT
        if has_room:
            self._jobs.put(_Job(work))
        return has_room

    def put(self, work: Work) -> None:
        """Queue a job that must not be lost, once the last such job has let go of its memory."""
        self.wait()
        self._last_put = threading.Event()
        self._jobs.put(_Job(work, self._last_put))

    def wait(self) -> None:
        """Until what was `put` is done. Raises the error of any job that has failed."""
        if self._last_put is not None:
            self._last_put.wait()
        if self.error is not None:
            raise self.error

    def close(self, wait: bool = True) -> None:
        """End the thread when the queue is finished."""
        self._jobs.put(_Job(None))
        if wait:
            self._thread.join()

    def _serve(self) -> None:
        while self._do(self._jobs.get()):
            pass
        self._attempt(self._at_end)

    def _do(self, job: _Job) -> bool:
        if job.work is not None and self.error is None:
            self._attempt(job.work)
        if job.done is not None:
            job.done.set()
        return job.work is not None

    def _attempt(self, work: Work) -> None:
        try:
            work()
        except BaseException as error:
            self.error = self.error or error
