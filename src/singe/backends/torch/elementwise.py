"""Elementwise primitives, guarded where PyTorch raises, traps or leaves the result open."""

from collections.abc import Callable

import torch

from singe.core.dtypes import DType
from singe.core.ops import Op, functions_in


def cast(x: torch.Tensor, dtype: DType, kind: torch.dtype) -> torch.Tensor:
    """`kind` is PyTorch's type for `dtype`, or float32 on the way to a half type."""
    if not (x.is_floating_point() and dtype.is_int):
        return x.to(kind)
    x = x.float() if x.element_size() == 2 else x
    low, high = dtype.limits
    fitting = x.masked_fill(~((x > float(low)) & (x < float(high))), 0).to(kind)
    return fitting.masked_fill(x >= float(high), high).masked_fill(x <= float(low), low)


def copysign_of_halves(x: torch.Tensor, sign: torch.Tensor) -> torch.Tensor:
    """By bits, since PyTorch may drop the sign of a NaN when it converts one."""
    return (x.view(torch.int16) & 0x7FFF | sign.view(torch.int16) & -0x8000).view(x.dtype)


def _abs(x: torch.Tensor) -> torch.Tensor:
    return x if x.dtype == torch.bool else x.abs()


def _floor_divide(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.is_floating_point():
        return torch.floor_divide(a, b)
    traps = _traps(b)
    # a * 0 and a * -1 are the very results wanted.
    return torch.where(traps, a * b, torch.floor_divide(a, b.masked_fill(traps, 1)))


def _remainder(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if not a.is_floating_point():
        return torch.remainder(a, b.masked_fill(_traps(b), 1))
    # PyTorch's vector loop gives NaN where a / b overflows. Taking whole multiples of b away
    # first, which is exact, keeps every quotient in range.
    scale = 2.0**800 if a.dtype == torch.float64 else 2.0**100
    a = a.fmod(b * scale * scale).fmod(b * scale)
    return torch.remainder(a, b).copysign(b)  # PyTorch gives a zero the sign of a


def _traps(divisor: torch.Tensor) -> torch.Tensor:
    """Where an int division may fault: by 0, and by -1 if the dividend is the least int."""
    return (divisor == 0) | (divisor == -1) if divisor.is_signed() else divisor == 0


def _shift_left(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    beyond = _beyond_width(count)
    return (x << count.masked_fill(beyond, 0)).masked_fill(beyond, 0)


def _shift_right(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    beyond = _beyond_width(count)
    shifted = x >> count.masked_fill(beyond, 8 * count.element_size() - 1)
    return shifted if x.is_signed() else shifted.masked_fill(beyond, 0)


def _beyond_width(count: torch.Tensor) -> torch.Tensor:
    return (count < 0) | (count >= 8 * count.element_size())


FUNCTIONS: dict[Op, Callable[..., torch.Tensor]] = functions_in(torch) | {
    Op.ABS: _abs,
    Op.FLOOR_DIVIDE: _floor_divide,
    Op.REMAINDER: _remainder,
    Op.SHIFT_LEFT: _shift_left,
    Op.SHIFT_RIGHT: _shift_right,
}
