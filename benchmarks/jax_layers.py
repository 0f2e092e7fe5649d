"""Layers for JAX, which has none, with PyTorch's formulas. Images are channels last."""

import math

import jax
import jax.numpy as jnp
import numpy as np

EPSILON = 1e-5


class Scope:
    """One forward pass: its parameters and running statistics by name, and its random key.

    Given `rng`, it draws each parameter at its first use, so a model is written only once.
    """

    def __init__(self, params, statistics, key, rng=None):
        self.params, self.statistics, self.key, self.rng = params, dict(statistics), key, rng

    def param(self, name, draw):
        if self.rng is not None:
            self.params[name] = draw(self.rng).astype(jnp.result_type(float))
        return jnp.asarray(self.params[name])

    def uniform(self, name, shape, fan_in):
        return self.param(name, lambda rng: rng.uniform(-1, 1, shape) / math.sqrt(fan_in))

    def table(self, name, shape):
        return self.param(name, lambda rng: rng.standard_normal(shape))

    def linear(self, name, x, outputs, bias=True):
        inputs = x.shape[-1]
        y = x @ self.uniform(f"{name}.weight", (inputs, outputs), inputs)
        return y + self.uniform(f"{name}.bias", outputs, inputs) if bias else y

    def conv(self, name, x, outputs, size, stride=1, padding=0, bias=True):
        fan_in = size * size * x.shape[-1]
        weight = self.uniform(f"{name}.weight", (size, size, x.shape[-1], outputs), fan_in)
        y = jax.lax.conv_general_dilated(
            x,
            weight,
            (stride, stride),
            [(padding, padding)] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        return y + self.uniform(f"{name}.bias", outputs, fan_in) if bias else y

    def batch_norm(self, name, x):
        mean, variance = moments(x, (0, 1, 2))
        if self.rng is not None:
            self.statistics[name] = np.zeros(mean.shape, "f4"), np.ones(mean.shape, "f4")
        else:
            count, (old_mean, old_variance) = x.size // mean.size, self.statistics[name]
            unbiased = variance * (count / (count - 1))
            self.statistics[name] = 0.9 * old_mean + 0.1 * mean, 0.9 * old_variance + 0.1 * unbiased
        return self._normalized(name, x, mean, variance)

    def layer_norm(self, name, x):
        return self._normalized(name, x, *moments(x, -1))

    def _normalized(self, name, x, mean, variance):
        gain = self.param(f"{name}.weight", lambda _: np.ones(x.shape[-1]))
        shift = self.param(f"{name}.bias", lambda _: np.zeros(x.shape[-1]))
        return (x - mean) * (jax.lax.rsqrt(variance + EPSILON) * gain) + shift

    def dropout(self, x, rate):
        self.key, key = jax.random.split(self.key)
        return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)

    def attention(self, name, x, heads, dropout):
        """Written out, since `jax.nn.dot_product_attention` has no dropout."""
        batch, length, width = x.shape
        packed = self.linear(f"{name}.in_proj", x, 3 * width)
        queries, keys, values = packed.reshape(batch, length, 3, heads, -1).transpose(2, 0, 3, 1, 4)
        weights = jax.nn.softmax(queries / math.sqrt(width // heads) @ keys.mT)
        mixed = self.dropout(weights, dropout) @ values
        return self.linear(f"{name}.out_proj", mixed.swapaxes(1, 2).reshape(x.shape), width)

    def lstm(self, name, x):
        """[length, batch, width] -> the same shape. The inputs are projected before the loop."""
        width = x.shape[-1]
        weight = self.uniform(f"{name}.hh.weight", (width, 4 * width), width)
        bias = self.uniform(f"{name}.hh.bias", 4 * width, width)

        def advance(state, projected):
            hidden, cell = state
            enter, keep, new, leave = jnp.split(projected + hidden @ weight, 4, axis=-1)
            cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(enter) * jnp.tanh(new)
            hidden = jax.nn.sigmoid(leave) * jnp.tanh(cell)
            return (hidden, cell), hidden

        start = jnp.zeros_like(x[0])
        projected = self.linear(f"{name}.ih", x, 4 * width) + bias
        return jax.lax.scan(advance, (start, start), projected)[1]


def moments(x, axis):
    """The mean and the variance in one pass, as Flax computes them."""
    mean = x.mean(axis, keepdims=True)
    return mean, jnp.maximum((x * x).mean(axis, keepdims=True) - mean * mean, 0)


def gelu(x):
    return jax.nn.gelu(x, approximate=False)


def max_pool(x, size, stride, padding):
    edges = [(0, 0), (padding, padding), (padding, padding), (0, 0)]
    window, strides = (1, size, size, 1), (1, stride, stride, 1)
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, strides, edges)
