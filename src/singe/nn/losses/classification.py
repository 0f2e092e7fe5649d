"""Losses over an axis of classes. `reduction` is "mean", "sum" or "none"."""

from singe.core import dtypes
from singe.core.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError
from singe.core.keywords import explain_keywords
from singe.graph.free_sizes import within_limit
from singe.module import Module
from singe.nn import arguments
from singe.nn.losses.terms import REDUCTIONS, reduced, weighted
from singe.nn.softmax import log_softmax
from singe.tensor import checks, dispatch
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import conversion, creation, logic
from singe.tensor.ops.along_axis import require_none
from singe.tensor.ops.movement import resized
from singe.tensor.tape import taped, wrt

_IGNORED = -100


@explain_keywords
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = _IGNORED,
    reduction: str = "mean",
    label_smoothing: Operand = 0.0,
    axis: int | None = None,
) -> Tensor:
    """Cross-entropy of logits [batch, classes] against int labels [batch] or probabilities.

    Probabilities have the shape of the logits. With more than two dimensions, `axis` must name the
    class axis. `weight` has an entry per class. With labels, the mean divides by the total weight
    of the labels that are not `ignore_index`; with probabilities, by the number of rows. The mean
    over no rows is 0.
    """
    name = "cross_entropy"
    axis = _class_axis(name, input, target, axis)
    weights = _class_weights(name, input, weight, axis)
    smoothing = arguments.number(name, "label_smoothing", label_smoothing, 0, 1)
    logits = conversion.widen(input)
    log_probs = log_softmax(logits, axis)
    neg_log_probs = -log_probs
    total: Operand
    if target.dtype.is_float:
        _check_probabilities(name, input, target, ignore_index)
        probs = target.astype(neg_log_probs.dtype)
        if not arguments.is_zero(smoothing):
            probs = probs * (1 - smoothing) + smoothing / max(input.shape[axis], 1)
        losses = weighted(probs if weights is None else probs * weights, neg_log_probs).sum(axis)
        total = losses.size
    else:
        labels = _checked_labels(name, input, target, axis, ignore_index)
        kept = labels != ignore_index
        chosen = _one_hot(logits, labels, kept, axis)

        # In closed form. The softmax's own rule would first add up a row with one term in it.
        def rule(grad: Tensor, log_probs: Tensor, kept: Tensor, chosen: Tensor) -> Tensor:
            grad = logic.where(kept, grad.reshape(kept.shape), 0)
            return log_probs.exp() * grad - logic.where(chosen, grad, 0)

        losses = logic.where(chosen, neg_log_probs.detach(), 0).sum(axis)
        losses = taped(losses, wrt(logits, rule, log_probs, kept, chosen))
        losses, total = _with_class_weights(losses, chosen, kept, weights, axis)
        if not arguments.is_zero(smoothing):
            terms = neg_log_probs if weights is None else weighted(weights, neg_log_probs)
            spread = logic.where(kept, terms, 0).mean(axis)
            losses = weighted(1 - smoothing, losses) + weighted(smoothing, spread)
    return reduced(name, losses, reduction, total).astype(input.dtype)


@explain_keywords
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = _IGNORED,
    reduction: str = "mean",
    axis: int | None = None,
) -> Tensor:
    """As `cross_entropy`, for log-probabilities [batch, classes] and int labels [batch]."""
    name = "nll_loss"
    axis = _class_axis(name, input, target, axis)
    weights = _class_weights(name, input, weight, axis)
    labels = _checked_labels(name, input, target, axis, ignore_index)
    neg_log_probs = -conversion.widen(input)
    kept = labels != ignore_index
    chosen = _one_hot(input, labels, kept, axis)
    losses = logic.where(chosen, neg_log_probs, 0).sum(axis)
    losses, total = _with_class_weights(losses, chosen, kept, weights, axis)
    return reduced(name, losses, reduction, total).astype(input.dtype)


def _one_hot(input: Tensor, labels: Tensor, kept: Tensor, axis: int) -> Tensor:
    """A mask fuses into the loop over a softmax's row, which a gather and its scatter would not."""
    positions, labels = creation.positions_along(input, axis), logic.where(kept, labels, -1)
    if within_limit(input.shape[axis], 2**31 - 1):  # as wide as the floats beside them
        positions, labels = positions.astype(dtypes.int32), labels.astype(dtypes.int32)
    return positions == labels


def _with_class_weights(
    losses: Tensor, chosen: Tensor, kept: Tensor, weights: Tensor | None, axis: int
) -> tuple[Tensor, Tensor]:
    """Each row's loss times the weight of its label, and the sum of those weights."""
    if weights is None:
        return losses, kept.sum()
    row_weights = logic.where(chosen, weights, 0).sum(axis)
    return weighted(row_weights, losses), row_weights.sum()


def _class_axis(name: str, input: Tensor, target: Tensor, axis: int | None) -> int:
    checks.floats(name, input)
    checks.tensors(name, target)
    dispatch.locate(name, (input, target))
    if axis is None and input.ndim > 2:
        raise ShapeError(
            f"{name}: which axis of shape {input.shape} holds the classes? "
            "Say axis=-1 for sequences, or axis=1 for images."
        )
    return checks.axis(name, -1 if axis is None else axis, input.ndim)


def _class_weights(name: str, input: Tensor, weight: Tensor | None, axis: int) -> Tensor | None:
    """The class weights, shaped to broadcast along the class axis."""
    if weight is None:
        return None
    checks.tensors(name, weight)
    classes = input.shape[axis]
    if weight.shape != (classes,):
        raise ShapeError(
            f"{name}: {classes} classes need a weight of shape {(classes,)}, got {weight.shape}."
        )
    shape = resized((1,) * input.ndim, axis, classes)
    return weight.astype(dtypes.widened(input.dtype)).reshape(shape)


def _check_probabilities(name: str, input: Tensor, target: Tensor, ignore_index: int) -> None:
    if target.shape != input.shape:
        # Most often these are labels that were read as floats.
        raise (DTypeError if target.ndim < input.ndim else ShapeError)(
            f"{name}: a {target.dtype} target holds probabilities, and needs the shape of the "
            f"logits, {input.shape}, not {target.shape}. Class labels must be ints."
        )
    if ignore_index != _IGNORED:
        raise ArgumentError(f"{name}: ignore_index applies to int labels, not to probabilities.")


def _checked_labels(name: str, input: Tensor, target: Tensor, axis: int, ignored: int) -> Tensor:
    """The labels as int64, with size 1 on the class axis."""
    classes = input.shape[axis]
    expected = input.shape[:axis] + input.shape[axis + 1 :]
    checks.integer(name, "ignore_index", ignored)
    if not target.dtype.is_int:
        raise DTypeError(f"{name}: labels must be ints, got {target.dtype}.")
    if target.shape != expected:
        raise ShapeError(
            f"{name}: logits of shape {input.shape} need labels of shape {expected}, "
            f"got {target.shape}."
        )

    def error(label: int) -> Exception:
        return OutOfRangeError(
            f"{name}: label {label} is out of range for {classes} classes (0 to {classes - 1})."
        )

    labels = target.astype(dtypes.int64)
    require_none(((labels < 0) | (labels >= classes)) & (labels != ignored), labels, error)
    return labels.reshape(resized(input.shape, axis, 1))


class NLLLoss(Module):
    """`nll_loss` as a module: log-probabilities [batch, classes] and labels [batch] -> []."""

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = _IGNORED,
        reduction: str = "mean",
        axis: int | None = None,
    ) -> None:
        name = "NLLLoss"
        self.weight = arguments.optional_tensor(name, weight)
        self.ignore_index = checks.integer(name, "ignore_index", ignore_index)
        self.reduction = arguments.choice(name, "reduction", reduction, REDUCTIONS)
        self.axis = None if axis is None else checks.integer(name, "axis", axis)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return nll_loss(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            axis=self.axis,
        )


class CrossEntropyLoss(Module):
    """`cross_entropy` as a module: logits [batch, classes] and labels or probabilities -> []."""

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = _IGNORED,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        axis: int | None = None,
    ) -> None:
        name = "CrossEntropyLoss"
        self.weight = arguments.optional_tensor(name, weight)
        self.ignore_index = checks.integer(name, "ignore_index", ignore_index)
        self.reduction = arguments.choice(name, "reduction", reduction, REDUCTIONS)
        self.label_smoothing = checks.between(name, "label_smoothing", label_smoothing, 0, 1)
        self.axis = None if axis is None else checks.integer(name, "axis", axis)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            axis=self.axis,
        )
