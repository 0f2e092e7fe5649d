import collections
import copy
import functools
import pickle
import types

import numpy as np
import pytest

import singe
from singe import nn, optim


class Net(nn.Module):
    def __init__(self):
        self.blocks = [
            nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1), nn.Dropout()) for _ in "ab"
        ]
        head = nn.Linear(2, 2)
        self.heads = {"main": head, "tied": nn.Linear(2, 2).replace({"weight": head.weight})}
        self.table = np.zeros(3)


class Counter(nn.Module):
    def __init__(self):
        self.w = nn.Param(singe.tensor(1.0))
        self.total = nn.State(singe.tensor(1.0))

    def forward(self, x):
        return self.total.update(x * self.w, scale=0.5, add=x)


def test_paths_ties_and_counts():
    net = Net()
    assert list(net.parameters())[-3:] == [
        "heads.main.weight",
        "heads.main.bias",
        "heads.tied.bias",
    ]
    assert {"blocks.1.1.running_var", "table"} <= net.tensors().keys() - net.parameters().keys()
    assert net.num_params() == 2 * 4 + 4 + 2 + 2
    assert isinstance(net.modules()["blocks.0.2"], nn.Dropout)
    assert "heads.main: Linear(in_features=2, out_features=2)  6 parameters, frozen" in repr(
        net.freeze("heads")
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.to("numpy"),
        lambda m: m.astype(singe.float64),
        lambda m: m.valid().train(),
        lambda m: m.map(lambda _, p: p * 2),
        lambda m: m.lerp(Net(), 0.5),
        lambda m: m.freeze("heads.tied"),
        lambda m: m.replace({"heads.tied.weight": singe.ones((2, 2))}),
        lambda m: pickle.loads(pickle.dumps(m)),
    ],
)
def test_changed_copies_keep_ids_and_ties(change):
    net = Net()
    changed = change(net)
    assert changed.param_ids() == net.param_ids()
    assert changed.heads["main"].weight is changed.heads["tied"].weight


@pytest.mark.parametrize("duplicate", [Net.clone, copy.deepcopy])
def test_clones_have_new_ids_and_keep_ties(duplicate):
    net = Net()
    clone = duplicate(net)
    assert not set(clone.param_ids()) & set(net.param_ids())
    assert clone.heads["main"].weight is clone.heads["tied"].weight
    assert clone.blocks[0][1].running_mean.id != net.blocks[0][1].running_mean.id


def test_lerp_blends_parameters_and_state():
    target = Counter().replace({"w": singe.tensor(5.0), "total": singe.tensor(9.0)})
    blended = Counter().lerp(target, 0.25)
    assert (blended.w.item(), blended.total.item()) == (2, 3)


def test_modes():
    net = Net().freeze("blocks.0")
    assert [block[2].training for block in net.valid().train().blocks] == [False, True]
    assert not any(p.tracked for p in net.valid().unfreeze().parameters().values())
    assert all(p.tracked for p in net.unfreeze("blocks.*").parameters().values())
    assert net.unfreeze("blocks.0").blocks[0][2].training
    assert Net().freeze(keep_mode=True).blocks[0][1].training
    assert Net().freeze("*.bias").blocks[0][1].training
    sampling = net.valid().with_mode(training=True, only=nn.Dropout)
    assert [layer.training for layer in sampling.blocks[0]] == [False, False, True]
    assert not sampling.valid().blocks[1][2].training


def test_state_updates_apply_in_order_and_are_never_scaled(mode):
    def step(model, optimizer):
        first, second = (model(singe.tensor(x)).backward() for x in (2.0, 8.0))
        return optimizer.step(model, (first + second) * 0.1)[0]

    model = Counter()
    stepped = mode.run(step, model, optim.SGD(lr=1).init(model))
    assert (model.total.item(), stepped.total.item(), stepped.w.item()) == (1, 9.25, 0)
    assert mode.run(Counter.update_statistics, model, singe.tensor(2.0)).total.item() == 2.5


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m: setattr(m, "table", 1), r"model\.replace"),
        (lambda m: m.blocks.append(1), "cannot be changed"),
        (lambda m: m.eval(), r"model\.valid\(\)"),
        (lambda m: m.freeze("block"), "'block' matches nothing"),
        (lambda m: m.freeze("bias"), r"Did you mean '\*\.bias'"),
        (lambda m: m.replace({"heads.mian": None}), "Did you mean 'heads.main'"),
        (lambda m: m(1), "defines no forward"),
        (lambda m: nn.Sequential([nn.ReLU()]), r"Sequential\(\*layers\)"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(singe.SingeError, match=message):
        mistake(Net())


def test_throwing_a_changed_copy_away_warns():
    with pytest.warns(singe.SingeWarning, match="changes nothing in place"):
        Net().to("numpy")


@pytest.mark.parametrize(
    "hide",
    [
        lambda self: lambda x: self.fc(x),
        lambda self: self.forward,
        lambda self: functools.partial(nn.linear, weight=self.fc.weight),
        lambda self: singe.jit(self.fc),
        lambda self: [collections.deque([nn.Linear(1, 1)])],
        lambda self: types.SimpleNamespace(layer=nn.Linear(1, 1)),
    ],
)
def test_a_layer_that_a_step_could_not_reach_is_refused(hide):
    class Hiding(nn.Module):
        def __init__(self):
            self.fc = nn.Linear(1, 1)
            self.extra = hide(self)

    with pytest.raises(TypeError, match=r"Hiding\.extra .* never be trained"):
        Hiding()


def test_a_closure_may_hold_a_model_that_is_not_trained():
    teacher = nn.Linear(1, 1).valid()
    assert nn.Sequential(lambda x: teacher(x)).num_params() == 0


def test_cycles_and_cached_properties_are_refused():
    class Parent(nn.Module):
        def __init__(self):
            self.child = nn.Sequential(self)

    with pytest.raises(TypeError, match="Modules form a tree"):
        Parent()
    with pytest.raises(TypeError, match="plain property"):

        class Cached(nn.Module):
            @functools.cached_property
            def scale(self):
                return 1
