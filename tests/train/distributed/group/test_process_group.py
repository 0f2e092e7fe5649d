"""Groups under real launchers."""

import json
import time
from pathlib import Path

import pytest
from support import group_ranks, launching

SCRIPT = group_ranks.__file__
FIRE = "ValueError: the disk is on fire"


def reports(folder, ranks):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    ("launcher", "ranks", "device"),
    [("mpiexec", 2, "cpu"), ("mpiexec", 3, "cpu"), ("torchrun", 3, "torch")],
)
def test_ranks_work_together(launcher, ranks, device, tmp_path):
    env = {"PYTHONWARNINGS": "error"} if launcher == "mpiexec" else None
    ended = launching.launch(launcher, ranks, SCRIPT, "working", tmp_path, device, env=env)
    assert ended.returncode == 0, ended.stderr
    found = reports(tmp_path, ranks)
    assert [each["place"] for each in found] == [[n, n, ranks, ranks, 1] for n in range(ranks)]
    assert all(each["is_kept"] for each in found)
    assert len({each["digest"] for each in found}) == 1
    for rank, each in enumerate(found):
        *failures, mismatch = each["errors"]
        cause = "KeyError: 'é'" if rank == 1 else "GroupError: rank 1 failed with KeyError: 'é'"
        assert failures == [cause, cause]
        assert "rank 0 is summing 1 values of float32, but rank 1 is summing 2" in mismatch


@pytest.mark.parametrize(
    ("launcher", "how", "causes"),
    [
        ("mpiexec", "raise", [FIRE, f"GroupError: rank 1 failed with {FIRE}"]),
        ("mpiexec", "raise-unheard", [FIRE]),
        ("mpiexec", "raise-outside", [FIRE, f"GroupError: rank 1 failed with {FIRE}"]),
        ("mpiexec", "exit", ["rank 1 has exited while rank 0 is summing"]),
        ("mpiexec", "kill", ["Killed (signal 9)"]),
        ("mpiexec", "silent", ["GroupTimeout: rank 0 timed out after 0.5 s", "SINGE_TIMEOUT"]),
        ("torchrun", "raise", [FIRE, f"GroupError: rank 1 failed with {FIRE}"]),
        ("torchrun", "kill", ["SIGKILL"]),
        ("torchrun", "silent", ["GroupTimeout: rank 0 timed out after 0.5 s", "SINGE_TIMEOUT"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_ranks_failure_ends_all(launcher, how, causes, tmp_path):
    """`finish` gives up long before the default timeout would end the job."""
    with launching.started(launcher, 2, SCRIPT, "ending", tmp_path, how) as process:
        ended = launching.finish(process)
        ranks, patience = [each["process"] for each in reports(tmp_path, 2)], time.monotonic() + 60
        while any(map(is_running, ranks)):
            assert time.monotonic() < patience, "a rank has outlived its launcher"
            time.sleep(0.01)
    assert ended.returncode != 0
    for cause in causes:
        assert cause in ended.stdout + ended.stderr


@pytest.mark.parametrize("launcher", launching.LAUNCHERS)
def test_a_rank_that_never_joins_is_silent_too(launcher, tmp_path):
    script = tmp_path / "late.py"
    script.write_text(
        "import os, threading\n"
        "from singe.train.distributed import group\n"
        "if os.environ.get('RANK', os.environ.get('PMI_RANK')) == '1':\n"
        "    threading.Event().wait()\n"
        "group.current()\n"
    )
    ended = launching.launch(launcher, 2, script, env={"SINGE_TIMEOUT": "0.5"})
    assert ended.returncode != 0
    assert "timed out after 0.5 s: another rank is silent" in ended.stderr


def test_a_rank_that_raises_before_it_joins_ends_all(tmp_path):
    script = tmp_path / "early.py"
    script.write_text(
        "import os\n"
        "from singe.train.distributed import group\n"
        "assert os.environ['PMI_RANK'] == '0', 'no data on this machine'\n"
        "group.current()\n"
    )
    ended = launching.launch("mpiexec", 2, script)
    assert ended.returncode != 0
    assert "AssertionError: no data on this machine" in ended.stderr


def test_an_mpi_that_does_not_know_the_launcher_trains_nothing(tmp_path):
    script = tmp_path / "foreign.py"
    script.write_text(
        "import os\n"
        "from singe.train.distributed import group\n"
        "os.environ['OMPI_COMM_WORLD_SIZE'] = '4'\n"
        "group.current()\n"
    )
    ended = launching.launch("mpiexec", 1, script)
    assert ended.returncode != 0
    assert "mpiexec started 4 ranks, but MPI sees 1" in ended.stderr
