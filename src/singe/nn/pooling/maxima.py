"""The maximum of each window, with its index and gradient, for sliding and adaptive pools."""

import math
from typing import Any

from singe.core import dtypes
from singe.nn import arguments
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, logic
from singe.tensor.tape import taped, wrt

Maxima = Any
"""A tensor, or with `return_indices` a pair of them. A union would make every caller narrow it."""

NOWHERE = 2**48
"""An index beyond that of any element."""


def maxima(input: Tensor, windows: Tensor, inside: Tensor | None, indices: Tensor | None) -> Maxima:
    """The maxima of [batch, channels, *positions, *kernel] among the elements that are `inside`.

    They get the type and the batch axis of `input`. Given the `indices` of the windows' elements,
    it also returns those of the maxima. Unlike `max`, which shares the gradient among equal
    elements, it follows PyTorch and picks one: the last NaN, or else the first maximum.
    """
    rank = windows.ndim // 2 - 1
    axes, shape = range(-rank, 0), windows.shape[:-rank]
    values = (
        windows.detach() if inside is None else logic.where(inside, windows.detach(), -math.inf)
    )
    y = greatest = values.max(axes, keepdims=True)

    def picked(order: Tensor, beyond: int) -> Tensor:
        others = logic.where(values == greatest, order, beyond)
        return abs(logic.where(logic.isnan(values), -order, others).min(axes, keepdims=True))

    if windows.tracked:
        taps = creation.positions(windows.shape[-rank:], windows.device).astype(dtypes.int32)
        order = taps if inside is None else logic.where(inside, taps, taps.size)

        def rule(grad: Tensor, taps: Tensor, chosen: Tensor) -> Tensor:
            return logic.where(taps == chosen, grad, 0)

        y = taped(y, wrt(windows, rule, taps, picked(order, taps.size)))
    y = arguments.batched_as(input, y.reshape(shape).astype(input.dtype))
    if indices is None:
        return y
    index = picked(indices, NOWHERE)
    # Once exported, a window of -inf may get a finite maximum, which no element equals.
    index = logic.where(index < NOWHERE, index, indices.min(axes, keepdims=True))
    return y, arguments.batched_as(input, index.reshape(shape))
