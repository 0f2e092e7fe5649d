"""Random products that are large enough for every kind of blocking, packing and prefetching.

Their operands are small whole numbers, so sums are exact in any order.
"""

import numpy as np

import singe
from singe import nn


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


def heads_side_by_side(size):
    batch, heads, length, width = size(1, 5), size(2, 5), size(2, 40), size(2, 40)

    def function(weights, values, out):
        merged = (weights @ values).swapaxes(1, 2).reshape(batch, length, heads * width)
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


def flattened_image(size):
    batch, channels, side = size(20, 40), size(5, 20), size(14, 18)

    def function(x, filters, weight):
        return nn.conv2d(x, filters).reshape(batch, -1) @ weight.T

    shapes = (batch, 1, side, side), (channels, 1, 1, 1), (size(2, 30), channels * side * side)
    return with_gradients(function), shapes


def with_gradients(function):
    def all_of_them(*inputs):
        inputs = [x.require_grad() for x in inputs]
        y = function(*inputs)
        grads = y.backward(y.detach() % 3 - 1)
        return [y, *(grads[x] for x in inputs)]

    return all_of_them


KINDS = [
    *[matmul, one_weight_many_times, heads_side_by_side],
    *[convolution, few_positions, flattened_image, matmul],
]


def check(seed):
    rng = np.random.default_rng(seed)
    function, shapes = KINDS[seed % len(KINDS)](lambda low, high: int(rng.integers(low, high + 1)))
    arrays = [rng.integers(-2, 3, shape) for shape in shapes]
    dtype = singe.float64 if seed % 5 == 0 else singe.float32
    results, expected = (
        singe.jit(function)(*(singe.tensor(array, dtype, device) for array in arrays))
        for device in ("cpu", "numpy")
    )
    for result, reference in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result.numpy(), reference.numpy(), strict=True)
