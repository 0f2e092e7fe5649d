"""Calls from several threads at once."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.processes import python

import singe
from singe import nn, optim
from singe.compiler.cpu import abi
from singe.compiler.cpu.runtime import thread_pool


@singe.jit
def wait_for(flags):
    """Never ends, unless somebody breaks the rules and writes to the tensor's memory."""
    return singe.while_loop(lambda n: singe.take(flags, n % 2) == 0, lambda n: n + 1, 0)


def test_two_calls_that_wait_for_each_other_both_finish(monkeypatch):
    wait_for(singe.tensor([1, 1]))
    pool, flags = thread_pool.current, [singe.tensor([0, 0]) for _ in range(2)]
    run, paused = pool.run, set()

    def release_once_both_have_run(*args):
        refused = run(*args)
        paused.add(threading.get_ident())
        if len(paused) == 2:
            for own in flags:
                own._data[:] = 1
        return refused

    monkeypatch.setattr(pool, "run", release_once_both_have_run)
    with ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(wait_for, own) for own in flags]
        try:
            assert all(call.result(60).item() > 0 for call in calls)
        finally:
            for own in flags:
                own._data[:] = 1


def test_overlapping_calls_give_the_bits_of_lone_ones():
    """Training with donation, inference, a failing check and a large uncompiled op, all at once."""

    @singe.jit(donate=("model", "optimizer"))
    def step(model, optimizer, x, y):
        return optimizer.step(model, nn.cross_entropy(model(x), y).backward())

    predict = singe.jit(lambda model, x: model(x))
    shared = nn.Sequential(nn.Linear(96, 160), nn.Tanh(), nn.Linear(160, 8))

    def work(seed):
        rng = np.random.default_rng(seed)
        x, y = rng.standard_normal((128, 96), np.float32), rng.integers(0, 8, 128)
        model, results = shared.to("cpu"), []
        optimizer = optim.SGD(lr=0.1).init(model)
        for _ in range(40):
            with pytest.raises(IndexError, match=f"label {100 + seed} "):
                step(model, optimizer, x, y * 0 + 100 + seed)
            model, optimizer = step(model, optimizer, x, y)
            results += [predict(own.valid(), x) for own in (model, shared)]
            results.append(singe.tensor(np.tile(x, (6, 1))).exp())
        return [result.numpy().tobytes() for result in results]

    expected = list(map(work, range(6)))
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(work, range(6))) == expected


def test_a_worker_is_asked_to_step_aside_for_a_second_caller(monkeypatch):
    monkeypatch.setenv("SINGE_THREADS", "4")
    monkeypatch.setattr(thread_pool, "current", pool := thread_pool.ThreadPool())
    monkeypatch.setattr(pool, "_wake", lambda: None)  # a worker would take the request down
    function, x = singe.jit(lambda x: x.exp().sum()), singe.zeros(2**18)
    asked = []
    for others in (0, 1, 2, 9):
        function(x)
        pool._board[abi.Board.CALLERS] = others
        assert function(x).item() == 2**18
        asked.append(np.flatnonzero(pool._board[abi.Board.CROWDED :][:4]).tolist())
        pool._board[abi.Board.CALLERS] = 0
    assert asked == [[], [3], [2, 3], [2, 3]]


def test_calls_in_turn_share_one_lane(monkeypatch):
    monkeypatch.setattr(thread_pool, "current", pool := thread_pool.ThreadPool())
    function = singe.jit(lambda x: (x @ x) @ x)
    for _ in range(3):
        with ThreadPoolExecutor(1) as threads:
            threads.submit(function, singe.ones((4, 4))).result()
    assert len(pool.idle_lanes) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_process_may_fork_and_exit_while_other_threads_are_in_calls():
    source = """
import os, threading, singe
function, x = singe.jit(lambda x: (x @ x).sum()), singe.ones((256, 256))
function(x)
def work():
    while True:
        function(x)
for _ in range(4):
    threading.Thread(target=work, daemon=True).start()
for _ in range(10):
    if os.fork() == 0:
        os._exit(function(x).item() != 256**3)
    print(os.wait()[1], end="")
"""
    assert python(source, SINGE_THREADS="3") == "0" * 10
