"""A process group on `torch.distributed`: Gloo in host memory, and NCCL between GPUs."""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
import time
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any

import numpy as np

from singe.core import extras
from singe.core.backend import Array
from singe.tensor.base import Tensor
from singe.train.distributed.group.base import GroupError, ProcessGroup
from singe.train.distributed.group.process_group import Deadline, MultiProcessGroup

_BETWEEN_CHECKS = timedelta(seconds=0.05)
_GLOO_TIMEOUT = timedelta(days=20)
"""Long enough that our own timeout expires first, and within 32 bits of milliseconds."""
_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def join(timeout: float) -> ProcessGroup:
    if missing := [name for name in _VARIABLES if not os.environ.get(name)]:
        raise GroupError(
            f"WORLD_SIZE says that there are other ranks, but without {', '.join(missing)} they "
            "cannot be found. Launch with torchrun or, to train in one process, unset WORLD_SIZE."
        )
    torch = extras.require(
        "torch", package="torch", extra="torch", needed_for="training under torchrun"
    )
    if not torch.distributed.is_available():
        raise GroupError(
            f"PyTorch {torch.__version__} was built without torch.distributed. Use mpiexec."
        )
    return TorchGroup(torch, timeout)


def _new_prefix(store: Any, rank: int, size: int) -> str:
    """Agree on a key prefix that no earlier attempt of this job has used.

    torchrun keeps its store when it restarts a job, with the dead ranks' addresses in it. Its
    restart count cannot be the prefix, since each machine counts only its own failures. So each
    rank takes a new ticket number from the store, and rank 0 answers every ticket with the prefix.
    """
    if rank:
        prefix: str = store.get(f"singe/answer/{store.add('singe/tickets', 1)}").decode()
        store.add(f"{prefix}/ranks", 1)
        return prefix
    prefix, answered = f"singe/attempt/{store.add('singe/attempts', 1)}", 0
    while store.add(f"{prefix}/ranks", 0) < size - 1:
        drawn = store.add("singe/tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            store.set(f"singe/answer/{ticket}", prefix)
        answered = drawn
        time.sleep(_BETWEEN_CHECKS.total_seconds())
    return prefix


class TorchGroup(MultiProcessGroup):
    def __init__(self, torch: Any, timeout: float) -> None:
        self._torch, self._dist = torch, torch.distributed
        self._owns_default_group = not self._dist.is_initialized()
        self._nccl: Any = None
        self._gpus: dict[str, int] = {}
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        super().__init__(rank, size, int(os.environ.get("LOCAL_RANK", 0)), timeout)
        with self._exchange(timeout) as deadline:
            self._gloo = self._in_background(self._connect, deadline)

    def _connect(self) -> Any:
        if self._owns_default_group:
            store, _, _ = next(self._dist.rendezvous("env://", timeout=_GLOO_TIMEOUT))
            store = self._dist.PrefixStore(_new_prefix(store, self.rank, self.size), store)
            self._dist.init_process_group(
                "gloo", store=store, rank=self.rank, world_size=self.size, timeout=_GLOO_TIMEOUT
            )
        # A group of our own keeps the script's collectives and ours apart.
        return self._dist.new_group(backend="gloo", timeout=_GLOO_TIMEOUT)

    def _all_gather(self, row: Array, deadline: Deadline) -> Array:
        # One round of messages, where Gloo's all_gather passes the rows round a ring.
        rows = np.empty((self.size, len(row)), row.dtype)
        received, sent = map(self._torch.from_numpy, (rows, np.tile(row, (self.size, 1))))
        work = self._dist.all_to_all_single(received, sent, group=self._gloo, async_op=True)
        self._wait(work, deadline)
        return rows

    def _broadcast_bytes(self, data: Array, deadline: Deadline) -> None:
        shared = self._torch.from_numpy(data if data.flags.writeable else data.copy())
        self._wait(self._dist.broadcast(shared, 0, self._gloo, async_op=True), deadline)

    def _sum(self, values: Array, deadline: Deadline) -> Array:
        """Gloo's ring sums each element on one rank in a fixed order, so all get the same bits."""
        total = self._empty(values.shape, values)
        total[:] = values
        shared = self._torch.from_numpy(total)
        self._wait(self._dist.all_reduce(shared, group=self._gloo, async_op=True), deadline)
        return total

    def _gpu_of(self, buffer: Tensor) -> int:
        device = buffer.device
        if not device.startswith("torch:cuda") or not self._dist.is_nccl_available():
            return 0
        if device not in self._gpus:
            # Not its index, which depends on the machine and on CUDA_VISIBLE_DEVICES.
            uuid = self._torch.cuda.get_device_properties(device.removeprefix("torch:")).uuid
            self._gpus[device] = 1 + int.from_bytes(hashlib.sha256(str(uuid).encode()).digest()[:7])
        return self._gpus[device]

    def _sum_on_gpus(self, buffer: Tensor) -> Tensor:
        """Queue the sum without waiting. All ranks have arrived, and NCCL has its own timeout."""
        storage: Any = buffer._data
        with self._torch.cuda.device(storage.device):
            if self._nccl is None:
                limit = min(timedelta(seconds=self._timeout), _GLOO_TIMEOUT)
                self._nccl = self._dist.new_group(backend="nccl", timeout=limit)
            total = storage.clone(memory_format=self._torch.contiguous_format)
            self._dist.all_reduce(total, group=self._nccl)
        return Tensor._of(buffer._backend, total, buffer.shape, buffer.dtype)

    def _wait(self, work: Any, deadline: Deadline) -> None:
        """Wait in short intervals, so that signal handlers can run."""
        while not work.is_completed():
            deadline.check()
            with contextlib.suppress(RuntimeError):  # the interval is over, or the work failed
                work.wait(_BETWEEN_CHECKS)
        try:
            work.wait()
        except RuntimeError as error:
            raise GroupError(
                f"rank {self.rank} lost its connection to another rank, which may have been "
                f"killed: {error}"
            ) from error

    def _in_background(self, function: Callable[[], Any], deadline: Deadline) -> Any:
        outcome: futures.Future[Any] = futures.Future()

        def run() -> None:
            try:
                outcome.set_result(function())
            except Exception as error:
                outcome.set_exception(error)

        # Not an executor's thread, for which Python would wait at exit.
        threading.Thread(target=run, name="singe-join", daemon=True).start()
        while not futures.wait([outcome], _BETWEEN_CHECKS.total_seconds()).done:
            deadline.check()
        if error := outcome.exception():
            raise GroupError(
                f"rank {self.rank} cannot connect to the others: {error}. Check MASTER_ADDR, and "
                "name the network interface in GLOO_SOCKET_IFNAME."
            ) from error
        return outcome.result()

    def _close(self) -> None:
        if self._owns_default_group and self._dist.is_initialized():
            self._dist.destroy_process_group()

    def _abort(self) -> None:
        os._exit(1)  # Gloo's destructors would wait for the abandoned collective
