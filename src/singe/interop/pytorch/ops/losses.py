"""Losses that singe computes better than their decompositions."""

from __future__ import annotations

from singe import nn
from singe.interop.pytorch.ops.table import op
from singe.tensor.base import Tensor

REDUCTIONS = ("none", "mean", "sum")


@op("cross_entropy_loss")
def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    return nn.cross_entropy(
        x,
        target,
        weight,
        ignore_index=ignore_index,
        reduction=REDUCTIONS[reduction],
        label_smoothing=label_smoothing,
        axis=min(1, x.ndim - 1),
    )


@op("nll_loss_nd", "nll_loss", "nll_loss2d")
def nll_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
) -> Tensor:
    how, axis = REDUCTIONS[reduction], min(1, x.ndim - 1)
    return nn.nll_loss(x, target, weight, ignore_index=ignore_index, reduction=how, axis=axis)


@op("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: int = 1,
) -> Tensor:
    how = REDUCTIONS[reduction]
    return nn.binary_cross_entropy_with_logits(
        x, target, weight, reduction=how, pos_weight=pos_weight
    )
