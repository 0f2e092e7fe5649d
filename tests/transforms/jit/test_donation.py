import copy

import numpy as np
import pytest

import singe
from singe import nn, optim
from singe.compiler.cpu.runtime import thread_pool


@pytest.fixture(params=["cpu", "numpy"], autouse=True)
def device(request):
    singe.set_default_device(request.param)
    return request.param


def step(model, optimizer, x, y):
    return optimizer.step(model, nn.cross_entropy(model(x), y).backward())


@pytest.fixture(params=[1, 3], ids=["general path", "fast path"])
def training(request):
    """A model and an optimizer that a compiled step has returned, so their memory can be reused."""
    model = nn.Linear(40, 30)
    donating = singe.jit(step, donate=("model", "optimizer"))
    batch = singe.random.normal((8, 40)), singe.arange(8)
    for _ in range(request.param):
        state = donating(model.to(batch[0].device), optim.Adam().init(model), *batch)
    return donating, *state, batch


def test_donated_arguments_cannot_be_read(training):
    donating, model, optimizer, batch = training
    donating(model, optimizer, *batch)
    for read in (
        lambda: model.weight,
        lambda: optimizer.rule,
        lambda: donating(model, optimizer, *batch),
    ):
        with pytest.raises(singe.SingeError, match="donated"):
            read()
    x = singe.ones(3)
    assert singe.jit(lambda x: x, donate="x")(x).tolist() == [1, 1, 1]
    with pytest.raises(singe.SingeError, match="donated"):
        x.numpy()


def test_memory_that_nothing_else_holds_is_reused(training, device):
    donating, model, optimizer, batch = training
    address = model.weight._data.ctypes.data
    model, _ = donating(model, optimizer, *batch)
    assert device != "cpu" or model.weight._data.ctypes.data == address


@pytest.mark.parametrize(
    "keep",
    [
        lambda m: m.weight,
        lambda m: m.weight.T[1:],
        lambda m: m.valid().weight,
        lambda m: m.weight.reshape(30, 40),
    ],
)
def test_memory_that_something_else_holds_is_spared(training, keep):
    donating, model, optimizer, batch = training
    kept = keep(model)
    before = kept.numpy()
    for _ in range(4):
        model, optimizer = donating(model, optimizer, *batch)
    np.testing.assert_array_equal(kept.numpy(), before)


def test_a_submodule_survives_for_its_parent(training):
    donating, model, optimizer, batch = training
    parent = nn.Sequential(model)
    before = parent(batch[0]).numpy()
    donating(model, optimizer, *batch)
    np.testing.assert_array_equal(parent(batch[0]).numpy(), before)


def test_a_bad_label_costs_nothing(training):
    donating, model, optimizer, (x, y) = training
    before = model.weight.numpy()
    with pytest.raises(IndexError, match="label 32 is out of range for 30 classes"):
        donating(model, optimizer, x, y + 25)
    np.testing.assert_array_equal(model.weight.numpy(), before)
    assert type(optimizer.rule.lr) is float
    donating(model, optimizer, x, y)


def test_a_donated_array_may_leave_the_pool_while_it_is_being_reused():
    """Kept results of the same shape push it out."""
    advance = singe.jit(lambda x: (x + 1, x * 2), donate="x")
    x, kept = singe.zeros(100), []
    for _ in range(20):
        x, doubled = advance(x)
        kept.append(doubled)
    assert [y.tolist()[0] for y in kept] == list(range(0, 40, 2))


@pytest.mark.parametrize("when", ["before", "after"])
def test_an_interrupt_leaves_a_model_and_an_optimizer_that_belong_together(
    training, when, monkeypatch, device
):
    if device != "cpu":
        pytest.skip("interrupts the native call")
    donating, model, optimizer, batch = training
    expected = step(model, optimizer, *batch)[0].weight if when == "after" else model.weight
    expected, run = expected.numpy(), thread_pool.current.run

    def interrupted(*args):
        if when == "after":
            run(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(thread_pool.current, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        donating(model, optimizer, *batch)
    np.testing.assert_allclose(model.weight.numpy(), expected, atol=1e-6)
    assert optimizer.state["weight"].step.item() == (2 if when == "after" else 1)


def test_a_tensor_that_a_module_holds_is_spared():
    class Start(nn.Module):
        def __init__(self):
            self.state = singe.ones(3)

    for model in (Start(), Start().to(singe.ones(1).device)):
        singe.jit(lambda x: x + 1, donate="x")(model.state)
        assert model.state.tolist() == [1, 1, 1]


def test_values_derived_from_others_are_donated_alone():
    model, x = nn.BatchNorm1d(2), singe.random.normal((3, 2))
    loss, vector = (model(x) * x).sum(), singe.ones(2)
    grads, take = loss.backward(), singe.jit(lambda value: None, donate="value")
    for value in (grads.only(model), grads * 0.5, grads[model.bias], vector.T, copy.copy(vector)):
        take(value)
    for usable in (grads, loss.backward()):
        stepped, _ = optim.SGD().init(model).step(model, usable)
        assert stepped.num_batches_tracked.item() == 1
    assert vector.tolist() == [1, 1]
