"""lgamma, digamma and their derivatives against 40 digits, within the manual's errors."""

import functools

import mpmath
import numpy as np
import pytest

import singe

rng = np.random.default_rng(0)
BESIDE_ZEROS = [root + side * 10.0**-n for root in (1, 2) for side in (-1, 1) for n in range(1, 7)]
POSITIVE = np.array([*rng.uniform(0, 14, 120), *10 ** rng.uniform(-8, 8, 40), *BESIDE_ZEROS])
BESIDE_POLES = [pole + side * 10.0**-n for pole in (-1, -6) for side in (-1, 1) for n in (2, 5)]
NEGATIVE = np.array([*rng.uniform(-14, 0, 50), *-(10 ** rng.uniform(-8, 4, 20)), *BESIDE_POLES])
POINTS = np.concatenate([POSITIVE, NEGATIVE]).astype(np.float32).astype(np.float64)


@functools.cache
def exact(order):
    with mpmath.workdps(40):
        if order == 0:
            return np.array([float(mpmath.loggamma(x).real) for x in POINTS])
        return np.array([float(mpmath.psi(order - 1, x)) for x in POINTS])


def derivatives(x):
    x = x.require_grad()
    found = [singe.lgamma(x), singe.digamma(x)]
    for _ in range(2):
        found.append(singe.grad(found[-1].sum(), x, create_graph=True))
    return found, singe.grad(found[0].sum(), x)


@pytest.mark.parametrize("dtype", [singe.float32, singe.float64], ids=str)
def test_errors_are_as_stated(mode, dtype):
    found, slope = mode.run(derivatives, singe.tensor(POINTS, dtype))
    np.testing.assert_array_equal(slope.numpy(), found[1].numpy())
    for order, y in enumerate(found):
        assert y.dtype is dtype
        floor = np.where(POINTS < 0, [10, 10, 0, 100][order], order == 1)
        error = abs(y.numpy() - exact(order)) / np.maximum(abs(exact(order)), floor)
        assert error.max() < 6 * singe.finfo(dtype).eps, order


@pytest.mark.parametrize("dtype", [singe.float32, singe.float64], ids=str)
def test_poles_zeros_and_infinities(mode, dtype):
    inf, nan, info = np.inf, np.nan, singe.finfo(dtype)
    tiny, huge = float(info.smallest_normal), float(info.max)
    rows = [
        (0.0, inf, -inf),
        (-0.0, inf, inf),
        (-1, inf, nan),
        (-(2.0**60), inf, nan),
        (-huge, inf, nan),
        (inf, inf, inf),
        (-inf, inf, nan),
        (nan, nan, nan),
        (1, 0, -np.euler_gamma),
        (2, 0, 1 - np.euler_gamma),
        (tiny, -np.log(tiny), -1 / tiny),
        (-tiny, -np.log(tiny), 1 / tiny),
        (huge / 1000, huge / 1000 * (np.log(huge / 1000) - 1), np.log(huge / 1000)),
        (huge, inf, np.log(huge)),
    ]
    x, *wanted = np.array(rows).T
    found = mode.run(lambda x: [singe.lgamma(x), singe.digamma(x)], singe.tensor(x, dtype))
    np.testing.assert_allclose([y.numpy() for y in found], wanted, rtol=12 * info.eps)


def test_a_float_argument_that_meets_float64_is_not_rounded():
    scaled = singe.jit(lambda x, k: x * singe.lgamma(k))
    assert scaled(singe.ones((), dtype=singe.float64), 0.1).item() == pytest.approx(
        float(mpmath.loggamma(0.1)), rel=1e-14
    )


def test_other_objects_are_refused():
    with pytest.raises(TypeError, match="digamma: expected a tensor"):
        singe.digamma([1.0])
