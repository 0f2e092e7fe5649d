"""Which axes of the example inputs are free."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

from singe.core.errors import ArgumentError
from singe.export.example_call import ExampleCall
from singe.graph.sizes import Sizes, variable
from singe.transforms.jit.free_axes import checked_spec

BATCH = "batch"
Axes = tuple[str | None, ...]
"""For each axis of an input, its name if it is free."""
AxisNames = dict[str, Axes]

_GUESSES = 64


class CallWithAxes(ExampleCall):
    def shapes(self, layout: AxisNames) -> dict[str, Sizes]:
        return {
            name: tuple(
                variable(axis) if axis else size
                for size, axis in zip(x.shape, layout[name], strict=True)
            )
            for name, x in self.inputs.items()
        }

    def example_sizes(self, layout: AxisNames) -> dict[str, int]:
        """The size of each free axis in the examples."""
        sizes: dict[str, int] = {}
        for name, x in self.inputs.items():
            for size, axis in zip(x.shape, layout[name], strict=True):
                if axis and sizes.setdefault(axis, size) != size:
                    raise ArgumentError(
                        f"export.onnx: the free axis {axis!r} has size {size} in {name}, but "
                        f"{sizes[axis]} elsewhere. Axes that may differ need different names."
                    )
        return sizes

    def stated(self, free_axes: Mapping[str, Sequence[str | None]] | None) -> AxisNames:
        """The caller's `free_axes`, checked and with an entry for every axis."""
        layout: AxisNames = {}
        for key, axes in checked_spec("export.onnx", free_axes).items():
            names = [name for name in self.inputs if f"{name}.".startswith(f"{key}.")]
            if not names:
                raise ArgumentError(
                    f"export.onnx: free_axes names {key!r}, but the inputs are "
                    f"{', '.join(self.inputs)}."
                )
            for name in names:
                shape = self.inputs[name].shape
                if len(axes) > len(shape):
                    raise ArgumentError(
                        f"export.onnx: free_axes gives {name} {len(axes)} axes, but its shape "
                        f"is {shape}."
                    )
                layout[name] = (*axes, *[None] * (len(shape) - len(axes)))
        return layout

    def guesses(self, stated: AxisNames) -> Iterator[AxisNames]:
        """Candidate batch axes for the inputs that `stated` leaves out, likeliest first."""
        leading = ((name, stated[name].index(BATCH)) for name in stated if BATCH in stated[name])
        unstated = ((name, 0) for name, x in self.inputs.items() if x.shape and name not in stated)
        leader, place = next(itertools.chain(leading, unstated), ("", 0))
        options = []
        for name, x in self.inputs.items():
            if name in stated:
                options.append([stated[name]])
                continue
            fits = [n for n, size in enumerate(x.shape) if size == self.inputs[leader].shape[place]]
            places = [0] if name == leader else sorted([*fits, None], key=_unlikeliness)
            options.append(
                [tuple(BATCH if n == p else None for n in range(len(x.shape))) for p in places]
            )
        combinations = itertools.islice(itertools.product(*options), _GUESSES)
        return (dict(zip(self.inputs, axes, strict=True)) for axes in combinations)

    def apart(self, layout: AxisNames, stated: AxisNames) -> AxisNames:
        """With a name of its own for each later input's batch that was only guessed."""
        batched = [name for name, axes in layout.items() if BATCH in axes]
        taken, layout = set(self.example_sizes(layout)), dict(layout)
        for name in batched[1:]:
            own = "".join(c if c.isalnum() else "_" for c in f"{name}_{BATCH}")
            if name not in stated and own not in taken:
                layout[name] = tuple(axis and own for axis in layout[name])
                taken.add(own)
        return layout


def _unlikeliness(place: int | None) -> float:
    return 0.5 if place is None else place
