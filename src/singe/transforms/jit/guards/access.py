"""Models the reads and writes of `a.b` and `a[b]`, without running the user's code."""

from __future__ import annotations

import abc
import collections
import operator
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from singe.transforms.jit.guards.kinds import CONTAINERS, Kind, kind_of, kind_of_class, native_base
from singe.transforms.jit.guards.operands import (
    MISSING,
    UNKNOWN,
    Operand,
    Unknown,
    attempt,
    reads_of,
)
from singe.transforms.jit.guards.reads import WHOLE, ReadLog

_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_TUPLE_FIELD = type(vars(collections.namedtuple("Named", "field"))["field"])
_METHODS = (
    *(types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.ClassMethodDescriptorType, classmethod, staticmethod),
)


class AccessModel(abc.ABC):
    """Models attribute and item access. Hooks such as `__getattr__` are passed to `call`."""

    def __init__(self, reads: ReadLog) -> None:
        self.reads = reads
        self.is_users_code = True
        self.afterwards: tuple[Operand, Callable[[], Operand]] | None = None
        """A result, and a function that computes it after the current instruction has run."""
        self._searched: dict[str, int] = {}

    @abc.abstractmethod
    def call(self, callee: Any, args: Sequence[Operand]) -> Operand: ...

    def escape(self, *operands: Operand, deeply: bool = False) -> Operand:
        """For an operation that is not modelled: its operands escape, and its result is unknown."""
        for operand in operands:
            self.reads.escape(self.reads.use(operand), deeply=deeply)
        return Operand()

    # Attributes.

    def attribute(self, operand: Operand, name: str, *, plain: bool = False) -> Operand:
        """Model `getattr`, giving `MISSING` on failure. `plain` skips the class's own hooks."""
        reads, owner = self.reads, self.reads.use(operand)
        cls = type(owner)
        if cls is Unknown:
            return self._attribute_of_unknown(operand, name)
        if cls is super:
            found = reads.class_attribute(owner.__self_class__, name, after=owner.__thisclass__)
            instance = None if owner.__self__ is owner.__self_class__ else owner.__self__
            return self._bound(found, instance, owner.__self_class__, name)
        if not plain and (hook := self.python_method(owner, "__getattribute__")):
            return self.call(hook, [operand, Operand(name)])
        if name == "__dict__":
            return Operand(reads.namespace(owner))
        if issubclass(cls, types.ModuleType) and self.is_users_code:
            reads.root(owner, owner.__name__)

        member = _find(cls, name)
        own = Operand(MISSING)
        if not _is_data_descriptor(member):
            if issubclass(cls, type):
                own = self._bound(reads.class_attribute(owner, name), None, owner, name)
            elif (namespace := reads.namespace(owner)) is not MISSING:
                own = reads.item(namespace, name, f".{name}")
            if own.value is not MISSING:
                return own
        found = self._bound(reads.class_attribute(cls, name), owner, cls, name)
        if found.value is not MISSING and found.is_known:
            return Operand(found.value, own.reads + found.reads)
        if found.value is MISSING and issubclass(cls, types.ModuleType):
            return self._missing_from_module(owner, name, own)
        reads.commit(own.reads)
        if found.value is not MISSING or plain:
            return found
        reads.use(found)
        return self._missing_attribute(operand, name)

    def _missing_from_module(self, module: Any, name: str, missing: Operand) -> Operand:
        """Model a module's `__getattr__`, which packages such as NumPy use for lazy imports."""
        hook = vars(module).get("__getattr__")
        if hook is None:
            self.reads.use(missing)
            return self._missing_attribute(Operand(module), name)

        def guard() -> Operand:
            self.reads.use(self.reads.item(vars(module), name, f".{name}"))
            return Operand()

        self.afterwards = Operand(), guard
        return self.call(hook, [Operand(name)])

    def _missing_attribute(self, operand: Operand, name: str) -> Operand:
        owner = operand.value
        if _find(type(owner), "__getattr__") is not MISSING:
            hook = self.reads.use(self.reads.class_attribute(type(owner), "__getattr__"))
            return self.call(hook, [operand, Operand(name)])
        if type(owner) in weakref.ProxyTypes:
            target = self.reads.read(owner, "", _target_of_proxy)
            return self.attribute(target, name)
        return self.escape(operand) if kind_of(owner) is Kind.OPAQUE else Operand(MISSING)

    def _attribute_of_unknown(self, operand: Operand, name: str) -> Operand:
        self.escape(operand)
        escaped = self.reads.escaped
        while (place := self._searched.get(name, 0)) < len(escaped):
            self._searched[name] = place + 1
            cls = type(owner := escaped[place])
            has_namespace = issubclass(cls, type) or cls.__dictoffset__ or cls.__flags__ & 1 << 4
            if has_namespace or type(_find(cls, name)) in _FIELDS:
                self.escape(
                    _PossibleAccess(self.reads, self).attribute(Operand(owner), name, plain=True)
                )
        return Operand()

    def _bound(self, found: Operand, instance: Any, cls: type, name: str) -> Operand:
        """Apply the descriptor protocol to a class member. `instance` is None for the class."""
        member, kind = found.value, type(found.value)
        if member is MISSING or _find(kind, "__get__") is MISSING:
            return found
        self.reads.use(found)
        if instance is None and (kind in _FIELDS or kind is property):
            return Operand(member)
        if kind in _FIELDS or kind is _TUPLE_FIELD:
            if kind_of_class(type(instance)) is Kind.INPUT:
                return Operand(attempt(instance, member.__get__))
            return self.reads.read(instance, f".{name}", member.__get__, key=name)
        if kind is property:
            return self.call(member.fget, [Operand(instance)])
        if hook := self.python_method(member, "__get__"):
            return self.call(hook, [Operand(member), Operand(instance), Operand(cls)])
        if kind in _METHODS or callable(member):
            return Operand(member.__get__(instance, cls))
        return self.escape(Operand(instance), Operand(member), deeply=True)

    def set_attribute(
        self, operand: Operand, name: str, new: Operand, *, plain: bool = False
    ) -> None:
        reads, owner = self.reads, self.reads.use(operand)
        if not operand.is_known:
            self.escape(operand, new)
            return
        if not plain and (hook := self.python_method(owner, "__setattr__")):
            self.call(hook, [operand, Operand(name), new])
            return
        if issubclass(type(owner), types.ModuleType) and self.is_users_code:
            reads.root(owner, owner.__name__)
        member, setter = _find(type(owner), name), _find(type(owner), "__setattr__")
        if reads.has_escaped(owner):
            reads.escape(new.value)
        if not plain and setter.__name__ != "__setattr__":  # such as `dict.__setitem__`
            self.call(setter, [operand, Operand(name), new])
        elif type(member) is types.MemberDescriptorType:
            reads.write(owner, name, [new])
        elif type(member) is property:
            self.call(member.fset, [operand, new])
        elif _is_data_descriptor(member):
            self.escape(operand, new)
        else:
            reads.write(reads.namespace(owner), name, [new])

    def python_method(self, owner: Any, name: str) -> Any:
        """The special method that Python would call, if it is written in Python."""
        if type(_find(type(owner), name)) is not types.FunctionType:
            return None
        return self.reads.use(self.reads.class_attribute(type(owner), name))

    # Items.

    def item(self, operand: Operand, key: Operand, *, plain: bool = False) -> Operand:
        owner = self.reads.use(operand)
        if not plain and (hook := self.python_method(owner, "__getitem__")):
            return self.call(hook, [operand, key])
        if (place := _place(owner, self.reads.use(key))) is MISSING:
            return self.escape(operand, key)
        if isinstance(owner, dict | types.MappingProxyType):
            found = self.reads.item(owner, key.value, _label(key.value))
        else:
            fetch = native_base(type(owner)).__getitem__
            found = self.reads.read(owner, _label(key.value), fetch, key.value, key=place)
            if place is WHOLE and kind_of(found.value) is Kind.SEQUENCE:
                self.reads.read_contents(found.value)  # the real slice will be a different object
        # A missing item gives a default value, or the instruction raises.
        return Operand(UNKNOWN, found.reads) if found.value is MISSING else found

    def set_item(
        self, operand: Operand, key: Operand, new: Operand, *, plain: bool = False
    ) -> None:
        owner = self.reads.use(operand)
        if not plain and (hook := self.python_method(owner, "__setitem__")):
            self.call(hook, [operand, key, new])
        elif kind_of_class(type(owner)) not in (Kind.MAPPING, Kind.SEQUENCE, Kind.ARRAY):
            self.escape(operand, key, new)
        elif (place := _place(owner, key.value)) is MISSING or place is WHOLE:
            self.reads.write(owner, WHOLE, [key, new])
            self.escape(Operand(new.value))
        else:
            self.reads.use(key)
            self.reads.write(owner, place, [new])

    def contains(self, operand: Operand, key: Operand) -> Operand:
        owner = self.reads.use(operand)
        if hook := self.python_method(owner, "__contains__"):
            self.call(hook, [operand, key])
        elif isinstance(owner, dict | set) and is_key(self.reads.use(key)):
            fetch = native_base(type(owner)).__contains__
            place = key.value if isinstance(owner, dict) else WHOLE
            self.reads.use(self.reads.read(owner, _label(key.value), fetch, key.value, key=place))
        else:
            self.escape(operand, key)
        return Operand()

    def length(self, operand: Operand, *, truth: bool = False) -> Operand:
        """Model `len(x)`, or `bool(x)` if `truth` is set."""
        owner = operand.value
        hook = truth and self.python_method(owner, "__bool__")
        if hook := hook or self.python_method(owner, "__len__"):
            self.call(hook, [operand])
            return Operand()
        kind = kind_of_class(type(owner))
        if kind in CONTAINERS or (kind is Kind.ARRAY and not truth):
            found = self.reads.read(owner, "", operator.truth if truth else len)
            return Operand(found.value, reads_of([operand, found]))
        if kind is Kind.RECORD and operand.is_known:
            return Operand()
        return self.escape(operand)


class _PossibleAccess(AccessModel):
    """Models an access that may not happen. Its hooks are followed only if they really run."""

    def __init__(self, reads: ReadLog, real: AccessModel) -> None:
        super().__init__(reads)
        self.is_users_code = real.is_users_code

    def call(self, callee: Any, args: Sequence[Operand]) -> Operand:
        return Operand()


def _target_of_proxy(proxy: Any) -> Any:
    return proxy.__repr__.__self__


def _find(cls: type, name: str) -> Any:
    for base in cls.__mro__:
        if name in (members := vars(base)):
            return members[name]
    return MISSING


def _is_data_descriptor(member: Any) -> bool:
    return member is not MISSING and _find(type(member), "__set__") is not MISSING


def is_key(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_key, value))
    return kind_of(value) in (Kind.VALUE, Kind.CONSTANT) and attempt(value, hash) is not MISSING


def _place(owner: Any, key: Any) -> Any:
    """A normalized key for an item: `WHOLE` if it may overlap others, `MISSING` if unknown."""
    kind = kind_of_class(type(owner))
    if kind is Kind.MAPPING:
        return key if is_key(key) else MISSING
    if kind not in (Kind.SEQUENCE, Kind.ARRAY) or kind_of(key) is not Kind.VALUE:
        return MISSING
    if type(key) is int or isinstance(key, np.integer):
        size = attempt(owner, native_base(type(owner)).__len__)
        return key + size if size is not MISSING and key < 0 else key
    return WHOLE


def _label(key: Any) -> str:
    return f"[{key!r:.40}]"
