"""How loops are laid out for the driver."""

import re
import signal
import sys
import threading

import pytest

import singe
from singe import nn
from singe.compiler.cpu import abi, target
from singe.compiler.cpu.kernels import PackKernel
from singe.compiler.cpu.plan import ControlCall
from singe.compiler.cpu.table import Rows


def plan_of(function, *args):
    compiled = singe.jit(function)
    compiled(*args)
    return compiled._newest.program.executable.plan()


def loop_of(plan):
    return next(step for step in plan.schedule if isinstance(step, ControlCall))


def test_a_weight_is_packed_before_the_loop():
    plan = plan_of(
        lambda m, h: singe.scan(lambda h, _: (m(h), None), h, length=9)[0],
        nn.Linear(40, 40).valid(),
        singe.ones(40),
    )
    (body,) = loop_of(plan).bodies
    assert [type(call.kernel) for call in body.prologue] == [PackKernel]
    assert len(body.schedule) == 1


def test_only_a_carry_that_cannot_be_overwritten_gets_a_second_buffer():
    def run(a, b):
        return singe.scan(lambda c, _: ((c[0] * 2, c[1][::-1] + 1), None), (a, b), length=9)[0]

    plan = plan_of(run, singe.ones(100), singe.ones(200))
    assert [spare and spare.size for spare in loop_of(plan).spares] == [None, 200]
    actions = [row.action for row in Rows(plan, target.host()).rows]
    assert actions.count(abi.Action.COPY) == 1


def test_a_tiny_body_leaves_the_other_threads_asleep():
    run = singe.jit(lambda x: singe.scan(lambda x, _: (x.sin(), None), x, length=10_000)[0])
    run(singe.ones(16))
    assert not run._newest.program.executable._table.in_parallel


def test_a_profile_counts_each_iteration(monkeypatch):
    monkeypatch.setattr("singe.compiler.program._PROFILE_SECONDS", 0)
    run = singe.jit(lambda x: singe.while_loop(lambda x: x < 700_001, lambda x: x + 1, x))
    assert re.search(r"% +700001 ", run.profile(singe.tensor(0)))


def test_a_signal_handler_may_call_the_program_that_it_interrupts():
    count = singe.jit(
        lambda n: singe.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, c[1] + c[0]), (0, 0))[1]
    )
    steps, totals = 30_000_000, []
    count(singe.tensor(1))
    earlier = signal.signal(signal.SIGINT, lambda *_: totals.append(count(singe.tensor(5)).item()))
    timer = threading.Timer(0.02, signal.raise_signal, [signal.SIGINT])
    try:
        timer.start()
        total = count(singe.tensor(steps)).item()
        timer.join()
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert (total, totals) == (steps * (steps - 1) // 2, [10])


@pytest.mark.parametrize("most", [sys.maxsize, 10**30])
def test_max_steps_may_be_huge_unless_its_stacks_need_the_room(most):
    def grown(step, x):
        return singe.while_loop(lambda x: x < 10, step, x, max_steps=most)

    def slope(step, x):
        x = x.require_grad()
        return singe.grad(grown(step, x), x)

    def slope_in_a_loop(x):  # doubling saves no values
        return singe.while_loop(lambda x: x < 4, lambda x: slope(lambda x: 2 * x, x), x)

    x = singe.tensor(2.0)
    assert singe.jit(grown)(singe.square, x).item() == 16
    assert singe.jit(slope_in_a_loop)(x).item() == 8
    with pytest.raises(MemoryError, match="bytes of temporary memory"):
        singe.jit(slope)(singe.square, x)
