"""Random bits, the same as the `numpy` device's."""

from __future__ import annotations

import math

from llvmlite import ir

from singe.compiler.cpu.codegen import philox
from singe.compiler.cpu.codegen.builder import I32, I64, lane_numbers
from singe.compiler.cpu.target import Target
from singe.compiler.eager import layout
from singe.compiler.eager.frame import KernelFunction
from singe.compiler.eager.launch import Kernel, Launch, Plan, address, allocate
from singe.core import dtypes
from singe.core.backend import Array
from singe.core.ops import Shape

_TASK_ELEMENTS = 2**14


def plan(target: Target, shape: Shape) -> Plan:
    result = layout.dense(shape, dtypes.int32)
    words = layout.Axis(math.prod(shape), (dtypes.int32.itemsize, 0, 0))
    span = layout.split([words], _TASK_ELEMENTS, _width(target))
    launch = Launch(Kernel(_generate, target), [span])

    def run(seed: Array, draw: Array) -> Array:
        array, place = allocate(result)
        launch(place, address(seed), address(draw))
        return array

    return run


def _width(target: Target) -> int:
    return 4 * target.lanes


def _generate(target: Target) -> ir.Module:
    f = KernelFunction(target, operands=3, spans=1)
    (part,), width = f.parts, _width(target)
    seed, draw = (f.load(operand, I64, 1, 1) for operand in f.operands[1:])
    for first in f.loop(part.start, part.stop, width):
        positions = f.ir.add(f.splat(f.lift(first), width), lane_numbers(I64, tuple(range(width))))
        words = philox.random_bits(f, seed, draw, positions, in_fours=True)
        place, left = f.at(f.operands[0], I32, first), f.minus(part.stop, first)
        with f.ir.if_else(f.compare(">=", left, width)) as (whole, tail):
            with whole:
                f.store(place, words, width)
            with tail:
                for lane in f.loop(0, left):
                    f.ir.store(f.lane(words, lane), f.at(place, I32, lane))
    return f.finish()
