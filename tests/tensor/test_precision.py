"""No float32 rounding of a compiled function's arguments reaches a float64 result."""

import math
import weakref

import numpy as np
import pytest

import singe
from singe import data, nn, optim, train

f32, f64 = singe.float32, singe.float64
DEVICES = ["cpu", "numpy", "torch"]
T = 0.1
A = np.array([0.1, 0.7, -1.3])


def wide(values, device=None):
    return singe.tensor(values, f64, device)


def assert_exact(y, expected):
    assert y.dtype is f64
    np.testing.assert_allclose(y.numpy(), expected, rtol=1e-14, atol=0)


# These take only tensors, so they need the float to be one, as it is when compiled.
FUNCTIONS_OF_A_FLOAT = {
    "exp": (singe.exp, math.exp(T)),
    "method": (lambda t: (2 * t).sqrt().log(), math.log(math.sqrt(2 * T))),
    "sigmoid": (singe.sigmoid, 1 / (1 + math.exp(-T))),
    "square": (singe.square, T * T),
    "clip": (lambda t: singe.clip(t, 0.05, 0.3), T),
    "mean": (singe.mean, T),
    "stack": (lambda t: singe.stack([t, singe.exp(t)])[1], math.exp(T)),
    "softplus": (nn.softplus, math.log1p(math.exp(T))),
}
USES_OF_A_FLOAT = {
    "tensor": (singe.tensor, T),
    "asarray": (singe.asarray, T),
    "list": (lambda t: singe.tensor([t, 0.3]).sum(), T + 0.3),
    "full": (lambda t: singe.full(3, t), T),
    "full_like": (lambda t: singe.full_like(singe.zeros(3), t), T),
    "where": (lambda t: singe.where(singe.arange(3) > 0, t, 0.3), [0.3, T, T]),
    "maximum": (lambda t: singe.maximum(t, 0.05), T),
    "ints": (lambda t: singe.arange(3) * t / 3, np.arange(3) * T / 3),
    "arange": (lambda t: singe.cos(singe.arange(0.1, 3) * t), np.cos(np.arange(0.1, 3) * T)),
    "linspace": (lambda t: singe.linspace(0, t, 4)[1:], np.linspace(0, T, 4)[1:]),
    "at": (lambda t: singe.ones(3).at[1].set(t), [1, T, 1]),
    "pad": (lambda t: singe.pad(singe.ones(1), 1, constant_values=t), [T, 1, T]),
    "matmul": (lambda t: (singe.eye(3) * t) @ singe.tensor(A), T * A),
    "widened": (lambda t: singe.tensor(t).astype(f64), T),
}
USES_OF_AN_ARRAY = {
    "itself": (lambda v: v, A),
    "arithmetic": (lambda v: -v * 0.3 + 1, -A * 0.3 + 1),
    "index": (lambda v: v[::-1][[0, 0, 2]], A[[2, 2, 0]]),
    "statistics": (lambda v: (v - v.mean()) / v.std(), (A - A.mean()) / A.std()),
    "mask": (lambda v: singe.where(v > 0, v, singe.zeros_like(v)), np.maximum(A, 0)),
    "softmax": (lambda v: nn.softmax(v, axis=0), np.exp(A) / np.exp(A).sum()),
}


def all_times(x, uses, argument):
    return {name: x * use(argument) for name, (use, _) in uses.items()}


@pytest.mark.parametrize("device", DEVICES)
def test_a_float_argument_is_as_precise_as_the_float64_that_it_meets(device):
    uses = USES_OF_A_FLOAT | ({} if device == "numpy" else FUNCTIONS_OF_A_FLOAT)
    compiled = singe.jit(lambda x, t: all_times(x, uses, t))
    for t in (T, np.float64(T)):
        for name, y in compiled(wide(np.ones(3), device), t).items():
            assert_exact(y, np.ones(3) * uses[name][1])


@pytest.mark.parametrize("device", DEVICES)
def test_a_float64_array_is_as_precise_as_the_float64_that_it_meets(device):
    compiled = singe.jit(lambda x, v: (x - v, all_times(x, USES_OF_AN_ARRAY, v)))
    difference, products = compiled(wide(A, device), A)
    assert difference.tolist() == [0, 0, 0]
    for name, y in products.items():
        assert_exact(y, A * USES_OF_AN_ARRAY[name][1])


@pytest.mark.parametrize("device", DEVICES)
def test_arguments_that_meet_no_float64_stay_float32(device):
    def function(x, narrow, t, v):
        return x * v, v, narrow * singe.exp(singe.tensor(t)), narrow + v

    narrow = singe.tensor(A, device=device)
    results = singe.jit(function)(wide(A, device), narrow, T, A)
    assert [y.dtype for y in results] == [f64, f32, f32, f32]
    assert results[1].tolist() == narrow.tolist()


@pytest.mark.parametrize("device", DEVICES)
def test_float32_that_was_asked_for_is_rounded(device):
    def function(x, narrow, t):
        return x * singe.tensor(t, f32), x * singe.full((), t, dtype=f32), x * (narrow * t)

    results = singe.jit(function)(wide(1.0, device), singe.ones((), device=device), T)
    assert [y.item() for y in results] == [float(np.float32(T))] * 3


@pytest.mark.parametrize("device", DEVICES)
def test_nested_calls_keep_the_precision(device):
    inner = singe.jit(lambda x, v, t: x * v * singe.tensor(t))
    outer = singe.jit(lambda x, v, t: (inner(x, v * 2, t / 2), inner(x, A, T)))
    for y in outer(wide(1.0, device), A, T):
        assert_exact(y, A * T)


def test_gradients_see_the_unrounded_argument():
    x = wide([1.0]).require_grad()
    y = singe.jit(lambda x, t: (x * singe.exp(t)).sum())(x, T)
    assert_exact(singe.grad(y, x), [math.exp(T)])


def test_a_long_uncompiled_loop_over_an_array_frees_its_steps():
    def function(x, v):
        steps = []
        for _ in range(1500):
            v = v * 1.001
            steps.append(weakref.ref(v._data))
        assert sum(step() is not None for step in steps) < 100
        return x * v

    y = singe.jit(function)(wide(1.0, "numpy"), A)
    np.testing.assert_allclose(y.numpy(), A * 1.001**1500, rtol=1e-12)


class Gain(nn.Module):
    def __init__(self):
        self.gain = nn.Param(wide(1.0))


def learner(step, folder, **options):
    return train.Learner(
        Gain(), optim.SGD(), step=step, directory=folder, display="none", **options
    )


@pytest.mark.parametrize("jit", [True, False])
def test_a_learner_keeps_the_precision_of_a_batch(jit, tmp_path):
    def step(model, batch):
        return train.Output((model.gain * (batch["v"] * singe.tensor(batch["t"]))).sum())

    def step_with_int(model, batch):
        return train.Output(model.gain * (batch["n"] / 3), count=1)

    loss = learner(step, tmp_path, jit=jit).evaluate([{"v": A, "t": T}])["valid/loss"]
    assert loss == pytest.approx((A * T).sum(), rel=1e-14)
    loss = learner(step_with_int, tmp_path, jit=jit).evaluate([{"n": 1}])["valid/loss"]
    assert loss == pytest.approx(1 / 3, rel=1e-14)


def test_a_learner_warns_if_its_loader_rounds_items_for_a_float64_model(tmp_path):
    def loss_on(dataset):
        measuring = learner(lambda m, b: train.Output((m.gain * b[0]).sum()), tmp_path, jit=False)
        return measuring.evaluate(data.DataLoader(dataset, 3))["valid/loss"]

    for dataset in (data.ArrayDataset(A), [(x,) for x in A]):
        with pytest.warns(singe.SingeWarning, match="set_default_dtype"):
            loss_on(dataset)
    loss_on(data.ArrayDataset(A.astype(np.float32)))
    assert loss_on(data.ArrayDataset(wide(A))) == A.sum()


def test_a_float64_module_warns_of_an_array_that_becomes_float32():
    class Tabled(nn.Module):
        def __init__(self, dtype):
            self.layer, self.tables = nn.Linear(1, 1, dtype=dtype), [A]

    assert Tabled(f32).tables[0].dtype is f32
    with pytest.warns(singe.SingeWarning, match="Tabled.tables.0 is a float64 array"):
        Tabled(f64)
    singe.set_default_dtype(f64)
    assert_exact(Tabled(f64).tables[0], A)


@pytest.mark.parametrize("layer", [nn.SinusoidalPositions, nn.RotaryPositions])
def test_position_tables_are_as_precise_as_the_input(layer):
    x = wide(np.random.default_rng(0).normal(size=(5, 6)))
    expected = layer(6, 8, dtype=f64)(x, 2).numpy()
    assert_exact(layer(6, 8)(x, 2), expected)
    assert_exact(layer(6, 8).astype(f64)(x, 2), expected)
    assert_exact(singe.jit(lambda m, x, n: m(x, n))(layer(6, 8), x, singe.tensor(2)), expected)
