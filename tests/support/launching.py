"""Real launchers, each in a network namespace that has loopback alone.

mpiexec and torchrun listen on every interface, whatever address they are given.
"""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import unittest
from pathlib import Path

LAUNCHERS = ("mpiexec", "torchrun")
_TESTS = str(Path(__file__).parents[1])
# Brings loopback up as `ip link set lo up` would (SIOCSIFFLAGS, IFF_UP), and becomes the launcher.
_WITH_LOOPBACK = """
import fcntl, os, signal, socket, struct, sys
with socket.socket() as any_socket:
    fcntl.ioctl(any_socket, 0x8914, struct.pack("16sH22x", b"lo", 1))
signal.signal(signal.SIGINT, signal.SIG_DFL)
os.execvp(sys.argv[1], sys.argv[1:])
"""
_ISOLATED = ("unshare", "-rn", sys.executable, "-ISc", _WITH_LOOPBACK)
_JOB = "LAUNCHING_TEST_JOB"


@functools.cache
def why_no_namespace():
    if sys.platform != "linux":
        return "namespaces are Linux's"
    try:
        tried = subprocess.run([*_ISOLATED, "true"], capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return (tried.stderr.strip() or "unshare failed") if tried.returncode else None


def command(launcher, ranks):
    if launcher == "restarting torchrun":
        where = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:29400", "--local-addr=127.0.0.1"]
        options = [f"--nproc-per-node={ranks}", "--max-restarts=1", *where]
        return [sys.executable, "-m", "torch.distributed.run", *options]
    if launcher == "torchrun":
        where = ["--master-addr", "127.0.0.1", "--master-port", "29500"]
        return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *where]
    assert launcher == "mpiexec", launcher
    mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts"))
    assert mpiexec, "the tests need the mpich wheel, which the test extra installs"
    return [mpiexec, "-n", str(ranks), sys.executable]


@contextlib.contextmanager
def started(launcher, ranks, script, *args, env=None, **options):
    """The launcher as a `Popen` with text pipes. No rank outlives the block."""
    if why := why_no_namespace():
        # pytest honours this, and the benchmark can do without pytest.
        raise unittest.SkipTest(f"no network namespace can be made to run {launcher} in: {why}")
    job = os.urandom(8).hex()
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment.pop("PYTHONUNBUFFERED", None)  # or the ranks' output would mix within lines
    environment |= {**(env or {}), _JOB: job}
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, [environment.get("PYTHONPATH"), _TESTS])
    )
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*_ISOLATED, *command(launcher, ranks), *map(str, (script, *args))],
        env=environment,
        text=True,
        **pipes | options,
    ) as process:
        try:
            yield process
        finally:
            process.kill()
            _kill_job(job)


def launch(launcher, ranks, script, *args, env=None, timeout=300, **options):
    """Run a script on `ranks` ranks to its end. `env` adds to the environment."""
    with started(launcher, ranks, script, *args, env=env, **options) as process:
        return finish(process, timeout)


def finish(process, timeout=300):
    """Wait for a launcher that `started` gave."""
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired as late:
        output = b"\n".join(filter(None, [late.stdout, late.stderr])).decode(errors="replace")
        raise AssertionError(
            f"the job had not ended after {timeout} s. It printed:\n{output}"
        ) from None
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def _kill_job(job):
    """Launchers give each rank a session of its own, so they are found by what they inherited."""
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # gone, or another user's
            if f"{_JOB}={job}".encode() in (path / "environ").read_bytes():
                os.kill(int(path.name), signal.SIGKILL)
