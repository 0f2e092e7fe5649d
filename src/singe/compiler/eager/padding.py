"""Zeros around the spatial axes of [batch, channels, *sizes], and steps along those axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from singe.compiler.cpu.target import Target
from singe.compiler.eager import layout, maps
from singe.compiler.eager.launch import address, allocate
from singe.compiler.eager.layout import Layout
from singe.core.backend import Array
from singe.core.ops import Op, Shape

Padding = Sequence[tuple[int, int]]


def spaced(x: Layout, steps: Sequence[int]) -> Shape:
    """In bytes, these steps along the spatial axes."""
    return tuple(step * stride for step, stride in zip(steps, x.strides[2:], strict=True))


def enlarged(x: Layout, padding: Padding) -> Layout:
    sizes = (size + sum(pads) for size, pads in zip(x.shape[2:], padding, strict=True))
    return layout.dense((*x.shape[:2], *sizes), x.dtype)


def padded(target: Target, x: Layout, padding: Padding) -> tuple[Layout, Callable[[Array], Array]]:
    """The layout of `x` with its zeros, and the function that adds them."""
    if not any(map(any, padding)):
        return x, lambda array: array
    whole = enlarged(x, padding)
    copy = maps.launch_for(target, Op.CAST, whole._replace(shape=x.shape), [x])
    corner = sum(spaced(whole, [before for before, _ in padding]))

    def pad(array: Array) -> Array:
        result, place = allocate(whole)
        result.fill(0)
        copy(place + corner, address(array))
        return result

    return whole, pad
