"""Metrics of predicted numbers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from singe.core.errors import (
    ShapeError,
)
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import conversion
from singe.train.metrics.base import BuiltinMetric
from singe.train.output import Output


class MAE(BuiltinMetric):
    """The mean absolute error over all elements. Predictions and targets have one shape."""

    name = "mae"
    higher_is_better = False

    def measure(self, output: Output) -> Mapping[str, Operand]:
        errors = _errors(self._title, *self._tensors(output))
        return {"total": abs(errors).sum(), "count": errors.size}


class RMSE(BuiltinMetric):
    """The root mean squared error over all elements. Predictions and targets have one shape."""

    name = "rmse"
    higher_is_better = False

    def measure(self, output: Output) -> Mapping[str, Operand]:
        errors = _errors(self._title, *self._tensors(output))
        return {"total": (errors * errors).sum(), "count": errors.size}

    def compute(self, sums: Mapping[str, Any]) -> float:
        return math.sqrt(super().compute(sums))


def _errors(title: str, predictions: Tensor, targets: Tensor) -> Tensor:
    if predictions.shape != targets.shape:
        raise ShapeError(
            f"{title}: predictions of shape {predictions.shape} need targets of that shape, got "
            f"{targets.shape}. A metric never broadcasts: reshape one of them."
        )
    # Unsigned ints would wrap around, and half precision would overflow when squared.
    wide = [conversion.widen(conversion.as_float(title, x)) for x in (predictions, targets)]
    return wide[0] - wide[1]
