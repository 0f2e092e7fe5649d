"""Gradients of compiled functions that don't call backward themselves."""

import numpy as np
import pytest
from support.gradients import assert_gradients, derivative_of

import singe
from singe import nn, optim


def test_first_and_second_derivatives():
    rng = np.random.default_rng(0)
    inner = singe.jit(lambda a, b: ((a @ b).tanh(), a * a, b.argmax()))

    def function(a, b):
        first, second, _ = inner(singe.sin(a), b)
        return first + second[:, :2]

    arrays = [rng.normal(size=(2, 3)), rng.normal(size=(3, 2))]
    assert_gradients(function, arrays, rng)
    assert_gradients(derivative_of(function, rng), arrays, rng)


@pytest.mark.parametrize("given", ["as an argument", "in the closure"])
def test_a_compiled_forward_pass_trains_like_an_uncompiled_one(given):
    model = nn.Sequential(nn.Conv2d(1, 3, 2), nn.BatchNorm2d(3), nn.Dropout(0.4))
    x = singe.random.normal((4, 1, 3, 3))
    by_argument = singe.jit(lambda model, x: model(x))
    compiled = singe.jit(model) if given == "in the closure" else lambda x: by_argument(model, x)
    by_argument(model.clone(), x)  # so the program has been traced with other ids

    def trained(forward):
        singe.seed(1)
        y = forward(x)
        singe.random.uniform(3)  # the backward pass must still see the forward pass's mask
        return optim.SGD(lr=0.1).init(model).step(model, (y * y).sum().backward())[0].tensors()

    result, expected = trained(compiled), trained(model)
    assert result["1.num_batches_tracked"].item() == 1
    for path, values in expected.items():
        np.testing.assert_allclose(result[path].numpy(), values.numpy(), atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", "numpy"])
def test_a_function_that_calls_backward_returns_untracked_results(device):
    def function(model, x):
        loss = model(x).sum()
        return model, loss, loss.backward()

    model, loss, _ = singe.jit(function)(nn.Linear(2, 1, device=device), np.ones((1, 2)))
    assert model.weight.tracked
    assert not loss.tracked


def test_a_history_that_backward_cannot_follow_is_reported():
    encoder, head = nn.Linear(2, 2), nn.Linear(2, 1)
    with pytest.warns(singe.SingeWarning, match="get no gradient"):
        singe.jit(lambda head, h: head(h).sum().backward())(head, encoder(singe.ones((1, 2))))


def test_only_the_outputs_that_are_used_update_state(mode):
    model, x = nn.BatchNorm2d(1), singe.arange(4.0).reshape(1, 1, 2, 2)
    first, second = mode.run(lambda m, x: (m(x).sum(), m(x + 100).sum()), model, x)
    optimizer = optim.SGD().init(model)
    for grads, mean, count in [
        (first.backward(), 0.15, 1),
        (first.backward() + second.backward(), 10.285, 2),
        ((second + first).backward(), 10.285, 2),
    ]:
        stepped, _ = optimizer.step(model, grads)
        assert stepped.running_mean.item() == pytest.approx(mean)
        assert stepped.num_batches_tracked.item() == count


def test_a_result_can_be_made_tracked_inside(mode):
    y = mode.run(lambda x: (x * 2).require_grad(), singe.ones(2))
    assert (y * y).sum().backward()[y].tolist() == [4, 4]
