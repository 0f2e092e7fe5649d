"""Flattens nested values into three lists: tokens, run-time values and parameter ids.

The tokens form the cache key of a program. A module or an optimizer is flattened once and caches
the result. One that a program returns is unflattened only when an attribute is read, so a warm call
never walks a model.
"""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from singe.backends import devices
from singe.core import dtypes, tree
from singe.core.backend import Storage
from singe.core.dtypes import DType
from singe.core.ids import ParamId
from singe.core.ops import Shape
from singe.graph import tracing
from singe.graph.free_sizes import is_free, symbolic
from singe.graph.sizes import Point, is_static, value_at
from singe.tensor import precision
from singe.tensor.base import RuntimeFloat, Tensor, donated
from singe.tensor.free_arrays import FreeArray
from singe.tensor.ops import creation
from singe.transforms.jit.guards.kinds import Kind, kind_of
from singe.transforms.jit.static import Static


class TensorToken(NamedTuple):
    type: type[Tensor]
    shape: Shape
    dtype: DType
    device: str | None  # None for a NumPy array, which goes to the other arguments' device
    has_id: bool
    settings: Hashable


class Tie(NamedTuple):
    """The token of a repeated tensor: the position of its first value."""

    position: int


class Formula(NamedTuple):
    """The token of a result that is a number, and follows from the free sizes."""

    value_at: Callable[[Point], Any]


class Mark(enum.Enum):
    FLOAT = enum.auto()
    ID = enum.auto()
    OBJECT = enum.auto()
    """A mutable argument. Guards check what the function reads from it."""


class Structure:
    """The tokens of one `Flattenable`. Structures are interned, so they hash by identity."""

    _known: ClassVar[MutableMapping[Hashable, Structure]] = weakref.WeakValueDictionary()

    def __init__(self, flattener: Flattener) -> None:
        self.tokens = tuple(flattener.tokens)
        self.values = len(flattener.values)
        self.ids = len(flattener.ids)
        self.devices = frozenset(flattener.devices)
        self.holds_history = any(
            type(t) is TensorToken and t.type._holds_history for t in self.tokens
        )
        form = self.tokens[0]
        self.type: type[Flattenable] = form.type
        # Lazy unflattening relies on `__getattr__`, which a class attribute would bypass.
        self.is_lazy = not any(hasattr(form.type, name) for name in form.keys)

    @classmethod
    def of(cls, flattener: Flattener) -> Structure:
        return cls._known.setdefault(tuple(flattener.tokens), cls(flattener))


class FlatForm(NamedTuple):
    structure: Structure
    values: Sequence[Any]
    ids: Sequence[ParamId]


held_tensors: MutableMapping[int, Tensor] = weakref.WeakValueDictionary()
"""The plain tensors that modules hold, by `id`."""


class _Attributes:
    """Gives `Flattenable` its real `__dict__`, which that class hides behind a property."""


attributes_of = _Attributes.__dict__["__dict__"].__get__


class Flattenable(_Attributes, tree.Branch):
    """An immutable container, with its children in `__dict__`, that caches its flat form."""

    __slots__ = ("_cached_flat_form", "_is_child")
    _cached_flat_form: FlatForm | None
    _is_child: bool
    """Whether this object is a child of another, and so must not be emptied by donation."""
    _has_static_floats = True

    def __new__(cls, *_args: Any, **_kwargs: Any) -> Any:
        self = object.__new__(cls)
        _set_flat_form(self, None)
        _set_is_child(self, False)
        return self

    def _flat_form(self) -> FlatForm:
        if self._cached_flat_form is None:
            flattener = Flattener(inside=True)
            flattener.static_floats = self._has_static_floats
            flattener.add(self)
            flat = FlatForm(Structure.of(flattener), flattener.values, flattener.ids)
            _set_flat_form(self, flat)
        assert self._cached_flat_form is not None
        return self._cached_flat_form

    @staticmethod
    def _from_flat_form(flat: FlatForm) -> Flattenable:
        self = object.__new__(flat.structure.type)
        _set_is_child(self, False)
        self._hold(flat)
        return self

    def _hold(self, flat: FlatForm) -> None:
        _set_flat_form(self, flat)
        if not flat.structure.is_lazy:
            self._contents()

    def _release(self) -> None:
        """Drop all contents, for donation."""
        _set_flat_form(self, None)
        attributes_of(self).clear()

    def _contents(self) -> dict[str, Any]:
        contents: dict[str, Any] = attributes_of(self)
        if not contents:
            if self._cached_flat_form is None:
                raise donated(type(self).__name__)
            structure, values, ids = self._cached_flat_form
            contents.update(attributes_of(Unflattener(structure.tokens, values, ids).next()))
        return contents

    def _missing(self, name: str) -> Exception:
        return AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        return self._join, self._split()

    if not TYPE_CHECKING:  # or type checkers would accept any attribute
        __dict__ = property(_contents)

        def __getattr__(self, name: str) -> Any:
            try:
                return self._contents()[name]
            except KeyError:
                pass
            if isinstance(getattr(type(self), name, None), property):
                # The property itself raised AttributeError, and Python dropped the message.
                return object.__getattribute__(self, name)
            raise self._missing(name)


# Subclasses refuse `setattr`, and these are quicker than `object.__setattr__`.
_set_flat_form = vars(Flattenable)["_cached_flat_form"].__set__
_set_is_child = vars(Flattenable)["_is_child"].__set__


class Flattener:
    """Flattens values, one after another."""

    def __init__(self, *, inside: bool = False, untrack: bool = False) -> None:
        self.tokens: list[Any] = []
        self.values: list[Any] = []
        self.ids: list[ParamId] = []
        self.devices: set[str] = set()
        self.holders: dict[int, Tensor | Flattenable] = {}
        """The top-level tensors and `Flattenable`s, by the position of their first value."""
        self.objects: list[Any] = []
        """The object for each `Mark.OBJECT` token."""
        self.static_floats = False
        self.point: Point | None = None
        """The sizes of a call's free axes."""
        self._is_traced = tracing.thread.trace is not None
        self._inside = inside
        self._untrack = untrack
        self._positions: dict[int, int] = {}

    @classmethod
    def of_captured(cls, values: Iterable[Any]) -> Flattener:
        """Flatten values that a function captured. Their floats are constants of the trace."""
        flattener = cls()
        flattener.static_floats = True
        for value in values:
            flattener.add(value)
        return flattener

    def drop_captured(self, count: int, ids: list[ParamId]) -> None:
        """Go back to the first `count` values, and their ids."""
        del self.values[count:]
        self.holders = {place: x for place, x in self.holders.items() if place < count}
        self.ids = ids

    def tensors(self) -> dict[int, Tensor]:
        """Every tensor that was added, alone or in a container, by the position of its value."""
        found = {}
        for place, holder in self.holders.items():
            if isinstance(holder, Tensor):
                found[place] = holder
            else:
                parts = Flattener()
                parts._add_tensor_by_tensor(holder)
                found |= {place + offset: x for offset, x in parts.tensors().items()}
        return found

    def add(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._add_tensor(value)
        elif isinstance(value, Flattenable) and not self._inside:
            structure, values, ids = value._cached_flat_form or value._flat_form()
            if structure.holds_history:
                self._add_tensor_by_tensor(value)
                return
            if values:
                self.holders[len(self.values)] = value
            self.tokens.append(structure)
            self.values += values
            self.ids += ids
            self.devices |= structure.devices
        elif isinstance(value, ParamId):
            self.tokens.append(Mark.ID)
            self.ids.append(value)
        elif is_free(value):
            if self._is_traced:
                self.tokens.append(Formula(value.formula()))
            else:
                self.add(value.pinned())
        elif type(value) is FreeArray:
            self.add(value.real_array())
        elif isinstance(value, float | np.floating) and not self.static_floats:
            self.tokens.append(Mark.FLOAT)
            self.values.append(float(value))
        elif isinstance(value, np.ndarray) and not self._untrack:
            # Pass float64 arrays unrounded, since the program may combine them with float64.
            dtype = dtypes.float64 if precision.is_rounded(value) else None
            host = creation.tensor(value, dtype, "numpy")
            self.tokens.append(TensorToken(Tensor, host.shape, host.dtype, None, False, False))
            self.values.append(host._data)
        elif parts := tree.split(value):
            self.tokens.append(parts[0])
            for child in parts[1]:
                self.add(child)
        elif self._inside or self._untrack or kind_of(value) in (Kind.VALUE, Kind.CONSTANT):
            self.tokens.append(Static(value, by_identity=self._inside))
        else:
            self.tokens.append(Mark.OBJECT)
            self.objects.append(value)

    def _add_tensor_by_tensor(self, value: Flattenable) -> None:
        """Flatten a model from `with_params` without caching, so its tensors stay on the tape."""
        outer = self.static_floats
        self._inside, self.static_floats = True, value._has_static_floats
        self.add(value)
        self._inside, self.static_floats = False, outer

    def _add_tensor(self, x: Tensor) -> None:
        key, settings = (None, False) if self._untrack and type(x) is Tensor else x._metadata()
        if key is not None or settings:
            position = self._positions.setdefault(id(x), len(self.values))
            if position != len(self.values):
                self.tokens.append(Tie(position))
                return
        if type(x) is RuntimeFloat:
            self.tokens.append(Mark.FLOAT)
        else:
            device = x._backend.device
            shape = symbolic(x._shape) if self._is_traced else x._shape
            fields: Any = type(x), shape, x._dtype, device, key is not None, settings
            self.tokens.append(tuple.__new__(TensorToken, fields))  # twice as fast as calling it
            self.devices.add(device)
        if key is not None:
            self.ids.append(key)
        self.holders[len(self.values)] = x
        self.values.append(x._data)


class Unflattener:
    """Rebuilds what a `Flattener` flattened, one value for each call of `next`."""

    def __init__(
        self,
        tokens: Iterable[Any],
        values: Sequence[Any],
        ids: Sequence[ParamId],
        objects: Iterable[Any] = (),
    ) -> None:
        self._objects = iter(objects)
        self._tokens = iter(tokens)
        self._values = values
        self._ids = ids
        self._position = 0
        self._id_position = 0
        self._tensors: dict[int, Tensor] = {}

    def next(self) -> Any:
        token = next(self._tokens)
        kind = type(token)
        if kind is Structure:
            start, first = self._position, self._id_position
            self._position, self._id_position = stop, last = start + token.values, first + token.ids
            fields = token, self._values[start:stop], self._ids[first:last]
            return self.flattenable(tuple.__new__(FlatForm, fields))
        if kind is TensorToken:
            position = self._position
            key = self._next_id() if token.has_id else None
            self._position += 1
            x = self._tensors[position] = self.tensor(token, self._values[position], key)
            return x
        if kind is tree.Form:
            return token.join([self.next() for _ in token.keys])
        if kind is Tie:
            return self._tensors[token.position]
        if kind is Static:
            return token.value.copy() if isinstance(token.value, np.ndarray) else token.value
        if token is Mark.OBJECT:
            return next(self._objects)
        return self._next_id() if token is Mark.ID else self._next_number()

    def flattenable(self, flat: FlatForm) -> Flattenable:
        return Flattenable._from_flat_form(flat)

    def tensor(self, token: TensorToken, value: Storage | Tensor, key: ParamId | None) -> Tensor:
        if isinstance(value, Tensor):
            return (
                token.type._from_metadata(value, key, token.settings)
                if token.type._holds_history
                else value
            )
        x = Tensor._of(devices.backend_of(token.device), value, token.shape, token.dtype)
        return token.type._from_metadata(x, key, token.settings)

    def number(self, value: float) -> Any:
        return value

    def _next_number(self) -> Any:
        self._position += 1
        return self.number(self._values[self._position - 1])

    def _next_id(self) -> ParamId:
        self._id_position += 1
        return self._ids[self._id_position - 1]


def id_pattern(ids: Iterable[ParamId]) -> tuple[int, ...]:
    """Which ids are equal to each other. This is part of the cache key; the ids are not."""
    firsts: dict[ParamId, int] = {}
    return tuple(firsts.setdefault(key, len(firsts)) for key in ids)


def has_free_sizes(token: Any) -> bool:
    if type(token) is Structure:
        return any(map(has_free_sizes, token.tokens))
    return type(token) is Formula or (type(token) is TensorToken and not is_static(*token.shape))


def token_at(point: Point, token: Any) -> Any:
    """A result's token in one call."""
    if type(token) is Formula:
        return Static(token.value_at(point))
    if type(token) is TensorToken:
        return token._replace(shape=tuple([value_at(point, size) for size in token.shape]))
    if type(token) is Structure:
        like = Flattener()
        like.tokens = [token_at(point, x) for x in token.tokens]
        like.values, like.ids = [None] * token.values, [ParamId.fresh()] * token.ids
        like.devices = set(token.devices)
        return Structure.of(like)
    return token


def _leaves(tokens: Iterable[Any]) -> Iterator[Any]:
    for token in tokens:
        yield from _leaves(token.tokens) if isinstance(token, Structure) else [token]


def value_tokens(tokens: Iterable[Any]) -> list[TensorToken | Mark]:
    """The token of each run-time value."""
    return [x for x in _leaves(tokens) if isinstance(x, TensorToken) or x is Mark.FLOAT]


def value_ids(tokens: Iterable[Any], ids: Iterable[ParamId]) -> list[ParamId | None]:
    """The id of each run-time value, if it has one."""
    found, remaining = list[ParamId | None](), iter(ids)
    for token in _leaves(tokens):
        if token is Mark.ID:
            next(remaining)
        elif isinstance(token, TensorToken) or token is Mark.FLOAT:
            found.append(next(remaining) if token is not Mark.FLOAT and token.has_id else None)
    return found
