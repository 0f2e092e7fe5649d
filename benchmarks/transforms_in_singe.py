"""The workloads with loops and maps in singe. To profile one at other sizes:

function, arguments = ode(Ode(steps=100, hidden=(64, 64)))
print(function.profile(*arguments))
"""

import math

from transform_workloads import Ode, PerExample, Sac, Simulation

import singe
from singe import nn, optim


def loaded(module, weight, bias):
    return module.replace({"weight": singe.tensor(weight), "bias": singe.tensor(bias)})


def linear(weight, bias):
    return loaded(nn.Linear(*weight.shape[::-1]), weight, bias)


def mlp(layers, activation):
    return nn.Sequential(*[x for layer in layers for x in (linear(*layer), activation())][:-1])


def gradients(loss, model):
    grads = loss.backward()
    return [grads[param] for param in model.parameters().values()]


def ode(spec):
    @singe.jit
    def gradient(field, start, targets):
        def rk4(y, _):
            k1 = field(y)
            k2 = field(y + spec.dt / 2 * k1)
            k3 = field(y + spec.dt / 2 * k2)
            k4 = field(y + spec.dt * k3)
            y = y + spec.dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            return y, y

        _, path = singe.scan(rk4, start, length=spec.steps)
        return gradients(nn.mse_loss(path, targets), field)

    layers, *states = spec.arrays()
    return gradient, (mlp(layers, nn.Tanh), *map(singe.tensor, states))


def simulation(spec):
    def bounce(angle, speed):
        return -angle, -spec.restitution * speed

    def advance(state, _):
        angle, speed = state
        speed = speed - spec.dt * (spec.gravity * angle.sin() + spec.damping * speed)
        angle = angle + spec.dt * speed
        angle, speed = singe.cond(angle < 0, bounce, lambda *state: state, angle, speed)
        return (angle, speed), angle

    def swing(angle, speed):
        return [singe.scan(advance, (angle, speed), length=spec.steps)[1]]

    return singe.jit(singe.vmap(swing)), tuple(map(singe.tensor, spec.arrays()))


def sample(actor, seen, noise):
    """Actions from a Gaussian squashed by tanh, and their log densities."""
    mean, log_std = actor(seen).reshape(len(seen), 2, -1).swapaxes(0, 1)
    log_std = log_std.clip(-5, 2)
    actions = (mean + log_std.exp() * noise).tanh()
    gaussian = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
    return actions, (gaussian - (1 - actions**2 + 1e-6).log()).sum(1)


def values(critics, seen, actions):
    x = singe.concat([seen, actions], axis=1)
    return singe.vmap(lambda critic: critic(x)[:, 0])(critics)


class Temperature(nn.Module):
    def __init__(self):
        self.log = nn.Param(singe.zeros(()))


def sac(spec):
    @singe.jit
    def train(state, buffer, rows, noise):
        def update(state, inputs):
            (actor, critics, temperature), optimizers, targets = state
            for_actor, for_critics, for_temperature = optimizers
            rows, noise = inputs
            seen, actions, rewards, following = (column[rows] for column in buffer)
            alpha = temperature.log.detach().exp()

            chosen, log_density = sample(actor.valid(), following, noise[0])
            future = values(targets, following, chosen).min(0) - alpha * log_density
            errors = values(critics, seen, actions) - (rewards + spec.discount * future)
            critic_loss = (errors**2).mean()
            critics, for_critics = for_critics.step(critics, critic_loss.backward())

            chosen, log_density = sample(actor, seen, noise[1])
            actor_loss = (alpha * log_density - values(critics.valid(), seen, chosen).min(0)).mean()
            actor, for_actor = for_actor.step(actor, actor_loss.backward())

            loss = temperature.log * (spec.action - log_density.detach().mean())
            temperature, for_temperature = for_temperature.step(temperature, loss.backward())
            optimizers = for_actor, for_critics, for_temperature
            state = (actor, critics, temperature), optimizers, targets.lerp(critics, spec.tau)
            return state, (critic_loss, actor_loss)

        state, losses = singe.scan(update, state, (rows, noise))
        return losses, state

    actor, critics, buffer, *inputs = spec.arrays()
    critics = nn.stack_modules([mlp(layers, nn.ReLU) for layers in critics])
    models = mlp(actor, nn.ReLU), critics, Temperature()
    state = models, tuple(map(optim.Adam(lr=spec.lr).init, models)), critics.clone().valid()
    return train, (state, tuple(map(singe.tensor, buffer)), *map(singe.tensor, inputs))


def per_example(spec):
    def gradient(model, image, label):
        return gradients(nn.cross_entropy(model(image[None]), label[None]), model)

    (*convolutions, head), *examples = spec.arrays()
    blocks = [
        nn.Sequential(loaded(nn.Conv2d(w.shape[1], len(w), 3), w, b), nn.ReLU(), nn.MaxPool2d(2))
        for w, b in convolutions
    ]
    model = nn.Sequential(*blocks, nn.Flatten(), linear(*head))
    function = singe.jit(singe.vmap(gradient, in_axes=(None, 0, 0)))
    return function, (model, *map(singe.tensor, examples))


BUILDERS = {Ode: ode, Simulation: simulation, Sac: sac, PerExample: per_example}


def prepare(spec):
    function, arguments = BUILDERS[type(spec)](spec)
    return lambda: function(*arguments)
