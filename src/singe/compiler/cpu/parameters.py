"""Turning a kernel's sizes, strides and offsets into run-time parameters.

What remains is a template that serves every shape, so it is compiled only once. Dimensions of size
1 are added up to a usual rank, so that kernels of different ranks share a template too.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from singe.compiler.cpu.kernels import (
    Address,
    Kernel,
    LoopKernel,
    Packing,
    ProductKernel,
)
from singe.compiler.ir.stage import Instruction, Opcode
from singe.compiler.ir.strided import Dim
from singe.graph.sizes import Size, map_sizes, substituted, variable

Axes = Sequence[int | None]
"""For each dimension of a template, the kernel's dimension, or None for an added one."""

_OUTER_KEPT = 3
_OUTER_REDUCED = 2
_SUMMED = 3


def of_free_sizes(kernel: Kernel) -> tuple[Kernel, list[Size]]:
    """The kernel with a parameter for each free size, quotient, least and greatest in it."""
    parameters = _Parameters()
    new = functools.cache(lambda atom: parameters._new(variable(atom)))
    return map_sizes(kernel, lambda size: substituted(size, new)), list(parameters.values)


def parameterize(kernel: Kernel) -> tuple[Kernel, list[int]]:
    """The template, and the value of each variable: they are named "p0", "p1" and so on."""
    parameters = _Parameters()
    # A load at a computed position has sizes among its instructions.
    if not any(x.op is Opcode.LOAD and x.args for x in kernel.instructions):
        if isinstance(kernel, LoopKernel):
            kernel = parameters.of_loops(kernel)
        elif isinstance(kernel, ProductKernel) and kernel.tiling.row_axis is not None:
            kernel = parameters.of_product(kernel, kernel.tiling.row_axis)
    return kernel, parameters.values


class _Parameters:
    def __init__(self) -> None:
        self.values: list[int] = []

    def of_loops(self, kernel: LoopKernel) -> LoopKernel:
        last = len(kernel.sizes) - 1
        kept = _padded([axis for axis in range(last) if not kernel.reduced[axis]], _OUTER_KEPT)
        reduced: Axes = [axis for axis in range(last) if kernel.reduced[axis]]
        reduced = _padded(reduced, _OUTER_REDUCED) if any(kernel.reduced) else []
        axes = [*kept, *reduced, last]
        flags = (False,) * len(kept) + (True,) * len(reduced) + kernel.reduced[-1:]
        return kernel._replace(
            sizes=self._along(axes, kernel.sizes, 1),
            blocks=self._along(axes, kernel.blocks, 1),
            reduced=flags,
            instructions=tuple(self._instruction(x, axes, flags) for x in kernel.instructions),
            scratch=self._new(kernel.scratch),
        )

    def of_product(self, kernel: ProductKernel, row_axis: int) -> ProductKernel:
        last, tiling = len(kernel.sizes) - 1, kernel.tiling
        outer = _padded([axis for axis in range(last) if axis != row_axis], _OUTER_KEPT)
        axes, summed = [*outer, row_axis, last], _padded(range(len(kernel.summed)), _SUMMED)
        sizes, lefts, rights = ([dim[field] for dim in kernel.summed] for field in range(3))
        transposes = tiling.packing is Packing.TRANSPOSE
        dense = self._along(summed, tiling.dense, 0) if transposes else (0,) * len(summed)
        if tiling.bfloat16:  # it decides how pairs are made
            dense = (*dense[:-1], tiling.dense[-1])
        return kernel._replace(
            sizes=self._along(axes, kernel.sizes, 1),
            blocks=self._along(axes, kernel.blocks, 1),
            left=self._along(axes, kernel.left, 0),
            right=self._along(axes, kernel.right, 0),
            summed=tuple(
                map(
                    Dim,
                    self._along(summed, sizes, 1),
                    self._along(summed, lefts, 0),
                    self._along(summed, rights, 0),
                )
            ),
            tiling=tiling._replace(
                row_axis=len(outer),
                summed_blocks=self._along(summed, tiling.summed_blocks, 1),
                dense=dense,
                sums_in_blocks=self._new(tiling.sums_in_blocks),
            ),
            instructions=tuple(
                self._instruction(x, axes, (False,) * len(axes)) for x in kernel.instructions
            ),
        )

    def _instruction(
        self, instruction: Instruction, axes: Axes, reduced: Sequence[bool]
    ) -> Instruction:
        """Only the strides that decide where and how code is emitted stay as they are."""
        address = instruction.attr
        if not isinstance(address, Address):
            return instruction
        strides = [0 if axis is None else address.strides[axis] for axis in axes]
        is_fixed = [not any(strides)] * len(axes)
        if not any(stride for stride, flag in zip(strides, reduced, strict=True) if flag):
            is_fixed = [a or b for a, b in zip(is_fixed, reduced, strict=True)]  # one for each row
        if instruction.op is Opcode.INDEX:
            is_fixed = [stride in (0, 1) for stride in strides]
        is_fixed[-1] |= instruction.op is Opcode.STORE and strides[-1] == 1
        pairs = zip(strides, is_fixed, strict=True)
        return instruction._replace(
            attr=address._replace(
                strides=tuple(stride if fixed else self._new(stride) for stride, fixed in pairs),
                offset=address.offset and self._new(address.offset),
                block_strides=address.block_strides and self._along(axes, address.block_strides, 0),
            )
        )

    def _along(self, axes: Axes, numbers: Sequence[int], added: int) -> tuple[Any, ...]:
        return tuple([self._new(added if axis is None else numbers[axis]) for axis in axes])

    def _new(self, value: int) -> Any:
        """Its name differs from an int's text, since a kernel's text is its key in the cache."""
        self.values.append(value)
        return variable(f"p{len(self.values) - 1}")


def _padded(axes: Axes, rank: int) -> list[int | None]:
    return [*[None] * (rank - len(axes)), *axes]
