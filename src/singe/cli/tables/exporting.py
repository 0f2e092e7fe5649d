"""A table's model as another program calls it: with one value for each column."""

from __future__ import annotations

import itertools

import numpy as np

from singe import nn
from singe.core import dtypes
from singe.core.backend import Array
from singe.core.errors import OutOfRangeError
from singe.tabular import Predictor
from singe.tabular.encoding import PERIODS
from singe.tensor.base import Tensor
from singe.tensor.ops import along_axis, creation, logic, movement


class RowModel(nn.Module):
    """float64 numbers and int32 categories, each [rows, columns] -> float64 [rows, outputs].

    A time is in seconds since 1970, and a missing number is NaN. A category is its position in its
    column's list, or -1 for any other.
    """

    def __init__(self, predictor: Predictor) -> None:
        self.model, self.encoding = predictor.model, predictor.encoding

    def labels(self) -> dict[str, list[str] | list[list[str]]]:
        columns = self.encoding.columns
        coded = [column for column in columns if column.has_codes]
        return {
            "number_columns": [x.name for x in columns if x.numbers and x.kind != "empty"],
            "category_columns": [column.name for column in coded],
            "categories": [list(column.categories) for column in coded],
        }

    def examples(self) -> list[Array | Tensor | None]:
        """An input that would have no column is left out."""
        numbers, categories = len(self.labels()["number_columns"]), self.encoding.coded
        return [
            creation.zeros((1, numbers), dtype=dtypes.float64) if numbers else None,
            np.full((1, categories), -1, np.int32) if categories else None,
        ]

    def forward(self, numbers: Tensor | None, categories: Tensor | None) -> dict[str, Tensor]:
        rows = next(x for x in (numbers, categories) if x is not None).shape[0]
        if numbers is None:
            numbers = creation.zeros((rows, 0), dtype=dtypes.float64)
        codes = creation.zeros((rows, 0), dtype=dtypes.int32)
        results = self.model(
            self._numbers(numbers), codes if categories is None else self._codes(categories)
        )
        return {"probabilities" if self.model.sizes.is_classifier else "prediction": results}

    def _numbers(self, given: Tensor) -> Tensor:
        """As `Encoding.encode` makes them. Neighbours of one kind are taken as one slice."""
        parts, start = [given[:, :0]], 0
        columns = (column for column in self.encoding.columns if column.numbers)
        for kind, group in itertools.groupby(columns, lambda column: column.kind):
            count = len(list(group))
            if kind == "empty":
                parts.append(creation.full((given.shape[0], count), np.nan, dtype=given.dtype))
                continue
            part, start = given[:, start : start + count], start + count
            if kind == "time":
                phases = part[..., None] % creation.tensor(PERIODS, given.dtype)
                part = movement.concat([part[..., None], phases], axis=2)
                part = part.reshape(given.shape[0], count * (1 + len(PERIODS)))
            parts.append(part)
        return movement.concat(parts, axis=1)

    def _codes(self, given: Tensor) -> Tensor:
        counts = [len(x.categories) for x in self.encoding.columns if x.has_codes]
        is_wrong = (given < -1) | (given >= creation.tensor(counts, given.dtype))
        along_axis.require_none(is_wrong, given, _no_such_category)
        firsts = creation.tensor(self.encoding.first_codes, given.dtype)
        # ONNX makes no checks, and must not take it for a category of the next column.
        return firsts + logic.where(is_wrong, 0, given + 1)


def _no_such_category(position: int) -> Exception:
    return OutOfRangeError(
        f"categories: {position} is no position in its column's list. Give -1 for any other value."
    )
