import math

import numpy as np
import pytest
import torch
from support.twins import assert_twins

import singe
from singe import nn

LAYERS = {
    "linear": (lambda nn: nn.Linear(19, 7), (3, 5, 19)),
    "linear-without-bias": (lambda nn: nn.Linear(5, 33, bias=False), (5,)),
    "conv": (lambda nn: nn.Conv2d(3, 11, (3, 2), (2, 1), (1, 2), (1, 2)), (2, 3, 9, 7)),
    "conv-grouped-unbatched": (lambda nn: nn.Conv2d(6, 9, 3, groups=3, padding="same"), (6, 5, 4)),
    "batch-norm": (lambda nn: nn.BatchNorm2d(5, eps=1e-3, momentum=0.3), (3, 5, 4, 7)),
    "batch-norm-averaging": (lambda nn: nn.BatchNorm2d(3, momentum=None), (2, 3, 1, 5)),
    "batch-norm-untracked": (lambda nn: nn.BatchNorm2d(3, track_running_stats=False), (2, 3, 2, 5)),
    "batch-norm-empty": (lambda nn: nn.BatchNorm2d(3), (0, 3, 2, 2)),
    "sequential": (
        lambda nn: nn.Sequential(
            nn.Conv2d(1, 3, 2), nn.GELU(), nn.Flatten(), nn.Linear(18, 4), nn.ReLU()
        ),
        (5, 1, 3, 4),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer_matches_its_twin(name, mode):
    build, shape = LAYERS[name]
    assert_twins(build(nn), build(torch.nn), shape, mode)


def test_batch_norm_subtracts_the_mean_first(mode):
    x = singe.tensor([10_000.0, 10_002.0]).reshape(2, 1, 1, 1)
    np.testing.assert_allclose(mode.run(nn.BatchNorm2d(1), x).numpy().ravel(), [-1, 1], rtol=1e-4)


def test_dropout_scales_what_it_keeps_and_is_off_in_inference(mode):
    x = singe.ones(10_000)
    y = mode.run(nn.Dropout(0.2), x).numpy()
    assert set(y) == {0, 1.25}
    assert np.mean(y == 0) == pytest.approx(0.2, abs=0.02)
    assert mode.run(nn.Dropout(0.2).valid(), x).min().item() == 1
    assert mode.run(nn.Dropout(1), x).max().item() == 0


@pytest.mark.parametrize(
    ("logits", "label", "loss", "gradient"),
    [
        ([3e8] * 4, 2, math.log(4), [0.25, 0.25, -0.75, 0.25]),
        ([0, 0, -math.inf], 0, math.log(2), [-0.5, 0.5, 0]),
        ([1, 2], -100, 0, [0, 0]),
    ],
)
def test_cross_entropy_at_the_extremes(logits, label, loss, gradient, mode):
    def function(x, y):
        x = x.require_grad()
        value = nn.cross_entropy(x, y)
        return value, value.backward()[x]

    value, grad = mode.run(function, singe.tensor([logits], singe.float32), singe.tensor([label]))
    assert value.item() == pytest.approx(loss, abs=1e-6)
    assert grad.tolist()[0] == pytest.approx(gradient, abs=1e-6)


def test_log_softmax_does_not_overflow(mode):
    assert mode.run(nn.log_softmax, singe.tensor([1000.0, 0, -1000])).tolist() == [0, -1000, -2000]
