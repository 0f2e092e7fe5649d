"""Donation: removes the values from donated arguments, so that their memory can be reused.

Once an argument has dropped its reference, a backend can tell whether any other remains.
"""

from collections.abc import Sequence
from typing import Any

from singe.core import tree
from singe.core.ids import ParamId
from singe.tensor.base import Tensor
from singe.transforms.jit.flatten import FlatForm, Flattenable, Flattener, Structure, held_tensors


class Donation:
    def __init__(self, arguments: Flattener, positions: Sequence[int]) -> None:
        """Find the objects that hold the values at these positions."""
        self._values = arguments.values
        self._tensors: list[tuple[int, Tensor]] = []
        self._flattenables: list[tuple[int, Flattenable, Structure, Sequence[ParamId]]] = []
        seen = set()
        for place, holder in arguments.holders.items():
            if place not in positions or (key := id(holder)) in seen:
                continue
            seen.add(key)
            # Skip tensors and submodules that belong to a module, which still needs them.
            if type(holder) is Tensor and key not in held_tensors:
                self._tensors.append((place, holder))
            elif isinstance(holder, Flattenable) and not holder._is_child:
                structure, _, ids = holder._flat_form()
                self._flattenables.append((place, holder, structure, ids))

    def take(self) -> None:
        for _, x in self._tensors:
            del x._data
        for _, holder, _, _ in self._flattenables:
            holder._release()

    def undo(self) -> None:
        for place, x in self._tensors:
            x._data = self._values[place]
        for place, holder, structure, ids in self._flattenables:
            holder._hold(FlatForm(structure, self._values[place : place + structure.values], ids))

    def salvage(self, result: Any) -> None:
        """Store a result that will not reach the caller in the donated arguments it replaces."""
        successors = [
            x._flat_form() for _, x in tree.walk(result, Flattenable) if isinstance(x, Flattenable)
        ]
        for _, holder, structure, ids in self._flattenables:
            for flat in successors:
                if flat.ids == ids and flat.structure.type is structure.type:
                    holder._hold(flat)
                    break
