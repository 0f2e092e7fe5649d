import math

import numpy as np
import pytest
import torch
from support.twins import assert_close, assert_same_function
from torch.nn import functional

import singe
from singe import nn, optim


def norms():
    return [
        nn.BatchNorm1d(1),
        nn.InstanceNorm1d(1, affine=True),
        nn.GroupNorm(1, 1),
        nn.LayerNorm(2),
    ]


def apply_each(layers, x):
    return [layer(x) for layer in layers]


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def test_norms_subtract_the_mean_first(mode):
    x = singe.tensor([[[10_000.0, 10_002.0]]])
    for y in mode.run(apply_each, norms(), x):
        np.testing.assert_allclose(y.numpy().ravel(), [-1, 1], rtol=1e-4)


def test_float32_norms_take_half_precision_whose_squares_overflow(mode):
    x = singe.tensor([[[-30_000.0, 30_000.0]]], singe.float16)
    for y in mode.run(apply_each, [*norms(), nn.RMSNorm(2)], x):
        assert (y.dtype, y.tolist()) == (singe.float16, [[[-1, 1]]])


def test_a_frozen_batch_norm_stays_as_it_is_in_a_training_model(mode):
    model = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1)).freeze("0").train()

    @mode.wrap
    def step(model, optimizer, x):
        y = model[0](x)
        return optimizer.step(model, model[1](y).sum().backward())[0], y

    trained, y = step(model, optim.AdamW(lr=0.1).init(model), singe.tensor([[10.0], [14.0]]))
    np.testing.assert_allclose(y.numpy().ravel(), [9.99995, 13.99993], rtol=1e-6)
    before, after = model.tensors(), trained.tensors()
    changed = [path for path in before if before[path].tolist() != after[path].tolist()]
    assert changed == ["1.weight", "1.bias"]


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
def test_a_function_updates_running_statistics_that_are_state(name, mode):
    class Norm(nn.Module):
        def __init__(self):
            self.mean, self.variance = nn.State(singe.zeros(3)), nn.State(singe.ones(3))

        def forward(self, x, momentum, eps):
            running = self.mean, self.variance
            return getattr(nn, name)(x, *running, None, None, self.training, momentum, eps)

    def run(norm, x, momentum, eps):
        norm = norm.update_statistics(x, momentum, eps)
        return norm, norm.valid()(x, momentum, eps)

    x, mean, variance = torch.tensor(normal(4, 3, 5)), torch.zeros(3), torch.ones(3)
    norm, y = mode.run(run, Norm(), singe.tensor(x), 0.3, 0.01)
    getattr(functional, name)(x, mean, variance, None, None, True, 0.3, 0.01)
    assert_close(norm.mean, mean)
    assert_close(norm.variance, variance)
    assert_close(y, getattr(functional, name)(x, mean, variance, None, None, False, 0.3, 0.01))


@pytest.mark.parametrize(("p", "axis"), [(2, 1), (1, -1), (3.5, 0), (math.inf, 1)])
def test_normalize(p, axis, mode):
    assert_same_function(
        lambda x: nn.normalize(x, p, axis),
        lambda x: functional.normalize(x, p, axis),
        [normal(3, 5, 7)],
        mode,
    )


def test_normalize_divides_a_zero_vector_by_eps(mode):
    assert_same_function(
        lambda x: nn.normalize(x, eps=0.5),
        lambda x: functional.normalize(x, eps=0.5),
        [np.float32([[0, 0], [0.1, 0.2], [3, 4]])],
        mode,
    )


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_default_eps_of_rms_norm_depends_on_the_type(dtype):
    x = np.array([1e-4, 2e-4], dtype)
    y = nn.rms_norm(singe.tensor(x, getattr(singe, dtype)), 2)
    assert_close(y, functional.rms_norm(torch.tensor(x), (2,)), 1e-6)


@pytest.mark.parametrize("axis", [0, -1])
def test_cosine_similarity(axis, mode):
    assert_same_function(
        lambda a, b: nn.cosine_similarity(a, b, axis),
        lambda a, b: functional.cosine_similarity(a, b, axis),
        [normal(3, 5, 7), normal(5, 1) + normal(7)],
        mode,
    )
