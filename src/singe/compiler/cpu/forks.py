"""Running small kernels that don't depend on each other side by side.

Sharing a small kernel's tasks gains little: the threads meet at its end, and its data moves between
their caches. Independent chains of such kernels, as in an actor beside a critic, instead go to a
thread each, and the threads meet once. No kernel changes, and so no bit of a result.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from singe.compiler.cpu.kernels import (
    POINTS,
    FilterKernel,
    KernelCall,
    LoopKernel,
    MatrixKernel,
    PackKernel,
    ProductKernel,
)
from singe.compiler.cpu.plan import Fork, Step, buffers_of, written_by
from singe.compiler.ir.stage import Buffer, Opcode
from singe.compiler.schedule.loop_order import Guard
from singe.compiler.schedule.materialize import work_of
from singe.graph.sizes import is_static

# A cost counts instructions on single elements, of which a core does about 20,000 in a microsecond.
_ROW = 2**10
_MEETING = 2**15
_SMALL = 2**22
_BRIEF = 2**18
"""Less than it takes to wake a thread, or to get the GIL back from one."""
_WINDOW = 96  # kernels


def cost_of(step: Step) -> float:
    """Infinite where it is not known."""
    if isinstance(step, Guard):
        return 0
    kernel = step.kernel if isinstance(step, KernelCall) else None
    if isinstance(kernel, MatrixKernel):
        return _ROW + 4 * kernel.total_work if is_static(kernel.total_work) else math.inf
    if isinstance(kernel, PackKernel):
        each = 4 * kernel.packed_depth
    elif isinstance(kernel, FilterKernel):
        each = 4 * POINTS * kernel.channels
    elif isinstance(kernel, LoopKernel | ProductKernel):
        each = sum(1 if isinstance(x.op, Opcode) else work_of(x.op) for x in kernel.instructions)
        if isinstance(kernel, ProductKernel):
            each += math.prod(dim.size for dim in kernel.summed) // 2
    else:
        return math.inf
    cost = each * math.prod(kernel.sizes)
    return _ROW + cost if is_static(cost) else math.inf


def is_brief(schedule: Sequence[Step]) -> bool:
    """Whether it is best run on one thread, which keeps the GIL."""
    return all(total < _BRIEF for total in itertools.accumulate(map(cost_of, schedule)))


class _Kernel(NamedTuple):
    time: int
    cost: float
    alone: float
    """Its cost if all threads share its tasks."""
    after: set[int]
    """The times of the kernels that it must wait for."""


def forked(
    schedule: Sequence[Step], in_place: Mapping[Buffer, Buffer], threads: int
) -> tuple[list[Step], tuple[Fork, ...]]:
    """The steps in a new order, and the forks. Each output in `in_place` may overwrite an input."""
    if threads < 2 or is_brief(schedule):
        return list(schedule), ()
    costs = list(map(cost_of, schedule))
    order, forks = list[int](), list[Fork]()
    for is_small, run in itertools.groupby(
        range(len(schedule)),
        lambda time: isinstance(schedule[time], KernelCall) and costs[time] < _SMALL,
    ):
        if not is_small:
            order += run
            continue
        pending = _kernels({time: schedule[time] for time in run}, costs, in_place, threads)
        while pending:
            first, strands = _next_phase(pending[:_WINDOW], threads)
            order += first
            if strands:
                forks.append(tuple(itertools.accumulate(map(len, strands), initial=len(order))))
                order += itertools.chain(*strands)
            done = {*first, *itertools.chain(*strands)}
            pending[:_WINDOW] = [x for x in pending[:_WINDOW] if x.time not in done]
    return [schedule[time] for time in order], tuple(forks)


def overlapping(schedule: Sequence[Step], forks: Sequence[Fork]) -> list[Step]:
    """For planning memory: each fork twice over, so that all its buffers are alive together."""
    steps = list(schedule)
    for start, *_, end in reversed(forks):
        steps[end:end] = schedule[start:end]
    return steps


def _kernels(
    calls: Mapping[int, Step],
    costs: Sequence[float],
    in_place: Mapping[Buffer, Buffer],
    threads: int,
) -> list[_Kernel]:
    writers, readers, kernels = dict[Buffer, int](), dict[Buffer, list[int]](), []
    for time, call in calls.items():
        assert isinstance(call, KernelCall)
        used, written = buffers_of(call), written_by(call)
        written = [*written, *(in_place[buffer] for buffer in written if buffer in in_place)]
        after = {writers[buffer] for buffer in used if buffer in writers}
        for buffer in written:
            after.update(readers.pop(buffer, ()))
            writers[buffer] = time
        for buffer in used:
            readers.setdefault(buffer, []).append(time)
        cost, ways = costs[time], min(call.tasks, threads)
        # A part of the data comes from another core's cache, whatever the number of threads.
        alone = cost if ways < 2 else cost / ways + min(cost / 5, 4 * _MEETING) + _MEETING
        kernels.append(_Kernel(time, cost, alone, after))
    return kernels


def _next_phase(kernels: Sequence[_Kernel], threads: int) -> tuple[list[int], list[list[int]]]:
    """The kernels to run next as usual, and the strands to run after them, if any gain time."""
    first, chains = _chains(kernels)
    strands: list[list[_Kernel]] = [[] for _ in range(min(threads, len(chains)))]
    for chain in sorted(chains, key=_cost, reverse=True):
        min(strands, key=_cost).extend(chain)
    usual = sum(kernel.alone for chain in chains for kernel in chain)
    if len(strands) > 1 and max(map(_cost, strands)) + 2 * _MEETING < usual:
        strands.sort(key=_cost, reverse=True)  # the caller starts sooner than a worker
        return first, [sorted(kernel.time for kernel in strand) for strand in strands]
    # Skipping several at a time keeps planning linear in the length of a program.
    return [kernel.time for kernel in kernels[: 1 + len(kernels) // 16]], []


def _chains(kernels: Sequence[_Kernel]) -> tuple[list[int], list[list[_Kernel]]]:
    """Tiny kernels that can run at once, and independent groups that need only those.

    A kernel that would join two groups of some size is left for later, as is all that needs it.
    """
    first, later = list[int](), set[int]()
    chain_of: dict[int, list[_Kernel]] = {}
    for kernel in kernels:
        needed = {id(chain_of[n]): chain_of[n] for n in sorted(kernel.after) if n in chain_of}
        *minor, major = sorted(needed.values(), key=_cost) or [[]]
        if not later.isdisjoint(kernel.after) or sum(map(_cost, minor)) > _MEETING:
            later.add(kernel.time)
        elif not needed and kernel.cost < _MEETING:
            first.append(kernel.time)
        else:
            joining = [*itertools.chain(*minor), kernel]
            major += joining
            chain_of |= dict.fromkeys((x.time for x in joining), major)
    return first, list({id(chain): chain for chain in chain_of.values()}.values())


def _cost(kernels: Sequence[_Kernel]) -> float:
    return sum(kernel.cost for kernel in kernels)
