"""Losses. None broadcasts its target. `reduction` is "mean", "sum" or "none"."""

from singe.core import dtypes
from singe.core.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError
from singe.nn.softmax import log_softmax
from singe.tensor import checks, conversion, creation, dispatch, logic
from singe.tensor.along_axis import require_none
from singe.tensor.base import Tensor
from singe.tensor.movement import resized


def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    axis: int | None = None,
) -> Tensor:
    """The negative log-probability of each label: logits [batch, classes] and ints [batch].

    Above two dimensions, `axis` says where the classes are. The mean is over the labels that are
    not `ignore_index`, and is 0 if there are none.
    """
    name = "cross_entropy"
    checks.floats(name, input)
    checks.tensors(name, target)
    axis = _class_axis(name, input, axis)
    labels = _checked_labels(name, input, target, axis, ignore_index)
    kept = labels != ignore_index
    chosen = (creation.positions_along(input, axis) == labels) & kept
    log_probabilities = log_softmax(conversion.widen(input), axis)
    losses = logic.where(chosen, -log_probabilities, 0).sum(axis)
    if reduction == "mean":
        count = kept.sum()
        return (losses.sum() / logic.where(count == 0, 1, count)).astype(input.dtype)
    return _reduced(name, losses, reduction).astype(input.dtype)


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The squared difference of two tensors of one shape."""
    checks.floats("mse_loss", input)
    checks.tensors("mse_loss", target)
    if input.shape != target.shape:
        raise ShapeError(
            f"mse_loss: the input has shape {input.shape} and the target {target.shape}. "
            "A loss never broadcasts: reshape one of them."
        )
    difference = conversion.widen(input) - target
    loss = _reduced("mse_loss", difference * difference, reduction)
    return loss.astype(dtypes.promote(input.dtype, target.dtype))


def _class_axis(name: str, input: Tensor, axis: int | None) -> int:
    if axis is None and input.ndim > 2:
        raise ShapeError(
            f"{name}: which axis of shape {input.shape} holds the classes? "
            "Say axis=-1 for sequences, or axis=1 for images."
        )
    return checks.axis(name, -1 if axis is None else axis, input.ndim)


def _checked_labels(name: str, input: Tensor, target: Tensor, axis: int, ignored: int) -> Tensor:
    """The labels as int64, with size 1 on the class axis."""
    classes = input.shape[axis]
    expected = input.shape[:axis] + input.shape[axis + 1 :]
    if not target.dtype.is_int:
        raise DTypeError(f"{name}: labels must be ints, got {target.dtype}.")
    if target.shape != expected:
        raise ShapeError(
            f"{name}: logits of shape {input.shape} need labels of shape {expected}, "
            f"got {target.shape}."
        )
    dispatch.locate(name, (input, target))

    def error(label: int) -> Exception:
        return OutOfRangeError(
            f"{name}: label {label} is out of range for {classes} classes (0 to {classes - 1})."
        )

    labels = target.astype(dtypes.int64)
    require_none(((labels < 0) | (labels >= classes)) & (labels != ignored), labels, error)
    return labels.reshape(resized(input.shape, axis, 1))


def _reduced(name: str, losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(
            f"{name}: reduction must be 'mean', 'sum' or 'none', not {reduction!r}."
        )
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()
