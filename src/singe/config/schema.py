"""Checking values against a config's annotations.

Containers, unions and nested configs are walked here, because msgspec knows neither frozen
containers nor open families of subclasses. It checks the leaves.
"""

from __future__ import annotations

import dataclasses
import decimal
import inspect
import re
import reprlib
import types
import typing
import weakref
from collections import abc
from pathlib import Path, PurePath
from typing import Any, TypeVar

import numpy as np

from singe.config import advice
from singe.config.base import Config
from singe.core.dtypes import DTYPES, DType
from singe.core.errors import ArgumentError, ArgumentTypeError, SingeError
from singe.core.frozen import FrozenDict, FrozenList

C = TypeVar("C", bound=Config)

TAG = "__type__"
"""The key under which a file names a config's class."""

_hints: weakref.WeakKeyDictionary[type, dict[str, Any]] = weakref.WeakKeyDictionary()


class _TypeMismatch(ArgumentTypeError, ValueError):
    """The value itself has the wrong type, as opposed to one of its elements or fields."""

    def __init__(self, where: str, hint: Any, value: Any) -> None:
        fault = f"{where} must be {_describe(hint)}, got {reprlib.repr(value)}."
        super().__init__(f"{fault} {advice.for_value(value, hint)}".rstrip())
        self.where = where


class _UnknownField(ArgumentTypeError, ValueError):
    """A wrong keyword is a TypeError to Python, and a wrong key in a file a ValueError."""


class _TableReader:
    """Builds configs from a file's tables, and caches the result for each table and class.

    A union tries its classes in turn, so nested unions would otherwise take exponential time.
    """

    def __init__(self) -> None:
        self._outcomes: dict[tuple[type, int, str], tuple[object, Any]] = {}

    def config(self, base: type[C], table: abc.Mapping[str, Any], where: str) -> C:
        key = base, id(table), where
        if key not in self._outcomes:
            try:
                values = dict(table)
                cls = _tagged(base, values.pop(TAG), where) if TAG in values else base
                # Keep the table alive, so that its id is not reused.
                self._outcomes[key] = table, cls(**checked_fields(cls, values, where, self))
            except SingeError as error:
                self._outcomes[key] = table, error
        outcome: C | SingeError = self._outcomes[key][1]
        if isinstance(outcome, SingeError):
            raise outcome
        return outcome


def declare(cls: type[Config]) -> None:
    """Make a new subclass a dataclass, without generated methods: `Config` has its own."""
    annotated = inspect.get_annotations(cls)
    for name, value in list(vars(cls).items()):
        if name in annotated and isinstance(value, list | dict):
            setattr(cls, name, _frozen(value, from_file=None, where=name))
        elif name in getattr(cls, "__dataclass_fields__", ()) and name not in annotated:
            raise ArgumentTypeError(
                f"{cls.__name__}.{name} needs an annotation to replace the inherited default."
            )
    for name in annotated.keys() & {"from_dict", "load", "replace", "save", "to_dict"}:
        raise ArgumentTypeError(f"{cls.__name__}.{name} would hide Config.{name}. Rename it.")
    dataclasses.dataclass(cls, init=False, repr=False, eq=False, kw_only=True)


def values_of(config: Config) -> dict[str, Any]:
    return {name: getattr(config, name) for name in hints_of(type(config))}


def hints_of(cls: type[Config]) -> dict[str, Any]:
    """The annotation of each field, resolved on first use so that it may name later classes."""
    if cls not in _hints:
        _hints[cls] = _resolve_hints(cls)
    return _hints[cls]


def _resolve_hints(cls: type[Config]) -> dict[str, Any]:
    if cls is Config:
        raise ArgumentTypeError("Config has no fields. Derive a class from it, and use that.")
    unseen: dict[str, type] = {}
    while True:
        try:
            hints = typing.get_type_hints(cls, localns=unseen or None, include_extras=True)
        except NameError as error:
            # An annotation in a string can't see the classes defined inside a function.
            known = [other for other in family(Config) if other.__name__ == error.name]
            if not known or error.name in unseen:
                raise ArgumentTypeError(f"{cls.__name__}: in an annotation, {error}.") from error
            unseen[known[-1].__name__] = known[-1]
        else:
            return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def family(base: type[C]) -> list[type[C]]:
    """A class and all its subclasses, depth first and in order of definition."""
    return [base, *(member for child in base.__subclasses__() for member in family(child))]


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def checked_fields(
    cls: type[Config],
    values: abc.Mapping[str, Any],
    where: str,
    from_file: _TableReader | None = None,
) -> dict[str, Any]:
    """The value of every field, given or default, converted and frozen."""
    hints = hints_of(cls)
    for name in values:
        if name not in hints:
            raise _UnknownField(f"{where} has no field {_brief(name)}. {_field_advice(cls, name)}")
    fields = {}
    for field in dataclasses.fields(cls):
        if field.name in values:
            value = values[field.name]
        elif field.default is not dataclasses.MISSING:
            value = field.default
        elif field.default_factory is not dataclasses.MISSING:
            value = field.default_factory()
        else:
            raise _UnknownField(f"{where} needs a value for {field.name!r}.")
        fields[field.name] = _checked(value, hints[field.name], f"{where}.{field.name}", from_file)
    return fields


def from_table(base: type[C], table: abc.Mapping[str, Any], where: str) -> C:
    """Build a config from a file's table. A type tag can only name a class already imported."""
    return _TableReader().config(base, table, where)


def _tagged(base: type[C], tag: object, where: str) -> type[C]:
    # Keyed by full name, so a class defined again, as in a notebook, replaces the old one.
    members = {full_name(cls): cls for cls in family(base)} | {full_name(base): base}
    found = [cls for name, cls in members.items() if tag in (name, cls.__name__)]
    if len(found) == 1 or base in found:
        return base if base in found else found[0]
    if found:
        choices = " or ".join(map(full_name, found))
        raise ArgumentError(f"{where}: several classes are called {tag}. Set {TAG} to {choices}.")
    names = sorted({cls.__name__ for cls in members.values()})
    raise ArgumentError(
        f"{where}: {_brief(tag)} is no kind of {base.__name__} that has been imported. "
        + advice.for_name(tag, names)
    )


def _field_advice(cls: type[Config], wrong: str) -> str:
    """The name may be misspelt, belong a level down, or belong to a subclass that isn't named."""
    hints = hints_of(cls)
    for name, hint in hints.items():
        if isinstance(hint, type) and issubclass(hint, Config) and wrong in _field_names(hint):
            return f"Did you mean to put it under {name!r}?"
    owners = [other.__name__ for other in family(cls) if wrong in _field_names(other)]
    if owners and advice.nearest(wrong, hints) is None:
        return f"It is a field of {' and '.join(owners)}. A file names a class with {TAG}."
    return advice.for_name(wrong, list(hints))


def _field_names(cls: type[Config]) -> abc.Collection[str]:
    return getattr(cls, "__dataclass_fields__", ())


def _checked(value: Any, hint: Any, where: str, from_file: _TableReader | None) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any or hint is object:
        return _frozen(value, from_file, where)
    if origin in (typing.Union, types.UnionType):
        return _first_fitting(value, hint, where, from_file)
    if origin in (dict, abc.Mapping):
        if not isinstance(value, abc.Mapping):
            raise _TypeMismatch(where, hint, value)
        key_hint, item_hint = arguments or (Any, Any)
        return FrozenDict(
            (
                _checked_key(key, key_hint, where, from_file),
                _checked(item, item_hint, f"{where}[{_brief(key)}]", from_file),
            )
            for key, item in value.items()
        )
    if origin in (tuple, list, abc.Sequence):
        if not isinstance(value, list | tuple):
            raise _TypeMismatch(where, hint, value)
        if origin is not tuple or not arguments or arguments[-1] is ...:
            arguments = (arguments[:1] or (Any,)) * len(value)
        if len(arguments) != len(value):
            raise _TypeMismatch(where, hint, value)
        items = (
            _checked(item, arguments[index], f"{where}[{index}]", from_file)
            for index, item in enumerate(value)
        )
        return FrozenList(items) if origin is list else tuple(items)
    if isinstance(origin, type) and issubclass(origin, Config):
        if from_file and isinstance(value, dict):
            return from_file.config(origin, value, where)
        if not isinstance(value, origin):
            raise _TypeMismatch(where, hint, value)
        return value
    if from_file and hint is int and isinstance(value, float) and value.is_integer():
        # JSON has one kind of number, and people write 1e5.
        return int(decimal.Decimal(repr(value)))
    if from_file and hint is Path and isinstance(value, str) and re.search("[\b\f\n\r\t]", value):
        raise ArgumentError(
            f"{where} is {value!r}, in which a backslash became a control character. In a path, "
            "write / or two backslashes."
        )
    return _checked_leaf(value, hint, where)


def _checked_key(key: Any, hint: Any, where: str, from_file: _TableReader | None) -> Any:
    if from_file and hint is int and isinstance(key, str) and key.removeprefix("-").isdecimal():
        return int(key)  # keys in a file are always text
    return _checked(key, hint, f"each key of {where}", from_file)


def _first_fitting(value: Any, union: Any, where: str, from_file: _TableReader | None) -> Any:
    # The value's own type first, so that `float | int` leaves an int alone.
    options = sorted(typing.get_args(union), key=lambda option: option is not type(value))
    inner_errors = []
    for option in options:
        try:
            return _checked(value, option, where, from_file)
        except SingeError as error:
            if not (isinstance(error, _TypeMismatch) and error.where == where):
                inner_errors.append(error)
    raise inner_errors[0] if inner_errors else _TypeMismatch(where, union, value)


def _checked_leaf(value: Any, hint: Any, where: str) -> Any:
    if type(value) is hint and isinstance(value, abc.Hashable):
        return value
    if typing.get_origin(hint) is abc.Callable and callable(value):
        return value
    if isinstance(value, str) and hint is DType and value in DTYPES:
        return DTYPES[value]
    if isinstance(value, str) and isinstance(hint, type) and issubclass(hint, PurePath):
        return hint(value)

    import msgspec  # most values have the exact type, and never get here

    try:
        return _frozen(msgspec.convert(value, hint), None, where)
    except (msgspec.ValidationError, OverflowError) as error:
        if typing.get_origin(hint) is typing.Annotated:
            raise ArgumentError(f"{where} cannot be {value!r}: {error}.") from None
        raise _TypeMismatch(where, hint, value) from None
    except TypeError as error:
        raise ArgumentTypeError(f"{where}: a config cannot hold {_describe(hint)}.") from error


def _frozen(value: Any, from_file: _TableReader | None, where: str) -> Any:
    """A value of any type, in a form that can be hashed and cannot be changed."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, abc.Mapping):
        if from_file and TAG in value:
            return from_file.config(Config, value, where)
        return FrozenDict((key, _frozen(item, from_file, where)) for key, item in value.items())
    if type(value) is tuple:
        return tuple(_frozen(item, from_file, where) for item in value)
    if isinstance(value, list):
        return FrozenList(_frozen(item, from_file, where) for item in value)
    if isinstance(value, set):
        return frozenset(value)
    if not isinstance(value, abc.Hashable):
        raise ArgumentTypeError(
            f"{where}: a config cannot hold a {type(value).__name__}, which can be changed."
        )
    return value


def _brief(key: object) -> str:
    """A shortened repr. The path of every value beneath a key repeats the key."""
    return f"{key[:100]!r}..." if isinstance(key, str) and len(key) > 100 else repr(key)


def _describe(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_describe, arguments))
    if origin is typing.Literal:
        return " or ".join(map(repr, arguments))
    if hint is type(None):
        return "None"
    return hint.__name__ if isinstance(hint, type) else str(hint).replace("typing.", "")
