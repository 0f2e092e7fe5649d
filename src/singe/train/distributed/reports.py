"""Sums the losses and metrics of a batch's shards, in one all-reduce of float64 numbers."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from singe.core.backend import Array
from singe.train.distributed import collectives
from singe.train.distributed.stopping import Stopping
from singe.train.metrics.metric_sums import end_of_sums
from singe.train.step import divergence
from singe.train.step.flat_gradients import Reached

_LOST, _NEW_LAYOUTS, _BAD_COUNT, _WEIGHTED_LOSS, _COUNT, _HAS_ROWS, _FIRST_FLAG = range(7)
_FIRST_MEMBER = _FIRST_FLAG + Stopping.FLAGS


class BatchAbandoned(Exception):
    """A signal has stopped the loader of some process, so all processes drop this batch."""


class Report(NamedTuple):
    """The measurements of a shard or of a whole batch."""

    reached: Reached
    layout: str
    vector: Array
    """The loss, the count and the metrics' sums and rows, as from `metric_sums.measure`."""


class Reports:
    """Combines reports. Each metric layout seen so far has its own slice of the message.

    A process only discovers a layout by running the step. So it flags a new one in the message, all
    processes agree on a slice for it, and the all-reduce is repeated.
    """

    def __init__(self, stopping: Stopping) -> None:
        self._group = stopping.group
        self._stopping = stopping
        self._slices: dict[str, slice] = {}
        """Each slice holds the number of shards with that layout, and then their sums."""
        self._size = 0

    def combine(self, own: Sequence[Report], members: int, is_lost: bool) -> Report:
        """`members` is the length of `reached`."""
        total = collectives.all_reduce(self._group, self._message(own, members, is_lost))
        self._stopping.receive(total[_FIRST_FLAG:_FIRST_MEMBER])
        if total[_LOST]:
            raise BatchAbandoned
        if total[_NEW_LAYOUTS]:
            self._make_room(own)
            return self.combine(own, members, is_lost)
        reached, sums = total[_FIRST_MEMBER:][:members] > 0, total[_FIRST_MEMBER + members :]
        used = {layout: sums[at][1:] for layout, at in self._slices.items() if sums[at.start]}
        count = total.item(_COUNT)
        head = [total.item(_WEIGHTED_LOSS) / (count or 1), total.item(_BAD_COUNT) or count]
        vector = np.concatenate([head, *used.values(), self._rows(own) if total[_HAS_ROWS] else ()])
        return Report(reached.tobytes(), _chained(*used), vector)

    def _rows(self, own: Sequence[Report]) -> Array:
        """What the metrics keep of every shard, in order."""
        parts = (vector[end_of_sums(layout) :].astype(np.float64) for _, layout, vector in own)
        payloads = collectives.all_gather_bytes(self._group, b"".join(x.tobytes() for x in parts))
        return np.frombuffer(b"".join(payloads), np.float64)

    def _message(self, own: Sequence[Report], members: int, is_lost: bool) -> Array:
        message = np.zeros(_FIRST_MEMBER + members + self._size)
        message[_LOST], message[_FIRST_FLAG:_FIRST_MEMBER] = is_lost, self._stopping.flags()
        sums = message[_FIRST_MEMBER + members :]
        with np.errstate(invalid="ignore", over="ignore"):  # the loop reports non-finite values
            for reached, layout, vector in own:
                loss, count = vector[:2].tolist()
                if divergence.is_valid(0, count):
                    message[_WEIGHTED_LOSS] += loss * count
                    message[_COUNT] += count
                else:  # kept apart, or another shard's count could cancel a negative one
                    message[_BAD_COUNT] += count
                message[_FIRST_MEMBER:][:members] += np.frombuffer(reached, np.uint8)
                if (at := self._slices.get(layout)) is None:
                    message[_NEW_LAYOUTS] = 1
                else:
                    sums[at.start] += 1
                    sums[at][1:] += vector[2 : (end := end_of_sums(layout))]
                    message[_HAS_ROWS] += len(vector) > end
        return message

    def _make_room(self, own: Sequence[Report]) -> None:
        sizes = [(report.layout, end_of_sums(report.layout) - 2) for report in own]
        for layout, size in itertools.chain(*collectives.all_gather(self._group, sizes)):
            if layout not in self._slices:
                self._slices[layout] = slice(self._size, self._size + 1 + size)
                self._size += 1 + size


@functools.lru_cache
def _chained(*layouts: str) -> str:
    """Concatenate layouts. `MetricSums` adds up entries that have the same name."""
    return json.dumps([entry for layout in layouts for entry in json.loads(layout)])
