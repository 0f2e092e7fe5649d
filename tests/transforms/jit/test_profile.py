"""What the profiler says, apart from its times."""

import pytest

import singe
from singe import nn, optim
from singe.compiler import program
from singe.compiler.cpu import target


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(program, "_PROFILE_SECONDS", 0)


def arguments(label=0):
    model = nn.Sequential(
        {"body": nn.Linear(40, 50), "drop": nn.Dropout(), "head": nn.Linear(50, 3)}
    )
    return model, optim.Adam().init(model), singe.ones((32, 40)), singe.full(32, label)


@singe.jit(donate=("model", "optimizer"))
def step(model, optimizer, x, y):
    return optimizer.step(model, nn.cross_entropy(model(x), y).backward())


def test_kernels_are_traced_back_to_layers():
    _, kernels, layers = step.profile(*arguments()).split("\n\n")
    (forward,) = (line for line in kernels.splitlines() if "product 32x50x[40]" in line)
    assert "  body" in forward
    assert "body backward, body update | product" in kernels
    assert {"body", "head"} <= {line.split()[-1] for line in layers.splitlines()}


def test_bytes_count_each_operand_once():
    assert "12.0 KiB" in singe.jit(lambda a, b: a * b + a).profile(*singe.ones((2, 1024)))
    assert "12.0 KiB" in singe.jit(lambda a, b: a @ b).profile(*singe.ones((2, 32, 32)))


def test_profiling_changes_nothing():
    model, optimizer, x, y = arguments()
    model, optimizer = step(model, optimizer, x, y)
    weights, state = model.body.weight.tolist(), singe.random.state()
    step.profile(model, optimizer, x, y)
    assert (model.body.weight.tolist(), singe.random.state()) == (weights, state)


def test_a_failed_check_raises_instead_of_being_timed():
    with pytest.raises(IndexError, match="label 3"):
        step.profile(*arguments(label=3))


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("SINGE_ISA", "avx3")
    with pytest.raises(ValueError, match="SINGE_ISA must be 'avx2' or unset"):
        target.host.__wrapped__()
