"""A nested value as a list of tensors, with a path for each that messages can name."""

from __future__ import annotations

import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from singe.core import dtypes, tree
from singe.core.dtypes import DType
from singe.core.errors import ArgumentTypeError, DTypeError, ShapeError
from singe.tensor.base import RuntimeFloat, Tensor
from singe.tensor.ops import conversion, creation
from singe.transforms.jit.static import Static

Path = tuple[Any, ...]
_NUMBERS = (int, float, np.number, np.bool_)


class _Place(NamedTuple):
    """Of a tensor in the list."""

    number: int


class _Other(NamedTuple):
    """A leaf that is no tensor."""

    value: Any


_Part = tree.Form | _Place | _Other


class Leaves:
    """A tensor that one module holds at several paths is listed once."""

    def __init__(
        self, value: Any, label: str, device: str | None = None, *, numbers: bool = True
    ) -> None:
        """Arrays become tensors. With `numbers` so do numbers, but for those in modules."""
        self.tensors: list[Tensor] = []
        self.paths: list[Path] = []
        self.weak: set[int] = set()
        """The places of what were Python numbers, which take whatever type they meet."""
        self.held: set[int] = set()
        """The places of the tensors inside modules, optimizers and gradients."""
        self._label, self._device, self._numbers = label, device, numbers
        self._parts: dict[Path, _Part] = {}
        self._add(value, (), None)

    def _add(self, value: Any, path: Path, ties: dict[int, _Place] | None) -> None:
        if parts := tree.split(value):
            self._parts[path] = parts[0]
            ties = {} if ties is None and isinstance(value, tree.Branch) else ties
            for key, child in zip(parts[0].keys, parts[1], strict=True):
                self._add(child, (*path, key), ties)
            return
        place = _Place(len(self.tensors))
        if ties is None and isinstance(value, np.ndarray):
            value = creation.tensor(value, device=self._device)
        elif ties is None and self._numbers and isinstance(value, _NUMBERS):
            value = _weak_tensor(value, self._device)
            self.weak.add(place.number)
        if not isinstance(value, Tensor):
            self._parts[path] = _Other(value)
        elif ties is not None and type(value) is not Tensor and id(value) in ties:
            self._parts[path] = ties[id(value)]
        else:
            self._parts[path] = place
            self.tensors.append(value)
            self.paths.append(path)
            if ties is not None:
                ties[id(value)] = place
                self.held.add(place.number)
            elif type(value) is RuntimeFloat:
                self.weak.add(place.number)

    def label(self, place: int | Path) -> str:
        path = self.paths[place] if isinstance(place, int) else place
        return ".".join(filter(None, [self._label, *map(str, path)])) or "the value"

    def is_shareable(self, place: int) -> bool:
        """Whether its container lists it in `_shareable`."""
        path = self.paths[place]
        form = self._parts[path[:-1]]
        if not isinstance(form, tree.Form) or not issubclass(form.type, tree.Branch):
            return False
        return path[-1] in form.type._shareable

    def places(self) -> dict[Path, int]:
        """The place of the tensor at each path."""
        return {path: x.number for path, x in self._parts.items() if isinstance(x, _Place)}

    def rebuild(self, leaves: Sequence[Any], path: Path = ()) -> Any:
        """The same nesting, with these in the places of the tensors."""
        part = self._parts[path]
        if isinstance(part, tree.Form):
            return part.join([self.rebuild(leaves, (*path, key)) for key in part.keys])
        return leaves[part.number] if isinstance(part, _Place) else part.value

    def results(self) -> list[Tensor]:
        """The tensors as results of a function: a parameter outside a module is a plain tensor."""
        return [
            x if place in self.held or place in self.weak else x._alias()
            for place, x in enumerate(self.tensors)
        ]

    def strong_results(self) -> list[Tensor]:
        return list(map(strong, self.results()))

    def quick_match(self, value: Any, likes: Sequence[Tensor]) -> list[Tensor] | None:
        """The tensors of a value, if it is plainly nested alike with these shapes and types.

        It spares each step of an uncompiled loop the full comparison.
        """
        found: list[Tensor] = []
        return found if self._matches(value, (), likes, found) else None

    def _matches(self, value: Any, path: Path, likes: Sequence[Tensor], found: list[Any]) -> bool:
        part = self._parts[path]
        if isinstance(part, _Place):
            found.append(value)
            like = likes[part.number]
            is_plain = type(value) is type(like) is Tensor
            return is_plain and value._shape == like._shape and value._dtype is like._dtype
        if isinstance(part, _Other):
            return value is part.value
        if isinstance(value, tree.Branch) or not (own := tree.split(value)) or own[0] != part:
            return False
        pairs = zip(part.keys, own[1], strict=True)
        return all(self._matches(child, (*path, key), likes, found) for key, child in pairs)

    def places_in(self, other: Leaves, mismatch: Mismatch) -> list[int]:
        """Where `other`, which must be nested alike, has each of these tensors."""
        places: dict[int, int] = {}
        for path in self._parts | other._parts:
            own, theirs = self._parts.get(path), other._parts.get(path)
            if isinstance(own, _Place) and isinstance(theirs, _Place):
                if places.setdefault(own.number, theirs.number) != theirs.number:
                    tie = f"is tied to {self.label(own.number)}"
                    raise ArgumentTypeError(mismatch.text(self.label(path), tie, "is not"))
            elif not _is_alike(own, theirs):
                raise ArgumentTypeError(mismatch.text(self.label(path), *_described(own, theirs)))
        return list(places.values())


class Mismatch(NamedTuple):
    """Words the error for two values that should agree."""

    name: str
    first: str
    second: str
    advice: str

    def text(self, label: str, first: str, second: str) -> str:
        return (
            f"{self.name}: {label} {first} {self.first}, but {second} {self.second}. {self.advice}"
        )

    def require_shape(self, label: str, first: Tensor, second: Tensor) -> None:
        if first.shape != second.shape:
            raise ShapeError(self.text(label, f"has shape {first.shape}", f"shape {second.shape}"))

    def require_alike(self, label: str, first: Tensor, second: Tensor) -> None:
        self.require_shape(label, first, second)
        if first.dtype is not second.dtype:
            raise DTypeError(self.text(label, f"is {first.dtype}", str(second.dtype)))


def _is_alike(own: object, theirs: object) -> bool:
    if isinstance(own, tree.Form) and isinstance(theirs, tree.Form):
        is_same_type = own.type is theirs.type or {own.type, theirs.type} == {tuple, list}
        return is_same_type and own.fixed == theirs.fixed
    if not isinstance(own, _Other) or not isinstance(theirs, _Other):
        return False
    return own.value is theirs.value or _definition(own.value) == _definition(theirs.value)


def _definition(value: object) -> Static:
    """Two calls of one constructor make two objects of each lambda in it."""
    if not isinstance(value, types.FunctionType):
        return Static(value)
    cells = tuple(cell.cell_contents for cell in value.__closure__ or ())
    keywords = tuple((value.__kwdefaults__ or {}).items())
    return Static((id(value.__code__), value.__defaults__, keywords, cells))


def _described(*parts: _Part | None) -> list[str]:
    def describe(part: _Part | None) -> str:
        if isinstance(part, tree.Form):
            return f"is a {part.type.__name__}" + (f" with {part.fixed}" if is_setting else "")
        if isinstance(part, _Other):
            return f"is {part.value!r:.60}"
        return "is missing" if part is None else "is a tensor"

    is_setting = len({part.type if isinstance(part, tree.Form) else None for part in parts}) == 1
    return list(map(describe, parts))


def _weak_tensor(number: Any, device: str | None) -> Tensor:
    if not isinstance(number, float | np.floating):
        return creation.tensor(number, device=device)
    x = creation.tensor(number, dtypes.float64, device)
    return RuntimeFloat._of(x._backend, x._data, (), x.dtype)


def strong(x: Tensor, dtype: DType | None = None) -> Tensor:
    """A weak tensor in the type that it has met, or else in the default one."""
    if dtype is not None:
        return conversion.promoted(x, dtype)
    return conversion.plain(x) if type(x) is RuntimeFloat else x


def fits(weak: Tensor, dtype: DType) -> bool:
    return weak.dtype.kind <= dtype.kind


def rebuilt(like: Tensor, values: Tensor) -> Tensor:
    """New values for a result of a body, as the same kind of tensor."""
    if type(like) is RuntimeFloat:
        return RuntimeFloat._of(values._backend, values._data, values.shape, values.dtype)
    key, settings = like._metadata()
    if type(like) is Tensor:
        return values if key is None else values.require_grad()
    return like._from_metadata(values if like._holds_history else values.detach(), key, settings)


def has_history(x: Tensor) -> bool:
    """Whether gradients flow from a result into the body. A module's parameters start anew."""
    return x._node is not None and (type(x) is Tensor or x._holds_history)


def device_of(values: Iterable[Any]) -> str | None:
    """That of the first tensor."""
    leaves = (leaf for value in values for _, leaf in tree.walk(value))
    return next((leaf.device for leaf in leaves if isinstance(leaf, Tensor)), None)
