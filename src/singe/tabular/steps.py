"""The training and validation steps, and the metric that they report."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from singe import nn, train
from singe.tabular.batches import HELD_OUT
from singe.tabular.network import Inputs, TableModel
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import creation, logic, movement
from singe.transforms.vmap import vmap

Batch = Mapping[str, Tensor]


def training_step(model: TableModel, batch: Batch) -> train.Output:
    """All members see the same rows, but none learns from those that it holds out.

    A few of those come with the batch, and train the gains.
    """
    features = model.features(_inputs(batch), model.gains.valid())
    outputs = vmap(lambda member: member(features))(model.members)
    if "is_held_out" not in batch:
        return _output(model, outputs, batch["targets"], batch["weights"])
    weights = logic.where(batch["is_held_out"].mT, 0, batch["weights"])
    output = _output(model, outputs, batch["targets"], weights)
    held_out = {
        name.removeprefix(HELD_OUT): x for name, x in batch.items() if name.startswith(HELD_OUT)
    }
    loss = validation_step(model, held_out).loss
    return dataclasses.replace(output, loss=output.loss + (loss - loss.detach()))


def validation_step(model: TableModel, batch: Batch) -> train.Output:
    """Each member has its own rows: the batch is [rows, members, ...]."""
    batch = {name: x.swapaxes(0, 1) for name, x in batch.items()}

    def run(member: nn.Module, rows: Batch) -> Any:
        return member(model.features(_inputs(rows), model.gains))

    outputs = vmap(run)(model.members.valid(), batch)
    return _output(model, model.gains.calibrated(outputs), batch["targets"], batch["weights"])


def _inputs(batch: Batch) -> Inputs:
    no_columns = batch["weights"][:, None][:, :0]
    return Inputs(*(batch.get(name, no_columns) for name in Inputs._fields))


def _output(model: TableModel, outputs: Tensor, targets: Tensor, weights: Tensor) -> train.Output:
    """Each member has a loss of its own, as in TabM. Outputs are [members, rows, outputs]."""
    if model.sizes.is_classifier:
        is_target = creation.positions_along(outputs, 2) == targets[..., None]
        losses = -logic.where(is_target, nn.log_softmax(outputs, -1), 0).sum(-1)
        scores = (outputs.detach().argmax(axis=-1) == targets).astype(model.dtype)[..., None]
    else:
        squares = (model.bounded(outputs) - targets) ** 2
        losses, scores = squares.mean(-1), squares.detach()
    weights = movement.broadcast_to(weights, losses.shape)
    sums = {"total": (scores * weights[..., None]).sum((0, 1)), "weight": weights.sum()}
    return train.Output((losses * weights).mean(), extras=sums)


class Score(train.Metric):
    """The members' weighted accuracy, or their RMSE in the targets' units.

    The steps sum standardized squares, since those in the targets' units could overflow or vanish.
    """

    def __init__(self, model: TableModel) -> None:
        self.higher_is_better = model.sizes.is_classifier
        self.name = "accuracy" if model.sizes.is_classifier else "rmse"
        self._std = None if model.sizes.is_classifier else model.std.numpy()

    def measure(self, output: train.Output) -> Mapping[str, Operand]:
        sums: Mapping[str, Operand] = output.extras
        return sums

    def compute(self, sums: Mapping[str, Any]) -> float:
        if not sums["weight"]:
            return math.nan
        means = np.asarray(sums["total"]) / sums["weight"]
        if self._std is None:
            return float(means[0])
        return math.hypot(*(np.sqrt(means / len(means)) * self._std))
