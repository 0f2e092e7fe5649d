"""Detects the launcher that started this process, and connects to the other ranks."""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from typing import NamedTuple

from singe.compiler.cpu.runtime import slurm
from singe.core.errors import ArgumentError
from singe.train.distributed.group.base import GroupError, ProcessGroup
from singe.train.distributed.group.process_group import flush_output, has_crashed

_DEFAULT_TIMEOUT = 1800.0
_JOINED = "SINGE_RANK_PID"
"""Holds a rank's process id. Its children inherit the launcher's variables, but are not ranks."""
_JOINED_LAUNCH = "SINGE_RANK_LAUNCH"
"""Identifies that rank's launch, as NAME=value. A new job that it submits has its own ranks."""
_LOADER_WORKER = "singe-data"


class Launcher(NamedTuple):
    name: str
    sign: str
    """The environment variable that identifies this launcher."""
    size: str | None
    """The variable that holds the number of ranks."""
    launch: str
    """A variable whose value changes with each launch."""
    uses_mpi: bool = True


# Innermost first: srun may start mpiexec's helpers, and either may start torchrun.
_LAUNCHERS = (
    Launcher("torchrun", "TORCHELASTIC_RUN_ID", "WORLD_SIZE", "TORCHELASTIC_ERROR_FILE", False),
    Launcher("mpiexec", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"),
    Launcher("mpiexec", "PMI_SIZE", "PMI_SIZE", "SLURM_SRUN_COMM_PORT"),
    # Operators that imitate torchrun, as on Kubernetes.
    Launcher("torchrun", "WORLD_SIZE", "WORLD_SIZE", "MASTER_PORT", False),
    # Not SLURM_NTASKS, which is also set in a batch script without srun.
    Launcher("srun", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_TASKS", "SLURM_SRUN_COMM_PORT"),
    Launcher("mpiexec", "PMIX_RANK", None, "PMIX_NAMESPACE"),
)

_ALONE = ProcessGroup()
_joining = threading.Lock()
_group: ProcessGroup | None = None
_is_alone = contextvars.ContextVar("is_alone", default=False)


def current() -> ProcessGroup:
    """This process's group. The first call waits for the other ranks."""
    global _group
    if _is_alone.get() or _is_child_of_rank():
        return _ALONE
    with _joining:
        if _group is None:
            _group = _join()
        return _group


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """In this block, the thread trains on its own even if a launcher started the process."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def detect() -> tuple[Launcher, int | None] | None:
    """The launcher and its number of ranks, if known. None if there is only one process."""
    launcher = next((each for each in _LAUNCHERS if _started_by(each)), None)
    if launcher is None:
        return None
    if launcher.size is None:
        return launcher, None
    text = os.environ.get(launcher.size, "")
    if not text.isdecimal() or int(text) < 1:
        raise GroupError(
            f"{launcher.size} should hold the number of ranks that {launcher.name} started, but is "
            f"{text!r}. To train in one process, unset {launcher.sign}."
        )
    return (launcher, int(text)) if int(text) > 1 else None


def timeout() -> float:
    """The seconds for which a rank waits for the others."""
    text = os.environ.get("SINGE_TIMEOUT", "").strip()
    try:
        seconds = float(text or _DEFAULT_TIMEOUT)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ArgumentError(f"SINGE_TIMEOUT must be a number of seconds above 0, got {text!r}.")
    return seconds


def _started_by(launcher: Launcher) -> bool:
    if not os.environ.get(launcher.sign):
        return False
    return not (_is_set_by_srun(launcher.sign) and slurm.is_alone())


def _is_set_by_srun(name: str) -> bool:
    """With `--mpi=pmi2` or `--mpi=pmix`, srun sets some of the variables that mpiexec does."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS")
    if name == "PMI_SIZE":  # only MPICH's mpiexec adds MPI_LOCALNRANKS
        return os.environ[name] == tasks and "MPI_LOCALNRANKS" not in os.environ
    return name in ("SLURM_STEP_NUM_TASKS", "PMIX_RANK") and tasks is not None


def _is_child_of_rank() -> bool:
    # A loader's worker may have been started before its parent joined the group.
    if multiprocessing.current_process().name == _LOADER_WORKER:
        return True
    name, _, value = os.environ.get(_JOINED_LAUNCH, "").partition("=")
    is_same_launch = os.environ.get(name, "") == value
    return is_same_launch and os.environ.get(_JOINED) not in (None, str(os.getpid()))


def _join() -> ProcessGroup:
    if (found := detect()) is None:
        return _ALONE
    launcher, size = found
    os.environ[_JOINED] = str(os.getpid())
    os.environ[_JOINED_LAUNCH] = f"{launcher.launch}={os.environ.get(launcher.launch, '')}"
    if launcher.uses_mpi:
        from singe.train.distributed.group import mpi

        return mpi.join(launcher.name, size, timeout())
    from singe.train.distributed.group import pytorch

    return pytorch.join(timeout())


@atexit.register
def _end_job_if_crashed_early() -> None:
    """Exit by a signal if this rank crashed before starting MPI.

    MPICH's mpiexec ignores the exit status of such a rank, so the others would wait for it until
    the timeout.
    """
    has_peers = os.environ.get("PMI_SIZE", "1") not in ("", "1")
    if has_peers and _is_set_by_srun("PMI_SIZE"):
        has_peers = not slurm.is_alone()
    if has_peers and has_crashed() and _group is None and not _is_child_of_rank():
        flush_output()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
