"""Losses that singe computes better than their decompositions."""

from __future__ import annotations

import math
from typing import Any

from singe import nn
from singe.interop.pytorch.ops.table import op
from singe.nn.losses.terms import reduced
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, logic
from singe.tensor.tape import taped, wrt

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


@op("ctc_loss", infers=None)
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> Tensor:
    """PyTorch's gradient has a further term, exp(log_probs), which a log-softmax then cancels."""
    losses = nn.ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, "none")
    frames, lengths = (
        creation.asarray(n).reshape(losses.shape) for n in (input_lengths, target_lengths)
    )
    is_read = creation.positions_along(log_probs, 0) < frames[..., None]

    def rule(grad: Tensor, log_probs: Tensor, is_read: Tensor) -> Tensor:
        return logic.where(is_read, grad[..., None] * log_probs.exp(), 0)

    term = wrt(log_probs, rule, log_probs, is_read & (losses != math.inf)[..., None])
    losses = taped(losses.detach(), wrt(losses, lambda grad: grad), term)
    if zero_infinity:
        losses = logic.where(losses == math.inf, 0, losses)
    if REDUCTIONS[reduction] == "mean":
        losses = losses / lengths.clip(1).astype(losses.dtype)
    return reduced("ctc_loss", losses, REDUCTIONS[reduction])
