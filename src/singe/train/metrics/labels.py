"""Converts the various forms of predictions and targets to class labels."""

from __future__ import annotations

import math
from typing import NamedTuple

from singe.core import dtypes
from singe.core.errors import (
    ArgumentError,
    DTypeError,
    OutOfRangeError,
    ShapeError,
)
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import along_axis, conversion, logic, manipulation
from singe.train.metrics.base import BuiltinMetric
from singe.train.output import Output
from singe.train.steps import IGNORED_LABEL

_NO_CLASS = -1
"""The class predicted by a NaN score. It matches no target."""


class LabelMetric(BuiltinMetric):
    """A metric over the targets that are not `ignore_index`. Classes lie along `axis`."""

    _ELEMENTWISE = "For a logit per element, give threshold=0."

    def __init__(
        self, *, ignore_index: int = IGNORED_LABEL, axis: int = -1, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self._ignored = checks.integer(self._title, "ignore_index", ignore_index)
        self._axis = checks.integer(self._title, "axis", axis)

    def _scores(self, predictions: Tensor) -> Tensor:
        """The predictions as [..., classes]."""
        checks.floats(f"{self._title}: predictions", predictions)
        axis = checks.axis(self._title, self._axis, predictions.ndim)
        return manipulation.moveaxis(predictions, axis, -1)

    def _labels_for(self, scores: Tensor, output: Output) -> tuple[Tensor, Tensor]:
        """Each row's target class, and a mask of the rows that count."""
        targets = output.targets
        if targets.dtype.is_float and targets.shape == output.predictions.shape:
            return self._likeliest(targets)
        if targets.shape != scores.shape[:-1]:
            raise self._misfit(output, scores.shape[:-1])
        return self._checked(targets, scores.shape[-1])

    def _likeliest(self, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's likeliest class, and a mask that excludes rows of zeros as padding."""
        probs = conversion.widen(self._scores(probabilities))
        sums = probs.sum(-1)
        along_axis.require_none(
            sums > 1.5,
            sums.round(),
            lambda n: ArgumentError(
                f"{self._title}: float targets are the probabilities of the classes, but a row "
                f"adds up to about {n}. {self._ELEMENTWISE}"
            ),
        )
        return probs.argmax(-1), sums > 0

    def _binary(self, predicted: Tensor, output: Output) -> tuple[Tensor, Tensor, Tensor]:
        """One prediction for each label, the labels 0 and 1, and a mask of those that count."""
        targets = output.targets
        if predicted.ndim == targets.ndim + 1 > 1 and predicted.shape[self._axis] == 1:
            predicted = manipulation.squeeze(predicted, axis=self._axis)
        if targets.shape != predicted.shape:
            raise self._misfit(output, predicted.shape)
        if targets.dtype.is_float:
            # Round soft targets to the nearer class. Ignore NaN, and reject values outside [0, 1].
            is_probability = (targets >= 0) & (targets <= 1)
            outside = logic.where(targets < 0, targets.floor(), targets.ceil())
            outside = logic.where(logic.isnan(targets), self._ignored, outside.astype(dtypes.int64))
            targets = logic.where(is_probability, (targets > 0.5).astype(dtypes.int64), outside)
        return predicted, *self._checked(targets, 2)

    def _checked(self, labels: Tensor, classes: int | None, fix: str = "") -> tuple[Tensor, Tensor]:
        """Check the labels, and return them as int64 with a mask of the ones that count."""
        if labels.dtype.is_float:
            raise DTypeError(
                f"{self._title}: class labels must be ints or bools, got {labels.dtype}. "
                "Convert them with .astype(singe.int64)."
            )
        labels = labels.astype(dtypes.int64)
        counted = labels != self._ignored
        outside = labels < 0 if classes is None else (labels < 0) | (labels >= classes)
        limit = "" if classes is None else f" for {classes} classes"
        fix = fix or "To leave it out, give the metric ignore_index=."
        along_axis.require_none(
            outside & counted,
            labels,
            lambda n: OutOfRangeError(f"{self._title}: label {n} is out of range{limit}. {fix}"),
        )
        return labels, counted

    def _misfit(self, output: Output, expected: tuple[int, ...]) -> ShapeError:
        found = output.targets.shape
        if found == output.predictions.shape:
            fix = f"For one-hot targets, use floats. {self._ELEMENTWISE}"
        elif output.predictions.dtype.is_float and output.predictions.ndim > 1:
            fix = f"The classes are taken to lie along axis={self._axis}."
        else:
            fix = "A metric never broadcasts."
        return ShapeError(
            f"{self._title}: predictions of shape {output.predictions.shape} need targets of "
            f"shape {expected}, got {found}. {fix}"
        )


class Decisions(NamedTuple):
    predicted: Tensor
    expected: Tensor
    counted: Tensor
    classes: int | None
    """None if only labels were given."""


class DecisionMetric(LabelMetric):
    """A metric of predicted classes, given as scores per class, one binary logit, or labels."""

    higher_is_better = True

    def __init__(
        self,
        *,
        threshold: float | None = None,
        ignore_index: int = IGNORED_LABEL,
        axis: int = -1,
        name: str | None = None,
    ) -> None:
        super().__init__(ignore_index=ignore_index, axis=axis, name=name)
        if threshold is not None:
            threshold = checks.between(self._title, "threshold", threshold, -math.inf, math.inf)
        self._threshold = threshold

    def _decide(self, output: Output) -> Decisions:
        predictions, targets = self._tensors(output)
        if self._threshold is not None:
            checks.floats(f"{self._title}: predictions to compare with threshold", predictions)
        if not predictions.dtype.is_float:
            if targets.dtype.is_float and predictions.dtype is dtypes.bool_:
                return Decisions(*self._binary(predictions.astype(dtypes.int64), output), 2)
            is_soft = targets.dtype.is_float and targets.ndim == predictions.ndim + 1
            expected, counted = (
                self._likeliest(targets) if is_soft else self._checked(targets, None)
            )
            if expected.shape != predictions.shape:
                raise self._misfit(output, predictions.shape)
            return Decisions(predictions.astype(dtypes.int64), expected, counted, None)
        scores = self._scores(predictions) if predictions.ndim > 1 else None
        if scores is None or scores.shape[-1] == 1 or self._threshold is not None:
            above = conversion.widen(predictions) > (self._threshold or 0.0)
            predicted = logic.where(logic.isnan(predictions), _NO_CLASS, above.astype(dtypes.int64))
            return Decisions(*self._binary(predicted, output), 2)
        predicted = logic.where(logic.isnan(scores.max(-1)), _NO_CLASS, scores.argmax(-1))
        return Decisions(predicted, *self._labels_for(scores, output), scores.shape[-1])


class PerClassMetric(DecisionMetric):
    """A metric that counts for each class, and so must know how many there are."""

    def __init__(
        self,
        *,
        num_classes: int | None = None,
        threshold: float | None = None,
        ignore_index: int = IGNORED_LABEL,
        axis: int = -1,
        name: str | None = None,
    ) -> None:
        super().__init__(threshold=threshold, ignore_index=ignore_index, axis=axis, name=name)
        if num_classes is not None:
            num_classes = checks.integer(self._title, "num_classes", num_classes, least=2)
        self._classes = num_classes

    def _decide_among(self, output: Output) -> tuple[Decisions, int]:
        """Also gives the number of classes. Labels don't show it, so they need `num_classes`."""
        decisions, wanted = self._decide(output), self._classes
        classes = decisions.classes or wanted or 2
        if wanted not in (None, classes):
            raise ShapeError(
                f"{self._title}: num_classes={wanted} doesn't fit the {classes} classes of these "
                "predictions."
            )
        if decisions.classes is None:
            fix = "Say how many there are with num_classes=."
            for labels in (decisions.expected, decisions.predicted):
                self._checked(logic.where(decisions.counted, labels, 0), classes, fix)
        return decisions, classes
