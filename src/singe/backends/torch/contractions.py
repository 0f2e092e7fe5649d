"""Matrix products, and convolution with its two gradients."""

import math

import torch

from singe.backends.torch import movement
from singe.core.ops import Op, Shape, Window

_PRODUCTS_AT_ONCE = 2**22


def matmul(a: torch.Tensor, b: torch.Tensor, shape: Shape) -> torch.Tensor:
    if a.is_floating_point():
        return torch.matmul(a, b)
    # PyTorch multiplies no int matrices on a GPU, and no bool ones anywhere.
    rows, columns = a.long().unsqueeze(-1), b.long().unsqueeze(-3)
    total = rows.new_zeros(shape)
    depth = max(1, _PRODUCTS_AT_ONCE // math.prod(shape))
    for start in range(0, a.shape[-1], depth):
        part = slice(start, start + depth)
        total += (rows[..., part, :] * columns[..., part, :]).sum(-2)
    return total


def matmul_into_float32(a: torch.Tensor, b: torch.Tensor, shape: Shape) -> torch.Tensor:
    """Of bfloat16 operands on a GPU. `torch.matmul` would round the sums too."""
    if len(shape) == 2:
        return torch.mm(a, b, torch.float32)
    batch, count = shape[:-2], math.prod(shape[:-2])
    a, b = (x.expand(*batch, -1, -1).reshape(count, *x.shape[-2:]) for x in (a, b))
    return torch.bmm(a, b, torch.float32).reshape(shape)


def convolution(
    op: Op, first: torch.Tensor, second: torch.Tensor, shape: Shape, window: Window
) -> torch.Tensor:
    """Any of the three, with the operands in the order of `core/ops.py`."""
    if not first.numel() or not second.numel():
        return first.new_zeros(shape)
    if op is Op.CONV:
        x, padding = _evenly_padded(first, window)
        y = torch.convolution(x, second, None, *_settings(window, padding))
        return y[..., *map(slice, shape[2:])]

    # Of the operand whose gradient is wanted, PyTorch reads only the shape.
    if op is Op.CONV_WEIGHT_GRAD:
        x, padding = _evenly_padded(second, window)
        return _gradient(1, first, x, first.new_empty(shape), window, padding)
    if _is_even(window):
        padding = [before for before, _ in window.padding]
        return _gradient(0, first, first.new_empty(shape), second, window, padding)
    x = first.new_empty(movement.padded_shape(shape, window))
    grad = _gradient(0, first, x, second, window, [0] * len(window.padding))
    return movement.unpadded(grad, shape, window)


def _gradient(
    operand: int,
    grad: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    window: Window,
    padding: list[int],
) -> torch.Tensor:
    """For the input, which is operand 0, or for the weight."""
    # A transposed convolution may ask for an input with room for more windows than it has.
    spare = []
    for axis, (stride, gap) in enumerate(zip(window.stride, window.dilation, strict=True), start=2):
        room = x.shape[axis] + 2 * padding[axis - 2] - (weight.shape[axis] - 1) * gap - 1
        spare.append((0, room // stride + 1 - grad.shape[axis]))
    grad = movement.padded(grad, window._replace(padding=tuple(spare)))
    wanted = [index == operand for index in range(3)]
    backward = torch.ops.aten.convolution_backward
    return backward(grad, x, weight, None, *_settings(window, padding), wanted)[operand]


def _is_even(window: Window) -> bool:
    return all(before == after for before, after in window.padding)


def _evenly_padded(x: torch.Tensor, window: Window) -> tuple[torch.Tensor, list[int]]:
    """The input, and the padding that is left to PyTorch, which pads both ends alike."""
    if _is_even(window):
        return x, [before for before, _ in window.padding]
    return movement.padded(x, window), [0] * len(window.padding)


def _settings(window: Window, padding: list[int]) -> tuple[object, ...]:
    transposed, output_padding = False, [0] * len(padding)
    return window.stride, padding, window.dilation, transposed, output_padding, window.groups
