"""Losses that compare two tensors of one shape, element by element, without broadcasting.

`reduction` is "mean", "sum" or "none".
"""

import math

from singe.core import dtypes
from singe.core.errors import ShapeError
from singe.core.keywords import explain_keywords
from singe.module import Module
from singe.nn import arguments
from singe.nn.activations.functions import logsigmoid
from singe.nn.losses.terms import REDUCTIONS, reduced, weighted
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import logic

_KL_REDUCTIONS = ("batchmean", *REDUCTIONS)


@explain_keywords
def mse_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None
) -> Tensor:
    """The squared difference. With `weight`, the mean divides by the sum of the weights."""
    x, y = _pair("mse_loss", input, target)
    difference = x - y
    loss = _weighted_average("mse_loss", difference * difference, weight, reduction)
    return _narrowed(loss, input, target)


@explain_keywords
def l1_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None
) -> Tensor:
    """The absolute difference. With `weight`, the mean divides by the sum of the weights."""
    x, y = _pair("l1_loss", input, target)
    return _narrowed(_weighted_average("l1_loss", abs(x - y), weight, reduction), input, target)


@explain_keywords
def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: Operand = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    """Half the squared difference up to `delta`, and linear with slope `delta` beyond it."""
    name = "huber_loss"
    x, y = _pair(name, input, target)
    delta = _checked_delta(name, delta)
    near, square = _near_square(x - y, delta)
    losses = logic.where(near, square, delta * (abs(x - y) - 0.5 * delta))
    if weight is not None:
        losses = weighted(_element_weights(name, weight, x), losses)
    return _narrowed(reduced(name, losses, reduction), input, target)


@explain_keywords
def smooth_l1_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", beta: Operand = 1.0
) -> Tensor:
    """`huber_loss` with delta = `beta`, divided by `beta`. At 0 it is `l1_loss`."""
    name = "smooth_l1_loss"
    x, y = _pair(name, input, target)
    beta = arguments.number(name, "beta", beta, 0)
    near, square = _near_square(x - y, beta)
    losses = logic.where(near, square / beta, abs(x - y) - 0.5 * beta)
    return _narrowed(reduced(name, losses, reduction), input, target)


@explain_keywords
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """The cross-entropy of sigmoid(input) against probabilities.

    `weight` scales each loss and `pos_weight` its positive term. Both broadcast to the input.
    """
    name = "binary_cross_entropy_with_logits"
    x, y = _pair(name, input, target)
    positive = y if pos_weight is None else y * _broadcasting(name, "pos_weight", pos_weight, x)
    losses = weighted(positive, -logsigmoid(x)) + weighted(1 - y, -logsigmoid(-x))
    if weight is not None:
        losses = weighted(_broadcasting(name, "weight", weight, x), losses)
    return _narrowed(reduced(name, losses, reduction), input, target)


@explain_keywords
def kl_div(
    input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """target * (log(target) - input), for an input of log-probabilities.

    "batchmean" gives the mean divergence of the batch's items. "mean" divides by the number of
    elements, as in PyTorch. With `log_target` the target holds log-probabilities too.
    """
    name = "kl_div"
    x, y = _pair(name, input, target)
    if log_target:
        losses = weighted(y.exp(), y - x)
    else:
        losses = weighted(y, logic.where(y == 0, 1, y).log() - x)
    if arguments.choice(name, "reduction", reduction, _KL_REDUCTIONS) == "batchmean":
        return _narrowed(losses.sum() / math.prod(x.shape[:1]), input, target)
    return _narrowed(reduced(name, losses, reduction), input, target)


def _pair(name: str, input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Both tensors in the compute dtype."""
    checks.floats(name, input)
    checks.tensors(name, target)
    if input.shape != target.shape:
        raise ShapeError(
            f"{name}: the input has shape {input.shape} and the target {target.shape}. "
            "A loss never broadcasts: reshape one of them."
        )
    dtype = dtypes.widened(dtypes.promote(input.dtype, target.dtype))
    return input.astype(dtype), target.astype(dtype)


def _narrowed(loss: Tensor, input: Tensor, target: Tensor) -> Tensor:
    return loss.astype(dtypes.promote(input.dtype, target.dtype))


def _near_square(difference: Tensor, limit: Operand) -> tuple[Tensor, Tensor]:
    """Where the difference is within the limit, and half its square there."""
    near = abs(difference) < limit
    small = logic.where(near, difference, 0)  # an infinity would make the gradient 0 * inf
    return near, 0.5 * small * small


def _checked_delta(name: str, delta: Operand) -> Operand:
    return arguments.nonzero(name, "delta", arguments.number(name, "delta", delta, 0))


def _weighted_average(name: str, losses: Tensor, weight: Tensor | None, reduction: str) -> Tensor:
    if weight is None:
        return reduced(name, losses, reduction)
    weights = _element_weights(name, weight, losses)
    return reduced(name, weighted(weights, losses), reduction, weights.sum())


def _element_weights(name: str, weight: Tensor, x: Tensor) -> Tensor:
    checks.tensors(name, weight)
    if weight.shape != x.shape:
        raise ShapeError(f"{name}: the input has shape {x.shape} and the weight {weight.shape}.")
    return weight.astype(x.dtype)


def _broadcasting(name: str, role: str, weight: Tensor, x: Tensor) -> Tensor:
    checks.tensors(name, weight)
    if checks.broadcast(f"{name}, {role}", x.shape, weight.shape) != x.shape:
        raise ShapeError(
            f"{name}: a {role} of shape {weight.shape} doesn't broadcast to the input's {x.shape}."
        )
    return weight.astype(x.dtype)


class _Loss(Module):
    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = arguments.choice(type(self).__name__, "reduction", reduction, REDUCTIONS)


class MSELoss(_Loss):
    """`mse_loss` as a module: two tensors of one shape -> []."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return mse_loss(input, target, reduction=self.reduction)


class L1Loss(_Loss):
    """`l1_loss` as a module: two tensors of one shape -> []."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return l1_loss(input, target, reduction=self.reduction)


class HuberLoss(_Loss):
    """`huber_loss` as a module: two tensors of one shape -> []."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = _checked_delta("HuberLoss", delta)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return huber_loss(input, target, self.reduction, self.delta)


class SmoothL1Loss(_Loss):
    """`smooth_l1_loss` as a module: two tensors of one shape -> []."""

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.beta = checks.between("SmoothL1Loss", "beta", beta, 0, math.inf)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class BCEWithLogitsLoss(_Loss):
    """`binary_cross_entropy_with_logits` as a module: logits and targets of one shape -> []."""

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
    ) -> None:
        super().__init__(reduction=reduction)
        self.weight = arguments.optional_tensor("BCEWithLogitsLoss", weight)
        self.pos_weight = arguments.optional_tensor("BCEWithLogitsLoss", pos_weight)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class KLDivLoss(Module):
    """`kl_div` as a module: log-probabilities and probabilities of one shape -> []."""

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        self.reduction = arguments.choice("KLDivLoss", "reduction", reduction, _KL_REDUCTIONS)
        self.log_target = arguments.flag("KLDivLoss", "log_target", log_target)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return kl_div(input, target, reduction=self.reduction, log_target=self.log_target)
