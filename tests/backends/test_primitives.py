"""Each primitive on PyTorch, against the numpy backend, with awkward values of every type."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import pytest

from singe.backends.numpy import NumpyBackend
from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.ops import Op, StridedSlice, Window

ALL = list(dtypes.DTYPES.values())
FLOATS = [dtype for dtype in ALL if dtype.is_float]
INTS = [dtype for dtype in ALL if dtype.is_int]
NUMBERS = INTS + FLOATS
EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}
WINDOWS = [
    # Input, kernel, positions, and how it slides.
    ((2, 4, 9), (3,), (7,), Window((1,), ((0, 0),), (1,))),
    ((2, 4, 9), (2,), (4,), Window((3,), ((0, 3),), (2,), 2)),
    ((1, 4, 7, 6), (3, 2), (4, 8), Window((2, 1), ((1, 1), (2, 2)), (1, 2), 4)),
    ((3, 2, 5, 6), (2, 3), (6, 4), Window((1, 2), ((2, 0), (1, 3)), (1, 1))),
    ((1, 2, 3, 4, 3), (2, 1, 2), (3, 2, 2), Window((1, 2, 1), ((1, 0), (0, 0), (0, 0)), (1,) * 3)),
    ((1, 2, 8), (2,), (5,), Window((1,), ((1, 1),), (3,))),  # there is room for two more
    ((1, 2, 0), (2,), (3,), Window((1,), ((1, 3),), (1,))),  # all padding
    ((0, 2, 5), (2,), (4,), Window((1,), ((0, 0),), (1,))),
    ((2, 0, 5), (2,), (4,), Window((1,), ((0, 0),), (1,))),
]
LATTICES = [
    # The whole, the part, and where it lies.
    ((), (), StridedSlice((), ())),
    ((5, 7), (2, 3), StridedSlice((1, 0), (2, 3))),
    ((5, 7), (5, 3), StridedSlice((4, 5), (-1, -2))),
    ((5, 7), (1, 4), StridedSlice((3, 6), (-9, -2))),
    ((5, 7), (0, 2), StridedSlice((-1, 0), (-1, 1))),
]


class Call(NamedTuple):
    inputs: list
    shape: tuple
    dtype: DType
    attrs: Any = None
    ulps: int = 0
    """How far two good implementations may differ in float32 and float64."""


def awkward(dtype):
    if dtype.is_int:
        low, high = dtype.limits
        bits = 8 * dtype.itemsize
        values = [0, 1, -1, 2, -2, 3, 7, -7, bits - 1, bits, 100, low, low + 1, high - 1, high]
        return np.array([value for value in values if value >= low], dtype.numpy)
    if not dtype.is_float:
        return np.array([False, True])
    sizes = [0, 1e-30, 1e-6, 0.1, 0.5, 1, 1.5, 2.5, 3, 7, 127.5, 255.9, 256, 65504, 2**31, 2**63]
    with np.errstate(over="ignore"):
        values = np.array([*sizes, 3e38, 1e300, np.inf, np.nan]).astype(dtype.numpy)
    return np.concatenate([values, -values])


def drawn(dtype, shape):
    return np.asarray(np.random.default_rng(0).choice(awkward(dtype), shape), dtype.numpy)


def whole(dtype, shape, seed=0):
    """Numbers whose sums and products are the same in any order. Ints are large, and wrap."""
    if not dtype.is_float:
        return drawn(dtype, shape)
    return np.asarray(np.random.default_rng(seed).integers(-2, 3, shape)).astype(dtype.numpy)


def unary(types, ulps=0):
    for dtype in types:
        x = awkward(dtype)
        for operand in (x, x[1].reshape(()), x[:0]):
            yield Call([np.asarray(operand)], operand.shape, dtype, None, ulps)


def binary(types, ulps=0, result=None):
    for dtype in types:
        x = awkward(dtype)
        yield Call([x[:, None], x], (x.size, x.size), result or dtype, None, ulps)
        # Dense operands take PyTorch's vector loops, and scalars loops of their own.
        pairs = [x.repeat(x.size), np.tile(x, x.size)]
        yield Call(pairs, (x.size**2,), result or dtype, None, ulps)
        for scalar in map(np.asarray, x[[0, 1, -1]]):
            yield Call([x, scalar], x.shape, result or dtype, None, ulps)
            yield Call([scalar, scalar], (), result or dtype, None, ulps)


def full():
    for dtype in ALL:
        for number in awkward(dtypes.float64 if dtype.is_float else dtype).tolist():
            yield Call([], (2, 1), dtype, number)
        yield Call([], (), dtype, awkward(dtype)[1].item())


def random_bits():
    for seed, draw in [(0, 0), (-1, -1), (2**63 - 1, 2**32), (-(2**63), 5)]:
        for shape in [(), (0,), (3,), (5, 41)]:
            yield Call([np.array(seed), np.array(draw)], shape, dtypes.int32)


def for_all(build):
    """Calls for every type, from the inputs, shape and attrs that `build` gives for one."""
    return lambda: (
        Call(inputs, shape, dtype, attrs) for dtype in ALL for inputs, shape, attrs in build(dtype)
    )


def gather(dtype):
    rng = np.random.default_rng(0)
    for source, where, shape, axis in [
        ((5, 3), (7, 1), (7, 3), 0),
        ((5, 3), (5, 4), (5, 4), 1),
        ((1, 3, 2), (4, 6, 1), (4, 6, 2), 1),
        ((5, 3), (0, 1), (0, 3), 0),
    ]:
        yield [drawn(dtype, source), rng.integers(0, source[axis], where)], shape, axis


def scatter(dtype):
    rng = np.random.default_rng(0)
    for shape, where, given, axis in [
        ((5, 3), (40, 1), (40, 3), 0),
        ((5, 3), (5, 4), (5, 4), 1),
        ((2, 9, 2), (1, 1, 2), (2, 6, 2), 1),
        ((4,), (5000,), (5000,), 0),
        ((5, 3), (0, 1), (0, 3), 0),
    ]:
        index = rng.integers(0, shape[axis], where)
        yield [whole(dtype, shape), index, whole(dtype, given, 1)], shape, axis


def reductions(values, empty):
    def build(dtype):
        cases = [((), ()), ((3, 4), ()), ((3, 4, 5), (1,)), ((3, 4, 2), (0, 2)), ((0, 2), (1,))]
        for shape, axes in cases + ([((0, 2), (0,))] if empty else []):
            kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
            yield [values(dtype, shape)], kept, axes

    return for_all(build)


def along(values):
    shapes = [((70,), 0), ((4, 9), 0), ((4, 9), 1), ((0, 3), 0)]
    return for_all(lambda dtype: (([values(dtype, shape)], shape, axis) for shape, axis in shapes))


def matmul(dtype):
    for left, right, shape in [
        ((3, 5), (5, 4), (3, 4)),
        ((2, 1, 3, 5), (4, 5, 1), (2, 4, 3, 1)),
        ((3, 0), (0, 4), (3, 4)),
        ((0, 3), (3, 4), (0, 4)),
    ]:
        yield [whole(dtype, left), whole(dtype, right, 1)], shape, None


def convolutions(order):
    """`order` picks the two operands and the result from input, weight and output."""
    for dtype, (source, kernel, positions, window) in itertools.product(FLOATS, WINDOWS):
        shapes = [source, (8, source[1] // window.groups, *kernel), (source[0], 8, *positions)]
        first, second, result = (shapes[index] for index in order)
        yield Call([whole(dtype, first), whole(dtype, second, 1)], result, dtype, window)


def windows(folding):
    def build(dtype):
        for source, kernel, positions, window in WINDOWS:
            spread, window = (*source[:2], *positions, *kernel), window._replace(groups=1)
            if folding:
                yield [whole(dtype, spread)], source, window
            else:
                yield [drawn(dtype, source)], spread, window

    return for_all(build)


BACKEND_OPS = [op for op in Op if op is not Op.BARRIER]  # which only graphs hold
CALLS = {
    Op.FULL: full,
    Op.IOTA: lambda: (Call([], shape, dtypes.int64) for shape in [(), (0, 2), (3, 4)]),
    Op.RANDOM_BITS: random_bits,
    Op.CAST: lambda: (Call([awkward(a)], awkward(a).shape, b) for a in ALL for b in ALL),
    Op.NEGATIVE: lambda: unary(NUMBERS),
    Op.ABS: lambda: unary(ALL),
    **dict.fromkeys(
        [Op.SQRT, Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.TANH, Op.ERF, Op.ATANH, Op.LOG2, Op.LOG10],
        lambda: unary(FLOATS, ulps=4),
    ),
    **dict.fromkeys([Op.FLOOR, Op.ROUND], lambda: unary(FLOATS)),
    **dict.fromkeys(
        [Op.SIN, Op.COS, Op.TAN, Op.ASIN, Op.ACOS, Op.ATAN, Op.SINH, Op.COSH, Op.ASINH, Op.ACOSH],
        lambda: unary(FLOATS, ulps=4),
    ),
    **dict.fromkeys([Op.POW, Op.ATAN2, Op.HYPOT, Op.COPYSIGN], lambda: binary(FLOATS, ulps=4)),
    Op.NEXTAFTER: lambda: binary([dtypes.float32, dtypes.float64]),
    **dict.fromkeys([Op.ADD, Op.MULTIPLY, Op.MAXIMUM, Op.MINIMUM], lambda: binary(ALL)),
    **dict.fromkeys([Op.SUBTRACT, Op.FLOOR_DIVIDE, Op.REMAINDER], lambda: binary(NUMBERS)),
    Op.DIVIDE: lambda: binary(FLOATS),
    **dict.fromkeys([Op.AND, Op.OR, Op.XOR], lambda: binary([dtypes.bool_, *INTS])),
    **dict.fromkeys([Op.SHIFT_LEFT, Op.SHIFT_RIGHT], lambda: binary(INTS)),
    **dict.fromkeys(
        [Op.EQUAL, Op.NOT_EQUAL, Op.LESS, Op.LESS_EQUAL], lambda: binary(ALL, result=dtypes.bool_)
    ),
    Op.WHERE: for_all(
        lambda t: [([drawn(dtypes.bool_, (6, 1)), drawn(t, (9,)), drawn(t, ())], (6, 9), None)]
    ),
    Op.RESHAPE: for_all(
        lambda t: [([drawn(t, (4, 6)).T], (3, 8), None), ([drawn(t, (1,))], (), None)]
    ),
    Op.BROADCAST: for_all(lambda t: [([drawn(t, (3, 1))], (2, 3, n), None) for n in (0, 4)]),
    Op.PERMUTE: for_all(
        lambda t: [([drawn(t, (2, 3, 4))], (4, 2, 3), (2, 0, 1)), ([drawn(t, ())], (), ())]
    ),
    Op.SLICE: for_all(lambda t: [([drawn(t, big)], part, at) for big, part, at in LATTICES]),
    Op.PLACE: for_all(lambda t: [([drawn(t, part)], big, at) for big, part, at in LATTICES]),
    Op.CONCAT: for_all(lambda t: [([drawn(t, (2, n)) for n in (3, 0, 1)], (2, 4), 1)]),
    Op.UNFOLD: windows(folding=False),
    Op.FOLD: windows(folding=True),
    Op.GATHER: for_all(gather),
    **dict.fromkeys([Op.SCATTER, Op.SCATTER_ADD], for_all(scatter)),
    Op.ARGSORT: lambda: (call._replace(dtype=dtypes.int64) for call in along(drawn)()),
    **dict.fromkeys([Op.CUMULATIVE_SUM, Op.CUMULATIVE_PROD], along(whole)),
    **dict.fromkeys([Op.SUM, Op.PROD], reductions(whole, empty=True)),
    **dict.fromkeys([Op.MAX, Op.MIN], reductions(drawn, empty=False)),
    Op.MATMUL: for_all(matmul),
    Op.CONV: lambda: convolutions((0, 1, 2)),
    Op.CONV_INPUT_GRAD: lambda: convolutions((2, 1, 0)),
    Op.CONV_WEIGHT_GRAD: lambda: convolutions((2, 0, 1)),
}
# Which of 0 and -0 these give depends on the order of the terms, in NumPy too.
ANY_ZERO = {Op.MAXIMUM, Op.MINIMUM, Op.MAX, Op.MIN, Op.SUM, Op.CUMULATIVE_SUM, Op.MATMUL}
ANY_ZERO |= {Op.CONV, Op.CONV_INPUT_GRAD, Op.CONV_WEIGHT_GRAD}


def run(backend, op, call):
    inputs = [backend.from_numpy(x) for x in call.inputs]
    return backend.run(op, inputs, call.shape, call.dtype, call.attrs)


def assert_conforms(backend, op, call):
    expected = run(NumpyBackend(), op, call)
    before = [x.tobytes() for x in call.inputs]
    found = backend.to_numpy(run(backend, op, call))
    where = f"{op} {call.attrs} of {[(x.dtype.name, x.shape) for x in call.inputs]}"
    assert (found.shape, found.dtype) == (call.shape, call.dtype.numpy), where
    assert [x.tobytes() for x in call.inputs] == before, where
    if not call.dtype.is_float:
        np.testing.assert_array_equal(found, expected, where)
        return
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    ulps = min(call.ulps, 1) if call.dtype.is_half else call.ulps
    np.testing.assert_allclose(found, expected, ulps * EPSILON[call.dtype.name], err_msg=where)
    if op not in ANY_ZERO:
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(found[zeros]), np.signbit(expected[zeros]), where)


@pytest.mark.parametrize("op", BACKEND_OPS)
def test_primitive_means_what_it_does_in_numpy(op, backend):
    for call in CALLS[op]():
        assert_conforms(backend, op, call)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_long_sums_are_accurate_along_any_axis(dtype, backend):
    x = np.full((100_000, 2), 0.1, dtype.numpy)
    exact = math.fsum(x[:, 0].astype(np.float64))
    for operand, shape, axes in ((x, (1, 2), (0,)), (x.T, (2, 1), (1,))):
        found = backend.to_numpy(run(backend, Op.SUM, Call([operand], shape, dtype, axes)))
        np.testing.assert_allclose(found.astype(np.float64), exact, 4 * EPSILON[dtype.name])


def test_an_int_matmul_of_several_parts_is_exact(backend):
    a, b = np.random.default_rng(0).integers(-(2**40), 2**40, (2, 200, 200))
    assert_conforms(backend, Op.MATMUL, Call([a, b], (200, 200), dtypes.int64))


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_any_array_goes_there_and_back(dtype, backend):
    x = drawn(dtype, (4, 6))
    packed = np.zeros(3, [("byte", np.uint8), ("value", dtype.numpy)])["value"]
    arrays = [x, x.T, x[::-1, ::-2], x[1, 2, ...], x[:0], np.broadcast_to(x, (2, 4, 6)), packed]
    for array in arrays:
        back = backend.to_numpy(backend.from_numpy(array))
        assert (back.shape, back.dtype) == (array.shape, array.dtype)
        assert back.tobytes() == array.tobytes()
