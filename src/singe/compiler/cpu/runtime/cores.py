"""How many threads to use."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from singe.compiler.cpu.runtime import slurm
from singe.core.errors import ArgumentError

_MOST_THREADS = 1024
# Set by torchrun, Open MPI and MPICH. They take precedence over an enclosing srun's.
_RANKS_HERE = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def thread_count() -> int:
    """`SINGE_THREADS`, or else this rank's share of what affinity and control groups allow."""
    if text := os.environ.get("SINGE_THREADS", "").strip():
        if not text.isdecimal() or not 1 <= int(text) <= _MOST_THREADS:
            raise ArgumentError(f"SINGE_THREADS must be from 1 to {_MOST_THREADS}, got {text!r}.")
        return int(text)
    ranks, mine = ranks_here(), _affinity(0)
    # A launcher that binds its ranks has divided its own cores already.
    shared = mine | _affinity(os.getppid()) if ranks > 1 else mine
    available = min([len(shared), *map(math.ceil, quotas())])
    return max(1, min(len(mine), available // ranks))


def ranks_here() -> int:
    """How many processes a launcher has started on this machine, this one among them."""
    for name in _RANKS_HERE:
        if (text := os.environ.get(name, "")).isdecimal():
            return max(1, int(text))
    if slurm.is_alone():
        return 1
    # "4(x2),3" means four on each of the first two machines, and three on the third.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]
    node = os.environ.get("SLURM_NODEID", "")
    return max(1, counts[int(node)]) if node.isdecimal() and int(node) < len(counts) else 1


def _affinity(process: int) -> set[int]:
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    try:
        return os.sched_getaffinity(process)
    except OSError:  # a parent that has just ended
        return set()


def quotas(root: Path = Path("/")) -> Iterator[float]:
    """The CPU quota, in cores, of each control group that this process is in or beneath."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(name.lstrip("/"))
        for part in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / part
            with contextlib.suppress(OSError, ValueError):  # no such file, or a quota of "max"
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if quota > 0:
                    yield quota / period
