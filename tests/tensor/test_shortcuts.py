"""Operators on untracked floats take a short way, which must end where the functions do."""

import itertools
import math
import operator

import numpy as np
import pytest

import singe
from singe.core.errors import DeviceError, ShapeError

PAIRS = [
    (operator.add, singe.add),
    (operator.sub, singe.subtract),
    (operator.mul, singe.multiply),
    (operator.truediv, singe.divide),
]
NUMBERS = [0.0, -0.0, 0, 1, 1.0, True, 0.1, -3, 2**70, 1e300, math.inf, math.nan, np.float64(0.1)]


@pytest.mark.parametrize("device", ["cpu", "numpy", "torch"])
@pytest.mark.parametrize(("symbol", "function"), PAIRS)
def test_an_operator_gives_the_bits_that_its_function_gives(symbol, function, device):
    tensors = [
        singe.tensor(values, dtype, device)
        for values in (3, [1, -2], [[1], [0], [5]], [[1, 2]])
        for dtype in (singe.float16, singe.float32, singe.float64)
    ]
    for x, other in itertools.product(tensors, tensors + NUMBERS):
        for operands in ((x, other), (other, x)):
            found, expected = symbol(*operands), function(*operands)
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            assert found.numpy().tobytes() == expected.numpy().tobytes(), operands


@pytest.mark.parametrize("symbol", [symbol for symbol, _ in PAIRS])
def test_an_operator_still_checks_and_tracks(symbol):
    x = singe.ones(2)
    with pytest.raises(ShapeError):
        symbol(x, singe.ones(3))
    with pytest.raises(DeviceError):
        symbol(x, x.to("numpy"))
    assert symbol(x, x.require_grad()).tracked
    assert symbol(x.require_grad(), 2).tracked
    assert not symbol(x, x).tracked
