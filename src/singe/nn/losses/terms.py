"""Weighting and reducing the terms of a loss."""

from __future__ import annotations

import math

from singe.nn import arguments
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import logic

REDUCTIONS = ("mean", "sum", "none")


def weighted(weight: Operand, terms: Tensor) -> Tensor:
    """weight * terms, where a weight of 0 gives 0 even for an infinite term.

    Finite terms are left alone, so that a weight of 0 still gets its gradient.
    """
    return weight * logic.where(~logic.isfinite(terms) & (weight == 0), 0, terms)


def reduced(name: str, losses: Tensor, reduction: str, total: Operand | None = None) -> Tensor:
    """Apply `reduction`. The mean divides by `total` if that is given, and is 0 if it is 0."""
    if arguments.choice(name, "reduction", reduction, REDUCTIONS) == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    if total is None:
        return losses.mean()
    if isinstance(total, Tensor):
        return losses.sum() / logic.where(total == 0, math.inf, total.astype(losses.dtype))
    return losses.sum() / (total or math.inf)
