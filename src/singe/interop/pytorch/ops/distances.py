"""Distances between pairs of rows."""

from __future__ import annotations

import numpy as np

from singe.graph.free_sizes import pinned
from singe.interop.pytorch.ops.table import op
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, selection, statistics


@op("_cdist_forward")
def between_sets(a: Tensor, b: Tensor, p: float, _compute_mode: int | None) -> Tensor:
    return statistics.vector_norm(a[..., :, None, :] - b[..., None, :, :], axis=-1, ord=p)


@op("_pdist_forward")
def within_a_set(x: Tensor, p: float = 2) -> Tensor:
    pairs = np.triu_indices(pinned(x.shape[0]), 1)
    a, b = (selection.take_valid(x, creation.tensor(rows), 0) for rows in pairs)
    return statistics.vector_norm(a - b, axis=-1, ord=p)
