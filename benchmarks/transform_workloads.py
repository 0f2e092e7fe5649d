"""The workloads with loops and maps, as data. Every framework gets the same weights and inputs.

Each of `transforms_in_*.py` has a function for each workload, which takes its sizes and returns a
function and its arguments. Calling that gives the same numbers in every framework.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

RESULTS = "BENCHMARK_RESULTS"
"""The environment variable that names the folder in which the entrants leave their results."""


def layer(rng, *shape):
    """A weight and a bias, in PyTorch's layout and from its distribution."""
    bound = math.prod(shape[1:]) ** -0.5
    return [rng.uniform(-bound, bound, size).astype(np.float32) for size in (shape, shape[0])]


def mlp(rng, *widths):
    return [layer(rng, outputs, inputs) for inputs, outputs in itertools.pairwise(widths)]


class Workload:
    def compared(self, results):
        """The list of tensors on which the entrants must agree."""
        return results


@dataclass(frozen=True)
class Ode(Workload):
    """The gradient of a trajectory's squared error, through RK4 steps of an MLP with tanh."""

    steps: int = 1000
    batch: int = 16
    state: int = 2
    hidden: tuple[int, ...] = (32,)
    dt: float = 0.005

    def arrays(self):
        """The layers, the first states and the trajectory to fit."""
        rng = np.random.default_rng(0)
        states = rng.standard_normal((1 + self.steps, self.batch, self.state), np.float32)
        return mlp(rng, self.state, *self.hidden, self.state), states[0], states[1:]


@dataclass(frozen=True)
class Simulation(Workload):
    """The angles over time of damped pendulums that bounce off a wall at angle 0."""

    steps: int = 10_000
    batch: int = 16
    dt: float = 0.001
    gravity: float = 9.81
    damping: float = 0.1
    restitution: float = 0.9

    def arrays(self):
        """The first angles and speeds."""
        return np.linspace(0.5, 2, self.batch, dtype=np.float32), np.zeros(self.batch, np.float32)


@dataclass(frozen=True)
class Sac(Workload):
    """The critics' and the actor's loss in each soft actor-critic update, and the last state.

    An update gathers a batch from the replay buffer, takes an Adam step for the critics, the actor
    and the temperature in turn, and moves the target critics. The rows and the noise are inputs,
    since no two frameworks draw the same numbers.
    """

    updates: int = 256
    batch: int = 64
    critics: int = 2
    hidden: tuple[int, ...] = (64, 64)
    observation: int = 3
    action: int = 1
    capacity: int = 10_000
    lr: float = 3e-4
    discount: float = 0.99
    tau: float = 0.005

    def compared(self, results):
        """Each framework keeps the state in its own way, and the losses depend on all of it."""
        losses, _ = results
        return losses

    def arrays(self):
        """The actor's layers, each critic's, the replay buffer, and the rows and the noise."""
        rng = np.random.default_rng(0)
        actor = mlp(rng, self.observation, *self.hidden, 2 * self.action)
        widths = self.observation + self.action, *self.hidden, 1
        critics = [mlp(rng, *widths) for _ in range(self.critics)]
        seen, following = rng.standard_normal((2, self.capacity, self.observation), np.float32)
        actions = np.tanh(rng.standard_normal((self.capacity, self.action), np.float32))
        rewards = -(seen**2).mean(1) - (actions**2).mean(1)
        rows = rng.integers(self.capacity, size=(self.updates, self.batch))
        noise = rng.standard_normal((self.updates, 2, self.batch, self.action), np.float32)
        return actor, critics, (seen, actions, rewards, following), rows, noise


@dataclass(frozen=True)
class PerExample(Workload):
    """Each image's gradient: blocks of 3x3 convolution, ReLU and max-pooling; a linear layer."""

    batch: int = 64
    side: int = 28
    channels: tuple[int, ...] = (1, 16, 32)
    classes: int = 10

    def arrays(self):
        """The layers, the images and their labels."""
        rng, side, layers = np.random.default_rng(0), self.side, []
        for inputs, outputs in itertools.pairwise(self.channels):
            layers.append(layer(rng, outputs, inputs, 3, 3))
            side = (side - 2) // 2
        layers.append(layer(rng, self.classes, self.channels[-1] * side**2))
        images = rng.random((self.batch, self.channels[0], self.side, self.side), np.float32)
        return layers, images, rng.integers(self.classes, size=self.batch)


WORKLOADS = {"ode": Ode(), "simulation": Simulation(), "sac": Sac(), "per-example": PerExample()}
