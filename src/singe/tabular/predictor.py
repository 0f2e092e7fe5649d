"""A trained model with the encoding of its columns."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from singe.core import dtypes
from singe.core.backend import Array
from singe.core.errors import FormatError
from singe.data import randomness
from singe.tabular.cells import Columns
from singe.tabular.encoding import Encoded, Encoding
from singe.tabular.network import Architecture, TableModel
from singe.tensor.ops import creation
from singe.transforms.jit.function import jit

_VERSION = 1
_ROWS_COMPUTED = 128
_ROWS_READ = 7 * _ROWS_COMPUTED
"""No power of two, at which transposing the columns would thrash the cache."""


@dataclasses.dataclass(frozen=True, eq=False)
class Predictor:
    encoding: Encoding
    model: TableModel

    def predict(self, table: Columns) -> Array:
        """Probabilities or values, as float64 [rows, outputs]."""
        model, encoded = self.model.valid(), self.encoding.encode(table)
        results = np.empty((encoded.rows, model.sizes.outputs))
        for rows, result in in_blocks(TableModel.__call__, model, encoded):
            results[rows] = result.numpy()[: rows.stop - rows.start]
        return results

    def describe(self) -> dict[str, Any]:
        """All but the model's tensors, as plain data for JSON."""
        return {
            "version": _VERSION,
            "encoding": self.encoding.to_dict(),
            "architecture": self.model.sizes.to_dict(),
        }

    @classmethod
    def untrained(cls, description: Mapping[str, Any]) -> Self:
        """The inverse of `describe`, with a model to load the tensors into."""
        if description.get("version") != _VERSION:
            raise FormatError(
                f"this table model has format {description.get('version')!r}, and this singe reads "
                f"format {_VERSION}. Upgrade singe to open it."
            )
        with randomness.isolated("table"):
            model = TableModel(Architecture.from_dict(description["architecture"]))
        return cls(Encoding.from_dict(description["encoding"]), model.valid())

    @classmethod
    def _restored(cls, description: Mapping[str, Any], arrays: Mapping[str, Array]) -> Self:
        blank = cls.untrained(description)
        tensors = {
            path: creation.tensor(x, dtypes.from_numpy(x.dtype)) for path, x in arrays.items()
        }
        return cls(blank.encoding, blank.model.replace(tensors))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds plain data with a version, and names no device."""
        arrays = {path: x.numpy() for path, x in self.model.tensors().items()}
        return self._restored, (self.describe(), arrays)


def in_blocks(
    method: Callable[..., Any], model: TableModel, encoded: Encoded
) -> Iterator[tuple[slice, Any]]:
    """Apply `method(model, numbers, codes)`, and yield each block's rows and result.

    The last block is padded to the size of the others. So one program serves any number of rows,
    and a row's result has the same bits whichever rows it comes with.
    """
    device, compiled = model.devices()[0], _compiled(method, model.sizes)
    for start in range(0, encoded.rows, _ROWS_READ):
        numbers, codes = encoded.matrices(slice(start, start + _ROWS_READ))
        for first in range(0, len(numbers), _ROWS_COMPUTED):
            count = min(_ROWS_COMPUTED, len(numbers) - first)
            rows: slice | Array = slice(first, first + count)
            if count < _ROWS_COMPUTED:
                rows = first + np.arange(_ROWS_COMPUTED) % count
            block = creation.tensor(numbers[rows], dtypes.float64, device)
            result = compiled(model, block, creation.tensor(codes[rows], device=device))
            yield slice(start + first, start + first + count), result


@functools.lru_cache(maxsize=32)
def _compiled(method: Callable[..., Any], _: Architecture) -> Callable[..., Any]:
    """One for each architecture, since `jit` warns of a function with many programs."""
    return jit(lambda model, numbers, codes: method(model, numbers, codes))
