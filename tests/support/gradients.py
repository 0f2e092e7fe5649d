"""Checking gradient rules against finite differences."""

import numpy as np

import singe


def assert_gradients(function, arrays, rng, wrap=lambda function: function):
    """Compare the gradients for a random upstream gradient with central differences, in float64."""
    assert_gradients_are(function, arrays, *finite_differences(function, arrays, rng), wrap)


def finite_differences(function, arrays, rng):
    """A random upstream gradient, and the gradient that it should give each float array."""
    inputs = _in_float64(arrays)
    weights = rng.standard_normal(function(*inputs).shape)

    def weighted(number, values):
        moved = [
            singe.tensor(values, singe.float64) if n == number else x for n, x in enumerate(inputs)
        ]
        return np.sum(function(*moved).numpy() * weights)

    def slopes(number, step=1e-6):
        values = inputs[number].numpy()
        result = np.zeros_like(values)
        for position in np.ndindex(values.shape):
            nudge = np.zeros_like(values)
            nudge[position] = step
            rise = weighted(number, values + nudge) - weighted(number, values - nudge)
            result[position] = rise / (2 * step)
        return result

    return weights, [slopes(number) for number, x in enumerate(inputs) if x.dtype.is_float]


def assert_gradients_are(function, arrays, weights, expected, wrap):
    def gradients(inputs, upstream):
        inputs = [x.require_grad() if x.dtype.is_float else x for x in inputs]
        grads = function(*inputs).backward(upstream)
        return [grads.get(x, singe.zeros_like(x)) for x in inputs if x.dtype.is_float]

    found = wrap(gradients)(_in_float64(arrays), singe.tensor(weights, singe.float64))
    for grad, slopes in zip(found, expected, strict=True):
        np.testing.assert_allclose(grad.numpy(), slopes, rtol=1e-5, atol=1e-7, strict=True)


def _in_float64(arrays):
    return [singe.tensor(a, singe.float64 if a.dtype.kind == "f" else None) for a in arrays]


def derivative_of(function, rng):
    """A function whose values are the gradients of `function`, so that they can be checked too."""
    seed = rng.integers(2**32)

    def derivative(*inputs):
        inputs = [x.require_grad() if x.dtype is singe.float64 else x for x in inputs]
        y = function(*inputs)
        weights = singe.tensor(np.random.default_rng(seed).standard_normal(y.shape), y.dtype)
        grads = ((y * weights + y * y).sum()).backward(create_graph=True)
        # Adding x keeps the result tracked where the gradient is a constant.
        return singe.concat([grads[x] + x for x in inputs if x in grads], axis=None)

    return derivative
