"""Alias guards: a cached program is reused only if the same arguments alias each other."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from singe.core.backend import Storage
from singe.core.ids import ParamId
from singe.tensor.base import Tensor
from singe.transforms.jit.flatten import Flattener


class AliasGuards:
    """Checks the aliasing that a trace depended on.

    `backward` accepts two copies of a parameter only if they hold the same values. Also, an
    argument must have the id of a captured parameter exactly when it did in the trace.
    """

    def __init__(
        self,
        arguments: Flattener,
        inputs: Sequence[Tensor],
        captured: Mapping[ParamId, Storage],
        returned: Collection[ParamId],
    ) -> None:
        places: dict[ParamId, list[int]] = {}
        for place, x in enumerate(inputs):
            if x._node is not None and x._node.key is not None:
                places.setdefault(x._node.key, []).append(place)
        self._pairs = [pair for same in places.values() for pair in itertools.combinations(same, 2)]
        self._captured_values = [
            (place, storage) for key, storage in captured.items() for place in places.get(key, ())
        ]
        self._captured_ids = {*captured, *returned}
        self._traced = self._observe(arguments.values, arguments.ids)
        self.reads_values = bool(self._pairs or self._captured_values)

    def hold_for(self, values: Sequence[Any], ids: Sequence[ParamId]) -> bool:
        is_trivial = not (self._pairs or self._captured_ids)
        return is_trivial or self._observe(values, ids) == self._traced

    def _observe(self, values: Sequence[Any], ids: Sequence[ParamId]) -> list[Any]:
        return [
            *(values[first] is values[second] for first, second in self._pairs),
            *(values[place] is storage for place, storage in self._captured_values),
            *(pair for pair in enumerate(ids) if pair[1] in self._captured_ids),
        ]
