"""The training and validation steps, and the metric that they report."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from singe import nn, train
from singe.tabular.network import Inputs, TableModel
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import creation, logic
from singe.transforms.vmap import vmap

Batch = tuple[Tensor, ...]


def training_step(model: TableModel, batch: Batch) -> train.Output:
    """All members see the same rows, but none learns from those that it holds out.

    Such rows fit a classifier's temperature instead, which so needs no pass of its own.
    """
    *parts, targets, weights, is_held_out = batch
    inputs, is_held_out = Inputs(*parts), is_held_out.mT
    features, is_classifier = model.features(inputs), model.sizes.is_classifier

    def run(member: nn.Module, is_held_out: Tensor) -> Any:
        return member(features, inputs.codes, is_held_out if is_classifier else None)

    outputs = vmap(run)(model.members, is_held_out)
    if not is_classifier:
        return _output(model, outputs, targets, logic.where(is_held_out, 0, weights))
    outputs = logic.where(is_held_out[..., None], model.calibrated(outputs.detach()), outputs)
    return _output(model, outputs, targets, weights)


def validation_step(model: TableModel, batch: Batch) -> train.Output:
    """Each member has its own rows: the batch is [rows, members, ...]."""
    *parts, targets, weights = (x.swapaxes(0, 1) for x in batch)

    def run(member: nn.Module, inputs: Inputs) -> Any:
        return member(model.features(inputs), inputs.codes)

    outputs = vmap(run)(model.members, Inputs(*parts))
    outputs = model.calibrated(outputs) if model.sizes.is_classifier else outputs
    return _output(model, outputs, targets, weights)


def _output(model: TableModel, outputs: Tensor, targets: Tensor, weights: Tensor) -> train.Output:
    """Each member has a loss of its own, as in TabM. Outputs are [members, rows, outputs]."""
    if model.sizes.is_classifier:
        is_target = creation.positions_along(outputs, 2) == targets[..., None]
        losses = -logic.where(is_target, nn.log_softmax(outputs, -1), 0).sum(-1)
        scores = (outputs.detach().argmax(axis=-1) == targets).astype(model.dtype)
    else:
        squares = (model.bounded(outputs) - targets) ** 2
        losses, scores = squares.mean(-1), (squares.detach() * model.std**2).mean(-1)
    weights = weights + creation.zeros_like(losses.detach())
    sums = {"total": (scores * weights).sum(), "weight": weights.sum()}
    return train.Output((losses * weights).mean(), extras=sums)


class Score(train.Metric):
    """The members' weighted accuracy, or their RMSE in the targets' units."""

    def __init__(self, is_classifier: bool) -> None:
        self.name = "accuracy" if is_classifier else "rmse"
        self.higher_is_better = is_classifier

    def measure(self, output: train.Output) -> Mapping[str, Operand]:
        sums: Mapping[str, Operand] = output.extras
        return sums

    def compute(self, sums: Mapping[str, Any]) -> float:
        mean = float(sums["total"] / sums["weight"]) if sums["weight"] else math.nan
        return mean if self.name == "accuracy" else math.sqrt(mean)


SCORES = {is_classifier: Score(is_classifier) for is_classifier in (False, True)}
