"""Groups and clipping, which every rule takes."""

import pytest
import torch
from optim.twins import assert_trains_alike

import singe
from singe import nn, optim


class Ones(nn.Module):
    """Parameters of value 1. `head` is tied to `embedding`."""

    def __init__(self):
        self.embedding = self.head = nn.Param(singe.ones(()))
        self.body = {name: nn.Param(singe.ones(())) for name in ("weight", "bias")}

    def forward(self):
        return sum(self.parameters().values())


def values(model):
    return [param.item() for param in model.parameters().values()]


def after_a_step(rule, lr=None):
    model = Ones()
    return values(rule.init(model).step(model, model().backward(), lr)[0])


def test_groups_and_clipping_follow_pytorch(mode):
    twin = torch.nn.Sequential(torch.nn.Linear(7, 5), torch.nn.Linear(5, 3))
    their_groups = [
        {"params": [twin[0].weight], "lr": 0.01, "momentum": 0.9, "weight_decay": 0.3},
        {"params": [twin[0].bias], "lr": 0.01, "momentum": 0.9, "weight_decay": 0},
        {"params": [twin[1].weight]},
        {"params": [twin[1].bias], "weight_decay": 0},
    ]
    reference = torch.optim.SGD(their_groups, lr=0.1, weight_decay=0.1)
    groups = {
        "*.bias": {"weight_decay": 0},
        "0": {"lr_scale": 0.1, "momentum": 0.9, "weight_decay": 0.3},
    }
    rule = optim.SGD(lr=0.1, weight_decay=0.1, clip_norm=0.3, groups=groups)
    model = nn.Sequential(nn.Linear(7, 5), nn.Linear(5, 3))
    assert_trains_alike(model, rule, twin, [reference], mode, clip_norm=0.3)


def test_the_order_of_groups_decides_and_picks_the_program():
    scales = {"body.bias": {"lr_scale": 3}, "body": {"lr_scale": 2}}
    step, model = singe.jit(lambda m, o: o.step(m, m().backward())[0]), Ones()
    for groups, lr, expected in [
        (scales, 1, [0, -1, -2]),
        (scales, 2, [-1, -3, -5]),
        (dict(reversed(scales.items())), 1, [0, -1, -1]),
    ]:
        assert values(step(model, optim.SGD(lr=lr, groups=groups).init(model))) == expected
    assert step.compilations == 2


@pytest.mark.parametrize("path", ["embedding", "head"])
def test_a_tied_parameter_is_matched_by_any_of_its_paths(path):
    assert after_a_step(optim.SGD(lr=1, groups={path: {"lr_scale": 0}})) == [1, 0, 0]


def test_a_group_with_its_own_rate_keeps_it():
    groups = {"head": {"lr": optim.Constant(value=4)}, "*.bias": {"lr_scale": 0.5}}
    assert after_a_step(optim.SGD(lr=1, groups=groups)) == [-3, 0, 0.5]
    assert after_a_step(optim.SGD(lr=1, groups=groups), lr=2) == [-3, -1, 0]


def test_groups_hold_when_a_part_of_the_model_is_stepped():
    model = nn.Sequential(Ones())
    optimizer = optim.SGD(lr=1, groups={"0.head": {"lr_scale": 2}}).init(model)
    part = model.modules()["0"]
    assert values(optimizer.step(part, part().backward())[0]) == [-1, 0, 0]


def test_a_group_waits_for_its_frozen_parameters():
    model = Ones().freeze("body")
    optimizer = optim.SGD(lr=1, groups={"body": {"lr_scale": 2}}).init(model)
    model = model.unfreeze()
    assert values(optimizer.sync(model).step(model, model().backward())[0]) == [0, -1, -1]


def test_a_parameter_that_changes_group_gets_the_state_that_it_needs():
    first, second = Ones(), Ones()
    model = nn.Sequential(first, second)
    groups = {"0.head": {"momentum": 0.9}, "0.body": {"weight_decay": 0.1}}
    optimizer = optim.SGD(groups=groups).init(model)
    _, optimizer = optimizer.step(model, (first() + second()).backward())
    entries = optimizer.sync(nn.Sequential(second, first)).state.values()
    assert [entry.state is not None for entry in entries] == [True] + [False] * 5
    assert [entry.step.item() for entry in entries] == [0, 1, 1, 0, 1, 1]


def test_clipping_counts_only_the_gradients_that_are_applied(mode):
    @mode.wrap
    def step(model, optimizer, other):
        loss = 3 * model.body["weight"] + 4 * model.body["bias"] + 100 * (model.head + other())
        return optimizer.step(model.freeze("head"), loss.backward())[0]

    model = Ones()
    for limit, expected in ((1, [1, 0.4, 0.2]), (6, [1, -2, -3])):
        stepped = step(model, optim.SGD(lr=1, clip_norm=limit).init(model), Ones())
        assert values(stepped) == pytest.approx(expected, rel=1e-5)


def test_clipping_and_schedules_reach_across_devices_and_types():
    model = nn.Sequential(Ones(), Ones().to("torch"), Ones().astype(singe.float64))
    first, second, third = (model.modules()[name] for name in "012")
    grads = first().backward() + second().backward() + third().backward()
    rule = optim.SGD(lr=optim.Constant(value=3), clip_norm=0.5)
    assert values(rule.init(model).step(model, grads)[0]) == pytest.approx([0.5] * 9)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"bias": {"lr_scale": 2}}, r"'bias' matches nothing. Did you mean '\*.bias'"),
        ({"body": {"betas": (0, 0)}}, "unknown setting 'betas'. Use: lr_scale, lr, momentum"),
        ({"body": {"clip_norm": 1}}, "clip_norm is for the whole model"),
        ({"body": {"lr_scale": -1}}, "lr_scale must be from 0"),
        ({"body": {"momentum": "high"}}, r"groups\['body'\].momentum must be float"),
        ({"body": {"nesterov": True}}, "body.weight .* nesterov needs momentum"),
        ({"body": 0.1}, r"groups\['body'\] must be"),
        ([{"params": []}], "groups must be"),
    ],
)
def test_bad_groups(groups, message):
    with pytest.raises(singe.SingeError, match=message):
        optim.SGD(groups=groups).init(Ones())
