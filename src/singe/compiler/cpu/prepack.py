"""Packing a product's right operand ahead: once for several products, or for many calls."""

from __future__ import annotations

import collections
import itertools
import math
import operator
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from singe.compiler.cpu.kernels import KernelCall, Operand, Packing, PackKernel, ProductKernel
from singe.compiler.cpu.plan import Call
from singe.compiler.cpu.tasks import ceil_div, round_up
from singe.compiler.ir.stage import Buffer
from singe.compiler.ir.strided import row_major
from singe.core.frozen import FrozenDict
from singe.core.ops import Shape
from singe.graph.sizes import is_static

_USES_WORTH_A_COPY = 3
_TASKS = 8
_MOST_MATRICES = 512
_WORTH_PREFETCHING = 2**15  # bytes


class Copy(NamedTuple):
    """A stack of packed matrices: one for each group, and for terms that make no single run."""

    pack: PackKernel
    source: Operand
    sizes: Shape
    strides: tuple[int, ...]
    """From one matrix to the next, in the source."""

    @property
    def matrix_size(self) -> int:
        return round_up(self.pack.sizes[0], self.pack.width) * self.pack.packed_depth

    def buffer(self) -> Buffer:
        return Buffer(math.prod(self.sizes) * self.matrix_size, self.pack.dtype)

    def calls(self, target: Buffer) -> list[KernelCall]:
        places = itertools.product(*map(range, self.sizes))
        starts = (self.source.offset + sum(map(operator.mul, x, self.strides)) for x in places)
        return [
            KernelCall(
                self.pack,
                (Operand(target, number * self.matrix_size), Operand(self.source.buffer, start)),
            )
            for number, start in enumerate(starts)
        ]


def prepack(
    calls: Sequence[Call],
    invariant: Container[Buffer] = (),
    kept: Mapping[Copy, Buffer] = FrozenDict(),
) -> list[Call]:
    """An `invariant` buffer is read in every iteration of a loop, and so is always worth a copy.

    The copies that are `kept` from call to call have been made elsewhere.
    """
    wanted = list(map(copy_for, calls))
    uses, made = collections.Counter(wanted), dict(kept)
    result: list[Call] = []
    for call, copy in zip(calls, wanted, strict=True):
        if copy is None or not (copy in kept or _is_reused(copy, uses[copy], invariant)):
            result.append(call)
            continue
        assert isinstance(call, KernelCall)
        if copy not in made:
            made[copy] = copy.buffer()
            result += (x._replace(origins=call.origins[:1]) for x in copy.calls(made[copy]))
        is_cold = copy in kept and made[copy].bytes >= _WORTH_PREFETCHING
        result.append(_reading(call, copy, made[copy], is_cold=is_cold))
    return result


def _is_reused(copy: Copy, uses: int, invariant: Container[Buffer]) -> bool:
    return not copy.sizes and (uses >= _USES_WORTH_A_COPY or copy.source.buffer in invariant)


def copy_for(call: Call) -> Copy | None:
    """The packed copy that a product could read in place of its right operand."""
    if not isinstance(call, KernelCall) or not isinstance(kernel := call.kernel, ProductKernel):
        return None
    tiling, columns = kernel.tiling, kernel.sizes[-1]
    if tiling.packing is Packing.NONE or kernel.has_margins:  # margins read it unpacked too
        return None
    if not is_static(*(dim.size for dim in kernel.summed)):
        return None
    groups, outer, run = _layout(kernel)
    sizes = (*(kernel.sizes[n] for n in groups), *(kernel.summed[n].size for n in outer))
    strides = (*(kernel.right[n] for n in groups), *(kernel.summed[n].right for n in outer))
    if not is_static(columns, *sizes) or math.prod(sizes) > _MOST_MATRICES:
        return None
    depth, along = math.prod(kernel.summed[n].size for n in run), kernel.summed[run[-1]].right
    block = min(columns, round_up(ceil_div(columns, _TASKS), tiling.columns))
    shape = depth, along, kernel.right[-1], tiling.columns, tiling.lanes, kernel.dtype
    pack = PackKernel((columns,), (block,), *shape, tiling.bfloat16)
    return Copy(pack, call.operands[1], sizes, strides)


def _layout(kernel: ProductKernel) -> tuple[list[int], list[int], list[int]]:
    """The axes of groups, the summed axes that are stacked too, and those of one matrix's terms.

    Terms keep their order in memory, so that a block of the sum is one run of each tile.
    """
    summed, run = kernel.summed, [len(kernel.summed) - 1]  # pairs lie along the last axis
    if not kernel.tiling.bfloat16 and is_static(*(dim.right for dim in summed)):
        *others, innermost = sorted(range(len(summed)), key=lambda n: -abs(summed[n].right))
        run = [innermost]
        while others and summed[others[-1]].right == summed[run[0]].size * summed[run[0]].right:
            run.insert(0, others.pop())
    groups = [axis for axis, stride in enumerate(kernel.right[:-1]) if stride]
    return groups, [axis for axis in range(len(summed)) if axis not in run], run


def _reading(call: KernelCall, copy: Copy, packed: Buffer, *, is_cold: bool) -> KernelCall:
    kernel, pack = call.kernel, copy.pack
    assert isinstance(kernel, ProductKernel)
    groups, outer, run = _layout(kernel)
    stacked = iter(row_major([*copy.sizes, copy.matrix_size]))
    right = [next(stacked) if axis in groups else 0 for axis in range(len(kernel.right) - 1)]
    steps = dict(zip(outer, stacked, strict=False))
    steps |= zip(run, row_major([*(kernel.summed[n].size for n in run), pack.width]), strict=False)
    left, is_far, epilogue = kernel.tiling.prefetches
    kernel = kernel._replace(
        right=(*right, pack.packed_depth),
        summed=tuple(dim._replace(right=steps[axis]) for axis, dim in enumerate(kernel.summed)),
        tiling=kernel.tiling._replace(
            packing=Packing.SHARED, prefetches=(left, (is_far or is_cold) and not outer, epilogue)
        ),
    )
    operands = call.operands[0], Operand(packed, 0), *call.operands[2:]
    return call._replace(kernel=kernel, operands=operands)
