"""The elementary functions of generated code: their errors, special values and exact cases."""

import itertools
import math

import numpy as np
import pytest
from support import maths

from singe.backends.numpy.backend import FUNCTIONS
from singe.core.ops import Op

pytestmark = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def special_values(name, dtype):
    info = np.finfo(dtype)
    whole = 2.0**info.nmant
    sizes = [0, info.tiny, 1e-30, 0.1, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 1.5, 2, 2.5, 3, 1000]
    sizes += [whole / 2 + 0.5, whole + 1, 2 * whole - 1, 2 * whole, info.max, math.inf, math.nan]
    values = np.array([*sizes, *(-size for size in sizes)], dtype)
    return [*np.array([*itertools.product(values, repeat=1 + (name in maths.BINARY))]).T]


def operands_of(name, dtype):
    pairs = zip(special_values(name, dtype), maths.points(name, dtype, 6000), strict=True)
    return [np.concatenate(pair) for pair in pairs]


def assert_same_bits(found, expected):
    """But for those of a NaN."""
    np.testing.assert_array_equal(found, expected, strict=True)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(found[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize("name", maths.BOUNDS)
def test_errors_are_as_stated(name, dtype):
    operands = operands_of(name, dtype)
    exact = maths.reference(name, operands)
    for mode in maths.MODES:
        errors = maths.errors(name, operands, exact, mode)
        worst = mode, [x[errors.argmax()] for x in operands]
        assert errors.max() <= maths.BOUNDS[name][dtype is np.float64], worst


@pytest.mark.parametrize("name", maths.BOUNDS)
def test_zeros_infinities_and_nan_are_numpys(name, dtype):
    operands = special_values(name, dtype)
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[Op(name)](*operands)
    is_special = (expected == 0) | ~np.isfinite(expected)
    if name in ("exp", "cos", "cosh", "pow"):
        is_special |= (operands[-1] == 0) | np.isinf(operands[-1])
    assert_same_bits(maths.run(name, operands, "uncompiled")[is_special], expected[is_special])


@pytest.mark.parametrize("name", maths.EXACT)
def test_exact_functions_are_numpys(name, dtype):
    operands = operands_of(name, dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(*operands)
        involved = [*operands, expected, np.fmod(operands[0], operands[-1])]
    is_normal = ~np.any([maths.is_denormal(x) for x in involved], axis=0)
    for mode in maths.MODES:
        kept = slice(None) if mode == "uncompiled" else is_normal
        assert_same_bits(maths.run(name, operands, mode)[kept], expected[kept])


@pytest.mark.parametrize("mode", maths.MODES)
def test_whole_powers_and_logarithms_are_exact(mode, dtype):
    info = np.finfo(dtype)
    cases = itertools.product(range(-99, 100), range(info.nmant + 2))
    fitting = [(a, n, a**n) for a, n in cases if abs(a**n) <= 2 ** (info.nmant + 1)]
    x, y, z = np.array(fitting, dtype).T
    np.testing.assert_array_equal(maths.run("pow", [x, y], mode), z)
    np.testing.assert_array_equal(maths.run("log10", [z[x == 10]], mode), y[x == 10])
    n = np.arange(info.minexp, info.maxexp, dtype=dtype)
    np.testing.assert_array_equal(maths.run("log2", [np.ldexp(dtype(1), n.astype("i"))], mode), n)


@pytest.mark.parametrize("name", ["sin", "tan", "pow", "atan2", "remainder"])
def test_a_result_depends_on_neither_the_width_nor_the_other_lanes(name, dtype):
    operands = operands_of(name, dtype)
    expected = maths.run(name, operands, lanes=4)
    for lanes in (8, 16):
        found = maths.run(name, [np.roll(x, 3) for x in operands], lanes=lanes)
        assert_same_bits(np.roll(found, -3), expected)
