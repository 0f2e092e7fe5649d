"""The `Metric` base class and the loss metric."""

from __future__ import annotations

import abc
import math
from collections.abc import Mapping
from typing import Any

from singe.core.errors import (
    ArgumentError,
    ArgumentTypeError,
)
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import conversion
from singe.train.output import Output


class Metric(abc.ABC):
    """A number that describes an epoch. It appears in the history as `train/<name>`."""

    name: str
    """Its key in the history, after `train/` or `valid/`."""
    higher_is_better: bool
    """Whether higher values are better, when this is the learner's `monitor`."""

    @abc.abstractmethod
    def measure(self, output: Output) -> Mapping[str, Operand]:
        """The sums for one batch. This runs inside the compiled step, so use tensor operations."""

    @abc.abstractmethod
    def compute(self, sums: Mapping[str, Any]) -> float:
        """The value, from the sums of all batches as NumPy float64 numbers or arrays."""


class Loss(Metric):
    """The mean loss, with each batch weighted by its count. A learner always measures it."""

    name = "loss"
    higher_is_better = False

    def measure(self, output: Output) -> Mapping[str, Operand]:
        count = 1 if output.count is None else output.count
        return {"total": conversion.widen(output.loss) * count, "count": count}

    def compute(self, sums: Mapping[str, Any]) -> float:
        return _ratio(sums["total"], sums["count"])


class BuiltinMetric(Metric):
    """The base of singe's own metrics: it takes a `name`, and computes `total / count`."""

    def __init__(self, *, name: str | None = None) -> None:
        self._title = type(self).__name__
        if not isinstance(name, str | None):
            raise ArgumentTypeError(f"{self._title}: name must be a string, got {name!r}.")
        if name == "":
            raise ArgumentError(f"{self._title}: name must not be empty.")
        self.name = name or self.name

    def compute(self, sums: Mapping[str, Any]) -> float:
        return _ratio(sums["total"], sums["count"])

    def _tensors(self, output: Output) -> tuple[Tensor, Tensor]:
        for role in ("predictions", "targets"):
            if not isinstance(value := getattr(output, role), Tensor):
                raise ArgumentTypeError(
                    f"{self._title}: {role} must be a tensor, got {type(value).__name__}. "
                    "Return train.Output(loss, predictions, targets) from the step."
                )
        return output.predictions, output.targets


def _ratio(total: float, count: float) -> float:
    return float(total / count) if count else math.nan
