import math

import numpy as np
import pytest
import torch
from support.gradients import assert_gradients, derivative_of
from support.twins import assert_close

import singe
from singe import nn

ACTIVATIONS = [
    ("ReLU", "relu", ()),
    ("LeakyReLU", "leaky_relu", (0.3,)),
    ("ELU", "elu", (0.7,)),
    ("CELU", "celu", (0.4,)),
    ("SELU", "selu", ()),
    ("GELU", "gelu", ()),
    ("SiLU", "silu", ()),
    ("Mish", "mish", ()),
    ("Softplus", "softplus", (2.5, 4.0)),
    ("Sigmoid", "sigmoid", ()),
    ("LogSigmoid", "logsigmoid", ()),
    ("Tanh", "tanh", ()),
    ("Hardtanh", "hardtanh", (-1.0, 3.0)),
    ("ReLU6", "relu6", ()),
    ("Hardsigmoid", "hardsigmoid", ()),
    ("Hardswish", "hardswish", ()),
]
each = pytest.mark.parametrize(
    ("layer", "function", "settings"), ACTIVATIONS, ids=[row[0] for row in ACTIVATIONS]
)
# Every kink, and values at which a careless formula overflows.
POINTS = np.float32([-1e4, -100, -20, -3, -2.2, -1, -1e-4, 0, 1e-4, 0.4, 1, 3, 6, 19, 21, 100, 1e4])


def with_gradient(function):
    def both(x, *settings):
        x = x.require_grad()
        y = function(x, *settings)
        return y, singe.grad(y.sum(), x)

    return both


def assert_at_points(results, twin):
    x = torch.tensor(POINTS, dtype=torch.float64, requires_grad=True)
    y = twin(x)
    y.sum().backward()
    for found, expected in zip(results, (y.detach(), x.grad), strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-5, atol=1e-6)


@each
def test_default_layer_and_tuned_function_match_pytorch(layer, function, settings, mode):
    # As arguments of a compiled function, the settings are run-time values.
    def run(x, *settings):
        default = with_gradient(getattr(nn, layer)())(x)
        return default, with_gradient(getattr(nn, function))(x, *settings)

    default, tuned = mode.run(run, singe.tensor(POINTS), *settings)
    assert_at_points(default, getattr(torch.nn, layer)())
    assert_at_points(tuned, getattr(torch.nn, layer)(*settings))
    assert tuned[0].dtype is singe.float32


def test_gelu_by_tanh(mode):
    results = mode.run(with_gradient(nn.GELU("tanh")), singe.tensor(POINTS))
    assert_at_points(results, torch.nn.GELU("tanh"))


@each
def test_second_derivatives(layer, function, settings):
    rng = np.random.default_rng(0)
    derivative = derivative_of(getattr(nn, layer)(*settings), rng)
    assert_gradients(derivative, [rng.uniform(-4, 4, 7)], rng)


@each
def test_half_precision_rounds_once(layer, function, settings):
    x = singe.tensor(POINTS, singe.float16)
    expected = getattr(torch.nn, layer)(*settings)(torch.tensor(x.numpy()).float()).half()
    y = getattr(nn, layer)(*settings)(x)
    np.testing.assert_allclose(y.numpy(), expected.numpy(), rtol=2**-10, atol=2**-24, strict=True)


def test_nan_is_passed_on(mode):
    def run(x):
        return [getattr(nn, function)(x) for _, function, _ in ACTIVATIONS]

    assert all(math.isnan(y.item()) for y in mode.run(run, singe.tensor(math.nan)))


def test_tails_keep_their_relative_precision(mode):
    x = singe.tensor([30.0, 80.0])
    for y in mode.run(lambda x: (nn.softplus(-x), -nn.logsigmoid(x)), x):
        np.testing.assert_allclose(y.numpy(), np.exp(-x.numpy()), rtol=1e-5)


def test_softplus_curves_at_zero():
    x = singe.tensor(0.0).require_grad()
    assert singe.grad(singe.grad(nn.softplus(x), x, create_graph=True), x).item() == 0.25


def test_log_softmax_does_not_overflow(mode):
    y = mode.run(nn.log_softmax, singe.tensor([1000.0, 0, -1000]))
    assert_close(y, torch.tensor([0.0, -1000, -2000]), 0)
