"""The tensors and modules that a function reads from outside, as further inputs of its program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from singe.core.ids import ParamId
from singe.graph.node import Node
from singe.graph.tracing import Trace
from singe.tensor.base import Tensor
from singe.transforms.jit.flatten import Flattener, TensorToken, id_pattern, value_tokens


class Captured:
    """The function was traced on the real tensors, so each is identified by its storage."""

    def __init__(
        self, found: Sequence[Any], given: list[ParamId], trace: Trace, *, pins_all: bool
    ) -> None:
        """`given` are the ids among the arguments. With `pins_all` no value may change."""
        flattener = Flattener.of_captured(found)
        values, tensors = flattener.values, flattener.tensors()
        self.tokens = flattener.tokens
        self._pattern = id_pattern(given + flattener.ids)
        self._last_ids = given + flattener.ids
        self.places = [
            place
            for place, token in enumerate(value_tokens(flattener.tokens))
            if isinstance(token, TensorToken) and token.device == trace.device
        ]
        """Those of the values that are inputs."""
        self.is_whole = len(self.places) == len(values)
        # A gradient through an outside tensor's history used saved values, which no guard can find.
        pins_all |= trace.has_propagated and any(
            x._node is not None and x._node.parents for x in tensors.values()
        )
        free = () if pins_all else {p for p in self.places if id(values[p]) not in trace.inspected}
        self._pinned = [(place, value) for place, value in enumerate(values) if place not in free]

        self._aliases: list[tuple[int, int]] = []
        self._nodes: dict[int, Node] = {}
        self._inputs: list[Tensor] = []
        firsts: dict[int, int] = {}
        for place in self.places:
            x = tensors[place]
            if (first := firsts.setdefault(id(x._data), place)) == place:
                node = self._nodes[id(x._data)] = trace.lift_as_input(x._data, x.shape, x.dtype)
            else:  # the trace cannot tell which of the two it used
                node = trace.input(x.shape, x.dtype)
                self._aliases.append((first, place))
            self._inputs.append(Tensor._of(trace, node, x.shape, x.dtype, x._node))

    def take_inputs(self) -> tuple[list[Tensor], dict[int, Node]]:
        """The traced inputs, and their nodes by the `id` of the storage. They are not kept."""
        taken, self._inputs, self._nodes = (self._inputs, self._nodes), [], {}
        return taken

    @property
    def admits_all(self) -> bool:
        return not (self._pinned or self._aliases)

    def admits(self, values: Sequence[Any]) -> bool:
        """Whether those of the values that the trace depended on are as they were."""
        for place, value in self._pinned:
            if values[place] is not value and (type(value) is not float or values[place] != value):
                return False
        return all(values[first] is values[second] for first, second in self._aliases)

    def append_to(self, arguments: Flattener, found: Sequence[Any]) -> bool:
        """Add the present values, if the program can take them."""
        flattener = Flattener.of_captured(found)
        values = flattener.values
        if flattener.tokens != self.tokens:
            return False
        if not self.admits(values):
            return False
        if (ids := arguments.ids + flattener.ids) != self._last_ids:
            if id_pattern(ids) != self._pattern:
                return False
            self._last_ids = ids
        start = len(arguments.values)
        for place, holder in flattener.holders.items():
            if self.is_whole or place in self.places:
                position = place if self.is_whole else self.places.index(place)
                arguments.holders[start + position] = holder
        arguments.values += values if self.is_whole else [values[p] for p in self.places]
        arguments.ids = ids
        return True
