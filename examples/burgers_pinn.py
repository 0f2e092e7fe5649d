"""Solve Burgers' equation with a physics-informed network, by Adam and then L-BFGS.

u_t + u u_x = nu u_xx on -1 <= x <= 1 and 0 <= t <= 1, with nu = 0.01 / pi, u(x, 0) = -sin(pi x)
and u(-1, t) = u(1, t) = 0. The wave steepens into a shock at x = 0.
"""

import argparse
import itertools
import math

import numpy as np

import singe
from singe import Tensor, nn, optim

NU = 0.01 / math.pi
WIDTH, DEPTH = 20, 4


class Solution(nn.Module):
    """u(x, t): [points], [points] -> [points]. Its form meets the initial and boundary values."""

    def __init__(self) -> None:
        sizes = itertools.pairwise([2, *[WIDTH] * DEPTH])
        hidden = (nn.Sequential(nn.Linear(m, n), nn.Tanh()) for m, n in sizes)
        self.net = nn.Sequential(*hidden, nn.Linear(WIDTH, 1))

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        change = self.net(singe.stack([x, 2 * t - 1], axis=1))[:, 0]
        return t * (1 - x * x) * change - singe.sin(math.pi * x)


def residual(model: Solution, x: Tensor, t: Tensor) -> Tensor:
    """How far the model is from the equation at each point."""
    x, t = x.require_grad(), t.require_grad()
    u = model(x, t)
    # Each u depends on its own point alone, so the sum's gradient holds all their derivatives.
    slopes = u.sum().backward(create_graph=True)
    u_xx = singe.grad(slopes[x].sum(), x, create_graph=True)
    return slopes[t] + u * slopes[x] - NU * u_xx


def collocation_points(count: int) -> tuple[Tensor, Tensor]:
    """Random points that crowd towards x = 0, since the shock is only about 0.01 wide."""
    spread = singe.random.uniform((count,)) * 2 - 1
    return 0.1 * spread + 0.9 * spread**3, singe.random.uniform((count,))


def exact(x: np.ndarray, t: float) -> np.ndarray:
    """The Cole-Hopf solution: a mean of the initial values, weighted through the heat kernel."""
    z = np.linspace(-15, 15, 601)
    y = x[:, None] - math.sqrt(4 * NU * t) * z
    weights = np.exp(-np.cos(math.pi * y) / (2 * math.pi * NU) - z * z)
    return (weights * -np.sin(math.pi * y)).sum(1) / weights.sum(1)


def relative_error(model: Solution) -> float:
    """In the L2 norm, over an even grid of 256 places and 101 times."""
    places, times = np.linspace(-1, 1, 256), np.linspace(0, 1, 101)
    truth = np.concatenate([exact(places, t) for t in times])
    x, t = (singe.tensor(grid.ravel()) for grid in np.meshgrid(places, times))
    return float(np.linalg.norm(model.valid()(x, t).numpy() - truth) / np.linalg.norm(truth))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=2500, help="at which the equation is tested")
    parser.add_argument("--adam", type=int, default=2000, help="updates")
    parser.add_argument("--lbfgs", type=int, default=4000, help="iterations")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if min(args.points, args.adam, args.lbfgs) < 1:
        parser.error("--points, --adam and --lbfgs must be above 0")
    singe.seed(args.seed)
    singe.set_default_dtype(singe.float64)
    model, (x, t) = Solution(), collocation_points(args.points)

    def loss_fn(model: Solution) -> Tensor:
        return (residual(model, x, t) ** 2).mean()

    @singe.jit
    def step(model: Solution, adam: optim.Optimizer) -> tuple[Solution, optim.Optimizer]:
        return adam.step(model, loss_fn(model).backward())

    print("Relative L2 error against the exact solution")
    adam = optim.Adam(lr=optim.Cosine(initial=1e-2, total=args.adam)).init(model)
    for _ in range(args.adam):
        model, adam = step(model, adam)
    print(f"  After {args.adam} updates of Adam: {relative_error(model):.2e}", flush=True)
    model, result = optim.LBFGS(max_iter=args.lbfgs).minimize(loss_fn, model)
    print(f"  After {result.iterations} iterations of L-BFGS: {relative_error(model):.2e}")


if __name__ == "__main__":
    try:
        main()
    except singe.SingeError as error:
        raise SystemExit(f"error: {error}") from None
