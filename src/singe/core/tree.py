"""Splits and rebuilds nested containers, like JAX's pytrees.

Tuples, lists, dicts, named tuples and dataclasses are containers, and so are subclasses of
`Branch`. Anything else is a leaf.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

T = TypeVar("T")


class Branch:
    """The base class of custom containers, which define how they are split and rebuilt."""

    __slots__ = ()
    _shareable: ClassVar[tuple[str, ...]] = ()
    """The tensors in which an axis of size 1 serves all the items of `scan` or `vmap`."""

    def _split(self) -> tuple[Hashable, dict[Any, Any]]:
        """The static data needed to rebuild this container, and its children by name."""
        raise NotImplementedError

    @classmethod
    def _join(cls, fixed: Any, children: dict[Any, Any]) -> Self:
        raise NotImplementedError


class Opaque:
    """Marks a dataclass that is a leaf."""

    __slots__ = ()
    _is_setting = True
    """Whether it affects what its module computes, so that a run must keep it."""


class Form(NamedTuple):
    """The structure of one container, without its children."""

    type: type[Any]
    keys: tuple[Any, ...]
    fixed: Any = None

    def join(self, children: Sequence[Any]) -> Any:
        cls = self.type
        if cls is tuple or issubclass(cls, list):
            return cls(children)
        if issubclass(cls, tuple):
            return cls._make(children)  # type: ignore[attr-defined]
        named = dict(zip(self.keys, children, strict=True))
        if issubclass(cls, Branch):
            return cls._join(self.fixed, named)
        if issubclass(cls, collections.defaultdict):
            return cls(self.fixed, named)
        if issubclass(cls, dict) and not dataclasses.is_dataclass(cls):
            return cls(named)
        if issubclass(cls, dict):
            # Such as the outputs of transformers, whose __init__ takes fields.
            mapping = cls.__new__(cls)
            for name, child in named.items():
                mapping[name] = child
            return mapping
        # A dataclass. Its __init__ has run once already, and may not take every field.
        instance = object.__new__(cls)
        for name, child in named.items():
            object.__setattr__(instance, name, child)
        return instance


def split(value: Any) -> tuple[Form, Sequence[Any]] | None:
    """A container's form and children, or None for a leaf."""
    cls = type(value)
    if cls is tuple or isinstance(value, list) or (isinstance(value, tuple) and _is_named(cls)):
        return Form(cls, getattr(cls, "_fields", None) or tuple(range(len(value)))), value
    if isinstance(value, Branch):
        fixed, children = value._split()
    elif isinstance(value, dict):
        fixed, children = getattr(value, "default_factory", None), value
    elif dataclasses.is_dataclass(cls) and not isinstance(value, Opaque):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(cls)}
        fixed, children = None, fields | getattr(value, "__dict__", {})
    else:
        return None
    return Form(cls, tuple(children), fixed), tuple(children.values())


def _is_named(cls: type) -> bool:
    return hasattr(cls, "_make")


def child_path(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def walk(
    value: Any, stop: type | tuple[type, ...] = (), path: str = ""
) -> Iterator[tuple[str, Any]]:
    """Every leaf with its dotted path. Instances of `stop` count as leaves."""
    parts = None if isinstance(value, stop) else split(value)
    if parts is None:
        yield path, value
        return
    form, children = parts
    for key, child in zip(form.keys, children, strict=True):
        yield from walk(child, stop, child_path(path, key))


def map_leaves(
    value: T, change: Callable[[str, Any], Any], stop: type | tuple[type, ...] = (), path: str = ""
) -> T:
    """A copy with `change(path, leaf)` for every leaf. Instances of `stop` count as leaves."""
    parts = None if isinstance(value, stop) else split(value)
    result: T
    if parts is None:
        result = change(path, value)
    else:
        form, children = parts
        pairs = zip(form.keys, children, strict=True)
        result = form.join([map_leaves(c, change, stop, child_path(path, k)) for k, c in pairs])
    return result
