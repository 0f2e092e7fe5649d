"""Stores a value so that it can be rebuilt without a `like`, as a callback's state must be.

A value becomes JSON and a list of arrays. A number, a string or None is itself, and anything else
is a list that starts with its kind. Classes are stored by name and found among those that the
program has defined; nothing is imported. As in a record, a module's functions and other objects are
not stored: they come from the program.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import inspect
import json
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from singe.backends import devices
from singe.config import Config, schema
from singe.core import dtypes, tree
from singe.core.backend import Array
from singe.core.errors import ArgumentError, ArgumentTypeError, FormatError, SingeError
from singe.core.ids import ParamId
from singe.module import Module, Param
from singe.module.tensors import Identified
from singe.record import Record
from singe.tensor.base import Tensor, adopt

_PLAIN = frozenset([type(None), bool, int, float, str])
_COLLECTIONS = {cls.__name__: cls for cls in (set, frozenset, bytes)}
_SPANS = {cls.__name__: cls for cls in (slice, range)}
_HARMLESS = (int, float, str, list, tuple, dict, set, frozenset, deque, np.generic, Module)
"""The classes that a value may refer to, as a `defaultdict` does to its factory."""
_OWN_FUNCTIONS = ("singe.nn.", "singe.tensor.")

Packed = Sequence[Tensor | Array]
"""The bytes of the JSON, and then the arrays."""


def pack(value: Any, device: str) -> Packed:
    """A snapshot of the value. Tensors on `device` will follow the device given to `unpack`."""
    packer = _Packer(device)
    try:
        text = json.dumps(packer.describe(value, _Place()), separators=(",", ":"))
    except RecursionError:
        raise ArgumentError("cannot record a value that contains itself.") from None
    return [np.frombuffer(text.encode(), np.uint8), *packer.arrays]


def unpack(packed: Packed, device: str, examples: Sequence[Any] = (), home: str = "") -> Any:
    """Rebuild a value. Its functions come from `examples`, singe, or the Python module `home`."""
    text, *arrays = (x._read() if isinstance(x, Tensor) else x for x in packed)
    return _Unpacker(arrays, device, examples, home).build(json.loads(text.tobytes()))


class _Place(NamedTuple):
    path: str = ""
    inner: str | None = None
    """The path from the outermost module, config or container's settings that this is in."""

    def child(self, key: object) -> _Place:
        inner = None if self.inner is None else tree.child_path(self.inner, key)
        return _Place(tree.child_path(self.path, key), inner)

    def within(self, owner: object) -> _Place:
        return self if self.inner is not None else _Place(self.path, type(owner).__name__)


class _Packer:
    def __init__(self, device: str) -> None:
        self.arrays: list[Tensor | Array] = []
        self.classes: dict[str, type] = {}
        self.objects: dict[str, list[tuple[_Place, Any]]] = {}
        """What could only be named, by name."""
        self._device = device
        self._ties: dict[int, tuple[Tensor, int]] = {}

    def describe(self, value: Any, place: _Place) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, Tensor):
            return self._tensor(value, place)
        if isinstance(value, np.ndarray):
            if hasattr(value, "mask"):
                raise ArgumentTypeError(f"cannot record the masked array at {place.path!r}.")
            return ["array", self._add(value.astype(dtypes.from_numpy(value.dtype).numpy, "C"))]
        if isinstance(value, np.generic) and type(value.item()) in _PLAIN:
            return ["scalar", "str" if value.dtype.kind == "U" else value.dtype.name, value.item()]
        if isinstance(value, ParamId | dtypes.DType):
            return ["id" if isinstance(value, ParamId) else "dtype", str(value)]
        if isinstance(value, enum.Enum):
            return ["enum", self._name(type(value)), self.describe(value.value, place)]
        if isinstance(value, Record):
            return ["record", self.describe(value._contents, place)]
        if isinstance(value, Config):
            fields = self.describe(schema.values_of(value), place.within(value))
            return ["config", self._name(type(value)), fields]
        if (parts := tree.split(value)) is None:
            return self._object(value, place)
        form, children = parts
        place = place.within(value) if isinstance(value, Module) else place
        is_numbered = isinstance(value, list | tuple)
        keys = None if is_numbered else [self.describe(key, place) for key in form.keys]
        described = [
            child if type(child) in _PLAIN else self.describe(child, place.child(key))
            for key, child in zip(form.keys, children, strict=True)
        ]
        fixed = self.describe(form.fixed, place.within(value))
        return ["container", self._name(form.type), keys, fixed, described]

    def _tensor(self, x: Tensor, place: _Place) -> list[Any]:
        if id(x) in self._ties:
            return ["tie", self._ties[id(x)][1]]
        number = self._add(x.detach())
        if isinstance(x, Identified):
            self._ties[id(x)] = x, number
        kind = Param if x._holds_history else type(x)
        key, settings = (None, False) if kind is Tensor else x._metadata()
        device = None if x.device == self._device else x.device
        return ["tensor", number, self._name(kind), self.describe([key, settings], place), device]

    def _object(self, value: Any, place: _Place) -> list[Any]:
        if place.inner is None:
            where = f"{place.path!r}, which is " if place.path else ""
            raise ArgumentTypeError(
                f"cannot record {where}a {type(value).__name__}. A record holds modules, "
                "optimizers, tensors, arrays, configs, numbers, strings and None."
            )
        if isinstance(value, Path):
            return ["path", str(value)]
        if (kind := type(value)) in _COLLECTIONS.values():
            return [kind.__name__, self.describe(list(value), place)]
        if kind in _SPANS.values():
            return [kind.__name__, self.describe([value.start, value.stop, value.step], place)]
        if isinstance(value, type) and issubclass(value, _HARMLESS):
            return ["class", self._name(value)]
        self.objects.setdefault(name := _name_of(value), []).append((place, value))
        return ["object", name, *place]

    def _add(self, array: Tensor | Array) -> int:
        self.arrays.append(array)
        return len(self.arrays) - 1

    def _name(self, cls: type) -> str:
        self.classes[name := _name_of(cls)] = cls
        return name


class _Unpacker:
    def __init__(
        self, arrays: list[Array], device: str, examples: Sequence[Any], home: str
    ) -> None:
        self._arrays = arrays
        self._device = device
        self._home = home
        self._tensors: dict[int, Tensor] = {}
        self._known = _Packer(device)
        for example in examples:
            with contextlib.suppress(SingeError):
                self._known.describe(example, _Place())

    def build(self, described: Any) -> Any:
        match described:
            case ["container", name, keys, fixed, children]:
                built = [self.build(x) if type(x) is list else x for x in children]
                keys = range(len(built)) if keys is None else map(self.build, keys)
                return tree.Form(self._class(name), tuple(keys), self.build(fixed)).join(built)
            case ["tensor", number, kind, metadata, device]:
                values = adopt(self._arrays[number], self._present(device))
                x = self._class(kind, Tensor)._from_metadata(values, *self.build(metadata))
                return self._tensors.setdefault(number, x)
            case ["tie", number]:
                return self._tensors[number]
            case ["array", number]:
                return self._arrays[number].copy()
            case ["scalar", name, value]:
                dtype = dtypes.DTYPES[name].numpy if name == "bfloat16" else name
                return np.array(value, dtype)[()]
            case ["id", key]:
                return ParamId(key)
            case ["dtype", name]:
                return dtypes.DTYPES[name]
            case ["enum", name, value]:
                return self._class(name, enum.Enum)(self.build(value))
            case ["record", contents]:
                return Record._of(self.build(contents))
            case ["config", name, fields]:
                return self._class(name, Config)(**self.build(fields))
            case ["path", text]:
                return Path(text)
            case [kind, items] if kind in _COLLECTIONS:
                return _COLLECTIONS[kind](self.build(items))
            case [kind, ends] if kind in _SPANS:
                return _SPANS[kind](*self.build(ends))
            case ["class", name]:
                return self._class(name, _HARMLESS)
            case ["object", name, path, inner]:
                return self._object(name, _Place(path, inner))
        return described

    def _present(self, device: str | None) -> str:
        """A run may continue on a machine without the device."""
        with contextlib.suppress(SingeError):
            return devices.backend_of(device or self._device).device
        return self._device

    def _class(self, name: str, base: type | tuple[type, ...] | None = None) -> Any:
        found = self._known.classes.get(name) or self._defined.get(name)
        found = found or self._defined.get(name.partition(":")[2])  # it may have moved
        bases = base or (list, tuple, dict, tree.Branch)
        if found and (issubclass(found, bases) or (not base and dataclasses.is_dataclass(found))):
            return found
        raise FormatError(f"it holds a {name}, and this program has defined no such class.")

    @functools.cached_property
    def _defined(self) -> dict[str, type]:
        """By full name, where the latest definition wins, and by name if only one module has it."""
        classes = {_name_of(cls): cls for cls in _subclasses(object)}
        short: dict[str, list[type]] = {}
        for cls in classes.values():
            short.setdefault(cls.__qualname__, []).append(cls)
        return classes | {name: found[0] for name, found in short.items() if len(found) == 1}

    def _object(self, name: str, place: _Place) -> Any:
        """Prefer an example's object at the same place, since lambdas share one name."""
        named = self._known.objects.get(name, [])
        if placed := [(own != place, x) for own, x in named if own.inner == place.inner]:
            return min(placed, key=lambda pair: pair[0])[1]
        ending = "." + str(place.inner).partition(".")[2]  # the value may be a part of an example
        alike = [x for own, x in named if str(own.inner).endswith(ending)] or [x for _, x in named]
        if alike and all(_behaviour(x) == _behaviour(alike[0]) for x in alike):
            return alike[0]
        module, _, short = name.partition(":")
        found = getattr(sys.modules.get(module), short, None)
        is_own = module == self._home or module.startswith(_OWN_FUNCTIONS)
        if is_own and inspect.isfunction(found):
            return found
        where = repr(place.path) if place.path else "the state"
        raise FormatError(
            f"{where} needs the object {name}, which a file cannot hold. To resume, have "
            "state() return such a value from the start, or leave the callback out."
        )


def _name_of(value: Any) -> str:
    if isinstance(value, type) or inspect.isroutine(value):
        return f"{getattr(value, '__module__', '')}:{value.__qualname__}"
    return f"{_name_of(type(value))}()"


def _behaviour(value: Any) -> Any:
    """Equal for the functions that one `lambda` or `def` made, unless they captured something."""
    is_plain = inspect.isfunction(value) and not (value.__closure__ or value.__defaults__)
    return value.__code__ if is_plain else value


def _subclasses(root: type) -> Iterator[type]:
    seen, waiting = set[int](), [root]
    for cls in waiting:
        yield cls
        children: list[type] = type.__subclasses__(cls)
        children = [child for child in children if id(child) not in seen]
        seen.update(map(id, children))
        waiting += children
