"""The last steps and changes of the gradient, which stand for the inverse of the Hessian."""

from __future__ import annotations

import math

import numpy as np

from singe.core.backend import Array


class History:
    """The two-loop recursion, with each loop as a few matrix products.

    A loop solves a triangular system in the products `steps[i] . changes[j]`, for i no newer than
    j. That matrix's inverse is kept: a new pair adds a column to it, and the oldest pair takes its
    row and column away. So the pairs may lie in any order, and a new one overwrites the oldest.
    """

    def __init__(self, capacity: int, size: int) -> None:
        self._steps = np.empty((capacity, size))
        self._changes = np.empty((capacity, size))
        self._curvatures = np.empty(capacity)
        self._inverse = np.zeros((capacity, capacity))
        self._scale = 1.0
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, len(self._steps))

    def clear(self) -> None:
        self._added = 0

    def add(self, step: Array, change: Array) -> None:
        """A pair without positive curvature is left out, so that every direction leads down."""
        curvature, square = dot(step, change), dot(change, change)
        if not (square > 0 and 0 < curvature / square < math.inf):
            return
        row = self._added % len(self._steps)
        self._added += 1
        count = len(self)
        self._steps[row], self._changes[row], self._curvatures[row] = step, change, curvature
        inverse = self._inverse[:count, :count]
        inverse[row] = inverse[:, row] = 0
        inverse[:, row] = _times(inverse, _times(self._steps[:count], change)) / -curvature
        inverse[row, row] = 1 / curvature
        self._scale = curvature / square

    def direction(self, gradient: Array) -> Array:
        """The quasi-Newton step. Without a history, a step of length 1 down the gradient."""
        if not (count := len(self)):
            unit: Array = gradient / abs(gradient).max()  # so that no square overflows
            return unit / -math.sqrt(dot(unit, unit))
        steps, changes = self._steps[:count], self._changes[:count]
        inverse = self._inverse[:count, :count]
        alphas = _times(inverse, _times(steps, gradient))
        scaled = self._scale * (gradient - _times(changes.T, alphas))
        weights = _times(inverse.T, self._curvatures[:count] * alphas - _times(changes, scaled))
        return -(scaled + _times(steps.T, weights))


# Not through BLAS: its sums depend on its threads, which go on spinning while the loss is computed.


def dot(a: Array, b: Array) -> float:
    return float(np.einsum("i,i", a, b))


def _times(matrix: Array, vector: Array) -> Array:
    product: Array = np.einsum("ij,j->i", matrix, vector)
    return product
