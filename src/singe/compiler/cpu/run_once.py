"""Splitting off the kernels that read only weights, whose results can be kept between calls.

Kernels are moved whole and never changed, so a result is the same bits wherever it is computed.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from singe.compiler.cpu import memory
from singe.compiler.cpu.forks import cost_of
from singe.compiler.cpu.kernels import KernelCall, Operand
from singe.compiler.cpu.plan import Call, ControlCall, Plan, buffers_of, written_by
from singe.compiler.cpu.prepack import Copy, copy_for
from singe.compiler.ir.stage import Access, Buffer
from singe.compiler.ir.strided import Strided
from singe.graph.sizes import Polynomial

MOST_BYTES = 2**30
"""What one program keeps. Further weights are packed at every call."""
COST_OF_A_LOOKUP = 2**16
"""Of finding the results that were kept for a call's weights."""
_MOST_GROWTH = 4  # a half type that is widened, in tiles that are half empty
_SMALL_BYTES = 2**16


class Split(NamedTuple):
    calls: list[Call]
    """Those that are left for every call."""
    once: list[KernelCall]
    copies: dict[Copy, Buffer]
    """The packed copies that `once` makes, for `prepack` to use."""


def split(
    calls: list[Call], weights: Collection[Buffer], outputs: Collection[Buffer], lookup: int
) -> Split:
    """Nothing is split off unless that saves more than `lookup`, the cost of finding results."""
    if not weights:
        return Split(calls, [], {})
    once = _chosen(calls, weights, outputs, MOST_BYTES)
    room = MOST_BYTES - _bytes(_written(once))
    known, moved = {*weights, *_written(once)}, set(map(id, once))
    rest, copies = [call for call in calls if id(call) not in moved], dict[Copy, Buffer]()
    for copy in dict.fromkeys(filter(None, map(copy_for, rest))):
        if copy.source.buffer in known and not any(_free_sizes((copy.pack, copy.source.offset))):
            packed = copy.buffer()
            if _fits(packed.bytes, copy.source.buffer.bytes, room):
                copies[copy] = packed
                once += copy.calls(packed)
                room -= packed.bytes
    is_worth_it = sum(map(cost_of, once)) > lookup
    return Split(rest, once, copies) if is_worth_it else Split(calls, [], {})


def with_prologues(found: Split, weights: Collection[Buffer], lookup: int) -> Split:
    """Also split off what loops make of weights before their first step, once they are planned."""
    calls, once = list(found.calls), list(found.once)
    for time, call in enumerate(calls if weights else ()):
        if isinstance(call, ControlCall) and call.bodies[0].prologue:
            calls[time], moved = _without_prologue(call, weights, _written(once))
            once += moved
    is_worth_it = sum(map(cost_of, once)) > lookup
    return found._replace(calls=calls, once=once) if is_worth_it else found


def _without_prologue(
    loop: ControlCall, weights: Collection[Buffer], stored: set[Buffer]
) -> tuple[ControlCall, list[KernelCall]]:
    """The results of the calls that leave become further values that the body captures."""
    (body,), operands = loop.bodies, loop.control.operands
    outer = {inner: x.buffer for inner, x in zip(body.inputs, operands, strict=False)}
    lifted = [
        call._replace(operands=tuple(Operand(outer.get(x, x), n) for x, n in call.operands))
        for call in body.prologue
    ]
    moved = _chosen(lifted, {*weights, *stored}, (), MOST_BYTES - _bytes(stored))
    gone, count = set(map(id, moved)), len(body.inputs)
    prologue = [call for call, x in zip(body.prologue, lifted, strict=True) if id(x) not in gone]
    results = list(dict.fromkeys(buffer for call in moved for buffer in written_by(call)))
    more = (Access(buffer, Strided.identity(buffer.size)) for buffer in results)
    control = loop.control._replace(operands=(*operands[:count], *more, *operands[count:]))
    body = body._replace(inputs=body.inputs + results, prologue=prologue)
    return loop._replace(control=control, bodies=(body,)), moved


def plans(once: Sequence[KernelCall], needed: Collection[Buffer]) -> tuple[Plan, ...]:
    """Independent ones, so that each is shared and renewed on its own. The rest reads `needed`."""
    found = []
    for group in _independent(once):
        used = dict.fromkeys(buffer for call in group for buffer in buffers_of(call))
        written = _written(group)
        inputs = [buffer for buffer in used if buffer not in written]
        outputs = [buffer for buffer in used if buffer in written and buffer in needed]
        arena = memory.plan_arena(group, {*inputs, *outputs})
        found.append(Plan(inputs, outputs, list(group), arena, {}))
    return tuple(found)


def within_growth(plan: Plan, weights: Collection[Buffer], growth: int) -> Plan:
    """For results that are stored in place of their weights, and may take `growth` more bytes.

    The parts that add the most go back into the schedule. The plan must have no forks.
    """
    read = {buffer for step in plan.schedule for buffer in buffers_of(step)}
    readers = collections.Counter(buffer for part in plan.once for buffer in part.inputs)

    def added_by(part: Plan) -> float:
        return _bytes(part.outputs) - sum(x.bytes / readers[x] for x in set(part.inputs) - read)

    kept, schedule = sorted(plan.once, key=added_by), plan.schedule
    allowed = growth + _bytes({*read, *readers}.intersection(weights))
    needed = read.intersection(weights)
    while _bytes([*needed, *(x for part in kept for x in part.outputs)]) > allowed:
        part = kept.pop()
        needed.update(part.inputs)
        schedule = [*part.schedule, *schedule]
    plan = plan._replace(schedule=schedule, once=tuple(kept))
    return plan._replace(arena=memory.plan_arena(schedule, plan.outside))


def _chosen(
    calls: Sequence[Call], weights: Collection[Buffer], outputs: Collection[Buffer], room: int
) -> list[KernelCall]:
    chosen: list[KernelCall] = []
    for group in _independent(_reading_only(calls, weights, outputs)):
        written = _written(group)
        size, used = _bytes(written), {buffer for call in group for buffer in buffers_of(call)}
        if _fits(size, _bytes(used - written), room):
            chosen += group
            room -= size
    return chosen


def _reading_only(
    calls: Sequence[Call], weights: Collection[Buffer], outputs: Collection[Buffer]
) -> list[KernelCall]:
    """A buffer is known once all the calls that write parts of it have been found."""
    writers = collections.Counter(buffer for call in calls for buffer in written_by(call))
    barred = set(outputs)
    while True:
        known, left, found = set(weights), writers.copy(), list[KernelCall]()
        for call in calls:
            written, used = written_by(call), buffers_of(call)
            if not isinstance(call, KernelCall) or not known.issuperset(set(used) - set(written)):
                continue
            sizes = call.kernel, call.operands, *(buffer.size for buffer in used)
            if barred.isdisjoint(written) and not any(_free_sizes(sizes)):
                found.append(call)
                left.subtract(written)
                known.update(buffer for buffer in written if not left[buffer])
        if not (partial := _written(found) - known):
            return found
        barred |= partial


def _free_sizes(value: object) -> Iterator[bool]:
    """Yields True for each one in nested tuples."""
    if isinstance(value, Polynomial):
        yield True
    elif isinstance(value, tuple):
        for item in value:
            yield from _free_sizes(item)


def _independent(calls: Sequence[KernelCall]) -> list[list[KernelCall]]:
    """Groups, each in order, such that no group uses what another writes."""
    leaders, writer = list(range(len(calls))), dict[Buffer, int]()

    def leader(time: int) -> int:
        while leaders[time] != time:
            leaders[time] = time = leaders[leaders[time]]
        return time

    for time, call in enumerate(calls):
        for buffer in buffers_of(call):
            if buffer in writer:
                leaders[leader(writer[buffer])] = time
        writer |= dict.fromkeys(written_by(call), time)
    groups = collections.defaultdict(list)
    for time, call in enumerate(calls):
        groups[leader(time)].append(call)
    return list(groups.values())


def _written(calls: Sequence[KernelCall]) -> set[Buffer]:
    return {buffer for call in calls for buffer in written_by(call)}


def _bytes(buffers: Collection[Buffer]) -> int:
    return sum(buffer.bytes for buffer in buffers)


def _fits(size: int, source: int, room: int) -> bool:
    """A mask or a broadcast may be far larger than what it is made from, and is quick to make."""
    return size <= min(room, max(_SMALL_BYTES, _MOST_GROWTH * source))
