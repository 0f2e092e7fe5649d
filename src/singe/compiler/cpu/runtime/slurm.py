"""Whether Slurm's variables describe this process, or were only inherited by it.

The shell of `srun -n 4 --pty bash` is task 0 of 4, but no other task runs what is typed into it.
It passes its variables on, also to `sbatch`, and `SLURM_PTY_PORT` even outlives a later `srun`.
So the variables alone cannot tell, and this looks at the process of the task.
"""

import os
from pathlib import Path

_PROC = "/proc"


def is_alone() -> bool:
    """Whether this was started from a Slurm job's interactive shell or its batch script."""
    task = os.environ.get("SLURM_TASK_PID", "unknown")
    has_pty = "SLURM_PTY_PORT" in os.environ and os.environ.get("SLURM_PROCID", "0") == "0"
    # On another machine, or once the task has ended, its number may be another process's.
    if f"SLURM_TASK_PID={task}\0".encode() not in _read(task, "environ"):
        return has_pty and task != str(os.getpid())
    return _is_batch_script(task) or (has_pty and _is_interactive_shell(task))


def _is_batch_script(task: str) -> bool:
    """After `exec`, only the title of Slurm's daemon says so, and some clusters hide that."""
    title = _read(_status(task).get("parent", "unknown"), "cmdline")
    return b"/slurm_script\0" in _read(task, "cmdline") or b".batch]" in title


def _is_interactive_shell(task: str) -> bool:
    """A shell on a terminal gives each command a process group of its own. A wrapper does not."""
    theirs, ours = _status(task), _status("self")
    return theirs.get("terminal") != "0" and theirs.get("group") != ours.get("group")


def _status(process: str) -> dict[str, str]:
    fields = _read(process, "stat").rpartition(b")")[2].decode().split()  # after its name
    return dict(zip(("state", "parent", "group", "session", "terminal"), fields, strict=False))


def _read(process: str, name: str) -> bytes:
    try:
        return Path(_PROC, process, name).read_bytes()
    except OSError:
        return b""
