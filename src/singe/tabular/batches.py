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
    valid = None
    if held_out.size:
        valid = data.ArrayDataset(*_padded([x[held_out] for x in arrays], size))
    rows = _TrainingRows(_padded([*arrays, is_held_out], size), valid, len(held_out))
    training = data.DataLoader(rows, size, shuffle=True, seed=seed)
    return training, None if valid is None else data.DataLoader(valid, size)


class _TrainingRows(data.ArrayDataset):
    """Adds held-out rows to each batch. They follow from its indices, so a run can be resumed."""

    def __init__(self, arrays: list[Array], valid: data.ArrayDataset | None, count: int) -> None:
        super().__init__(*arrays)
        self._valid, self._count = valid, count

    def _batch(self, indices: Array, device: str | None) -> tuple[Any, ...]:
        batch = super()._batch(indices, device)
        if self._valid is None:
            return batch
        return *batch, *self._valid._batch(indices[:_HELD_OUT_PER_BATCH] % self._count, device)


def _padded(arrays: list[Array], size: int) -> list[Array]:
    """Rows of weight 0 fill the last batch. The mean weight becomes 1."""
    spare = -len(arrays[0]) % size
    arrays = [np.pad(x, [(0, spare), *[(0, 0)] * (x.ndim - 1)]) for x in arrays]
    arrays[_WEIGHTS] /= arrays[_WEIGHTS].mean(dtype=np.float64)
    return arrays
