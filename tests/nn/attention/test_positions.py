import math
import re

import numpy as np
import pytest
import torch
from support.sequences import assert_same_call, floats

import singe
from singe.nn.attention.positions import RotaryPositions, SinusoidalPositions


def sinusoids(positions, width, base, interleaved):
    def row(position):
        angles = [position / base ** (2 * (i // 2) / width) for i in range(width)]
        values = [math.cos(a) if i % 2 else math.sin(a) for i, a in enumerate(angles)]
        return values if interleaved else values[0::2] + values[1::2]

    return np.array([row(position) for position in positions])


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("width", [6, 7])
def test_sinusoids_follow_the_formula_even_far_out(width, interleaved, mode):
    layer, x = SinusoidalPositions(width, base=500, interleaved=interleaved), floats(2, 3, width)
    expected = x + sinusoids(range(4093, 4096), width, 500, interleaved)
    np.testing.assert_allclose(mode.run(layer, singe.tensor(x), 4093).numpy(), expected, atol=1e-6)


@pytest.mark.parametrize("interleaved", [True, False])
def test_rotation_is_a_product_of_complex_numbers(interleaved, mode):
    def reference(_, x):
        angles = torch.outer(torch.arange(11.0, 16), 500 ** (-torch.arange(3) / 3))
        parts = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        z = torch.complex(*parts) * torch.polar(torch.ones(5, 3), angles)
        return torch.view_as_real(z).flatten(-2) if interleaved else torch.cat([z.real, z.imag], -1)

    layer, arrays = RotaryPositions(6, base=500, interleaved=interleaved), {"x": floats(2, 3, 5, 6)}
    assert_same_call(mode, layer, None, lambda layer, x: layer(x, 11), arrays, reference)


@pytest.mark.parametrize("kind", [SinusoidalPositions, RotaryPositions])
def test_a_tensor_offset_compiles_once_and_is_checked(kind, mode):
    layer, x = kind(6, max_len=9), singe.tensor(floats(2, 3, 6))
    run = mode.wrap(lambda layer, x, offset: layer(x, offset))
    for offset in (0, 1, 6):
        y = run(layer, x, singe.tensor(offset))
        np.testing.assert_allclose(y.numpy(), layer(x, offset).numpy(), atol=1e-6)
    for offset in (7, -1):
        with pytest.raises(IndexError, match=f"{kind.__name__}: 3 positions from offset {offset} "):
            run(layer, x, singe.tensor(offset))
    assert not mode.compiled or run.compilations == 1


@pytest.mark.parametrize("kind", [SinusoidalPositions, RotaryPositions])
def test_half_precision_is_rounded_once(kind, mode):
    layer, x = kind(6), singe.tensor(floats(3, 6), singe.float16)
    y = mode.run(layer, x, 3000)
    assert y.dtype is singe.float16
    expected = layer(x.astype(singe.float32), 3000).numpy()
    np.testing.assert_allclose(y.numpy(), expected, rtol=2**-11, atol=1e-6)


@pytest.mark.parametrize("kind", [SinusoidalPositions, RotaryPositions])
def test_tables_move_but_are_not_saved(kind):
    assert kind(6).to("numpy").devices() == ["numpy"]
    assert list(singe.to_record({"layer": kind(6), "x": singe.ones(1)})) == ["x"]


def rotate(shape=(3, 4), offset=0):
    return RotaryPositions(4, max_len=5)(singe.ones(shape), offset)


MISTAKES = {
    "head_dim 5 must be even": lambda: RotaryPositions(5),
    "SinusoidalPositions: base must be": lambda: SinusoidalPositions(4, base=0),
    "SinusoidalPositions: expected a float": lambda: SinusoidalPositions(4, dtype=singe.int64),
    "expected [..., length, 4], got shape (4, 3)": lambda: rotate((4, 3)),
    "6 positions from offset 0 don't lie within max_len=5": lambda: rotate((6, 4)),
    "from offset -1": lambda: rotate(offset=-1),
    "offset must be an int, got 1.5": lambda: rotate(offset=1.5),
    "offset must be an int, got float32": lambda: rotate(offset=singe.ones(())),
    "offset must be a scalar": lambda: rotate(offset=singe.arange(3)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_explained(message):
    with pytest.raises(singe.SingeError, match=re.escape(message)):
        MISTAKES[message]()
