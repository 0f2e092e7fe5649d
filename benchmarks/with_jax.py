"""The workloads in JAX: the whole step under `jit`, with its buffers donated."""

import functools

import families
import jax
import jax.numpy as jnp
import numpy as np
import workloads
from jax_layers import Scope, gelu, max_pool

# Every loss is read back at once, so handing the step to another thread would only cost time.
jax.config.update("jax_cpu_enable_async_dispatch", False)
# The fastest dropout on a CPU: the default and both "rbg" generators make a transformer slower.
jax.config.update("jax_threefry_partitionable", False)


def mlp(spec, scope, x):
    for index, width in enumerate(spec.hidden):
        x = jax.nn.relu(scope.linear(f"hidden{index}", x, width))
    return scope.linear("head", x, spec.classes)


def convnet(spec, scope, x):
    for index, channels in enumerate(spec.channels[1:]):
        x = gelu(scope.batch_norm(f"norm{index}", scope.conv(f"conv{index}", x, channels, 3)))
    x = gelu(scope.linear("hidden", x.reshape(len(x), -1), spec.hidden, bias=False))
    return scope.linear("head", scope.dropout(x, spec.dropout), spec.classes, bias=False)


def transformer(spec, scope, ids):
    x = scope.table("tokens", (spec.tokens, spec.width))[ids]
    x += scope.table("positions", (spec.length, spec.width))
    for layer in range(spec.layers):
        y = scope.layer_norm(f"{layer}.norm1", x)
        y = scope.attention(f"{layer}.attention", y, spec.heads, spec.dropout)
        x += scope.dropout(y, spec.dropout)
        y = scope.layer_norm(f"{layer}.norm2", x)
        y = scope.dropout(gelu(scope.linear(f"{layer}.in", y, spec.feed_forward)), spec.dropout)
        x += scope.dropout(scope.linear(f"{layer}.out", y, spec.width), spec.dropout)
    return scope.linear("head", scope.layer_norm("norm", x).mean(1), spec.classes)


def resnet(spec, scope, x):
    def normed_conv(name, x, outputs, size, stride):
        y = scope.conv(f"{name}.conv", x, outputs, size, stride, padding=size // 2, bias=False)
        return scope.batch_norm(f"{name}.norm", y)

    x = max_pool(jax.nn.relu(normed_conv("stem", x, spec.stages[0], 7, 2)), 3, 2, padding=1)
    for block, (_, outputs, stride) in enumerate(spec.blocks):
        y = jax.nn.relu(normed_conv(f"{block}.first", x, outputs, 3, stride))
        y = normed_conv(f"{block}.second", y, outputs, 3, 1)
        shortcut = x if stride == 1 else normed_conv(f"{block}.shortcut", x, outputs, 1, stride)
        x = jax.nn.relu(y + shortcut)
    return scope.linear("head", x.mean((1, 2)), spec.classes)


def lstm(spec, scope, x):
    x = x.swapaxes(0, 1)
    for layer in range(spec.layers):
        x = scope.lstm(f"lstm{layer}", x)
    return scope.linear("head", x[-1], spec.classes)


def dense(scope, name, x, widths, activation):
    for index, width in enumerate(widths[1:]):
        x = scope.linear(f"{name}{index}", activation(x) if index else x, width)
    return x


def sine(spec, scope, x):
    return dense(scope, "layer", x, spec.widths, jnp.sin)


def actor_critic(spec, scope, x):
    critic = dense(scope, "critic", x, (*spec.widths[:-1], 1), jnp.tanh)
    return dense(scope, "actor", x, spec.widths, jnp.tanh), critic[:, 0]


def pinn(spec, scope, x):
    return dense(scope, "layer", x, spec.widths, jnp.tanh)[:, 0]


def cross_entropy(logits, y):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], 1).mean()


def batch_loss(spec, model, x, y):
    if isinstance(spec, families.ActorCritic):
        logits, values = model(x)
        return cross_entropy(logits, y) + ((values - y) ** 2).mean()
    if not isinstance(spec, families.Pinn):
        return cross_entropy(model(x), y)
    slopes_at = jax.grad(lambda x: model(x).sum())
    u, slopes, curvature = model(x), slopes_at(x), jax.grad(lambda x: slopes_at(x)[:, 0].sum())(x)
    residual = slopes[:, 1] + u * slopes[:, 0] - spec.viscosity * curvature[:, 0]
    return (residual**2).mean() + ((u - y) ** 2).mean()


def adam(rule, params, grads, slots, count):
    means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, slots[0], grads)
    squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, slots[1], grads)
    rate, correction = rule.lr / (1 - 0.9**count), jax.lax.rsqrt(1 - 0.999**count)
    params = jax.tree.map(
        lambda p, m, v: p - rate * m / (jnp.sqrt(v) * correction + 1e-8), params, means, squares
    )
    return params, [means, squares]


def sgd(rule, params, grads, slots, count):
    if rule.momentum:
        grads = jax.tree.map(lambda v, g: rule.momentum * v + g, slots[0], grads)
        slots = [grads]
    return jax.tree.map(lambda p, g: p - rule.lr * g, params, grads), slots


MODELS = {
    workloads.Mlp: mlp,
    workloads.Convnet: convnet,
    workloads.Transformer: transformer,
    workloads.ResNet: resnet,
    workloads.Lstm: lstm,
    families.SineMlp: sine,
    families.ActorCritic: actor_critic,
    families.Pinn: pinn,
}


def to_tensor(array):
    return jnp.asarray(array.transpose(0, 2, 3, 1) if array.ndim == 4 else array)


def build(name):
    """The forward function, and its first parameters and running statistics."""
    spec = workloads.WORKLOADS[name].model
    forward = functools.partial(MODELS[type(spec)], spec)
    scope = Scope({}, {}, jax.random.key(0), np.random.default_rng(0))
    jax.eval_shape(lambda x: forward(scope, x), to_tensor(workloads.batches(name, 1)[0][0]))
    return forward, scope.params, scope.statistics


def prepare(name):
    """A step from a batch to its loss, what turns an array into its input, and the model's size."""
    spec = workloads.WORKLOADS[name].model
    jax.config.update("jax_enable_x64", isinstance(spec, families.Pinn))
    forward, params, statistics = build(name)
    rule = workloads.WORKLOADS[name].rule
    apply, slot_count = (adam, 2) if isinstance(rule, workloads.Adam) else (sgd, rule.momentum > 0)

    def loss_of(params, statistics, key, x, y):
        scope = Scope(params, statistics, key)
        return batch_loss(spec, functools.partial(forward, scope), x, y), scope.statistics

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state, x, y):
        params, statistics, slots, count = state
        (loss, statistics), grads = jax.value_and_grad(loss_of, has_aux=True)(
            params, statistics, jax.random.key(count), x, y
        )
        params, slots = apply(rule, params, grads, slots, count)
        return (params, statistics, slots, count + 1), loss

    slots = [jax.tree.map(np.zeros_like, params) for _ in range(slot_count)]
    state = jax.tree.map(jnp.array, (params, statistics, slots, np.int32(1)))

    def step(x, y):
        nonlocal state
        state, loss = update(state, x, y)
        return float(loss)

    return step, to_tensor, sum(param.size for param in params.values())
