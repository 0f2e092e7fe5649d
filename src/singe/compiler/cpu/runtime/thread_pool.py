"""What all programs share: the driver, the worker threads and the lanes of temporary memory."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Protocol

import numpy as np

from singe.compiler.cpu.abi import LINE, MOST_JOBS, Board, Job
from singe.compiler.cpu.runtime import buffers, cores, native
from singe.compiler.cpu.runtime.workspace import Lane
from singe.core.backend import Array

compiling = threading.RLock()
"""Held while code is generated or loaded."""


class Runnable(Protocol):
    header: Array
    in_parallel: bool


class ThreadPool:
    """Any number of threads may use it at once. A call begins by taking a `lane`."""

    claim: Callable[..., int]

    def __init__(self) -> None:
        self.threads = 0
        self.idle_lanes: list[Lane] = []
        self._sleepers: list[threading.Lock] = []
        self._unstarted: list[int] = []

    def lane(self) -> Lane:
        """One that no other call is using. The caller appends it to `idle_lanes` afterwards."""
        try:
            return self.idle_lanes.pop()
        except IndexError:
            pass
        if not self.threads:
            with compiling:
                self.threads = self.threads or self._set_up(cores.thread_count())
        return Lane(self.threads)

    def run(
        self,
        table: Runnable,
        workspace: Array,
        cursor: Array,
        inputs: list[Array],
        cached: list[Array],
        outputs: list[Array],
        tallies: Array | None = None,
    ) -> int:
        """Run a table, as the entry's `call` does."""
        if table.in_parallel and (self._sleepers or self._unstarted):
            self._wake()
        return self._call(table.header, workspace, cursor, tallies, inputs, cached, outputs)

    def _set_up(self, threads: int) -> int:
        jobs = min(threads, MOST_JOBS) if threads > 1 else 0
        first, each = Board.CROWDED + -(-threads // LINE) * LINE, Job.RANGES + threads * LINE
        self._board = board = buffers.allocate((first + jobs * each,), np.dtype(np.int64))
        board[:] = 0
        board[Board.THREADS], board[Board.JOBS] = threads, jobs
        board[Board.FIRST_JOB], board[Board.JOB_WORDS] = first, each
        board[Board.YIELD], board[Board.NAP], board[Board.NAP_LENGTH] = _waiting()
        native.keep_for_ever(board)
        self.claim, self._call, self._work = native.functions(board)
        self._unstarted = list(range(threads - 1, 0, -1))
        return threads

    def _wake(self) -> None:
        try:
            while self._unstarted:
                number = self._unstarted.pop()
                name = f"singe-{number}"
                threading.Thread(None, self._serve, name, (number,), daemon=True).start()
            while self._sleepers:
                self._sleepers.pop().release()
        except IndexError:  # another thread took the last one first
            pass
        except RuntimeError:  # the system allows no more threads, and the others do their tasks
            self._unstarted = []

    def _serve(self, number: int) -> None:
        """Spin in native code while there is work; sleep here, on a lock, when there is none."""
        alarm, board = threading.Lock(), self._board
        alarm.acquire()
        while True:
            self._work(buffers.address_of(board), number)
            self._sleepers.append(alarm)
            if board[Board.CALLERS]:  # a program began while this thread waited for the GIL
                self._wake()
            alarm.acquire()


def _waiting() -> tuple[int, int, int]:
    """The system's functions to offer the core and to sleep, and a millisecond for the second."""
    if os.name == "posix":
        system = ctypes.CDLL(None)
        return native.address(system.sched_yield), native.address(system.usleep), 1000
    system = ctypes.CDLL("kernel32")
    return native.address(system.SwitchToThread), native.address(system.Sleep), 1


current = ThreadPool()


def _before_fork() -> None:
    """The child must not inherit LLVM, or a pool of arrays, in the middle of a call."""
    compiling.acquire()
    buffers.lock.acquire()


def _after_fork() -> None:
    buffers.lock.release()
    compiling.release()


def _start_afresh() -> None:
    """A forked child has none of the workers."""
    global current
    current = ThreadPool()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_start_afresh
    )
