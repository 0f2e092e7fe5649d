"""The main loop of a worker process."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

import numpy as np

from singe.backends import devices
from singe.core import dtypes
from singe.core.errors import ArgumentTypeError
from singe.data.loader.epoch import IN_BATCHER, Epoch
from singe.tensor.random import stream

STARTING = IN_BATCHER - 1
"""The value of `progress` until the worker is ready. After that it is the item's index."""

HELD_SIGNALS = (signal.SIGINT, signal.SIGTERM)
PICKLING_ADVICE = (
    "Define its classes and functions at the top level of a module, or use processes=False."
)

_PR_SET_PDEATHSIG = 1
_SECONDS_BETWEEN_CHECKS = 0.2


class ParentInfo(NamedTuple):
    """The settings of the parent process that a worker needs."""

    device: str
    dtype: dtypes.DType
    pid: int
    handles_sigterm: bool
    started_by_main_thread: bool

    @classmethod
    def here(cls, device: str) -> ParentInfo:
        handles = signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
        is_main = threading.current_thread() is threading.main_thread()
        return cls(device, dtypes.default_float(), os.getpid(), handles, is_main)


def run(connection: Connection, progress: Any, epoch: Epoch | None, parent: ParentInfo) -> None:
    """Answer each batch number with `(batch, None)` or `(error, traceback)`, pickled."""
    # Don't collect inherited objects: that would run their finalizers and copy shared pages.
    gc.freeze()
    _leave_signals_to_parent(parent)
    _die_with_parent(parent)
    inherited_streams = _reopen_streams()  # noqa: F841  (freeing them would flush them again)
    devices.set_default_device(parent.device)
    dtypes.set_default_dtype(parent.dtype)

    def on_item(index: int) -> None:
        progress.value = index

    with contextlib.suppress(EOFError, OSError):  # the parent is gone
        try:
            epoch = epoch or _received(connection.recv_bytes())
        except ArgumentTypeError as error:
            while True:
                connection.recv()
                connection.send_bytes(_failure(error))
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # its OpenMP threads do not survive a fork
        while True:
            on_item(IN_BATCHER)
            number = connection.recv()
            try:
                _seed_global_generators(epoch, number)
                answer = _success(epoch, number, epoch.batch(number, on_item))
            except BaseException as error:
                answer = _failure(error)
            connection.send_bytes(answer)


def unsendable(epoch: Epoch, number: int, error: Exception) -> ArgumentTypeError:
    return ArgumentTypeError(
        f"DataLoader: the batch of {epoch.items_of(number)} cannot be pickled to leave its worker "
        f"process ({error}). {PICKLING_ADVICE}"
    )


def _received(pickled: bytes) -> Epoch:
    try:
        epoch: Epoch = pickle.loads(pickled)
    except Exception as error:  # as for a class that only a notebook's __main__ has
        raise ArgumentTypeError(
            f"DataLoader: a worker process cannot unpickle the dataset or the batcher ({error}). "
            f"{PICKLING_ADVICE}"
        ) from error
    return epoch


def _success(epoch: Epoch, number: int, batch: Any) -> bytes:
    try:
        return pickle.dumps((batch, None), pickle.HIGHEST_PROTOCOL)
    except Exception as error:  # pickling runs the object's own code
        raise unsendable(epoch, number, error) from error


def _failure(error: BaseException) -> bytes:
    return pickle.dumps((error, "".join(traceback.format_exception(error))))


def _seed_global_generators(epoch: Epoch, number: int) -> None:
    """Forked workers would otherwise all repeat the same draws, in every epoch."""

    def seed_for(library: str) -> int:
        return stream.derived(library, *epoch.labels, number).seed % 2**64

    random.seed(seed_for("python"))
    np.random.seed(divmod(seed_for("numpy"), 2**32))
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed_for("torch"))


def _leave_signals_to_parent(parent: ParentInfo) -> None:
    """Ctrl-C and schedulers signal every process of a job, but the parent may want more batches."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Not SIG_IGN, which the programs that a dataset runs would inherit.
    on_sigterm = (lambda *_: None) if parent.handles_sigterm else signal.SIG_DFL
    signal.signal(signal.SIGTERM, on_sigterm)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, HELD_SIGNALS)


def _die_with_parent(parent: ParentInfo) -> None:
    # prctl works even if an item holds the GIL, but it fires when the parent *thread* ends.
    if sys.platform == "linux" and parent.started_by_main_thread:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    threading.Thread(target=_exit_when_orphaned, args=(parent.pid,), daemon=True).start()


def _exit_when_orphaned(parent_id: int) -> NoReturn:
    process = multiprocessing.parent_process()
    assert process is not None
    # is_alive() watches a pipe, which the parent's other forked children also hold open.
    while process.is_alive() and (sys.platform == "win32" or os.getppid() == parent_id):
        process.join(_SECONDS_BETWEEN_CHECKS)
    os._exit(1)


def _reopen_streams() -> object:
    """Another thread, such as a display's, may have held the old streams' locks at the fork."""
    inherited = sys.stdout, sys.stderr
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        with contextlib.suppress(OSError):  # a program with no console
            # Line-buffered, since a worker is killed without a chance to flush.
            fresh = os.fdopen(descriptor, "w", 1, errors="backslashreplace", closefd=False)
            setattr(sys, name, fresh)
    return inherited
