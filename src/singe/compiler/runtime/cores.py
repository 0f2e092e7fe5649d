"""How many threads to use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

from singe.core.errors import ArgumentError

_MOST_THREADS = 1024


def thread_count() -> int:
    """`SINGE_THREADS`, or else the cores that affinity and control groups allow this process."""
    if text := os.environ.get("SINGE_THREADS", "").strip():
        if not text.isdecimal() or not 1 <= int(text) <= _MOST_THREADS:
            raise ArgumentError(f"SINGE_THREADS must be from 1 to {_MOST_THREADS}, got {text!r}.")
        return int(text)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([cores or 1, *map(math.ceil, quotas())]))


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
