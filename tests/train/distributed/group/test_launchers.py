"""Telling from the environment whether there are other ranks, and how many cores are ours."""

import multiprocessing
import os
import pathlib
import sys

import numpy as np
import pytest

import singe
from singe import data
from singe.compiler.cpu.runtime import cores, slurm
from singe.train.distributed import group
from singe.train.distributed.group import launchers

TORCHRUN = {
    "TORCHELASTIC_RUN_ID": "none",
    "WORLD_SIZE": "2",
    "RANK": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "29500",
}
SRUN = {"SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "0"}


@pytest.fixture
def launched(monkeypatch):
    """Sets the whole environment, in a process that has not yet looked for its group."""
    monkeypatch.setattr(launchers, "_group", None)
    return lambda variables: monkeypatch.setattr(os, "environ", dict(variables))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (TORCHRUN, ("torchrun", 2)),
        ({"WORLD_SIZE": "4"}, ("torchrun", 4)),
        ({"PMI_SIZE": "3"}, ("mpiexec", 3)),
        ({"OMPI_COMM_WORLD_SIZE": "5", "PMIX_RANK": "0"}, ("mpiexec", 5)),
        ({"PMIX_RANK": "0"}, ("mpiexec", None)),
        (SRUN | {"PMIX_RANK": "0"}, ("srun", 8)),
        (SRUN | TORCHRUN | {"PMI_SIZE": "8"}, ("torchrun", 2)),
        (SRUN | {"PMI_SIZE": "16"}, ("mpiexec", 16)),
        ({"PMI_SIZE": "3", "WORLD_SIZE": "1"}, ("mpiexec", 3)),
    ],
)
def test_the_innermost_launcher_is_found(launched, variables, expected):
    launched(variables)
    launcher, size = launchers.detect()
    assert (launcher.name, size) == expected


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"PMI_SIZE": "1"},
        TORCHRUN | {"WORLD_SIZE": "1"},
        SRUN | TORCHRUN | {"WORLD_SIZE": "1"},
        {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"},  # a batch script that calls no srun
        {"PMI_SIZE": "2", "SINGE_RANK_PID": "1"},  # a program that a rank runs
    ],
)
def test_a_process_on_its_own_needs_no_engine(launched, monkeypatch, variables):
    launched(variables)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    alone = group.current()
    assert (alone.rank, alone.size, alone.local_rank) == (0, 1, 0)
    with alone.guard():
        assert alone.broadcast(b"state") == b"state"
        assert alone.all_reduce(singe.tensor([1.5, 2.0])).tolist() == [1.5, 2.0]


# The variables and processes below are as Slurm 22.05 makes them.
PTY = SRUN | {
    "SLURM_PTY_PORT": "45239",
    "SLURM_STEP_TASKS_PER_NODE": "8",
    "SLURM_NODEID": "0",
    "SLURM_TASK_PID": "70",
}
PMI2 = {"PMI_SIZE": "8", "PMI_RANK": "0"}
SHELL = {"terminal": 34818, "group": 70}
SCRIPT = {"command": "/bin/bash\0/var/spool/slurmd/job00003/slurm_script\0"}


@pytest.fixture
def slurm_task(launched, monkeypatch):
    """A mock of /proc, in which process 70 is Slurm's task and this one is in group 80."""

    def make(variables, terminal=0, group=80, command="bash\0", title="[3.0]", own="70"):
        files = {
            "self/stat": f"81 (python) R 70 80 70 {terminal} 80",
            "70/stat": f"70 (a) b) S 60 {group} 70 {terminal} 80",
            "70/environ": f"HOME=/home\0SLURM_TASK_PID={own}\0",
            "70/cmdline": command,
            "60/cmdline": f"slurmstepd: {title}\0",
        }
        for name, text in files.items():
            pathlib.Path(name).parent.mkdir(exist_ok=True)
            pathlib.Path(name).write_text(text)
        launched(variables)

    monkeypatch.setattr(slurm, "_PROC", ".")
    return make


@pytest.mark.parametrize(
    ("variables", "task"),
    [
        pytest.param(PTY, SHELL, id="srun --pty bash"),
        pytest.param(PTY | PMI2, SHELL, id="with pmi2"),
        pytest.param(PTY | {"PMIX_RANK": "0"}, SHELL, id="with pmix"),
        pytest.param(PTY | {"SLURM_STEP_NUM_TASKS": "1"}, SHELL, id="salloc"),
        pytest.param(PTY | {"SLURM_TASK_PID": "71"}, {}, id="the shell has ended"),
        pytest.param(PTY, {"own": "700"}, id="another process has its number"),
        pytest.param(PTY | PMI2, SCRIPT, id="sbatch from that shell"),
        pytest.param(PTY, {"title": "[3.batch]"}, id="exec in that script"),
        pytest.param(SRUN | {"SLURM_TASK_PID": "70"}, SCRIPT, id="sbatch from a task"),
    ],
)
def test_a_command_that_only_inherits_slurms_variables_is_alone(slurm_task, variables, task):
    slurm_task(variables, **task)
    assert launchers.detect() is None
    assert cores.ranks_here() == 1


@pytest.mark.parametrize(
    ("variables", "task", "expected"),
    [
        pytest.param(PTY, {}, ("srun", 8), id="srun from the shell"),
        pytest.param(PTY, {"group": 70}, ("srun", 8), id="with timeout in a wrapper"),
        pytest.param(PTY, {"terminal": 34818}, ("srun", 8), id="srun --pty wrapper"),
        pytest.param(PTY | {"SLURM_PROCID": "3"}, {"own": ""}, ("srun", 8), id="a later task"),
        pytest.param(PTY | {"SLURM_TASK_PID": "ours"}, {}, ("srun", 8), id="srun --pty python"),
        pytest.param(PTY | PMI2, {}, ("mpiexec", 8), id="srun --mpi=pmi2"),
        pytest.param(PTY | PMI2 | {"MPI_LOCALNRANKS": "8"}, SHELL, ("mpiexec", 8), id="MPICH"),
        pytest.param(PTY | {"OMPI_COMM_WORLD_SIZE": "8"}, SCRIPT, ("mpiexec", 8), id="Open MPI"),
        pytest.param(PTY | PMI2 | TORCHRUN, SHELL, ("torchrun", 2), id="torchrun"),
    ],
)
def test_a_launch_from_an_interactive_job_has_ranks(slurm_task, variables, task, expected):
    ours = {name: str(os.getpid()) for name, value in variables.items() if value == "ours"}
    slurm_task(variables | ours, **task)
    launcher, size = launchers.detect()
    assert (launcher.name, size) == expected
    assert cores.ranks_here() == 8 or task in (SHELL, SCRIPT)


def test_a_job_that_a_rank_submits_has_ranks_of_its_own(launched, monkeypatch):
    launched(SRUN | {"SLURM_SRUN_COMM_PORT": "1"})
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ImportError):  # it has marked the environment by then
        group.current()
    inherited = os.environ | {"SINGE_RANK_PID": "1"}
    launched(inherited)
    assert group.current().size == 1
    launched(inherited | {"SLURM_SRUN_COMM_PORT": "2"})
    with pytest.raises(ImportError, match="under srun"):
        group.current()


@pytest.mark.parametrize(
    ("variables", "absent", "message"),
    [
        ({"PMI_SIZE": "2"}, "mpi4py", "under mpiexec needs mpi4py.*mpi extra"),
        (SRUN, "mpi4py", "under srun needs mpi4py.*mpi extra"),
        ({"PMI_SIZE": "2"}, "mpi4py.MPI", "needs an MPI library.*pip install mpich"),
        (TORCHRUN, "torch", "under torchrun needs torch.*torch extra"),
    ],
)
def test_a_missing_extra_is_named_every_time(launched, monkeypatch, variables, absent, message):
    if absent == "mpi4py.MPI":
        pytest.importorskip("mpi4py")
    launched(variables)
    monkeypatch.setitem(sys.modules, absent, None)
    for _ in range(2):
        with pytest.raises(ImportError, match=message):
            group.current()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PMI_SIZE": "two"}, "PMI_SIZE should hold the number of ranks.*'two'"),
        ({"WORLD_SIZE": "0"}, "WORLD_SIZE should hold"),
        ({"WORLD_SIZE": "2", "RANK": "0"}, "without MASTER_ADDR, MASTER_PORT"),
        *(
            ({"PMI_SIZE": "2", "SINGE_TIMEOUT": text}, f"SINGE_TIMEOUT.*'{text}'")
            for text in ("0", "-1", "nan", "inf", "5m")
        ),
    ],
)
def test_a_bad_variable_is_named(launched, monkeypatch, variables, message):
    launched(variables)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(singe.SingeError, match=message):
        group.current()


def test_the_timeout_is_half_an_hour_unless_it_is_set(launched):
    launched({})
    assert launchers.timeout() == 1800
    launched({"SINGE_TIMEOUT": " 2.5 "})
    assert launchers.timeout() == 2.5


def test_what_cannot_travel_is_refused():
    alone = group.ProcessGroup()
    with pytest.raises(TypeError, match="rank 0 must give bytes, got NoneType"):
        alone.broadcast(None)
    with pytest.raises(ValueError, match=r"flat, got shape \(1, 2\)"):
        alone.all_reduce(singe.tensor([[1.0, 2.0]]))
    with pytest.raises(TypeError, match="got float16"):
        alone.all_reduce(singe.tensor([1.0]).astype(singe.float16))


class GroupSizes(data.ArrayDataset):
    def __getitem__(self, index):
        assert multiprocessing.parent_process() is not None
        return np.int64(group.current().size)


def test_a_loaders_worker_is_no_rank_though_its_parent_has_not_joined_yet(launched, monkeypatch):
    launched(os.environ | {"PMI_SIZE": "2"})
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    loader = data.DataLoader(GroupSizes(np.zeros(2)), 2, workers=1, processes=True)
    assert [batch.tolist() for batch in loader] == [[1, 1]]


@pytest.mark.parametrize(
    ("variables", "mine", "launchers_cores", "quotas", "threads"),
    [
        ({}, 16, 64, [], 16),
        ({"MPI_LOCALNRANKS": "4"}, 16, 16, [], 4),
        ({"LOCAL_WORLD_SIZE": "3"}, 16, 16, [], 5),
        ({"LOCAL_WORLD_SIZE": "3"}, 2, 2, [], 1),
        ({"LOCAL_WORLD_SIZE": "2"}, 16, 16, [7.5], 4),
        ({"LOCAL_WORLD_SIZE": "2", "SINGE_THREADS": "16"}, 16, 16, [], 16),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 4, 16, [], 4),  # bound to cores of its own
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 1, 16, [], 1),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 8, 16, [], 4),  # bound to a socket that two share
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),2", "SLURM_NODEID": "1"}, 16, 16, [], 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),2", "SLURM_NODEID": "2"}, 16, 16, [], 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "1", "LOCAL_WORLD_SIZE": "8"}, 16, 16, [], 2),
        ({"MPI_LOCALNRANKS": "some"}, 16, 16, [], 16),
    ],
)
def test_a_rank_takes_its_share_of_the_cores(
    launched, monkeypatch, variables, mine, launchers_cores, quotas, threads
):
    def affinity(process):
        return set(range(launchers_cores if process else mine))

    launched(variables)
    monkeypatch.setattr(os, "sched_getaffinity", affinity, raising=False)
    monkeypatch.setattr(os, "getppid", lambda: 1)  # Wine lacks the call behind it
    monkeypatch.setattr(cores, "quotas", lambda: quotas)
    assert cores.thread_count() == threads
