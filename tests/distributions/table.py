"""Distributions that are built alike from singe's classes and from PyTorch's."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Row(NamedTuple):
    name: str
    make: Callable
    """Takes the package, and then the parameters."""
    parameters: list
    values: list

    def __str__(self):
        return self.name


def plain(name, *columns, given=None):
    """The last column has the values. `given` is the keyword of the last parameter."""

    def make(package, *parameters):
        cls = getattr(package, name)
        return cls(*parameters[:-1], **{given: parameters[-1]}) if given else cls(*parameters)

    *parameters, values = columns
    return Row(f"{name}-{given}" if given else name, make, parameters, values)


def transformed(name, transforms, parameters, values):
    def make(package, loc, scale, *others):
        base = package.Normal(loc, scale)
        return package.TransformedDistribution(base, transforms(package, *others))

    return Row(name, make, parameters, values)


rng = np.random.default_rng(0)
FACTORS = np.tril(rng.uniform(-1, 1, (2, 3, 3)), -1) + np.diag([0.5, 1, 2])
MATRICES = FACTORS @ FACTORS.mT
VECTORS = rng.normal(size=(4, 2, 3))
STANDARD = [[0.3, -1, 0], [0.5, 2, 1]]

ROWS = [
    plain(
        "Normal", [0, -2, 1e4, 3], [1, 1e-3, 50, 1e6], [[0.3, -2.004, 1e4, 0], [-5, -2, 9e3, 1e6]]
    ),
    plain("Uniform", [0, -1e4, 5], [1, 1e5, 5.001], [[0.25, 0, 5.0005], [0, -1e4, 5]]),
    plain(
        "Gamma",
        [1e-3, 0.5, 1, 3, 40, 1e4, 1e6],
        [1, 1e-3, 2, 1e3, 1, 10, 1],
        [[1e-20, 90, 0.1, 2e-3, 33, 1001, 999e3], [2, 1e-3, 9, 0.04, 90, 970, 1002e3]],
    ),
    plain(
        "Beta",
        [1e-3, 0.5, 1, 2, 1e4, 1e6],
        [1e-3, 3, 1.5, 1e5, 2e4, 1e6],
        [[1e-20, 0.3, 0.99999, 1e-5, 0.333, 0.5002], [0.5, 0.9, 0.2, 3e-4, 0.34, 0.499]],
    ),
    plain(
        "StudentT",
        [0.1, 1, 1.5, 2.5, 30, 1e5],
        [0, 1, -1, 100, 0, 2],
        [1, 2, 1e-3, 10, 1, 0.5],
        [[1e10, 0, -1, 90, 3, 1], [-0.2, 1e4, 0, 100, -40, 2.1]],
    ),
    plain("Poisson", [1e-6, 0.5, 12, 1e4, 1e6], [[0, 1, 12, 10100, 1001e3], [3, 0, 50, 0, 1e6]]),
    plain(
        "NegativeBinomial",
        [1e-3, 1, 7.5, 1e5, 3],
        [0.5, 1e-4, 0.7, 1e-4, 0.999],
        [[0, 1, 20, 10, 3000], [4, 0, 0, 0, 2]],
        given="probs",
    ),
    plain(
        "NegativeBinomial",
        [2.5, 1e4, 3.5, 2],
        [0.3, -7, 12, -100],
        [[0, 9, 1e6, 0], [4, 30, 0, 2]],
        given="logits",
    ),
    plain("Bernoulli", [1e-5, 0.3, 0.5, 0.9999], [[0], [1]], given="probs"),
    plain("Bernoulli", [-100, -12, 0, 0.4, 12, 100], [[0], [1]], given="logits"),
    plain("Categorical", [[1, 2, 5], [1e-5, 0.5, 0.4]], [[0], [1], [2]], given="probs"),
    plain("Categorical", [[-100, 0, 100], [0.5, 1, -2]], [[0], [1], [2]], given="logits"),
    plain("MultivariateNormal", VECTORS[0], MATRICES[0], VECTORS, given="covariance_matrix"),
    plain("MultivariateNormal", VECTORS[0, 0], MATRICES, VECTORS[:, :1], given="precision_matrix"),
    Row(
        "MultivariateNormal-scale_tril",
        # PyTorch's precision matrix has a gradient for the zeros above the diagonal.
        lambda d, loc, factor: d.MultivariateNormal(loc, scale_tril=factor * (factor != 0)),
        [VECTORS[:2, None, 0], FACTORS],
        VECTORS[:2],
    ),
    Row("Independent", lambda d, *xs: d.Independent(d.Normal(*xs), 1), STANDARD, VECTORS),
    transformed("exp", lambda d: d.ExpTransform(), STANDARD, [[1e-3, 2, 50]]),
    transformed("sigmoid", lambda d: [d.SigmoidTransform()], STANDARD, [[1e-3, 0.5, 0.99]]),
    transformed(
        "tanh-affine",
        lambda d, loc, scale: [d.TanhTransform(), d.AffineTransform(loc, scale)],
        [*STANDARD, [[1], [0.5]], [2, -3, 1]],
        [[-0.9, 0.5, 1.2]],
    ),
    transformed(
        "composed",
        lambda d, scale: d.ComposeTransform(
            [d.AffineTransform(1, scale, event_dim=1), d.ExpTransform(), d.ExpTransform().inv]
        ),
        [*STANDARD, [2, 0.5, 1]],
        VECTORS,
    ),
]
BY_NAME = {row.name: row for row in ROWS}
