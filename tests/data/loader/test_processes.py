"""What only processes can do: die, be signalled, be orphaned, and need pickling."""

import contextlib
import multiprocessing
import operator
import os
import random
import select
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from data.helpers import Items, listed, workers_alive

import singe
from singe import data
from singe.data.loader import processes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these fork and send signals")
PATIENCE = 120


@pytest.fixture(autouse=True)
def _no_worker_is_left():
    yield
    assert not workers_alive()


@pytest.fixture
def spawning(monkeypatch):
    monkeypatch.setattr(processes, "_forks", lambda: False)


def loader(dataset, batch_size=1, workers=2, **options):
    return data.DataLoader(dataset, batch_size, workers=workers, processes=True, **options)


def test_items_are_read_in_other_processes():
    assert [os.getpid()] not in listed(loader(Items(4, lambda _: os.getpid())))


def exit_leaving_a_child(hold, release):
    if os.fork() == 0:
        os.close(release)
        os.read(hold, 1)
    os._exit(3)


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (lambda *_: os._exit(0), "exited with status 0"),
        (lambda *_: signal.raise_signal(signal.SIGKILL), "was killed by SIGKILL"),
        (lambda *_: signal.raise_signal(signal.SIGTERM), "was killed by SIGTERM"),
        (exit_leaving_a_child, "exited with status 3"),
    ],
)
def test_a_death_is_reported_in_its_turn_with_the_item(end, message):
    pipe, seen = os.pipe(), []
    try:
        with pytest.raises(singe.SingeError, match=f"{message} while reading item 5 of Items"):
            seen.extend(loader(Items(8, lambda index: end(*pipe) if index == 5 else index), 2))
    finally:
        for descriptor in pipe:
            os.close(descriptor)
    assert listed(seen) == [[0, 1], [2, 3]]


def test_a_worker_killed_from_outside_is_reported():
    batches = loader(Items(100, lambda _: os.getpid()), workers=1).epoch(1)
    os.kill(next(batches).item(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match=r"killed by SIGKILL .* If memory ran out"):
        list(batches)


def test_stopping_early_ends_workers_that_are_stuck():
    batches = loader(Items(9, lambda index: index and threading.Event().wait())).epoch(1)
    assert next(batches).item() == 0
    batches.close()


def test_epochs_leak_no_descriptors():
    def descriptors_after_an_epoch():
        list(loader(range(4)))
        return len(list(Path("/proc/self/fd").iterdir()))

    assert descriptors_after_an_epoch() >= descriptors_after_an_epoch()


def test_a_batch_larger_than_a_pipe_arrives_whole():
    array = np.random.default_rng(0).random((4, 1 << 18), np.float32)
    batches = [x.numpy() for (x,) in loader(data.ArrayDataset(array), 2)]
    np.testing.assert_array_equal(np.concatenate(batches), array)


def test_a_batch_that_cannot_be_pickled_is_named():
    with pytest.raises(singe.SingeError, match="batch of items 0, 1 cannot be pickled"):
        list(loader(range(4), 2, batcher=lambda _: threading.Lock()))


@pytest.mark.parametrize(
    "draw", [random.random, np.random.random, lambda: torch.rand(())], ids=["py", "numpy", "torch"]
)
def test_global_generators_differ_by_batch_and_not_by_worker(draw):
    def values(workers):
        draws = loader(Items(4, lambda _: draw()), workers=workers)
        return [batch.item() for _ in range(2) for batch in draws]

    assert len(set(values(1))) == 8
    assert values(1) == values(3)


@pytest.mark.parametrize("host_devices", [processes._HOST_DEVICES, ("cpu",)], ids=["host", "gpu"])
@pytest.mark.parametrize(("default", "device"), [("torch", None), ("torch", "numpy")])
def test_batches_end_on_the_right_device(monkeypatch, host_devices, default, device):
    monkeypatch.setattr(processes, "_HOST_DEVICES", host_devices)
    singe.set_default_device(default)
    ((x, (made_on,)),) = loader(Items(1, lambda _: (1, singe.ones(1).device)), device=device)
    assert x.device == (device or default)
    assert made_on in host_devices


def test_a_worker_runs_compiled_code_after_its_parent_has():
    total = singe.jit(lambda x: singe.sum(x @ x))
    assert total(singe.ones((256, 256))).item() == 256**3
    dataset = Items(2, lambda index: total(singe.full((256, 256), float(index))))
    assert listed(loader(dataset)) == [[0], [256**3]]


def test_a_worker_prints_although_a_display_holds_the_stream(capfd, monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    list(loader(Items(1, lambda index: print("from the worker") or index)))
    assert capfd.readouterr().out == "from the worker\n"


def test_a_daemon_is_told_to_use_threads(monkeypatch):
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    with pytest.raises(singe.SingeError, match=r"daemon.*processes=False"):
        list(loader(range(2)))


def test_a_failed_start_ends_the_workers_before_it(monkeypatch):
    fork, allowed = os.fork, iter([True, False])

    def limited():
        if next(allowed):
            return fork()
        raise BlockingIOError("too many processes")

    monkeypatch.setattr(os, "fork", limited)
    with pytest.raises(singe.SingeError, match="cannot start a worker process: too many"):
        list(loader(range(2)))


def test_spawning_explains_a_lambda(spawning):
    with pytest.raises(singe.SingeError, match=r"cannot be pickled.*lambda.*top level"):
        list(loader(data.map(range(2), lambda x: x)))


class OnlyHere:
    def __reduce__(self):
        return operator.getitem, ({}, "a class of the notebook")


def test_spawning_explains_a_dataset_that_the_worker_cannot_import(spawning):
    with pytest.raises(singe.SingeError, match=r"cannot unpickle.*notebook.*top level"):
        list(loader([OnlyHere()], workers=1))


PROGRAM = """
import ctypes, multiprocessing, os, signal, sys, threading
from singe import data

def draw(index):
    return [index, data.rng().integers(1000)]

def stuck(index):
    if index:
        print("stuck", flush=True)
        threading.Event().wait()
    return index

def stuck_with_the_gil(index):
    print("stuck", flush=True)
    ctypes.PyDLL(None).sleep(3600)

def loader(function, workers=1, processes=True):
    return data.DataLoader(data.map(range(40), function), workers=workers, processes=processes)

"""


@contextlib.contextmanager
def running(tmp_path, body, method="fork", guard='__name__ == "__main__"'):
    """A program in a process group of its own, as a terminal would start it."""
    body = f"multiprocessing.set_start_method({method!r}, force=True)\n{textwrap.dedent(body)}"
    script = tmp_path / "program.py"
    script.write_text(f"{PROGRAM}if {guard}:\n{textwrap.indent(body, '    ')}")
    with subprocess.Popen(
        [sys.executable, script],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as program:
        try:
            yield program
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(program.pid, signal.SIGKILL)


def finished(program):
    """Workers share the program's pipes, so this returns only once all of them are gone."""
    out, errors = program.communicate(timeout=PATIENCE)
    return program.returncode, out, errors


def wait_until_stuck(program):
    assert select.select([program.stdout], [], [], PATIENCE)[0]
    assert program.stdout.readline() == "stuck\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_signals_that_the_parent_handles_do_not_end_its_workers(tmp_path, method):
    """They are sent all along, so they also meet workers that are starting."""
    body = """
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        done = threading.Event()

        def pester():
            while not done.wait(0.002):
                os.killpg(0, signal.SIGINT)
                os.killpg(0, signal.SIGTERM)

        expected = [batch.tolist() for batch in loader(draw, workers=0)]
        threading.Thread(target=pester).start()
        try:
            print([batch.tolist() for batch in loader(draw, workers=2)] == expected)
        finally:
            done.set()
    """
    with running(tmp_path, body, method) as program:
        assert finished(program) == (0, "True\n", "")


def test_ctrl_c_that_nobody_handles_ends_everything_with_one_traceback(tmp_path):
    body = "signal.signal(signal.SIGINT, signal.default_int_handler); list(loader(stuck))"
    with running(tmp_path, body) as program:
        wait_until_stuck(program)
        os.killpg(program.pid, signal.SIGINT)
        status, _, errors = finished(program)
    assert (status, errors.count("KeyboardInterrupt")) == (-signal.SIGINT, 1)


@pytest.mark.parametrize(
    "body",
    [
        "list(loader(stuck_with_the_gil))",
        "threading.Thread(target=list, args=[loader(stuck)]).start(); threading.Event().wait()",
    ],
    ids=["holding the GIL", "started by a thread"],
)
def test_workers_die_with_a_parent_that_is_killed(tmp_path, body):
    with running(tmp_path, body) as program:
        wait_until_stuck(program)
        program.kill()
        assert finished(program) == (-signal.SIGKILL, "", "")


def test_a_program_exits_in_the_middle_of_epochs(tmp_path):
    body = """
        signal.signal(signal.SIGTERM, lambda *_: None)
        unfinished = [iter(loader(draw, 2, processes)) for processes in (True, False)]
        print([next(batches).shape for batches in unfinished])
    """
    with running(tmp_path, body) as program:
        assert finished(program) == (0, "[(1, 2), (1, 2)]\n", "")


def test_spawning_explains_a_script_with_no_main_guard(tmp_path):
    body = "list(data.DataLoader(list(range(10**6)), workers=1, processes=True))"
    with running(tmp_path, body, "spawn", guard="True") as program:
        status, _, errors = finished(program)
    assert status == 1
    assert 'under `if __name__ == "__main__":`' in errors.splitlines()[-1]
