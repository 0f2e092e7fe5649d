"""Fit the polynomials of `singe/compiler/cpu/codegen/maths`, and write its `coefficients.py`.

It needs mpmath, which comes with PyTorch. Run `ruff format` afterwards. A last digit can vary from
one machine to the next, so keep the rows that you didn't mean to change.
"""

import textwrap
from pathlib import Path

import mpmath as mp
import numpy as np

PATH = Path(__file__).parents[1] / "src/singe/compiler/cpu/codegen/maths/coefficients.py"
POINTS = 4000
TWO_OVER_PI_BITS = 1158


def fit(target, low, high, terms, bottom_terms=1, argument=lambda x: x, relative_to=None):
    """A rational function of `argument(x)` with the least maximum relative error.

    Lawson's algorithm: least squares, reweighted towards the points that fit worst. It runs in
    float64, on what a first fit leaves over, which mpmath computes.
    """
    x = (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(POINTS) + 0.5) / POINTS)
    x = [mp.mpf(point) for point in x]
    y, t = (np.array([f(point) for point in x]) for f in (target, argument))
    size = np.abs(np.array([*map(relative_to, x)] if relative_to else y, float))
    scale = np.abs(t).max()
    powers = np.vander(t / scale, max(terms, bottom_terms), increasing=True)
    exact = np.hstack([powers[:, :terms], -y[:, None] * powers[:, 1:bottom_terms]])
    system, bottom = exact.astype(float), powers[:, :bottom_terms].astype(float)
    first = np.linalg.lstsq(system, y.astype(float))[0]
    rest = (y - exact @ first.astype(object)).astype(float)
    weights, divisor = np.ones(POINTS), np.ones(POINTS)
    for _ in range(300):
        rows = np.sqrt(weights) / np.abs(size * divisor)
        step = np.linalg.lstsq(system * rows[:, None], rest * rows)[0]
        divisor = bottom @ np.r_[1, (first + step)[terms:]]
        error = np.abs((system @ step - rest) / divisor / size)
        weights = weights * error / (weights * error).mean()
    solution = [mp.mpf(a) + b for a, b in zip(first, step, strict=True)]
    parts = solution[:terms], [1, *solution[terms:]]
    return [[float(c / scale**n) for n, c in enumerate(part)] for part in parts], error.max()


def rows():
    """Each name, what it approximates, and the arguments of `fit`."""

    def exp(r):
        return (mp.expm1(r) - r) / r**2

    def log(f):
        return (mp.log1p(f) - f) / f**2

    def odd(function, *known):
        """What follows the known terms of an odd function's series."""
        return lambda x: (function(x) / x - mp.polyval(known[::-1], x * x)) / (x * x) ** len(known)

    def square(x):
        return x * x

    def erf(x):
        return mp.erf(x) / x

    def growth(x):
        return mp.exp(x * x)

    half, root, eighth = np.log(2) / 2, np.sqrt(2), np.pi / 4 + 1e-6
    most = (root - 1) / (root + 1)
    yield "EXP32", "(e^r - 1 - r) / r^2", (exp, -half, half, 5)
    yield "EXPM1_32", "(e^r - 1 - r) / r^2", (exp, -half, half, 6)
    yield "EXPM1_64", "(e^r - 1 - r) / r^2", (exp, -half, half, 11)
    yield "LOG32", "(log(1 + f) - f) / f^2", (log, 1 / root - 1, root - 1, 9)
    for bits, terms in (32, 4), (64, 7):
        arguments = odd(mp.atanh, 1), 0, most, terms, 1, square
        yield f"ATANH{bits}", "(atanh s - s) / s^3, in s^2", arguments
    arguments = odd(mp.atanh, 1, mp.mpf(1) / 3), 0, most, 8, 1, square
    yield "ATANH_TAIL", "(atanh s - s - s^3 / 3) / s^5, in s^2", arguments
    yield "TANH32", "tanh x / x, in x^2", (odd(mp.tanh), 0, 9, 5, 5, square)
    yield "ERF32", "erf x / x, in x^2", (erf, 0, 3.9, 6, 6, square)
    yield "ERF64", "erf x / x - 1, in x^2", (lambda x: erf(x) - 1, 0, 1, 12, 1, square, erf)
    arguments = lambda x: mp.erfc(x) * growth(x), 1, 6, 13, 1, lambda x: (x - 2) / (x + 2), growth
    yield "ERFC64", "e^(x^2) erfc x, in (x - 2) / (x + 2)", arguments
    yield "SIN64", "(sin r - r) / r^3, in r^2", (odd(mp.sin, 1), 0, eighth, 6, 1, square)
    arguments = lambda r: (mp.cos(r) - 1) / r**2, 0, eighth, 7, 1, square
    yield "COS64", "(cos r - 1) / r^2, in r^2", arguments
    for name in ("asin", "atan"):
        for bits, terms in (32, 5), (64, 13):
            arguments = odd(getattr(mp, name), 1), 0, 0.5, terms, 1, square
            yield f"{name.upper()}{bits}", f"({name} x - x) / x^3, in x^2", arguments


def main():
    lines = ['"""Written by `tools/fit_polynomials.py`. The constant term comes first."""', ""]
    lines += ["from fractions import Fraction", ""]
    with mp.workprec(TWO_OVER_PI_BITS + 64):
        for name, value in ("PI", mp.pi), ("LN2", mp.log(2)), ("LN10", mp.log(10)):
            lines.append(f'{name} = Fraction("{mp.nstr(+value, 60)}")')
        digits = f"{int(mp.ldexp(2 / mp.pi, TWO_OVER_PI_BITS)):x}"
    lines += [f"TWO_OVER_PI_BITS = {TWO_OVER_PI_BITS}", "TWO_OVER_PI = int("]
    lines += [*(f'    "{line}"' for line in textwrap.wrap(digits, 80)), ", 16)", "", "# fmt: off"]
    mp.mp.prec = 256
    for name, meaning, arguments in rows():
        (top, bottom), error = fit(*arguments)
        lines.append(f"# {meaning}. Relative error {error:.1e}.")
        parts = {name: top} if len(bottom) == 1 else {f"{name}_TOP": top, f"{name}_BOTTOM": bottom}
        for label, part in parts.items():
            text = ", ".join(f"{c:.9g}" if name.endswith("32") else repr(c) for c in part)
            lines += [f"{label} = (", *(f"    {x}" for x in textwrap.wrap(f"{text},", 96)), ")"]
    PATH.write_text("\n".join([*lines, "# fmt: on", ""]))


if __name__ == "__main__":
    main()
