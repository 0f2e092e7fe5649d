"""Checking gradient rules against finite differences."""

import numpy as np

import singe


def assert_gradients(function, arrays, rng, wrap=lambda function: function):
    """Compare the gradients for a random upstream gradient with central differences, in float64."""
    inputs = [singe.tensor(a, singe.float64 if a.dtype.kind == "f" else None) for a in arrays]
    floats = [number for number, a in enumerate(arrays) if a.dtype.kind == "f"]
    weights = rng.standard_normal(function(*inputs).shape)

    def gradients(inputs, upstream):
        inputs = [x.require_grad() if n in floats else x for n, x in enumerate(inputs)]
        grads = function(*inputs).backward(upstream)
        return [grads.get(inputs[n], singe.zeros_like(inputs[n])) for n in floats]

    def weighted(number, values):
        moved = [
            singe.tensor(values, singe.float64) if n == number else x for n, x in enumerate(inputs)
        ]
        return np.sum(function(*moved).numpy() * weights)

    found = wrap(gradients)(inputs, singe.tensor(weights, singe.float64))
    for number, grad in zip(floats, found, strict=True):
        values, step = inputs[number].numpy(), 1e-6
        expected = np.zeros_like(values)
        for position in np.ndindex(values.shape):
            nudge = np.zeros_like(values)
            nudge[position] = step
            rise = weighted(number, values + nudge) - weighted(number, values - nudge)
            expected[position] = rise / (2 * step)
        np.testing.assert_allclose(grad.numpy(), expected, rtol=1e-5, atol=1e-7, strict=True)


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
