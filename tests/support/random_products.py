"""Random products that are large enough for every kind of blocking, packing and prefetching.

Their operands are small whole numbers, so sums are exact in any order, and a half type rounds the
same number on every device. Some seeds add a few infinities and NaNs, and some make axes free.
Some round to bfloat16, from operands that are whole only once they are rounded.
"""

import contextlib

import numpy as np

import singe
from singe import nn
from singe.core.errors import ShapeError
from singe.core.ops import Rounding
from singe.graph import tracing
from singe.tensor import autocast


def matmul(size):
    m, k, n = size(1, 330), size(1, 900), size(1, 330)
    flip_left, flip_right = size(0, 1), size(0, 1)

    def function(a, b, residual):
        return [nn.relu((a.T if flip_left else a) @ (b.T if flip_right else b) + residual)]

    return function, [(k, m) if flip_left else (m, k), (n, k) if flip_right else (k, n), (m, n)]


def one_weight_many_times(size):
    rows, k, n, flip = size(13, 40), size(2, 400), size(65, 200), size(0, 1)

    def function(xs, weight):
        return [x @ (weight.T if flip else weight) for x in xs]

    return function, [(4, rows, k), (n, k) if flip else (k, n)]


def few_columns(size):
    m, k, n, flip = size(2, 70), size(10, 200), size(2, 5), size(0, 1)
    return with_gradients(lambda x, w: x @ (w.T if flip else w)), [
        (m, k),
        (n, k) if flip else (k, n),
    ]


def vectors_in_a_loop(size):
    k, n, side = size(1, 600), size(1, 140), size(0, 2)

    def function(xs, weight):
        def step(_, x):
            return None, weight @ x if side == 2 else x @ (weight.T if side else weight)

        return [singe.scan(step, None, xs)[1]]

    return function, [(5, k), (n, k) if side else (k, n)]


def heads_side_by_side(size):
    batch, heads, length, width = size(1, 5), size(2, 5), size(2, 40), size(2, 40)

    def function(weights, values, out):
        merged = (weights @ values).swapaxes(1, 2).reshape(len(values), values.shape[2], -1)
        return merged @ out

    shapes = (batch, heads, length, length), (batch, heads, length, width)
    return with_gradients(function), [*shapes, (heads * width, size(2, 90))]


def convolution(size, most_side=14, least_filters=1):
    kernel, stride, dilation = (size(1, 3), size(2, 3)), size(1, 2), size(1, 2)
    padding, channels = (size(0, 2), size(0, 2)), size(1, 70)
    sides = [
        max(1, dilation * (taps - 1) + size(1, most_side) - 2 * pad)
        for taps, pad in zip(kernel, padding, strict=True)
    ]

    def function(x, weight):
        return nn.conv2d(x, weight, None, stride, padding, dilation)

    shapes = [(size(1, 4), channels, *sides), (size(least_filters, 90), channels, *kernel)]
    return with_gradients(function), shapes


def few_positions(size):
    return convolution(size, most_side=3, least_filters=40)


def transposed_convolution(size, most_side=9, least_channels=1):
    kernel, stride, dilation = (size(1, 4), size(2, 4)), size(1, 3), size(1, 2)
    sides, extra = (size(1, most_side), size(1, most_side)), size(0, max(stride, dilation) - 1)
    padding = [
        min(size(0, 2), ((side - 1) * stride + dilation * (taps - 1)) // 2)
        for side, taps in zip(sides, kernel, strict=True)
    ]

    def function(x, weight):
        return nn.conv_transpose2d(x, weight, None, stride, padding, extra, 1, dilation)

    channels = size(least_channels, 150)
    shapes = [(size(1, 4), channels, *sides), (channels, size(1, 90), *kernel)]
    return with_gradients(function), shapes


def transposed_from_few_positions(size):
    return transposed_convolution(size, most_side=3, least_channels=40)


def three_by_three(size, transposed=False):
    """Large enough for Winograd's kernels. The layers around it make everything channels last."""
    channels, filters, padding = size(16, 50), size(16, 70), size(0, 1)

    def function(x, weight):
        x = nn.conv2d(x, singe.ones((channels, 1, 1, 1), dtype=x.dtype, device=x.device))
        if transposed:
            y = nn.conv_transpose2d(x, weight.swapaxes(0, 1), padding=padding)
        else:
            y = nn.conv2d(x, weight, padding=padding)
        mixing = singe.arange(3 * filters, device=x.device).reshape(3, filters, 1, 1) % 3 - 1
        return nn.conv2d(nn.relu(y), mixing.astype(x.dtype))

    shapes = [(size(1, 5), 1, size(6, 24), size(8, 24)), (filters, channels, 3, 3)]
    return with_gradients(function), shapes


def transposed_three_by_three(size):
    return three_by_three(size, transposed=True)


def flattened_image(size):
    batch, channels, side = size(20, 40), size(5, 20), size(14, 18)

    def function(x, filters, weight):
        return nn.conv2d(x, filters).reshape(len(x), -1) @ weight.T

    shapes = (batch, 1, side, side), (channels, 1, 1, 1), (size(2, 30), channels * side * side)
    return with_gradients(function), shapes


def with_gradients(function):
    def all_of_them(*inputs):
        inputs = [x.require_grad() for x in inputs]
        y = function(*inputs)
        grads = y.backward(
            (singe.arange(y.size, device=y.device) % 7 - 3).reshape(y.shape).astype(y.dtype)
        )
        return [y, *(grads[x] for x in inputs)]

    return all_of_them


KINDS = [
    *[matmul, one_weight_many_times, heads_side_by_side],
    *[convolution, few_positions, flattened_image, matmul],
    *[transposed_convolution, transposed_from_few_positions, few_columns, vectors_in_a_loop],
    *[three_by_three, transposed_three_by_three],
]
DTYPES = [singe.float64, singe.float32, singe.float16, singe.float32, singe.bfloat16]


def check(seed, rounds=False):
    rounds |= seed % 10 == 3
    with autocast.using(Rounding.ALWAYS if rounds else None):
        check_in(singe.float32 if rounds else DTYPES[seed % len(DTYPES)], seed)


def check_in(dtype, seed):
    rng = np.random.default_rng(seed)
    function, shapes = KINDS[seed % len(KINDS)](lambda low, high: int(rng.integers(low, high + 1)))
    is_special = seed % 4 >= 2
    if seed % 3:
        compare([function, singe.jit(function)], shapes, dtype, is_special, rng)
        return
    # Axes of one size share a name, since most of them are paired.
    sizes = sorted({n for shape in shapes for n in shape if n > 4})
    free = [n for n in sizes if rng.random() < 0.6]
    axes = {f"args.{k}": [f"n{n}" if n in free else None for n in x] for k, x in enumerate(shapes)}
    compiled = singe.jit(lambda *args: function(*args), free_axes=axes)
    compare([function, compiled], shapes, dtype, is_special, rng)
    for most in (2, 9, 70):
        other = {n: int(rng.integers(1, most)) for n in free}
        resized = [[other.get(n, n) for n in shape] for shape in shapes]
        with contextlib.suppress(Unfitting):
            compare([function, compiled], resized, dtype, is_special, rng)


class Unfitting(Exception):
    """The function itself refuses these shapes."""


def compare(functions, shapes, dtype, is_special, rng):
    # One operand of a half type is large enough for the sums to be rounded.
    mosts = [2, 60 if dtype.is_half else 2, 2]
    arrays = [rng.integers(-n, n + 1, shape) for n, shape in zip(mosts, shapes, strict=False)]
    if tracing.thread.autocast:
        arrays = [array * (1 + 2**-10) for array in arrays]
    if is_special:
        arrays = [array.astype(np.float64) for array in arrays]
        for array in arrays:
            array.flat[rng.integers(array.size, size=2)] = rng.choice([np.inf, -np.inf, np.nan], 2)
    try:
        expected = functions[0](*(singe.tensor(array, dtype, "numpy") for array in arrays))
    except ShapeError as error:
        raise Unfitting from error
    for run in functions:
        results = run(*(singe.tensor(array, dtype, "cpu") for array in arrays))
        for result, reference in zip(results, expected, strict=True):
            assert result.dtype is reference.dtype
            found, wanted = (x.numpy().astype(np.float64) for x in (result, reference))
            np.testing.assert_array_equal(found, wanted, strict=True)
