"""Transposed convolutions, which are also input gradients, in half types and with infinities."""

import math

import numpy as np
import pytest

import singe
from singe import nn

# The input's shape, the weight's, the stride, padding, output padding, groups and dilation.
CASES = {
    "tiles": ((2, 5, 9), (5, 20, 3), (2, 0, 1, 1, 1)),
    "unfolded": ((1, 16, 2), (16, 3, 3), (1, 0, 0, 1, 1)),
    "depthwise": ((2, 6, 9), (6, 1, 5), (2, 1, 0, 6, 1)),
    "output-padding-beyond-the-stride": ((2, 3, 4), (3, 2, 2), (1, 1, 2, 1, 3)),
    "large": ((4, 300, 100), (300, 20, 3), (1, 0, 0, 1, 1)),
}


def spread(x, weight, stride, padding, extra, groups, gap):
    """The definition, in float64: each input element times each tap, and no other product."""
    (batch, _, length), (sources, channels, taps) = x.shape, weight.shape
    whole = np.zeros(
        (batch, groups, channels, (length - 1) * stride + (taps - 1) * gap + 1 + extra)
    )
    with np.errstate(invalid="ignore"):
        for source, tap in np.ndindex(sources, taps):
            part = whole[:, source * groups // sources, :, tap * gap :: stride][..., :length]
            part += x[:, source, None, :] * weight[source, :, tap, None]
    return whole.reshape(batch, groups * channels, -1)[..., padding : whole.shape[-1] - padding]


def assert_exact(mode, x, weight, settings, dtype):
    operands = singe.tensor(x, dtype), singe.tensor(weight, dtype)
    y = mode.run(lambda x, weight: nn.conv_transpose1d(x, weight, None, *settings), *operands)
    expected = singe.tensor(spread(x, weight, *settings), dtype)
    np.testing.assert_array_equal(*(z.numpy().astype(np.float64) for z in (y, expected)))


def test_taps_that_overflow_float16_on_their_own(mode):
    x, weight = np.full((1, 16, 2), 300.0), np.tile([300.0, -300, 0], (16, 1, 1))
    assert spread(x, weight, 1, 0, 0, 1, 1)[0, 0, 1] == 0
    assert_exact(mode, x, weight, (1, 0, 0, 1, 1), singe.float16)


@pytest.mark.parametrize("name", CASES)
def test_a_half_type_is_rounded_once(mode, name):
    *shapes, settings = CASES[name]
    x, weight = (np.random.default_rng(0).integers(-99, 100, shape) for shape in shapes)
    assert_exact(mode, x, weight, settings, singe.bfloat16)


@pytest.mark.parametrize("name", CASES)
def test_an_infinite_weight_meets_only_the_input(mode, name):
    *shapes, settings = CASES[name]
    x, weight = (np.random.default_rng(0).integers(1, 4, shape).astype(float) for shape in shapes)
    weight[0, 0, 0], weight[-1, -1, -1] = math.inf, math.inf
    assert not np.isnan(spread(x, weight, *settings)).any()
    assert_exact(mode, x, weight, settings, singe.float32)
    x[0, 0, 1], x[-1, -1, 0] = 0.0, -0.0  # zeros of the input itself do give NaN
    assert np.isnan(spread(x, weight, *settings)).any()
    assert_exact(mode, x, weight, settings, singe.float32)


def test_the_gradient_through_a_copied_border_is_rounded_once(mode):
    layer = nn.Conv1d(1, 1, 3, padding=1, bias=False, padding_mode="replicate", dtype=singe.float16)
    layer = layer.map(lambda _, weight: singe.tensor([[[300, -300, 0]]], weight.dtype))

    def gradient(layer, x):
        x = x.require_grad()
        return layer(x).backward(singe.full_like(x, 300))[x]

    assert mode.run(gradient, layer, singe.ones((1, 1, 1), dtype=singe.float16)).item() == 0
