"""Keeps ranks in sync and shares their failures, on MPI or `torch.distributed`.

Each collective starts with a handshake: an all-gather of headers, in which every rank states the
operation that it is about to run. A rank that has raised or is exiting states that instead, so the
others need not wait for the timeout. A header has room for a short note, which holds the cause of a
failure or the whole payload of a small collective.
"""

from __future__ import annotations

import abc
import atexit
import contextlib
import enum
import functools
import math
import os
import struct
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from singe.compiler.cpu.runtime import block_pool
from singe.core.backend import Array
from singe.core.ops import Shape
from singe.tensor.base import Tensor
from singe.train.distributed.group.base import SUMMABLE, GroupError, GroupTimeout, ProcessGroup
from singe.train.distributed.group.shared_memory import SharedMemoryAllReduce

_GRACE_SECONDS = 10.0
"""How long a failed rank waits to tell the others, before it lets the launcher kill them."""
_HEAD = struct.Struct("<4q")
_ALL_NOTES_BYTES = 2**15
_NOTE_BYTES = (256, 2048)
"""The minimum and maximum size of one rank's note."""


class Intent(enum.IntEnum):
    BROADCAST = 0
    SUM = 1
    FINISH = 2
    FAIL = 3
    EXIT = 4


class Header(NamedTuple):
    """The message that a rank sends in a handshake."""

    intent: int
    length: int = 0
    dtype: int = 0
    """An index into `SUMMABLE`."""
    gpu: int = 0
    """An id of the GPU that holds the buffer, or 0 if the sum cannot be done on GPUs."""
    note: bytes = b""

    def __str__(self) -> str:
        if self.intent == Intent.SUM:
            return f"is summing {self.length:,} values of {SUMMABLE[self.dtype]}"
        return "is at a broadcast" if self.intent == Intent.BROADCAST else "has finished"


def timeout_message(who: str, seconds: float) -> str:
    return (
        f"{who} timed out after {seconds:g} s: another rank is silent. It may be stuck, cut off, "
        "or not making the same calls to fit and evaluate. If it is only slow, raise SINGE_TIMEOUT."
    )


def add_rows(rows: Sequence[Array], total: Array) -> None:
    """Sum `rows` into `total`, in rank order."""
    with np.errstate(all="ignore"):  # the learner reports non-finite values
        np.add(rows[0], rows[1], out=total)
        for row in rows[2:]:
            total += row


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # None, or closed
            stream.flush()


def has_crashed() -> bool:
    """Whether an uncaught exception is ending the program. Python has printed it."""
    return hasattr(sys, "last_value")


class Deadline:
    def __init__(self, rank: int, seconds: float) -> None:
        self._rank, self._seconds, self._start = rank, seconds, time.monotonic()

    def check(self) -> float:
        """Return the seconds waited so far, or raise if the deadline has passed."""
        waited = time.monotonic() - self._start
        if waited > self._seconds:
            raise GroupTimeout(timeout_message(f"rank {self._rank}", self._seconds))
        return waited


class MultiProcessGroup(ProcessGroup, abc.ABC):
    def __init__(self, rank: int, size: int, local_rank: int, timeout: float) -> None:
        self.rank, self.size, self.local_rank = rank, size, local_rank
        self._timeout = timeout
        self._note_size = min(max(_ALL_NOTES_BYTES // size, _NOTE_BYTES[0]), _NOTE_BYTES[1])
        self._memory = block_pool.Pool(block_pool.CAPACITY)
        self._shared_memory = SharedMemoryAllReduce(rank, size)
        self._process = os.getpid()
        self._is_broken = False
        """Whether a collective was abandoned or a rank has exited. No further one can run."""
        self._all_are_raising = False
        atexit.register(self._leave)

    # Subclasses implement these. They must wait in a way that lets signal handlers run.

    @abc.abstractmethod
    def _all_gather(self, row: Array, deadline: Deadline) -> Array:
        """All-gather a short row: [n] -> [size, n]."""

    @abc.abstractmethod
    def _broadcast_bytes(self, data: Array, deadline: Deadline) -> None:
        """Broadcast rank 0's bytes into `data`."""

    @abc.abstractmethod
    def _sum(self, values: Array, deadline: Deadline) -> Array:
        """All-reduce `values` into a new array."""

    @abc.abstractmethod
    def _close(self) -> None:
        """Clean up when all ranks are exiting normally."""

    @abc.abstractmethod
    def _abort(self) -> None:
        """Make this process exit with a failure, so that the launcher ends the other ranks."""

    def _gpu_of(self, buffer: Tensor) -> int:
        return 0

    def _sum_on_gpus(self, buffer: Tensor) -> Tensor:
        raise NotImplementedError

    def _empty(self, shape: Shape, like: Array) -> Array:
        """A pooled array, since page faults on new memory cost several times as much as the sum."""
        return self._memory.take(shape, like.dtype)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        self._all_are_raising = False
        try:
            yield
        except BaseException as error:
            if not (self._is_broken or self._all_are_raising) and os.getpid() == self._process:
                with contextlib.suppress(GroupError):  # then `_leave` ends the others
                    self._announce(Intent.FAIL, error)
            raise
        self._agree(Header(Intent.FINISH))

    def _broadcast(self, payload: bytes) -> bytes:
        first = self._agree(
            Header(Intent.BROADCAST, len(payload), note=payload[: self._note_size])
        )[0]
        if first.length <= self._note_size:
            return first.note[: first.length]
        data = np.frombuffer(payload, np.uint8) if payload else np.empty(first.length, np.uint8)
        with self._exchange(self._timeout) as deadline:
            self._broadcast_bytes(data, deadline)
        return payload or data.tobytes()

    def _all_reduce(self, buffer: Tensor) -> Tensor:
        (length,), dtype = buffer.shape, buffer.dtype
        is_small = length * dtype.itemsize <= self._note_size
        note = buffer._read().tobytes() if is_small else b""
        mine = Header(Intent.SUM, length, SUMMABLE.index(dtype), self._gpu_of(buffer), note)
        is_written = not (is_small or mine.gpu) and self._shared_memory.write(buffer._read())
        headers = self._agree(mine)
        if is_small:
            total = np.empty(length, dtype.numpy)
            add_rows([np.frombuffer(header.note, dtype.numpy, length) for header in headers], total)
        else:
            gpus = {header.gpu for header in headers} - {0}
            with self._exchange(self._timeout) as deadline:
                if len(gpus) == self.size:  # each rank has its own GPU
                    return self._sum_on_gpus(buffer)
                values = np.ascontiguousarray(buffer._read())
                gather = functools.partial(self._all_gather, deadline=deadline)
                if not gpus and (is_written or self._shared_memory.allocate(values, gather)):
                    add_rows(
                        self._shared_memory.read(values), total := self._empty((length,), values)
                    )
                else:
                    total = self._sum(values, deadline)
        return Tensor._of(buffer._backend, buffer._backend.from_numpy(total), (length,), dtype)

    def _agree(self, mine: Header) -> list[Header]:
        """Exchange headers. If a rank has failed or they don't match, every rank raises."""
        self._all_are_raising = False
        headers = self._handshake(mine, self._timeout)
        intents = [header.intent for header in headers]
        for rank, header in enumerate(headers):
            if header.intent in (Intent.FAIL, Intent.EXIT) and (cause := header.note.rstrip(b"\0")):
                self._raise(f"rank {rank} failed with {cause.decode(errors='ignore')}")
        if Intent.EXIT in intents:
            self._raise(
                f"rank {intents.index(Intent.EXIT)} has exited while rank {self.rank} {mine}. "
                "Every rank must make the same calls to fit and evaluate."
            )
        compared = 3 if intents[0] == Intent.SUM else 1
        for rank, header in enumerate(headers):
            if header[:compared] != headers[0][:compared]:
                self._raise(
                    f"the ranks are out of step: rank 0 {headers[0]}, but rank {rank} {header}. "
                    "Every rank must make the same calls to fit and evaluate, with the same "
                    "settings."
                )
        return headers

    def _raise(self, message: str) -> NoReturn:
        self._all_are_raising = True
        raise GroupError(message)

    def _announce(self, intent: Intent, error: BaseException) -> None:
        cause = "".join(traceback.format_exception_only(error)).strip()
        note = cause.encode(errors="backslashreplace")[: self._note_size]
        self._handshake(Header(intent, note=note), _GRACE_SECONDS)
        self._all_are_raising = True

    def _handshake(self, mine: Header, seconds: float) -> list[Header]:
        answer = _HEAD.pack(*mine[:-1]) + mine.note.ljust(self._note_size, b"\0")
        with self._exchange(seconds) as deadline:
            rows = self._all_gather(np.frombuffer(answer, np.uint8), deadline)
        headers = [
            Header._make((*_HEAD.unpack_from(row), row[_HEAD.size :].tobytes())) for row in rows
        ]
        self._is_broken = any(header.intent == Intent.EXIT for header in headers)
        return headers

    @contextlib.contextmanager
    def _exchange(self, seconds: float) -> Iterator[Deadline]:
        if self._is_broken:
            raise GroupError(
                f"rank {self.rank} lost touch with the others after an earlier error. "
                "Launch the job again to resume it."
            )
        self._is_broken = True  # until the block finishes
        yield Deadline(self.rank, seconds)
        self._is_broken = False

    def _leave(self) -> None:
        """At exit, wait for the other ranks: a launcher would kill them if this exit failed."""
        if os.getpid() != self._process:
            return
        flush_output()
        try:
            if has_crashed() and sys.last_value is not None:
                self._announce(Intent.EXIT, sys.last_value)
            else:  # after training, one rank may keep working alone for longer than the timeout
                self._handshake(Header(Intent.EXIT), math.inf)
        except (GroupError, KeyboardInterrupt):
            self._abort()
        else:
            self._close()
