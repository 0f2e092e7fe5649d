"""Uncompiled, `cpu` runs an elementwise rule as a whole, and no bit shows it."""

import numpy as np
import pytest

import singe
from singe import nn, optim
from singe.compiler.cpu.runtime.thread_pool import ThreadPool

RULES = [
    optim.SGD(lr=0.1),
    optim.SGD(lr=0.1, momentum=0.9, dampening=0.2, weight_decay=0.1, maximize=True),
    optim.SGD(lr=0.1, momentum=0.9, nesterov=True),
    optim.Adam(amsgrad=True, weight_decay=0.1),
    optim.AdamW(lr=optim.StepDecay(initial=0.1, every=1, factor=0.5)),
    optim.RMSprop(centered=True, momentum=0.5),
    optim.Adagrad(lr_decay=0.1),
]
LARGE = (301, 223)


def updated(rule, shape, dtype, device):
    rng = np.random.default_rng(0)
    model = nn.Linear(*shape[::-1]).astype(dtype).to(device)
    model = model.map(lambda _, x: singe.tensor(rng.normal(size=x.shape), dtype, device))
    optimizer = rule.init(model)
    for step in range(3):
        slope = rng.normal(size=shape[::-1])
        slope.flat[:4] = np.nan, np.inf, 1e-41, -0.0
        # The gradient is transposed in memory, or not.
        slope = singe.tensor(slope if step % 2 else slope.T, dtype, device)
        loss = ((model.weight.mT if step % 2 else model.weight) * slope).sum() + model.bias.sum()
        model, optimizer = optimizer.step(model, loss.backward())
    return {path: x.numpy() for path, x in singe.to_record((model, optimizer)).items()}


@pytest.mark.parametrize("dtype", [singe.float32, singe.float64], ids=str)
@pytest.mark.parametrize("shape", [(3, 5), LARGE], ids=["small", "large"])
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
def test_it_gives_the_bits_of_the_reference(rule, shape, dtype):
    found, expected = (updated(rule, shape, dtype, device) for device in ("cpu", "numpy"))
    assert found.keys() == expected.keys()
    for path, values in expected.items():
        np.testing.assert_array_equal(found[path], values, path, strict=True)


def test_a_large_parameter_takes_one_kernel(monkeypatch):
    model = nn.Linear(*LARGE)
    optimizer, grads = optim.Adam().init(model), model(singe.ones((2, LARGE[0]))).sum().backward()
    rows, run = [], ThreadPool.run
    monkeypatch.setattr(ThreadPool, "run", lambda *args: run(*args) or rows.append(args[1].rows))
    stepped, _ = optimizer.step(model, grads)
    assert rows == [1]
    np.testing.assert_allclose(stepped.weight, model.weight - 1e-3, atol=1e-7)


def test_gradients_flow_through_an_update():
    lr, grad = singe.tensor(0.5).require_grad(), singe.tensor([1.0, 2.0])
    param, _ = optim.SGD().update(singe.zeros(2), grad, None, lr=lr, step=singe.tensor(1))
    assert singe.grad(param.sum(), lr).item() == -3
