import math

import numpy as np
import pytest

import singe
from singe import nn


def test_dropout_scales_what_it_keeps_and_is_off_in_inference(mode):
    x = singe.ones(10_000)
    y = mode.run(nn.Dropout(0.2), x).numpy()
    assert set(y) == {0, 1.25}
    assert np.mean(y == 0) == pytest.approx(0.2, abs=0.02)
    assert mode.run(nn.Dropout(0.2).valid(), x).min().item() == 1
    assert mode.run(nn.Dropout(1), x * math.inf).max().item() == 0


@pytest.mark.parametrize(
    ("layer", "shape", "axes"),
    [
        (nn.Dropout1d(0.2), (41, 37, 3), (2,)),
        (nn.Dropout1d(0.2), (1500, 3), (1,)),
        (nn.Dropout2d(0.2), (41, 37, 3, 2), (2, 3)),
        (nn.Dropout3d(0.2), (1500, 2, 3, 2), (1, 2, 3)),
    ],
)
def test_whole_channels_are_dropped(layer, shape, axes, mode):
    y = mode.run(layer, singe.ones(shape)).numpy()
    np.testing.assert_array_equal(y.min(axes), y.max(axes))
    assert set(y.ravel()) == {0, 1.25}
    assert np.mean(y == 0) == pytest.approx(0.2, abs=0.04)
    assert len(np.unique(y, axis=0)) > 1
    assert layer.valid()(singe.ones(shape)).min().item() == 1


def test_the_rate_may_change_between_calls_and_the_gradient_shares_the_mask(mode):
    @mode.wrap
    def run(x, p):
        x = x.require_grad()
        y = nn.dropout(x, p, training=True)
        return y, singe.grad(y.sum(), x)

    for p, values in [(0.0, {1}), (0.75, {0, 4}), (1.0, {0})]:
        y, grad = run(singe.ones(99, dtype=singe.float16), p)
        assert y.dtype is singe.float16
        assert set(y.tolist()) == values
        assert grad.tolist() == y.tolist()
