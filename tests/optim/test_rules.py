import numpy as np
import pytest
import torch
from support.twins import assert_close, loaded

import singe
from singe import nn, optim

RULES = [
    ("SGD", {"lr": 0.05}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.05, "momentum": 0.8, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.02, "betas": (0.0, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("name", "settings"), RULES, ids=str)
def test_rule_follows_pytorch(name, settings, mode):
    twin = torch.nn.Linear(7, 5)
    model = loaded(nn.Linear(7, 5), twin)
    optimizer = getattr(optim, name)(**settings).init(model)
    reference = getattr(torch.optim, name)(twin.parameters(), **settings)
    step = mode.wrap(lambda m, o, x: o.step(m, (m(x) ** 2).mean().backward()))
    for x in np.random.default_rng(0).normal(size=(60, 4, 7)).astype(np.float32):
        model, optimizer = step(model, optimizer, singe.tensor(x))
        reference.zero_grad()
        (twin(torch.from_numpy(x)) ** 2).mean().backward()
        reference.step()
    for path, param in twin.named_parameters():
        assert_close(model.parameters()[path], param, 1e-5)


def test_a_parameter_without_a_gradient_stays_as_it_is(mode):
    model = nn.Linear(2, 1)
    step = mode.wrap(lambda m, o: o.step(m, m.bias.sum().backward()))
    stepped, _ = step(model, optim.SGD(lr=1, weight_decay=0.5).init(model))
    assert stepped.weight.tolist() == model.weight.tolist()
    assert stepped.bias.item() == pytest.approx(model.bias.item() / 2 - 1)


def test_gradients_apply_to_a_copy_on_another_device():
    model = nn.Linear(1, 1)
    moved, _ = optim.SGD(lr=1).init(model).step(model.to("numpy"), model.bias.sum().backward())
    assert moved.devices() == ["numpy"]
    assert moved.bias.item() == pytest.approx(model.bias.item() - 1)


def test_sync_keeps_old_state_and_adds_new():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)).freeze("0")
    x = singe.ones((1, 1))
    model, optimizer = optim.Adam().init(model).step(model, model(x).backward())
    model = model.unfreeze()
    with pytest.raises(singe.SingeError, match=r"no state for 0\.weight.*sync"):
        optimizer.step(model, model(x).backward())
    _, optimizer = optimizer.sync(model).step(model, model(x).backward())
    assert [entry.step.item() for entry in optimizer.state.values()] == [1, 1, 2, 2]


def test_mistakes():
    model = nn.Linear(1, 1)
    optimizer = optim.SGD().init(model)
    with pytest.raises(singe.SingeError, match="none of the gradients"):
        optimizer.step(model, model.clone().bias.sum().backward())
    with pytest.raises(singe.SingeError, match="no zero_grad"):
        optimizer.zero_grad()
    with pytest.raises(singe.SingeError, match="lr must be from 0"):
        optim.Adam(lr=-1)
    with pytest.raises(singe.SingeError, match="nesterov needs momentum"):
        optim.SGD(nesterov=True)
    with pytest.warns(singe.SingeWarning, match="model, optimizer = optimizer.step"):
        optimizer.step(model, model.bias.sum().backward())
