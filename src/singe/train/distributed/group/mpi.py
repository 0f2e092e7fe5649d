"""A process group on MPI."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from singe.core import extras
from singe.core.backend import Array
from singe.train.distributed.group.base import GroupError, ProcessGroup
from singe.train.distributed.group.process_group import (
    Deadline,
    MultiProcessGroup,
    add_rows,
    timeout_message,
)

_UNYIELDING_SECONDS = 0.001
"""How long to poll without yielding. On a busy core each yield costs a whole time slice."""
_SPIN_SECONDS = 0.02
_LONGEST_NAP = 0.005
_SLOWEST_BYTES_PER_SECOND = 1e7
_PIECE = 2**26
"""The most elements in one call. MPI 3 has 32-bit counts, and this bounds scratch memory."""
_WATCHDOG = """
import os, sys, threading
process, seconds, message = sys.argv[1:]
until_closed = threading.Thread(target=os.read, args=(0, 1), daemon=True)
until_closed.start()
until_closed.join(min(float(seconds), threading.TIMEOUT_MAX))
if until_closed.is_alive():
    print(message, file=sys.stderr, flush=True)
    os.kill(int(process), 9)
"""


def join(launcher: str, size: int | None, timeout: float) -> ProcessGroup:
    extras.require("mpi4py", package="mpi4py", extra="mpi", needed_for=f"training under {launcher}")
    try:
        with _killed_after(timeout):
            mpi = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise extras.MissingExtraError(
            f"training under {launcher} needs an MPI library, and mpi4py, of singe's mpi extra, "
            f"finds none ({error}). Load your cluster's, or run: pip install mpich"
        ) from error
    found = mpi.COMM_WORLD.Get_size()
    if size is not None and found != size:
        raise GroupError(
            f"{launcher} started {size} ranks, but MPI sees {found}, so each would train on its "
            f"own. Use the mpiexec of the library that mpi4py loads ({mpi.get_vendor()[0]}), or "
            "give srun the --mpi option that suits it."
        )
    return MpiGroup(mpi, timeout) if found > 1 else ProcessGroup()


@contextlib.contextmanager
def _killed_after(seconds: float) -> Iterator[None]:
    """Kill this process on timeout, from another: MPI's start-up blocks while holding the GIL."""
    message = timeout_message("starting MPI", seconds)
    command = [sys.executable, "-ISc", _WATCHDOG, str(os.getpid()), str(seconds), message]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


class MpiGroup(MultiProcessGroup):
    def __init__(self, mpi: Any, timeout: float) -> None:
        self._mpi = mpi
        world = mpi.COMM_WORLD
        super().__init__(world.Get_rank(), world.Get_size(), 0, timeout)
        with self._exchange(timeout) as deadline:
            # A communicator of our own keeps the script's messages and ours apart.
            self._ranks, request = world.Idup()
            self._wait(request, deadline)
            machine = self._ranks.Split_type(mpi.COMM_TYPE_SHARED)
            self.local_rank = machine.Get_rank()
            machine.Free()

    def _all_gather(self, row: Array, deadline: Deadline) -> Array:
        rows = np.empty((self.size, len(row)), row.dtype)
        self._wait(self._ranks.Iallgather(row, rows), deadline)
        return rows

    def _broadcast_bytes(self, data: Array, deadline: Deadline) -> None:
        for start in range(0, len(data), _PIECE):
            piece = data[start : start + _PIECE]
            self._wait(self._ranks.Ibcast(piece, root=0), deadline, piece.nbytes)

    def _sum(self, values: Array, deadline: Deadline) -> Array:
        """Sum in rank order. MPI's all-reduce may use any order, and another on each rank."""
        total = self._empty(values.shape, values)
        for start in range(0, len(values), _PIECE):
            piece = slice(start, start + _PIECE)
            self._sum_by_slices(values[piece], total[piece], deadline)
        return total

    def _sum_by_slices(self, values: Array, total: Array, deadline: Deadline) -> None:
        """Reduce-scatter and then all-gather, which moves as few bytes as a ring all-reduce."""
        edges = [len(values) * rank // self.size for rank in range(self.size + 1)]
        layout = [stop - start for start, stop in itertools.pairwise(edges)], edges[:-1]
        mine = total[edges[self.rank] : edges[self.rank + 1]]
        rows = self._empty((self.size, len(mine)), values)
        request = self._ranks.Ialltoallv([values, layout], [rows, [len(mine)] * self.size])
        self._wait(request, deadline, values.nbytes)
        add_rows(list(rows), mine)
        request = self._ranks.Iallgatherv(self._mpi.IN_PLACE, [total, layout])
        self._wait(request, deadline, values.nbytes)

    def _wait(self, request: Any, deadline: Deadline, moved: int = 0) -> None:
        """Poll until `request` completes, since MPI's own wait has no timeout.

        Data moves only during polling, so sleeping starts only once the transfer is overdue.
        """
        self._request = request  # keeps its buffers alive if we stop waiting
        start, busy = deadline.check(), _SPIN_SECONDS + moved / _SLOWEST_BYTES_PER_SECOND
        while not request.Test():
            waited = deadline.check() - start
            if waited > busy:
                time.sleep(min((waited - busy) / 20, _LONGEST_NAP))
            elif waited > _UNYIELDING_SECONDS and hasattr(os, "sched_yield"):
                os.sched_yield()  # the rank that we wait for may need this core

    def _close(self) -> None:
        """mpi4py finalizes MPI as the interpreter ends."""

    def _abort(self) -> None:
        importlib.import_module("mpi4py.run").set_abort_status(1)

    def _leave(self) -> None:
        if not self._mpi.Is_finalized():  # the script may have finalized it
            super()._leave()
