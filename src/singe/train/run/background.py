"""A thread that writes a run's files in the order in which they were submitted."""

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


class BackgroundWriter:
    """Runs write jobs in order. After a failure it skips the rest, which may depend on that one."""

    def __init__(self, at_end: Work) -> None:
        """The thread calls `at_end` before it exits, even after a failure."""
        self.error: BaseException | None = None
        self._at_end = at_end
        self._jobs = queue.SimpleQueue[_Job]()
        self._last_put: threading.Event | None = None
        # A daemon, so that a second Ctrl-C can end the program even if the disk hangs.
        self._thread = threading.Thread(target=self._serve, name="singe-writer", daemon=True)
        self._thread.start()

    def offer(self, work: Work) -> bool:
        """Queue a small job unless the queue is full. This never waits."""
        has_room = self._jobs.qsize() < QUEUE_LIMIT
        if has_room:
            self._jobs.put(_Job(work))
        return has_room

    def put(self, work: Work) -> None:
        """Queue a job that is never dropped. It waits for the previous one, to limit memory."""
        self.wait()
        self._last_put = threading.Event()
        self._jobs.put(_Job(work, self._last_put))

    def wait(self) -> None:
        """Wait for the last job from `put`, and raise the error of any job that has failed."""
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
