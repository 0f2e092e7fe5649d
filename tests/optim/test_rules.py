import numpy as np
import pytest
import torch
from optim.twins import assert_trains_alike
from support.modes import MODES

import singe
from singe import nn, optim

RULES = [
    ("SGD", {"lr": 0.05}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.002, "momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.02, "betas": (0.0, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
    ("Adam", {"betas": (0.8, 0.7), "amsgrad": True, "maximize": True, "weight_decay": 0.1}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.02, "betas": (0.8, 0.7), "weight_decay": 0.3, "amsgrad": True}),
    ("RMSprop", {}),
    ("RMSprop", {"lr": 1e-3, "alpha": 0.9, "momentum": 0.5, "centered": True, "eps": 1e-3}),
    ("RMSprop", {"weight_decay": 0.2, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.05, "initial_accumulator_value": 0.3, "eps": 1e-2}),
    ("Adagrad", {"weight_decay": 0.2, "maximize": True}),
]
MUONS = [
    ((7, 5), {}),
    ((3, 9), {"lr": 0.01, "nesterov": False, "momentum": 0.8, "weight_decay": 0.0, "ns_steps": 3}),
    ((7, 5), {"adjust_lr_fn": "match_rms_adamw", "ns_coefficients": (1.5, -0.5, 0.0), "eps": 0.5}),
]
EVERY_KIND = [
    optim.SGD(lr=0.1, momentum=0.9, groups={"bias": {"momentum": 0}}),
    optim.Adam(lr=optim.StepDecay(initial=0.1, every=1, factor=0.5), amsgrad=True),
    optim.AdamW(clip_norm=0.1, groups={"bias": {"betas": (0.5, 0.6), "lr_scale": 2}}),
    optim.RMSprop(centered=True, groups={"bias": {"lr": optim.Cosine(initial=0.1, total=4)}}),
    optim.Adagrad(lr_decay=0.1),
    optim.Muon(lr=optim.OneCycle(peak=0.1, total=10)),
]


def name_of(rule):
    return type(rule).__name__


def stepped(model, optimizer):
    x = singe.ones((1, 2), dtype=model.weight.dtype)
    return optimizer.step(model, (model(x) ** 2).sum().backward())


@pytest.mark.parametrize(("name", "settings"), RULES, ids=str)
def test_rule_follows_pytorch(name, settings, mode):
    twin = torch.nn.Linear(7, 5)
    reference = getattr(torch.optim, name)(twin.parameters(), **settings)
    assert_trains_alike(nn.Linear(7, 5), getattr(optim, name)(**settings), twin, [reference], mode)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Muon"])
def test_defaults_are_pytorchs(name):
    theirs = getattr(torch.optim, name)(torch.nn.Linear(1, 1, bias=False).parameters()).defaults
    speed_only = {"foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay"}
    wanted = {setting: value for setting, value in theirs.items() if setting not in speed_only}
    assert {setting: getattr(getattr(optim, name)(), setting) for setting in wanted} == wanted


@pytest.mark.parametrize(("sizes", "settings"), MUONS, ids=str)
def test_muon_follows_pytorch_and_leaves_vectors_to_adamw(sizes, settings, mode, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda x: x.clone())  # to iterate in float32
    twin = torch.nn.Linear(*sizes)
    rule = optim.Muon(**settings, adamw_lr_scale=0.5, adamw_betas=(0.8, 0.9), adamw_eps=1e-3)
    references = [
        torch.optim.Muon([twin.weight], **settings),
        torch.optim.AdamW([twin.bias], rule.lr / 2, (0.8, 0.9), 1e-3, rule.weight_decay),
    ]
    assert_trains_alike(nn.Linear(*sizes), rule, twin, references, mode)


def test_muon_is_within_bfloat16_of_pytorch_as_it_ships():
    twin = torch.nn.Linear(7, 5, bias=False)
    reference = torch.optim.Muon(twin.parameters())
    model = nn.Linear(7, 5, bias=False)
    # The weights move by about 0.03, and bfloat16 has two or three digits.
    assert_trains_alike(model, optim.Muon(), twin, [reference], MODES[0], tolerance=5e-4)


def test_muon_takes_a_kernel_as_a_matrix_and_a_group_can_opt_out():
    def moved(shape, rule):
        model = nn.Linear(1, 1).replace({"weight": nn.Param(singe.zeros(shape))})
        grad = singe.tensor(np.random.default_rng(0).normal(size=shape))
        grads = (model.weight * grad).sum().backward()
        return rule.init(model).step(model, grads)[0].weight.numpy().ravel().tolist()

    assert moved((4, 2, 3, 3), optim.Muon()) == moved((4, 18), optim.Muon())
    opted_out = optim.Muon(groups={"weight": {"adamw": True}})
    assert moved((4, 18), opted_out) == moved((4, 18), optim.AdamW())
    assert moved((4, 0), optim.Muon()) == []


@pytest.mark.parametrize("rule", EVERY_KIND, ids=name_of)
def test_a_loaded_optimizer_goes_on_as_the_saved_one(rule, tmp_path):
    model = nn.Linear(2, 3)
    saved = stepped(*stepped(model, rule.init(model)))
    singe.save(saved, tmp_path / "both.safetensors")
    other = nn.Linear(2, 3)
    like = (other, rule.replace(lr=0.7).init(other))
    restored = singe.load(tmp_path / "both.safetensors", like=like)
    assert (restored[1].rule, restored[1].updates.item()) == (rule, 2)
    found, expected = (singe.to_record(stepped(*pair)) for pair in (restored, saved))
    assert {k: x.tolist() for k, x in found.items()} == {k: x.tolist() for k, x in expected.items()}


@pytest.mark.parametrize("ending", ["json", "toml"])
@pytest.mark.parametrize("rule", EVERY_KIND, ids=name_of)
def test_a_rule_is_a_config_file(rule, ending, tmp_path):
    rule.save(tmp_path / f"rule.{ending}")
    assert optim.Rule.load(tmp_path / f"rule.{ending}") == rule


@pytest.mark.parametrize("dtype", [singe.float16, singe.bfloat16], ids=str)
def test_half_precision_parameters_have_float32_state(dtype, mode):
    model = nn.Linear(2, 2).map(lambda _, x: singe.ones_like(x)).astype(dtype)

    @mode.wrap
    def step(model, optimizer):
        # In float16 the square of one gradient is zero, and that of the other infinite.
        loss = (model.weight * 2.0**-14).sum() + (model.bias * 2.0**9).sum()
        return optimizer.step(model, loss.backward())

    model, optimizer = step(model, optim.Adam(lr=0.25, eps=0, clip_norm=500).init(model))
    for param in model.parameters().values():
        assert (param.dtype, set(param.numpy().ravel().tolist())) == (dtype, {0.75})
    assert {entry.state.exp_avg_sq.dtype for entry in optimizer.state.values()} == {singe.float32}


class Sign(optim.Rule):
    lr: float = 0.5
    gain: float = 1.0

    def __post_init__(self):
        """Without a call of the base's."""

    def init_state(self, param):
        return {"seen": singe.zeros_like(param)}

    def update(self, param, grad, state, *, lr, step):
        return param - lr * self.gain * grad / abs(grad), {"seen": state["seen"] + grad}


def test_a_users_rule_gets_schedules_groups_clipping_and_records(mode):
    rule = Sign(
        lr=optim.Exponential(initial=1, factor=0.5), clip_norm=1, groups={"bias": {"gain": 2}}
    )
    model = nn.Linear(1, 1).map(lambda _, x: singe.zeros_like(x))
    step = mode.wrap(lambda m, o: o.step(m, (3 * m.weight + 4 * m.bias).sum().backward()))
    record = singe.to_record(step(model, rule.init(model)))
    model, optimizer = step(*singe.from_record(record, like=(model, Sign().init(model))))
    assert (model.weight.item(), model.bias.item()) == (-1.5, -3)
    assert optimizer.state["bias"].state["seen"].item() == pytest.approx(1.6)
    with pytest.raises(singe.SingeError, match="lr must be from 0"):
        Sign(lr=-1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: optim.AdamW(betas=(0.9, 1.0)), r"AdamW: betas must be in \[0, 1\)"),
        (lambda: optim.AdamW(fused=True), "no field 'fused'"),
        (lambda: optim.Adam(lr=float("nan")), "lr must be from 0"),
        (lambda: optim.Adam(lr=lambda step: 1), "lr must be float or Schedule"),
        (lambda: optim.Adam(lr=optim.SGD()), "lr must be a number"),
        (lambda: optim.Adam(clip_norm=-1), "clip_norm must be from 0"),
        (lambda: optim.RMSprop(alpha=1.5), "alpha must be from 0 to 1"),
        (lambda: optim.Adagrad(lr_decay=-1), "lr_decay must be from 0"),
        (lambda: optim.Muon(adjust_lr_fn="rms"), "match_rms_adamw"),
        (lambda: optim.Muon(ns_steps=100), "ns_steps must be from 0 to 99"),
        (lambda: optim.SGD().init(nn.Linear(1, 1)).param_groups, "groups="),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(singe.SingeError, match=message):
        build()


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
