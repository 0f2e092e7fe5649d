"""What all programs share: the driver, the worker threads and the arena."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from singe.compiler.cpu import abi, target
from singe.compiler.cpu.runtime import buffers, cores, linking
from singe.compiler.cpu.runtime.workspace import SharedWorkspace, Workspace

_POINTER, _INT = ctypes.c_void_p, ctypes.c_int64


class ThreadPool:
    """Callers hold `lock` while they use it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.threads = 0
        self.arena = SharedWorkspace()
        self._sleepers: list[threading.Lock] = []
        self._is_running = False
        self._has_workers = False

    def run(
        self,
        table: int,
        rows: int,
        slots: int | bytes,
        scratch: Workspace,
        in_parallel: bool,
        cursor: int = 0,
        tallies: int = 0,
    ) -> None:
        """Run a table with the GIL released. `scratch` is what each thread needs.

        `driver.generate` says what `cursor` and `tallies` are. By default a run starts at row 0.
        """
        if not self.threads:
            self._set_up()
        block = self._scratch.borrow(scratch)
        self._shared[abi.SCRATCH] = block.address
        self._shared[abi.SCRATCH_STEP] = block.size
        if not cursor:
            self._shared[abi.ROW_NUMBER], cursor = 0, self._shared_address + 8 * abi.ROW_NUMBER
        try:
            if in_parallel:
                self._is_running = True
                self._wake()
            self._run(self._shared_address, table, rows, slots, cursor, tallies)
        finally:
            self._is_running = False

    def _set_up(self) -> None:
        threads = cores.thread_count()
        self._run, self._work = _driver()
        words = abi.RANGES + threads * abi.LINE
        memory, self._shared_address = buffers.allocate((words,), np.dtype(np.int64))
        memory[:] = 0
        self._shared = memory.data
        self._shared[abi.THREADS] = threads
        self._shared[abi.YIELD] = ctypes.cast(_yield_function(), _POINTER).value or 0
        self._scratch = SharedWorkspace(threads)
        self.threads = threads

    def _wake(self) -> None:
        if not self._has_workers:
            self._has_workers = True
            for number in range(1, self.threads):
                worker = threading.Thread(
                    None, self._serve, f"singe-{number}", (number,), daemon=True
                )
                try:
                    worker.start()
                except RuntimeError:  # the system allows no more, and the others do its tasks
                    break
        while self._sleepers:
            try:
                self._sleepers.pop().release()
            except IndexError:  # a worker took the last one first
                break

    def _serve(self, number: int) -> None:
        """Spin in native code while there is work; sleep here, on a lock, when there is none."""
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            self._work(self._shared_address, number)
            self._sleepers.append(alarm)
            if self._is_running:  # a program began while this thread waited for the GIL
                self._wake()
            alarm.acquire()


@functools.cache
def _driver() -> tuple[Callable[..., Any], Callable[..., Any]]:
    library = linking.driver_library(target.host())
    # Workers may still be spinning in this code while the interpreter tears its modules down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    run, work = library.addresses["run"], library.addresses["work"]
    return (
        ctypes.CFUNCTYPE(None, _POINTER, _POINTER, _INT, _POINTER, _POINTER, _POINTER)(run),
        ctypes.CFUNCTYPE(None, _POINTER, _INT)(work),
    )


def _yield_function() -> Any:
    if os.name == "posix":
        return ctypes.CDLL(None).sched_yield
    return ctypes.CDLL("kernel32").SwitchToThread


current = ThreadPool()


def _start_afresh() -> None:
    """A forked child has none of the workers."""
    global current
    current.lock.release()
    current = ThreadPool()


if hasattr(os, "register_at_fork"):
    # The lock also covers compiling, so the child never inherits LLVM in the middle of a call.
    os.register_at_fork(
        before=lambda: current.lock.acquire(),
        after_in_parent=lambda: current.lock.release(),
        after_in_child=_start_afresh,
    )
