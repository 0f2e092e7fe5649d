"""What the ranks of `test_process_group.py` run: python group_ranks.py FUNCTION ARGUMENTS..."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

import singe
from singe.compiler.cpu.runtime import cores
from singe.train.distributed import group
from singe.train.distributed.group import shared_memory

LENGTHS = (0, 1, 256, 257, 512, 513, 100_003)  # around what a roll call carries
TYPES = ("float32", "float64", "int64")
STATE = bytes(range(256)) * 4001


def values(rank, length, dtype):
    """Of such different sizes that the order of a sum shows, and ints that no float can hold."""
    rng = np.random.default_rng([rank, length])
    if dtype == "int64":
        return rng.integers(-(2**60), 2**60, length)
    return (rng.standard_normal(length) * 10 ** rng.uniform(-3, 3, length)).astype(dtype)


def report(folder, world, **facts):
    Path(folder, f"{world.rank}.json").write_text(json.dumps(facts))


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


def error_of(function):
    try:
        function()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def check_sums(world, device):
    digest = hashlib.sha256()
    for dtype in TYPES:
        for length in LENGTHS:
            parts = [values(rank, length, dtype) for rank in range(world.size)]
            mine = singe.tensor(parts[world.rank], dtype=getattr(singe, dtype), device=device)
            total, again = world.all_reduce(mine), world.all_reduce(mine)
            assert (total.device, total.dtype, total.shape) == (device, mine.dtype, mine.shape)
            slack = 0 if dtype == "int64" else 2 * np.finfo(dtype).eps * sum(map(np.abs, parts))
            assert (np.abs(total.numpy() - sum(parts)) <= slack).all()
            assert total.numpy().tobytes() == again.numpy().tobytes()
            assert (mine.numpy() == parts[world.rank]).all()
            digest.update(total.numpy().tobytes())
    kept = [world.all_reduce(singe.full((5000,), float(n), device=device))[1:] for n in range(4)]
    assert [set(each.tolist()) for each in kept] == [{n * world.size} for n in range(4)]
    strided = singe.arange(6, device=device).astype(singe.int64)[::2]
    assert world.all_reduce(strided).tolist() == [0, 2 * world.size, 4 * world.size]
    infinite = singe.tensor([np.inf, (-1) ** world.rank * np.inf], device=device)
    assert str(world.all_reduce(infinite).tolist()) == "[inf, nan]"
    return digest.hexdigest()


def check_both_ways_to_sum(world, device):
    """Through shared memory, and through the engine once a rank is as if on another machine."""
    engine, calls = world._sum, []
    world._sum = lambda *args: calls.append(1) or engine(*args)
    shared = check_sums(world, device)
    assert not calls
    world._shared_memory = shared_memory.SharedMemoryAllReduce(world.rank, world.size)
    if world.rank == 1:  # its numbers then lead to another file
        shared_memory._create = lambda *_: sys.stdout.fileno()
    apart = check_sums(world, device)
    assert calls
    return shared + apart


def check_signals(world, folder):
    """Rank 1 arrives only once a signal handler has run on rank 0, which is waiting for it."""
    handled = Path(folder, "handled")
    if world.rank == 0:
        signal.signal(signal.SIGALRM, lambda *_: handled.touch())
        signal.setitimer(signal.ITIMER_REAL, 0.2)
    elif world.rank == 1:
        wait_for(handled)
    assert world.all_reduce(singe.tensor([1.0])).item() == world.size


def working(world, folder, device):
    for payload in (b"", b"\0", STATE[:2048], STATE[:2049], STATE):
        assert world.broadcast(payload if world.rank == 0 else None) == payload
    check_signals(world, folder)

    def failing(then):
        with world.guard(), world.guard():
            if world.rank == 1:
                raise KeyError("é")
            then()

    errors = [
        error_of(lambda: failing(lambda: world.broadcast(b"state"))),
        error_of(lambda: failing(lambda: None)),
        error_of(lambda: world.all_reduce(singe.zeros((1 + world.rank,)))),
    ]
    with world.guard():  # which shows that those have left the ranks in step
        digest = check_both_ways_to_sum(world, device)
    asking = "from singe.train.distributed import group; print(group.current().size)"
    child = subprocess.check_output([sys.executable, "-c", asking]) if world.rank == 1 else 1
    report(
        folder,
        world,
        place=[world.rank, world.local_rank, world.size, cores.ranks_here(), int(child)],
        is_kept=group.current() is world,
        digest=digest,
        errors=errors,
    )
    world._timeout = 0.05  # which must not apply to a rank that works on after the others are done
    if world.rank == 0:
        time.sleep(0.3)


def ending(world, folder, how):
    """Rank 1 fails in one way or another, while rank 0 goes on summing."""
    report(folder, world, process=os.getpid())
    world.broadcast(b"")
    if how == "silent":  # the timeout is not shortened earlier, since starting may be slow
        world._timeout = 0.5
    if world.rank == 1 and how == "exit":
        sys.exit(0)
    if world.rank == 1 and how == "raise-outside":
        raise ValueError("the disk is on fire")
    with world.guard():
        if world.rank == 1 and how in ("raise", "raise-unheard"):
            raise ValueError("the disk is on fire")
        if world.rank == 1 and how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if (world.rank, how) in [(1, "silent"), (0, "raise-unheard")]:
            threading.Event().wait()
        while True:
            world.all_reduce(singe.ones((100_000,)))


if __name__ == "__main__":
    from singe.train.distributed.group import mpi, process_group

    mpi._PIECE = 50_001  # so that the last piece of a sum has fewer elements than there are ranks
    if sys.argv[-1] == "raise-unheard":
        process_group._GRACE_SECONDS = 0.2
    globals()[sys.argv[1]](group.current(), *sys.argv[2:])
