"""The error function, which NumPy lacks: Taylor series about the nearest point of a grid."""

import functools
import math

import numpy as np

from singe.core.backend import Array

_POINTS_PER_UNIT = 128
_SATURATED = 6  # erf rounds to 1 from here on, even in float64
_TERMS = {4: 4, 8: 9}  # by item size: enough for the last bit, 1/256 away from a grid point


@functools.cache
def _coefficients(itemsize: int) -> Array:
    """Row n holds the nth derivative over n! at each grid point."""
    grid = np.arange(_SATURATED * _POINTS_PER_UNIT + 1) / _POINTS_PER_UNIT
    derivatives = [
        np.array([math.erf(point) for point in grid]),
        2 / math.sqrt(math.pi) * np.exp(-grid * grid),
    ]
    for n in range(1, _TERMS[itemsize] - 1):
        # From differentiating erf'' = -2x erf'.
        derivatives.append(-2 * grid * derivatives[n] - 2 * (n - 1) * derivatives[n - 1])
    return np.array([row / math.factorial(n) for n, row in enumerate(derivatives)], f"f{itemsize}")


def erf(x: Array) -> Array:
    distance = np.minimum(np.abs(x), _SATURATED)
    nearest = np.rint(distance * _POINTS_PER_UNIT)
    offset = distance - nearest / _POINTS_PER_UNIT
    index = nearest.astype(np.intp)
    *rows, last = _coefficients(x.itemsize)
    total = last.take(index, mode="clip")  # a NaN has no valid index, and survives in `offset`
    for row in reversed(rows):
        total = total * offset + row.take(index, mode="clip")
    result: Array = np.copysign(total, x)
    return result
