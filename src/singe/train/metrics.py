"""Metrics. Each is measured as sums, and divided once at the end."""

from __future__ import annotations

import abc
import math
from collections.abc import Mapping
from typing import Any

from singe.core import dtypes
from singe.core.errors import ArgumentTypeError, ShapeError
from singe.tensor import checks, conversion
from singe.tensor.base import Operand, Tensor
from singe.train.output import Output
from singe.train.steps import IGNORED_LABEL


class Metric(abc.ABC):
    """A number that describes an epoch. It appears in the history as `train/<name>`."""

    name: str
    higher_is_better: bool

    @abc.abstractmethod
    def measure(self, output: Output) -> Mapping[str, Operand]:
        """The sums for one batch. This runs inside the compiled step, so use tensor operations."""

    @abc.abstractmethod
    def compute(self, sums: Mapping[str, Any]) -> float:
        """The value, from the sums of all batches as NumPy float64 numbers or arrays."""


class Loss(Metric):
    """The mean loss, with each batch weighed by its count. A learner always measures it."""

    name = "loss"
    higher_is_better = False

    def measure(self, output: Output) -> Mapping[str, Operand]:
        count = 1 if output.count is None else output.count
        return {"total": conversion.widen(output.loss) * count, "count": count}

    def compute(self, sums: Mapping[str, Any]) -> float:
        return _ratio(sums["total"], sums["count"])


class Accuracy(Metric):
    """The share of right predictions, among the targets that are not `ignore_index`.

    Predictions and targets are each labels, or scores with the classes along the last axis.
    """

    name = "accuracy"
    higher_is_better = True

    def __init__(self, *, ignore_index: int = IGNORED_LABEL) -> None:
        self.ignore_index = checks.integer("Accuracy", "ignore_index", ignore_index)

    def measure(self, output: Output) -> Mapping[str, Operand]:
        predicted = _labels("predictions", output.predictions)
        expected = _labels("targets", output.targets)
        if predicted.shape != expected.shape:
            raise ShapeError(
                f"Accuracy: predictions of shape {output.predictions.shape} don't fit targets of "
                f"shape {output.targets.shape}. The classes go along the last axis."
            )
        counted = expected != self.ignore_index
        return {"right": ((predicted == expected) & counted).sum(), "count": counted.sum()}

    def compute(self, sums: Mapping[str, Any]) -> float:
        return _ratio(sums["right"], sums["count"])


def _labels(role: str, values: Any) -> Tensor:
    if not isinstance(values, Tensor):
        raise ArgumentTypeError(
            f"Accuracy: {role} must be a tensor, got {type(values).__name__}. "
            "Return train.Output(loss, predictions, targets) from the step."
        )
    if not values.dtype.is_float:
        return values.astype(dtypes.int64)
    if values.ndim < 2 or values.shape[-1] < 2:
        raise ShapeError(
            f"Accuracy: float {role} are scores for two or more classes, but have shape "
            f"{values.shape}. Give labels as ints or bools, such as `logit > 0`."
        )
    return values.argmax(-1)


def _ratio(total: float, count: float) -> float:
    return float(total / count) if count else math.nan
