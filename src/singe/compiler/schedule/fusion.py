"""Gathering stages into groups, each of which becomes one loop nest.

A stage can join a group that loops over the same positions. From the buffers that the group writes,
it may read only the element of the same iteration, or a finished reduction of the same row. It
never joins a group that runs before something it needs, so no cycle can form.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from singe.compiler.ir.lowered_ops import Scan
from singe.compiler.ir.stage import Access, Buffer, Instruction, Opcode, Product, Stage
from singe.compiler.ir.strided import Strided, sizes_between
from singe.compiler.schedule.split_reductions import is_split
from singe.core.dtypes import int64
from singe.graph.sizes import typical

_MOST_INSTRUCTIONS = 400
_MOST_BUFFERS = 48
_SMALL = 64  # elements; such a stage runs as early as it can, to be out of larger ones' way
_MINOR = 2  # times fewer elements than a stage, for a group to be moved out of its way
_SIBLINGS_TRIED = 3
_PRODUCT_RUN = 64  # an epilogue may not cut a product's rows shorter than this


class Member(NamedTuple):
    stage: Stage
    per_row: bool
    """Whether it runs once for each reduced row, and not once for each iteration."""
    phase: int
    """How many passes over a row come before it can run."""


class _Written(NamedTuple):
    strided: Strided
    ready: int
    """The first phase that may read it."""


class FusionGroup:
    def __init__(self, first: Stage, order: tuple[float, float]) -> None:
        self.order = order
        self.size = first.size
        self.product: Product | None = first.product
        self.opaque = first.opaque
        self.only_draws = _only_draws(first)
        self.kept: Strided | None = None
        """From the loop's positions to rows, once a reduction has joined."""
        self.members: list[Member] = []
        self.needs: dict[FusionGroup, None] = {}
        """The groups that write what it reads."""
        self.cuts = {self.size}
        self._written: dict[Buffer, list[_Written]] = collections.defaultdict(list)
        self._buffers: set[Buffer] = set()
        self._instruction_count = 0
        admitted = self.admit(first)
        assert admitted, "the maps of one stage come from one loop nest"

    @property
    def is_moved(self) -> bool:
        """Whether it was put just before another group. There is no room to do that twice."""
        return bool(self.order[1] % 1)

    def admit(self, stage: Stage) -> bool:
        """Add the stage if it can share this loop."""
        if stage.opaque or self.opaque:
            self.members = self.members or [Member(stage, False, 0)]
            return self.members[0].stage is stage
        per_row = stage.size != self.size
        spread = self._spread(stage) if per_row else stage
        kept = stage.store.strided if stage.join else self.kept
        if spread is None or self.kept not in (None, kept):
            return False
        cuts = self.cuts.union(*(strided.cuts() for strided in spread.maps()))
        buffers = self._buffers.union(access.buffer for access in (stage.store, *stage.loads()))
        phase = self._phase(spread)
        if phase is None or sizes_between(cuts) is None:
            return False
        if self.members and not self._has_room(stage, cuts, buffers):
            return False
        if phase and not per_row and kept is not None and is_split(kept):
            return False  # the rows are not finished until every task is
        self.kept, self.cuts, self._buffers = kept, cuts, buffers
        self._instruction_count += len(stage.instructions)
        self.members.append(Member(stage, per_row, phase))
        ready = phase + 1 if stage.join else max(phase, per_row)
        self._written[stage.store.buffer].append(_Written(spread.store.strided, ready))
        return True

    def _has_room(self, stage: Stage, cuts: set[int], buffers: set[Buffer]) -> bool:
        if stage.product or self._instruction_count + len(stage.instructions) > _MOST_INSTRUCTIONS:
            return False
        if self.only_draws or _only_draws(stage):
            return False
        if self.product:
            run, new_run = (min(map(typical, places - {1})) for places in (self.cuts, cuts))
            if stage.join or new_run < min(run, _PRODUCT_RUN):
                return False
        return len(buffers) <= _MOST_BUFFERS

    def _spread(self, stage: Stage) -> Stage | None:
        return None if self.kept is None else spread_over(stage, self.kept)

    def _phase(self, stage: Stage) -> int | None:
        """The first phase in which all that the stage reads here is ready, if it ever is."""
        phase = 0
        for instruction in stage.instructions:
            if instruction.op is Opcode.LOAD and instruction.attr.buffer in self._written:
                matches = [
                    w
                    for w in self._written[instruction.attr.buffer]
                    if w.strided == instruction.attr.strided
                ]
                if instruction.args or not matches:
                    return None
                phase = max(phase, matches[0].ready)
        return phase


def _is_small(stage: Stage) -> bool:
    """A loop or a barrier keeps its turn, however small its first result is."""
    return typical(stage.size) <= _SMALL and (
        not stage.opaque or isinstance(stage.opaque.action, Scan)
    )


def _gathers(stage: Stage) -> bool:
    return any(x.op is Opcode.LOAD and x.args for x in stage.instructions)


def _only_draws(stage: Stage) -> bool:
    """Whether a stage only draws random numbers, as a dropout mask does. It gets a flat loop of
    its own, which uses every word of a random block and can precede the product that reads it.
    """
    if typical(stage.size) <= _SMALL or stage.join or not stage.draws:
        return False
    return all(access.buffer.size == 1 for access in stage.loads())


def spread_over(stage: Stage, kept: Strided) -> Stage | None:
    """Rewrites a stage that runs once for each row in terms of the loop over all elements."""
    if stage.join or stage.product or stage.size != _row_count(kept):
        return None
    maps = {strided: strided.after(kept) for strided in stage.maps()}
    spread = {strided: result for strided, result in maps.items() if result is not None}
    if len(spread) != len(maps):
        return None

    def moved(instruction: Instruction) -> Instruction:
        if instruction.op is Opcode.LOAD:
            return instruction._replace(
                attr=Access(instruction.attr.buffer, spread[instruction.attr.strided])
            )
        return (
            instruction._replace(attr=spread[instruction.attr])
            if instruction.op is Opcode.INDEX
            else instruction
        )

    store = Access(stage.store.buffer, spread[stage.store.strided])
    return dataclasses.replace(
        stage, instructions=tuple(map(moved, stage.instructions)), store=store
    )


def _row_count(kept: Strided) -> int:
    return Strided(tuple(dim for dim in kept.dims if dim[1])).size


def _join_earlier(
    stage: Stage, needed: Sequence[FusionGroup], serials: Iterator[int]
) -> FusionGroup | None:
    """Add a stage to the last large group that it needs, if the small ones can run before that.

    So a loss shares the loop of its softmax, though its labels are first looked at after that.
    """

    def is_minor(group: FusionGroup) -> bool:
        is_plain = not (group.opaque or group.product or group.only_draws)
        return is_plain and _MINOR * typical(group.size) <= typical(stage.size)

    host = max((g for g in needed if not is_minor(g)), key=lambda g: g.order, default=None)
    if host is None or host.only_draws or host.is_moved:
        return None
    moved: dict[FusionGroup, None] = {}
    pending = [group for group in needed if group.order > host.order]
    while pending:
        if (group := pending.pop()) not in moved:
            if group is host or not is_minor(group):
                return None
            moved[group] = None
            pending += (g for g in group.needs if g.order >= host.order)
    if not moved or not host.admit(stage):
        return None
    for group in sorted(moved, key=lambda g: g.order):  # after all that precedes the host
        group.order = host.order[0], host.order[1] - 1 / (4 + next(serials))
    return host


def fuse(stages: Iterable[Stage]) -> list[FusionGroup]:
    """The groups, in an order in which they can run."""
    groups: list[FusionGroup] = []
    serials = itertools.count()
    writers: dict[Buffer, dict[FusionGroup, None]] = collections.defaultdict(dict)
    users: dict[Buffer, list[FusionGroup]] = collections.defaultdict(list)
    small: dict[int, list[FusionGroup]] = collections.defaultdict(list)
    unplaced_draws: dict[FusionGroup, list[FusionGroup]] = {}
    """Draws with no reader yet, and the groups that they need. Each runs as late as it can."""
    for stage in stages:
        sources = dict.fromkeys(access.buffer for access in stage.loads())
        needed = list({group: None for buffer in sources for group in writers[buffer]})
        waiting = [group for group in needed if group in unplaced_draws]
        needed = [g for g in needed if g not in unplaced_draws] + [
            g for w in waiting for g in unplaced_draws[w]
        ]
        latest = max(needed, key=lambda group: group.order, default=None)
        earliest = latest.order if latest else (-1, -1)

        # Sharing a loop pays if it shares a large operand, or saves a tiny kernel.
        size = typical(stage.size)
        related = [users[buffer] for buffer in sources if typical(buffer.size) >= size > _SMALL]
        # So do gathers by one index, such as the parts of an update from a compact gradient.
        if _gathers(stage) and not stage.join:
            indices = (users[x] for x in sources if x.dtype is int64 and typical(x.size) > _SMALL)
            related += ([g for g in found if g.kept is None] for found in indices)
        siblings = [g for found in (*related, small[stage.size]) for g in found[-_SIBLINGS_TRIED:]]
        candidates = [latest] if latest else []
        candidates += [g for g in siblings if g.order > earliest and not g.product]
        is_small = _is_small(stage)
        if is_small:
            candidates = [g for g in candidates if g.order[0] == earliest[0]]
        candidates = [g for g in candidates if all(g not in unplaced_draws[w] for w in waiting)]
        candidates = [g for g in candidates if not (waiting and g.is_moved)]
        group = next((g for g in candidates if g.admit(stage)), None)
        if group is None and not waiting:
            group = _join_earlier(stage, needed, serials)
        if group is None:
            serial = next(serials)
            group = FusionGroup(stage, (earliest[0] if is_small else serial, serial))
            groups.append(group)
            if is_small:
                small[stage.size].append(group)
            if group.only_draws:
                unplaced_draws[group] = needed
        group.needs |= {g: None for g in (*needed, *waiting) if g is not group}
        for draw in waiting:
            draw.order = min(draw.order, (group.order[0], group.order[1] - 0.5))
            del unplaced_draws[draw]

        for buffer in sources:
            if not users[buffer] or users[buffer][-1] is not group:
                users[buffer].append(group)
        for buffer in stage.results:
            writers[buffer][group] = None
    return sorted(groups, key=lambda group: group.order)
