"""Fit a neural ODE to a noisy trajectory, and forecast the part of it that was held out."""

import argparse
from collections.abc import Callable

import numpy as np

import singe
from singe import Tensor, nn, optim

BATCH_SIZE, WINDOW, WIDTH = 32, 50, 32
MIN_ROWS, HELD_OUT = 4 * WINDOW, 0.25

Field = Callable[[Tensor], Tensor]


def solve(field: Field, start: Tensor, intervals: Tensor) -> Tensor:
    """The state after each interval of time, by one RK4 step for each."""

    def rk4(y: Tensor, dt: Tensor) -> tuple[Tensor, Tensor]:
        k1 = field(y)
        k2 = field(y + dt / 2 * k1)
        k3 = field(y + dt / 2 * k2)
        k4 = field(y + dt * k3)
        y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y, y

    return singe.scan(rk4, start, intervals)[1]


def van_der_pol() -> np.ndarray:
    """2,000 rows of time, position and speed of a Van der Pol oscillator, measured with noise."""

    def field(y: Tensor) -> Tensor:
        return singe.stack([y[1], 1.5 * (1 - y[0] ** 2) * y[1] - y[0]])

    intervals = singe.full((2000,), 0.025)
    path = singe.jit(solve)(field, singe.tensor([0.1, 0.0]), intervals)
    noisy = path + 0.02 * singe.random.normal(path.shape)
    return np.column_stack([intervals.numpy().cumsum(), noisy.numpy()])


@singe.jit
def fit(field: nn.Module, states: Tensor, intervals: Tensor, updates: int) -> nn.Module:
    """All the updates are one loop, and each differentiates through the solver's loop."""

    def error(field: nn.Module, first: Tensor) -> Tensor:
        rows = first + singe.arange(WINDOW)
        return nn.mse_loss(solve(field, states[first], intervals[rows]), states[rows + 1])

    def update(
        carry: tuple[nn.Module, optim.Optimizer], _: None
    ) -> tuple[tuple[nn.Module, optim.Optimizer], None]:
        field, optimizer = carry
        firsts = singe.random.randint((BATCH_SIZE,), 0, len(states) - WINDOW)
        loss = singe.vmap(error, in_axes=(None, 0))(field, firsts).mean()
        return optimizer.step(field, loss.backward()), None

    optimizer = optim.Adam(lr=optim.Cosine(initial=1e-2, total=updates), clip_norm=1).init(field)
    (field, _), _ = singe.scan(update, (field, optimizer), length=updates)
    return field.valid()


def mlp(size: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(size, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh()),
        nn.Linear(WIDTH, size),
    )


def read(path: str) -> np.ndarray:
    table = np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2, encoding="utf-8")
    if table.shape[1] < 2 or len(table) < MIN_ROWS:
        raise ValueError(f"it needs {MIN_ROWS} or more rows, each of a time and a state")
    if not np.isfinite(table).all():
        raise ValueError("it holds NaN or infinity")
    if (np.diff(table[:, 0]) <= 0).any():
        raise ValueError("the times in its first column must increase")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "trajectory",
        nargs="?",
        help="a CSV file with a header, whose first column is the time and whose others are the "
        "state (default: a simulated Van der Pol oscillator)",
    )
    parser.add_argument("--updates", type=int, default=5000, help="of each model")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.updates < 1:
        parser.error("--updates must be above 0")
    singe.seed(args.seed)
    try:
        table = read(args.trajectory) if args.trajectory else van_der_pol()
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {args.trajectory}: {error}")

    # The models work in units in which the states and their rates of change are about 1.
    known, gaps, values = round(len(table) * (1 - HELD_OUT)), np.diff(table[:, 0]), table[:, 1:]
    mean, std = values[:known].mean(0), values[:known].std(0)
    states = singe.tensor((values - mean) / np.where(std > 0, std, 1), dtype=singe.float32)
    intervals = singe.tensor(gaps / (gaps.mean() * WINDOW), dtype=singe.float32)

    size, forecasts = values.shape[1], {}
    for name, field in {"Neural ODE": mlp(size), "Linear ODE": nn.Linear(size, size)}.items():
        field = fit(field, states[:known], intervals[: known - 1], args.updates)
        path = singe.jit(solve)(field, states[known - 1], intervals[known - 1 :])
        forecasts[name] = path.numpy() * std + mean
    forecasts["The mean"] = mean
    print(f"RMSE of a forecast of the last {len(table) - known} rows, from the row before them")
    for name, forecast in forecasts.items():
        print(f"  {name + ':':12}{np.sqrt(((forecast - values[known:]) ** 2).mean()):.3g}")


if __name__ == "__main__":
    try:
        main()
    except singe.SingeError as error:
        raise SystemExit(f"error: {error}") from None
