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
_WEIGHTS = 4
"""Their place in a batch, after the inputs and the targets."""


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
    arrays: list[Array], held_out: Array, size: int, seed: int
) -> tuple[data.DataLoader, data.DataLoader | None]:
    """For training, and for validation if any rows are held out."""
    is_held_out = np.zeros((len(arrays[0]), held_out.shape[1]), bool)
    is_held_out[held_out, np.arange(held_out.shape[1])] = True
    for_gains = for_validation = held_out
    if len(held_out) > 1 and held_out.size < _ENOUGH_TO_SHARE:
        for_gains, for_validation = np.array_split(held_out, 2)
    gains = valid = None
    if held_out.size:
        gains = data.ArrayDataset(*_padded([x[for_gains] for x in arrays], 1))
        rows = data.ArrayDataset(*_padded([x[for_validation] for x in arrays], size))
        valid = data.DataLoader(rows, size)
    rows = _TrainingRows(_padded([*arrays, is_held_out], size), gains)
    return data.DataLoader(rows, size, shuffle=True, seed=seed), valid


class _TrainingRows(data.ArrayDataset):
    """Adds held-out rows to each batch. They follow from its indices, so a run can be resumed."""

    def __init__(self, arrays: list[Array], held_out: data.ArrayDataset | None) -> None:
        super().__init__(*arrays)
        self._held_out = held_out

    def _batch(self, indices: Array, device: str | None) -> tuple[Any, ...]:
        batch = super()._batch(indices, device)
        if self._held_out is None:
            return batch
        chosen = indices[:_HELD_OUT_PER_BATCH] % len(self._held_out)
        return *batch, *self._held_out._batch(chosen, device)


def _padded(arrays: list[Array], size: int) -> list[Array]:
    """Rows of weight 0 fill the last batch. The mean weight becomes 1."""
    spare = -len(arrays[0]) % size
    arrays = [np.pad(x, [(0, spare), *[(0, 0)] * (x.ndim - 1)]) for x in arrays]
    arrays[_WEIGHTS] /= arrays[_WEIGHTS].mean(dtype=np.float64)
    return arrays
