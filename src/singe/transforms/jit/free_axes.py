"""The `free_axes` option: which axes of a call's tensors are free, and their sizes in that call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from singe.core import tree
from singe.core.errors import ArgumentError, ArgumentTypeError
from singe.graph.sizes import Point, variable
from singe.transforms.jit.flatten import Flattenable, TensorToken, Tie
from singe.transforms.jit.static import Static

Axes = Sequence[str | None]
"""For each leading axis of a tensor, its name if it is free."""
Spec = Mapping[Any, Axes]
"""By the dotted path of a tensor, or of a container of tensors."""

_FORM = 'free_axes gives an input a name or None for each axis, as in {"ids": ("batch", "length")}'
_CALLS_KEPT = 256
_NONE = Static(None)


class FreeCall(NamedTuple):
    tokens: tuple[Any, ...]
    """Those of the arguments, with a variable for each free size."""
    point: Point


def checked_spec(caller: str, free_axes: Spec | None) -> dict[str, Axes]:
    if not isinstance(free_axes, Mapping | None):
        raise ArgumentTypeError(f"{caller}: {_FORM}, got {free_axes!r}.")
    for key, axes in (free_axes or {}).items():
        if not isinstance(axes, tuple | list) or not all(map(_is_axis_name, axes)):
            raise ArgumentTypeError(f"{caller}: {_FORM}, got {axes!r} for {key!r}.")
    return {str(key): tuple(axes) for key, axes in (free_axes or {}).items()}


def _is_axis_name(axis: object) -> bool:
    return axis is None or (isinstance(axis, str) and axis.isidentifier())


class FreeAxes:
    """Finds the free axes among flattened arguments. A subclass says what the paths start with."""

    caller = "jit"

    def __init__(self, spec: dict[str, Axes]) -> None:
        self._spec = spec

    def leaves(
        self, tokens: Sequence[Any], count: int, keywords: Sequence[str]
    ) -> Iterator[tuple[int, list[str]]]:
        """The place of each leaf's token, and the paths that name it."""
        raise NotImplementedError

    def is_required(self, key: str, paths: Sequence[str]) -> bool:
        """Whether it is an error that a key of the spec names nothing in this call."""
        return True

    @functools.cached_property
    def of_call(self) -> Callable[..., FreeCall | None]:
        return functools.lru_cache(_CALLS_KEPT)(self._of_call)

    def _of_call(
        self, tokens: tuple[Any, ...], count: int, keywords: tuple[str, ...]
    ) -> FreeCall | None:
        """None if no axis is free, or one is empty. `count` arguments are positional."""
        leaves = list(self.leaves(tokens, count, keywords))
        tensors = [leaf for leaf in leaves if type(tokens[leaf[0]]) in (TensorToken, Tie)]
        absent = [path for place, paths in leaves if tokens[place] == _NONE for path in paths]
        layout: dict[int, tuple[str, Axes]] = {}
        for key, axes in self._spec.items():
            found = {n: (paths[0], axes) for n, paths in tensors if _names(key, paths)}
            is_none = any(_names(path, [key]) or _names(key, [path]) for path in absent)
            if not found and not is_none and self.is_required(key, [x[0] for _, x in leaves]):
                listed = ", ".join(paths[0] for _, paths in tensors) or "none"
                raise ArgumentError(
                    f"{self.caller}: free_axes names {key!r}, but the inputs are {listed}."
                )
            layout |= found
        free, sizes = list(tokens), dict[str, tuple[int, str]]()
        for place, (path, axes) in sorted(layout.items()):
            if type(token := tokens[place]) is TensorToken:
                free[place] = token._replace(shape=self._shape(path, token.shape, axes, sizes))
        point = {axis: size for axis, (size, _) in sizes.items()}
        return FreeCall(tuple(free), point) if point and all(point.values()) else None

    def _shape(
        self, path: str, shape: Sequence[int], axes: Axes, sizes: dict[str, tuple[int, str]]
    ) -> Any:
        """`sizes` collects the size of each free axis, and the tensor that gave it."""
        if len(axes) > len(shape):
            raise ArgumentError(
                f"{self.caller}: free_axes gives {path} {len(axes)} axes, but its shape is {shape}."
            )
        free = list(shape)
        for place, axis in enumerate(axes):
            if axis is not None:
                size, source = sizes.setdefault(axis, (shape[place], path))
                if size != shape[place]:
                    raise ArgumentError(
                        f"{self.caller}: the free axis {axis!r} has size {shape[place]} in {path}, "
                        f"but {size} in {source}. Axes that may differ need different names."
                    )
                free[place] = variable(axis)
        return tuple(free)


class FreeArguments(FreeAxes):
    """Paths start with the name of a function's parameter."""

    def __init__(self, spec: dict[str, Axes], function: Callable[..., Any]) -> None:
        super().__init__(spec)
        if isinstance(function, Flattenable):
            function = getattr(function, "forward", function)
        try:
            signature = inspect.signature(function)
        except ValueError:  # a builtin
            signature = inspect.signature(lambda *args: None)
        parameters = signature.parameters.values()
        self._positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
        self._parameters = list(signature.parameters)
        for key in () if any(p.kind is p.VAR_KEYWORD for p in parameters) else spec:
            if key.partition(".")[0] not in self._parameters:
                raise ArgumentError(
                    "jit: free_axes takes names of the function's arguments "
                    f"({', '.join(self._parameters)}), not {key!r}."
                )

    def leaves(
        self, tokens: Sequence[Any], count: int, keywords: Sequence[str]
    ) -> Iterator[tuple[int, list[str]]]:
        extra = (f"{self._rest}.{n}" for n in range(count - len(self._positional)))
        remaining = enumerate(tokens)
        for name in (*self._positional[:count], *extra, *keywords):
            yield from next_leaves(remaining, [name])

    def is_required(self, key: str, paths: Sequence[str]) -> bool:
        """An argument may be left out."""
        return _names(key.partition(".")[0], paths)


def next_leaves(
    tokens: Iterator[tuple[int, Any]], paths: list[str]
) -> Iterator[tuple[int, list[str]]]:
    """Those of one value. A named tuple's fields go by their positions too."""
    place, token = next(tokens)
    if type(token) is not tree.Form:
        yield place, paths
        return
    for position, key in enumerate(token.keys):
        keys = dict.fromkeys([key, position] if issubclass(token.type, tuple) else [key])
        yield from next_leaves(tokens, [tree.child_path(p, k) for p in paths for k in keys])


def _names(key: str, paths: Sequence[str]) -> bool:
    return any(f"{path}.".startswith(f"{key}.") for path in paths)
