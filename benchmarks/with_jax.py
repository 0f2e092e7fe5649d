"""The workloads in JAX: the whole step under `jit`, buffers donated, channels last."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import workloads


def uniform(rng, shape, fan_in):
    return jnp.asarray(rng.uniform(-1, 1, shape) / math.sqrt(fan_in), jnp.float32)


def mlp(rng):
    pairs = itertools.pairwise(workloads.MLP_WIDTHS)
    params = [(uniform(rng, (m, n), m), uniform(rng, n, m)) for m, n in pairs]

    def forward(params, statistics, x, key):
        for weight, bias in params[:-1]:
            x = jax.nn.relu(x @ weight + bias)
        return x @ params[-1][0] + params[-1][1], statistics

    return forward, params, ()


def convnet(rng):
    features, hidden = workloads.CONV_FEATURES, workloads.CONV_HIDDEN
    blocks = [
        (uniform(rng, (3, 3, m, n), 9 * m), uniform(rng, n, 9 * m), jnp.ones(n), jnp.zeros(n))
        for m, n in itertools.pairwise(workloads.CONV_CHANNELS)
    ]
    head = (
        uniform(rng, (features, hidden), features),
        uniform(rng, (hidden, workloads.CLASSES), hidden),
    )

    def forward(params, statistics, x, key):
        blocks, (first, second) = params
        x, updated = x.transpose(0, 2, 3, 1), []
        for (weight, bias, gain, shift), old in zip(blocks, statistics, strict=True):
            layout = ("NHWC", "HWIO", "NHWC")
            x = (
                jax.lax.conv_general_dilated(x, weight, (1, 1), "VALID", dimension_numbers=layout)
                + bias
            )
            mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
            updated.append((0.9 * old[0] + 0.1 * mean, 0.9 * old[1] + 0.1 * variance))
            x = (x - mean) * jax.lax.rsqrt(variance + 1e-5) * gain + shift
            x = jax.nn.gelu(x, approximate=False)
        x = jax.nn.gelu(x.reshape(len(x), -1) @ first, approximate=False)
        keep = 1 - workloads.DROPOUT
        return jnp.where(jax.random.bernoulli(key, keep, x.shape), x / keep, 0) @ second, updated

    return (
        forward,
        (blocks, head),
        [(jnp.zeros(n), jnp.ones(n)) for n in workloads.CONV_CHANNELS[1:]],
    )


def prepare(workload):
    forward, params, statistics = {"mlp-small": mlp, "convnet": convnet}[workload](
        np.random.default_rng(0)
    )

    def loss_of(params, statistics, x, y, key):
        logits, statistics = forward(params, statistics, x, key)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], 1).mean(), statistics

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state, x, y):
        params, statistics, means, squares, count = state
        key, count = jax.random.fold_in(jax.random.key(0), count), count + 1
        (loss, statistics), grads = jax.value_and_grad(loss_of, has_aux=True)(
            params, statistics, x, y, key
        )
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, grads)
        squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, grads)
        rate, correction = workloads.RATE / (1 - 0.9**count), 1 / jnp.sqrt(1 - 0.999**count)
        params = jax.tree.map(
            lambda p, m, v: p - rate * m / (jnp.sqrt(v) * correction + 1e-8), params, means, squares
        )
        return (params, statistics, means, squares, count), loss

    means, squares = (jax.tree.map(jnp.zeros_like, params) for _ in range(2))
    state = params, statistics, means, squares, jnp.zeros((), jnp.int32)

    def step(x, y):
        nonlocal state
        state, loss = update(state, x, y)
        return float(loss)

    return step, jnp.asarray, sum(leaf.size for leaf in jax.tree.leaves(params))
