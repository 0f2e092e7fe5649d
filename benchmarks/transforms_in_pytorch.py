"""The workloads with loops and maps in PyTorch: Python loops, whose bodies may be compiled."""

import math

import torch
from torch.nn import functional
from transform_workloads import Ode, PerExample, Sac, Simulation


def parameters(layers):
    return [torch.tensor(array, requires_grad=True) for layer in layers for array in layer]


def mlp(params, x, activation, linear=functional.linear):
    for weight, bias in zip(params[:-2:2], params[1:-2:2], strict=True):
        x = activation(linear(x, weight, bias))
    return linear(x, *params[-2:])


def ode(spec, compile):
    @compile
    def rk4(params, y):
        k1 = mlp(params, y, torch.tanh)
        k2 = mlp(params, y.add(k1, alpha=spec.dt / 2), torch.tanh)
        k3 = mlp(params, y.add(k2, alpha=spec.dt / 2), torch.tanh)
        k4 = mlp(params, y.add(k3, alpha=spec.dt), torch.tanh)
        return y.add((k1 + k4).add(k2 + k3, alpha=2), alpha=spec.dt / 6)

    def gradient(params, y, targets):
        path = [y := rk4(params, y) for _ in range(spec.steps)]
        return torch.autograd.grad(functional.mse_loss(torch.stack(path), targets), params)

    layers, *states = spec.arrays()
    return gradient, (parameters(layers), *map(torch.from_numpy, states))


def simulation(spec, compile):
    @compile
    def advance(angle, speed):
        speed = speed - spec.dt * (spec.gravity * angle.sin() + spec.damping * speed)
        angle = angle + spec.dt * speed
        return angle.abs(), torch.where(angle < 0, -spec.restitution * speed, speed)

    @torch.inference_mode()
    def swing(*state):
        return [torch.stack([(state := advance(*state))[0] for _ in range(spec.steps)], 1)]

    return swing, tuple(map(torch.from_numpy, spec.arrays()))


def sample(actor, seen, noise):
    mean, log_std = mlp(actor, seen, torch.relu_).chunk(2, 1)
    log_std = log_std.clip(-5, 2)
    actions = (mean + log_std.exp() * noise).tanh()
    gaussian = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
    return actions, (gaussian - (1 - actions**2 + 1e-6).log()).sum(1)


def values(critics, seen, actions):
    """Batched products, which are what `torch.vmap` would run, without its time in Python."""
    x = torch.cat([seen, actions], 1).expand(len(critics[0]), -1, -1)
    return mlp(critics, x, torch.relu_, lambda x, w, b: torch.baddbmm(b[:, None], x, w.mT))[..., 0]


def sac(spec, compile):
    @compile
    def critic_loss_of(actor, critics, targets, alpha, batch, noise):
        seen, actions, rewards, following = batch
        with torch.no_grad():
            chosen, log_density = sample(actor, following, noise)
            future = values(targets, following, chosen).amin(0) - alpha * log_density
        return ((values(critics, seen, actions) - (rewards + spec.discount * future)) ** 2).mean()

    @compile
    def actor_loss_of(actor, critics, alpha, seen, noise):
        chosen, log_density = sample(actor, seen, noise)
        loss = (alpha * log_density - values(critics, seen, chosen).amin(0)).mean()
        return loss, log_density.detach().mean()

    def descend(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    def train(actor, critics, buffer, all_rows, all_noise):
        actor, log_alpha = parameters(actor), torch.zeros((), requires_grad=True)
        targets = [torch.stack(xs).detach() for xs in zip(*map(parameters, critics), strict=True)]
        critics = [target.clone().requires_grad_() for target in targets]
        fixed_critics, losses = [param.detach() for param in critics], []
        for_actor, for_critics, for_alpha = (
            torch.optim.Adam(params, spec.lr, fused=True)
            for params in (actor, critics, [log_alpha])
        )
        for rows, noise in zip(all_rows, all_noise, strict=True):
            batch, alpha = [column[rows] for column in buffer], log_alpha.detach().exp()
            loss = critic_loss_of(actor, critics, targets, alpha, batch, noise[0])
            critic_loss = descend(for_critics, loss)
            loss, log_density = actor_loss_of(actor, fixed_critics, alpha, batch[0], noise[1])
            losses.append((critic_loss, descend(for_actor, loss)))
            descend(for_alpha, log_alpha * (spec.action - log_density))
            torch._foreach_lerp_(targets, fixed_critics, spec.tau)
        return list(map(torch.stack, zip(*losses, strict=True))), (actor, critics, targets)

    actor, critics, buffer, *inputs = spec.arrays()
    buffer = list(map(torch.from_numpy, buffer))
    return train, (actor, critics, buffer, *map(torch.from_numpy, inputs))


def per_example(spec, compile):
    def loss(params, image, label):
        x = image[None]
        for weight, bias in zip(params[:-2:2], params[1:-2:2], strict=True):
            x = functional.max_pool2d(functional.conv2d(x, weight, bias).relu(), 2)
        return functional.cross_entropy(functional.linear(x.flatten(1), *params[-2:]), label[None])

    layers, *examples = spec.arrays()
    params = [param.detach() for param in parameters(layers)]
    function = compile(torch.vmap(torch.func.grad(loss), in_dims=(None, 0, 0)))
    return function, (params, *map(torch.from_numpy, examples))


BUILDERS = {Ode: ode, Simulation: simulation, Sac: sac, PerExample: per_example}


def prepare(spec, compiled=False):
    torch.set_flush_denormal(True)
    if isinstance(spec, Ode | Simulation):
        torch.set_num_threads(1)  # their ops are too small to share
    function, arguments = BUILDERS[type(spec)](spec, torch.compile if compiled else lambda f: f)
    return lambda: function(*arguments)
