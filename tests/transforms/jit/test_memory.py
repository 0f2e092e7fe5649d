"""Memory stays flat over a long run."""

import gc
import sys
import tracemalloc

import pytest

import singe
from singe import nn, optim

STEPS = 10_000
ACTIVATION_BYTES = 64 * 64 * 4


def training_step(model, optimizer, x):
    loss = (model(x) ** 2).mean()
    return *optimizer.step(model, loss.backward()), loss.detach()


def forward_only(model, optimizer, x):
    return model, optimizer, model(x).mean().detach()


@pytest.mark.parametrize("compiled", [False, True], ids=["uncompiled", "compiled"])
@pytest.mark.parametrize("step", [training_step, forward_only])
def test_a_long_run_leaves_nothing_behind(step, compiled):
    """Without the cycle collector, so nothing may wait for it either."""
    step = singe.jit(step) if compiled else step
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), singe.ones((2, 4))
    optimizer = optim.SGD(momentum=0.5).init(model)
    gc.disable()
    try:
        for number in range(STEPS):
            model, optimizer, _ = step(model, optimizer, x)
            if number == STEPS // 5:
                before = sys.getallocatedblocks()
        assert sys.getallocatedblocks() - before < STEPS // 10
    finally:
        gc.enable()


@pytest.mark.parametrize("compiled", [False, True], ids=["uncompiled", "compiled"])
def test_a_kept_loss_keeps_nothing_else(compiled):
    def step(model, optimizer, x):
        loss = (model(x) ** 2).mean()
        return *optimizer.step(model, loss.backward()), loss

    step = singe.jit(step) if compiled else step
    model, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU()), singe.ones((64, 64))
    optimizer, losses = optim.SGD().init(model), []
    model, optimizer, _ = step(model, optimizer, x)
    tracemalloc.start()
    for _ in range(500):
        model, optimizer, loss = step(model, optimizer, x)
        losses.append(loss)
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert grown / len(losses) < ACTIVATION_BYTES / 8


def test_a_loss_can_be_differentiated_again_until_training_has_moved_past_it():
    model, x = nn.Linear(1, 1), singe.ones((1, 1))
    optimizer, losses = optim.SGD().init(model), []
    shared = singe.tensor(2.0).require_grad().exp()  # in every step, so never freed
    for _ in range(6):
        losses.append(model(x).sum() * shared)
        model, optimizer = optimizer.step(model, (losses[-1] / 2).backward().clip_norm(1.0))
    assert [len(loss.backward()) for loss in losses[-3:]] == [3, 3, 3]
    with pytest.raises(singe.SingeError, match="history has been freed"):
        losses[-4].backward()
