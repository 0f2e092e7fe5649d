"""Norms of values whose squares overflow or underflow, though the answer is in range."""

import math

import numpy as np
import pytest

import singe
from singe import nn, optim

SCALES = [
    (singe.float32, 1e19),
    (singe.float32, 1e-30),
    (singe.float32, 1.0),
    (singe.float64, 1e200),
    (singe.float64, 1e-200),
    (singe.bfloat16, 2.0**100),
    (singe.float16, 2.0**13),
    (singe.float16, 2.0**-14),
]
TOLERANCE = {singe.float64: 1e-12, singe.float32: 1e-6, singe.float16: 1e-3, singe.bfloat16: 8e-3}


def gradients(*values):
    """The `Gradients` that hold these values, and their keys."""
    keys = [singe.zeros_like(x).require_grad() for x in values]
    parts = [key.backward(x) for key, x in zip(keys, values, strict=True)]
    return sum(parts[1:], parts[0]), keys


def clipped(limit, *values):
    grads, keys = gradients(*values)
    grads = grads.clip_norm(limit)
    return [grads[key] for key in keys]


def assert_close(result, expected):
    found = result.numpy().astype(np.float64)
    np.testing.assert_allclose(found, expected, TOLERANCE[result.dtype])


@pytest.mark.parametrize(("dtype", "scale"), SCALES, ids=str)
def test_norms_and_their_gradients_at_any_scale(mode, dtype, scale):
    def measures(x):
        x = x.require_grad()
        spread, length = x.std(), singe.vector_norm(x)
        return {
            "joint": gradients(x.detach()[:1], x.detach()[1:], x.detach()[:0])[0].norm(),
            "length": length,
            "hypot": singe.hypot(x[0], x[1]),
            "std": spread,
            "unit": nn.normalize(x, axis=0, eps=0),
            "cosine": nn.cosine_similarity(x, abs(x), axis=0, eps=0),
            "slope": singe.grad(spread, x),
        }

    found = mode.run(measures, singe.tensor([3 * scale, -4 * scale], dtype))
    for name in ("joint", "length", "hypot"):
        assert_close(found[name], 5 * scale)
    assert_close(found["std"], 3.5 * scale)
    assert_close(found["unit"], [0.6, -0.8])
    assert_close(found["cosine"], -0.28)
    assert_close(found["slope"], [0.5, -0.5])


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(singe.float32, 1e19), (singe.float32, 8e37), (singe.float64, 4e307), (singe.float16, 2**13)],
    ids=str,
)
def test_clipping_and_normalizing_huge_values(mode, dtype, scale):
    x = singe.tensor([3 * scale, -4 * scale], dtype)  # at 8e37 and 4e307 the norm overflows too
    (result,), unit = mode.run(lambda x: (clipped(1, x), nn.normalize(x, axis=0)), x)
    assert result.dtype is dtype
    assert_close(result, [0.6, -0.8])
    assert_close(unit, [0.6, -0.8])


@pytest.mark.parametrize(
    ("values", "limit"),
    [([3e38, -3e38, 1e-30], math.inf), ([3e19, -4e19, 1e-30], 1e20), ([3e-30, 0, 1e-37], 1e-3)],
)
def test_gradients_within_the_limit_are_unchanged(mode, values, limit):
    x = singe.tensor(values)
    np.testing.assert_array_equal(mode.run(clipped, limit, x)[0].numpy(), x.numpy())


def test_clipping_passes_a_nan_on(mode):
    assert singe.isnan(mode.run(clipped, 1.0, singe.tensor([3e19, math.nan]))[0]).all()


def test_clipping_gradients_of_mixed_types(mode):
    single, double = mode.run(
        clipped, 1.0, singe.tensor([3e19]), singe.tensor([-4e19], singe.float64)
    )
    assert_close(single, [0.6])
    np.testing.assert_allclose(double.numpy(), [-0.8], 1e-7)


@pytest.mark.parametrize(("dtype", "scale"), [(singe.float32, 1e19), (singe.float64, 1e154)])
def test_a_variance_whose_sum_of_squares_overflows(mode, dtype, scale):
    def with_slope(x):
        x = x.require_grad()
        return x.var(), singe.grad(x.var(), x)

    variance, slope = mode.run(with_slope, singe.tensor([scale, -scale] * 50, dtype))
    assert_close(variance, scale**2)
    assert_close(slope, [scale / 50, -scale / 50] * 50)


@pytest.mark.parametrize("rule", [optim.SGD(lr=1.0, clip_norm=1.0), optim.Muon(lr=1.0)], ids=repr)
def test_a_normalized_step_is_the_same_for_a_huge_gradient(mode, rule):
    def stepped(model, grad):
        return rule.init(model).step(model, model.weight.backward(grad))[0].weight

    model, grad = nn.Linear(2, 2, bias=False), singe.tensor([[30.0, -40.0], [10.0, 20.0]])
    step = mode.wrap(stepped)
    np.testing.assert_allclose(step(model, grad * 2.0**80).numpy(), step(model, grad).numpy(), 1e-5)
