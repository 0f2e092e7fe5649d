"""The last steps and changes of the gradient, which stand for the inverse of the Hessian.

No product goes through BLAS: its sums depend on its threads, which go on spinning while the loss
is computed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable

import numpy as np

from singe.core import dtypes
from singe.core.backend import Array
from singe.core.dtypes import DType
from singe.graph import tracing
from singe.tensor.base import Tensor, adopt
from singe.transforms.jit.function import jit

_BLOCK = 16
"""The products take this many rows at a time, of which some may be 0: a new shape takes a plan."""


class History:
    """The two-loop recursion, with each loop as a few matrix products in float64.

    A loop solves a triangular system in the products `steps[i] . changes[j]`, for i no newer than
    j. That matrix's inverse is kept: a new pair adds a column to it, and the oldest pair takes its
    row and column away. So the pairs may lie in any order, and a new one overwrites the oldest.
    """

    def __init__(self, capacity: int, size: int, dtype: DType) -> None:
        """The pairs are stored in `dtype`. Reading them is most of an iteration's own cost."""
        self._steps = np.zeros((capacity, size), dtype.numpy)
        self._changes = np.zeros((capacity, size), dtype.numpy)
        self._curvatures = np.zeros(capacity)
        self._inverse = np.zeros((capacity, capacity))
        self._scale = 1.0
        self._added = 0
        self._solve, self._two_loops = _programs(dtypes.default_float(), tracing.thread.autocast)

    def __bool__(self) -> bool:
        return bool(self._added)

    def _rows(self) -> slice:
        return slice(math.ceil(self._added / _BLOCK) * _BLOCK)

    def add(self, step: Array, change: Array) -> None:
        """A pair without positive curvature is left out, so that every direction leads down."""
        curvature, square = dot(step, change), dot(change, change)
        if not (square > 0 and 0 < curvature / square < math.inf):
            return
        row = self._added % len(self._steps)
        self._added += 1
        rows = self._rows()
        self._steps[row], self._changes[row], self._curvatures[row] = step, change, curvature
        inverse = self._inverse[rows, rows]
        inverse[row] = inverse[:, row] = 0
        inverse[:, row] = _run(self._solve, inverse, self._steps[rows], change) / -curvature
        inverse[row, row] = 1 / curvature
        self._scale = curvature / square

    def direction(self, gradient: Array) -> Array:
        """The quasi-Newton step. Without a history, a step of length 1 down the gradient."""
        if not self:
            unit: Array = gradient / abs(gradient).max()  # so that no square overflows
            return unit / -math.sqrt(dot(unit, unit))
        rows = self._rows()
        pairs = self._steps[rows], self._changes[rows], self._curvatures[rows]
        inverse, scale = self._inverse[rows, rows], np.array(self._scale)
        return _run(self._two_loops, inverse, *pairs, gradient, scale)


def dot(a: Array, b: Array) -> float:
    return float(np.einsum("i,i", a, b))


def _run(program: Callable[..., Tensor], *arrays: Array) -> Array:
    """The arrays are not copied. Their tensors are gone before they change."""
    return program(*[adopt(array, "cpu") for array in arrays]).numpy()


@functools.cache
def _programs(*_precisions: Hashable) -> list[Callable[..., Tensor]]:
    """Separate ones for each setting that picks a program, so that compiling causes no warning."""
    rows = "count", "size"
    shared = {"inverse": ("count", "count"), "steps": rows, "vector": ("size",)}
    return [
        jit(_solve, free_axes=shared),
        jit(_two_loops, free_axes={**shared, "changes": rows, "curvatures": ("count",)}),
    ]


def _solve(inverse: Tensor, steps: Tensor, vector: Tensor) -> Tensor:
    return _dots(inverse, _dots(steps, vector))


def _two_loops(
    inverse: Tensor,
    steps: Tensor,
    changes: Tensor,
    curvatures: Tensor,
    vector: Tensor,
    scale: Tensor,
) -> Tensor:
    alphas = _solve(inverse, steps, vector)
    scaled = scale * (vector - _combined(changes, alphas))
    weights = _combined(inverse, curvatures * alphas - _dots(changes, scaled))
    return -(scaled + _combined(steps, weights))


# Unlike `@`, these convert float32 rows as they read them.


def _dots(rows: Tensor, vector: Tensor) -> Tensor:
    return (rows * vector).sum(1)


def _combined(rows: Tensor, weights: Tensor) -> Tensor:
    return (rows * weights[:, None]).sum(0)
