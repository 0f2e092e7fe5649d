"""Whether a recording computes what the program does op by op."""

import math
from collections.abc import Callable, Sequence

import torch

_RERUNS = 3
_SPREADS = 4
_ROUNDINGS = 64
_HALF_ROUNDINGS = 2


def agrees(
    found: Sequence[torch.Tensor],
    expected: Sequence[torch.Tensor],
    rerun: Callable[[], Sequence[torch.Tensor]],
) -> bool:
    """Whether the results differ by no more than rounding, or than reruns of `expected` do.

    Some kernels add in no fixed order. Where the terms cancel, the sum is nothing but that noise,
    and Adam scales it up to a whole step. So no fixed tolerance would do.
    """
    excess = {
        place: gap
        for place, (x, y) in enumerate(zip(found, expected, strict=True))
        if (gap := _distance(x, y)) and gap > _rounding(y)
    }
    for _ in range(_RERUNS):
        if excess:
            again = rerun()
            excess = {
                place: gap
                for place, gap in excess.items()
                if gap > _SPREADS * _distance(again[place], expected[place])
            }
    return not excess


def _distance(x: torch.Tensor, y: torch.Tensor) -> float:
    """The greatest difference. Between ints, or a number and NaN, any is infinite."""
    same = (x == y) | (x.isnan() & y.isnan())
    if same.all():
        return 0.0
    if not x.is_floating_point():
        return math.inf
    return float((x - y).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0).max())


def _rounding(x: torch.Tensor) -> float:
    if not x.is_floating_point():
        return 0.0
    roundings = _HALF_ROUNDINGS if x.element_size() == 2 else _ROUNDINGS
    return roundings * float(torch.finfo(x.dtype).eps) * float(x.abs().nan_to_num(0, 0).max())
