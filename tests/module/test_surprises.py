"""Ways in which a model could quietly differ from what its author meant."""

import types

import pytest
import torch

import singe
from singe import nn, optim


def network():
    return nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.Dropout()), nn.Dropout())


def modes(model):
    return {path: part.training for path, part in model.modules().items()}


@pytest.mark.parametrize("pattern", ["0", "0.0", "*.weight", "1"])
def test_unfreeze_undoes_freeze(pattern):
    assert modes(network().freeze(pattern).unfreeze(pattern)) == modes(network())


def test_dropout_frozen_by_name_stays_frozen():
    found = modes(network().freeze("0.1").freeze("0.0").unfreeze("0.0"))
    assert [path for path, training in found.items() if not training] == ["0.1"]


def test_new_parts_of_a_valid_model_are_valid():
    weight = nn.Param(singe.ones((2, 2)))
    model = network().valid().replace({"1": network(), "0.0.weight": weight})
    assert not any(modes(model).values())
    assert not any(param.tracked for param in model.parameters().values())
    assert modes(network().train(False)) == modes(network().valid())


def test_new_values_assigned_over_a_parameter_are_trained():
    class Zeroed(nn.Module):
        def __init__(self):
            self.weight = nn.Param(singe.ones(2))
            self.weight = nn.init.zeros(self.weight)

    assert Zeroed().parameters()["weight"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("weight", lambda: nn.Param(singe.ones(2)) * 0.02, "would never be trained"),
        ("modules", lambda: [nn.ReLU()], "would hide"),
    ],
)
def test_an_attribute_that_cannot_work_is_refused(name, make, message):
    class Mistaken(nn.Module):
        def __init__(self):
            setattr(self, name, make())

    with pytest.raises(singe.SingeError, match=message):
        Mistaken()


@pytest.mark.parametrize("dtype", [singe.bfloat16, singe.float32])
def test_lerp_between_equal_models_changes_nothing_and_its_ends_are_exact(dtype, mode):
    first, second = nn.Linear(30, 30).astype(dtype), nn.Linear(30, 30).astype(dtype)
    lerp = mode.wrap(lambda a, b, t: a.lerp(b, t))
    assert (lerp(first, first, 0.001).weight == first.weight).all()
    assert (lerp(first, second, 0.0).weight == first.weight).all()
    assert (lerp(first, second, 1.0).weight == second.weight).all()


def test_gradients_from_another_device_advance_running_state():
    model = nn.BatchNorm1d(1)
    grads = model.to("numpy")(singe.tensor([[1.0], [3.0]], device="numpy")).sum().backward()
    model, _ = optim.SGD().init(model).step(model, grads)
    assert model.running_mean.item() == pytest.approx(0.2)


def test_a_kept_loss_of_one_element_is_freed_like_a_scalar():
    model, losses = nn.Linear(1, 1), []
    optimizer = optim.SGD().init(model)
    for _ in range(5):
        losses.append(model(singe.ones(1)))
        model, optimizer = optimizer.step(model, losses[-1].backward())
    with pytest.raises(singe.SingeError, match="has been freed"):
        losses[0].backward()


@pytest.mark.parametrize("device", ["numpy", "torch"])
def test_a_function_under_jit_makes_tensors_where_its_arguments_are(device):
    shift = singe.jit(lambda x: x + singe.ones(2) + singe.random.normal(2))
    y = shift(singe.ones(2, device=device))
    assert (y.device, singe.ones(1).device) == (device, "cpu")


@pytest.mark.parametrize("is_valid", [False, True])
def test_replace_keeps_the_ties_that_it_is_given(is_valid):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4))).train(not is_valid)
    twice = nn.Linear(2, 2)
    tied = nn.Linear(2, 2).replace({"weight": model[0].weight})
    model = model.replace({"0.bias": singe.ones(2), "1": tied, "2": twice, "3": twice})
    assert list(model.parameters()) == ["0.weight", "0.bias", "1.bias", "2.weight", "2.bias"]
    assert {param.tracked for param in model.parameters().values()} == {not is_valid}


@pytest.mark.parametrize(
    ("part", "named"),
    [
        (lambda: torch.nn.Linear(2, 2), "Holder.part is a PyTorch Linear"),
        (lambda: torch.nn.Parameter(torch.ones(2)), "Holder.part is a PyTorch Parameter"),
        (lambda: [nn.ReLU(), {"mask": torch.ones(2)}], "Holder.part.1.mask is a PyTorch Tensor"),
        (lambda: types.SimpleNamespace(a=torch.nn.ReLU()), "in Holder.part is a PyTorch ReLU"),
    ],
)
def test_a_pytorch_part_warns(part, named):
    class Holder(nn.Module):
        def __init__(self, part):
            self.part = part

    with pytest.warns(singe.SingeWarning, match=named):
        Holder(part())
    with pytest.warns(singe.SingeWarning, match="part.* is a PyTorch"):
        _ = Holder(None).replace({"part": part()})
