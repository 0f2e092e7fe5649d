"""Ops whose shapes depend on values."""

import re

import numpy as np
import pytest
from support.modes import MODES

import singe

ARRAYS = [
    np.array([[3, np.nan, -1], [3, np.nan, 0]], np.float32),
    np.array([5, 0, 5, 2], np.uint8),
    np.array([True, False, True]),
    np.zeros((0, 2), np.float16),
]
MISTAKES = {
    "nonzero": singe.nonzero,
    "unique_all": singe.unique_all,
    "unique_counts": singe.unique_counts,
    "unique_inverse": singe.unique_inverse,
    "unique_values": singe.unique_values,
    "a mask as an index": lambda x: x[x > 1],
    "a mask": lambda x: x.at[x > 1].set(x[:1]),
    "repeat": lambda x: singe.repeat(x, x),
    "a tensor as a slice's bound": lambda x: x[: x[0]],
}


@pytest.fixture(params=sorted({mode.device for mode in MODES}))
def uncompiled(request):
    singe.set_default_device(request.param)


@pytest.mark.parametrize("array", ARRAYS, ids=lambda array: str(array.dtype))
def test_values(array, uncompiled):
    x = singe.tensor(array)
    expected = np.unique(array, True, True, True, equal_nan=False)
    values, _, inverse, counts = expected
    pairs = [
        (singe.unique_all(x), expected),
        (singe.unique_counts(x), [values, counts]),
        (singe.unique_inverse(x), [values, inverse]),
        ([singe.unique_values(x)], [values]),
        (singe.nonzero(x), array.nonzero()),
        ([x[x > 0], x[singe.nonzero(x)]], [array[array > 0], array[array.nonzero()]]),
    ]
    for results, arrays in pairs:
        for result, wanted in zip(results, arrays, strict=True):
            np.testing.assert_array_equal(result.numpy(), wanted, strict=True)


def test_masks_and_counts_carry_gradients(uncompiled):
    x, values = (singe.tensor(v).require_grad() for v in ([1.0, -2.0, 3.0], [5.0, 6.0]))
    y = singe.repeat(x.at[x > 0].set(values * x[x > 0]), singe.tensor([2, 1, 0]))
    grads = y.sum().backward()
    assert (y.tolist(), grads[x].tolist(), grads[values].tolist()) == (
        [5, 5, -2],
        [10, 1, 0],
        [2, 0],
    )


@pytest.mark.parametrize("name", MISTAKES)
def test_compiling_names_the_line_and_another_way(name):
    def function(x):
        return MISTAKES[name](x)

    message = rf"test_sets\.py:\d+ uses {re.escape(name)}.*depends on values.*(Use|Give|Index)"
    with pytest.raises(singe.SingeError, match=message):
        singe.jit(function)(singe.arange(3))
