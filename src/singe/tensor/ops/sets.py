"""Unique values, membership tests and the indices of nonzero elements.

Except for `isin`, the result's shape depends on the values, so these cannot be compiled.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from singe.core import dtypes
from singe.core.backend import Array
from singe.core.errors import ShapeError
from singe.core.keywords import explain_keywords
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor, adopt
from singe.tensor.ops import arithmetic, creation, manipulation, promotion, selection, sorting


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def unique_all(x: Tensor, /) -> UniqueAll:
    """The distinct values, their first indices in the flat `x`, the inverse indices, and counts.

    The values ascend, and every NaN is distinct.
    """
    return _unique("unique_all", x)


def unique_values(x: Tensor, /) -> Tensor:
    """The distinct values, ascending."""
    return _unique("unique_values", x).values


def unique_counts(x: Tensor, /) -> UniqueCounts:
    """The distinct values, ascending, and how often each occurs."""
    found = _unique("unique_counts", x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Tensor, /) -> UniqueInverse:
    """The distinct values, ascending, and the indices into them that rebuild `x`."""
    found = _unique("unique_inverse", x)
    return UniqueInverse(found.values, found.inverse_indices)


def _unique(name: str, x: Tensor) -> UniqueAll:
    array = _values(name, x, "Use singe.sort or singe.one_hot, or call it outside.")
    found = np.unique(array.reshape(-1), True, True, True, equal_nan=False)
    first, inverse, counts = (_indices(part, x) for part in found[1:])
    values = selection.take_valid(manipulation.flatten(x), first, 0)
    return UniqueAll(values, first, inverse.reshape(x.shape), counts)


def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """The indices of the elements that aren't zero: a vector for each axis."""
    array = _values("nonzero", x, "Use singe.where or singe.count_nonzero, or call it outside.")
    if not x.ndim:
        raise ShapeError("nonzero: a zero-dimensional tensor has no indices.")
    return tuple(_indices(part, x) for part in array.nonzero())


@explain_keywords
def isin(x1: Operand, x2: Operand, /, *, invert: bool = False) -> Tensor:
    """Whether each element of x1 is among those of x2."""
    values, members = (x.detach() for x in promotion.unify("isin", x1, x2))
    if not members.size:
        return creation.full_like(values, bool(invert), dtype=dtypes.bool_)
    table = sorting.sort(manipulation.flatten(members))
    place = arithmetic.minimum(sorting.searchsorted(table, values), table.size - 1)
    found = selection.take_valid(table, place, 0) == values
    return ~found if invert else found


def _values(name: str, x: Tensor, instead: str) -> Array:
    checks.tensors(name, x)
    return checks.concrete_values(name, x, instead).astype(
        dtypes.widened(x.dtype).numpy, copy=False
    )


def _indices(array: Array, beside: Tensor) -> Tensor:
    return adopt(np.ascontiguousarray(array, np.int64), beside.device)
