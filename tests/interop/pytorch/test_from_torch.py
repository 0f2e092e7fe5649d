import collections
import copy
import pickle
import random
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn as tnn
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import singe
from singe import data, nn, optim, train


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Net(tnn.Module):
    """`function(self, *inputs)`, with these layers, parameters and buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def step(model, optimizer, x):
    loss = model(x).sin().mean()
    return *optimizer.step(model, loss.backward()), loss


def assert_trains_alike(module, compiled_step, shapes):
    model = singe.from_torch(module)
    ours, theirs = optim.SGD(lr=0.1).init(model), torch.optim.SGD(module.parameters(), 0.1)
    for shape in shapes:
        x = torch.randn(shape)
        model, ours, loss = compiled_step(model, ours, singe.tensor(x.numpy()))
        theirs.zero_grad()
        expected = module(x).sin().mean()
        expected.backward()
        theirs.step()
        assert loss.item() == pytest.approx(expected.item(), abs=2e-6)
    assert_close(singe.to_torch(model).state_dict(), module.state_dict())


def writes_to_views(self, x):
    y = self.a(x)
    row, turned = y[:, 0], y.transpose(1, 2)
    copied = turned.contiguous()
    y[:, 1:, ::2] *= 2
    turned[:, 1].add_(1)[:, 0].zero_()
    copied += 1
    y[..., :2].sub_(y.chunk(2, dim=-1)[1] * 1)
    y.view(-1)[3] = 7
    y.diagonal(dim1=1, dim2=2).mul_(0.5)
    out = torch.zeros(x.shape[0], 4)
    out[:, :2] = row[:, 2:]
    out[out < 0] = -1
    out.unsqueeze_(1)
    return y + out + copied.transpose(1, 2)


def changes_buffers(self, x):
    y = self.a(x)
    with torch.no_grad():
        self.mean.mul_(0.9).add_(y.mean((0, 1)), alpha=0.1)
        self.peak = torch.maximum(self.peak, y.max())
        self.calls += 1
        self.seen[1] = True
    return y - self.mean + self.peak * self.calls


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.save_for_backward(x)
        context.scale = scale
        return (x * scale).round() / scale

    @staticmethod
    def backward(context, grad):
        return grad * (context.saved_tensors[0].abs() < context.scale / 8), None


def forces(self, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(self.a(x).tanh().sum(), x, create_graph=True)[0]


def old_weight_norm(layer):
    with warnings.catch_warnings(action="ignore"):
        return tnn.utils.weight_norm(layer)


def hooked(layer):
    layer.register_forward_pre_hook(lambda _, args: args[0] * 2)
    layer.register_forward_hook(lambda module, _, y: y + module.bias)
    return layer


def recurrent(layer):
    return Net(lambda self, x: self.a(x)[0], a=layer)


def shared():
    layer = tnn.Sequential(tnn.Linear(4, 4), tnn.Tanh())
    return tnn.Sequential(layer, layer)


def linear():
    return tnn.Linear(4, 4)


MODULES = {
    "views": lambda: Net(writes_to_views, a=linear()),
    "buffers": lambda: Net(
        changes_buffers,
        a=linear(),
        mean=torch.zeros(4),
        peak=torch.tensor(-torch.inf),
        calls=torch.tensor(0),
        seen=torch.zeros(2, dtype=torch.bool),
    ),
    "norm twice": lambda: Net(
        lambda self, x: self.a(x.mT) + self.a(x.mT * 2), a=tnn.BatchNorm1d(4)
    ),
    "norm without grad": lambda: Net(
        lambda self, x: self.a(x) * torch.no_grad()(self.b)(x.mT).mT,
        a=linear(),
        b=tnn.BatchNorm1d(4),
    ),
    "cumulative norm": lambda: Net(
        lambda self, x: self.a(x.mT), a=tnn.BatchNorm1d(4, momentum=None)
    ),
    "lstm": lambda: recurrent(tnn.LSTM(4, 3, 2, batch_first=True, bidirectional=True)),
    "gru": lambda: recurrent(tnn.GRU(4, 3, bias=False)),
    "rnn": lambda: recurrent(tnn.RNN(4, 3, nonlinearity="relu")),
    "weight_norm": lambda: parametrizations.weight_norm(linear()),
    "old weight_norm": lambda: old_weight_norm(linear()),
    "spectral_norm": lambda: parametrizations.spectral_norm(linear()),
    "transformer": lambda: Net(
        lambda self, x: self.a(x, x), a=tnn.Transformer(4, 2, 1, 1, 8, 0.0, batch_first=True)
    ),
    "function": lambda: Net(lambda self, x: Rounding.apply(self.a(x), 4.0), a=linear()),
    "grad": lambda: Net(forces, a=linear()),
    "checkpoint": lambda: Net(
        lambda self, x: checkpoint(self.a, x, use_reentrant=False), a=linear()
    ),
    "hooks": lambda: hooked(linear()),
    "shared": shared,
    "constants": lambda: Net(lambda self, x: self.a(x) * torch.arange(4).sum().item(), a=linear()),
    "a child named like a method": lambda: Net(lambda self, x: self.map(x), map=linear()),
}
SHAPES = [(3, 5, 4), (3, 5, 4), (2, 6, 4)]


@pytest.mark.parametrize("name", MODULES)
def test_hand_written_modules_train_as_in_pytorch(name):
    assert_trains_alike(MODULES[name](), step, SHAPES)


@pytest.mark.parametrize("name", MODULES)
def test_they_compile_once_for_free_axes(name):
    traces = []

    def counted(model, optimizer, x):
        traces.append(None)
        return step(model, optimizer, x)

    shapes = [(3, 5, 4), (3, 5, 4), (2, 6, 4), (5, 7, 4)]
    assert_trains_alike(MODULES[name](), singe.jit(counted, free_axes={"x": ("b", "n")}), shapes)
    assert len(traces) == 1


def test_every_device(mode):
    assert_trains_alike(MODULES["buffers"](), mode.wrap(step), SHAPES[:2])
    assert_trains_alike(MODULES["function"](), mode.wrap(step), SHAPES[:2])


def convnet():
    layers = tnn.Conv1d(2, 3, 3), tnn.BatchNorm1d(3), tnn.Dropout(0.5), tnn.Flatten()
    return tnn.Sequential(*layers, tnn.Linear(9, 2))


def test_the_original_is_untouched_and_independent():
    module, x = convnet(), singe.random.normal((4, 2, 5))
    before, generator = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    model = singe.from_torch(module)
    step(model, optim.SGD(lr=1.0).init(model), x)
    assert_close(module.state_dict(), before)
    assert torch.equal(generator, torch.get_rng_state())
    expected = model.valid()(x).tolist()
    module[0].weight.data.zero_()
    module[1].eps = 1.0
    singe.to_torch(model)[0].weight.data.zero_()
    assert model.valid()(x).tolist() == expected


def test_modes_and_frozen_parameters_carry_over_both_ways():
    module, x = convnet(), torch.randn(4, 2, 5)
    module[0].weight.requires_grad_(False)
    module[1].eval()
    model = singe.from_torch(module)
    assert [part.training for part in model] == [True, False, True, True, True]
    assert [path for path, p in model.parameters().items() if p.frozen] == ["0.weight"]
    assert model(x).tolist() != model(x).tolist()
    back = singe.to_torch(model.freeze("4"))
    assert [part.training for part in back] == [True, False, True, True, False]
    assert [p.requires_grad for p in back.parameters()] == [False, True, True, True, False, False]
    evaluating = singe.from_torch(module.eval())
    assert not evaluating.training and evaluating(x).tracked and evaluating.train()[1].training
    for alike in (evaluating, model.valid()):
        np.testing.assert_allclose(alike(x), module(x).detach(), atol=1e-6)


def test_parts_methods_and_indexing():
    class Coder(tnn.Module):
        def __init__(self):
            super().__init__()
            self.parts = tnn.ModuleDict({"in": linear(), "out": shared()})
            self.width = 4

        def encode(self, x, *, scale=1):
            return torch.distributions.Normal(self.parts["in"](x) * scale, 1.0)

        @property
        def total(self):
            return self.parts["in"].weight.sum()

    module, x = Coder(), torch.randn(3, 4)
    model = singe.from_torch(module)
    expected = module.encode(x, scale=2).log_prob(x).detach()
    score = singe.jit(lambda model, x: model.encode(x, scale=2).log_prob(x))
    np.testing.assert_allclose(score(model, x.numpy()), expected, atol=1e-6)
    with pytest.raises(ValueError, match="a check of a tensor's values failed"):
        score(model, x.numpy() * np.nan)
    assert model.total.item() == pytest.approx(module.total.item())
    assert (model.width, list(model.parts.keys()), len(model.parts["out"])) == (4, ["in", "out"], 2)
    np.testing.assert_allclose(
        model.parts["out"][:1](x), module.parts["out"][:1](x).detach(), atol=1e-6
    )
    with pytest.raises(AttributeError, match=r"model\.valid"):
        model.eval()


def test_it_mixes_with_singes_layers_and_transforms():
    modules, x = [shared() for _ in range(3)], torch.randn(5, 4)
    stack = nn.stack_modules(map(singe.from_torch, modules))
    each = singe.vmap(lambda model: model(singe.tensor(x.numpy())))(stack)
    np.testing.assert_allclose(each, torch.stack([m(x) for m in modules]).detach(), atol=1e-6)
    assert_close(singe.to_torch(nn.unstack_modules(stack)[2]).state_dict(), modules[2].state_dict())

    model, head = singe.from_torch(modules[0]), nn.Linear(4, 2)
    changed = model.replace({"1": head, "0": singe.checkpoint(model[0])})
    grads = changed(x).sum().backward()
    expected = head(model[0](x)).sum().backward()
    for param in changed.parameters().values():
        np.testing.assert_allclose(grads[param], expected[param], atol=1e-6)
    with pytest.raises(ValueError, match="to_torch: 1 is now a Linear"):
        singe.to_torch(changed)
    with pytest.raises(ValueError, match=r"0\.0\.bias had shape \(4,\), and now has shape \(1,\)"):
        singe.to_torch(model.replace({"0.0.bias": singe.zeros(1)}))


def test_lora_reaches_a_layer_whose_weight_is_read_directly():
    module, x = tnn.MultiheadAttention(4, 2), torch.randn(3, 2, 4)
    model = nn.add_lora(singe.from_torch(module), "out_proj", rank=2)
    model = model.replace({"out_proj.lora_B": singe.ones((4, 2))})
    merged = singe.to_torch(model)(x, x, x)[0].detach()
    np.testing.assert_allclose(model(x, x, x)[0], merged, atol=1e-6)
    assert not torch.allclose(merged, module(x, x, x)[0])


def test_lora_reaches_any_named_matrix(tmp_path):
    module = Net(lambda self, x: self.a(x, x, x)[0], a=tnn.MultiheadAttention(4, 2))
    fresh = nn.add_lora(singe.from_torch(module), "*.in_proj_weight", rank=2)
    trained = [path for path, p in fresh.parameters().items() if not p.frozen]
    assert trained == ["a.in_proj_weight_adapter.lora_A", "a.in_proj_weight_adapter.lora_B"]
    x = singe.random.normal((3, 2, 4))
    model, _, before = singe.jit(step)(fresh, optim.SGD(lr=1.0).init(fresh), x)
    assert model(x).sin().mean().item() < before.item()
    singe.save(nn.lora_state(model), tmp_path / "a.safetensors")
    loaded = fresh.replace(singe.load(tmp_path / "a.safetensors", like=nn.lora_state(fresh)))
    merged = singe.to_torch(loaded)(torch.from_dlpack(x)).detach()
    np.testing.assert_allclose(model(x), merged, atol=1e-6)
    assert nn.merge_lora(model).parameters().keys() == dict(module.named_parameters()).keys()
    with pytest.raises(ValueError, match="takes no dropout"):
        nn.add_lora(singe.from_torch(module), "*.in_proj_weight", dropout=0.1)
    with pytest.raises(ValueError, match="has an adapter already"):
        nn.add_lora(model, "*.in_proj_weight")


def test_a_learner_resumes_exactly_and_notices_other_settings(tmp_path):
    items = [(np.random.default_rng(n).random((2, 5), np.float32), n % 2) for n in range(12)]

    def fit(module, folder, epochs):
        learner = train.Learner(
            singe.from_torch(module),
            optim.Adam(lr=0.01),
            step=train.classify,
            epochs=epochs,
            directory=tmp_path / folder,
            display="none",
        )
        return singe.to_torch(learner.fit(data.DataLoader(items, 4, shuffle=True))).state_dict()

    module = convnet()
    fit(module, "stopped", 1)
    assert_close(fit(module, "stopped", 2), fit(module, "whole", 2), rtol=0, atol=0)
    module[2].p = 0.25
    with pytest.raises(singe.SingeError, match=r"p=0\.25"):
        fit(module, "stopped", 3)


SCALE = 1.0


def test_a_global_that_the_users_code_reads_is_guarded(monkeypatch):
    model, call = singe.from_torch(Net(lambda _, x: x * SCALE)), singe.jit(lambda m, x: m(x))
    assert call(model, singe.ones(())).item() == 1
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert call(model, singe.ones(())).item() == 3


def test_modules_share_a_program_only_if_they_were_built_alike():
    call, x = singe.jit(lambda model, x: model(x)), -singe.ones(())
    slopes = [call(singe.from_torch(tnn.LeakyReLU(slope)), x).item() for slope in (0.5, 0.25, 0.5)]
    assert slopes == [-0.5, -0.25, -0.5]
    first, second = (singe.from_torch(tnn.LeakyReLU(0.5)) for _ in range(2))
    assert first._torch == second._torch == pickle.loads(pickle.dumps(first))._torch


def test_one_error_lists_every_unsupported_op_with_its_paths():
    spectrum = Net(lambda _, x: torch.fft.rfft(x).abs()[:, :2])
    inverse = Net(lambda _, x: torch.linalg.matrix_exp(x @ x.T))
    model = singe.from_torch(tnn.Sequential(spectrum, tnn.Sequential(inverse, copy.copy(inverse))))
    for call in (model, singe.jit(model)):
        with pytest.raises(
            NotImplementedError, match=r"(?s)fft.*in 0\n.*matrix_exp.*in 1\.0, 1\.1"
        ):
            call(singe.ones((3, 4)))


def test_the_list_goes_on_after_a_custom_op_that_has_no_meta_kernel():
    @torch.library.custom_op("tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x.repeat(2, 1)

    layers = Net(lambda _, x: twice(x)), Net(lambda _, x: torch.linalg.matrix_exp(x))
    with pytest.raises(NotImplementedError, match=r"tests.twice, in 0\n.*matrix_exp.*, in 1"):
        singe.from_torch(tnn.Sequential(*layers))(singe.ones((1, 2)))


def test_a_learner_takes_buffers_of_any_type_and_value(tmp_path):
    def forward(self, x):
        self.seen |= x[0] > 0
        return self.a(x) + self.mask

    mask, seen = torch.tensor([0, 0, 0, -torch.inf]), torch.zeros(4, dtype=torch.bool)
    model = singe.from_torch(Net(forward, a=linear(), mask=mask, seen=seen))
    batches = [(np.eye(4, dtype=np.float32)[[n, n]], np.zeros(2, int)) for n in (0, 2)] * 2
    options = {"step": train.classify, "accumulate": 2, "directory": tmp_path, "display": "none"}
    tuned = train.Learner(model, optim.SGD(lr=0.1), **options).fit(batches)
    assert tuned.seen.tolist() == [True, False, True, False]
    assert tuned.mask.tolist() == mask.tolist()


def test_gradients_flow_through_with_params():
    module, x = shared(), torch.randn(3, 4)
    model, scale = singe.from_torch(module), singe.ones(()).require_grad()
    loss = model.with_params({"0.0.weight": model[0][0].weight * scale})(x).sum()
    module(x).sum().backward()
    expected = (module[0][0].weight.grad * module[0][0].weight).sum().item()
    assert singe.grad(loss, scale).item() == pytest.approx(expected, rel=1e-5)


def selects(self, x):
    y = self.a(x)
    if (x[0, 0] > 0).any():
        y = y * 2
    return y[x[..., 0] > 0.5][: int(x[0, 0].argmax()) + 5]


@pytest.mark.filterwarnings("ignore:jit. step has been compiled")
@pytest.mark.parametrize("free_axes", [None, {"x": ("b", "n")}])
def test_branches_and_shapes_that_depend_on_values(free_axes, mode):
    compiled = mode.wrap(step, donate=("model", "optimizer"), free_axes=free_axes)
    assert_trains_alike(Net(selects, a=linear()), compiled, [(3, 5, 4)] * 4 + [(4, 6, 4)])


def test_each_outcome_is_compiled_once_and_a_wrong_guess_draws_nothing():
    module = Net(lambda self, x: self.a(x) + (1 if x.sum() > 0 else -1), a=tnn.Dropout(0.5))
    model, outcomes = singe.from_torch(module), []
    compiled = singe.jit(lambda model, x: model(x))
    for call in (compiled, lambda model, x: model(x)):
        singe.seed(0)
        outcomes.append([call(model, singe.ones(8) * x).tolist() for x in (1, -2, 3, 4, -5)])
    assert outcomes[0] == outcomes[1] and compiled.compilations == 2


def test_a_selection_of_one_element_for_each_item_keeps_the_batch_free():
    model = singe.from_torch(Net(lambda _, x: x[x == x.amax(1, keepdim=True)]))
    compiled = singe.jit(lambda model, x: model(x), free_axes={"x": ("b", "n")})
    for shape in [(3, 4), (5, 2), (2, 7)]:
        x = singe.random.normal(shape)
        assert compiled(model, x).tolist() == x.max(1).tolist()
    assert compiled.compilations == 1
    assert compiled(model, singe.ones((2, 2))).tolist() == [1] * 4


def test_values_that_keep_changing_are_named():
    singe.set_default_device("torch")
    compiled = singe.jit(singe.from_torch(Net(lambda _, x: x[: x[0]])))
    with pytest.warns(singe.SingeWarning, match=r"values of a tensor at .*test_from_torch\.py"):
        for n in range(12):
            assert len(compiled(singe.full((12,), n))) == n


@pytest.mark.parametrize(
    "function", [lambda _, x: x * x.sum().item(), lambda _, x: x if torch.rand(()) < 0.5 else -x]
)
def test_floats_and_draws_are_read_only_uncompiled(function):
    model = singe.from_torch(Net(function))
    assert abs(model(singe.ones(1))).tolist() == [1]
    with pytest.raises(singe.SingeError, match=r"test_from_torch\.py:\d+ needs a tensor's values"):
        singe.jit(model)(singe.ones(1))


def test_an_export_never_guesses(tmp_path):
    model = singe.from_torch(Net(lambda _, x: x if x.all() else -x))
    with pytest.raises(singe.SingeError, match="needs a tensor's values"):
        singe.export.onnx(model, tmp_path / "m.onnx", singe.ones((2, 3)))


class KeepsItsNorm(tnn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval().requires_grad_(False)
        self[2].train()
        return self


def test_an_override_of_train_is_followed():
    model = nn.Sequential(singe.from_torch(KeepsItsNorm(*convnet())))
    assert [part.training for part in model.train()[0]] == [True, False, True, True, True]
    assert [part.training for part in model.valid()[0]] == [False, False, True, False, False]
    assert [path for path, p in model.parameters().items() if p.frozen] == [
        "0.1.weight",
        "0.1.bias",
    ]


class Closes(tnn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.seen = linear(), {}
        self.register_buffer("scale", torch.tensor(2.0))
        self.drop = lambda x: torch.dropout(x, 1.0, not self.training) / self.scale
        self.again = lambda x, layer=self.a: layer(x)
        seen = self.seen
        self.a.register_forward_hook(lambda _, args, y: seen.update(y=y))

    def forward(self, x):
        self.again(x)
        return self.drop(self.seen.pop("y"))


def test_lambdas_and_hooks_close_over_the_model_and_not_the_original(mode):
    assert_trains_alike(module := Closes(), mode.wrap(step), SHAPES[:2])
    model, x = singe.from_torch(module), torch.ones(4)
    expected = module(x).detach()
    module.scale.zero_()
    np.testing.assert_allclose(model(x), expected, atol=1e-6)
    assert_close(singe.to_torch(model)(x), expected)
    assert not model.valid()(x).any()


@pytest.mark.parametrize(
    ("parts", "change"),
    [
        ({"a": 0}, lambda self, x: setattr(self, "a", self.a + 1)),
        ({"a": False}, lambda self, x: setattr(self, "a", True)),
        ({"a": None}, lambda self, x: setattr(self, "a", x)),
        ({"a": []}, lambda self, x: self.a.append(x)),
        ({"a": {"n": 0}}, lambda self, x: self.a.update(n=1)),
    ],
)
def test_a_changed_attribute_gets_a_warning(parts, change):
    with pytest.warns(singe.SingeWarning, match="sets a,"):
        singe.from_torch(Net(change, **parts))(singe.ones(1))


def test_pytorchs_transformer_runs_with_masks_in_eval_mode(mode):
    layer = tnn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    module, x = tnn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 3, 4)
    masks = torch.ones(3, 3).triu(1).bool(), torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()
    for given in (masks, (None, masks[1])):
        arrays = [None if y is None else y.numpy() for y in (x, *given)]
        found = mode.run(singe.from_torch(module).valid(), *arrays)
        np.testing.assert_allclose(found, module(x, *given).detach(), atol=1e-5)


def test_odd_corners_of_pytorch():
    def function(self, inputs):
        with torch.profiler.record_function("part"), torch.autocast("cpu"):
            y = self.a(inputs["x"])
        return y, torch.tensor([y.detach().sum(), y.detach().max()])

    module, x = Net(function, a=linear()), torch.ones(2, 4)
    model = singe.from_torch(module)
    y, numbers = model(collections.UserDict(x=x.numpy()))
    assert y.dtype is singe.bfloat16
    np.testing.assert_allclose(numbers.tolist(), module({"x": x})[1].tolist(), rtol=0.02)
    np.testing.assert_allclose(model.a(x), module.a(x).detach(), atol=1e-6)


def test_what_a_call_cannot_keep_is_never_dropped_quietly():
    x, original, table = singe.ones(4), linear(), torch.ones(4)
    for function, message in [
        (lambda self, x: self.a.weight.data.mul_(2), r"changes a\.weight"),
        (lambda self, x: original(x), "not one of the model's parameters"),
        (lambda self, x: self.a(x).register_hook(print), "hook on a gradient"),
        (lambda self, x: self.count.add_(1).long(), "returns no floats"),
        (lambda self, x: x * self.rng.random(), "draws from rng"),
        (lambda self, x: torch.manual_seed(0), "seeds PyTorch's generator"),
        (lambda self, x: table.add_(x), "neither its own result nor a buffer"),
    ]:
        with pytest.raises(NotImplementedError, match=message):
            singe.from_torch(Net(function, a=linear(), count=table * 1, rng=random.Random(0)))(x)
    for draw in (random.random, np.random.rand):
        with pytest.raises(singe.SingeError, match="draws from"):
            singe.jit(singe.from_torch(Net(lambda _, x, draw=draw: x * draw())))(x)
    assert not torch.compiler.is_compiling()
    assert Rounding.apply(torch.ones(1, requires_grad=True), 1.0).grad_fn is not None


def test_what_cannot_be_imported_is_refused():
    hooked = linear()
    hooked.register_full_backward_hook(print)
    for value, message in [
        (nn.Linear(2, 2), "expected a torch.nn.Module"),
        (tnn.LazyLinear(2), "is lazy"),
        (tnn.Sequential(hooked), "0 has a backward hook"),
        (tnn.Linear(2, 2, device="meta"), "weight.*meta device"),
        (tnn.Linear(2, 2, dtype=torch.complex64), "weight.*complex64"),
    ]:
        with pytest.raises(singe.SingeError, match=message):
            singe.from_torch(value)
    with pytest.raises(TypeError, match="a model that from_torch made"):
        singe.to_torch(nn.Linear(2, 2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_types_are_kept(dtype):
    module, x = tnn.Sequential(linear(), tnn.LayerNorm(4)).to(dtype), torch.randn(3, 4, dtype=dtype)
    model = singe.from_torch(module)
    assert_close(singe.to_torch(model).state_dict(), module.state_dict(), rtol=0, atol=0)
    tolerance = 8 * torch.finfo(dtype).eps
    np.testing.assert_allclose(
        model(x).astype(singe.float64), module(x).detach().double(), atol=tolerance
    )
    assert singe.to_torch(model.astype(singe.float32))[0].weight.dtype is torch.float32


def test_importing_singe_imports_no_pytorch():
    code = "import sys, singe; singe.from_torch; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
