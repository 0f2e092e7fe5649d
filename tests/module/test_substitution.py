"""`with_params` and `grads.map`, against PyTorch's `functional_call`."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.func import functional_call

import singe
from singe import nn, optim, train


def unit():
    return nn.Linear(1, 1, bias=False).map(lambda _, p: singe.ones_like(p))


def squared(model):
    return (model.weight**2).sum()


def stepped(model, loss, create_graph=True, lr=0.25):
    grads = loss.backward(create_graph=create_graph)
    params = model.parameters().items()
    return model.with_params({path: p - lr * grads[p] for path, p in params if not p.frozen})


def adapted(model, create_graph=True):
    return stepped(model, squared(model), create_graph)


@pytest.mark.parametrize(("create_graph", "expected"), [(True, 0.5), (False, 1.0)])
def test_the_gradient_through_an_inner_step(mode, create_graph, expected):
    model = unit()
    grads = mode.run(lambda m: squared(adapted(m, create_graph)).backward(), model)
    assert grads[model.weight].item() == expected


@pytest.mark.parametrize("create_graph", [True, False])
def test_a_model_keeps_its_history_into_and_out_of_compiled_functions(mode, create_graph):
    adapt, loss_of = mode.wrap(lambda m: adapted(m, create_graph)), mode.wrap(squared)
    identity = mode.wrap(lambda m: m, donate="m")
    for model in (unit(), unit()):
        assert loss_of(model).item() == 1
        first = adapt(model)
        second = identity(first)
        grads = loss_of(second).backward()
        assert grads[model.weight].item() == (0.5 if create_graph else 1)
        assert grads[first.weight].item() == grads[second.weight].item() == 1


def test_a_compiled_function_may_close_over_such_a_model():
    model = unit()
    held = {}
    loss_of = singe.jit(lambda x: squared(held["fast"]) * x)
    held["fast"] = adapted(model)
    assert loss_of(singe.ones(())).backward()[model.weight].item() == 0.5


def test_create_graph_gradients_leave_a_compiled_function_with_their_history():
    model = unit()
    grads = singe.jit(lambda m: squared(m).backward(create_graph=True))(model)
    values = model.weight - 0.25 * grads[model.weight]
    assert squared(model.with_params({"weight": values})).backward()[model.weight].item() == 0.5
    with pytest.warns(singe.SingeWarning, match="with_params"):
        nn.Param(values)


def test_gradients_taken_inside_a_compiled_function_refuse_an_outer_history():
    model = unit()
    fast = adapted(model)
    with pytest.raises(singe.SingeError, match="with_params inside the function"):
        singe.jit(lambda m: squared(m).backward())(fast)
    with pytest.raises(singe.SingeError, match="with_params inside the function"):
        singe.jit(lambda m, f: singe.grad(squared(m) + squared(f), m.weight))(model, fast)
    alone = fast.map(lambda _, p: p.detach())
    assert singe.jit(lambda m: squared(m).backward())(alone)[alone.weight].item() == 1


LAYERS = {
    "Linear": ((3, 2), (4, 3)),
    "Conv1d": ((2, 3, 2), (2, 2, 4)),
    "BatchNorm1d": ((3,), (4, 3)),
    "LayerNorm": ((3,), (4, 3)),
    "LSTM": ((2, 3), (3, 2, 2)),
    "GRU": ((2, 3), (3, 2, 2)),
    "TransformerEncoderLayer": ((4, 2, 6, 0.0), (3, 2, 4)),
}


def first(y):
    return y[0] if isinstance(y, tuple) else y


@pytest.mark.parametrize("name", LAYERS)
def test_two_inner_steps_match_pytorch(name):
    singe.set_default_dtype(singe.float64)
    arguments, shape = LAYERS[name]
    options = {"batch_first": True} if name in ("LSTM", "GRU", "TransformerEncoderLayer") else {}
    model, twin = (getattr(library, name)(*arguments, **options) for library in (nn, torch.nn))
    twin = twin.double()
    x = np.random.default_rng(0).normal(size=shape)

    def loss_of(m):
        return (first(m(singe.tensor(x))) + 1).sin().mean()

    fast = model
    for _ in range(2):
        fast = stepped(fast, loss_of(fast))
    grads = loss_of(fast).backward()

    def their_loss(params):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return (first(functional_call(twin, params, torch.tensor(x))) + 1).sin().mean()

    start = {k: torch.tensor(p.numpy(), requires_grad=True) for k, p in model.parameters().items()}
    params = start
    for _ in range(2):
        inner = torch.autograd.grad(their_loss(params), [*params.values()], create_graph=True)
        params = {k: p - 0.25 * g for (k, p), g in zip(params.items(), inner, strict=True)}
    their_loss(params).backward()
    for path, param in model.parameters().items():
        np.testing.assert_allclose(grads[param].numpy(), start[path].grad, rtol=1e-9, atol=1e-13)


class Tied(nn.Module):
    def __init__(self):
        self.a = unit()
        self.b = unit().replace({"weight": self.a.weight})
        self.norm = nn.BatchNorm1d(1)

    def forward(self, x):
        return self.b(self.a(x))


@pytest.mark.parametrize("paths", [["a.weight"], ["b.weight"], ["a.weight", "b.weight"]])
def test_ties_are_kept(paths, mode):
    source = singe.full((1, 1), 1.5).require_grad()
    make = mode.wrap(lambda m, source: m.with_params(dict.fromkeys(paths, source * 2)))
    fast = make(Tied(), source)
    assert fast.a.weight is fast.b.weight
    assert mode.run(lambda m: m(singe.ones((1, 1))), fast).backward()[source].item() == 12


@pytest.mark.parametrize("prepare", [nn.Module.valid, nn.Module.freeze], ids=["valid", "frozen"])
def test_a_hypernetwork_trains_through_a_model_that_is_not_trained(prepare):
    hyper = unit()
    target = prepare(unit()).with_params({"weight": hyper(singe.full((1, 1), 3.0))})
    for model in (target, target.train(), target.astype(singe.float64), target.to("numpy")):
        grads = squared(model).backward()
        assert grads[hyper.weight].item() == 18
    assert not target.valid().weight.tracked


def test_adapters_take_an_inner_step_beside_a_frozen_base():
    model = nn.LoRA(unit(), rank=1).map(lambda _, p: singe.ones_like(p))
    # With a = b = 1, the inner step gives a' = a - (1 + ab) b / 16, and b' likewise.
    fast = stepped(model, squared(model), lr=1 / 32)
    assert fast.base.weight is model.base.weight
    assert fast.lora_A.sum().backward()[model.lora_B].item() == -3 / 16


def test_running_state_advances_with_the_outer_step():
    model = nn.BatchNorm1d(1, momentum=0.5)
    grads = model.with_params({"weight": model.weight * 2})(singe.tensor([[1.0], [3.0]]))[0]
    grads = grads.backward().map(lambda g: g * 0)
    after, _ = optim.SGD(lr=1.0).init(model).step(model, grads)
    assert (after.running_mean.item(), after.weight.item()) == (1, 1)


@pytest.mark.parametrize("jit", [True, False])
def test_a_learner_meta_trains(jit, tmp_path):
    def step(model, batch):
        return train.Output(squared(adapted(model)), count=1)

    options = {"step": step, "epochs": 1, "directory": tmp_path, "display": "none", "jit": jit}
    model = train.Learner(unit(), optim.SGD(lr=0.5), **options).fit([singe.ones(1)])
    assert model.weight.item() == 0.75


def test_copies_are_ordinary_models():
    fast = adapted(unit())
    loaded = singe.loads(singe.dumps(fast), like=fast)
    for model in (pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast), fast.clone(), loaded):
        grads = squared(model).backward()
        assert (len(grads), grads[model.weight].item()) == (1, 1)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (lambda w: {"a.wieght": w}, "no parameter at 'a.wieght'. Did you mean 'a.weight'"),
        (lambda w: {"a": w}, "no parameter at 'a'"),
        (lambda w: {"norm.running_mean": w[0]}, "is no parameter.*replace"),
        (lambda w: {"a.weight": w[0]}, r"a.weight has shape \(1, 1\), but was given \(1,\)"),
        (lambda w: {"a.weight": w.astype(singe.float64)}, "float32, but was given float64"),
        (lambda w: {"a.weight": w.to("numpy")}, "a.weight is on 'cpu'"),
        (lambda w: {"a.weight": w.numpy()}, "at a.weight: expected a tensor"),
        (lambda w: {"a.weight": w, "b.weight": w * 2}, "a.weight and b.weight are one tied"),
        (lambda w: [w], "expected a dict"),
    ],
)
def test_mistakes(params, message):
    with pytest.raises(singe.SingeError, match=message):
        Tied().with_params(params(singe.ones((1, 1))))


@pytest.mark.parametrize(
    "cut",
    [
        lambda m, g: m.map(lambda _, p: p - 0.25 * g[p]),
        lambda m, g: m.replace({"weight": m.weight - g[m.weight]}),
        lambda m, g: nn.Param(g.map(lambda x: x * 2)[m.weight]),
        lambda m, g: optim.SGD().init(m).step(m, g),
    ],
    ids=["map", "replace", "Param", "step"],
)
def test_cutting_a_create_graph_history_warns(cut, mode):
    def attempt(model, create_graph):
        cut(model, squared(model).backward(create_graph=create_graph))

    mode.run(attempt, unit(), False)
    with pytest.warns(singe.SingeWarning, match="with_params"):
        mode.run(attempt, unit(), True)


def test_gradients_map():
    model = unit()
    grads = squared(model).backward(create_graph=True)
    cubes = grads.map(lambda g: g**3)
    assert (grads[model.weight].item(), cubes[model.weight].item()) == (2, 8)
    assert singe.grad(cubes[model.weight], model.weight).item() == 24
    with pytest.raises(singe.SingeError, match="map: expected a tensor, got float"):
        grads.map(float)
