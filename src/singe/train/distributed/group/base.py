"""The interface of a process group, and its implementation for a single process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from singe.core import dtypes
from singe.core.errors import ArgumentTypeError, DTypeError, ShapeError, SingeError
from singe.tensor.base import Tensor

SUMMABLE = (dtypes.float32, dtypes.float64, dtypes.int64)


class GroupError(SingeError, RuntimeError):
    """The ranks cannot continue: one has failed, has exited, or has made a different call."""


class GroupTimeout(GroupError, TimeoutError):
    """A rank stayed silent for longer than `SINGE_TIMEOUT`."""


class ProcessGroup:
    """A group of one process. `MultiProcessGroup` extends it to several.

    Every rank must make the same calls in the same order, from one thread at a time.
    """

    rank = 0
    size = 1
    local_rank = 0
    """This process's index among the ranks on its machine."""

    def broadcast(self, payload: bytes | None) -> bytes:
        """Rank 0's payload. The others pass None."""
        if self.rank != 0:
            return self._broadcast(b"")
        if not isinstance(payload, bytes):
            raise ArgumentTypeError(
                f"broadcast: rank 0 must give bytes, got {type(payload).__name__}."
            )
        return self._broadcast(payload)

    def all_reduce(self, buffer: Tensor) -> Tensor:
        """The sum over the ranks, on the buffer's device. Every rank gets the same bits."""
        if buffer.ndim != 1:
            raise ShapeError(f"all_reduce: the buffer must be flat, got shape {buffer.shape}.")
        if buffer.dtype not in SUMMABLE:
            raise DTypeError(
                f"all_reduce: the buffer must be float32, float64 or int64, got {buffer.dtype}."
            )
        return self._all_reduce(buffer.detach())

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Share failures: either all ranks finish this block, or all of them raise.

        A rank that raises keeps its own exception. The others get a `GroupError` that quotes it,
        from their next collective or at the end of the block.
        """
        yield

    def _broadcast(self, payload: bytes) -> bytes:
        return payload

    def _all_reduce(self, buffer: Tensor) -> Tensor:
        return buffer
