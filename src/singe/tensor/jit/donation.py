"""Taking their values away from donated arguments.

Once an argument has let go, a backend can tell whether anything else still holds its memory.
"""

from collections.abc import Sequence

from singe.tensor.base import Tensor
from singe.tensor.jit.packing import Packable, Packed, Packer


class Donation:
    def __init__(self, arguments: Packer, spans: Sequence[range]) -> None:
        """Empty the objects that hold the values at these positions."""
        self._values = arguments.values
        self._tensors: list[tuple[int, Tensor]] = []
        self._packables: list[tuple[int, Packable, Packed]] = []
        holders = {
            id(holder): (place, holder)
            for place, holder in arguments.holders.items()
            if any(place in span for span in spans)
        }
        for place, holder in holders.values():
            # Parameters and submodules are spared: the module that they belong to needs them.
            if type(holder) is Tensor:
                del holder._data
                self._tensors.append((place, holder))
            elif isinstance(holder, Packable) and not holder._is_child:
                self._packables.append((place, holder, holder._pack()._replace(values=())))
                holder._release()

    def undo(self) -> None:
        for place, x in self._tensors:
            x._data = self._values[place]
        for place, holder, packed in self._packables:
            holder._hold(packed._replace(values=self._values[place : place + packed.layout.values]))
