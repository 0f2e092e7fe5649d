"""Questions about types and shapes, and ops whose results depend on the type's precision."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import singe
from singe.core.dtypes import DTYPES

FLOATS = [dtype for dtype in DTYPES.values() if dtype.is_float]


@pytest.mark.parametrize("dtype", [d for d in DTYPES.values() if d is not singe.bool], ids=str)
def test_limits(dtype):
    ours, theirs = (singe.finfo, ml_dtypes.finfo) if dtype.is_float else (singe.iinfo, np.iinfo)
    info = ours(singe.zeros(1, dtype=dtype))._asdict()
    assert info.pop("dtype") is dtype
    assert info == {name: type(x)(getattr(theirs(dtype.numpy), name)) for name, x in info.items()}


def test_result_type_and_can_cast_predict_what_ops_give():
    for first, second in itertools.product(DTYPES.values(), repeat=2):
        a, b = singe.ones(1, dtype=first), singe.ones(1, dtype=second)
        assert singe.result_type(a, second) is (a * b).dtype
        assert singe.can_cast(a, second) == ((a * b).dtype is second)
        for number in (True, 2, 0.5, np.float32(2)):
            assert singe.result_type(first, number) is (a * number).dtype


def test_kinds():
    kinds = ["bool", "signed integer", "unsigned integer", "integral", "real floating", "numeric"]
    for dtype, kind in itertools.product(DTYPES.values(), [*kinds, ("bool", "integral")]):
        twin = np.float16 if dtype is singe.bfloat16 else dtype.numpy
        assert singe.isdtype(dtype, kind) == np.isdtype(twin, kind)
    assert singe.isdtype(singe.int8, singe.int8)
    assert not singe.isdtype(singe.int8, singe.uint8)


def test_broadcast_shapes():
    assert singe.broadcast_shapes((3, 1), (), (2, 1, 0)) == (2, 3, 0)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nextafter(dtype, mode):
    info = singe.finfo(dtype)
    values = [1, 1.5, 2 - info.eps, -2, 1e3, 4 * info.smallest_normal, info.max, np.inf, np.nan]
    if dtype is singe.float16:  # the other types' denormals are flushed in compiled code
        values += [0, info.smallest_normal, -3 * 2.0**-24]
    x = np.array(values).astype(dtype.numpy)
    goals = np.array([[-np.inf], [np.inf], [1], [np.nan]]).astype(dtype.numpy)
    y = mode.run(singe.nextafter, singe.tensor(x, dtype), singe.tensor(goals, dtype))
    with np.errstate(all="ignore"):
        expected = np.nextafter(x, goals).astype(np.float64)
    assert y.dtype is dtype
    np.testing.assert_array_equal(y.numpy().astype(np.float64), expected)


def test_half_precision_is_computed_in_float32(mode):
    def function(large, ones, small):
        return large.mean(), ones.sum(axis=0), large.var(), singe.vector_norm(large), small * 2**17

    operands = singe.full(4, 30000.0), singe.ones((3000, 2)), singe.tensor(2.0**-10)
    results = mode.run(function, *(x.astype(singe.float16) for x in operands))
    assert [y.tolist() for y in results] == [30000, [3000, 3000], 0, 60000, 128]
    assert {y.dtype for y in results} == {singe.float16}


def test_a_float_argument_acts_as_a_python_float(mode):
    def function(x, k):
        return [
            singe.where(x > k, k, 0.0),
            singe.where(x > k, x, k),
            singe.pad(x, 1, constant_values=k),
            singe.full_like(x, k),
            singe.full(2, k),
            singe.linspace(0, k, 3),
            singe.clip(x, -k, k),
            singe.hypot(x, k),
            singe.logaddexp(x, k),
            singe.var(x, correction=k),
            singe.searchsorted(x, k),
            x.at[0].set(k),
            x.at[[1, 1]].add(k),
            x**k,
            x * (k / 4),
            singe.asarray(k),
            singe.zeros((), dtype=singe.result_type(x, k)),
        ]

    x, wrapped = singe.tensor([1, 4], singe.float16), mode.wrap(function)
    for k in (0.5, 1.5):
        for y, expected in zip(wrapped(x, k), function(x, k), strict=True):
            np.testing.assert_allclose(y.numpy(), expected.numpy(), rtol=1e-6, strict=True)


def test_int_powers(mode):
    bases, exponents = (
        singe.tensor([-1, -1, 0, 0, 2, 3]),
        singe.tensor([1001, 2**40, 0, 256, 62, 39]),
    )
    assert mode.run(singe.pow, bases, exponents).tolist() == [-1, 1, 1, 0, 2**62, 3**39]
    with pytest.raises(ValueError, match="ints have no power -1"):
        mode.run(singe.pow, exponents, bases)
