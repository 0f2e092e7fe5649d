"""The workloads with loops and maps in JAX, each as one function under `jit`.

Unrolling the scans, or raising XLA's threshold for small loops, makes none of them faster.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import with_jax
import workloads
from transform_workloads import Ode, PerExample, Sac, Simulation


def mlp(layers, x, activation):
    for weight, bias in layers[:-1]:
        x = activation(x @ weight + bias)
    weight, bias = layers[-1]
    return x @ weight + bias


def transposed(layers):
    """Between PyTorch's layout of a linear layer and JAX's."""
    return [[weight.T, bias] for weight, bias in layers]


def ode(spec):
    def loss(layers, start, targets):
        def field(y):
            return mlp(layers, y, jnp.tanh)

        def rk4(y, _):
            k1 = field(y)
            k2 = field(y + spec.dt / 2 * k1)
            k3 = field(y + spec.dt / 2 * k2)
            k4 = field(y + spec.dt * k3)
            y = y + spec.dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            return y, y

        _, path = jax.lax.scan(rk4, start, length=spec.steps)
        return ((path - targets) ** 2).mean()

    def gradient(*arguments):
        return jax.tree.leaves(transposed(jax.grad(loss)(*arguments)))

    layers, *states = spec.arrays()
    return gradient, (transposed(layers), *states)


def simulation(spec):
    def bounce(angle, speed):
        return -angle, -spec.restitution * speed

    def advance(state, _):
        angle, speed = state
        speed = speed - spec.dt * (spec.gravity * jnp.sin(angle) + spec.damping * speed)
        angle = angle + spec.dt * speed
        angle, speed = jax.lax.cond(angle < 0, bounce, lambda *state: state, angle, speed)
        return (angle, speed), angle

    def swing(angle, speed):
        return [jax.lax.scan(advance, (angle, speed), length=spec.steps)[1]]

    return jax.vmap(swing), spec.arrays()


def sample(actor, seen, noise):
    mean, log_std = jnp.split(mlp(actor, seen, jax.nn.relu), 2, axis=1)
    log_std = log_std.clip(-5, 2)
    actions = jnp.tanh(mean + jnp.exp(log_std) * noise)
    gaussian = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
    return actions, (gaussian - jnp.log(1 - actions**2 + 1e-6)).sum(1)


def values(critics, seen, actions):
    x = jnp.concatenate([seen, actions], axis=1)
    return jax.vmap(lambda critic: mlp(critic, x, jax.nn.relu)[:, 0])(critics)


def sac(spec):
    rule = workloads.Adam(spec.lr)

    def train(state, buffer, rows, noise):
        def update(state, inputs):
            (actor, critics, log_alpha), slots, targets, count = state
            rows, noise = inputs
            seen, actions, rewards, following = (column[rows] for column in buffer)
            alpha = jnp.exp(log_alpha)

            def critic_loss_of(critics):
                chosen, log_density = sample(actor, following, noise[0])
                future = values(targets, following, chosen).min(0) - alpha * log_density
                errors = values(critics, seen, actions) - (rewards + spec.discount * future)
                return (errors**2).mean()

            critic_loss, grads = jax.value_and_grad(critic_loss_of)(critics)
            critics, for_critics = with_jax.adam(rule, critics, grads, slots[1], count)

            def actor_loss_of(actor):
                chosen, log_density = sample(actor, seen, noise[1])
                loss = (alpha * log_density - values(critics, seen, chosen).min(0)).mean()
                return loss, log_density

            (actor_loss, log_density), grads = jax.value_and_grad(actor_loss_of, has_aux=True)(
                actor
            )
            actor, for_actor = with_jax.adam(rule, actor, grads, slots[0], count)

            grad = spec.action - log_density.mean()
            log_alpha, for_alpha = with_jax.adam(rule, log_alpha, grad, slots[2], count)
            targets = jax.tree.map(lambda t, c: t + spec.tau * (c - t), targets, critics)
            slots = [for_actor, for_critics, for_alpha]
            state = (actor, critics, log_alpha), slots, targets, count + 1
            return state, (critic_loss, actor_loss)

        state, losses = jax.lax.scan(update, state, (rows, noise))
        return losses, state

    actor, critics, *inputs = spec.arrays()
    critics = jax.tree.map(lambda *members: np.stack(members), *map(transposed, critics))
    models = transposed(actor), critics, np.float32(0)
    slots = [[jax.tree.map(np.zeros_like, model)] * 2 for model in models]
    return train, ((models, slots, critics, np.int32(1)), *inputs)


def convolve(x, weight):
    """A product of patches: under `vmap`, the gradient of XLA's own convolution is slower."""
    side = len(x) - 2
    patches = jnp.concatenate(
        [x[i : i + side, j : j + side] for i in range(3) for j in range(3)], 2
    )
    return patches @ weight.transpose(2, 3, 1, 0).reshape(-1, len(weight))


def max_pool(x):
    """By reshaping, whose gradient is faster than that of `reduce_window`."""
    side = len(x) // 2
    return x[: 2 * side, : 2 * side].reshape(side, 2, side, 2, -1).max((1, 3))


def per_example(spec):
    def loss(layers, x, label):
        for weight, bias in layers[:-1]:
            x = max_pool(jax.nn.relu(convolve(x, weight) + bias))
        weight, bias = layers[-1]
        return -jax.nn.log_softmax(weight @ x.transpose(2, 0, 1).ravel() + bias)[label]

    def gradient(*arguments):
        return jax.tree.leaves(jax.grad(loss)(*arguments))

    layers, images, labels = spec.arrays()
    return jax.vmap(gradient, in_axes=(None, 0, 0)), (layers, images.transpose(0, 2, 3, 1), labels)


BUILDERS = {Ode: ode, Simulation: simulation, Sac: sac, PerExample: per_example}


def prepare(spec):
    function, arguments = BUILDERS[type(spec)](spec)
    function, arguments = jax.jit(function), jax.tree.map(jnp.asarray, arguments)
    return lambda: jax.block_until_ready(function(*arguments))
