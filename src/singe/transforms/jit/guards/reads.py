"""Logs the reads and writes that one trace makes on external objects."""

from __future__ import annotations

import dataclasses
import functools
import gc
import inspect
import io
import operator
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from singe.core import tree
from singe.core.errors import SingeError
from singe.tensor import shims
from singe.transforms.jit.flatten import Flattenable, Flattener, Structure
from singe.transforms.jit.guards import snapshots
from singe.transforms.jit.guards.functions import FunctionTable, nested_code
from singe.transforms.jit.guards.kinds import (
    CONTAINERS,
    PYTORCH_TENSOR,
    Kind,
    derives_from,
    is_native,
    is_ours,
    is_random_generator,
    kind_of,
    native_base,
    users_line,
)
from singe.transforms.jit.guards.operands import MISSING, Operand, Read, Unknown, Volatile, attempt
from singe.transforms.jit.static import Static

WHOLE = object()
"""The key for a read or a write that covers a whole object."""

_BOUND = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)


@dataclasses.dataclass
class _Writes:
    """The trace's writes to one external object. The compiled program does not repeat them."""

    before: list[Read]
    """The contents before the first change."""
    dependencies: dict[Any, tuple[Read, ...]] = dataclasses.field(default_factory=dict)
    """For each written key, or `WHOLE`, the reads that the new value depends on."""


class ReadLog:
    """The log. An object is external if a logged read gave it. Only reads from those are logged."""

    def __init__(self) -> None:
        self.guarded: dict[Read, None] = {}
        """The committed reads, which become guards. Each comes after its owner."""
        self.sources: dict[int, Read] = {}
        """The first read that gave each external object, by `id`."""
        self.inputs: list[Read] = []
        self.escaped: list[Any] = []
        """The escaped objects that have attributes. An unknown value may be any of them."""
        self.volatile: str | None = None
        """The name of a value that was used and will differ on the next call."""
        self.generators: dict[Read, str] = {}
        """The states of random generators, with the line that first used each."""
        self.functions = FunctionTable()
        self._made: dict[Hashable, Read] = {}
        self._places: dict[Read, tuple[int, Any]] = {}
        self._changes: dict[int, _Writes] = {}
        self._replaced: set[int] = set()
        self._escaped: dict[int, tuple[Any, bool]] = {}
        self._classes: dict[type, Any] = {}
        self._escapes_deeply = False

    # Roots.

    def root(self, value: Any, name: str) -> None:
        """Register an external object that is the same at every call."""
        if (source := self.sources.get(id(value))) is None:
            self.commit([Read(value, name)])
        elif source.fetch is not None and kind_of(value) is Kind.INPUT:
            self.commit([Read(value, name)])  # a separate input, since the other path may change
        else:
            source.is_pinned = True

    def add_module_contents(self, tokens: Iterable[Any]) -> None:
        """Register the classes of modules, and the objects other than tensors that they hold."""
        for token in dict.fromkeys(tokens):
            if isinstance(token, Structure):
                self.add_module_contents(token.tokens)
            elif isinstance(token, Static):
                self.root(token.value, f"the {type(token.value).__name__} that a module holds")
            elif isinstance(token, tree.Form) and issubclass(token.type, Flattenable):
                self.use(self.class_attribute(token.type, "forward", even_ours=True))
                for name in () if is_ours(token.type) else _inherited_reads(token.type):
                    self.use(self.class_attribute(token.type, name))
            elif isinstance(token, tree.Form) and token.fixed is not None:
                self.root(token.fixed, token.type.__name__)

    # Reading.

    def read(
        self, owner: Any, label: str, fetch: Callable[..., Any], *args: Any, key: Any = WHOLE
    ) -> Operand:
        """Log `fetch(owner, *args)`, which must be pure. An exception gives `MISSING`."""
        value = shims.original(attempt(owner, fetch, *args))
        source = self.sources.get(id(owner))
        if source is None or id(owner) in self._replaced:
            return Operand(value)
        if changes := self._changes.get(id(owner)):
            if WHOLE in changes.dependencies or key is WHOLE:
                self.escape(owner)
                return Operand(value)
            if key in changes.dependencies:
                return Operand(value, changes.dependencies[key])
        place = id(owner), fetch, Static(args)
        read = self._made.get(place)
        if read is None or (read.value is MISSING and read not in self.guarded):
            if value is MISSING and not any(arg is MISSING for arg in args):
                fetch, args = attempt, (fetch, *args)
            read = self._made[place] = Read(value, label, source, fetch, args)
            if getattr(fetch, "__name__", "") != "__contains__":
                self._places[read] = id(owner), key
        elif value is not read.value and kind_of(value) is Kind.ARRAY:
            value = read.value  # each read of an array's row makes a new view
        if value is MISSING or kind_of(value) is Kind.VALUE:
            return Operand(value, (read,))
        self.commit([read])
        return Operand(value)

    def item(self, mapping: Any, key: Any, label: str) -> Operand:
        get = dict.get if isinstance(mapping, dict) else types.MappingProxyType.get
        return self.read(mapping, label, get, key, MISSING, key=key)

    def namespace(self, owner: Any) -> Any:
        """An object's `__dict__`, or `MISSING`."""
        if issubclass(type(owner), type):
            if owner not in self._classes:
                self._classes[owner] = vars(owner)  # `vars` makes a new proxy each time
                self.root(self._classes[owner], owner.__name__)
            return self._classes[owner]
        fetch = native_base(type(owner)).__getattribute__
        found = attempt(owner, fetch, "__dict__")
        kind = kind_of(owner)
        if not isinstance(found, dict):
            return MISSING
        if id(owner) in self.sources and kind is Kind.CONSTANT:
            self.root(found, getattr(owner, "__name__", type(owner).__name__))
        elif kind is not Kind.INPUT:
            self.read(owner, "", fetch, "__dict__", key="__dict__")
        return found

    def class_attribute(
        self, cls: type, name: str, *, after: type | None = None, even_ours: bool = False
    ) -> Operand:
        """Look a name up in the class's MRO, without applying descriptors."""
        bases, reads = cls.__mro__, ()
        for base in bases[bases.index(after) + 1 :] if after else bases:
            found = Operand(vars(base).get(name, MISSING))
            if not is_native(base) and (even_ours or not is_ours(base)):
                found = self.item(self.namespace(base), name, f".{name}")
            reads += found.reads  # type: ignore[assignment]
            if found.value is not MISSING:
                return Operand(found.value, reads)
        return Operand(MISSING, reads)

    def use(self, operand: Operand) -> Any:
        """Commit the operand's reads, and return its value."""
        self.commit(operand.reads)
        return operand.value

    def commit(self, reads: Iterable[Read]) -> None:
        for read in reads:
            if type(read) is Volatile:
                self.volatile = self.volatile or read.label
            elif read not in self.guarded:
                self.guarded[read] = None
                self._register(read)

    def pin(self, value: Any) -> None:
        """Guard the identity of this object."""
        if source := self.sources.get(id(value)):
            source.is_pinned = True

    def pin_reachable(self, value: Any) -> None:
        """Guard which external objects a program will keep through this one, not their contents."""
        pending, seen = [value], set[int]()
        for part in pending:
            self.pin(part)
            if id(part) in seen or issubclass(type(part), type | types.ModuleType):
                continue
            seen.add(id(part))
            if id(part) in self.sources:
                pending += _parts_of_callable(part)
            elif type(part) is types.FunctionType:  # it looks its globals up when it runs
                pending += part.__closure__, part.__defaults__, part.__kwdefaults__
            elif kind_of(part) is not Kind.INPUT:
                pending += gc.get_referents(part)

    def has_escaped(self, value: Any) -> bool:
        return id(value) in self._escaped

    def finish(self) -> None:
        """Where the trace read a value and then overwrote it, guard the new value's reads too."""
        for read in list(self.guarded):
            owner, key = self._places.get(read, (0, None))
            if changes := self._changes.get(owner):
                self.commit(changes.dependencies.get(key, ()))

    def _register(self, read: Read) -> None:
        """Register the result of a read as an external object."""
        value = read.value
        kind = kind_of(value)
        if kind is Kind.VALUE:
            self._register_fields(value, read.name)
            return
        is_new = self.sources.setdefault(id(value), read) is read
        if kind is Kind.INPUT:
            self._register_input(read)
        elif not is_new:
            return
        elif type(value) is types.FunctionType:
            for held, name in self.functions.add(value):
                self.root(held, name)
        elif kind is Kind.CONSTANT:
            for part in _parts_of_callable(value):
                self.root(part, read.name)
        elif kind is Kind.RECORD and any(map(is_ours, type(value).__mro__)):
            self.functions.follow_methods(type(value))

    def _register_fields(self, value: Any, name: str) -> None:
        """Register the mutable objects inside an immutable value, such as a config."""
        if isinstance(value, tree.Opaque):
            for path, leaf in tree.walk(dict(vars(value)), path=name):
                self.root(leaf, path)
        elif isinstance(value, tuple):
            for item in value:
                self._register_fields(item, name)

    def _register_input(self, read: Read) -> None:
        try:
            is_usable = snapshots.has_values(read.value)
        except SingeError:  # a module that is still being built, and so can change
            self.volatile = read.name
            return
        self.guarded[Read(is_usable, "", read, snapshots.has_values)] = None
        if is_usable:
            self.inputs.append(read)
            self.add_module_contents(Flattener.of_captured([read.value]).tokens)

    # Writing.

    def write(self, owner: Any, key: Any, operands: list[Operand]) -> None:
        """Log that the operands are about to be stored in an object, under a key or `WHOLE`."""
        source = self.sources.get(id(owner))
        escapes = key is WHOLE or id(owner) in self._escaped
        if source is None or id(owner) in self._replaced or id(owner) in self._escaped:
            for operand in operands:
                self.use(operand)
                if escapes:
                    self.escape(operand.value)
            return
        if id(owner) not in self._changes:
            self._changes[id(owner)] = _Writes(self._snapshot(source))
        dependencies = self._changes[id(owner)].dependencies
        earlier = dependencies.get(WHOLE, ()) if key is WHOLE else ()
        dependencies[key] = earlier + tuple(read for operand in operands for read in operand.reads)

    def replace_state(self, owner: Any) -> None:
        """Log that all of an object's earlier state is gone, as after `clear()`."""
        self._replaced.add(id(owner))

    # Escaping.

    def read_contents(self, container: Any) -> None:
        """Log a read of all the container's items, which can still be followed afterwards."""
        source = self.sources.get(id(container))
        if source is None or id(container) in self._replaced:
            return
        changes = self._changes.get(id(container))
        for reads in changes.dependencies.values() if changes else ():
            self.commit(reads)
        for read in changes.before if changes else self._snapshot(source):
            if is_random_generator(container):
                self.generators[read] = users_line()
            else:
                self.commit([read])
                self._guard_items(read)

    def escape(self, value: Any, *, deeply: bool = False) -> None:
        """Mark a value as escaped. With `deeply`, its attributes may be read too."""
        pending, seen = [value], {id(MISSING): MISSING}
        deeply |= self._escapes_deeply
        while pending:
            value = pending.pop()
            if type(value) is Unknown:
                pending += value.parts
            elif id(value) not in seen and (kind := kind_of(value)) is not Kind.VALUE:
                seen[id(value)] = value
                pending += self._escape_one(value, kind, deeply)

    def escape_all_deeply(self) -> None:
        """From now on, assume that any attribute of any escaped object may be read."""
        self._escapes_deeply = True
        self.escape(Unknown(self.escaped))

    def _escape_one(self, value: Any, kind: Kind, deeply: bool) -> Iterable[Any]:
        """Mark one object as escaped, and return the objects that escape with it."""
        is_external, earlier = id(value) in self.sources, self._escaped.get(id(value))
        if earlier and (earlier[1] or not deeply) and (is_external or kind is Kind.INPUT):
            return ()
        self._escaped[id(value)] = value, deeply
        cls, parts = type(value), list[Any]()
        # Looking at a PyTorch tensor's attributes, such as `T`, makes new ones without end.
        if not earlier and cls not in (tuple, list, dict) and not derives_from(cls, PYTORCH_TENSOR):
            self.escaped.append(value)
        if kind is Kind.INPUT:
            return _submodules(value)
        if kind is Kind.CONSTANT:
            return _parts_of_callable(value)
        is_iterator = hasattr(cls, "__next__") and not issubclass(cls, io.IOBase)
        if kind is Kind.OPAQUE and is_external and is_iterator:
            self.volatile = self.volatile or self.sources[id(value)].name
        elif kind is not Kind.RECORD and not earlier:
            self.read_contents(value)
        if kind in CONTAINERS:
            parts += [x for fetch, args in snapshots.fetches(value) for x in fetch(value, *args)]
        elif issubclass(cls, np.ndarray) and value.dtype == object:
            parts += value.flat
        # Both kinds compare and print by their fields, and singe flattens dataclasses.
        is_transparent = dataclasses.is_dataclass(cls) or issubclass(cls, types.SimpleNamespace)
        # NumPy's code is not followed, and its Python classes keep their state in attributes.
        is_numpys = not is_native(cls) and any(map(_is_in_numpy, cls.__mro__[:-1]))
        if deeply or is_transparent or (is_numpys and kind in (Kind.RECORD, Kind.ARRAY)):
            parts += self._attributes(value)
        if kind in (Kind.RECORD, Kind.OPAQUE) and not is_transparent:
            self.pin(value)
        return parts

    def all_attributes(self, owner: Any) -> None:
        """Log a read of an attribute whose name is unknown."""
        self.escape(Unknown([owner, *self._attributes(owner)]))

    def _attributes(self, owner: Any) -> Iterator[Any]:
        is_class = issubclass(type(owner), type)
        if not is_class:
            yield self.namespace(owner)
        for cls in (owner if is_class else type(owner)).__mro__:
            for name, member in () if is_native(cls) or is_ours(cls) else list(vars(cls).items()):
                if type(member) is types.MemberDescriptorType and not is_class:
                    yield self.use(self.read(owner, f".{name}", member.__get__, key=name))
                elif not name.startswith("_abc") and not name.endswith("__"):
                    yield self.use(self.class_attribute(cls, name))

    def _snapshot(self, source: Read) -> list[Read]:
        fetches = snapshots.fetches(source.value)
        return [Read(f(source.value, *args), "", source, f, args) for f, args in fetches]

    def _guard_items(self, read: Read) -> None:
        """Guard a snapshot item by item, unless it is immutable and can be compared whole."""
        if kind_of(read.value) is Kind.VALUE:
            return
        self.guarded[Read(len(read.value), "", read, len)] = None
        for place, value in enumerate(read.value):
            item = Read(value, "[...]", read, operator.getitem, (place,))
            self.commit([item])


def _parts_of_callable(value: Any) -> list[Any]:
    """The function inside a bound method, a partial or a descriptor, and its bound arguments."""
    cls = type(value)
    if issubclass(cls, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if issubclass(cls, property):
        return [value.fget, value.fset]
    if cls is types.MethodType:
        return [value.__func__, value.__self__]
    if cls in _BOUND:
        return [] if issubclass(type(value.__self__), types.ModuleType) else [value.__self__]
    return [value.__func__] if issubclass(cls, classmethod | staticmethod) else []


def _is_in_numpy(cls: type) -> bool:
    return str(cls.__module__).partition(".")[0] == "numpy"


def _inherited_reads(cls: type) -> list[str]:
    """The members of a user's module class that singe's inherited methods may read."""
    own = {name for base in cls.__mro__ if not is_ours(base) for name in vars(base)}
    methods = (x for base in filter(is_ours, cls.__mro__) for x in vars(base).values())
    codes = (inspect.unwrap(x).__code__ for x in methods if type(x) is types.FunctionType)
    names = {name for code in codes for inner in nested_code(code) for name in inner.co_names}
    return sorted(name for name in own & names if not name.startswith("__"))


def _submodules(holder: Any) -> list[Any]:
    if not isinstance(holder, Flattenable) or (parts := attempt(holder, tree.split)) is MISSING:
        return []
    return [leaf for _, leaf in tree.walk(parts[1], Flattenable) if isinstance(leaf, Flattenable)]
