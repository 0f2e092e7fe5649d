"""Sums and extremes of float32 along any axes. Sums are accumulated in float64."""

from __future__ import annotations

import math

import numpy as np
from llvmlite import ir

from singe.compiler.cpu.codegen import elements, elementwise
from singe.compiler.cpu.codegen.builder import F32, Value, Variable, splat_constant, width_of
from singe.compiler.cpu.target import Target
from singe.compiler.eager import layout
from singe.compiler.eager.frame import KernelFunction
from singe.compiler.eager.launch import Kernel, Launch, Plan, address, allocate
from singe.compiler.eager.layout import Layout
from singe.core import dtypes
from singe.core.backend import Array
from singe.core.dtypes import DType
from singe.core.ops import REDUCTIONS, Op, Shape

_NEUTRAL = {Op.SUM: 0.0, Op.MAX: -math.inf, Op.MIN: math.inf}
_JOINS: dict[Op, np.ufunc] = {Op.SUM: np.add, Op.MAX: np.maximum, Op.MIN: np.minimum}
OPS = frozenset(_NEUTRAL)

_TASK_ELEMENTS = 2**16
_COLUMNS = 1024  # their totals stay in the first cache


def plan(target: Target, op: Op, x: Layout, shape: Shape) -> Plan | None:
    if x.dtype is not dtypes.float32:
        return None
    total_type = _total_type(op)
    order = layout.memory_order(x.strides)
    result = layout.dense(shape, total_type, order)
    axes = layout.axes_of(x.shape, result.stretched(len(shape)), x.strides)
    *outer, inner = layout.merged((axes[n] for n in order), 2)
    keeps_run = inner.strides[0] != 0
    run = layout.split([inner], _COLUMNS if keeps_run else _TASK_ELEMENTS, 2 * target.lanes)
    rows = _TASK_ELEMENTS // min(run.block, run.size)
    summed = layout.split(layout.merged((a for a in outer if not a.strides[0]), 2), rows)
    kept = layout.split(layout.merged((a for a in outer if a.strides[0]), 2), rows // summed.block)

    # Each block of the reduced axes has its own copy of the result.
    size = math.prod(shape) * total_type.itemsize
    per_run = 1 if keeps_run else run.blocks
    partial = Layout((summed.blocks * per_run, *shape), (size, *result.strides), total_type)
    settings = (keeps_run, size * per_run, 0 if keeps_run else size)
    launch = Launch(Kernel(_generate, target, (op,)), [kept, summed, run], settings)
    join = _JOINS[op].reduce

    def reduce(array: Array) -> Array:
        totals, place = allocate(partial)
        launch(place, address(array))
        total: Array = join(totals) if len(totals) > 1 else totals[0]
        return total.astype(np.float32, copy=False)

    return reduce


def _total_type(op: Op) -> DType:
    return dtypes.float64 if op is Op.SUM else dtypes.float32


def _generate(target: Target, op: Op) -> ir.Module:
    return _Reduction(target, op).emit()


class _Reduction(KernelFunction):
    def __init__(self, target: Target, op: Op) -> None:
        super().__init__(target, operands=2, spans=3)
        self._op = op
        self._dtype = _total_type(op)
        self._element = elements.in_memory(self._dtype)
        self._kept, self._summed, self._run = self.parts
        self._width = 2 * target.lanes

    def emit(self) -> ir.Module:
        copy = self.add(
            self.product(self._summed.number, self.setting(1)),
            self.product(self._run.number, self.setting(2)),
        )
        keeps_run = self.compare("!=", self.setting(0), 0)
        for _, (result_offset, offset) in self.walk(self._kept):
            result = self.moved(self.operands[0], copy, result_offset)
            x = self.moved(self.operands[1], offset)
            with self.ir.if_else(keeps_run) as (columns, rows):
                with columns:
                    self._columns(result, x)
                with rows:
                    self._rows(result, x)
        return self.finish()

    def _columns(self, result: Value, x: Value) -> None:
        for position, width in self.run_of(self._run, self._width):
            self.store(self.at(result, self._element, position), self._neutral(width), width)
        for _, (_, offset) in self.walk(self._summed):
            for position, width in self.run_of(self._run, self._width):
                place = self.at(result, self._element, position)
                total = self.load(place, self._element, width, width)
                self.store(place, self._join(total, self._terms(x, offset, position, width)), width)

    def _rows(self, result: Value, x: Value) -> None:
        totals = {width: Variable(self, self._neutral(width)) for width in (self._width, 1)}
        for _, (_, offset) in self.walk(self._summed):
            for position, width in self.run_of(self._run, self._width):
                terms = self._terms(x, offset, position, width)
                totals[width].set(self._join(totals[width].get(), terms))
        total = totals[self._width].get()
        while half := width_of(total) // 2:
            halves = (self.shuffle(total, range(first, first + half)) for first in (0, half))
            total = self._join(*halves)
        self.store(result, self._join(total, totals[1].get()), 1)

    def _terms(self, x: Value, offset: Value, position: Value, width: int) -> Value:
        value = self.read(self.moved(x, offset), F32, position, self._run.inner_strides[1], width)
        return elements.convert(self, value, dtypes.float32, self._dtype)

    def _neutral(self, width: int) -> Value:
        return splat_constant(self._element, width, _NEUTRAL[self._op])

    def _join(self, *values: Value) -> Value:
        return elementwise.emit(self, REDUCTIONS[self._op], values, self._dtype)
