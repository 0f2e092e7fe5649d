"""Convolution and its two gradients, as contractions whose strides slide over a padded array."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from singe.compiler.cpu.target import Target
from singe.compiler.eager import layout, products
from singe.compiler.eager.launch import Plan, address, allocate
from singe.compiler.eager.layout import Axis, Layout
from singe.compiler.eager.padding import padded, spaced
from singe.compiler.eager.products import Contraction, Product
from singe.core.backend import Array
from singe.core.ops import Window


def plan_forward(target: Target, x: Layout, weight: Layout, result: Layout, window: Window) -> Plan:
    x, pad = padded(target, x, window.padding)
    filters, channels = weight.shape[0] // window.groups, weight.shape[1]
    y, a, w, none = result.strides, x.strides, weight.strides, (0,) * len(window.stride)
    work = Contraction(
        batch=[Axis(window.groups, (filters * y[1], channels * a[1], filters * w[0]))],
        terms=[
            Axis(channels, (0, a[1], w[1])),
            *layout.axes_of(weight.shape[2:], none, spaced(x, window.dilation), w[2:]),
        ],
        rows=[
            Axis(x.shape[0], (y[0], a[0], 0)),
            *layout.axes_of(result.shape[2:], y[2:], spaced(x, window.stride), none),
        ],
        columns=[Axis(filters, (y[1], 0, w[0]))],
    )
    contract = products.plan(target, work, result)
    return lambda x, weight: contract(pad(x), weight)


def plan_weight_gradient(
    target: Target, grad: Layout, x: Layout, result: Layout, window: Window
) -> Plan:
    x, pad = padded(target, x, window.padding)
    filters, channels = result.shape[0] // window.groups, result.shape[1]
    w, g, a, none = result.strides, grad.strides, x.strides, (0,) * len(window.stride)
    work = Contraction(
        batch=[Axis(window.groups, (filters * w[0], filters * g[1], channels * a[1]))],
        terms=[
            Axis(x.shape[0], (0, g[0], a[0])),
            *layout.axes_of(grad.shape[2:], none, g[2:], spaced(x, window.stride)),
        ],
        rows=[Axis(filters, (w[0], g[1], 0))],
        columns=[
            Axis(channels, (w[1], 0, a[1])),
            *layout.axes_of(result.shape[2:], w[2:], none, spaced(x, window.dilation)),
        ],
    )
    contract = products.plan(target, work, result)
    return lambda grad, x: contract(grad, pad(x))


class _Phase(NamedTuple):
    """Along one axis, every `stride`-th input from `first` on. The same taps meet them all."""

    first: int
    inputs: int
    taps: range
    output: int
    """Where the first tap meets the first input. It may lie outside the output."""
    retreat: int
    """How much earlier in the output the next tap meets it."""


def plan_input_gradient(
    target: Target, grad: Layout, weight: Layout, result: Layout, window: Window
) -> Plan:
    """A convolution of the padded gradient for each phase of the stride."""
    phases = [
        _phases(result.shape[2 + n], weight.shape[2 + n], window, n)
        for n in range(len(window.stride))
    ]
    padding = [
        (
            max([0, *(p.retreat * (len(p.taps) - 1) - p.output for p in along)]),
            max([0, *(p.output + p.inputs - size for p in along)]),
        )
        for along, size in zip(phases, grad.shape[2:], strict=True)
    ]
    grad, pad = padded(target, grad, padding)
    filters, channels = weight.shape[0] // window.groups, weight.shape[1]
    x, g, w, none = result.strides, grad.strides, weight.strides, (0,) * len(window.stride)
    calls, covered = [], 0
    for phase in itertools.product(*phases):
        inputs, taps = tuple(p.inputs for p in phase), tuple(len(p.taps) for p in phase)
        backwards = spaced(grad, [-p.retreat for p in phase])
        work = Contraction(
            batch=[Axis(window.groups, (channels * x[1], filters * g[1], filters * w[0]))],
            terms=[
                Axis(filters, (0, g[1], w[0])),
                *layout.axes_of(
                    taps, none, backwards, spaced(weight, [p.taps.step for p in phase])
                ),
            ],
            rows=[
                Axis(result.shape[0], (x[0], g[0], 0)),
                *layout.axes_of(inputs, spaced(result, window.stride), g[2:], none),
            ],
            columns=[Axis(channels, (x[1], 0, w[1]))],
        )
        outputs = [p.output + before for p, (before, _) in zip(phase, padding, strict=True)]
        offsets = (
            sum(spaced(result, [p.first for p in phase])),
            sum(spaced(grad, outputs)),
            sum(spaced(weight, [p.taps.start for p in phase])),
        )
        calls.append((Product(target, work, result.dtype), offsets))
        covered += math.prod(inputs)

    def run(grad: Array, weight: Array) -> Array | None:
        source, (array, place) = pad(grad), allocate(result)
        if covered < math.prod(result.shape[2:]):
            array.fill(0)
        for product, (in_result, in_grad, in_weight) in calls:
            product(place + in_result, address(source) + in_grad, address(weight) + in_weight)
        # The padding times a weight that isn't finite gives NaN, where the op has no such term.
        # That would show in both arrays, so looking at the smaller one is usually enough.
        suspects = sorted((weight, array), key=np.size)
        is_wrong = source is not grad and not any(np.isfinite(x).all() for x in suspects)
        return None if is_wrong else array

    return run


def _phases(size: int, taps: int, window: Window, axis: int) -> list[_Phase]:
    """Those that any tap meets. Input i meets tap t at output (i + padding - t * gap) / stride."""
    stride, gap, (before, _) = window.stride[axis], window.dilation[axis], window.padding[axis]
    common, phases = math.gcd(stride, gap), []
    for first in range(min(stride, size)):
        tap = next((t for t in range(taps) if (first + before - t * gap) % stride == 0), None)
        if tap is not None:
            inputs, output = len(range(first, size, stride)), (first + before - tap * gap) // stride
            meeting = range(tap, taps, stride // common)
            phases.append(_Phase(first, inputs, meeting, output, gap // common))
    return phases
