"""Connectionist temporal classification: the loss of a sequence over all its alignments."""

import math
from collections.abc import Sequence

from singe.core import dtypes
from singe.core.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError
from singe.core.keywords import explain_keywords
from singe.graph import tracing
from singe.graph.free_sizes import is_free, typical, within_limit
from singe.module import Module
from singe.nn import arguments
from singe.nn.losses.terms import REDUCTIONS, reduced
from singe.tensor import checks, dispatch
from singe.tensor.base import Tensor
from singe.tensor.ops import conversion, creation, logic, movement, selection
from singe.tensor.ops.along_axis import gather, require_none
from singe.tensor.ops.cumulative import cumulative_sum
from singe.tensor.ops.stacking import stack
from singe.tensor.ops.statistics import logsumexp
from singe.transforms.loops import scan

Lengths = Tensor | Sequence[int] | int

_NAME = "ctc_loss"


@explain_keywords
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The CTC loss of log-probabilities [time, batch, classes], or [time, classes] for one item.

    `targets` holds int labels: padded to [batch, longest], or all the items' one after another.
    The mean divides each item's loss by its target's length first. An item whose target cannot be
    aligned has a loss of infinity, or with `zero_infinity` of 0, and a gradient of 0.
    """
    _check_operands(log_probs, targets, blank)
    is_batched = log_probs.ndim == 3
    x = conversion.widen(log_probs if is_batched else log_probs[:, None])
    if not is_batched and targets.ndim == 1:
        targets = targets[None]
    steps, batch, classes = x.shape
    if targets.ndim not in (1, 2) or (targets.ndim == 2 and targets.shape[0] != batch):
        raise ShapeError(
            f"{_NAME}: log_probs of shape {log_probs.shape} are [time, batch, classes], and need "
            f"targets of shape [{batch}, longest] or [total length], got {targets.shape}."
        )
    frames = _lengths("input_lengths", input_lengths, x, steps)
    lengths = _lengths("target_lengths", target_lengths, x, targets.shape[-1])
    width = _width(target_lengths, targets.shape[-1], steps)
    labels = _state_labels(targets.astype(dtypes.int64), lengths, width, blank, classes)
    losses = -_log_likelihoods(x, labels, frames, lengths)
    if arguments.flag(_NAME, "zero_infinity", zero_infinity):
        losses = logic.where(losses == math.inf, 0, losses)
    if reduction == "mean":
        losses = losses / lengths.clip(1).astype(losses.dtype)
    return reduced(_NAME, losses if is_batched else losses[0], reduction).astype(log_probs.dtype)


def _log_likelihoods(x: Tensor, labels: Tensor, frames: Tensor, lengths: Tensor) -> Tensor:
    """The forward algorithm. A path stays in its state, takes the next, or skips a blank."""
    steps, (batch, count) = x.shape[0], labels.shape
    states = creation.positions((count,), x.device)
    # Only a blank between two labels that differ may be skipped.
    may_skip = labels != selection.take_valid(labels, (states - 2).clip(0), 1)
    is_running = creation.positions((steps, 1, 1), x.device) < frames[:, None]
    emissions = logic.where(is_running, gather(x, labels[None], 2), 0)
    never = creation.full((batch, 2), -math.inf, dtype=x.dtype, device=x.device)

    def step(scores: Tensor, frame: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        emission, runs = frame
        shifted = movement.concat([never, scores], axis=1)
        skipping, advancing = (movement.narrow(shifted, 1, start, count) for start in (0, 1))
        paths = stack([scores, advancing, logic.where(may_skip, skipping, -math.inf)])
        return logic.where(runs, logsumexp(paths, axis=0) + emission, scores), None

    zeros = creation.zeros(labels.shape, dtype=x.dtype, device=x.device)
    scores, _ = scan(step, logic.where(states == 0, zeros, -math.inf), (emissions, is_running))
    last = 2 * lengths[:, None]
    is_final = (states == last) | (states == last - 1)
    return logsumexp(logic.where(is_final, scores, -math.inf), axis=1)


def _state_labels(targets: Tensor, lengths: Tensor, width: int, blank: int, classes: int) -> Tensor:
    """[batch, 2 * width + 1]: each item's labels, with a blank before, between and after them."""
    device, used = targets.device, targets
    if targets.ndim == 2:
        starts = creation.positions(lengths.shape, device) * targets.shape[1]
        used = logic.where(creation.positions_along(targets, 1) < lengths[:, None], targets, blank)
    else:
        starts, total = cumulative_sum(lengths) - lengths, lengths.sum()
        require_none(
            total != targets.size,
            total,
            lambda n: ShapeError(
                f"{_NAME}: target_lengths add up to {n}, but there are {targets.size} targets."
            ),
        )
    require_none(
        (used < 0) | (used >= classes),
        used,
        lambda label: OutOfRangeError(
            f"{_NAME}: label {label} is out of range for {classes} classes (0 to {classes - 1})."
        ),
    )
    if not targets.size:
        return creation.full((lengths.size, 1), blank, device=device)
    states = creation.positions((2 * width + 1,), device)
    index = (starts[:, None] + states // 2).clip(0, targets.size - 1)
    is_label = (states % 2 == 1) & (states // 2 < lengths[:, None])
    return logic.where(is_label, selection.take_valid(used.reshape(-1), index, 0), blank)


def _width(lengths: Lengths, room: int, steps: int) -> int:
    """How many labels of each target to follow. One with more than `steps` has no alignment."""
    if not isinstance(lengths, Tensor):
        known = list(checks.each(lengths))
    else:
        known = lengths.reshape(-1).tolist() if tracing.thread.trace is None else []
    if known and not any(isinstance(n, Tensor) or is_free(n) for n in known):
        return int(max(known))
    return min(room, steps, key=typical)


def _lengths(role: str, value: Lengths, x: Tensor, most: int) -> Tensor:
    """As int64 [batch], after checking that each is from 0 to `most`."""
    batch = x.shape[1]
    if not isinstance(value, Tensor):
        items = [
            n if isinstance(n, Tensor) else checks.size(_NAME, f"each of {role}", n)
            for n in checks.each(value)
        ]
        value = creation.tensor(items, None if items else dtypes.int64, x.device)
    if not value.dtype.is_int:
        raise DTypeError(f"{_NAME}: {role} must be ints, got {value.dtype}.")
    if value.ndim > 1 or value.size != batch:
        raise ShapeError(
            f"{_NAME}: log_probs are [time, batch, classes], so {role} must have shape "
            f"{(batch,)}, got {value.shape}."
        )
    dispatch.locate(_NAME, (x, value))
    lengths = value.astype(dtypes.int64).reshape(batch)
    require_none(
        (lengths < 0) | (lengths > most),
        lengths,
        lambda n: OutOfRangeError(f"{_NAME}: {role} must be from 0 to {most}, got {n}."),
    )
    return lengths


def _check_operands(log_probs: Tensor, targets: Tensor, blank: int) -> None:
    checks.floats(_NAME, log_probs)
    checks.tensors(_NAME, targets)
    dispatch.locate(_NAME, (log_probs, targets))
    if log_probs.ndim not in (2, 3):
        raise ShapeError(
            f"{_NAME}: expected log_probs of shape [time, batch, classes] or [time, classes], "
            f"got {log_probs.shape}."
        )
    if not targets.dtype.is_int:
        raise DTypeError(f"{_NAME}: targets must be ints, got {targets.dtype}.")
    classes = log_probs.shape[-1]
    if not within_limit(checks.size(_NAME, "blank", blank, least=0) + 1, classes):
        raise ArgumentError(f"{_NAME}: blank {blank} is out of range for {classes} classes.")


class CTCLoss(Module):
    """`ctc_loss` as a module: log-probabilities [time, batch, classes], targets, lengths -> []."""

    def __init__(
        self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False
    ) -> None:
        name = "CTCLoss"
        self.blank = checks.integer(name, "blank", blank, least=0)
        self.reduction = arguments.choice(name, "reduction", reduction, REDUCTIONS)
        self.zero_infinity = arguments.flag(name, "zero_infinity", zero_infinity)

    def forward(
        self, log_probs: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths
    ) -> Tensor:
        settings = self.blank, self.reduction, self.zero_infinity
        return ctc_loss(log_probs, targets, input_lengths, target_lengths, *settings)
