"""Metrics of predicted classes."""

from __future__ import annotations

import abc
import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from singe import nn
from singe.core import dtypes
from singe.core.backend import Array
from singe.core.errors import (
    ArgumentError,
    ShapeError,
)
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import along_axis, conversion, creation, logic, movement
from singe.train.metrics.base import Loss
from singe.train.metrics.labels import DecisionMetric, LabelMetric, PerClassMetric
from singe.train.metrics.ranking import ROWS, Rows, Scores
from singe.train.output import Output
from singe.train.steps import IGNORED_LABEL

_AVERAGES = (None, "binary", "macro", "micro")
_MOST_CLASSES = 1000
"""Of a confusion matrix. Beyond that, one epoch's would not fit a checkpoint's header."""


class Accuracy(DecisionMetric):
    """The fraction of correct predictions. Ties go to the first class, and NaN counts as wrong.

    With `threshold`, each element is a separate binary prediction: class 1 if it is above it.
    """

    name = "accuracy"

    def measure(self, output: Output) -> Mapping[str, Operand]:
        predicted, expected, counted, _ = self._decide(output)
        return {"total": ((predicted == expected) & counted).sum(), "count": counted.sum()}


class TopKAccuracy(LabelMetric):
    """The fraction of targets among the `k` highest scores. Ties go to the first class."""

    higher_is_better = True

    def __init__(
        self,
        k: int = 5,
        *,
        ignore_index: int = IGNORED_LABEL,
        axis: int = -1,
        name: str | None = None,
    ) -> None:
        self._k = checks.integer("TopKAccuracy", "k", k, least=1)
        self.name = f"top{self._k}_accuracy"
        super().__init__(ignore_index=ignore_index, axis=axis, name=name)

    def measure(self, output: Output) -> Mapping[str, Operand]:
        scores = self._scores(self._tensors(output)[0])
        if scores.ndim < 2 or scores.shape[-1] < max(self._k, 2):
            raise ShapeError(
                f"TopKAccuracy: k={self._k} needs rows of scores for at least {max(self._k, 2)} "
                f"classes, but the predictions have shape {output.predictions.shape}."
            )
        labels, counted = self._labels_for(scores, output)
        # Counting the scores that beat the target's needs no sort.
        classes, labels = creation.positions_along(scores, scores.ndim - 1), labels[..., None]
        own = logic.where(classes == labels, scores, -math.inf).max(-1, keepdims=True)
        ahead = ((scores > own) | ((scores == own) & (classes < labels))).sum(-1)
        right = (ahead < self._k) & counted & ~logic.isnan(scores.max(-1))
        return {"total": right.sum(), "count": counted.sum()}


class Perplexity(LabelMetric):
    """The exponential of the mean cross-entropy between the logits and the labels.

    If the step returns no logits, its loss is used as the cross-entropy.
    """

    name = "perplexity"
    higher_is_better = False

    def measure(self, output: Output) -> Mapping[str, Operand]:
        if not isinstance(output.predictions, Tensor) or not output.predictions.dtype.is_float:
            return Loss().measure(output)
        logits = conversion.widen(self._scores(self._tensors(output)[0]))
        if output.targets.shape != logits.shape[:-1]:
            raise self._misfit(output, logits.shape[:-1])
        labels, counted = self._checked(output.targets, logits.shape[-1])
        total = nn.cross_entropy(
            logits, labels, ignore_index=self._ignored, reduction="sum", axis=-1
        )
        return {"total": total, "count": counted.sum()}

    def compute(self, sums: Mapping[str, Any]) -> float:
        try:
            return math.exp(super().compute(sums))
        except OverflowError:
            return math.inf


class _ByClass(PerClassMetric):
    """A ratio of true positives, computed per class. The formulas are scikit-learn's."""

    def __init__(
        self,
        *,
        average: Literal["binary", "macro", "micro"] | None = None,
        num_classes: int | None = None,
        threshold: float | None = None,
        ignore_index: int = IGNORED_LABEL,
        axis: int = -1,
        name: str | None = None,
    ) -> None:
        super().__init__(
            num_classes=num_classes,
            threshold=threshold,
            ignore_index=ignore_index,
            axis=axis,
            name=name,
        )
        if average not in _AVERAGES:
            choices = ", ".join(map(repr, _AVERAGES))
            raise ArgumentError(
                f"{self._title}: average must be one of {choices}, got {average!r}."
            )
        self._average = average

    @abc.abstractmethod
    def _denominator(self, predicted: Array, actual: Array) -> Array:
        """The number by which each class's true positives are divided."""

    def measure(self, output: Output) -> Mapping[str, Operand]:
        (predicted, expected, counted, _), classes = self._decide_among(output)
        if self._average == "binary" and classes != 2:
            raise ShapeError(
                f"{self._title}: average='binary' doesn't fit the {classes} classes of these "
                "predictions."
            )
        every = creation.positions((1, classes), predicted.device)
        counted = counted.reshape(-1, 1)
        said, actual = ((x.reshape(-1, 1) == every) & counted for x in (predicted, expected))
        return {"right": (said & actual).sum(0), "predicted": said.sum(0), "actual": actual.sum(0)}

    def compute(self, sums: Mapping[str, Any]) -> float:
        right, predicted, actual = (np.asarray(sums[k]) for k in ("right", "predicted", "actual"))
        if not actual.any():
            return math.nan
        denominator = self._denominator(predicted, actual)
        if self._average == "micro":
            return float(right.sum() / denominator.sum()) if right.any() else 0.0
        ratios = right / np.where(right > 0, denominator, 1)
        if self._average != "macro" and len(ratios) == 2:
            return float(ratios[1])
        return float(ratios[predicted + actual > 0].mean())


class Precision(_ByClass):
    """The fraction of a class's predictions that are correct.

    `average` is "binary" (class 1 alone; the default for two classes), "macro" (the mean over the
    classes that occur; the default for more) or "micro" (all classes' counts together).
    """

    name = "precision"

    def _denominator(self, predicted: Array, actual: Array) -> Array:
        return predicted


class Recall(_ByClass):
    """The fraction of a class's targets that are found. `average` is as for `Precision`."""

    name = "recall"

    def _denominator(self, predicted: Array, actual: Array) -> Array:
        return actual


class F1(_ByClass):
    """The harmonic mean of a class's precision and recall. `average` is as for `Precision`."""

    name = "f1"

    def _denominator(self, predicted: Array, actual: Array) -> Array:
        return np.asarray((predicted + actual) / 2)


class AUROC(LabelMetric):
    """The area under the ROC curve, which scores an item by its softmax probability.

    With two classes, or one logit, that of class 1. With more, it is the mean of each class against
    the rest, over the classes that occur. A tie counts half.
    """

    name = "auroc"
    higher_is_better = True
    _ELEMENTWISE = "For a logit per element, give the predictions a last axis of size 1."

    def measure(self, output: Output) -> Mapping[str, Any]:
        predictions, _ = self._tensors(output)
        scores = self._scores(predictions) if predictions.ndim > 1 else None
        if scores is None or scores.shape[-1] == 1:
            checks.floats("AUROC: predictions", predictions)
            logits, labels, counted = self._binary(predictions, output)
            scores = logits[..., None]
        else:
            labels, counted = self._labels_for(scores, output)
        scores = conversion.widen(scores).reshape(labels.size, scores.shape[-1])
        labels = logic.where(counted, labels, -1).astype(scores.dtype).reshape(labels.size, 1)
        return {ROWS: Rows(movement.concat([labels, scores], axis=1))}

    def compute(self, sums: Mapping[str, Any]) -> float:
        rows: Rows | Scores = sums[ROWS]
        return (Scores.of(rows.values.numpy()) if isinstance(rows, Rows) else rows).area()


class ConfusionMatrix(PerClassMetric):
    """How often each class was predicted, as nested lists with a row for each true class.

    It is in the history and the log, but is not plotted and cannot be the `monitor`. A NaN predicts
    no class, and so is not counted.
    """

    name = "confusion_matrix"

    def measure(self, output: Output) -> Mapping[str, Operand]:
        (predicted, expected, counted, _), classes = self._decide_among(output)
        if classes > _MOST_CLASSES:
            raise ShapeError(
                f"ConfusionMatrix: there are {classes:,} classes, and the limit is "
                f"{_MOST_CLASSES:,}. Count them from learner.predict(loader) instead."
            )
        counted = (counted & (predicted >= 0)).reshape(-1)
        cells = logic.where(counted, (expected * classes + predicted).reshape(-1), 0)
        zeros = creation.zeros(classes * classes, dtype=dtypes.int64, device=cells.device)
        counts = along_axis.scatter_add(zeros, cells, counted.astype(dtypes.int64), 0)
        return {"counts": counts.reshape(classes, classes)}

    def compute(self, sums: Mapping[str, Any]) -> Any:
        return np.asarray(sums["counts"]).astype(np.int64).tolist()


def gives_matrix(metric: object) -> bool:
    """A subclass of `ConfusionMatrix` with its own `compute` gives a number, as any metric does."""
    return getattr(type(metric), "compute", None) is ConfusionMatrix.compute
