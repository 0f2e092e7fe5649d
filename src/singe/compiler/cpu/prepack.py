"""Packing a matrix once for all the products that use it, as those of a recurrent layer do."""

from __future__ import annotations

import collections
from collections.abc import Container, Sequence

from singe.compiler.cpu.kernels import KernelCall, Operand, Packing, PackKernel, ProductKernel
from singe.compiler.cpu.plan import Call
from singe.compiler.cpu.tasks import ceil_div, round_up
from singe.compiler.ir.stage import Buffer
from singe.graph.sizes import is_static

_USES_WORTH_A_COPY = 3
_TASKS = 8


def prepack(calls: Sequence[Call], invariant: Container[Buffer] = ()) -> list[Call]:
    """An `invariant` buffer is read in every iteration of a loop, and so is always worth a copy."""
    copy_keys = [_packed_copy(call) if isinstance(call, KernelCall) else None for call in calls]
    uses = collections.Counter(copy_keys)
    copies: dict[tuple[PackKernel, Operand], Operand] = {}
    result: list[Call] = []
    for call, copy_key in zip(calls, copy_keys, strict=True):
        if copy_key is None or (
            uses[copy_key] < _USES_WORTH_A_COPY and copy_key[1].buffer not in invariant
        ):
            result.append(call)
            continue
        assert isinstance(call, KernelCall)
        pack, source = copy_key
        if copy_key not in copies:
            size = round_up(pack.sizes[0], pack.width) * pack.packed_depth
            copies[copy_key] = Operand(Buffer(size, pack.dtype), 0)
            result.append(KernelCall(pack, (copies[copy_key], source), call.origins[:1]))
        result.append(_reading(call, pack, copies[copy_key]))
    return result


def _packed_copy(call: KernelCall) -> tuple[PackKernel, Operand] | None:
    """The packed copy that a product would read, if its right operand is one matrix."""
    kernel = call.kernel
    if not isinstance(kernel, ProductKernel) or len(kernel.summed) > 1 or any(kernel.right[:-1]):
        return None
    tiling, columns, (depth, _, along) = kernel.tiling, kernel.sizes[-1], kernel.summed[0]
    if tiling.packing is Packing.NONE or kernel.has_margins:  # margins read it unpacked too
        return None
    if not is_static(columns, depth):
        return None
    block = round_up(ceil_div(columns, _TASKS), tiling.columns)
    shape = depth, along, kernel.right[-1], tiling.columns, tiling.lanes, kernel.dtype
    return PackKernel((columns,), (min(block, columns),), *shape, tiling.bfloat16), call.operands[1]


def _reading(call: KernelCall, pack: PackKernel, copy: Operand) -> KernelCall:
    kernel = call.kernel
    assert isinstance(kernel, ProductKernel)
    kernel = kernel._replace(
        right=(*kernel.right[:-1], pack.packed_depth),
        summed=(kernel.summed[0]._replace(right=pack.width),),
        tiling=kernel.tiling._replace(packing=Packing.SHARED),
    )
    return call._replace(kernel=kernel, operands=(call.operands[0], copy, *call.operands[2:]))
