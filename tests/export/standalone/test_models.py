"""Whole models and random programs, in C and in Node."""

import numpy as np
import pytest
from support import standalone
from support.optional import torch
from support.standalone import Failed, InC, InNode
from support.weights import as_if_trained

import singe
from singe import linalg, nn
from singe.models.digits import convnet


def normal(*shape, seed=0):
    return singe.tensor(np.random.default_rng(seed).normal(size=shape), singe.float32)


class Transformer(nn.Module):
    def __init__(self):
        self.tokens, self.positions = nn.Embedding(100, 64), nn.Embedding(24, 64)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 136), 3)
        self.head = nn.Linear(64, 5)

    def forward(self, ids, real):
        x = self.tokens(ids) + self.positions(singe.arange(ids.shape[1]))
        return self.head(self.encoder(x, src_key_padding_mask=~real)[:, 0])


def mlp():
    layers = nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4)
    return nn.Sequential(*layers), [normal(1, 8)]


def narrow_mlp():
    """Packed for whole vectors, its last layer would be five times as large."""
    return nn.Sequential(nn.Linear(7, 9000), nn.ReLU(), nn.Linear(9000, 3)), [normal(20, 7)]


def digits():
    return convnet(28), [normal(1, 1, 28, 28)]


def wide_convnet():
    """Transformed for Winograd's method, its filters would be several times as large."""
    layers = [layer for _ in range(2) for layer in (nn.Conv2d(64, 64, 3, padding=1), nn.ReLU())]
    return nn.Sequential(*layers), [normal(2, 64, 24, 24)]


def transformer():
    ids = singe.tensor(np.random.default_rng(0).integers(100, size=(2, 24)))
    return Transformer(), [ids, singe.arange(24) < singe.tensor([[24], [9]])]


def lstm():
    return nn.LSTM(10, 50, 2, bidirectional=True), [normal(3, 30, 10) / 4]


MODELS = [mlp, narrow_mlp, digits, wide_convnet, transformer, lstm]


@pytest.mark.parametrize("make", MODELS)
def test_a_model_matches_and_is_little_larger_than_its_weights(exported, make):
    model, inputs = make()
    # Copied layers share their arrays until they train, and an export stores each array once.
    model = as_if_trained(model.replace({path: x * 1 for path, x in model.tensors().items()}))
    program = exported(model, *map(singe.zeros_like, inputs))
    program.assert_matches(model.valid(), *inputs, atol=1e-4)
    weights = sum(x.size * x.dtype.itemsize for x in model.tensors().values())
    assert weights < program.size() < weights + 100_000


@pytest.mark.parametrize("target", ["x86-64", "avx2", "avx512", "aarch64"])
@pytest.mark.parametrize("make", [digits, transformer, lstm])
def test_each_target_matches_and_is_clean_under_valgrind(tmp_path, make, target):
    if target != "aarch64" and target not in standalone.targets_that_run_here():
        pytest.skip(f"this CPU cannot run {target}")
    model, inputs = make()
    # Valgrind has no AVX-512.
    program = InC(model, tmp_path, *inputs, target=target, valgrind=target != "avx512")
    program.assert_matches(model.valid(), *inputs)


@pytest.mark.parametrize("seed", range(12))
def test_random_program(seed):
    standalone.check_both(seed)


def test_loops_and_branches_follow_the_inputs(exported):
    def collatz(start, scale):
        def step(carry):
            n, count = carry
            return singe.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

        _, count = singe.while_loop(lambda c: c[0] > 1, step, (start, start * 0), max_steps=200)
        return {"steps": count, "scaled": count * scale, "is_long": count > 100}

    scale = singe.tensor([0.5, 2], singe.float64)
    program = exported(collatz, singe.tensor(1), scale)
    for start in (1, 27):
        program.assert_matches(collatz, singe.tensor(start), scale)
    with pytest.raises(Failed, match=r"1 while_loop: cond still holds"):
        program.bytes_for(singe.tensor(77031), scale)


def test_every_type_goes_in_and_out(exported):
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
    xs = [singe.tensor([0, 1, 100]).astype(getattr(singe, name)) for name in names.split()]

    def reverse(*xs):
        return [x[::-1] for x in xs], xs[0], xs[0], singe.zeros((0, 2)), singe.tensor([1.5, 2])

    exported(reverse, *xs).assert_matches(reverse, *xs, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [singe.float32, singe.float64])
def test_functions_are_right_at_extreme_values(exported, dtype):
    values = [np.nan, -np.inf, np.inf, 0, 1e-30, -1e-4, 0.5, -2.5, 7, 88, 3e9, -1e22, 1e38]
    names = "sin cos tan exp expm1 log log1p tanh erf atan asinh sqrt floor round"

    def functions(x):
        return [getattr(singe, name)(x) for name in names.split()], x % 3, abs(x) ** 0.3

    x = singe.tensor(values, dtype)
    exported(functions, x).assert_matches(functions, x, rtol=8 * singe.finfo(dtype).eps, atol=0)


def test_a_small_solve_has_a_kernel_and_reports_a_singular_matrix(exported):
    a, b = normal(4, 4) + 3 * singe.eye(4), normal(4, 2)
    program = exported(linalg.solve, a, b)
    program.assert_matches(linalg.solve, a, b)
    with pytest.raises(Failed, match="1 solve failed with LinAlgError"):
        program.bytes_for(a * 0, b)


def test_a_pytorch_model_reports_inputs_that_take_another_path(exported):
    class Gate(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.recurrent, self.dropout = torch.nn.GRU(3, 5), torch.nn.Dropout()

        def forward(self, x):
            return self.dropout(self.recurrent(x if (x.sum() > 0).item() else -x)[0])

    original, x = Gate(), abs(normal(4, 2, 3))
    program = exported(singe.from_torch(original), x)
    expected = original.eval()(torch.tensor(2 * x.numpy())).detach().numpy()
    program.assert_matches(lambda _: singe.tensor(expected), 2 * x)
    with pytest.raises(Failed, match=r"1 .*different paths at test_models.py:\d+"):
        program.bytes_for(-x)


@pytest.mark.parametrize("index", [10, -1, 2**32 + 1, -(2**62)])
def test_a_bad_index_gives_a_code_and_touches_nothing_else(tmp_path, index):
    table = nn.Embedding(10, 3)

    def look_up(first, later):
        def step(total, id):
            return total.at[id % 3].add(1) + table(id), None

        return singe.scan(step, table(first), later)[0]

    good, bad = (singe.tensor(1), singe.tensor([2, 3])), singe.tensor([index, 3])
    for program in (InC(look_up, tmp_path, *good, valgrind=True), InNode(look_up, tmp_path, *good)):
        with pytest.raises(Failed, match=r"1 .* N .* 10 .*at test_models.py:\d+") as first:
            program.bytes_for(bad[0], good[1])
        with pytest.raises(Failed, match=r"[2-9] embedding: index N "):
            program.bytes_for(good[0], bad)
        assert "tests" not in str(first.value)
