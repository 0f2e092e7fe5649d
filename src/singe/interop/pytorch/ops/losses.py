"""Losses that singe computes better than their decompositions."""

from __future__ import annotations

import math
from typing import Any

import torch

from singe import nn
from singe.core import dtypes
from singe.core.errors import ArgumentError
from singe.interop.pytorch.ops.arguments import require, with_an_axis
from singe.interop.pytorch.ops.table import aten, op
from singe.interop.pytorch.proxy import OVERRIDES, Proxy
from singe.nn.losses.terms import reduced
from singe.tensor.base import Tensor
from singe.tensor.ops import along_axis, creation, cumulative, logic
from singe.tensor.ops.conversion import widen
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


@op("multilabel_margin_loss_forward", infers=None)
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """An item's labels end at its first -1. PyTorch's decomposition counts those after it too."""
    name, scores, labels = "multilabel_margin_loss", widen(with_an_axis(x)), with_an_axis(target)
    if scores.ndim > 2 or labels.shape != scores.shape or target.dtype is not dtypes.int64:
        raise ArgumentError(f"{name}: scores of shape {x.shape} need int64 labels of that shape.")
    classes = scores.shape[-1]
    error = ArgumentError(f"{name}: labels must be from -1 to {classes - 1}.")
    require((labels >= -1) & (labels < classes), error)
    is_label = cumulative.cumulative_sum(labels < 0, axis=-1) == 0
    hits = (labels[..., None] == creation.positions((classes,), x.device)) & is_label[..., None]
    is_target = hits.any(-2)
    own = along_axis.gather(scores, labels.clip(0), scores.ndim - 1)
    margins = nn.relu(1 - own[..., None] + scores[..., None, :])
    losses = logic.where(is_label[..., None] & ~is_target[..., None, :], margins, 0).sum((-2, -1))
    loss = reduced(name, losses / classes, REDUCTIONS[reduction])
    return loss.astype(x.dtype), is_target.reshape(target.shape).astype(x.dtype)


@op("binary_cross_entropy")
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1
) -> Tensor:
    """PyTorch bounds the logarithms and the gradient, each in its own way."""
    x, target = widen(x), widen(target).reshape(x.shape)
    require(
        (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1),
        ArgumentError("binary_cross_entropy: the input and the target must be from 0 to 1."),
    )

    def rule(grad: Tensor, x: Tensor, target: Tensor) -> Tensor:
        return grad * (x - target) / (x * (1 - x)).clip(1e-12)

    p, t = x.detach(), target.detach()
    losses = taped(
        (t - 1) * (-p).log1p().clip(-100) - t * p.log().clip(-100),
        wrt(x, rule, x, target),
        wrt(target, lambda grad, x: grad * ((-x).log1p() - x.log()), x),
    )
    weighted = losses if weight is None else losses * weight
    return reduced("binary_cross_entropy", weighted, REDUCTIONS[reduction])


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


def _gaussian_nll_loss(input: Any, target: Any, var: Any, **options: Any) -> Any:
    """PyTorch branches on whether a variance is negative. Here a compiled program checks that."""
    if isinstance(var, Proxy):
        aten._assert_async(torch.lt(var, 0).any().logical_not(), "var has a negative element.")
        var = var.clone()
        var.is_never_negative = True
    return torch.nn.functional.gaussian_nll_loss(input, target, var, **options)


OVERRIDES[torch.nn.functional.gaussian_nll_loss] = _gaussian_nll_loss
