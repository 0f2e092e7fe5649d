"""Fits a model to a file's weights: its optional parts, its head, and the weights' paths."""

from typing import NamedTuple

import numpy as np

from singe.core.backend import Array
from singe.core.errors import ArgumentError, FormatError
from singe.models import labels as naming
from singe.models.base import PublishedModel, Settings, Task
from singe.models.families import Family, Head, classes_of
from singe.models.text_classifier import TextClassifier
from singe.models.weights import FileWeights

PLACEHOLDER_POOLER = "singe_placeholder_pooler"
"""A key of the config. transformers' base models need a pooler, so one without is given one."""

_TASK_CLASSES = ("Classification", "ForMultipleChoice", "ForQuestionAnswering")


class FittedModel(NamedTuple):
    outline: PublishedModel
    untrained: list[str]
    """The paths of a new head, for which the file has no values."""


def fit(
    family: Family,
    model: PublishedModel,
    settings: Settings,
    weights: FileWeights,
    task: Task | None,
    labels: int | list[str] | None,
) -> FittedModel:
    """Rename `weights` to the paths of the result. Call it in a trace, as it builds layers."""
    if task is None and family.name and "tag" not in family.heads:
        # An image model keeps its classifier unasked, as timm's do.
        head = family.heads["classify"]
        task = "classify" if f"{head.layers[head.last]}.weight" in weights else None
    stored = {} if task is None else _take_head(family.heads[task], settings, weights)
    if settings.get(PLACEHOLDER_POOLER):
        weights.take(r"pooler\..*")
    model = family.tidy(model, weights, family.prefix)
    for path in model.tensors():
        weights.move(family.name_of(path), path)
        if path.endswith(".num_batches_tracked"):  # older files have no such counters
            weights.setdefault(path, np.zeros((), np.int64))
    if task is None:
        return FittedModel(model, [])

    last = family.heads[task].last
    names = _stored_labels(stored.get(f"{last}.weight"), settings, weights.source)
    is_kept = bool(names) and labels in (None, len(names), names)
    if not is_kept:
        if labels is None:
            raise ArgumentError(
                f"pretrained: {weights.source} has no head for task={task!r}. For a new one, pass "
                "labels: their number, or a list of their names."
            )
        names = naming.for_new_head(labels)
        stored = {path: x for path, x in stored.items() if not path.startswith(f"{last}.")}
    headed = model._with_head(task, names, settings)
    body = "backbone." if isinstance(headed, TextClassifier) else ""
    before, after = {body + path for path in model.tensors()}, headed.tensors()
    weights.rename("^", body)
    for path in before - after.keys():
        weights.pop(path, None)
    weights.update(stored)
    new = [path for path in after if path not in before or path.startswith(f"{last}.")]
    return FittedModel(headed, [] if is_kept else [path for path in new if path not in weights])


def _take_head(head: Head, settings: Settings, weights: FileWeights) -> dict[str, Array]:
    """The head's weights by path. Heads for different tasks may have the same names and shapes."""
    tasks = [name for name in classes_of(settings) if name.endswith(_TASK_CLASSES)]
    if tasks and not any(name.endswith(head.suffix) for name in tasks):
        return {}
    return {
        f"{path}.{kind}": weights.pop(f"{name}.{kind}")
        for path, name in head.layers.items()
        for kind in ("weight", "bias")
        if f"{name}.{kind}" in weights
    }


def _stored_labels(weight: Array | None, settings: Settings, source: str) -> list[str]:
    if weight is None:
        return []
    if weight.ndim != 2:
        raise FormatError(f"{source} has a head whose weight has shape {weight.shape}.")
    return naming.stored(settings, len(weight), source)
