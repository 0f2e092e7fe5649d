"""Donation: removes the values from donated arguments, so that their memory can be reused.

Once an argument has dropped its reference, a backend can tell whether any other remains.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from singe.core import tree
from singe.core.ids import ParamId
from singe.tensor.base import Tensor
from singe.transforms.jit.flatten import FlatForm, Flattenable, Flattener, Structure, held_tensors


class Donation(NamedTuple):
    """The donated objects, each with the position of its first value."""

    values: list[Any]
    tensors: list[tuple[int, Tensor]]
    flattenables: list[tuple[int, Flattenable, Structure, Sequence[ParamId]]]

    @classmethod
    def of(cls, arguments: Flattener, positions: Sequence[int]) -> Donation:
        """Find the objects that hold the values at these positions."""
        self, seen, places = cls(arguments.values, [], []), set(), set(positions)
        for place, holder in arguments.holders.items():
            if place not in places or (key := id(holder)) in seen:
                continue
            seen.add(key)
            # Skip tensors and submodules that belong to a module, which still needs them.
            if type(holder) is Tensor and key not in held_tensors:
                self.tensors.append((place, holder))
            elif isinstance(holder, Flattenable) and not holder._is_child:
                structure, _, ids = holder._flat_form()
                self.flattenables.append((place, holder, structure, ids))
        return self

    def take(self) -> None:
        for _, x in self.tensors:
            del x._data
        for _, holder, _, _ in self.flattenables:
            holder._release()

    def undo(self) -> None:
        for place, x in self.tensors:
            x._data = self.values[place]
        for place, holder, structure, ids in self.flattenables:
            holder._hold(FlatForm(structure, self.values[place : place + structure.values], ids))

    def salvage(self, result: Any) -> None:
        """Store a result that will not reach the caller in the donated arguments it replaces."""
        successors = [
            x._flat_form() for _, x in tree.walk(result, Flattenable) if isinstance(x, Flattenable)
        ]
        for _, holder, structure, ids in self.flattenables:
            for flat in successors:
                if flat.ids == ids and flat.structure.type is structure.type:
                    holder._hold(flat)
                    break
