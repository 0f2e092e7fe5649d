"""A row of the table of ops."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import singe


class Case(NamedTuple):
    name: str
    """The function that the row covers, then perhaps a dash and a variant."""
    op: Callable
    reference: Callable
    """Takes and gives NumPy arrays."""
    shapes: list
    low: float = -2.0
    high: float = 2.0
    smooth: bool = True
    """Whether the result is a float with a gradient."""
    kinds: str = "fi"
    """What the operands may be, the usual first: floats, ints, bools."""
    edges: tuple = ()
    """More lists of shapes, for empty and zero-dimensional operands."""
    special: bool = True
    """Whether the reference treats NaN and infinity as singe does."""
    one_op: bool = True
    """Whether half precision is rounded only once."""

    def __str__(self):
        return self.name

    def arrays(self, rng, dtype=None, shapes=None):
        dtype = dtype or {"f": singe.float32, "i": singe.int64, "b": singe.bool}[self.kinds[0]]
        return [
            np.asarray(self._values(rng, dtype, shape)).astype(dtype.numpy)
            for shape in (self.shapes if shapes is None else shapes)
        ]

    def _values(self, rng, dtype, shape):
        if dtype.is_float:
            return rng.uniform(self.low, self.high, shape)
        if dtype.is_int:
            least = 1 if self.low > 0 else -4 if dtype.is_signed else 0
            return rng.integers(least, 6, shape)
        return rng.random(shape) < 0.5


def both(name, expression, *shapes, **options):
    """An expression `(xp, *operands)` that means the same with singe or NumPy as `xp`."""
    sides = (functools.partial(expression, xp) for xp in (singe, np))
    return Case(name, *sides, shapes, **options)


def same(name, function, *shapes, **options):
    """An expression that means the same for tensors and for arrays."""
    return Case(name, function, function, shapes, **options)


def like_torch(name, op, reference, *shapes, **options):
    import torch

    def on_arrays(*arrays):
        result = reference(*map(torch.tensor, arrays))
        return [y.numpy() for y in result] if isinstance(result, tuple) else result.numpy()

    return Case(name, op, on_arrays, shapes, **options)
