import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from singe.interop.pytorch.compile import runtime


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def programs(monkeypatch):
    calls, real = [], runtime.partitioned
    monkeypatch.setattr(runtime, "partitioned", lambda *args: calls.append(args) or real(*args))
    return calls


def compiled(function, **options):
    return torch.compile(function, backend="singe", **options)


def assert_as_eager(function, *args, **options):
    """Results, the arguments afterwards, and gradients."""
    outcomes = []
    for run in (function, compiled(function, **options)):
        given = copy.deepcopy(args)
        results = run(*given)
        results = results if isinstance(results, tuple) else (results,)
        sum(y.sin().sum() for y in results if torch.is_tensor(y) and y.requires_grad).backward()
        flags = [y.requires_grad for y in results if torch.is_tensor(y)]
        outcomes.append((results, flags, given, [x.grad for x in given if torch.is_tensor(x)]))
    assert_close(*outcomes)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def test_a_script_trains_with_its_own_optimizer():
    stem = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    eager = nn.Sequential(*stem, nn.Conv2d(4, 4, 1), nn.Flatten(), nn.Linear(36, 5))
    eager[4].bias.requires_grad_(False)
    module = copy.deepcopy(eager)
    batches = [(torch.randn(6, 3, 8, 8), torch.randint(5, (6,))) for _ in range(3)]
    for model, call in ((eager, eager), (module, compiled(module, fullgraph=True))):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for x, y in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(call(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
    assert_close(module.state_dict(), eager.state_dict())
    with torch.no_grad():
        assert_close(compiled(module.eval())(batches[0][0]), eager.eval()(batches[0][0]))


def test_other_sizes_share_one_program(programs):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    fast = compiled(layer, dynamic=True)
    for shape in [(3, 5, 8), (4, 7, 8), (2, 9, 8)]:
        x = leaf(*shape)
        found = [
            torch.autograd.grad(f(x).sin().sum(), [x, layer.linear1.weight]) for f in (fast, layer)
        ]
        assert_close(*found)
    assert len(programs) == 1


def test_numbers_that_change_are_followed():
    fast, x = compiled(lambda x, scale, n: (x[:n] * scale, len(x) * n)), torch.randn(9)
    for scale, n, size in [(0.5, 2, 9), (1.5, 3, 8), (2.5, 4, 7), (2.5, 4, 6)]:
        assert_close(fast(x[:size], scale, n), (x[:n] * scale, size * n))


def test_annealed_numbers_need_no_new_programs(programs):
    fast, x = compiled(lambda x, heat, step: x / heat + step), torch.randn(3)
    for step in range(2, 9):
        assert_close(fast(x, 0.9**step, step), x / 0.9**step + step)
    assert len(programs) == 2


@pytest.mark.parametrize(
    "function", [lambda x, t: x.long() * t, lambda x, t: (x, t * 2), lambda x, t: (x + 1, t)]
)
def test_a_changing_float_is_still_a_number(function):
    fast, x = compiled(function), torch.randn(3) * 9
    for number in (0.5, 1.5, 2.5):
        assert_close(fast(x, number), function(x, number))


@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_fused_inference_ops(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()

    def function(x):
        masked = layer(x, torch.ones(3, 3).triu(1).bool()), layer(x, None, padding)
        return layer(x), *masked, *layer.self_attn(x, x, x, padding)

    with torch.no_grad():
        assert_close(compiled(function)(x), function(x))


def test_dropout_follows_pytorchs_seed_and_its_gradient_has_the_same_mask():
    fast, x = compiled(lambda x: nn.functional.dropout(x, 0.5)), torch.ones(500, requires_grad=True)
    torch.manual_seed(1)
    first, second = fast(x), fast(x)
    torch.manual_seed(1)
    assert torch.equal(fast(x), first) and not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # which Dynamo reads
def test_writes_and_views_survive_a_graph_break():
    def function(x, count):
        y = x * 2
        row, turned = y[0], y.t()
        torch._dynamo.graph_break()
        column = y[:, 1]
        count += 1
        y.add_(1)
        torch._dynamo.graph_break()
        column *= 3
        return row, turned, y.detach(), x.t().exp()

    assert_as_eager(function, leaf(3, 4), torch.tensor(1))


def test_results_have_pytorchs_strides_and_their_own_memory():
    def function(a, b):
        y = (a + b).t().exp()
        return y, y.clone()

    a, b = leaf(3, 4), leaf(3, 4)
    y, same = compiled(function)(a, b)
    assert y.stride() == function(a, b)[0].stride()
    same.detach().zero_()
    y.sum().backward()
    a.grad.zero_()
    assert_close(b.grad, (a + b).exp())


def test_calls_may_overlap_and_a_changed_argument_is_noticed():
    fast, w = compiled(lambda x, w: (x @ w).tanh() @ w), leaf(4, 4)
    first, second = torch.randn(2, 4), torch.randn(2, 4)
    expected = torch.autograd.grad(sum(((x @ w).tanh() @ w).sum() for x in (first, second)), w)
    assert_close(torch.autograd.grad(fast(first, w).sum() + fast(second, w).sum(), w), expected)
    y = fast(first, w)
    first += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * 1

    @staticmethod
    def backward(context, grad):
        return -grad * context.saved_tensors[0]


@pytest.mark.filterwarnings("ignore:.*should not be instantiated")  # by Dynamo
def test_custom_gradients_checkpoints_and_no_grad():
    def function(x):
        with torch.no_grad():
            scale = x.exp()
        return checkpoint(torch.tanh, Reversal.apply(x), use_reentrant=False) * scale, scale

    assert_as_eager(function, leaf(5), fullgraph=True)


def test_factorisations_and_solves():
    def function(x):
        a = x @ x.mT + torch.eye(3)
        return torch.linalg.solve(torch.linalg.cholesky(a), x) * torch.linalg.svdvals(x)

    assert_as_eager(function, leaf(3, 3), fullgraph=True)


def test_a_bad_index_and_an_unsupported_op_raise():
    with pytest.raises(IndexError, match="index 7 is out of range"):
        compiled(nn.Embedding(5, 2))(torch.tensor([1, 7]))
    with pytest.raises(NotImplementedError, match=r"(?s)torch.compile: .*linalg_"):
        compiled(lambda x: torch.linalg.matrix_exp(x) + 1)(torch.randn(3, 3))


def test_the_backend_is_found_without_importing_singe_and_needs_no_compiler(tmp_path):
    code = "import torch; print(torch.compile(lambda x: x + 1, backend='singe')(torch.ones(1)))"
    environment = {"PATH": str(tmp_path), "SINGE_CACHE": str(tmp_path), "HOME": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.strip() == "tensor([2.])"
