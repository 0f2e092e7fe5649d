"""Random calls of the `cpu` device's single kernels, checked against the `numpy` device.

As a script it puts every buffer against a page that cannot be touched, first at its end and then
at its start, so that a stray read or write kills the process: python single_kernels.py FIRST LAST
"""

import math
import sys

import numpy as np

from singe.backends import cpu
from singe.backends.numpy import NumpyBackend
from singe.compiler import single_ops
from singe.compiler.cpu.runtime import block_pool, buffers
from singe.core import dtypes
from singe.core.ops import Op, Window
from singe.tensor.ops.convolution import output_sizes

F32, F64, BOOL = dtypes.float32, dtypes.float64, dtypes.bool_
SPECIAL = [0.0, -0.0, 1e-40, -1e-44, 3e38, -3e38, np.inf, -np.inf, np.nan]
SIZES = [1, 2, 3, 4, 5, 7, 8, 15, 16, 17, 33, 70, 131, 300, 1031]
allocate = np.empty


def random_shape(rng, most=300_000):
    while True:
        shape = tuple(int(size) for size in rng.choice(SIZES, rng.integers(1, 5)))
        if most // 300 <= math.prod(shape) <= most:
            return shape


def scattered(rng, values):
    """The same values, with axes that may be permuted, reversed or spaced out in memory."""
    rank = values.ndim
    order = rng.permutation(rank) if rng.random() < 0.5 else np.arange(rank)
    steps = rng.choice([1, -1, 2], rank, p=[0.8, 0.1, 0.1])
    sizes = [
        (values.shape[axis] - 1) * abs(step) + 1 for axis, step in zip(order, steps, strict=True)
    ]
    whole = allocate(tuple(map(int, sizes)), values.dtype)
    view = whole[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))
    view[...] = values
    return view


def floats(rng, shape, dtype=F32, special=0.05):
    values = np.array(rng.standard_normal(shape) * 3)
    values = np.where(rng.random(shape) < special, rng.choice(SPECIAL, shape), values)
    with np.errstate(over="ignore"):
        return scattered(rng, values.astype(dtype.numpy))


def whole_numbers(rng, shape, dtype=F32):
    """Their sums are the same in any order, so a result must be exactly right."""
    return scattered(rng, rng.integers(-3, 4, shape).astype(dtype.numpy))


def broadcastable(rng, shape):
    return tuple(1 if rng.random() < 0.3 else size for size in shape)[rng.integers(2) :]


def elementwise(rng):
    shape = random_shape(rng)
    op = Op(rng.choice([Op.SUBTRACT, Op.DIVIDE, Op.MULTIPLY, Op.LESS, Op.WHERE, Op.SQRT, Op.CAST]))
    x = floats(rng, shape)
    if op in (Op.SQRT, Op.CAST):
        return op, [x], shape, F32 if op is Op.SQRT else dtypes.int8, None
    operands = [x, floats(rng, broadcastable(rng, shape))][:: rng.choice([1, -1])]
    if op is Op.WHERE:
        operands.insert(0, scattered(rng, np.array(rng.random(broadcastable(rng, shape)) < 0.5)))
    return op, operands, shape, BOOL if op is Op.LESS else F32, None


def reduction(rng):
    op, shape = Op(rng.choice([Op.SUM, Op.MAX, Op.MIN])), random_shape(rng)
    axes = tuple(axis for axis in range(len(shape)) if rng.random() < 0.5) or (0,)
    x = whole_numbers(rng, shape) if op is Op.SUM else floats(rng, shape, special=1e-3)
    if rng.random() < 0.2:
        x = np.broadcast_to(x[..., :1], shape)
    return op, [x], tuple(1 if n in axes else size for n, size in enumerate(shape)), F32, axes


def random_bits(rng):
    seed, draw = (scattered(rng, np.array(n)) for n in rng.integers(-(2**63), 2**63, 2))
    return Op.RANDOM_BITS, [seed, draw], random_shape(rng), dtypes.int32, None


def matmul(rng):
    while True:
        m, k, n = map(int, rng.choice([*SIZES, 400, 2500], 3))
        batch = tuple(map(int, rng.integers(1, 4, rng.integers(3))))
        if math.prod((*batch, m, k, n)) < 5e7 and min(m, n) > 1 and m * n >= 16:
            break
    dtype = F64 if rng.random() < 0.25 else F32
    shapes = [batch, broadcastable(rng, batch)][:: rng.choice([1, -1])]
    operands = [whole_numbers(rng, (*shapes[0], m, k), dtype)]
    operands.append(whole_numbers(rng, (*shapes[1], k, n), dtype))
    return Op.MATMUL, operands, (*batch, m, n), dtype, None


def sliding(rng):
    """An input's sizes, a kernel, its positions, and how it slides."""
    while True:
        rank = rng.integers(1, 4)
        sizes, kernel, stride, dilation, before, after = (
            tuple(map(int, rng.integers(low, high, rank)))
            for low, high in ((1, (200, 30, 9)[rank - 1]), (1, 5), (1, 4), (1, 4), (0, 4), (0, 4))
        )
        padding = tuple(zip(before, after, strict=True)) if rng.random() < 0.6 else ((0, 0),) * rank
        window = Window(stride, padding, dilation)
        if min(positions := output_sizes(sizes, kernel, window)) > 0:
            return sizes, kernel, positions, window


def convolution(rng):
    sizes, kernel, positions, window = sliding(rng)
    batch, groups, channels, filters = (int(rng.integers(1, high)) for high in (9, 3, 20, 35))
    x, y = (batch, groups * channels, *sizes), (batch, groups * filters, *positions)
    weight = (groups * filters, channels, *kernel)
    op, *operands, shape = [
        (Op.CONV, x, weight, y),
        (Op.CONV_INPUT_GRAD, y, weight, x),
        (Op.CONV_WEIGHT_GRAD, y, x, weight),
    ][rng.integers(3)]
    return op, [whole_numbers(rng, s) for s in operands], shape, F32, window._replace(groups=groups)


def pooling(rng):
    sizes, kernel, positions, window = sliding(rng)
    x, spread = (3, 5, *sizes), (3, 5, *positions, *kernel)
    if rng.random() < 0.5:
        return Op.UNFOLD, [floats(rng, x)], spread, F32, window
    return Op.FOLD, [whole_numbers(rng, spread)], x, F32, window


KINDS = [elementwise, reduction, random_bits, matmul, convolution, pooling]


def check(kind, seed, target=None):
    op, inputs, shape, dtype, attrs = kind(np.random.default_rng(seed))
    before = [x.tobytes() for x in inputs]
    found = single_ops.run(target, NumpyBackend(), op, inputs, shape, dtype, attrs)
    expected = NumpyBackend().run(op, inputs, shape, dtype, attrs)
    where = f"seed {seed}: {op} {attrs} of {[(x.shape, x.strides) for x in inputs]}"
    np.testing.assert_array_equal(found, expected, where, strict=True)
    assert [x.tobytes() for x in inputs] == before, where
    if op in cpu.EXACT and dtype.is_float:
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(found[zeros]), np.signbit(expected[zeros]), where)


def fence_everything(at_start):
    import fenced

    def fenced_array(shape, dtype):
        size = math.prod(shape) * dtype.itemsize
        memory = fenced.allocate((fenced.pages(size) if at_start else size,), np.dtype("u1"))
        memory.fill(0xFF)  # NaN, wherever a kernel forgets to write
        return memory[:size].view(dtype).reshape(shape)

    def take(shape, dtype, strides=None):
        return np.ndarray(shape, dtype, fenced_array(shape, dtype), 0, strides)

    global allocate
    allocate = fenced_array
    block_pool.results.take, buffers.allocate = take, fenced.allocate


if __name__ == "__main__":
    for at_start in (False, True):
        fence_everything(at_start)
        for seed in range(*map(int, sys.argv[1:])):
            for kind in KINDS:
                check(kind, seed)
