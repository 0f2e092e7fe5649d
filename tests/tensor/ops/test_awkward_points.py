"""Values and gradients where a plain formula divides by zero, overflows or must break a tie."""

import math

import numpy as np
import pytest

import singe

INF, NAN = math.inf, math.nan

# The function, its operands, its result, and the gradients of the result's sum.
POINTS = {
    "max-tie": (singe.max, [[5, 5, 1]], 5, [[0.5, 0.5, 0]]),
    "maximum-tie": (singe.maximum, [[2, 1], [2, 3]], [2, 3], [[0.5, 0], [0.5, 1]]),
    "sort-tie": (lambda x: singe.sort(x)[:2], [[3, 1, 3]], [1, 3], [[1, 1, 0]]),
    "topk-tie": (lambda x: singe.topk(x, 1).values, [[1, 3, 3]], [3], [[0, 1, 0]]),
    "repeated-index": (
        lambda table: table[singe.tensor([2, 0, 2, 2])] * singe.tensor([1, 2, 3, 4]),
        [[10, 20, 30]],
        [30, 20, 90, 120],
        [[2, 0, 8]],
    ),
    "pow-zero-base": (singe.pow, [[0, 3], [2, 2]], [0, 9], [[0, 6], [0, 9.88751]]),
    "pow-zero-exponent": (lambda x: x**0, [[0, 3]], [1, 1], [[0, 0]]),
    "norm-zero": (singe.vector_norm, [[0, 0]], 0, [[0, 0]]),
    "norm-3-zero": (lambda x: singe.vector_norm(x, ord=3), [[0, 0]], 0, [[0, 0]]),
    "norm-half-zero": (lambda x: singe.vector_norm(x, ord=0.5), [[0, 4]], 4, [[0, 1]]),
    "norm-huge": (singe.vector_norm, [[3e30, 4e30]], 5e30, [[0.6, 0.8]]),
    "norm-tiny": (singe.vector_norm, [[3e-30, 4e-30]], 5e-30, [[0.6, 0.8]]),
    "std-constant": (singe.std, [[7, 7]], 0, [[0, 0]]),
    "var-offset": (singe.var, [[1e7, 1e7 + 2]], 1, [[-1, 1]]),
    "prod-one-zero": (singe.prod, [[2, 0, 3]], 0, [[0, 6, 0]]),
    "prod-two-zeros": (singe.prod, [[0, 0, 3]], 0, [[0, 0, 0]]),
    "cumulative_prod-zero": (singe.cumulative_prod, [[2, 0, 3]], [2, 0, 0], [[1, 8, 0]]),
    "hypot-origin": (singe.hypot, [0, 0], 0, [0, 0]),
    "atan2-origin": (singe.atan2, [0, 0], 0, [0, 0]),
    "abs-zero": (singe.abs, [[0, -1]], [0, 1], [[0, -1]]),
    "sigmoid-far": (singe.sigmoid, [[-200, 200, -INF]], [0, 1, 0], [[0, 0, 0]]),
    "sigmoid-small": (singe.sigmoid, [-50], math.exp(-50), [math.exp(-50)]),
    "logsumexp-large": (singe.logsumexp, [[3e8, 3e8]], 3e8, [[0.5, 0.5]]),
    "logsumexp-masked": (singe.logsumexp, [[-INF, 1]], 1, [[0, 1]]),
    "logsumexp-all-masked": (singe.logsumexp, [[-INF, -INF]], -INF, [[0, 0]]),
    "logaddexp": (singe.logaddexp, [[1e3, 0], [0, 0]], [1e3, math.log(2)], [[1, 0.5], [0, 0.5]]),
    "tril-masks": (singe.tril, [[[1, NAN], [2, 3]]], [[1, 0], [2, 3]], [[[1, 0], [1, 1]]]),
    "pad-infinite": (lambda x: singe.pad(x, (1, 0), constant_values=-INF), [[2]], [-INF, 2], [[1]]),
    "round-ties": (singe.round, [[0.5, 1.5, -2.5]], [0, 2, -2], [[0, 0, 0]]),
}


@pytest.mark.parametrize("name", POINTS)
def test_value_and_gradients(name, mode):
    function, operands, value, gradients = POINTS[name]

    def evaluate(*inputs):
        inputs = [x.require_grad() for x in inputs]
        y = function(*inputs)
        grads = y.sum().backward()
        return [y, *(grads[x] for x in inputs)]

    results = mode.run(evaluate, *(singe.tensor(values, singe.float32) for values in operands))
    for result, expected in zip(results, [value, *gradients], strict=True):
        np.testing.assert_allclose(result.numpy(), np.float32(expected), rtol=1e-6, strict=True)


def test_second_derivatives_of_a_product_hold_at_zeros(mode):
    def hessian(x):
        x = x.require_grad()
        slopes = singe.grad(x.prod(), x, create_graph=True)
        return singe.stack([singe.grad(slope, x) for slope in slopes])

    assert mode.run(hessian, singe.tensor([0.0, 0.0, 3.0])).tolist() == [
        [0, 3, 0],
        [3, 0, 0],
        [0, 0, 0],
    ]
