"""Taking their values away from donated arguments.

Once an argument has let go, a backend can tell whether anything else still holds its memory.
"""

from collections.abc import Sequence
from typing import Any

from singe.core import tree
from singe.core.ids import ParamId
from singe.tensor.base import Tensor
from singe.transforms.jit.flatten import Layout, Packable, Packed, Packer, held_tensors


class Donation:
    def __init__(self, arguments: Packer, positions: Sequence[int]) -> None:
        """Find the objects that hold the values at these positions."""
        self._values = arguments.values
        self._tensors: list[tuple[int, Tensor]] = []
        self._packables: list[tuple[int, Packable, Layout, Sequence[ParamId]]] = []
        seen = set()
        for place, holder in arguments.holders.items():
            if place not in positions or (key := id(holder)) in seen:
                continue
            seen.add(key)
            # What belongs to a module is spared, since the module still needs it.
            if type(holder) is Tensor and key not in held_tensors:
                self._tensors.append((place, holder))
            elif isinstance(holder, Packable) and not holder._is_child:
                layout, _, ids = holder._pack()
                self._packables.append((place, holder, layout, ids))

    def take(self) -> None:
        for _, x in self._tensors:
            del x._data
        for _, holder, _, _ in self._packables:
            holder._release()

    def undo(self) -> None:
        for place, x in self._tensors:
            x._data = self._values[place]
        for place, holder, layout, ids in self._packables:
            holder._hold(Packed(layout, self._values[place : place + layout.values], ids))

    def salvage(self, result: Any) -> None:
        """Put a result that the caller will never get into the arguments that it replaces."""
        successors = [x._pack() for _, x in tree.walk(result, Packable) if isinstance(x, Packable)]
        for _, holder, layout, ids in self._packables:
            for packed in successors:
                if packed.ids == ids and packed.layout.type is layout.type:
                    holder._hold(packed)
                    break
