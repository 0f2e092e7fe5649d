"""Learn to swing up Gymnasium's pendulum with soft actor-critic (SAC)."""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import singe
from singe import Tensor, nn, optim
from singe.distributions import Normal, TanhTransform, TransformedDistribution

try:
    import gymnasium
except ImportError:
    raise SystemExit("error: this example needs Gymnasium: pip install gymnasium") from None

CRITICS, WIDTH, BATCH_SIZE = 2, 64, 256
LR, DISCOUNT, TAU = 1e-3, 0.99, 0.005
RANDOM_STEPS, STEPS_PER_CALL = 1000, 50
TEST_EPISODES = 50


class Transitions(NamedTuple):
    observations: Tensor
    actions: Tensor
    rewards: Tensor
    next_observations: Tensor
    continues: Tensor


class Temperature(nn.Module):
    def __init__(self) -> None:
        self.log = nn.Param(singe.zeros(()))


class Agent(NamedTuple):
    actor: nn.Module
    critics: nn.Module
    temperature: Temperature
    targets: nn.Module
    optimizers: tuple[optim.Optimizer, ...]


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()),
        nn.Linear(WIDTH, outputs),
    )


def new_agent(observed: int, controlled: int) -> Agent:
    critics = nn.stack_modules([mlp(observed + controlled, 1) for _ in range(CRITICS)])
    models = mlp(observed, 2 * controlled), critics, Temperature()
    return Agent(*models, critics.clone().valid(), tuple(map(optim.Adam(lr=LR).init, models)))


def sample(actor: nn.Module, observations: Tensor) -> tuple[Tensor, Tensor]:
    """Actions in -1..1, from a Gaussian squashed by tanh, and their log densities."""
    mean, log_std = singe.split(actor(observations), 2, axis=-1)
    gaussian = Normal(mean, log_std.clip(-5, 2).exp())
    policy = TransformedDistribution(gaussian, TanhTransform(cache_size=1))
    actions = policy.rsample()
    return actions, policy.log_prob(actions).sum(-1)


def values(critics: nn.Module, observations: Tensor, actions: Tensor) -> Tensor:
    """Each critic's value of each action: [critics, batch]."""
    x = singe.concat([observations, actions], axis=1)
    return singe.vmap(lambda critic: critic(x)[:, 0])(critics)


def update(agent: Agent, batch: Transitions) -> Agent:
    actor, critics, temperature, targets, (for_actor, for_critics, for_temperature) = agent
    alpha = temperature.log.detach().exp()

    actions, log_density = sample(actor.valid(), batch.next_observations)
    future = values(targets, batch.next_observations, actions).min(0) - alpha * log_density
    wanted = batch.rewards + DISCOUNT * batch.continues * future
    loss = ((values(critics, batch.observations, batch.actions) - wanted) ** 2).mean()
    critics, for_critics = for_critics.step(critics, loss.backward())

    actions, log_density = sample(actor, batch.observations)
    value = values(critics.valid(), batch.observations, actions).min(0)
    loss = (alpha * log_density - value).mean()
    actor, for_actor = for_actor.step(actor, loss.backward())

    # The temperature steers the entropy towards -1 for each number of an action.
    loss = temperature.log * (actions.shape[1] - log_density.detach().mean())
    temperature, for_temperature = for_temperature.step(temperature, loss.backward())
    optimizers = for_actor, for_critics, for_temperature
    return Agent(actor, critics, temperature, targets.lerp(critics, TAU), optimizers)


@singe.jit(donate=("agent",))
def learn(agent: Agent, buffer: Transitions, filled: Tensor) -> Agent:
    """An update for each new step, in one compiled loop. The buffer's first rows are filled."""

    def step(agent: Agent, _: None) -> tuple[Agent, None]:
        rows = singe.random.randint((BATCH_SIZE,), 0, filled)
        return update(agent, Transitions(*(column[rows] for column in buffer))), None

    return singe.scan(step, agent, length=STEPS_PER_CALL)[0]


@singe.jit
def explore(actor: nn.Module, observation: Tensor) -> Tensor:
    return sample(actor, observation)[0]


@singe.jit
def exploit(actor: nn.Module, observation: Tensor) -> Tensor:
    return singe.split(actor(observation), 2, axis=-1)[0].tanh()


def fit(env: Any, steps: int, seed: int) -> nn.Module:
    observed, controlled = env.observation_space.shape[0], env.action_space.shape[0]
    agent = new_agent(observed, controlled)
    shapes = (observed,), (controlled,), (), (observed,), ()
    columns = [np.zeros((steps, *shape), np.float32) for shape in shapes]
    observation, _ = env.reset(seed=seed)
    actor, returns = None, [0.0]
    for step in range(1, steps + 1):
        action = env.action_space.sample() if actor is None else explore(actor, observation).numpy()
        following, reward, ended, timed_out, _ = env.step(action)
        transition = observation, action, reward, following, not ended
        for column, value in zip(columns, transition, strict=True):
            column[step - 1] = value
        observation = following
        returns[-1] += reward
        if ended or timed_out:
            observation, _ = env.reset()
            returns.append(0.0)
        if step >= RANDOM_STEPS and step % STEPS_PER_CALL == 0:
            agent = learn(agent, Transitions(*map(singe.tensor, columns)), singe.tensor(step))
            actor = agent.actor.valid()
        if step % 3000 == 0:
            print(f"step {step} of {steps}: recent returns average {np.mean(returns[-16:-1]):.0f}")
    return agent.actor.valid()


def energy_controller(observation: np.ndarray) -> np.ndarray:
    """From the pendulum's equations: pump in the energy that it has upright, then balance it."""
    cos, sin, speed = observation
    energy = speed**2 / 2 + 15 * (cos - 1)
    torque = -5 * sin - speed if cos > 0.85 else -energy * speed
    return np.clip([torque], -1, 1)


def episode_return(env: Any, policy: Callable[[Any], Any], seed: int) -> float:
    (observation, _), total, over = env.reset(seed=seed), 0.0, False
    while not over:
        observation, reward, ended, timed_out, _ = env.step(policy(observation))
        total, over = total + reward, ended or timed_out
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=15_000, help="in the environment")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.steps < RANDOM_STEPS:
        parser.error(f"--steps must be {RANDOM_STEPS} or more, since learning starts then")
    if args.seed < 0:
        parser.error("--seed must not be negative")

    singe.seed(args.seed)
    env: Any = gymnasium.make("Pendulum-v1")
    env = gymnasium.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))
    env.action_space.seed(args.seed)
    actor = fit(env, args.steps, args.seed)

    print(f"Mean return over {TEST_EPISODES} new episodes (0 is upright and still throughout)")
    for name, policy in {
        "SAC": lambda observation: exploit(actor, observation).numpy(),
        "Energy control": energy_controller,
        "Random actions": lambda _: env.action_space.sample(),
    }.items():
        returns = [episode_return(env, policy, 10**6 + n) for n in range(TEST_EPISODES)]
        print(f"  {name + ':':16}{np.mean(returns):6.0f} (worst {min(returns):.0f})")


if __name__ == "__main__":
    try:
        main()
    except singe.SingeError as error:
        raise SystemExit(f"error: {error}") from None
