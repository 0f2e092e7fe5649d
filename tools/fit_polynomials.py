"""Fit the coefficients in `singe/compiler/codegen/transcendental.py`, and print them."""

import math

import numpy as np


def fit(target, low, high, numerator_terms, denominator_terms=1, argument=lambda x: x):
    """A rational function of `argument(x)` with the least maximum relative error.

    Lawson's algorithm: least squares, reweighted towards the points that fit worst.
    """
    x = (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(4000) + 0.5) / 4000)
    y, t = target(x), argument(x)
    scale = np.abs(t).max()
    top = np.vander(t / scale, numerator_terms, increasing=True)
    bottom = np.vander(t / scale, denominator_terms, increasing=True)
    system = np.hstack([top, -y[:, None] * bottom[:, 1:]])
    weights, divisor = np.ones_like(x), np.ones_like(x)
    for _ in range(300):
        rows = np.sqrt(weights) / np.abs(y * divisor)
        solution = np.linalg.lstsq(system * rows[:, None], y * rows)[0]
        p, q = solution[:numerator_terms], np.r_[1, solution[numerator_terms:]]
        divisor = bottom @ q
        error = np.abs(top @ p / divisor / y - 1)
        weights = weights * error / (weights * error).mean()
    unscaled = [[float(f"{c / scale**n:.9g}") for n, c in enumerate(part)] for part in (p, q)]
    return *unscaled, f"relative error {error.max():.1e}"


def main():
    half = math.log(2) / 2
    erf = np.vectorize(math.erf)
    print("exp", *fit(lambda r: (np.expm1(r) - r) / r**2, -half, half, 5))
    print("log", *fit(lambda f: (np.log1p(f) - f) / f**2, 0.5**0.5 - 1, 2**0.5 - 1, 9))
    print("erf", *fit(lambda x: erf(x) / x, 0, 3.9, 6, 6, np.square))
    print("tanh", *fit(lambda x: np.tanh(x) / x, 0, 9, 5, 5, np.square))


if __name__ == "__main__":
    main()
