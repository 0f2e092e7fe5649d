"""The parent's side of the worker processes. `worker.py` is the child's side.

Each process is driven by one `prefetch` thread, which requests a batch at a time and unpickles it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
import multiprocessing.util
import pickle
import signal
import sys
import warnings
from collections.abc import Generator, Iterator
from typing import Any

from singe.backends import devices
from singe.core.errors import ArgumentError, ArgumentTypeError, SingeError
from singe.data import batching
from singe.data.dataset import describe
from singe.data.loader import prefetch, worker
from singe.data.loader.epoch import Epoch

_HOST_DEVICES = ("cpu", "numpy", "torch")
_SECONDS_BETWEEN_CHECKS = 0.5


class WorkerError(SingeError, RuntimeError):
    """A worker process could not start, or ended before its work was done."""


class WorkerTraceback(Exception):
    """The text of a traceback in a worker process, since its frames cannot be sent."""


def in_order(epoch: Epoch, numbers: range, count: int) -> Generator[Any, None, None]:
    """The epoch's batches. However the generator ends, no process outlives it."""
    if multiprocessing.current_process().daemon:
        raise ArgumentError(
            "DataLoader: this is a daemon process, such as a Pool's, and may start no others. "
            "Use processes=False."
        )
    # A forked child cannot use its parent's GPU, so batches cross in host memory.
    default, target = devices.backend_of(None).device, epoch.device
    if default not in _HOST_DEVICES:
        default, target = "cpu", target or default
    epoch = dataclasses.replace(epoch, device=None)
    pickled = None if _forks() else _pickled(epoch)

    children: list[_WorkerProcess] = []
    # If an epoch is left unfinished, this runs before multiprocessing waits for children at exit.
    end_all = multiprocessing.util.Finalize(None, _end, (children,), exitpriority=0)
    try:
        for _ in range(count):
            children.append(_WorkerProcess(epoch, pickled, default))
            children[-1].start()
        with contextlib.closing(prefetch.in_order(children, numbers)) as batches:
            for batch in batches:
                yield batching.moved(batch, target)
    finally:
        end_all()
        for child in children:
            child.close()


def _forks() -> bool:
    """Forking starts at once, shares memory and needs no pickling, but only Linux allows it."""
    return sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) != "spawn"


def _pickled(epoch: Epoch) -> bytes:
    try:
        return pickle.dumps(epoch, pickle.HIGHEST_PROTOCOL)
    except Exception as error:  # pickling runs the object's own code
        raise ArgumentTypeError(
            f"DataLoader: the dataset or the batcher cannot be pickled for a worker process "
            f"({error}). {worker.PICKLING_ADVICE}"
        ) from error


def _end(children: list[_WorkerProcess]) -> None:
    for child in children:
        child.stop()
    for child in children:
        child.wait()


class _WorkerProcess:
    def __init__(self, epoch: Epoch, pickled: bytes | None, device: str) -> None:
        context: Any = multiprocessing.get_context("fork" if pickled is None else "spawn")
        self._epoch, self._unsent = epoch, pickled
        self._connection, self._far_end = context.Pipe()
        self._progress = context.RawValue("q", worker.STARTING)
        # A spawned child gets the epoch later: start() would hang if it died while reading it.
        inherited = epoch if pickled is None else None
        self._process = context.Process(
            target=worker.run,
            args=(self._far_end, self._progress, inherited, worker.ParentInfo.here(device)),
            name="singe-data",
        )

    def start(self) -> None:
        if self._unsent is not None and sys.platform != "win32":
            from multiprocessing import resource_tracker

            resource_tracker.ensure_running()  # or start() would, and unblock the signals
        try:
            with _signals_held(), warnings.catch_warnings():
                # Python 3.12 warns about forking with any thread alive. singe's are safe.
                warnings.filterwarnings("ignore", ".*is multi-threaded", DeprecationWarning)
                self._process.start()
        except OSError as error:
            raise WorkerError(
                f"DataLoader: cannot start a worker process: {error}. Use fewer workers."
            ) from error
        finally:
            self._far_end.close()

    def make(self, number: int) -> Any:
        try:
            if self._unsent is not None:
                self._connection.send_bytes(self._unsent)
                self._unsent = None
            self._connection.send(number)
            # A process that the dataset forked may keep a dead worker's end of the pipe open.
            while not self._connection.poll(_SECONDS_BETWEEN_CHECKS):
                if not self._process.is_alive():
                    raise EOFError
            answer = self._connection.recv_bytes()
        except (EOFError, OSError):
            raise self._death(number) from None
        try:
            result, traceback = pickle.loads(answer)
        except Exception as error:
            raise worker.unsendable(self._epoch, number, error) from error
        if traceback is not None:
            raise result from WorkerTraceback(f"in the worker process:\n{traceback.rstrip()}")
        return result

    def stop(self) -> None:
        """Kill the process. It has no state to save."""
        if self._process.pid is not None:
            self._process.kill()

    def wait(self) -> None:
        if self._process.pid is not None:
            self._process.join()

    def close(self) -> None:
        self._connection.close()

    def _death(self, number: int) -> WorkerError:
        self.stop()  # it may only have closed the pipe
        self.wait()
        status, index, advice = self._process.exitcode, self._progress.value, ""
        if status is None or status >= 0:
            how = "ended" if status is None else f"exited with status {status}"
        else:
            names = {known.value: known.name for known in signal.Signals}
            how = f"was killed by {names.get(-status, f'signal {-status}')}"
            if names.get(-status) == "SIGKILL":
                advice = " If memory ran out, use fewer workers or smaller batches."
        if index >= 0:
            when = f"while reading {describe(self._epoch.dataset, index)}"
        elif index == worker.STARTING:
            when = "as it started"
            advice = advice or (
                " A spawned worker imports the main script, so that must be a file and do its work"
                ' under `if __name__ == "__main__":`.'
            )
        else:
            when = f"before delivering {self._epoch.items_of(number)}"
        return WorkerError(f"DataLoader: a worker process {how} {when}.{advice}")


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    """Block signals while a child starts. It inherits the mask, and sets its handlers first."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, worker.HELD_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
