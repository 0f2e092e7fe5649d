"""Chooses the rows that each member holds out, and makes batches that all have one shape."""

from __future__ import annotations

from typing import Any

import numpy as np

from singe import data
from singe.core.backend import Array
from singe.tabular import recipe

_LEAST_ROWS_VALIDATED = 24
_LEAST_ROWS_OF_CLASS = 3
_HELD_OUT_PER_BATCH = 16
_ENOUGH_TO_SHARE = 3_000
"""The gains would flatter fewer rows, so those are split between them and validation."""
HELD_OUT = "held_out_"
"""In a training batch, it starts the names of the parts of the held-out rows."""


def held_out(labels: Array, settings: recipe.Settings, rng: np.random.Generator) -> Array:
    """The rows that each member holds out, as [rows, members], with the classes in proportion."""
    counts = np.bincount(labels)
    rows = rng.permutation(np.flatnonzero(counts[labels] >= _LEAST_ROWS_OF_CLASS))
    each = recipe.held_out_rows(settings, len(rows)) if len(rows) >= _LEAST_ROWS_VALIDATED else 0
    # Spread each class evenly over the order, so that any stretch of it is stratified.
    rows = rows[np.argsort(labels[rows], kind="stable")]
    within = np.arange(len(rows)) - np.searchsorted(labels[rows], labels[rows])
    rows = rows[np.argsort((within + 0.5) / counts[labels[rows]], kind="stable")]
    return np.resize(rows, (settings.n_estimators, each)).T


def loaders(
    parts: dict[str, Array], held_out: Array, size: int, seed: int
) -> tuple[data.DataLoader, data.DataLoader | None]:
    """For training, and for validation if any rows are held out. `parts` includes "weights"."""
    if not held_out.size:
        return data.DataLoader(_Rows(parts, size), size, shuffle=True, seed=seed), None
    for_gains = for_validation = held_out
    if len(held_out) > 1 and held_out.size < _ENOUGH_TO_SHARE:
        for_gains, for_validation = np.array_split(held_out, 2)
    is_held_out = np.zeros((len(parts["weights"]), held_out.shape[1]), bool)
    is_held_out[held_out, np.arange(held_out.shape[1])] = True
    gains = _Rows({name: x[for_gains] for name, x in parts.items()}, 1)
    valid = _Rows({name: x[for_validation] for name, x in parts.items()}, size)
    training = _Rows(parts | {"is_held_out": is_held_out}, size, gains)
    return data.DataLoader(training, size, shuffle=True, seed=seed), data.DataLoader(valid, size)


class _Rows(data.ArrayDataset):
    """Gives each batch as a dict, without the parts that have no columns.

    Rows of weight 0 fill the last batch, and the mean weight is 1. Which rows of `held_out` come
    with a batch follows from its indices, so a run can be resumed.
    """

    def __init__(self, parts: dict[str, Array], size: int, held_out: _Rows | None = None) -> None:
        spare = -len(parts["weights"]) % size
        padded = {
            name: np.pad(x, [(0, spare), *[(0, 0)] * (x.ndim - 1)])
            for name, x in parts.items()
            if x.size
        }
        if total := padded["weights"].mean(dtype=np.float64):
            padded["weights"] /= total
        super().__init__(*padded.values())
        self._names, self._held_out = list(padded), held_out

    def _batch(self, indices: Array, device: str | None) -> Any:
        batch = dict(zip(self._names, super()._batch(indices, device), strict=True))
        if self._held_out is not None:
            chosen = indices[:_HELD_OUT_PER_BATCH] % len(self._held_out)
            batch |= {
                HELD_OUT + name: x for name, x in self._held_out._batch(chosen, device).items()
            }
        return batch
