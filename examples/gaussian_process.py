"""Fit a Gaussian process's kernel by its marginal likelihood, and predict held-out rows."""

import argparse
import csv
import math
from pathlib import Path

import numpy as np

import singe
from singe import Tensor, linalg, nn, optim

MIN_ROWS, HELD_OUT = 20, 0.25
JITTER = 1e-8
"""A share of the signal's variance that counts as noise, so that the factor always exists."""


class GaussianProcess(nn.Module):
    """A squared-exponential kernel with a length scale for each input, and Gaussian noise."""

    def __init__(self, inputs: int) -> None:
        self.log_scales = nn.Param(singe.full((inputs,), math.log(inputs) / 2))
        self.log_signal = nn.Param(singe.tensor(0.0))
        self.log_noise = nn.Param(singe.tensor(-1.0))

    def variances(self) -> tuple[Tensor, Tensor]:
        """Those of the signal and of the noise."""
        signal = singe.exp(2 * self.log_signal)
        return signal, singe.exp(2 * self.log_noise) + JITTER * signal

    def kernel(self, a: Tensor, b: Tensor) -> Tensor:
        distances = (a[:, None] - b) ** 2 * singe.exp(-2 * self.log_scales)
        return self.variances()[0] * singe.exp(-distances.sum(-1) / 2)

    def factor(self, x: Tensor) -> Tensor:
        return linalg.cholesky(self.kernel(x, x) + self.variances()[1] * singe.eye(len(x)))

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        """The negative log marginal likelihood, for each row."""
        factor = self.factor(x)
        white = linalg.solve_triangular(factor, y, upper=False)
        return (white**2 / 2 + linalg.diagonal(factor).log()).mean() + math.log(2 * math.pi) / 2

    def forward(self, x: Tensor, y: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation of a measurement at each new row."""
        factor, (signal, noise) = self.factor(x), self.variances()
        white = linalg.solve_triangular(factor, y, upper=False)
        shared = linalg.solve_triangular(factor, self.kernel(x, new), upper=False)
        return white @ shared, (signal + noise - (shared**2).sum(0)).sqrt()


def simulated(rng: np.random.Generator) -> tuple[list[str], np.ndarray]:
    """A target that follows a quickly and b slowly, ignores c, and has noise of 0.1."""
    a, b, c = rng.uniform(-2, 2, (3, 800))
    y = np.sin(3 * a) + a * b / 2 + rng.normal(0, 0.1, len(a))
    return ["a", "b", "c", "y"], np.column_stack([a, b, c, y])


def read(path: str) -> tuple[list[str], np.ndarray]:
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        names, *rows = list(filter(None, csv.reader(file))) or [[]]
    if len(names) < 2 or len(rows) < MIN_ROWS or any(len(row) != len(names) for row in rows):
        raise ValueError(f"it needs a header and {MIN_ROWS} or more rows of inputs and a target")
    table = np.array([list(map(float, row)) for row in rows])
    if not np.isfinite(table).all():
        raise ValueError("it holds NaN or infinity")
    if not np.ptp(table[:, -1]):
        raise ValueError("the target in its last column never changes")
    return names, table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "table",
        nargs="?",
        help="a CSV file of numbers with a header, whose last column is the target (default: "
        "simulated data)",
    )
    parser.add_argument("--rows", type=int, default=1000, help="use a random sample of this many")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.rows < MIN_ROWS:
        parser.error(f"--rows must be at least {MIN_ROWS}")
    singe.set_default_dtype(singe.float64)
    rng = np.random.default_rng(args.seed)
    try:
        names, table = read(args.table) if args.table else simulated(rng)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {args.table}: {error}")

    table = rng.permutation(table)[: args.rows]
    known = round(len(table) * (1 - HELD_OUT))
    mean, std = table[:known].mean(0), table[:known].std(0)
    std = np.where(std > 0, std, 1)
    values = singe.tensor((table - mean) / std)
    x, y, new, truth = (
        values[:known, :-1],
        values[:known, -1],
        values[known:, :-1],
        values[known:, -1],
    )

    first = GaussianProcess(x.shape[1])
    fitted, result = optim.LBFGS(max_iter=100).minimize(lambda model: model.loss(x, y), first)
    print(
        f"Negative log likelihood for each of {known} rows: {first.loss(x, y):.3f} at first, "
        f"{result.loss:.3f} after {result.iterations} iterations"
    )
    for name, scale in zip(names, fitted.log_scales.exp().numpy() * std[:-1], strict=False):
        print(f"  Length scale of {name!r}: {scale:.3g}")
    print(f"  Noise: {fitted.variances()[1].sqrt() * std[-1]:.3g}")

    with_ones = singe.concat([values[:, :-1], singe.ones((len(values), 1))], axis=1)
    prediction, deviation = fitted(x, y, new)
    predictions = {
        "Fitted kernel": prediction,
        "First kernel": first(x, y, new)[0],
        "Least squares": with_ones[known:] @ (linalg.pinv(with_ones[:known]) @ y),
    }
    print(f"RMSE on {len(new)} held-out rows")
    for name, guess in predictions.items():
        print(f"  {name + ':':15}{((guess - truth) ** 2).mean().sqrt() * std[-1]:.3g}")
    is_inside = abs(prediction - truth) < 1.96 * deviation
    print(f"Within the fitted 95% interval: {is_inside.numpy().mean():.1%}")


if __name__ == "__main__":
    try:
        main()
    except singe.SingeError as error:
        raise SystemExit(f"error: {error}") from None
