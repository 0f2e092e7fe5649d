"""Choosing some of a dataset's items: by index, or at random from a seed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from singe.core.backend import Array
from singe.core.callsite import warn
from singe.core.errors import ArgumentError, ArgumentTypeError, OutOfRangeError, ShapeError
from singe.data import randomness
from singe.data.dataset import Dataset, require_dataset, require_flag
from singe.data.transforms import Subset
from singe.tensor import checks


def subset(dataset: Dataset, indices: Any) -> Subset:
    """The items at these indices, in that order. A slice or a mask of bools works too."""
    require_dataset("data.subset", dataset)
    count = len(dataset)
    if isinstance(indices, slice):
        return Subset(dataset, np.arange(*indices.indices(count)))
    array = _row("data.subset", "indices", indices, kinds="biu", of="ints or bools")
    if array.dtype.kind == "b":
        require_one_each("data.subset", "the mask", array, count)
        return Subset(dataset, np.flatnonzero(array))
    if (outside := array[(array < -count) | (array >= count)]).size:
        raise OutOfRangeError(f"data.subset: there is no item {outside[0]} among {count}.")
    return Subset(dataset, array.astype(np.int64) % max(count, 1))


def split(dataset: Dataset, fractions: Sequence[float], *, seed: int = 0) -> list[Subset]:
    """Shuffled parts that hold each item once. `fractions` sum to 1, or are counts of items."""
    require_dataset("data.split", dataset)
    seed, count = checks.integer("data.split", "seed", seed), len(dataset)
    shares = _row("data.split", "fractions", fractions, kinds="iuf", of="numbers, as [0.9, 0.1]")
    _require_weights("data.split", "fractions", shares)
    if shares.dtype.kind != "f" and shares.sum() == count:
        sizes = shares.astype(np.int64)
    elif math.isclose(shares.sum(), 1, abs_tol=1e-6):
        sizes = _apportioned(count, shares.astype(np.float64))
    else:
        raise ArgumentError(
            f"data.split: {shares.tolist()} sum to {shares.sum():g}. Give fractions that sum to 1, "
            f"or counts that sum to the {count} items."
        )
    if ((sizes == 0) & (shares > 0)).any():
        warn(f"data.split: a part is empty: {count} items split into {sizes.tolist()}.")
    order = randomness.permutation(count, "split", seed)
    edges = itertools.pairwise([0, *np.cumsum(sizes)])
    return [Subset(dataset, order[start:stop]) for start, stop in edges]


def sample(
    dataset: Dataset, count: int, *, replace: bool = False, weights: Any = None, seed: int = 0
) -> Subset:
    """`count` items, drawn once from `seed`. With `replace` an item can be drawn again.

    `weights` has a number for each item, in proportion to its chance.
    """
    require_dataset("data.sample", dataset)
    count = checks.integer("data.sample", "count", count, least=0)
    seed = checks.integer("data.sample", "seed", seed)
    replace = require_flag("data.sample", "replace", replace)
    chances = np.ones(len(dataset))
    if weights is not None:
        chances = one_for_each("data.sample", "weights", weights, len(dataset))
    possible = np.flatnonzero(chances)
    if count > len(possible) and not (replace and len(possible)):
        raise ArgumentError(
            f"data.sample: cannot draw {count} of {len(possible)} items"
            f"{'' if weights is None else ' that have a weight'}."
            f"{' Pass replace=True to allow repeats.' if len(possible) else ''}"
        )
    if not count:
        return Subset(dataset, possible[:0])
    chances = chances[possible] / chances.max()  # so that their sum cannot overflow
    if replace:
        chosen = randomness.weighted(chances, count, "sample", seed)
    else:
        # Weighted sampling without replacement: keep the smallest keys Exponential(1) / weight.
        waits = -np.log(randomness.uniform(len(chances), "sample", seed))
        with np.errstate(over="ignore", divide="ignore"):
            chosen = np.argsort(waits / chances, kind="stable")[:count]
    return Subset(dataset, possible[chosen])


def one_for_each(name: str, role: str, values: Any, count: int) -> Array:
    """A float64 copy of a number for each of `count` items, each finite and not negative."""
    array = _row(name, role, values, kinds="biuf", of="numbers").astype(np.float64)
    require_one_each(name, role, array, count)
    _require_weights(name, role, array)
    return array


def require_one_each(name: str, role: str, array: Array, count: int) -> None:
    if len(array) != count:
        raise ShapeError(
            f"{name}: there are {count} items, but {len(array)} entries in {role}. "
            "Give one for each item, in the dataset's order."
        )


def _apportioned(count: int, shares: Array) -> Array:
    """Part sizes that sum to `count`, by the largest remainder method."""
    exact = shares / shares.sum() * count
    sizes: Array = exact.astype(np.int64)
    sizes[np.argsort(sizes - exact, kind="stable")[: count - sizes.sum()]] += 1
    return sizes


def _row(name: str, role: str, values: Any, *, kinds: str, of: str) -> Array:
    try:
        array = np.asarray(values)
    except ValueError:  # lists of unequal lengths
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in kinds):
        raise ArgumentTypeError(f"{name}: {role} must be a list of {of}, got {values!r:.80}.")
    return array


def _require_weights(name: str, role: str, array: Array) -> None:
    if (wrong := np.flatnonzero(~np.isfinite(array) | (array < 0))).size:
        raise ArgumentError(
            f"{name}: {role} must be finite and not negative, got {array[wrong[0]]} at index "
            f"{wrong[0]}."
        )
