"""An optimizer's state stays usable, whatever happens around it."""

import copy

import pytest

import singe
from singe import nn, optim


def stepped(model, optimizer, lr=None):
    return optimizer.step(model, model.weight.sum().backward(), lr)


def test_sync_starts_afresh_for_a_parameter_of_a_new_shape():
    model = nn.Linear(2, 2)
    model, optimizer = stepped(model, optim.Adam().init(model))
    model = model.replace({"weight": singe.ones((3, 2))})
    _, optimizer = stepped(model, optimizer.sync(model))
    assert optimizer.state["weight"].step.item() == 1


def test_a_deep_copy_of_a_model_with_its_optimizer_trains():
    model = nn.Linear(2, 2)
    twin, optimizer = copy.deepcopy((model, optim.SGD(lr=1).init(model)))
    assert twin.weight.id != model.weight.id
    assert stepped(twin, optimizer)[0].weight.tolist() == (model.weight - 1).tolist()


@pytest.mark.parametrize("lr", [-1.0, float("nan")])
def test_a_bad_rate_is_refused(lr, mode):
    model = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="lr"):
        mode.run(stepped, model, optim.SGD().init(model), lr)


@pytest.mark.parametrize(
    ("initial", "message"), [(None, "form that init_state gives"), (0.0, "holds a float")]
)
def test_state_that_could_not_be_resumed_is_refused_at_once(initial, message):
    class Lazy(optim.Rule):
        def init_state(self, param):
            return initial

        def update(self, param, grad, state, *, lr, step):
            return param, grad if state is None else state + 1

    model = nn.Linear(2, 2)
    with pytest.raises(singe.SingeError, match=message):
        stepped(model, Lazy().init(model))


def test_a_plain_average_counts_the_batches_of_one_update(mode):
    def step(model, optimizer, x):
        grads = [model(x + shift).sum().backward() for shift in (0, 10, 50)]
        return optimizer.step(model, grads[0] + grads[1] + grads[2])

    model, x = nn.BatchNorm1d(1, momentum=None), singe.arange(4.0).reshape(4, 1)
    model, optimizer = mode.run(step, model, optim.SGD().init(model), x)
    assert model.running_mean.item() == pytest.approx(21.5)
    model, _ = mode.run(step, model, optimizer, x + 2)
    assert model.running_mean.item() == pytest.approx(22.5)
