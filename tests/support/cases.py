"""A row of the table of ops."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    name: str
    op: Callable
    reference: Callable
    """Takes and gives NumPy arrays."""
    shapes: list
    low: float = -2.0
    high: float = 2.0
    smooth: bool = True
    """Whether the result is a float with a gradient."""

    def __str__(self):
        return self.name

    def arrays(self, rng):
        return [rng.uniform(self.low, self.high, shape).astype(np.float32) for shape in self.shapes]
